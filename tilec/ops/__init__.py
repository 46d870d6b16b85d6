"""Ready-made operations on NumPy, torch and JAX arrays. Each is an ordinary tile kernel.

`kernels` holds the kernels. The other modules plan them (`plan`), and run the plans (`execute`).
"""

from tilec.ops import gradients as _gradients  # noqa: F401  (It fills the table of rules.)
from tilec.ops.attention.functions import attention, varlen_attention
from tilec.ops.convolution.directions import conv, conv_backward_data, conv_backward_weight
from tilec.ops.indexing import gather_nd, scatter_nd
from tilec.ops.losses import cross_entropy
from tilec.ops.products.functions import grouped_matmul, matmul
from tilec.ops.rowwise import layer_norm, log_softmax, rms_norm, softmax
from tilec.ops.tuner import tuning

__all__ = [
    "attention",
    "conv",
    "conv_backward_data",
    "conv_backward_weight",
    "cross_entropy",
    "gather_nd",
    "grouped_matmul",
    "layer_norm",
    "log_softmax",
    "matmul",
    "rms_norm",
    "scatter_nd",
    "softmax",
    "tuning",
    "varlen_attention",
]
