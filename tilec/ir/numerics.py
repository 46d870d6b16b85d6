"""Exact rounding and conversion of NumPy values. Every result is rounded once.

NumPy and ml_dtypes narrow some types in two steps, and know only one rounding mode. So a number
is rounded here in float64, to a value that its dtype holds, and only then handed to them.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.ir import dtypes
from tilec.ir.dtypes import DType

Array = NDArray[Any]
DIRECTED = ("rz", "rm", "rp")


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_TO_WHOLE: dict[str, Callable[[Array], Any]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "ra": _round_half_away,
}


def convert(value: Any, target: DType, rounding: str | None = None) -> Array:
    """The meaning of `cast`."""
    x: Array = np.asarray(value)
    source = dtypes.FROM_NUMPY[x.dtype]
    with np.errstate(all="ignore"):
        if target is dtypes.bool_:
            return np.asarray(x.astype(np.float64) != 0)
        if target.is_integer:
            return _to_integer(x, target, rounding) if source.is_float else x.astype(target.numpy)
        if source is target:
            return x
        mode = rounding or "rn"
        if mode == "rn" and target in (dtypes.float32, dtypes.float64) and source.is_float:
            return x.astype(target.numpy)
        wide = x.astype(np.float64)
        if source.is_integer and source.bitwidth == 64:
            wide = _widen_integer(x, "odd" if target is not dtypes.float64 else mode)
        return wide if target is dtypes.float64 else _narrow(wide, target, mode)


def _to_integer(x: Array, target: DType, rounding: str | None) -> Array:
    """NaN gives 0, and what is out of range the nearest limit."""
    low, high = target.limits
    whole = _TO_WHOLE[rounding or "rz"](x.astype(np.float64))
    above = whole >= float(high + 1)
    inside = np.where(above | np.isnan(whole), 0, np.maximum(whole, float(low)))
    return np.where(above, target.numpy.type(high), inside.astype(target.numpy))


def _widen_integer(x: Array, mode: str) -> Array:
    """A 64-bit integer as float64. Rounding to "odd" leaves a later, coarser rounding exact."""
    high, low = (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
    nearest = np.asarray(high + low)
    error = low - (nearest - high)
    other = np.nextafter(nearest, np.copysign(np.inf, error))
    if mode == "odd":
        return np.where((error != 0) & (nearest.view(np.uint64) & 1 == 0), other, nearest)
    if mode == "ra":
        return np.where((other - nearest == 2 * error) & (error * nearest > 0), other, nearest)
    return _step(nearest, np.sign(error), mode)


def _narrow(x: Array, target: DType, mode: str) -> Array:
    info = target.finfo
    digits = 10 if target is dtypes.tfloat32 else info.nmant
    largest = (2 - 2.0**-digits) * 2.0**127 if target is dtypes.tfloat32 else float(info.max)
    if float(info.min) >= 0:  # It has no sign, and perhaps no zero.
        x = np.maximum(np.abs(x), float(info.min))
    unit = np.maximum(np.frexp(x)[1] - 1, info.minexp) - digits
    y = np.ldexp(_TO_WHOLE[mode](np.ldexp(x, -unit)), unit)
    if target is dtypes.float4_e2m1fn:  # It has no NaN.
        y = np.where(np.isnan(y), largest, y)
    if target.bitwidth > 8:
        inwards = {"rz": True, "rm": x > 0, "rp": x < 0}.get(mode, False)
        limit = np.where(np.isfinite(x) & inwards, largest, np.inf)
    else:
        limit = np.asarray(largest)
    return np.where(np.abs(y) > largest, np.copysign(limit, x), y).astype(target.numpy)


def _step(nearest: Array, side: Array, mode: str) -> Array:
    """Round by `mode`, given the nearest float and the side of it on which the true value lies."""
    wanted = {"rp": 1, "rm": -1, "rz": -np.sign(nearest.astype(np.float64))}.get(mode, 0)
    neighbour = np.nextafter(nearest, np.copysign(np.inf, side).astype(nearest.dtype))
    return np.where((side != 0) & (side == wanted), neighbour, nearest)


def round_directed(nearest: Array, operands: list[Array], excess: Any, mode: str) -> Array:
    """Correct a result that was rounded to nearest.

    `excess(result, *operands)`, on fractions, has the sign of the true value less the result.
    """

    def side(result: float, *values: float) -> int:
        if np.isnan(result) or not np.isfinite(values).all():
            return 0
        if np.isinf(result):  # An overflow, unless it comes from a division by zero.
            return 0 if 0 in values else -int(np.sign(result))
        gap = excess(Fraction(result), *map(Fraction, values))
        return int(gap > 0) - int(gap < 0)

    wide = [x.astype(np.float64) for x in (nearest, *operands)]
    return _step(nearest, np.vectorize(side, [np.int8])(*wide), mode)


def fma(x: Array, y: Array, z: Array) -> Array:
    """`x * y + z`, rounded once."""
    if x.dtype == np.float64:
        return np.asarray(np.vectorize(fma_of_doubles, [np.float64])(x, y, z))
    # The product is exact in float64. Rounding the sum to odd leaves the last rounding exact.
    product, addend = x.astype(np.float64) * y.astype(np.float64), z.astype(np.float64)
    nearest = np.asarray(product + addend)
    part = nearest - product
    error = (product - (nearest - part)) + (addend - part)
    moves = np.isfinite(nearest) & (error != 0) & (nearest.view(np.uint64) & 1 == 0)
    odd = np.where(moves, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)
    return convert(odd, dtypes.FROM_NUMPY[x.dtype])


def fma_of_doubles(x: float, y: float, z: float) -> float:
    if not (x and y and math.isfinite(x) and math.isfinite(y)):
        return x * y + z
    if not math.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def flush(x: Array) -> Array:
    """Replace float32 subnormals with a zero of their sign."""
    if x.dtype != np.float32:
        return x
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


def bits(x: Array) -> Array:
    """The same memory, as unsigned integers."""
    return x.view(f"u{x.itemsize}")


def cleared(dtype: DType) -> float:
    """The number whose bits are all zero. float8_e8m0fnu has no zero, and this is its least."""
    return 2.0**-127 if dtype is dtypes.float8_e8m0fnu else 0
