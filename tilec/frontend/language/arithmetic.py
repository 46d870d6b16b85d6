"""Elementwise arithmetic, bit operations and comparisons: what the operators of a tile call.

Operands broadcast as in NumPy, and come to a common dtype unless a function says otherwise.
"""

from typing import Any

import numpy as np

from tilec.frontend.language import checks
from tilec.frontend.language.arrays import ForeignPointer
from tilec.frontend.language.constants import wrap
from tilec.frontend.language.enums import Mode
from tilec.frontend.language.promotion import (
    apply,
    arithmetic_operand,
    arithmetic_pair,
    broadcast_together,
    cast,
    common_dtype,
    dtype_of,
    is_loose,
    promote,
    to_bool,
)
from tilec.frontend.language.tile import Operand, Result, Tile, describe, number_of
from tilec.ir import dtypes, ops
from tilec.ir.core import Builder, OpDef
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileError, TileTypeError


def _numbers(x: Any, y: Any, name: str) -> tuple[Operand, Operand, DType]:
    a, b, dtype = arithmetic_pair(x, y, name)
    if dtype is dtypes.bool_ and not is_loose(a, b):
        raise TileTypeError(
            f"{name} does not work on two bools", hint="use & or |, or .astype(tilec.int32)"
        )
    return a, b, dtype


def _integers(x: Any, y: Any, name: str) -> tuple[Operand, Operand, DType]:
    a, b, dtype = _numbers(x, y, name)
    if dtype.is_float:
        raise TileTypeError(f"{name} needs integers, not {describe(a)} and {describe(b)}")
    return a, b, dtype


def _rounded(op: OpDef, x: Any, y: Any, mode: Mode, flush_to_zero: bool) -> Operand:
    a, b, dtype = _numbers(x, y, op.name)
    return apply(op, dtype, a, b, **checks.float_options(op.name, dtype, mode, flush_to_zero))


def add(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Result:
    """`x + y`. Integers wrap at run time."""
    return _rounded(ops.add, x, y, rounding_mode, flush_to_zero)


def sub(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Result:
    """`x - y`. Integers wrap at run time."""
    return _rounded(ops.sub, x, y, rounding_mode, flush_to_zero)


def mul(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Result:
    """`x * y`. Integers wrap at run time."""
    return _rounded(ops.mul, x, y, rounding_mode, flush_to_zero)


def truediv(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Result:
    """`x / y`. Integers and bools are divided as float32."""
    a, b, dtype = arithmetic_pair(x, y, "truediv")
    dtype = dtype if dtype.is_float else dtypes.float32
    modes = "RN RZ RM RP FULL APPROX"
    attrs = checks.float_options("truediv", dtype, rounding_mode, flush_to_zero, modes)
    return apply(ops.div, dtype, a, b, **attrs)


def floordiv(x: Operand, y: Operand, /) -> Result:
    """`x // y`, which rounds down. For floats it is `floor(x / y)`."""
    a, b, dtype = _numbers(x, y, "floordiv")
    if dtype.is_float:
        return apply(ops.floor, dtype, apply(ops.div, dtype, a, b))
    return apply(ops.floordiv, dtype, a, b)


def mod(x: Operand, y: Operand, /) -> Result:
    """`x % y`, which has the sign of `y`."""
    a, b, dtype = _numbers(x, y, "mod")
    return apply(ops.mod, dtype, a, b)


def divmod(x: Operand, y: Operand, /) -> tuple[Result, Result]:
    """`(x // y, x % y)` for integers."""
    a, b, dtype = _integers(x, y, "divmod")
    return apply(ops.floordiv, dtype, a, b), apply(ops.mod, dtype, a, b)


def cdiv(x: Any, y: Any, /) -> Any:
    """Integer division that rounds up. It works outside kernels too, as when sizing a grid."""
    if type(x) is int and type(y) is int and y:
        return -(-x // y)
    try:
        Builder.current()
    except TileError:
        if isinstance(x, np.generic | np.ndarray) or isinstance(y, np.generic | np.ndarray):
            return x // y + (x % y != 0)  # Negating an unsigned integer would wrap it.
        return -(-x // y)
    a, b, dtype = _integers(x, y, "cdiv")
    return apply(ops.cdiv, dtype, a, b)


def pow(x: Operand, y: Operand, /) -> Result:
    """`x ** y`. Unless both are constants, one must be a float."""
    a, b, dtype = _numbers(x, y, "pow")
    if not dtype.is_float and None in (number_of(a), number_of(b)):
        raise TileTypeError(
            f"pow needs a float operand, not {describe(a)} and {describe(b)}",
            hint="convert the base with .astype(), or use << for powers of two",
        )
    if not dtype.is_float or is_loose(a, b) or dtype_of(b).is_float:
        return apply(ops.pow_, dtype, a, b)
    return cast(_integer_power(cast(a, dtype), b), dtype)


def _integer_power(x: Tile, n: Operand) -> Operand:
    base = x if x.dtype is dtypes.float64 else cast(x, dtypes.float32)
    known = number_of(n)
    if known in (2, 3):  # As accurate as `pow`, and far cheaper.
        return base * base if known == 2 else base * base * base
    power = apply(ops.pow_, base.dtype, base, n)
    if dtype_of(n).bitwidth <= 16 or (known is not None and -(2**24) <= known <= 2**24):
        return power
    # As a float, a large odd exponent becomes even, which loses the sign.
    odd = not_equal(bitwise_and(n, 1), 0)
    return where(bitwise_and(odd, base < 0), negative(abs(power)), power)


def _extreme(op: OpDef, x: Any, y: Any, flush_to_zero: bool, propagate_nan: bool) -> Operand:
    a, b, dtype = _numbers(x, y, op.name)
    attrs = checks.float_options(op.name, dtype, None, flush_to_zero)
    propagate = checks.flag(propagate_nan, "propagate_nan") and dtype.is_float
    return apply(op, dtype, a, b, propagate_nan=propagate, **attrs)


def minimum(
    x: Operand, y: Operand, /, *, flush_to_zero: bool = False, propagate_nan: bool = False
) -> Result:
    """The lesser of each pair. A NaN is skipped unless `propagate_nan` is true."""
    return _extreme(ops.minimum, x, y, flush_to_zero, propagate_nan)


def maximum(
    x: Operand, y: Operand, /, *, flush_to_zero: bool = False, propagate_nan: bool = False
) -> Result:
    """The greater of each pair. A NaN is skipped unless `propagate_nan` is true."""
    return _extreme(ops.maximum, x, y, flush_to_zero, propagate_nan)


def positive(x: Operand, /) -> Result:
    """`+x`, which turns a bool into int32."""
    a = arithmetic_operand(x, "a sign")
    if dtype_of(a) is not dtypes.bool_:
        return a
    return cast(a, dtypes.int32) if isinstance(a, Tile) else int(a)


def negative(x: Operand, /) -> Result:
    """`-x`. A bool becomes int32."""
    a = positive(x)
    return apply(ops.neg, dtype_of(a), a)


def abs(x: Operand, /) -> Result:
    """The absolute value. That of the least signed integer is itself."""
    a = arithmetic_operand(x, "abs")
    if isinstance(a, Tile) and a.dtype.kind in ("bool", "uint"):
        return a
    return apply(ops.abs_, dtype_of(a), a)


def _wrapping(op: OpDef, x: Any, y: Any) -> Tile:
    name, operands = f"wrapping_{op}", [checks.operand(x), checks.operand(y)]
    typed = {v.dtype for v in operands if isinstance(v, Tile)}
    if len(typed) != 1 or not all(dtype_of(v).is_integer for v in operands):
        raise TileTypeError(
            f"{name} needs integers with one dtype between them, "
            f"not {describe(x)} and {describe(y)}"
        )
    (dtype,) = typed
    a, b = broadcast_together(*(cast(v, dtype) for v in operands))
    if a.number is None or b.number is None:
        return Tile(op(a.ir, b.ir))
    exact = getattr(a.number, f"__{op}__")(b.number)
    return Tile(a.type, wrap(exact, dtype))


def wrapping_add(x: Operand, y: Operand, /) -> Tile:
    """`x + y` for integers of one dtype. Constants wrap as run-time values do."""
    return _wrapping(ops.add, x, y)


def wrapping_sub(x: Operand, y: Operand, /) -> Tile:
    """`x - y` for integers of one dtype. Constants wrap as run-time values do."""
    return _wrapping(ops.sub, x, y)


def wrapping_mul(x: Operand, y: Operand, /) -> Tile:
    """`x * y` for integers of one dtype. Constants wrap as run-time values do."""
    return _wrapping(ops.mul, x, y)


def _bitwise(op: OpDef, x: Any, y: Any) -> Operand:
    a, b, dtype = arithmetic_pair(x, y, f"bitwise_{op}")
    mixed = isinstance(a, Tile) and isinstance(b, Tile) and a.dtype is not b.dtype
    if dtype.is_float or mixed:
        raise TileTypeError(
            f"bitwise_{op} needs integers or bools of one dtype, "
            f"not {describe(a)} and {describe(b)}",
            hint="tilec.bitcast gives the bits of a float" if dtype.is_float else None,
        )
    return apply(op, dtype, a, b)


def bitwise_and(x: Operand, y: Operand, /) -> Result:
    """`x & y` for integers or bools of one dtype."""
    return _bitwise(ops.and_, x, y)


def bitwise_or(x: Operand, y: Operand, /) -> Result:
    """`x | y` for integers or bools of one dtype."""
    return _bitwise(ops.or_, x, y)


def bitwise_xor(x: Operand, y: Operand, /) -> Result:
    """`x ^ y` for integers or bools of one dtype."""
    return _bitwise(ops.xor, x, y)


def bitwise_not(x: Operand, /) -> Result:
    """`~x`, which for bools is their negation."""
    a = arithmetic_operand(x, "bitwise_not")
    if dtype_of(a).is_float:
        checks.refuse("the operand of bitwise_not", "an integer or a bool", a)
    return apply(ops.not_, dtype_of(a), a)


def invert(x: Operand, /) -> Result:
    """The operator `~`."""
    if isinstance(x, bool):
        raise TileTypeError(f"~{x} is ambiguous, as Python makes it {~int(x)}", hint="use `not`")
    return bitwise_not(x)


def logical_not(x: Operand, /) -> Result:
    """`not x`, element by element."""
    return apply(ops.not_, dtypes.bool_, to_bool(checks.operand(x, "the operand of not")))


def _shift(op: OpDef, x: Any, y: Any) -> Operand:
    a, b, dtype = arithmetic_pair(x, y, "a shift")
    if not (dtype_of(a).is_integer and dtype_of(b).is_integer):
        raise TileTypeError(f"a shift needs integers, not {describe(a)} and {describe(b)}")
    return apply(op, dtype, a, b)


def bitwise_lshift(x: Operand, y: Operand, /) -> Result:
    """`x << y`, where `y` is less than the width of the common dtype."""
    return _shift(ops.shl, x, y)


def bitwise_rshift(x: Operand, y: Operand, /) -> Result:
    """`x >> y`, which copies the sign bit of a signed dtype."""
    return _shift(ops.shr, x, y)


def _compare(op: OpDef, x: Any, y: Any) -> Operand:
    a, b, dtype = arithmetic_pair(x, y, "a comparison")
    return apply(op, dtype, a, b)


def equal(x: Operand, y: Operand, /) -> Result:
    """`x == y`."""
    return _compare(ops.eq, x, y)


def not_equal(x: Operand, y: Operand, /) -> Result:
    """`x != y`, the only comparison that is true of a NaN."""
    return _compare(ops.ne, x, y)


def less(x: Operand, y: Operand, /) -> Result:
    """`x < y`."""
    return _compare(ops.lt, x, y)


def less_equal(x: Operand, y: Operand, /) -> Result:
    """`x <= y`."""
    return _compare(ops.le, x, y)


def greater(x: Operand, y: Operand, /) -> Result:
    """`x > y`."""
    return _compare(ops.lt, y, x)


def greater_equal(x: Operand, y: Operand, /) -> Result:
    """`x >= y`."""
    return _compare(ops.le, y, x)


def where(cond: Operand, x: Operand, y: Operand, /) -> Tile:
    """`x` where `cond` is not zero, and `y` elsewhere. Both are evaluated."""
    mask = cast(checks.operand(cond, "cond"), dtypes.bool_)
    if isinstance(x, ForeignPointer):
        return x._choose(mask, y)  # type: ignore[no-any-return]
    a, b = checks.operand(x, "x"), checks.operand(y, "y")
    dtype = common_dtype(a, b)
    mask, a, b = broadcast_together(mask, promote(a, dtype), promote(b, dtype))
    if mask.number is not None:
        return a if mask.number else b
    return Tile(ops.where(mask.ir, a.ir, b.ir))
