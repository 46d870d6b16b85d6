"""Elementwise functions of floats. Unless one says otherwise, it takes integers as float32."""

import math
from typing import Any

from tilec.frontend.language import arithmetic, checks, comparison
from tilec.frontend.language.enums import Mode
from tilec.frontend.language.promotion import (
    apply,
    arithmetic_operand,
    arithmetic_pair,
    cast,
    common_dtype,
    dtype_of,
    is_loose,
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
    """Round down to a whole number. Infinities and NaN stay as they are.

    Args:
        x: A float tile or number. Integers and bools are refused.

    Returns:
        Floats of the same dtype. `astype` turns them into integers.

    Example in a kernel:
        ```python
        print(ct.floor(ct.astile((1.5, -1.5), dtype=ct.float32)))  # [1, -2]
        ```
    """
    return _function(ops.floor, _float(x, "floor"))


def ceil(x: Operand, /) -> Result:
    """Round up to a whole number. Infinities and NaN stay as they are.

    Args:
        x: A float tile or number. Integers and bools are refused.

    Returns:
        Floats of the same dtype. `cdiv` rounds a quotient of integers up.

    Example in a kernel:
        ```python
        print(ct.ceil(ct.astile((1.5, -1.5), dtype=ct.float32)))  # [2, -1]
        ```
    """
    return _function(ops.ceil, _float(x, "ceil"))


def trunc(x: Operand, /) -> Result:
    """Round toward zero, keeping the sign. Integers stay as they are.

    Args:
        x: A tile or a number.

    Returns:
        Whole numbers, in the dtype of `x`.

    Example in a kernel:
        ```python
        print(ct.trunc(ct.astile((1.7, -1.7), dtype=ct.float32)))  # [1, -1]
        ```
    """
    a = arithmetic_operand(x, "trunc")
    return _function(ops.trunc, a) if dtype_of(a).is_float else a


def round(x: Operand, /, decimals: int = 0) -> Result:
    """Round to the nearest whole number, or to `decimals` places. Ties go to the even one.

    The sign is kept, so -0.3 gives -0.0. Integers stay as they are.

    Args:
        x: A tile or a number.
        decimals: A constant from -22 to 22; a negative one needs floats. As in NumPy, it scales `x`
            by a power of ten first, and that product is itself rounded.

    Returns:
        The rounded values, in the dtype of `x`.

    Example in a kernel:
        ```python
        x = ct.astile((0.5, 1.5, 2.46), dtype=ct.float32)
        print(ct.round(x), ct.round(x, 1))  # [0, 2, 2] [0.5, 1.5, 2.5]
        ```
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
        return comparison.where(isinf(scaled), a, cast(result, dtype))
    return a if math.isinf(scaled) else result


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Result:
    """Limit each element to a range. A NaN in any operand gives NaN.

    Args:
        x: A tile or a number.
        min: The least result, or None for no limit.
        max: The greatest result, or None. Where it is below `min`, it wins.

    Returns:
        The limited values. The three broadcast, and come to a common dtype.

    Example in a kernel:
        ```python
        print(ct.clip(ct.arange(5, dtype=ct.int32), 1, 3))  # [1, 1, 2, 3, 3]
        ```
    """
    result = arithmetic_operand(x, "clip")
    if min is not None:
        result = arithmetic.maximum(result, min, propagate_nan=True)
    return result if max is None else arithmetic.minimum(result, max, propagate_nan=True)


def fma(x: Operand, y: Operand, z: Operand, /) -> Result:
    """`x * y + z`, rounded once, to the nearest, on every device and in every float dtype.

    The compiler fuses `x * y + z` where it can. Use this where the result depends on it. Integers
    wrap.

    Args:
        x: A tile or a number.
        y: The other factor.
        z: What is added. The three broadcast, and come to a common dtype.

    Returns:
        The results, in the common dtype.

    Example in a kernel:
        ```python
        x = ct.astile((4097,), dtype=ct.float32)
        print(ct.fma(x, x, -16785408))  # [1]
        ```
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
    """The magnitude of one operand with the sign of another.

    Args:
        x1: The magnitudes: a tile or a number.
        x2: The signs, in which -0.0 counts as negative. The two broadcast.

    Returns:
        Floats of the common dtype, or float32 for integers.

    Example in a kernel:
        ```python
        print(ct.copysign(2, ct.astile((5, -0.0), dtype=ct.float32)))  # [2, -2]
        ```
    """
    a, b, dtype = arithmetic_pair(x1, x2, "copysign")
    return apply(ops.copysign, dtype if dtype.is_float else dtypes.float32, a, b)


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
    """Whether each element is infinite, with either sign. NaN is not, and no integer is.

    Args:
        x: A tile or a number.

    Returns:
        Bools with the shape of `x`.

    Example in a kernel:
        ```python
        x = ct.astile((1, float("-inf"), float("nan")), dtype=ct.float32)
        print(ct.isinf(x))  # [0, 1, 0]
        ```
    """
    return _against_infinity(ops.eq, x, "isinf", for_integers=False)


def isfinite(x: Operand, /) -> Result:
    """Whether each element is neither infinite nor NaN. Every integer is.

    Args:
        x: A tile or a number.

    Returns:
        Bools with the shape of `x`.

    Example in a kernel:
        ```python
        x = ct.astile((1, float("-inf"), float("nan")), dtype=ct.float32)
        print(ct.isfinite(x))  # [1, 0, 0]
        ```
    """
    return _against_infinity(ops.lt, x, "isfinite", for_integers=True)


def isnan(x: Operand, /) -> Result:
    """Whether each element is NaN.

    Args:
        x: A float tile or number. Integers and bools are refused.

    Returns:
        Bools with the shape of `x`.

    Example in a kernel:
        ```python
        x = ct.astile((1, float("-inf"), float("nan")), dtype=ct.float32)
        print(ct.isnan(x))  # [0, 0, 1]
        ```
    """
    a = _float(x, "isnan")
    return apply(ops.ne, dtype_of(a), a, a)


def sqrt(x: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False) -> Result:
    """The square root. That of a negative number is NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        rounding_mode: `RN`, `RZ`, `RM` or `RP`, which round correctly; by default to the nearest.
            For float32, `APPROX` is quicker and may err in the last bits.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.sqrt(ct.astile((9, 0, -1), dtype=ct.float32)))  # [3, 0, nan]
        ```
    """
    return _function(ops.sqrt, x, rounding_mode, flush_to_zero, "RN RZ RM RP APPROX")


def rsqrt(x: Operand, /, *, flush_to_zero: bool = False) -> Result:
    """`1 / sqrt(x)`, which is quicker than dividing and may err in the last bits.

    Zero gives an infinity, and a negative number NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.rsqrt(ct.astile((4, 0, -1), dtype=ct.float32)))  # [0.5, inf, nan]
        ```
    """
    return _function(ops.rsqrt, x, None, flush_to_zero)


def exp(x: Operand, /, *, rounding_mode: Mode = None) -> Result:
    """`e ** x`. A result too large for the dtype is infinite, and `-inf` gives 0.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        rounding_mode: For float32: `APPROX` is quicker and less accurate than the default, `FULL`.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        x = ct.astile((1, 100, float("-inf")), dtype=ct.float32)
        print(ct.exp(x))  # [2.71828, inf, 0]
        ```
    """
    return _function(ops.exp, x, rounding_mode)


def exp2(x: Operand, /, *, flush_to_zero: bool = False) -> Result:
    """`2 ** x`. A result too large for the dtype is infinite, and `-inf` gives 0.

    For float32 with `flush_to_zero`, this is one instruction. So a softmax is quickest with
    `log2(e)` folded into its scale.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.exp2(ct.astile((3, -1), dtype=ct.float32)))  # [8, 0.5]
        ```
    """
    return _function(ops.exp2, x, None, flush_to_zero)


def expm1(x: Operand, /) -> Result:
    """`exp(x) - 1`, without the loss of accuracy near zero.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        x = ct.astile((1e-9,), dtype=ct.float32)
        print(ct.expm1(x) * 1e9, (ct.exp(x) - 1) * 1e9)  # [1] [0]
        ```
    """
    return _function(ops.expm1, x)


def log(x: Operand, /) -> Result:
    """The natural logarithm. Zero gives `-inf`, and a negative number NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.log(ct.astile((10, 0, -1), dtype=ct.float32)))  # [2.30259, -inf, nan]
        ```
    """
    return _function(ops.log, x)


def log2(x: Operand, /) -> Result:
    """The logarithm to base 2. Zero gives `-inf`, and a negative number NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.log2(ct.astile((8, 0.5, 0), dtype=ct.float32)))  # [3, -1, -inf]
        ```
    """
    return _function(ops.log2, x)


def log1p(x: Operand, /) -> Result:
    """`log(1 + x)`, without the loss of accuracy near zero. -1 gives `-inf`, and less NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        x = ct.astile((1e-9,), dtype=ct.float32)
        print(ct.log1p(x) * 1e9, ct.log(1 + x) * 1e9)  # [1] [0]
        ```
    """
    return _function(ops.log1p, x)


def sin(x: Operand, /) -> Result:
    """The sine of an angle in radians, however large. An infinity gives NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.sin(ct.arange(2, dtype=ct.float32)))  # [0, 0.84147]
        ```
    """
    return _function(ops.sin, x)


def cos(x: Operand, /) -> Result:
    """The cosine of an angle in radians, however large. An infinity gives NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.cos(ct.arange(2, dtype=ct.float32)))  # [1, 0.5403]
        ```
    """
    return _function(ops.cos, x)


def tan(x: Operand, /) -> Result:
    """The tangent of an angle in radians, however large. An infinity gives NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.tan(ct.arange(2, dtype=ct.float32)))  # [0, 1.55741]
        ```
    """
    return _function(ops.tan, x)


def sinh(x: Operand, /) -> Result:
    """The hyperbolic sine. A result too large for the dtype is infinite.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.sinh(ct.astile((1, -100), dtype=ct.float32)))  # [1.1752, -inf]
        ```
    """
    return _function(ops.sinh, x)


def cosh(x: Operand, /) -> Result:
    """The hyperbolic cosine. A result too large for the dtype is infinite.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.cosh(ct.astile((1, -100), dtype=ct.float32)))  # [1.54308, inf]
        ```
    """
    return _function(ops.cosh, x)


def tanh(x: Operand, /, *, rounding_mode: Mode = None) -> Result:
    """The hyperbolic tangent, which runs from -1 to 1.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        rounding_mode: For float32: `APPROX` is quicker than the default, `FULL`, and has about the
            accuracy of float16.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.tanh(ct.astile((1, -100), dtype=ct.float32)))  # [0.76159, -1]
        ```
    """
    return _function(ops.tanh, x, rounding_mode)


def erf(x: Operand, /) -> Result:
    """The error function, which runs from -1 to 1.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        x = ct.astile((1, -1), dtype=ct.float32)
        gelu = 0.5 * x * (1 + ct.erf(x * 0.5**0.5))
        print(gelu)  # [0.84134, -0.15866]
        ```
    """
    return _function(ops.erf, x)


def sigmoid(x: Operand, /) -> Result:
    """`1 / (1 + exp(-x))`, which runs from 0 to 1.

    A 16-bit float is computed as float32 and rounded once.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.sigmoid(ct.astile((0, 200, -200), dtype=ct.float32)))  # [0.5, 1, 0]
        ```
    """
    a = arithmetic_operand(x, "sigmoid")
    dtype = dtype_of(a) if dtype_of(a).is_float else dtypes.float32
    wide = dtype if dtype is dtypes.float64 else dtypes.float32
    decay = apply(ops.exp, wide, apply(ops.neg, wide, a))
    result = apply(ops.div, wide, 1.0, apply(ops.add, wide, 1.0, decay))
    return cast(result, dtype) if isinstance(result, Tile) else result


def atan2(x1: Operand, x2: Operand, /) -> Result:
    """The angle of the point `(x2, x1)`, in radians from -π to π.

    Args:
        x1: The point's y: a tile or a number.
        x2: Its x. The two broadcast, and at least one must be a float.

    Returns:
        The angles, in the common dtype. The origin gives 0 or π, by the signs of its zeros.

    Example in a kernel:
        ```python
        print(ct.atan2(1, ct.astile((1, -1), dtype=ct.float32)))  # [0.7854, 2.35619]
        ```
    """
    a, b, dtype = arithmetic_pair(x1, x2, "atan2")
    if not dtype.is_float:
        raise TileTypeError(f"atan2 needs floats, not {describe(a)} and {describe(b)}")
    return apply(ops.atan2, dtype, a, b)
