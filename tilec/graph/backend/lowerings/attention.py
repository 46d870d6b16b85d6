"""Lowerings of `scaled_dot_product_attention` and of its gradients.

torch has a form for each of its own kernels. They differ in the names and order of their
arguments, and in the state that they keep for their gradient.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from tilec.graph.backend.calls import AtenCall, Declined, dtype_for, hint, lowers_by_name
from tilec.graph.model import attention, maths, reductions, views
from tilec.graph.model.nodes import Node, Shape
from tilec.ir import dtypes

_FORMS = ["flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"]


def _bias(op: Any) -> Node | None:
    return getattr(op, "attn_mask", None) or getattr(op, "attn_bias", None)


def _rules(call: AtenCall, op: Any, seed: Node | None) -> attention.Rules:
    if getattr(op, "return_debug_mask", False) or op.query.ndim != 4:
        raise Declined("with a debug mask or nested tensors")
    if not op.query.size:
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
    return views.reshape(
        reductions.reduce(x, "add", [a for a, n in enumerate(padded) if n == 1]), shape
    )
