"""Changes to torch's graphs, so that attention reaches its lowering whole and saves no matrix."""

import math
import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy

from tilec.graph.backend.calls import hint
from tilec.graph.backend.traced import by_name, name_of
from tilec.ops.kernels.running_softmax import LONGEST_HEAD

_CHEAP = "_to_copy", "constant_pad_nd", "full", "index"


def keep_whole(module: Any) -> None:
    """In Dynamo's graph, replace each call that torch would take apart into a matrix of scores."""
    for own in module.modules():  # A checkpoint, for one, has a graph of its own.
        if isinstance(own, torch.fx.GraphModule):
            target = functional.scaled_dot_product_attention
            for fx_node in own.graph.find_nodes(op="call_function", target=target):
                fx_node.target = _whole_attention
            own.recompile()


def _whole_attention(*args: Any, **kwargs: Any) -> Any:
    op = by_name(torch.ops.aten.scaled_dot_product_attention.default, args, kwargs)
    usual = functional.scaled_dot_product_attention(*args, **kwargs)  # It checks the arguments.
    arrays, mask = (op.query, op.key, op.value), op.attn_mask
    is_lowered = all(
        type(x) is type(usual) and x.numel() and x.shape[-1] <= LONGEST_HEAD for x in arrays
    )
    if not is_lowered or not _is_taken_apart(op, usual):
        return usual
    *batch, heads = (1,) * (4 - usual.ndim) + tuple(usual.shape[:-2])

    def with_one_batch(x: Any) -> Any:
        x = x[(None,) * (len(batch) + 3 - x.ndim)]
        return x.expand(*batch, -1, -1, -1).flatten(0, -4)

    q, k, v = (with_one_batch(x.to(usual.dtype)) for x in arrays)  # The dtype is autocast's.
    q = q.expand(-1, heads, -1, -1)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    if mask is not None:
        mask = q.new_zeros(()).where(mask, -math.inf) if mask.dtype is torch.bool else mask
        mask = with_one_batch(mask) if len(batch) > 1 else mask
    options = mask, True, op.dropout_p, op.is_causal
    fused, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, *options, scale=op.scale
    )
    # Later views count on the usual strides.
    return torch.empty_like(usual).copy_(fused.reshape(usual.shape))


def _is_taken_apart(op: SimpleNamespace, result: Any) -> bool:
    """On a GPU, torch has a kernel for most of these, but seldom for grouped heads."""
    q, k, v, mask = op.query, op.key, op.value, op.attn_mask
    if any(x.ndim != 4 or x.shape[0] != result.shape[0] for x in (q, k, v)):
        return True
    is_learned = mask is not None and mask.requires_grad
    is_uneven = q.shape[3] != v.shape[3] or k.shape[1] != v.shape[1]
    is_scattered = any(x.stride(3) != 1 for x in (q, k, v))
    is_plain = mask is None and q.itemsize == 2
    is_shared = q.shape[1] != k.shape[1] and (not op.enable_gqa or (q.is_cuda and not is_plain))
    return bool(op.dropout_p or is_learned or is_uneven or is_scattered or is_shared)


def _is_attention(fx_node: Any) -> bool:
    return name_of(fx_node.target).startswith("_scaled_dot_product_")


def has_dropout(fx_node: Any) -> bool:
    """Whether it is attention or its gradient, which must both drop the same weights.

    torch's kernels drop others than tilec's, so neither may run in torch alone.
    """
    if not _is_attention(fx_node):
        return False
    return bool(by_name(fx_node.target, fx_node.args, fx_node.kwargs).dropout_p)


def choose_what_to_save(joint: Any) -> None:
    """Mark the joint graph, before torch splits it into a forward and a backward one."""
    for fx_node in filter(_is_attention, joint.graph.nodes):
        if "backward" not in name_of(fx_node.target):
            _save_results(fx_node)
            _recompute_mask(fx_node)


def _save_results(attention: Any) -> None:
    """Under a checkpoint, torch would run an op that may draw numbers by its own kernel, twice."""
    if torch.Tag.nondeterministic_seeded in attention.target.tags and "recompute" in attention.meta:
        for fx_node in [attention, *(x for x in attention.users if x.target is operator.getitem)]:
            fx_node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _recompute_mask(attention: Any) -> None:
    """Have the backward graph make a mask again from its vectors, instead of saving the matrix."""
    given = *attention.args[3:4], attention.kwargs.get("attn_mask")
    pending = [x for x in given if isinstance(x, torch.fx.Node)]
    while pending:
        fx_node = pending.pop()
        if _is_cheap_matrix(fx_node) and "recompute" not in fx_node.meta:
            fx_node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
            pending += fx_node.all_input_nodes


def _is_cheap_matrix(fx_node: Any) -> bool:
    target = fx_node.target
    is_pointwise = torch.Tag.pointwise in getattr(target, "tags", ())
    if not (is_pointwise or getattr(target, "is_view", False) or name_of(target) in _CHEAP):
        return False
    return sum(hint(n) > 1 for n in getattr(fx_node.meta["val"], "shape", ())[-2:]) == 2
