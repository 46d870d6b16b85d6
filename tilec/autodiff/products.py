"""The gradient of `mma`: two more products, on tensor cores if the forward one is.

Their operands have the digits of the forward operands, and the range of float32. For float16 that
means tfloat32, unless `narrow_products` finds that the gradient holds nothing but float16 numbers.
"""

import math
from collections.abc import Sequence

from tilec.autodiff.numbers import (
    Number,
    Scaled,
    by_lines,
    clamped,
    exponent_of,
    nonzero,
    only,
    power_of_two,
    widest,
)
from tilec.ir import build, dtypes, ops
from tilec.ir.bits import is_power_of_two
from tilec.ir.core import Kernel, Op, OpDef, Value
from tilec.ir.dtypes import DType
from tilec.ir.rewrite import Rewriter


def product_gradients(g: Number, a: Value, b: Value) -> tuple[Number, Number]:
    rank = len(a.shape)
    return _operand_gradient(g, turned(b), rank - 1), _operand_gradient(g, turned(a), rank - 2)


def turned(x: Value) -> Value:
    rank = len(x.shape)
    return ops.permute(x, axes=(*range(rank - 2), rank - 1, rank - 2))


def operand_dtype(dtype: DType) -> DType:
    if dtype is dtypes.float16:
        return dtypes.tfloat32
    return dtype if dtype.bitwidth > 8 else dtypes.bfloat16


def _operand_gradient(g: Number, x: Value, axis: int) -> Number:
    """The product that sums over this axis of `g`: `g @ x` for the last, and otherwise `x @ g`."""
    if isinstance(g, Scaled):
        return by_lines(lambda g: _product(g, x, axis), g, axis, _peak(g.digits, x, axis))
    if g.dtype is widest(x.dtype):
        return _product(g, x, axis)
    # Tensor cores have less range than `g`, so each line's power of two goes round them.
    shift = clamped(build.reduce(exponent_of(g), axis, ops.maximum) - _peak(g, x, axis))
    scaled = g * build.broadcast(power_of_two(-shift), g.shape)
    found = build.cast(_product(build.cast(scaled, dtypes.float32), x, axis), dtypes.float64)
    return found * build.broadcast(power_of_two(shift), found.shape)


def _peak(g: Value, x: Value, axis: int) -> Value | int:
    """The greatest exponent in `g` at which no sum overflows. It leaves the most room below."""
    total = widest(x.dtype)
    room = int(total.finfo.maxexp) - g.shape[axis].bit_length() - 3
    if (limit := int(x.dtype.finfo.maxexp)) < room // 2:
        return room - limit
    size = ops.abs_(build.cast(x, total))
    size = whole(only(size < math.inf, size), ops.maximum)
    exponent = ops.maximum(exponent_of(build.cast(size, dtypes.float64)), build.full(0))
    return build.broadcast(room - exponent, [*g.shape[:axis], 1, *g.shape[axis + 1 :]])


def whole(x: Value, combine: OpDef) -> Value:
    if is_power_of_two(size := math.prod(x.shape)):  # Otherwise this would move elements.
        x = build.reshape(x, [size])
    for axis in reversed(range(len(x.shape))):
        x = build.reduce(x, axis, combine)
    return build.reshape(x, ())


def _product(g: Value, x: Value, axis: int) -> Value:
    """A zero in `g` counts for nothing, even against an infinity or a NaN in `x`."""
    dtype, total = operand_dtype(x.dtype), g.dtype

    def mma(g: Value, x: Value) -> Value:
        a, b = (build.cast(v, dtype) for v in ((g, x) if axis == len(g.shape) - 1 else (x, g)))
        return ops.mma(a, b, build.full(0, total, (*a.shape[:-1], b.shape[-1])))

    def without_idle_terms() -> list[Value]:
        wide = build.cast(x, total)
        is_finite = ops.abs_(wide) < math.inf
        is_spoilt = nonzero(mma(nonzero(g), ~is_finite))
        return [ops.where(is_spoilt, found, mma(g, only(is_finite, wide)))]

    found = mma(g, x)
    # Such a term is a NaN, and so is any sum that holds it. Only then is the slow way taken.
    probe = whole(found, ops.add)
    (found,) = build.branch(ops.ne(probe, probe), without_idle_terms, lambda: [found])
    return found


def narrow_products(kernel: Kernel) -> Kernel:
    """Multiply in float16, which is twice as fast, where tfloat32 operands hold just that."""
    return _Narrower().run(kernel)


class _Narrower(Rewriter):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is ops.mma and operands[0].dtype is dtypes.tfloat32:
            a, b = map(_as_half, operands[:2])
            operands = [a, b, operands[2]] if a and b else operands
        return self.clone(op, operands).results


def _as_half(x: Value, depth: int = 12) -> Value | None:
    """`x` as float16, if the few ops that made it show that nothing is lost."""
    op = x.producer
    if x.dtype is dtypes.float16:
        return x
    if x.dtype is dtypes.bool_ or x.constant == 0:
        return build.cast(x, dtypes.float16)
    if op is None or not depth:
        return None
    if op.kind is ops.cast and x.dtype.is_float and x.dtype.bitwidth >= 32:
        return _as_half(op["x"], depth - 1)
    if op.kind in (ops.reshape, ops.permute, ops.broadcast, ops.neg):
        source = _as_half(op["x"], depth - 1)
        return source and op.kind(source, **op.attrs)
    if op.kind is ops.where:
        a, b = (_as_half(side, depth - 1) for side in (op["x"], op["y"]))
        return a and b and ops.where(op["condition"], a, b)
    return None
