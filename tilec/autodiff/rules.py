"""The gradient of each op on tiles. A rule maps the result's gradient to one for each operand.

Gradients are float32, or float64 for float64, whatever the forward dtype.

A padded or masked element has a gradient of zero, but may have an infinite or NaN derivative. Their
product would spoil the sum over a broadcast operand, so a zero gradient always stays zero.
"""

import math
from collections.abc import Callable, Sequence

from tilec.ir import build, dtypes, ops
from tilec.ir.core import Op, OpDef, Value, build_block
from tilec.ir.dtypes import DType
from tilec.ir.types import TileType

# (op, gradient, result, *operands), with the replayed values. None stands for zero.
Rule = Callable[..., Sequence[Value | None]]


def gradient_dtype(dtype: DType) -> DType:
    return dtypes.float64 if dtype is dtypes.float64 else dtypes.float32


def widen(x: Value) -> Value:
    return build.cast(x, gradient_dtype(x.dtype))


def zeros_like(x: Value) -> Value:
    return build.full(0, gradient_dtype(x.dtype), x.shape)


def only(mask: Value, x: Value) -> Value:
    return ops.where(mask, x, build.full(0, x.dtype, x.shape))


def _rounded(number: float, like: Value) -> Value:
    """A constant of the IR must be one that its dtype holds exactly."""
    return build.full(float(like.dtype.numpy.type(number)), like.dtype, like.shape)


def _nonzero(x: Value) -> Value:
    return ops.ne(x, zeros_like(x))


def _is_finite_constant(x: Value) -> bool:
    return x.constant is not None and math.isfinite(x.constant)


def _chain(derivatives: Callable[..., Value | tuple[Value, ...]]) -> Rule:
    """The rule of an elementwise op, from its derivatives in terms of (result, *operands)."""

    def rule(op: Op, g: Value, *values: Value) -> list[Value]:
        found = derivatives(*(_widened(x) for x in values))
        return [
            g * d if _is_finite_constant(d) else only(_nonzero(g), g * d)
            for d in (found if isinstance(found, tuple) else (found,))
        ]

    return rule


def _widened(x: Value) -> Value:
    """As `widen`, but a constant stays recognisable."""
    if x.constant is None:
        return widen(x)
    return build.full(x.constant, gradient_dtype(x.dtype), x.shape)


def _pow(out: Value, x: Value, y: Value) -> tuple[Value, Value]:
    return only(_nonzero(y), y * ops.pow_(x, y - 1)), only(_nonzero(x), out * ops.log(x))


def _atan2(out: Value, y: Value, x: Value) -> tuple[Value, Value]:
    square = x * x + y * y
    return x / square, -y / square


def _extreme(op: Op, g: Value, out: Value, x: Value, y: Value) -> list[Value]:
    """Whichever operand the result came from has the gradient, and a tie shares it."""
    from_x, from_y = ops.eq(x, out), ops.eq(y, out)
    share = ops.where(from_x & from_y, g * 0.5, g)
    return [only(from_x, share), only(from_y, share)]


def _sum_to(x: Value, shape: Sequence[int]) -> Value:
    for axis, extent in enumerate(shape):
        if extent != x.shape[axis]:
            x = build.reduce(x, axis, ops.add)
    return x


def _permute(op: Op, g: Value, *values: Value) -> list[Value]:
    axes = op.attrs["axes"]
    return [ops.permute(g, axes=tuple(axes.index(i) for i in range(len(axes))))]


def _cat(op: Op, g: Value, out: Value, x: Value, y: Value) -> list[Value]:
    def half(side: int) -> Value:
        index = [build.full(side * (i == op.attrs["axis"])) for i in range(len(x.shape))]
        return ops.extract(g, *index, shape=x.shape)

    return [half(0), half(1)]


def _extract(op: Op, g: Value, out: Value, x: Value, *index: Value) -> list[Value | None]:
    """Double the gradient along each axis until it has the operand's shape, padding with zeros."""
    inside = build.full(True, dtypes.bool_)
    for axis, i in enumerate(index):
        i, count = build.cast(i, dtypes.int64), x.shape[axis] // out.shape[axis]
        inside &= (i >= 0) & (i < count)
        for bit in range(count.bit_length() - 1):
            upper = build.broadcast(ops.eq(i >> bit & 1, build.full(1, i.dtype)), g.shape)
            g = ops.cat(only(~upper, g), only(upper, g), axis=axis)
    return [only(build.broadcast(inside, g.shape), g), *(None for _ in index)]


def _combiner(op: Op) -> OpDef | None:
    """The op that a reduction or a scan of one tile applies to its two arguments, if it is one."""
    (block,) = op.blocks
    if len(op.operands) == 1 and len(block.ops) == 1 and block.results == block.ops[0].results:
        return block.ops[0].kind if set(block.ops[0].operands) == set(block.args) else None
    return None


def has_short_rule(op: Op) -> bool:
    extremes = (ops.maximum, ops.minimum) if op.kind is ops.reduce else ()
    return _combiner(op) in (ops.add, *extremes)


def _reduce(op: Op, g: Value, out: Value, x: Value) -> list[Value]:
    if _combiner(op) is ops.add:
        return [build.broadcast(g, x.shape)]
    chosen = ops.eq(x, build.broadcast(out, x.shape))
    ties = build.reduce(build.cast(chosen, g.dtype), op.attrs["axis"], ops.add)
    return [only(chosen, build.broadcast(g / ties, x.shape))]


def _cumsum(op: Op, g: Value, out: Value, x: Value) -> list[Value]:
    add = build_block([TileType(g.dtype)] * 2, lambda a, b: [a + b])
    attrs = op.attrs | {"reverse": not op.attrs["reverse"]}
    return ops.scan.emit(g, blocks=[add], **attrs).results


def _mma(op: Op, g: Value, out: Value, a: Value, b: Value, acc: Value) -> list[Value]:
    """Both products run at the precision of the forward operands, and so on tensor cores."""
    dtype = a.dtype if a.dtype.bitwidth > 8 else dtypes.bfloat16
    rank = len(a.shape)

    def transposed(x: Value, summed: int) -> Value:
        x = build.cast(x, dtype)
        if not _is_loaded(x):  # Rows or columns that nothing uses may be NaN.
            used = build.reduce(build.cast(_nonzero(g), dtypes.int32), summed, ops.or_)
            x = only(build.broadcast(used > 0, x.shape), x)
        return ops.permute(x, axes=(*range(rank - 2), rank - 1, rank - 2))

    narrow = build.cast(g, dtype)
    return [
        ops.mma(narrow, transposed(b, rank - 2), zeros_like(a)),
        ops.mma(transposed(a, rank - 1), narrow, zeros_like(b)),
        g,
    ]


def _is_loaded(x: Value) -> bool:
    """Whether `x` holds nothing but an array's elements and finite padding."""
    while (op := x.producer) and op.kind in (ops.cast, ops.permute, ops.reshape, ops.broadcast):
        x = op.operands[0]
    if op and op.kind is ops.gather:
        return _is_finite_constant(op.operands[2])
    return op is not None and op.kind is ops.load and math.isfinite(op.attrs["padding"])


RULES: dict[OpDef, Rule] = {
    ops.add: lambda op, g, *values: (g, g),
    ops.sub: lambda op, g, *values: (g, -g),
    ops.neg: lambda op, g, *values: (-g,),
    ops.mul: _chain(lambda out, x, y: (y, x)),
    ops.div: _chain(lambda out, x, y: (1 / y, -(x / y) / y)),
    ops.mod: _chain(lambda out, x, y: (zeros_like(x) + 1, -ops.floor((x - out) / y + 0.5))),
    ops.abs_: lambda op, g, out, x: (ops.where(x < 0, -g, only(x > 0, g)),),
    ops.minimum: _extreme,
    ops.maximum: _extreme,
    ops.sqrt: _chain(lambda out, x: 0.5 / out),
    ops.rsqrt: _chain(lambda out, x: -0.5 * out / x),
    ops.exp: _chain(lambda out, x: out),
    ops.exp2: _chain(lambda out, x: out * _rounded(math.log(2), x)),
    ops.expm1: _chain(lambda out, x: ops.exp(x)),
    ops.log: _chain(lambda out, x: 1 / x),
    ops.log2: _chain(lambda out, x: _rounded(math.log2(math.e), x) / x),
    ops.log1p: _chain(lambda out, x: 1 / (1 + x)),
    ops.sin: _chain(lambda out, x: ops.cos(x)),
    ops.cos: _chain(lambda out, x: -ops.sin(x)),
    ops.tan: _chain(lambda out, x: 1 + out * out),
    ops.sinh: _chain(lambda out, x: ops.cosh(x)),
    ops.cosh: _chain(lambda out, x: ops.sinh(x)),
    ops.tanh: _chain(lambda out, x: 1 - out * out),
    ops.erf: _chain(lambda out, x: _rounded(2 / math.sqrt(math.pi), x) * ops.exp(-x * x)),
    ops.pow_: _chain(_pow),
    ops.atan2: _chain(_atan2),
    ops.where: lambda op, g, out, mask, x, y: (None, only(mask, g), only(~mask, g)),
    # Rounding to a narrower float counts as exact, as the rounding of every other op does.
    ops.cast: lambda op, g, out, x: (build.cast(g, gradient_dtype(x.dtype)),),
    ops.broadcast: lambda op, g, out, x: (_sum_to(g, x.shape),),
    ops.reshape: lambda op, g, out, x: (build.reshape(g, x.shape),),
    ops.permute: _permute,
    ops.cat: _cat,
    ops.extract: _extract,
    ops.reduce: _reduce,
    ops.scan: _cumsum,
    ops.mma: _mma,
}
