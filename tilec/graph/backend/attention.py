"""Lowerings of `scaled_dot_product_attention` and of its gradients.

torch has a form for each of its own kernels. They differ in the names and order of their
arguments, and in the state that they keep for their gradient.
"""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy

from tilec.graph.backend.calls import AtenCall, Declined, dtype_for, hint, lowers_by_name, name_of
from tilec.graph.model import attention, maths, views
from tilec.graph.model.nodes import Node, Shape
from tilec.ir import dtypes
from tilec.ops.kernels.running_softmax import LONGEST_HEAD

_FORMS = ["flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"]
_CHEAP = "_to_copy", "constant_pad_nd", "full", "index"


def _bias(op: Any) -> Node | None:
    return getattr(op, "attn_mask", None) or getattr(op, "attn_bias", None)


def _rules(call: AtenCall, op: Any, seed: Node | None) -> attention.Rules:
    if getattr(op, "return_debug_mask", False) or op.query.ndim != 4:
        raise Declined("with a debug mask or nested tensors")
    if not op.query.size or not op.value.size:
        raise Declined("of empty tensors")
    scale = op.query.shape[3] ** -0.5 if op.scale is None else float(op.scale)
    rules = attention.Rules(scale, op.is_causal, dropout=op.dropout_p, seed=seed)
    is_flash = call.name.removesuffix("_backward").endswith("flash_attention")
    if op.is_causal and is_flash and (more := op.key.shape[2] - op.query.shape[2]):
        shape = op.query.shape[2], op.key.shape[2]  # This form's mask ends at the last key.
        rows, columns = (maths.iota(call.owner, shape, axis) for axis in (0, 1))
        is_seen = maths.apply("le", columns, maths.add(rows, more))
        bias = maths.where(is_seen, call.node(0), -math.inf)
        return replace(rules, causal=False).with_bias(bias)
    return rules.with_bias(_bias(op))


@lowers_by_name(" ".join(f"_scaled_dot_product_{form}" for form in _FORMS))
def _attention(call: AtenCall, op: Any) -> list[Any]:
    q, seed = op.query, call.seed() if op.dropout_p else None
    found = attention.attend(q, op.key, op.value, _rules(call, op, seed))
    sums = maths.where(maths.apply("eq", found.total, 0), 0, found.log_sum_exp)
    sums = views.reshape(sums, sums.shape[: call.example[1].ndim])
    if "efficient" in call.name:  # This form pads them, or leaves them out.
        wanted = q.shape[2] + -q.shape[2] % 32 if op.compute_log_sumexp else 0
        sums = views.pad(sums, [(0, 0), (0, 0), (0, wanted - q.shape[2])])

    lengths = iter([q.shape[2], op.key.shape[2]])

    def state(example: Any) -> Any:
        """Every element of the generator's state is the seed."""
        if not isinstance(example, torch.Tensor):
            return None if example is None else next(lengths)
        value = call.node(seed or 0, dtype_for(example.dtype))
        return views.broadcast(value, list(map(hint, example.shape)))

    return [found.result, sums, *map(state, call.example[2:])]


@lowers_by_name(" ".join(f"_scaled_dot_product_{form}_backward" for form in _FORMS))
def _attention_backward(call: AtenCall, op: Any) -> list[Node | None]:
    seed = None
    if op.dropout_p:
        state = views.reshape(op.philox_seed, [-1])
        seed = maths.cast(views.select(state, 0, 0), dtypes.int64)
    rules, q, bias = _rules(call, op, seed), op.query, _bias(op)
    wants_bias = bias is not None and getattr(op, "grad_input_mask", [False])[-1]
    sums = views.reshape(views.slice_(op.logsumexp, 2, slice(q.shape[2])), (*q.shape[:3], 1))
    grad = op.grad_out_ if "efficient" in call.name else op.grad_out
    rules = rules.without_band() if wants_bias else rules
    *found, to_scores = attention.gradients(grad, (q, op.key, op.value), op.out, sums, rules)
    to_bias = _summed_to(to_scores, bias.shape) if bias and wants_bias else None
    return [*found, to_bias][: len(call.example)]


def _summed_to(x: Node, shape: Shape) -> Node:
    padded = (1,) * (x.ndim - len(shape)) + shape
    return views.reshape(maths.reduce(x, "add", [a for a, n in enumerate(padded) if n == 1]), shape)


def recompute_masks(joint: Any) -> None:
    """Have the backward graph make a mask again from its vectors, instead of saving the matrix."""
    pending = [
        x
        for fx_node in joint.graph.nodes
        if name_of(fx_node.target).startswith("_scaled_dot_product_")
        for x in [*fx_node.args[3:4], fx_node.kwargs.get("attn_mask")]
        if isinstance(x, torch.fx.Node) and "backward" not in name_of(fx_node.target)
    ]
    while pending:
        target, meta = (fx_node := pending.pop()).target, fx_node.meta
        is_cheap = torch.Tag.pointwise in getattr(target, "tags", ())
        is_cheap = is_cheap or getattr(target, "is_view", False) or name_of(target) in _CHEAP
        is_matrix = (
            is_cheap and sum(hint(n) > 1 for n in getattr(meta["val"], "shape", ())[-2:]) == 2
        )
        if is_matrix and "recompute" not in meta:
            meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
            pending += fx_node.all_input_nodes


def keep_whole(module: Any) -> None:
    """In Dynamo's graph, replace each call that torch would take apart into a matrix of scores."""
    for fx_node in module.graph.find_nodes(
        op="call_function", target=functional.scaled_dot_product_attention
    ):
        fx_node.target = _whole_attention
    module.recompile()


def _whole_attention(*args: Any, **kwargs: Any) -> Any:
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    named = {x.name: x.default_value for x in schema.arguments}
    op = SimpleNamespace(**(named | dict(zip(named, args, strict=False)) | kwargs))
    usual = functional.scaled_dot_product_attention(*args, **kwargs)  # It checks the arguments.
    arrays, mask = (op.query, op.key, op.value), op.attn_mask
    is_lowered = all(
        type(x) is type(usual) and x.ndim == 4 and x.numel() and x.shape[3] <= LONGEST_HEAD
        for x in arrays
    )
    if not is_lowered or any(x.shape[0] != usual.shape[0] for x in arrays):
        return usual
    if op.query.shape[1] != usual.shape[1] or not _is_taken_apart(op):
        return usual
    q, k, v = (x.to(usual.dtype) for x in arrays)  # As autocast would.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if mask is not None:
        mask = q.new_zeros(()).where(mask, -math.inf) if mask.dtype is torch.bool else mask
    options = mask, True, op.dropout_p, op.is_causal
    fused = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, *options, scale=op.scale
    )
    return torch.empty_like(usual).copy_(fused[0])  # Later views count on the usual strides.


def _is_taken_apart(op: Any) -> bool:
    """On a GPU, torch has a kernel for most of these, but seldom for grouped heads."""
    is_learned = op.attn_mask is not None and op.attn_mask.requires_grad
    is_uneven = op.query.shape[3] != op.value.shape[3] or op.key.shape[1] != op.value.shape[1]
    is_scattered = any(x.stride(3) != 1 for x in (op.query, op.key, op.value))
    is_plain = op.attn_mask is None and op.query.itemsize == 2
    is_grouped = op.query.is_cuda and op.query.shape[1] != op.key.shape[1] and not is_plain
    return bool(op.dropout_p or is_learned or is_uneven or is_scattered or is_grouped)
