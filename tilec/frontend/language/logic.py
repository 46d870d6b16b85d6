"""Whether any or all of a tile's elements are true."""

from typing import Any

from tilec.frontend.language import checks, reductions
from tilec.frontend.language.promotion import arithmetic_operand, cast
from tilec.frontend.language.reductions import Axes
from tilec.frontend.language.tile import Tile
from tilec.ir import dtypes


def _truths(x: Any, name: str) -> Tile:
    return cast(checks.tile(arithmetic_operand(x, name)), dtypes.bool_)


def any(x: Tile, /, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """Whether any element is not zero. NaN is not zero.

    Args:
        x: A tile.
        axis: An axis, a tuple of axes, or None for all. A negative one counts from the last.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.

    Returns:
        Bools. With no `axis` it is a scalar, on which `if` and `while` can branch.

    Example in a kernel:
        ```python
        x = ct.astile(((0, 0), (0, 3)), dtype=ct.int32)
        print(ct.any(x), ct.any(x, 1))  # 1 [0, 1]
        ```
    """
    return cast(reductions.max(_truths(x, "any"), axis, keepdims=keepdims), dtypes.bool_)


def all(x: Tile, /, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """Whether no element is zero. NaN is not zero.

    Args:
        x: A tile.
        axis: An axis, a tuple of axes, or None for all. A negative one counts from the last.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.

    Returns:
        Bools. With no `axis` it is a scalar, on which `if` and `while` can branch.

    Example in a kernel:
        ```python
        x = ct.astile(((1, 2), (0, 3)), dtype=ct.int32)
        print(ct.all(x), ct.all(x, 1))  # 0 [1, 0]
        ```
    """
    return cast(reductions.min(_truths(x, "all"), axis, keepdims=keepdims), dtypes.bool_)
