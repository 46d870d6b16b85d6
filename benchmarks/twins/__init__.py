"""The workloads in Triton, with the same algorithms, tiles and grids.

Like their twins in the tile language, these check bounds and take sizes at run time. A workload
has several forms, keyed by the label of their rows: with pointers, with TMA, and with TMA and warp
specialisation. Only the shapes of its arrays are read, which must be contiguous.
"""

from collections.abc import Callable
from functools import partial

from benchmarks.twins import attention, decoding, padded, products, scaled, streaming, weights
from benchmarks.twins.calls import ON_HOST, SPECIALISED, TMA, Forms
from benchmarks.workloads import ODD_HEADS, SCALED
from tests.workloads import Workload

LOOP_FREE = ("add", "transpose", "softmax", "softmax_fast", "layer_norm", "silu_and_multiply")
FORMS: dict[str, Callable[[Workload], Forms]] = {
    **{name: partial(streaming.loop_free_forms, name=name) for name in LOOP_FREE},
    "norm_backward": streaming.norm_backward_forms,
    "matmul_128x256": products.matmul_forms,
    "matmul_128x128": products.matmul_forms,
    "matmul_64x128": products.matmul_forms,
    "tf32_matmul": products.matmul_forms,
    "persistent_matmul": products.persistent_forms,
    "grouped_matmul": products.grouped_forms,
    "fp8_matmul": products.fp8_forms,
    "conv3x3": products.conv_forms,
    "int4_matmul_16": weights.int4_forms,
    "int4_matmul_128": weights.int4_forms,
    "expert_matmul": weights.expert_forms,
    "attention_128x128": attention.attention_forms,
    "attention_128x64": attention.attention_forms,
    "windowed_attention": attention.windowed_forms,
    "packed_attention": attention.packed_forms,
    "attention_backward": attention.backward_forms,
    "linear_attention": attention.linear_forms,
    "decode_attention": decoding.decode_forms,
    "latent_decode": decoding.latent_forms,
    **dict.fromkeys(SCALED, scaled.scaled_forms),
    **dict.fromkeys(ODD_HEADS, padded.padded_forms),
}


def forms(name: str, work: Workload, sm: int) -> Forms:
    """Those that the target has the instructions for."""
    found = FORMS[name](work)
    if (on_host := found.pop(ON_HOST, None)) and sm >= 100:
        found[SPECIALISED] = on_host
    return {
        x: call for x, call in found.items() if sm >= 90 or not x.startswith((TMA, SPECIALISED))
    }
