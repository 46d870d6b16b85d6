"""Elementwise operations that floats have exactly: rounding, signs, classes and `fma`."""

import math
from typing import Any

from tilec.frontend.language import arithmetic, checks, comparison
from tilec.frontend.language.promotion import (
    apply,
    arithmetic_operand,
    arithmetic_pair,
    cast,
    common_dtype,
    dtype_of,
    is_loose,
)
from tilec.frontend.language.tile import Operand, Result, Tile
from tilec.ir import dtypes, ops
from tilec.ir.core import OpDef
from tilec.ir.errors import TileValueError
from tilec.ir.types import TileType

_MOST_DECIMALS = 22  # A double holds the powers of ten up to this one.


def _float(x: Any, name: str) -> Operand:
    a = arithmetic_operand(x, name)
    if not dtype_of(a).is_float:
        checks.refuse(f"the operand of {name}", "a float", a)
    return a


def _to_whole(op: OpDef, x: Operand) -> Operand:
    return apply(op, dtype_of(x), x)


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
    return _to_whole(ops.floor, _float(x, "floor"))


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
    return _to_whole(ops.ceil, _float(x, "ceil"))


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
    return _to_whole(ops.trunc, a) if dtype_of(a).is_float else a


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
        return _to_whole(ops.rint, a)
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
    common, *others = sorted(operands, key=is_loose)  # Tiles first: a number takes their dtype.
    dtype = dtypes.float32
    if isinstance(common, Tile):
        for other in others:
            dtype = common_dtype(common, other)
            common = Tile(TileType(dtype), 0)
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
    if isinstance(a, Tile):
        return Tile(TileType(dtypes.bool_, a.shape), for_integers)
    return for_integers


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
