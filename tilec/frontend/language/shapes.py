"""Rearranging a tile's elements, and taking or replacing parts of it."""

import math
from collections.abc import Sequence
from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import broadcast, cast
from tilec.frontend.language.tile import Operand, Shape, Tile, describe
from tilec.ir import build, dtypes, ops
from tilec.ir.errors import TileTypeError
from tilec.ir.types import TileType


def broadcast_to(x: Operand, /, shape: Shape) -> Tile:
    """Repeat `x` along new leading axes, and along axes of extent 1.

    Args:
        x: A tile or a number.
        shape: Constant extents. Counted from the last axis, each of `x` must be the same or 1.

    Returns:
        A tile of that shape.

    Example in a kernel:
        ```python
        print(ct.broadcast_to(ct.arange(2, dtype=ct.int32), (2, 2)))  # [[0, 1], [0, 1]]
        ```
    """
    return broadcast(checks.tile(x), checks.shape(shape))


def reshape(x: Operand, /, shape: Shape) -> Tile:
    """The same elements, in row-major order, in another shape.

    Adding or dropping axes of extent 1 is free. Where extents are not powers of two, merging or
    splitting axes may move elements between threads.

    Args:
        x: A tile or a number.
        shape: Constant extents with the same product. One may be -1, which takes what is left.

    Returns:
        A tile of that shape.

    Example in a kernel:
        ```python
        print(ct.reshape(ct.arange(6, dtype=ct.int32), (2, -1)))  # [[0, 1, 2], [3, 4, 5]]
        ```
    """
    a, asked = checks.tile(x), checks.integers(shape, "shape")
    rest = math.prod(checks.shape(tuple(n for n in asked if n != -1)))
    extents = tuple(a.type.size // rest if n == -1 else n for n in asked)
    if asked.count(-1) > 1 or math.prod(extents) != a.type.size:
        raise TileTypeError(f"{describe(a)} cannot be reshaped to {asked}")
    if a.number is not None:
        return Tile(TileType(a.dtype, extents), a.number)
    return Tile(build.reshape(a.ir, extents))


def expand_dims(x: Operand, /, axis: int) -> Tile:
    """Add an axis of extent 1, as a subscript such as `x[:, None]` does.

    Args:
        x: A tile or a number.
        axis: The new axis's place in the result. A negative one counts from the last.

    Returns:
        A tile with one more axis.

    Example in a kernel:
        ```python
        print(ct.expand_dims(ct.arange(2, dtype=ct.int32), -1))  # [[0], [1]]
        ```
    """
    a = checks.tile(x)
    at = checks.axis(axis, a.ndim + 1)
    return reshape(a, (*a.shape[:at], 1, *a.shape[at:]))


def permute(x: Operand, /, axes: tuple[int, ...]) -> Tile:
    """Reorder the axes.

    Args:
        x: A tile.
        axes: Each axis of `x` once. Axis `i` of the result is axis `axes[i]` of `x`.

    Returns:
        A tile with the same elements.

    Example in a kernel:
        ```python
        print(ct.permute(ct.zeros((2, 3, 4), ct.int32), (2, 0, 1)).shape)  # (4, 2, 3)
        ```
    """
    a = checks.tile(x)
    order = checks.permutation(axes, a.ndim, "axes")
    return a if order == tuple(range(a.ndim)) else Tile(ops.permute(a.ir, axes=order))


def transpose(x: Operand, /, axis0: int | None = None, axis1: int | None = None) -> Tile:
    """Swap two axes.

    Args:
        x: A tile with two axes or more.
        axis0: One axis. If `x` has only two, both may be left out.
        axis1: The other. A negative one counts from the last.

    Returns:
        A tile with the same elements.

    Example in a kernel:
        ```python
        print(ct.transpose(ct.astile(((1, 2), (3, 4)), dtype=ct.int32)))  # [[1, 3], [2, 4]]
        ```
    """
    a = checks.tile(x)
    if a.ndim < 2:
        checks.refuse("x", "of rank 2 or more", a)
    if axis0 is None and axis1 is None and a.ndim == 2:
        axis0, axis1 = 0, 1
    if axis0 is None or axis1 is None:
        raise TileTypeError(f"transpose needs both axis0 and axis1 for {describe(a)}")
    i, j = checks.axis(axis0, a.ndim, "axis0"), checks.axis(axis1, a.ndim, "axis1")
    return permute(a, tuple({i: j, j: i}.get(k, k) for k in range(a.ndim)))


def cat(tiles: tuple[Tile, ...], /, axis: int) -> Tile:
    """Join tiles end to end.

    Args:
        tiles: A tuple of one tile or more. They have one dtype, and agree on every axis but `axis`.
        axis: A constant. A negative one counts from the last.

    Returns:
        A tile whose extent along `axis` is the sum of theirs.

    Example in a kernel:
        ```python
        x = ct.arange(3, dtype=ct.int32)
        print(ct.cat((x[1:], x[:1], -x), 0))  # [1, 2, 0, 0, -1, -2]
        ```
    """
    if not isinstance(tiles, tuple) or not tiles:
        checks.refuse("tiles", "a tuple of one tile or more", tiles)
    parts = [checks.tile(x, "each tile") for x in tiles]
    at = checks.axis(axis, parts[0].ndim)
    if len({(x.dtype, x.ndim, x.shape[:at], x.shape[at + 1 :]) for x in parts}) > 1:
        checks.refuse("tiles", f"of one dtype, and of one shape but for axis {at}", tiles)
    return Tile(build.joined([x.ir for x in parts], at)) if len(parts) > 1 else parts[0]


def tile_index(index: Any, rank: int) -> list[Tile]:
    """An index that counts tiles: a signed scalar, of at least 32 bits, for each axis."""
    entries = checks.one_per_axis(checks.items(index), rank, "index")
    for entry in entries:
        if isinstance(entry, Tile) and entry.type.size > 1:
            hint = "this index counts whole tiles; tilec.gather and tilec.scatter take offsets"
            hint = "the index comes before the tile" if entry.dtype.is_float else hint
            checks.refuse("each entry of index", "a scalar", entry, hint)
    scalars = [checks.signed_scalar(i, "each entry of index") for i in entries]
    return [i if i.dtype is dtypes.int64 else cast(i, dtypes.int32) for i in scalars]


def _part(x: Tile, index: Any, shape: tuple[int, ...]) -> tuple[list[Tile], tuple[int, ...]]:
    """Check the index and shape of one cell of a grid laid over `x`."""
    extents = tuple(checks.one_per_axis(shape or (1,) * x.ndim, x.ndim, "the part's shape"))
    cell = tile_index(index, x.ndim)
    for axis, (i, whole, n) in enumerate(zip(cell, x.shape, extents, strict=True)):
        if n > whole:
            raise TileTypeError(f"a part of shape {extents} is larger than {describe(x)}")
        if i.number is not None and not 0 <= i.number * n < whole:
            raise TileTypeError(
                f"index {i.number} is outside the {-(-whole // n)} parts along axis {axis}",
                hint="the index counts parts, not elements",
            )
    return cell, extents


def extract(x: Tile, /, index: Any, shape: Shape) -> Tile:
    """Cut a tile into parts, and take one, as `load` does with an array.

    Where `shape` does not divide the shape of `x`, the last part is filled up with zeros. A
    run-time index outside the tile gives zeros, and a constant one is an error.

    Args:
        x: A tile.
        index: A signed scalar for each axis, which counts parts and may be a run-time value.
        shape: That of a part, no larger than `x`. `()` takes one element, as a scalar.

    Returns:
        A tile of `shape`.

    Example in a kernel:
        ```python
        x = ct.arange(5, dtype=ct.int32)
        print(ct.extract(x, 1, 2), ct.extract(x, 2, 2))  # [2, 3] [4, 0]
        ```
    """
    a, asked = checks.tile(x), checks.shape(shape)
    cell, extents = _part(a, index, asked)
    if extents == a.shape and all(i.number == 0 for i in cell):
        return reshape(a, asked)
    return reshape(Tile(ops.extract(a.ir, *(i.ir for i in cell), shape=extents)), asked)


def insert(x: Tile, /, index: Any, value: Operand) -> Tile:
    """Replace the part of a tile that `extract` would take.

    A run-time index outside the tile replaces nothing, and a constant one is an error.

    Args:
        x: A tile, which stays as it is.
        index: A signed scalar for each axis, which counts parts and may be a run-time value.
        value: The new part, with the dtype and the rank of `x`. A scalar replaces one element.

    Returns:
        A tile with the shape of `x`.

    Example in a kernel:
        ```python
        x = ct.arange(6, dtype=ct.int32)
        print(ct.insert(x, 1, ct.full(2, 9, ct.int32)))  # [0, 1, 9, 9, 4, 5]
        ```
    """
    a, part = checks.tile(x), checks.tile(value, "value")
    if part.dtype is not a.dtype:
        checks.refuse("value", f"of the tile's dtype, {a.dtype}", value)
    cell, extents = _part(a, index, part.shape)
    return Tile(build.inserted(a.ir, [i.ir for i in cell], build.reshape(part.ir, extents)))


def subscript(x: Tile, key: Any) -> Tile:
    """`x[key]`, made of `None`, `...`, constant integers and constant slices, as in NumPy."""
    shape: list[int] = []
    axis = 0
    for entry in _expand_ellipsis(checks.items(key), x):
        if entry is None:
            shape.append(1)
            continue
        positions = _positions(entry, x.shape[axis])
        if positions != range(x.shape[axis]):
            x = Tile(build.sliced(x.ir, axis, positions))
        if isinstance(entry, slice):
            shape.append(len(positions))
        axis += 1
    return reshape(x, tuple(shape))


def _expand_ellipsis(entries: Sequence[Any], x: Tile) -> list[Any]:
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise TileTypeError(f"the subscript has too many entries for {describe(x)}")
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[slice(None)] * missing, *entries[at + 1 :]]


def _positions(entry: Any, extent: int) -> range:
    if not isinstance(entry, slice):
        if isinstance(entry, Tile) and entry.number is None:
            hint = "tilec.extract takes a run-time index"
            if entry.shape:
                hint = "tilec.where applies a mask, and tilec.gather indexes an array"
            checks.refuse("a tile's subscript", "constant", entry, hint)
        i = checks.integer(entry, "a tile's subscript")
        if not -extent <= i < extent:
            raise TileTypeError(f"index {i} is outside an axis of extent {extent}")
        return range(i % extent, i % extent + 1)
    key = checks.constant_slice(entry, "each bound of a tile's slice")
    if key.step == 0:
        checks.refuse("the step of a tile's slice", "other than zero", 0)
    if not (found := range(extent)[key]):
        raise TileTypeError(f"the slice takes nothing from an axis of extent {extent}")
    return found
