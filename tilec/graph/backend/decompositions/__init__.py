"""The rules by which torch rewrites every op that has no lowering into ops that have one."""

import functools
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tilec.graph.backend.calls import LOWERINGS
from tilec.graph.backend.decompositions.fast_paths import FAST_PATHS
from tilec.graph.backend.decompositions.lists import foreach_decompositions
from tilec.graph.backend.decompositions.losses import LOSSES
from tilec.graph.backend.decompositions.norms import MENDED
from tilec.graph.backend.traced import name_of

# Core ATen counts these as primitive, but torch can express them by the ops that are lowered.
_ALSO_DECOMPOSED = """
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm native_batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward
    cudnn_batch_norm cudnn_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward
    gelu gelu_backward elu leaky_relu hardtanh _log_softmax embedding_dense_backward
    _adaptive_avg_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d grid_sampler_2d
    adaptive_max_pool2d narrow_copy permute_copy view_copy unbind_copy dist
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    nll_loss_forward nll_loss2d_forward linalg_vector_norm col2im im2col addmv mv dot
"""


@functools.cache
def decompositions() -> dict[Any, Any]:
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()])
    table = {
        **core_aten_decompositions(),
        **more,
        **FAST_PATHS,
        **LOSSES,
        **foreach_decompositions(),
    }
    table |= {op: functools.partial(mend, table[op]) for op, mend in MENDED.items()}
    return {op: rule for op, rule in table.items() if name_of(op) not in LOWERINGS}
