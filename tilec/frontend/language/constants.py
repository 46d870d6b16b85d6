"""Numbers at compile time: their dtypes, conversion and folding.

Invariant: a folded result is the one that the running kernel would compute. Whatever cannot be
promised that (a directed rounding, `exp` of a typed constant) is left to run time.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.frontend.language.tile import describe
from tilec.ir import dtypes, numerics, ops
from tilec.ir.core import OPS, OpDef
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileValueError


def default_dtype(number: float) -> DType:
    """The dtype of a loose number that meets no other."""
    if isinstance(number, bool):
        return dtypes.bool_
    if isinstance(number, float):
        return dtypes.float32
    for dtype in (dtypes.int32, dtypes.int64, dtypes.uint64):
        if fits(number, dtype):
            return dtype
    raise TileValueError(f"{describe(number)} does not fit in 64 bits")


def fits(number: float, dtype: DType) -> bool:
    low, high = dtype.limits
    return low <= number <= high


def wrap(number: int, dtype: DType) -> int:
    low, high = dtype.limits
    return (number - low) % (high - low + 1) + low


def convert(number: float, dtype: DType, rounding: str | None = None) -> Any:
    """What a cast gives. It is an error if the language gives the cast no value."""
    if dtype is dtypes.bool_:
        return bool(number)
    if dtype.is_float:
        return float(numerics.convert(number, dtype, rounding))
    if isinstance(number, int):
        return wrap(number, dtype)
    if not math.isfinite(number) or not fits(int(number), dtype):
        raise TileValueError(f"{number} has no value in {dtype}")
    return int(number)


def holds(dtype: DType, number: float) -> bool:
    """Whether a float dtype has exactly this value, be it NaN or a signed zero."""
    return bool(convert(number, dtype).hex() == number.hex())


def _extreme(pick: Callable[..., Any]) -> Callable[..., Any]:
    def fold(x: float, y: float, propagate_nan: bool = False) -> Any:
        if math.isnan(x) or math.isnan(y):
            return math.nan if propagate_nan else y if math.isnan(x) else x
        return pick(x, y, key=lambda v: (v, math.copysign(1, v)))  # -0.0 is below 0.0.

    return fold


def _power(x: float, y: float) -> Any:
    if isinstance(x, int) and isinstance(y, int) and y >= 0:
        if abs(x) > 1 and y > 64:
            raise TileValueError(f"{x} ** {y} does not fit in 64 bits")
        return x**y
    return x**y if x == 0 else _in_double(np.power)(x, y)


def _shift_left(x: int, count: int) -> int:
    if x and count > 64:
        raise TileValueError(f"{x} << {count} does not fit in 64 bits")
    return x << min(count, 64)


def _in_double(function: Callable[..., Any]) -> Callable[..., float]:
    def fold(*numbers: float) -> float:
        with np.errstate(all="ignore"):  # As at run time, a fault gives NaN or infinity.
            return float(function(*map(float, numbers)))

    return fold


# Computed in double precision and rounded, these give the run-time result in every dtype.
_EXACT: dict[OpDef, Callable[..., Any]] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.div: operator.truediv,
    ops.floordiv: operator.floordiv,
    ops.cdiv: lambda x, y: -(-x // y),
    ops.mod: operator.mod,
    ops.neg: operator.neg,
    ops.abs_: abs,
    ops.minimum: _extreme(min),
    ops.maximum: _extreme(max),
    ops.and_: operator.and_,
    ops.or_: operator.or_,
    ops.xor: operator.xor,
    ops.not_: lambda x: not x if isinstance(x, bool) else ~x,
    ops.shl: _shift_left,
    ops.shr: operator.rshift,
    ops.lt: operator.lt,
    ops.le: operator.le,
    ops.eq: operator.eq,
    ops.ne: operator.ne,
    ops.floor: _in_double(np.floor),
    ops.ceil: _in_double(np.ceil),
    ops.trunc: _in_double(np.trunc),
    ops.rint: _in_double(np.rint),
    ops.copysign: math.copysign,
    ops.sqrt: _in_double(np.sqrt),
}
_NAMED_AS_IN_NUMPY = "exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh"
_LOOSE: dict[OpDef, Callable[..., Any]] = {
    **_EXACT,
    **{OPS[name]: _in_double(getattr(np, name)) for name in _NAMED_AS_IN_NUMPY.split()},
    ops.rsqrt: _in_double(lambda x: 1 / np.sqrt(x)),
    ops.atan2: _in_double(np.arctan2),
    ops.fma: numerics.fma_of_doubles,
    ops.erf: math.erf,
    ops.pow_: _power,
}
_WRAPPING = (ops.not_, ops.shl, ops.abs_)  # Losing the top bit is no overflow for these.


def fold_loose(op: OpDef, *numbers: float, **attrs: Any) -> Any:
    """Apply an op to numbers with no dtype. Floats are doubles, and integers have 64 bits."""
    try:
        result = _LOOSE[op](*numbers, **attrs)
    except ZeroDivisionError:
        raise TileValueError(f"{op} of {' and '.join(map(str, numbers))} divides by zero") from None
    except ValueError:
        raise TileValueError(f"the shift count {numbers[1]} is negative") from None
    default_dtype(result)
    return result


def fold_typed(op: OpDef, dtype: DType, *numbers: float, **attrs: Any) -> Any:
    """Apply an op to constants of `dtype`, or give None where only run time knows the result."""
    if op not in _EXACT and not (op is ops.pow_ and dtype.is_integer):
        return None
    if op in (ops.shl, ops.shr) and not 0 <= numbers[1] < dtype.bitwidth:
        raise TileValueError(f"{dtype} cannot be shifted by {numbers[1]} bits")
    if op is ops.pow_ and numbers[1] < 0:
        raise TileValueError(f"{numbers[0]} ** {numbers[1]} needs a float, but the base is {dtype}")
    if op in _WRAPPING and dtype.is_integer:
        return wrap(_EXACT[op](*numbers), dtype)
    result = fold_loose(op, *numbers, **attrs)
    if isinstance(result, bool):
        return result
    if dtype.is_integer and not fits(result, dtype):
        raise TileValueError(
            f"{op} of {' and '.join(map(str, numbers))} overflows {dtype}",
            hint="wrapping_add, wrapping_sub and wrapping_mul wrap instead",
        )
    return convert(result, dtype)
