"""Helpers that several kernels use."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilec as ct

LOG2_E = math.log2(math.e)

Int = ct.Constant[int]
Flag = ct.Constant[bool]
DType = ct.Constant[ct.DType]
Shape = ct.Constant[tuple[int, ...]]
Index = tuple[Any, ...]  # A scalar or a tile for each axis.
Held = Any  # An array in a record: a `Ref` in a plan, and an `Array` in the kernel.
Pieces = Callable[[int], ct.Tile]  # The j-th tile of a row.


@dataclass(frozen=True)
class Number:
    """A run-time float with all its digits. A plain float argument is rounded to float32."""

    single: float
    bits: ct.ScalarInt64[int]

    def of(self, dtype: ct.DType, factor: float = 1) -> Any:
        """In float32 or float64. Only its product with `factor` need be in that range."""
        if dtype == ct.float32 and factor == 1:
            return self.single
        return (ct.bitcast(ct.astype(self.bits, ct.int64), ct.float64) * factor).astype(dtype)


def as_number(value: float) -> Number:
    with np.errstate(all="ignore"):
        return Number(float(np.float32(value)), *struct.unpack("q", struct.pack("d", value)))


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


def along(axis: int, block: Any, tile: tuple[int, ...]) -> Any:
    """On one axis, the coordinates of the elements of the tile that has this `block` there."""
    shape = ct.static_eval(tuple(n if d == axis else 1 for d, n in enumerate(tile)))
    return (block * tile[axis] + ct.arange(tile[axis], dtype=ct.int32)).reshape(shape)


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


def sum_of_products(
    operands: Callable[[int], Index],
    steps: Index,
    shape: tuple[int, ...],
    dtype: ct.DType,
    scale: Pieces | None = None,
) -> ct.Tile:
    """The main loop of every matmul and convolution, over a range of steps along K.

    `operands(k)` loads the two tiles of a step. The tensor cores get them as `dtype`, though they
    can mix two kinds of 8 bits. With a `scale`, each step's product is multiplied by `scale(k)`.
    """

    def operand(tile: ct.Tile) -> ct.Tile:
        return tile if tile.dtype.bitwidth == dtype.bitwidth == 8 else tile.astype(dtype)

    zeros = ct.zeros(shape, ct.static_eval(ct.int32 if dtype.is_integer else accumulator(dtype)))
    acc = zeros if scale is None else widened(zeros)
    for k in range(steps[0], steps[1]):
        left, right = operands(k)
        if scale is None:
            acc = ct.mma(operand(left), operand(right), acc)
        else:
            acc += widened(ct.mma(operand(left), operand(right), zeros)) * scale(k)
    return acc


def broadcast_index(batch: Index, array: ct.Array) -> Index:
    """On an axis of extent 1, every member of the batch reads the same matrix."""
    return tuple(min(batch[d], array.shape[d] - 1) for d in ct.static_iter(range(len(batch))))


def load_matrix(array: ct.Array, index: Index, rows: int, cols: int) -> ct.Tile:
    """A tile of the last two axes. Dropping the unit axes is free: it folds into the load."""
    units = ct.static_eval((1,) * (array.ndim - 2))
    return ct.load(array, index, (*units, rows, cols)).reshape((rows, cols))


def store_matrix(array: ct.Array, index: Index, tile: ct.Tile) -> None:
    units = ct.static_eval((1,) * (array.ndim - 2))
    ct.store(array, index, tile.astype(array.dtype).reshape((*units, *tile.shape)))
