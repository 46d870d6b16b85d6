"""Elementwise arithmetic: what the operators of a tile call.

Operands broadcast as in NumPy, and come to a common dtype unless a function says otherwise.
"""

from typing import Any

import numpy as np

from tilec.frontend.language import checks
from tilec.frontend.language.bitwise import bitwise_and
from tilec.frontend.language.comparison import not_equal, where
from tilec.frontend.language.constants import wrap
from tilec.frontend.language.enums import Mode
from tilec.frontend.language.promotion import (
    apply,
    arithmetic_operand,
    arithmetic_pair,
    broadcast_together,
    cast,
    dtype_of,
    is_loose,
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
    """`x + y`, element by element.

    Integers wrap at run time, but constants that overflow are an error. Two bools are refused. The
    sum fuses with a product that has no other use, and then rounds once, unless either of the two
    names a `rounding_mode`.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.
        rounding_mode: For floats: `RN`, `RZ`, `RM` or `RP`. By default it rounds to the nearest.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        The sums, in the common dtype.

    Example in a kernel:
        ```python
        x = ct.astile((1, 127), dtype=ct.int8)
        print(ct.add(x, 1))  # [2, -128]
        print(x + 0.5)  # [1.5, 127.5]
        ```
    """
    return _rounded(ops.add, x, y, rounding_mode, flush_to_zero)


def sub(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Result:
    """`x - y`, element by element. It wraps and fuses as `add` does.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.
        rounding_mode: For floats: `RN`, `RZ`, `RM` or `RP`. By default it rounds to the nearest.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        The differences, in the common dtype.

    Example in a kernel:
        ```python
        print(ct.sub(ct.arange(3, dtype=ct.uint8), 1))  # [255, 0, 1]
        ```
    """
    return _rounded(ops.sub, x, y, rounding_mode, flush_to_zero)


def mul(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Result:
    """`x * y`, element by element. It wraps and fuses as `add` does.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.
        rounding_mode: For floats: `RN`, `RZ`, `RM` or `RP`. By default it rounds to the nearest.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        The products, in the common dtype. Convert narrow integers first to keep the high bits.

    Example in a kernel:
        ```python
        x = ct.astile((1, 2), dtype=ct.int32)
        print(ct.mul(x[:, None], x))  # [[1, 2], [2, 4]]
        ```
    """
    return _rounded(ops.mul, x, y, rounding_mode, flush_to_zero)


def truediv(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Result:
    """`x / y`, element by element.

    At run time a division by zero gives an infinity, or NaN for 0 / 0. Between constants it is an
    error.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.
        rounding_mode: `RN`, `RZ`, `RM` or `RP`; by default it rounds to the nearest. For float32,
            `FULL` and `APPROX` are quicker and may err in the last bits. `APPROX` is not for
            divisors above 2¹²⁶.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        The quotients, in the common dtype if that is a float, and otherwise as float32.

    Example in a kernel:
        ```python
        print(ct.truediv(3, ct.arange(3, dtype=ct.int32)))  # [inf, 3, 1.5]
        ```
    """
    a, b, dtype = arithmetic_pair(x, y, "truediv")
    dtype = dtype if dtype.is_float else dtypes.float32
    modes = "RN RZ RM RP FULL APPROX"
    attrs = checks.float_options("truediv", dtype, rounding_mode, flush_to_zero, modes)
    return apply(ops.div, dtype, a, b, **attrs)


def floordiv(x: Operand, y: Operand, /) -> Result:
    """`x // y`, which rounds down as in Python.

    An integer divided by zero at run time gives 0. For floats this is `floor(x / y)`, so
    `1.0 // 0.1` is 10, where Python has 9.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        The quotients, in the common dtype.

    Example in a kernel:
        ```python
        y = ct.astile((2, -2, 0), dtype=ct.int32)
        print(ct.floordiv(7, y))  # [3, -4, 0]
        ```
    """
    a, b, dtype = _numbers(x, y, "floordiv")
    if dtype.is_float:
        return apply(ops.floor, dtype, apply(ops.div, dtype, a, b))
    return apply(ops.floordiv, dtype, a, b)


def mod(x: Operand, y: Operand, /) -> Result:
    """`x % y`, which has the sign of `y` as in Python.

    A divisor of zero at run time gives 0 for integers, and NaN for floats.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        The remainders, in the common dtype.

    Example in a kernel:
        ```python
        y = ct.astile((2, -2, 0), dtype=ct.int32)
        print(ct.mod(7, y))  # [1, -1, 0]
        print(7.5 % y)  # [1.5, -0.5, nan]
        ```
    """
    a, b, dtype = _numbers(x, y, "mod")
    return apply(ops.mod, dtype, a, b)


def divmod(x: Operand, y: Operand, /) -> tuple[Result, Result]:
    """`x // y` and `x % y` together. Python's `divmod` does the same in a kernel.

    Args:
        x: An integer tile or number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        The quotients and the remainders. Both are 0 where a run-time `y` is 0.

    Example in a kernel:
        ```python
        row, column = ct.divmod(ct.arange(5, dtype=ct.int32), 3)
        print(row, column)  # [0, 0, 0, 1, 1] [0, 1, 2, 0, 1]
        ```
    """
    a, b, dtype = _integers(x, y, "divmod")
    return apply(ops.floordiv, dtype, a, b), apply(ops.mod, dtype, a, b)


def cdiv(x: Any, y: Any, /) -> Any:
    """`x / y`, rounded up: how many tiles of `y` elements cover `x`.

    It works outside kernels too, as when sizing a grid. In a kernel, a run-time divisor of zero
    gives 0.

    Args:
        x: An integer tile or number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        The quotients, in the common dtype.

    Example:
        ```python
        assert ct.cdiv(1000, 256) == 4 and ct.cdiv(-7, 2) == -3
        ```
    """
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
    """`x ** y`, element by element.

    Unless both are constant, one must be a float. A negative base gives NaN if the exponent is not
    a whole number. The integer constants 2 and 3 cost only multiplications.

    Args:
        x: The base: a tile or a number.
        y: The exponent. The two broadcast, and come to a common dtype.

    Returns:
        The powers, in the common dtype.

    Example in a kernel:
        ```python
        x = ct.astile((4, -2), dtype=ct.float32)
        print(ct.pow(x, 3), x**0.5)  # [64, -8] [2, nan]
        ```
    """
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
    """The lesser of each pair. In a kernel, Python's `min` of two operands is this too.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.
        flush_to_zero: For float32: subnormal operands and results become zero.
        propagate_nan: Give NaN if either is NaN. By default that takes both.

    Returns:
        The lesser values, in the common dtype.

    Example in a kernel:
        ```python
        x = ct.astile((-1, 5, float("nan")), dtype=ct.float32)
        print(ct.minimum(x, 2))  # [-1, 2, 2]
        print(ct.minimum(x, 2, propagate_nan=True))  # [-1, 2, nan]
        ```
    """
    return _extreme(ops.minimum, x, y, flush_to_zero, propagate_nan)


def maximum(
    x: Operand, y: Operand, /, *, flush_to_zero: bool = False, propagate_nan: bool = False
) -> Result:
    """The greater of each pair. In a kernel, Python's `max` of two operands is this too.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.
        flush_to_zero: For float32: subnormal operands and results become zero.
        propagate_nan: Give NaN if either is NaN. By default that takes both.

    Returns:
        The greater values, in the common dtype.

    Example in a kernel:
        ```python
        x = ct.astile((-1, 5, float("nan")), dtype=ct.float32)
        print(ct.maximum(x, 0))  # [0, 5, 0]
        print(ct.maximum(x, 0, propagate_nan=True))  # [0, 5, nan]
        ```
    """
    return _extreme(ops.maximum, x, y, flush_to_zero, propagate_nan)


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
        result = maximum(result, min, propagate_nan=True)
    return result if max is None else minimum(result, max, propagate_nan=True)


def positive(x: Operand, /) -> Result:
    """`+x`, which turns a bool into int32."""
    a = arithmetic_operand(x, "a sign")
    if dtype_of(a) is not dtypes.bool_:
        return a
    return cast(a, dtypes.int32) if isinstance(a, Tile) else int(a)


def negative(x: Operand, /) -> Result:
    """`-x`. Integers wrap, so the least signed integer stays as it is.

    Args:
        x: A tile or a number.

    Returns:
        The negated values, in the dtype of `x`. Bools give int32.

    Example in a kernel:
        ```python
        print(ct.negative(ct.astile((3, -128), dtype=ct.int8)))  # [-3, -128]
        ```
    """
    a = positive(x)
    return apply(ops.neg, dtype_of(a), a)


def abs(x: Operand, /) -> Result:
    """The absolute value. That of the least signed integer is itself.

    Args:
        x: A tile or a number.

    Returns:
        The magnitudes, in the dtype of `x`.

    Example in a kernel:
        ```python
        print(ct.abs(ct.astile((3, -3, -128), dtype=ct.int8)))  # [3, 3, -128]
        ```
    """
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
    """`x + y` for integers, where constants wrap as run-time values do.

    With `+`, constants that overflow are an error. Use this where wrapping is meant, as in a hash.

    Args:
        x: An integer tile, or a loose integer, which is wrapped to the dtype of `y`.
        y: The same. At least one is a tile, and two tiles must have one dtype. They broadcast.

    Returns:
        The low bits of the sums, in that dtype.

    Example in a kernel:
        ```python
        print(ct.wrapping_add(ct.uint8(200), 100))  # 44
        ```
    """
    return _wrapping(ops.add, x, y)


def wrapping_sub(x: Operand, y: Operand, /) -> Tile:
    """`x - y` for integers, where constants wrap as run-time values do.

    Args:
        x: An integer tile, or a loose integer, which is wrapped to the dtype of `y`.
        y: The same. At least one is a tile, and two tiles must have one dtype. They broadcast.

    Returns:
        The low bits of the differences, in that dtype.

    Example in a kernel:
        ```python
        print(ct.wrapping_sub(ct.uint8(0), 1))  # 255
        ```
    """
    return _wrapping(ops.sub, x, y)


def wrapping_mul(x: Operand, y: Operand, /) -> Tile:
    """`x * y` for integers, where constants wrap as run-time values do.

    Args:
        x: An integer tile, or a loose integer, which is wrapped to the dtype of `y`.
        y: The same. At least one is a tile, and two tiles must have one dtype. They broadcast.

    Returns:
        The low bits of the products, in that dtype.

    Example in a kernel:
        ```python
        print(ct.wrapping_mul(ct.int32(2), 0x9E3779B9))  # 1013904242
        ```
    """
    return _wrapping(ops.mul, x, y)
