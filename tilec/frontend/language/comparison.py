"""Elementwise comparisons, and choosing by their results."""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.arrays import ForeignPointer
from tilec.frontend.language.promotion import (
    apply,
    arithmetic_pair,
    broadcast_together,
    cast,
    common_dtype,
    promote,
    to_bool,
)
from tilec.frontend.language.tile import Operand, Result, Tile
from tilec.ir import dtypes, ops
from tilec.ir.core import OpDef


def _compare(op: OpDef, x: Any, y: Any) -> Operand:
    a, b, dtype = arithmetic_pair(x, y, "a comparison")
    return apply(op, dtype, a, b)


def equal(x: Operand, y: Operand, /) -> Result:
    """`x == y`, element by element. NaN equals nothing, and -0.0 equals 0.0.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        Bools, in the shape to which the operands broadcast.

    Example in a kernel:
        ```python
        x = ct.astile((-0.0, 1, float("nan")), dtype=ct.float32)
        print(ct.equal(x, 0), x == x)  # [1, 0, 0] [1, 1, 0]
        ```
    """
    return _compare(ops.eq, x, y)


def not_equal(x: Operand, y: Operand, /) -> Result:
    """`x != y`, element by element. It is the only comparison that is true of a NaN.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        Bools, in the shape to which the operands broadcast.

    Example in a kernel:
        ```python
        x = ct.astile((0, 1, float("nan")), dtype=ct.float32)
        print(ct.not_equal(x, 0))  # [0, 1, 1]
        ```
    """
    return _compare(ops.ne, x, y)


def less(x: Operand, y: Operand, /) -> Result:
    """`x < y`, element by element. It is false if either is NaN.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        Bools, in the shape to which the operands broadcast.

    Example in a kernel:
        ```python
        print(ct.less(ct.arange(3, dtype=ct.int32), 1))  # [1, 0, 0]
        ```
    """
    return _compare(ops.lt, x, y)


def less_equal(x: Operand, y: Operand, /) -> Result:
    """`x <= y`, element by element. It is false if either is NaN.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        Bools, in the shape to which the operands broadcast.

    Example in a kernel:
        ```python
        i = ct.arange(2, dtype=ct.int32)
        print(ct.less_equal(i[None, :], i[:, None]))  # [[1, 0], [1, 1]]
        ```
    """
    return _compare(ops.le, x, y)


def greater(x: Operand, y: Operand, /) -> Result:
    """`x > y`, element by element. It is false if either is NaN.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        Bools, in the shape to which the operands broadcast.

    Example in a kernel:
        ```python
        print(ct.greater(ct.arange(3, dtype=ct.int32), 1))  # [0, 0, 1]
        ```
    """
    return _compare(ops.lt, y, x)


def greater_equal(x: Operand, y: Operand, /) -> Result:
    """`x >= y`, element by element. It is false if either is NaN.

    Args:
        x: A tile or a number.
        y: Another. The two broadcast, and come to a common dtype.

    Returns:
        Bools, in the shape to which the operands broadcast.

    Example in a kernel:
        ```python
        print(ct.greater_equal(ct.arange(3, dtype=ct.int32), 1))  # [0, 1, 1]
        ```
    """
    return _compare(ops.le, y, x)


def where(cond: Operand, x: Operand, y: Operand, /) -> Tile:
    """Choose each element from `x` or from `y`.

    Both are evaluated, so this cannot guard an access: give `gather` a `mask` for that. A NaN in
    the side that is not chosen has no effect.

    Args:
        cond: A tile or a number of any dtype. Whatever is not zero is true.
        x: The values where `cond` is true.
        y: The values elsewhere. The three broadcast, and `x` and `y` come to a common dtype.

    Returns:
        A tile of that dtype. Two loose numbers give their default, such as int32 or float32.

    Example in a kernel:
        ```python
        i = ct.arange(4, dtype=ct.int32)
        print(ct.where(i < 2, i, float("-inf")))  # [0, 1, -inf, -inf]
        ```
    """
    mask = cast(checks.operand(cond, "cond"), dtypes.bool_)
    if isinstance(x, ForeignPointer):
        return x._choose(mask, y)  # type: ignore[no-any-return]
    a, b = checks.operand(x, "x"), checks.operand(y, "y")
    dtype = common_dtype(a, b)
    mask, a, b = broadcast_together(mask, promote(a, dtype), promote(b, dtype))
    if mask.number is not None:
        return a if mask.number else b
    return Tile(ops.where(mask.ir, a.ir, b.ir))


def logical_not(x: Operand, /) -> Result:
    """`not x`, element by element."""
    return apply(ops.not_, dtypes.bool_, to_bool(checks.operand(x, "the operand of not")))
