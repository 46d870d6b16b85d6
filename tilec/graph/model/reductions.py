"""Reductions and running totals, and what is built from them. Nothing here promotes a dtype."""

import math
from collections.abc import Sequence

from tilec.graph.model import views
from tilec.graph.model.maths import (
    add,
    apply,
    cast,
    div,
    iota,
    is_infinite,
    is_nan,
    mul,
    sub,
    where,
    widen,
)
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import ceiling
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops.kernels.moments import LONGEST_EXACT_SUM
from tilec.ops.tiling import cover

# One block takes a whole row, so a few rows longer than this are reduced in two steps.
LONGEST_ROW, FEW_ROWS, ROW_PIECE = 2**18, 256, 2**14


def identity(combine: str, dtype: DType) -> float:
    """What changes nothing when it is combined with any value."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return low if combine == "maximum" else high


def reduce(x: Node, combine: str, axes: Sequence[int]) -> Node:
    """Combine by "add", "mul", "maximum" or "minimum". The axes stay, with an extent of 1."""
    label = {"add": "sum", "mul": "prod"}.get(combine, combine[:3])
    axes = tuple(sorted(views.axes_of(x, label, axes)))
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    length, nothing = math.prod(x.shape[axis] for axis in axes), identity(combine, x.dtype)
    if length == 0 and combine in ("maximum", "minimum") and x.dtype is not dtypes.bool_:
        x.owner.refuse(f"{label} has no value for an empty axis of shape {x.shape}")
    if length == 1 or not x.size:
        return x if length == 1 else x.owner.full(nothing, shape, x.dtype)
    wide = cast(x, dtypes.int32) if x.dtype is dtypes.bool_ else widen(x)
    if length > LONGEST_ROW and math.prod(shape) < FEW_ROWS:
        rows = views.reshape(views.move(wide, axes, range(-len(axes), 0)), (-1, length))
        padded = views.pad(rows, [(0, 0), (0, -length % ROW_PIECE)], nothing)
        pieces = reduce(views.reshape(padded, (rows.shape[0], -1, ROW_PIECE)), combine, [2])
        return cast(views.reshape(reduce(pieces, combine, [1]), shape), x.dtype)
    result = x.owner.add("reduce", label, [wide], shape, wide.dtype, combine=combine, axes=axes)
    return cast(result, x.dtype)


def sum_out(x: Node, axes: Sequence[int]) -> Node:
    """The sum, without the axes."""
    return views.squeeze(reduce(x, "add", axes), axes)


def count(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in views.axes_of(x, "the reduction", axes))


def mean(x: Node, axes: Sequence[int]) -> Node:
    return cast(div(reduce(widen(x), "add", axes), count(x, axes)), x.dtype)


def _freedom(length: int, correction: float) -> float:
    return max(length - (int(correction) if float(correction).is_integer() else correction), 0)


def variance(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    centred = sub(widen(x), mean(widen(x), axes))
    squares = reduce(mul(centred, centred), "add", axes)
    return cast(div(squares, _freedom(count(x, axes), correction)), x.dtype)


def _unit_for_squares(x: Node, axes: Sequence[int]) -> Node:
    """A power of two that brings the largest of a float32 row to between 2^-32 and 2^32.

    There the squares of the row's differences, and their sum, neither overflow nor underflow.
    """
    peak = reduce(apply("abs", x), "maximum", axes)
    unit = x.owner.full(1, peak.shape, x.dtype)
    for limit, factor in ((2.0**32, 2.0**64), (2.0**96, 2.0**120)):
        unit = where(apply("lt", limit, peak), 1 / factor, unit)
        unit = where(apply("lt", peak, 1 / limit), factor, unit)
    return unit


def moments(x: Node, axes: Sequence[int], correction: float) -> tuple[Node, Node, Node]:
    """The standard deviation, the variance and the mean. All are exact for equal elements.

    A plain mean is off by a rounding of their size, and a norm would blow that up. One
    more reduction keeps the squares within float32's range.
    """
    length, source = count(x, axes), x.operands[0] if x.label == "cast" else x
    # This keeps the sum in range. That of float16 numbers always is.
    shrink = 1 if source.dtype is dtypes.float16 else 1 / cover(ceiling(length))
    total = reduce(x if shrink == 1 else mul(x, shrink), "add", axes)
    centre = div(total, mul(x.owner.full(length, (), x.dtype), shrink))
    unit, rest = None, None
    if length and x.dtype is dtypes.float32 and source.dtype is not dtypes.float16:
        unit = _unit_for_squares(x, axes)
        x, centre = mul(x, unit), mul(centre, unit)
    if source.dtype not in (dtypes.float16, dtypes.bfloat16) or length > LONGEST_EXACT_SUM:
        rough, step = centre, where(is_infinite(centre), 0, mean(sub(x, centre), axes))
        centre = add(rough, step)
        rest = sub(step, sub(centre, rough))  # What the centre is too coarse to hold.
    centred = sub(x, centre)
    squares = reduce(mul(centred, centred), "add", axes)
    if rest is not None:
        reduced = apply("maximum", sub(squares, mul(mul(rest, rest), length)), 0)
        squares = where(is_infinite(squares), squares, reduced)
    spread = div(squares, _freedom(length, correction))
    if unit is None:
        return apply("sqrt", spread), spread, centre
    size = div(1, unit)
    return mul(apply("sqrt", spread), size), mul(mul(spread, size), size), mul(centre, size)


def first_match(x: Node, extreme: Node, labels: Node, axes: Sequence[int]) -> Node:
    """The least label among the elements that equal `extreme`, or that are NaN if any is."""
    found = apply("or", apply("eq", x, extreme), is_nan(x))
    return reduce(where(found, labels, identity("minimum", labels.dtype)), "minimum", axes)


def arg_extreme(x: Node, combine: str, axis: int) -> Node:
    extreme = reduce(x, combine, [axis])
    return cast(first_match(x, extreme, iota(x.owner, x.shape, axis), [axis]), dtypes.int64)


def softmax(x: Node, axis: int) -> Node:
    powers = apply("exp", sub(widen(x), reduce(widen(x), "maximum", [axis])))
    return cast(mul(powers, div(1, reduce(powers, "add", [axis]))), x.dtype)


def scan(x: Node, combine: str, axis: int) -> Node:
    """The running sum or product."""
    rows, label = widen(views.swap(x, axis, -1)), "cumsum" if combine == "add" else "cumprod"
    result = x.owner.add("scan", label, [rows], rows.shape, rows.dtype, combine=combine)
    return cast(views.swap(result, axis, -1), x.dtype)
