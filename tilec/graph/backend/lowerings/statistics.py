"""Lowerings of sorting, searching, counting and sampling."""

import math
from typing import Any

from tilec.graph.backend.calls import AtenCall, Declined, dtype_for, lowers, lowers_by_name
from tilec.graph.model import indexing, maths, orders, reductions, views
from tilec.graph.model.maths import add, apply, div, mul, sub, where
from tilec.graph.model.nodes import Node
from tilec.ir import dtypes


def _ordered(x: Node, dim: int, count: int | None, descending: bool) -> list[Node]:
    found = orders.first(views.swap(views.reshape(x, x.shape or [1]), dim, -1), count, descending)
    return [views.swap(y, dim, -1) if x.ndim else views.reshape(y, ()) for y in found]


lowers_by_name("sort")(lambda call, op: _ordered(op.self, op.dim, None, op.descending))
lowers_by_name("topk")(lambda call, op: _ordered(op.self, op.dim, op.k, op.largest))


@lowers_by_name("searchsorted bucketize")
def _search(call: AtenCall, op: Any) -> Node:
    table = op.boundaries if call.name == "bucketize" else op.sorted_sequence
    if getattr(op, "sorter", None):
        table = orders.take(table, op.sorter)
    common = call.common_dtype(table, op.self)
    table, x = maths.cast(table, common), call.node(op.self, common)
    sought = views.reshape(x, [x.size]) if table.ndim == 1 else x
    is_right = op.right or getattr(op, "side", None) == "right"
    return views.reshape(orders.search(table, sought, is_right), x.shape)


@lowers_by_name("histc")
def _histc(call: AtenCall, op: Any) -> Node:
    x = views.reshape(op.self, [op.self.size])
    x = maths.widen(x) if x.dtype.is_float else maths.cast(x, dtypes.int64)
    if not (op.min <= op.max and math.isfinite(op.max - op.min)):
        raise Declined("with this range")
    low, high = call.node(op.min, x.dtype), call.node(op.max, x.dtype)
    if op.min == op.max and x.size:
        low, high = (reductions.reduce(x, combine, [0]) for combine in ("minimum", "maximum"))
        is_finite = apply("and", *(apply("eq", sub(y, y), 0) for y in (low, high)))
        low = maths.checked(low, is_finite, "histc needs finite elements to find its range")
        is_point = maths.cast(apply("eq", low, high), x.dtype)
        low, high = sub(low, is_point), add(high, is_point)
    is_inside = apply("and", apply("le", low, x), apply("le", x, high))
    divide = div if x.dtype.is_float else maths.floor_divide
    place = where(is_inside, divide(mul(sub(x, low), op.bins), sub(high, low)), 0)
    place = apply("minimum", maths.cast(place, dtypes.int64), op.bins - 1)
    counter = dtypes.int32 if x.size < 2**31 else dtypes.int64
    counts = call.owner.full(0, [op.bins], counter)
    return indexing.scatter(counts, [place], maths.cast(is_inside, counter), accumulate=True)


def _exponential(call: AtenCall, shape: Any) -> Node:
    """With a mean of 1. It is never zero."""
    return apply(
        "neg",
        apply("log1p", apply("minimum", mul(maths.uniform(call.seed(), shape), -1), -(2.0**-25))),
    )


@lowers("exponential")
def _exponential_op(call: AtenCall, x: Node, lambd: float = 1, generator: Any = None) -> Node:
    if generator is not None or dtype_for(call.example.dtype) is dtypes.float64:
        raise Declined("with a generator, or of float64")
    return div(_exponential(call, x.shape), lambd)


@lowers_by_name("multinomial")
def _multinomial(call: AtenCall, op: Any) -> Node:
    if op.generator is not None:
        raise Declined("with a generator")
    weights = maths.widen(op.self)
    peak = reductions.reduce(weights, "maximum", [-1])
    is_legal = apply(
        "and", apply("le", 0, reductions.reduce(weights, "minimum", [-1])), apply("lt", 0, peak)
    )
    is_legal = apply("and", is_legal, apply("lt", peak, math.inf))
    message = "multinomial needs finite weights that are not negative, and not all zero"
    weights = div(weights, maths.checked(peak, is_legal, message))
    if op.num_samples == 1 or not op.replacement:  # A race, which the heavier tend to win.
        speeds = div(weights, maths.cast(_exponential(call, weights.shape), weights.dtype))
        return orders.first(speeds, op.num_samples, True)[1]
    # A parallel sum can differ in its last bit from one place to the next, but integers cannot.
    sums = reductions.scan(maths.cast(mul(weights, 2.0**38), dtypes.int64), "add", -1)
    total, shape = (
        views.slice_(sums, sums.ndim - 1, slice(-1, None)),
        (*sums.shape[:-1], op.num_samples),
    )
    upper, lower = (maths.cast(maths.uniform(call.seed(), shape), dtypes.float64) for _ in range(2))
    drawn = mul(add(upper, mul(lower, 2.0**-24)), maths.cast(total, dtypes.float64))
    drawn = apply("minimum", maths.cast(drawn, dtypes.int64), sub(total, 1))
    return orders.search(sums, drawn, True)
