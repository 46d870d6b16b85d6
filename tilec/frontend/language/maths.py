"""Elementwise functions of floats. Unless one says otherwise, it takes integers as float32."""

import math
from typing import Any

from tilec.frontend.language import arithmetic, checks
from tilec.frontend.language.enums import Mode
from tilec.frontend.language.promotion import (
    apply,
    arithmetic_operand,
    arithmetic_pair,
    cast,
    common_dtype,
    dtype_of,
    is_loose,
    promote,
)
from tilec.frontend.language.tile import Operand, Result, Tile, describe
from tilec.ir import dtypes, ops
from tilec.ir.core import OpDef
from tilec.ir.errors import TileTypeError, TileValueError
from tilec.ir.types import TileType

_MOST_DECIMALS = 22  # A double holds the powers of ten up to this one.


def _function(
    op: OpDef, x: Any, mode: Mode = None, flush_to_zero: bool = False, modes: str = "FULL APPROX"
) -> Operand:
    a = arithmetic_operand(x, op.name)
    dtype = dtype_of(a) if dtype_of(a).is_float else dtypes.float32
    return apply(op, dtype, a, **checks.float_options(op.name, dtype, mode, flush_to_zero, modes))


def _float(x: Any, name: str) -> Operand:
    a = arithmetic_operand(x, name)
    if not dtype_of(a).is_float:
        checks.refuse(f"the operand of {name}", "a float", a)
    return a


def floor(x: Operand, /) -> Result:
    """Round floats down."""
    return _function(ops.floor, _float(x, "floor"))


def ceil(x: Operand, /) -> Result:
    """Round floats up."""
    return _function(ops.ceil, _float(x, "ceil"))


def trunc(x: Operand, /) -> Result:
    """Round floats toward zero, keeping their dtype and sign. Integers stay as they are."""
    a = arithmetic_operand(x, "trunc")
    return _function(ops.trunc, a) if dtype_of(a).is_float else a


def round(x: Operand, /, decimals: int = 0) -> Result:
    """Round floats to the nearest whole number, or to `decimals` places. Ties go to the even one.

    The result has the dtype of `x`: 2.5 gives 2.0, and -0.3 gives -0.0. Integers stay as they are.
    As in NumPy, `decimals` is a constant that scales `x` by a power of ten first, and that product
    is itself rounded.
    """
    a, places = arithmetic_operand(x, "round"), checks.integer(decimals, "decimals")
    dtype = dtype_of(a)
    if not dtype.is_float:
        return a if places >= 0 else checks.refuse("x, with negative decimals,", "a float", a)
    if not places:
        return _function(ops.rint, a)
    if abs(places) > _MOST_DECIMALS:
        limits = f"-{_MOST_DECIMALS} to {_MOST_DECIMALS}"
        raise TileValueError(f"decimals must be from {limits}, not {places}")
    wide = dtype if dtype is dtypes.float64 else dtypes.float32
    there, back = (ops.mul, ops.div) if places > 0 else (ops.div, ops.mul)
    scaled = apply(there, wide, a, 10.0 ** abs(places))
    result = apply(back, wide, apply(ops.rint, wide, scaled), 10.0 ** abs(places))
    if isinstance(result, Tile):  # What overflows has no digits so far down.
        return arithmetic.where(isinf(scaled), a, cast(result, dtype))
    return a if math.isinf(scaled) else result


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Result:
    """Limit each element to the range from `min` to `max`, either of which may be left out.

    The three broadcast, and come to a common dtype. A NaN in any of them gives NaN. Where `min` is
    above `max`, the result is `max`.
    """
    result = arithmetic_operand(x, "clip")
    if min is not None:
        result = arithmetic.maximum(result, min, propagate_nan=True)
    return result if max is None else arithmetic.minimum(result, max, propagate_nan=True)


def fma(x: Operand, y: Operand, z: Operand, /) -> Result:
    """`x * y + z`, rounded once, to the nearest, on every device and in every float dtype.

    The three broadcast, and come to a common dtype. Integers wrap, as `x * y + z` does.
    """
    operands = [arithmetic_operand(v, "fma") for v in (x, y, z)]
    if not any(dtype_of(v).is_float for v in operands):
        return arithmetic.add(arithmetic.mul(x, y), z)
    dtype = dtypes.float32
    if not is_loose(*operands):
        common, *others = sorted(operands, key=is_loose)
        for other in others:
            common = Tile(TileType(dtype := common_dtype(common, other)), 0)
    return apply(ops.fma, dtype, *operands, rounding="rn")


def copysign(x1: Operand, x2: Operand, /) -> Result:
    """The magnitude of `x1` with the sign of `x2`, in which -0.0 counts as negative."""
    a, b, dtype = arithmetic_pair(x1, x2, "copysign")
    return apply(ops.copysign, dtype if dtype.is_float else dtypes.float32, a, b)


def bitwise_count(x: Operand, /) -> Result:
    """How many bits are set in the absolute value of each integer, as int32.

    So -1 gives 1, as in NumPy and Python. To count its sign bits too, convert it to unsigned first.
    """
    a = arithmetic_operand(x, "bitwise_count")
    if dtype_of(a).is_float:
        checks.refuse("the operand of bitwise_count", "an integer or a bool", a)
    if not isinstance(a, Tile):
        return int(a).bit_count()
    if a.number is not None:
        return Tile(TileType(dtypes.int32, a.shape), a.number.bit_count())
    size = Tile(ops.abs_(a.ir)) if a.dtype.is_signed else a
    return Tile(ops.popcount(promote(size, dtypes.UNSIGNED[8 * a.dtype.itemsize]).ir))


def _against_infinity(op: OpDef, x: Any, name: str, for_integers: bool) -> Operand:
    a = arithmetic_operand(x, name)
    if (dtype := dtype_of(a)).is_float:
        return apply(op, dtype, apply(ops.abs_, dtype, a), math.inf)
    return (
        for_integers
        if not isinstance(a, Tile)
        else Tile(TileType(dtypes.bool_, a.shape), for_integers)
    )


def isinf(x: Operand, /) -> Result:
    """Whether each element is infinite, with either sign. NaN is not, and no integer is."""
    return _against_infinity(ops.eq, x, "isinf", for_integers=False)


def isfinite(x: Operand, /) -> Result:
    """Whether each element is neither infinite nor NaN. Every integer is."""
    return _against_infinity(ops.lt, x, "isfinite", for_integers=True)


def isnan(x: Operand, /) -> Result:
    """Whether each float is NaN."""
    a = _float(x, "isnan")
    return apply(ops.ne, dtype_of(a), a, a)


def sqrt(x: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False) -> Result:
    """The square root, correctly rounded unless the mode is `APPROX`."""
    return _function(ops.sqrt, x, rounding_mode, flush_to_zero, "RN RZ RM RP APPROX")


def rsqrt(x: Operand, /, *, flush_to_zero: bool = False) -> Result:
    """`1 / sqrt(x)`."""
    return _function(ops.rsqrt, x, None, flush_to_zero)


def exp(x: Operand, /, *, rounding_mode: Mode = None) -> Result:
    """`e ** x`. For float32, `APPROX` is quicker and less accurate than the default, `FULL`."""
    return _function(ops.exp, x, rounding_mode)


def exp2(x: Operand, /, *, flush_to_zero: bool = False) -> Result:
    """`2 ** x`."""
    return _function(ops.exp2, x, None, flush_to_zero)


def expm1(x: Operand, /) -> Result:
    """`exp(x) - 1`, accurate near zero."""
    return _function(ops.expm1, x)


def log(x: Operand, /) -> Result:
    """The natural logarithm."""
    return _function(ops.log, x)


def log2(x: Operand, /) -> Result:
    """The logarithm to base 2."""
    return _function(ops.log2, x)


def log1p(x: Operand, /) -> Result:
    """`log(1 + x)`, accurate near zero."""
    return _function(ops.log1p, x)


def sin(x: Operand, /) -> Result:
    """The sine of an angle in radians."""
    return _function(ops.sin, x)


def cos(x: Operand, /) -> Result:
    """The cosine of an angle in radians."""
    return _function(ops.cos, x)


def tan(x: Operand, /) -> Result:
    """The tangent of an angle in radians."""
    return _function(ops.tan, x)


def sinh(x: Operand, /) -> Result:
    """The hyperbolic sine."""
    return _function(ops.sinh, x)


def cosh(x: Operand, /) -> Result:
    """The hyperbolic cosine."""
    return _function(ops.cosh, x)


def tanh(x: Operand, /, *, rounding_mode: Mode = None) -> Result:
    """The hyperbolic tangent. For float32, `APPROX` is quicker than the default, `FULL`."""
    return _function(ops.tanh, x, rounding_mode)


def erf(x: Operand, /) -> Result:
    """The error function."""
    return _function(ops.erf, x)


def sigmoid(x: Operand, /) -> Result:
    """`1 / (1 + exp(-x))`. A 16-bit float is computed as float32 and rounded once."""
    a = arithmetic_operand(x, "sigmoid")
    dtype = dtype_of(a) if dtype_of(a).is_float else dtypes.float32
    wide = dtype if dtype is dtypes.float64 else dtypes.float32
    decay = apply(ops.exp, wide, apply(ops.neg, wide, a))
    result = apply(ops.div, wide, 1.0, apply(ops.add, wide, 1.0, decay))
    return cast(result, dtype) if isinstance(result, Tile) else result


def atan2(x1: Operand, x2: Operand, /) -> Result:
    """The angle of the point `(x2, x1)`, in radians. One operand must be a float."""
    a, b, dtype = arithmetic_pair(x1, x2, "atan2")
    if not dtype.is_float:
        raise TileTypeError(f"atan2 needs floats, not {describe(a)} and {describe(b)}")
    return apply(ops.atan2, dtype, a, b)
