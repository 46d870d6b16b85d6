"""Arithmetic that planners use to choose tile sizes."""

import math
from collections.abc import Iterable, Sequence

from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops.plan import GpuModel
from tilec.runtime.refs import Ref

LEAST_STEPS = 4  # In each part of a split sum.
# To add up the parts: the elements of a tile, and how many such tiles a block has in flight.
SUMMED_TILE, PARTS_AT_ONCE = 512, 8
MOST_PARTS_IN_A_TILE = 32


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def cover(n: int, least: int = 1, most: int = 2**62) -> int:
    """The smallest power of two that holds `n`, brought within the limits."""
    return max(min(1 << max(n - 1, 0).bit_length(), most), least)


def round_up(n: int, unit: int) -> int:
    """To a positive multiple."""
    return max(cdiv(n, unit), 1) * unit


def count_tiles(shape: Iterable[int], tile: Iterable[int]) -> int:
    return math.prod(cdiv(n, side) for n, side in zip(shape, tile, strict=True))


def fill(shape: Sequence[int], order: Iterable[int], size: int) -> tuple[int, ...]:
    """A tile of at most `size` elements that covers as much as it can of each axis in turn."""
    tile = [1] * len(shape)
    for axis in order:
        tile[axis] = cover(shape[axis], most=size // math.prod(tile))
    return tuple(tile)


def operand_dtype(dtype: DType, tf32: bool, target: GpuModel) -> DType:
    """What the tensor cores are given. float16 holds every 8-bit float exactly."""
    if dtype.itemsize == 1 and dtype.is_float and not target.has("mma float8"):
        return dtypes.float16
    return dtypes.tfloat32 if tf32 and dtype is dtypes.float32 else dtype


def count_splits(blocks: int, steps: int, target: GpuModel) -> int:
    """Into how many parts to cut a sum with no pipeline, so that its blocks keep memory busy."""
    enough = 8 * target.multiprocessors
    if not 0 < 2 * blocks <= enough or steps < 2 * LEAST_STEPS:
        return 1
    wanted = min(2 * enough // blocks, steps // LEAST_STEPS)
    return cdiv(steps, cdiv(steps, wanted))  # None is left empty.


def parts_in_flight(count: int) -> tuple[int, int]:
    """To add up so many parts: how many lie side by side in a tile, and the tiles in flight."""
    at_once = cover(count, most=PARTS_AT_ONCE)
    return cover(cdiv(count, at_once), most=MOST_PARTS_IN_A_TILE), at_once


def is_aligned(ref: Ref) -> bool:
    """Whether some axis is contiguous, and each run along it starts at a multiple of 16 bytes."""
    steps = sorted(step for n, step in zip(ref.shape, ref.strides, strict=True) if n > 1 and step)
    starts = (n * ref.dtype.itemsize for n in (ref.offset, *steps[1:]))
    return steps[:1] == [1] and all(n % 16 == 0 for n in starts)
