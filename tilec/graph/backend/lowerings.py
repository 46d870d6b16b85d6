"""Lowers one ATen op to nodes, and chooses the decompositions that leave only such ops."""

import functools
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tilec.graph.backend import attention, flex, layers, pointwise, products, shapes, statistics
from tilec.graph.backend.calls import LOWERINGS, AtenCall, Declined, cast, dtype_for, name_of
from tilec.graph.backend.fast_paths import FAST_PATHS
from tilec.graph.backend.lists import foreach_decompositions
from tilec.graph.backend.losses import LOSSES
from tilec.graph.backend.norms import MENDED
from tilec.graph.model.nodes import Node
from tilec.ir.errors import TileTypeError

# Importing them fills the table.
_RULES = attention, flex, layers, pointwise, products, shapes, statistics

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


def lower(call: AtenCall, args: Any, kwargs: Any) -> Any:
    """The op's result, with nodes for tensors. It raises `Declined` if there is no rule."""
    if (rule := LOWERINGS.get(name_of(call.fx_node.target))) is None:
        raise Declined
    try:
        return _like(rule(call, *args, **kwargs), call.example)
    except TileTypeError as error:
        raise Declined(f"({error.message})") from None
    except TypeError as error:  # An overload whose arguments the rule does not take.
        raise Declined(f"({error})") from None


def _like(result: Any, example: Any) -> Any:
    if isinstance(example, tuple | list):
        return [_like(x, y) for x, y in zip(result, example, strict=True)]
    if isinstance(result, Node) and example is not None:
        return cast(result, dtype_for(example.dtype))
    return result
