"""The gradient of each op on tiles. A rule maps the result's gradient to one for each operand.

A gradient is as wide as `ranges` decides. `derivatives` and `products` have the ops that scale it.

A padded or masked element has a gradient of zero, but may have an infinite or NaN derivative. Their
product would spoil the sum over a broadcast operand, so a zero gradient always stays zero.
"""

import math
from collections.abc import Callable, Sequence

from tilec.autodiff.derivatives import ALGEBRAIC, BINARY, UNARY
from tilec.autodiff.numbers import (
    Number,
    Scaled,
    by_lines,
    digits,
    masked,
    nonzero,
    only,
    plus,
    summed,
)
from tilec.autodiff.products import product_gradients
from tilec.autodiff.twins import Twins
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import combiner_of
from tilec.ir.bits import is_power_of_two, log2
from tilec.ir.build import replaced
from tilec.ir.core import Op, OpDef, Value, build_block
from tilec.ir.types import TileType

# (op, gradient, result, *operands), with the replayed values. None stands for zero.
Rule = Callable[..., Sequence[Value | None]]


def pull_back(
    op: Op, g: Number, out: Value, operands: Sequence[Value], twins: Twins
) -> Sequence[Number | None]:
    """The gradients of an op's operands. `out` and `operands` are the replayed values."""
    if op.kind in SUMS:
        return SUMS[op.kind](op, g, *operands)
    if op.kind in RULES:
        found = RULES[op.kind](op, digits(g), out, *operands)
        if not isinstance(g, Scaled):
            return found
        return [x and Scaled(x, _exponent(op, g, out, operands, i)) for i, x in enumerate(found)]
    if op.kind is ops.fma:
        factors = BINARY[ops.mul](g, twins[operands[0]], twins[operands[1]])
        return [*(masked(nonzero(g), x) for x in factors), g]
    values = [twins[x] if op.kind in ALGEBRAIC else twins.near(x) for x in operands]
    if op.kind in UNARY:
        return [masked(nonzero(g), UNARY[op.kind](g, values[0]))]
    both = BINARY[op.kind](g, values[0], values[1])
    if op.kind is ops.mul and any(math.isfinite(x.constant or math.nan) for x in operands):
        return both
    return [masked(nonzero(g), x) for x in both]


def _exponent(op: Op, g: Scaled, out: Value, operands: Sequence[Value], i: int) -> Value:
    """The exponents of `g`, moved to the places in operand `i` that its digits go to."""
    if op.kind.elementwise or op.kind is ops.reduce:
        return build.broadcast(g.exponent, operands[i].shape)
    moved = RULES[op.kind](op, g.exponent, out, *operands)[i]
    assert moved is not None
    return moved


def _extreme(op: Op, g: Value, out: Value, x: Value, y: Value) -> list[Value]:
    """Whichever operand the result came from has the gradient, and a tie shares it."""
    from_x, from_y = ops.eq(x, out), ops.eq(y, out)
    share = ops.where(from_x & from_y, g * 0.5, g)
    return [only(from_x, share), only(from_y, share)]


def _broadcast(op: Op, g: Number, x: Value) -> list[Number]:
    for axis, extent in enumerate(x.shape):
        if extent != op.result.shape[axis]:
            g = summed(g, axis)
    return [g]


def _permute(op: Op, g: Value, *values: Value) -> list[Value]:
    axes = op.attrs["axes"]
    return [ops.permute(g, axes=tuple(axes.index(i) for i in range(len(axes))))]


def _cat(op: Op, g: Value, out: Value, x: Value, y: Value) -> list[Value]:
    axis = op.attrs["axis"]
    both, middle = range(g.shape[axis]), x.shape[axis]
    return [build.sliced(g, axis, side) for side in (both[:middle], both[middle:])]


def _extract(op: Op, g: Value, out: Value, x: Value, *index: Value) -> list[Value | None]:
    """Double the gradient along each axis until it has the operand's shape, padding with zeros."""
    if not all(map(is_power_of_two, x.shape + out.shape)):
        wide = [build.cast(i, dtypes.int64) for i in index]
        return [build.inserted(build.full(0, g.dtype, x.shape), wide, g), *(None for _ in index)]
    inside = build.full(True, dtypes.bool_)
    for axis, i in enumerate(index):
        i, count = build.cast(i, dtypes.int64), x.shape[axis] // out.shape[axis]
        inside &= (i >= 0) & (i < count)
        for bit in range(log2(count)):
            upper = build.broadcast(ops.eq((i >> bit) & 1, build.full(1, i.dtype)), g.shape)
            g = ops.cat(only(~upper, g), only(upper, g), axis=axis)
    return [only(build.broadcast(inside, g.shape), g), *(None for _ in index)]


def _copysign(op: Op, g: Value, out: Value, x: Value, y: Value) -> list[Value | None]:
    return [only(nonzero(x), ops.where(ops.eq(x, out), g, -g)), None]


def _take(op: Op, g: Number, x: Value, index: Value) -> list[Number | None]:
    axis = op.attrs["axis"]
    if not isinstance(g, Scaled):
        return [ops.scatter_add(g, index, axis=axis, shape=x.shape), None]
    shape = replaced(index.shape, axis, x.shape[axis])
    g = by_lines(lambda lines: ops.scatter_add(lines, index, axis=axis, shape=shape), g, axis, 0)
    for other in (i for i, n in enumerate(shape) if n != x.shape[i]):
        g = summed(g, other)
    return [g, None]


def _scatter_add(op: Op, g: Value, out: Value, x: Value, index: Value) -> list[Value | None]:
    inside = (index >= 0) & (index < g.shape[op.attrs["axis"]])
    return [only(inside, ops.take(g, index, axis=op.attrs["axis"])), None]


def has_short_rule(op: Op) -> bool:
    extremes = (ops.maximum, ops.minimum) if op.kind is ops.reduce else ()
    return combiner_of(op) in (ops.add, *extremes)


def _reduce(op: Op, g: Value, out: Value, x: Value) -> list[Value]:
    if combiner_of(op) is ops.add:
        return [build.broadcast(g, x.shape)]
    chosen = ops.eq(x, build.broadcast(out, x.shape))
    ties = build.reduce(build.cast(chosen, g.dtype), op.attrs["axis"], ops.add)
    return [only(chosen, build.broadcast(g / ties, x.shape))]


def _cumsum(op: Op, g: Number, x: Value) -> list[Number]:
    def add(*parts: Value) -> list[Value]:
        if len(parts) == 2:
            return [parts[0] + parts[1]]
        total = Scaled.of(plus(Scaled(*parts[:2]), Scaled(*parts[2:])))
        return [total.digits, total.exponent]

    tiles = [g.digits, g.exponent] if isinstance(g, Scaled) else [g]
    combiner = build_block([TileType(x.dtype) for x in tiles] * 2, add)
    attrs = op.attrs | {"reverse": not op.attrs["reverse"]}
    sums = ops.scan.emit(*tiles, blocks=[combiner], **attrs).results
    return [Scaled(*sums) if isinstance(g, Scaled) else sums[0]]


# These add elements of the gradient up, and the rest only move, share or clear them.
SUMS: dict[OpDef, Callable[..., Sequence[Number | None]]] = {
    ops.take: _take,
    ops.broadcast: _broadcast,
    ops.scan: _cumsum,
    ops.mma: lambda op, g, a, b, acc: (*product_gradients(g, a, b), g),
}
RULES: dict[OpDef, Rule] = {
    ops.add: lambda op, g, *values: (g, g),
    ops.sub: lambda op, g, *values: (g, -g),
    ops.neg: lambda op, g, *values: (-g,),
    ops.minimum: _extreme,
    ops.maximum: _extreme,
    ops.where: lambda op, g, out, mask, x, y: (None, only(mask, g), only(~mask, g)),
    # Rounding to a narrower float counts as exact, as the rounding of every other op does.
    ops.cast: lambda op, g, out, x: (g,),
    ops.reshape: lambda op, g, out, x: (build.reshape(g, x.shape),),
    ops.permute: _permute,
    ops.cat: _cat,
    ops.extract: _extract,
    ops.flip: lambda op, g, out, x: (ops.flip(g, **op.attrs),),
    ops.scatter_add: _scatter_add,
    ops.copysign: _copysign,
    ops.reduce: _reduce,
}
