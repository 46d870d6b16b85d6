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
    """Whether any element along some axes, or all, is not zero. NaN is not zero.

    With no `axis` the result is a bool scalar, on which `if` and `while` can branch.
    """
    return cast(reductions.max(_truths(x, "any"), axis, keepdims=keepdims), dtypes.bool_)


def all(x: Tile, /, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """Whether no element along some axes, or all, is zero. NaN is not zero.

    With no `axis` the result is a bool scalar, on which `if` and `while` can branch.
    """
    return cast(reductions.min(_truths(x, "all"), axis, keepdims=keepdims), dtypes.bool_)
