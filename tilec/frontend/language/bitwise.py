"""Elementwise operations on the bits of integers and bools."""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import (
    apply,
    arithmetic_operand,
    arithmetic_pair,
    dtype_of,
    promote,
)
from tilec.frontend.language.tile import Operand, Result, Tile, describe
from tilec.ir import dtypes, ops
from tilec.ir.core import OpDef
from tilec.ir.errors import TileTypeError
from tilec.ir.types import TileType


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
    """`x & y`. On bools it is the elementwise "and", which combines masks.

    Args:
        x: A tile or a number, of integers or bools.
        y: Another. The two broadcast. If both are tiles, they must have one dtype.

    Returns:
        The bits that both have, in the operands' dtype.

    Example in a kernel:
        ```python
        i = ct.arange(4, dtype=ct.int32)
        print(ct.bitwise_and(i, 1))  # [0, 1, 0, 1]
        print((i > 0) & (i < 3))  # [0, 1, 1, 0]
        ```
    """
    return _bitwise(ops.and_, x, y)


def bitwise_or(x: Operand, y: Operand, /) -> Result:
    """`x | y`. On bools it is the elementwise "or".

    Args:
        x: A tile or a number, of integers or bools.
        y: Another. The two broadcast. If both are tiles, they must have one dtype.

    Returns:
        The bits that either has, in the operands' dtype.

    Example in a kernel:
        ```python
        print(ct.bitwise_or(ct.arange(4, dtype=ct.int32), 1))  # [1, 1, 3, 3]
        ```
    """
    return _bitwise(ops.or_, x, y)


def bitwise_xor(x: Operand, y: Operand, /) -> Result:
    """`x ^ y`. On bools it is true where they differ.

    Args:
        x: A tile or a number, of integers or bools.
        y: Another. The two broadcast. If both are tiles, they must have one dtype.

    Returns:
        The bits that just one has, in the operands' dtype.

    Example in a kernel:
        ```python
        print(ct.bitwise_xor(ct.arange(4, dtype=ct.int32), 1))  # [1, 0, 3, 2]
        ```
    """
    return _bitwise(ops.xor, x, y)


def bitwise_not(x: Operand, /) -> Result:
    """`~x`. On bools it is the elementwise "not".

    The operator refuses a loose `True` or `False`, which Python would turn into an integer.

    Args:
        x: A tile or a number, of integers or bools.

    Returns:
        Every bit flipped, in the dtype of `x`.

    Example in a kernel:
        ```python
        i = ct.arange(3, dtype=ct.uint8)
        print(ct.bitwise_not(i), ~(i > 1))  # [255, 254, 253] [1, 1, 0]
        ```
    """
    a = arithmetic_operand(x, "bitwise_not")
    if dtype_of(a).is_float:
        checks.refuse("the operand of bitwise_not", "an integer or a bool", a)
    return apply(ops.not_, dtype_of(a), a)


def invert(x: Operand, /) -> Result:
    """The operator `~`."""
    if isinstance(x, bool):
        raise TileTypeError(f"~{x} is ambiguous, as Python makes it {~int(x)}", hint="use `not`")
    return bitwise_not(x)


def _shift(op: OpDef, x: Any, y: Any) -> Operand:
    a, b, dtype = arithmetic_pair(x, y, "a shift")
    if not (dtype_of(a).is_integer and dtype_of(b).is_integer):
        raise TileTypeError(f"a shift needs integers, not {describe(a)} and {describe(b)}")
    return apply(op, dtype, a, b)


def bitwise_lshift(x: Operand, y: Operand, /) -> Result:
    """`x << y`. Bits that leave the dtype are lost.

    At run time, a count that is negative, or the dtype's width or more, gives 0. Between constants
    it is an error.

    Args:
        x: An integer tile or number.
        y: The counts. The two broadcast, and come to a common dtype.

    Returns:
        The shifted values, in the common dtype.

    Example in a kernel:
        ```python
        print(ct.bitwise_lshift(3, ct.astile((1, 7, 8), dtype=ct.uint8)))  # [6, 128, 0]
        ```
    """
    return _shift(ops.shl, x, y)


def bitwise_rshift(x: Operand, y: Operand, /) -> Result:
    """`x >> y`, which fills with the sign bit of a signed dtype, and otherwise with zeros.

    At run time, a count that is negative, or the dtype's width or more, shifts every bit out.
    Between constants it is an error.

    Args:
        x: An integer tile or number.
        y: The counts. The two broadcast, and come to a common dtype.

    Returns:
        The shifted values, in the common dtype.

    Example in a kernel:
        ```python
        print(ct.bitwise_rshift(-8, ct.astile((1, 40), dtype=ct.int32)))  # [-4, -1]
        ```
    """
    return _shift(ops.shr, x, y)


def bitwise_count(x: Operand, /) -> Result:
    """How many bits are set in the absolute value of each integer.

    So -1 gives 1, as in NumPy and Python. To count its sign bits too, convert it to unsigned first.

    Args:
        x: A tile or a number, of integers or bools.

    Returns:
        The counts, as int32.

    Example in a kernel:
        ```python
        x = ct.astile((7, -1), dtype=ct.int8)
        print(ct.bitwise_count(x), ct.bitwise_count(x.astype(ct.uint8)))  # [3, 1] [3, 8]
        ```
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
