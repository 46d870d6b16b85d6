"""The gradient of an `mma` in `chains`, with float32 sums and operands no wider than it needs.

An infinity or a NaN in one operand spoils a whole line of the forward result. If that line has no
gradient, it is left out. If it has one, the operand's gradient is not finite in any case.
"""

from collections.abc import Sequence

from tilec.autodiff.chains import Chains
from tilec.autodiff.numbers import nonzero, only
from tilec.autodiff.products import operand_dtype, turned, whole
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Kernel, Op, OpDef, Value
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType

_FRACTION_BITS, _BIAS = 23, 127  # Of a float32.
_PEAK = 14  # The greatest exponent at which nothing rounds to a float16 infinity.
_LEAST_COLUMNS = 8  # Of a tensor-core instruction.

# The sums along the last axis. This becomes an `mma` only at the end, as those never leave a loop.
_row_sums = OpDef("row_sums(x)", lambda op: TileType(dtypes.float32, (*op["x"].shape[:-1], 1)))


def chained_gradient(chains: Chains, op: Op, name: str, g: Value, other: Value) -> Value:
    """That of the operand "a" or "b", given the result's and the other operand, as replayed."""
    scale, turn = None, chains.is_row_major(op, name)
    if chains.fits_float16(op, op[name]):
        g, scale = _in_float16(g)
    else:
        g = build.cast(g, operand_dtype(other.dtype))
    # Care is needed only if `other` is not finite and `g` has a line of zeros. One of these tests
    # is enough, so take one that can leave the loop.
    if chains.only_sums(op) and not chains.is_steady(op, op["b" if name == "a" else "a"]):
        lines = _line_sizes(g, name)
        needs_care = ~nonzero(whole(lines, ops.minimum))
    else:
        lines, total = None, whole(_computable(other) * 0, ops.add)
        needs_care = ops.ne(total, total)

    def product(x: Value) -> Value:
        a, b = (g, turned(x)) if name == "a" else (turned(x), g)
        return _mma(turned(b), turned(a)) if turn else _mma(a, b)

    def without_idle_lines() -> list[Value]:
        is_used = build.broadcast(nonzero(lines or _line_sizes(g, name)), other.shape)
        return [product(build.cast(only(is_used, _computable(other)), g.dtype))]

    usual = product(build.cast(other, g.dtype))
    (found,) = build.branch(needs_care, without_idle_lines, lambda: [usual])
    found = found * build.broadcast(scale, found.shape) if scale else found
    return turned(found) if turn else found


def _in_float16(g: Value) -> tuple[Value, Value]:
    """`g` over a power of two, and that power. It is NaN if `g` holds an infinity."""
    peak = whole(ops.abs_(g), ops.maximum)
    exponent = (ops.bitcast(peak, dtype=dtypes.int32) >> _FRACTION_BITS) - _PEAK
    exponent = ops.maximum(exponent, build.full(1))
    power, inverse = (
        ops.bitcast(biased << _FRACTION_BITS, dtype=dtypes.float32)
        for biased in (exponent, 2 * _BIAS - exponent)
    )
    return build.cast(g * build.broadcast(inverse, g.shape), dtypes.float16), power + peak * 0


def _computable(x: Value) -> Value:
    return build.cast(x, dtypes.float32) if x.dtype.restricted else x


def _mma(a: Value, b: Value) -> Value:
    return ops.mma(a, b, build.full(0, dtypes.float32, (*a.shape[:-1], b.shape[-1])))


def _line_sizes(g: Value, name: str) -> Value:
    """For the gradient of "a" a number for each column of `g`, and for "b" one for each row.

    It is zero only where the whole line is.
    """
    sizes = build.cast(ops.abs_(_computable(g)), g.dtype)
    return turned(_row_sums(turned(sizes))) if name == "a" else _row_sums(sizes)


def expand_row_sums(kernel: Kernel) -> Kernel:
    """A line may run through all warps, and tensor cores sum it in far fewer registers."""
    is_needed = any(op.kind is _row_sums for op in kernel.body.walk())
    return _Expander().run(kernel) if is_needed else kernel


class _Expander(Rewriter):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is not _row_sums:
            return self.clone(op, operands).results
        (x,) = operands
        sums = _mma(x, build.full(1, x.dtype, (*x.shape[:-2], x.shape[-1], _LEAST_COLUMNS)))
        return [build.reduce(sums, len(x.shape) - 1, ops.maximum)]
