"""Making tiles from scalars."""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import apply, broadcast, cast
from tilec.frontend.language.shapes import cat, expand_dims
from tilec.frontend.language.tile import DTypeLike, Operand, Shape, Tile
from tilec.frontend.limits import MAX_LENGTH
from tilec.ir import dtypes, ops


def full(shape: Shape, fill_value: Operand, dtype: DTypeLike) -> Tile:
    """A tile filled with one scalar, which is converted as by `astype`."""
    extents = checks.shape(shape)
    return broadcast(cast(checks.scalar(fill_value, "fill_value"), checks.dtype(dtype)), extents)


def zeros(shape: Shape, dtype: DTypeLike) -> Tile:
    """A tile of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: DTypeLike) -> Tile:
    """A tile of ones."""
    return full(shape, 1, dtype)


def arange(size: int, /, *, dtype: DTypeLike, start: Operand = 0, step: Operand = 1) -> Tile:
    """The vector `start + step * i` for `i` below `size`."""
    (count,), target = checks.shape(checks.integer(size, "size"), "size"), checks.dtype(dtype)
    # A narrow float cannot count far, so the sum is taken in a wider one and rounded once.
    work = target if target.is_integer or target is dtypes.float64 else dtypes.float32
    values: Operand = cast(Tile(ops.iota(size=count)), work)
    for op, scalar, what, neutral in ((ops.mul, step, "step", 1), (ops.add, start, "start", 0)):
        term = cast(checks.scalar(scalar, what), work)
        if term.number != neutral:
            values = apply(op, work, values, term)
    return cast(values, target)


def astile(value: Any, /, *, dtype: DTypeLike) -> Tile:
    """A tile from a scalar, or from nested tuples of scalars with the tile's shape."""
    shape: list[int] = []
    level = [value]
    while isinstance(level[0], tuple):
        shape += checks.shape(len(level[0]), "the length of each tuple")
        if any(not isinstance(row, tuple) or len(row) != shape[-1] for row in level):
            checks.refuse("value", "made of tuples with one length at each depth", value)
        if len(level) * shape[-1] > MAX_LENGTH:
            checks.refuse("value", f"at most {MAX_LENGTH} scalars", value)
        level = [item for row in level for item in row]
    target = checks.dtype(dtype)
    pieces = [expand_dims(cast(checks.scalar(x, "each element"), target), 0) for x in level]
    return cat(tuple(pieces), 0).reshape(tuple(shape))
