"""Helpers that several kernels use."""

import math
from collections.abc import Callable
from typing import Any

import tilec as ct

LOG2_E = math.log2(math.e)

Int = ct.Constant[int]
Flag = ct.Constant[bool]
DType = ct.Constant[ct.DType]
Shape = ct.Constant[tuple[int, ...]]
Index = tuple[Any, ...]  # A scalar or a tile for each axis.
Pieces = Callable[[int], ct.Tile]  # The j-th tile of a row.


def accumulator(dtype: ct.DType) -> ct.DType:
    """The dtype in which to add up values of `dtype`."""
    return ct.float64 if dtype == ct.float64 else ct.float32


def widened(tile: ct.Tile) -> ct.Tile:
    return tile.astype(accumulator(tile.dtype))


def exp2(x: ct.Tile) -> Any:
    """In float32 this is one instruction, and `exp` is not."""
    return ct.exp2(x, flush_to_zero=x.dtype == ct.float32)


def unravel(number: Any, extents: Index) -> Index:
    """The coordinates of an element in row-major order. Past the end, the first is too large."""
    found: Index = ()
    for extent in ct.static_iter(extents[:0:-1]):
        number, found = number // extent, (number % extent, *found)
    return (number, *found) if len(extents) else ()


def tiles_along(extents: Index, sides: tuple[int, ...]) -> Index:
    return tuple(ct.cdiv(extents[i], sides[i]) for i in ct.static_iter(range(len(sides))))


def take_turns(count: Any, persistent: bool, work: Callable[[Any], None]) -> None:
    """Call `work` with each number below `count`: in a block each, or in any number of blocks.

    A `persistent` block loads its next operands during an epilogue, which then needs shared memory
    of its own.
    """
    if persistent:
        for turn in range(ct.bid(0), count, ct.num_blocks(0)):
            work(turn)
    else:
        work(ct.bid(0))


def split_k_range(steps: Any) -> tuple[Any, Any]:
    """This block's range of the steps of a sum, which axis 1 of the grid shares out."""
    each = ct.cdiv(steps, ct.num_blocks(1))
    return ct.bid(1) * each, min((ct.bid(1) + 1) * each, steps)


def own_pieces(extent: Any, side: int, most: int) -> tuple[Any, Any]:
    """The first and the number of this block's pieces, where axis 1 of the grid has `most` each."""
    first = ct.bid(1) * most
    return first, 1 if most == 1 else min(ct.cdiv(extent, side) - first, most)


def sum_of_products(
    operands: Callable[[int], Index], steps: Index, shape: tuple[int, ...], dtype: ct.DType
) -> ct.Tile:
    """The main loop of every matmul and convolution, over a range of steps along K.

    `operands(k)` loads the two tiles of a step, and the tensor cores get them as `dtype`.
    """
    acc = ct.zeros(shape, accumulator(dtype))
    for k in range(steps[0], steps[1]):
        left, right = operands(k)
        acc = ct.mma(left.astype(dtype), right.astype(dtype), acc)
    return acc


def sum_of_pieces(piece: Pieces, count: Any) -> ct.Tile:
    """The element-wise sum of at least one tile."""
    total = piece(0)
    for j in range(1, count):
        total += piece(j)
    return total


def sum_of_parts(part: Pieces, count: Any, at_once: int) -> ct.Tile:
    """The same, with so many loads in flight. Parts past the end must read as zeros."""

    def group(n: int) -> ct.Tile:
        total = part(n * at_once)
        for i in ct.static_iter(range(1, at_once)):
            total += part(n * at_once + i)
        return total

    return sum_of_pieces(group, ct.cdiv(count, at_once))


def held_if(whole: bool, piece: Pieces) -> Pieces:
    """If one piece is the whole row, read it now and keep it. Otherwise read each when asked."""
    if not whole:
        return piece
    held = piece(0)
    return lambda j: held


def load_matrix(array: ct.Array, index: Index, rows: int, cols: int) -> ct.Tile:
    """A tile of the last two axes. Dropping the unit axes is free: it folds into the load."""
    units = ct.static_eval((1,) * (array.ndim - 2))
    return ct.load(array, index, (*units, rows, cols)).reshape((rows, cols))


def store_matrix(array: ct.Array, index: Index, tile: ct.Tile) -> None:
    units = ct.static_eval((1,) * (array.ndim - 2))
    ct.store(array, index, tile.astype(array.dtype).reshape((*units, *tile.shape)))
