"""How to cut an operation that reduces each row and then writes it: softmax, or a norm.

A row that fits the registers of a block or of a cluster is read once. Otherwise, or where few rows
would leave most SMs idle, one launch reduces ranges of each row and a second one finishes them.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import tilec as ct
from tilec.codegen import timing
from tilec.codegen.target import (
    CHIPS,
    CLUSTER_BLOCKS,
    REGISTERS_PER_SM,
    REGISTERS_PER_THREAD,
    SCHEDULERS,
    SECTOR,
    WARP,
)
from tilec.codegen.timing import Stretch, Work
from tilec.ops.kernels.common import accumulator
from tilec.ops.plan import GpuModel
from tilec.ops.tiles.pipelined import adding_microseconds
from tilec.ops.tiling import cdiv, count_tiles, cover, round_up
from tilec.runtime.facts import VECTOR_BYTES
from tilec.runtime.refs import Ref

SHARED_TILE, RANGE_TILE = 1024, 4096  # Elements that short rows share, and of a piece of a range.
EACH = (32, 64, 16)  # Elements for a thread.
MOST_WARPS, MOST_RANGES, MOST_ROWS_IN_A_CLUSTER, SPARE_REGISTERS = 16, 64, 32, 24
MOST_LOOPING = 4  # Blocks on an SM that take rows in turn.
# Cycles of a reduction: within a warp, and what more it takes across a block and across a cluster.
IN_A_WARP, IN_A_BLOCK, IN_A_CLUSTER = 200, 150, 700
TIE = 0.98  # An earlier tiling stays unless another takes less than this of its time.


class Kind(NamedTuple):
    """What a kernel does with each element, as its cubins show."""

    arrays: int  # That it reads.
    words: float  # Of registers.
    instructions: int
    reductions: int  # One after another.
    vectors: int = 0  # That go with every row.
    sums: int = 0  # Along the columns, for which a block takes many rows in turn.


class Tiling(NamedTuple):
    tile: tuple[int, ...]
    blocks: int  # For each range. A cluster counts as one.
    num_ctas: int | None = None
    warps: int | None = None
    # Given if the number of blocks counts on it, or a lone block would wait.
    occupancy: int | None = None
    ranges: int = 1
    pieces: int = 1  # The tiles in each range.

    def hinted(self, kernel: ct.kernel) -> ct.kernel:
        return kernel.replace_hints(
            num_ctas=self.num_ctas, num_worker_warps=self.warps, occupancy=self.occupancy
        )


@functools.lru_cache(maxsize=256)
def choose(x: Ref, kind: Kind, target: GpuModel) -> Tiling:
    """To reduce axis 1 of `x`."""
    best, least = None, math.inf
    for tiling, time in (*_whole_rows(x, kind, target), _in_ranges(x, kind, target)):
        if time < TIE * least:
            best, least = tiling, time
    assert best is not None
    return best


def _tile(x: Ref, most: int, shared: int = SHARED_TILE) -> tuple[int, ...]:
    """With up to `most` elements. If another axis is contiguous, it has a sector of that."""
    fastest, tile = x.order[-1], [1] * x.ndim
    tile[fastest] = cover(x.shape[fastest], most=SECTOR // x.dtype.itemsize)
    tile[1] = cover(x.shape[1], most=most * tile[1] // math.prod(tile))
    for axis in reversed(x.order):
        room = max(shared // math.prod(tile), 1)
        tile[axis] = cover(x.shape[axis], tile[axis], tile[axis] * room)
    return tuple(tile)


def _trimmed(x: Ref, tile: tuple[int, ...]) -> tuple[int, ...]:
    """With whole eighths of its length, so that a row of 5,120 or 12,288 has no padding."""
    return tile[0], round_up(x.shape[1], tile[1] // 8 or 1), *tile[2:]


def _tiles_of_rows(x: Ref, tile: tuple[int, ...]) -> int:
    return count_tiles(x.shape, tile) // cdiv(x.shape[1], tile[1])


def _whole_rows(x: Ref, kind: Kind, target: GpuModel) -> Iterator[tuple[Tiling, float]]:
    # With more rows in a tile there are fewer shares of the sums, and with all of them only one.
    sizes = (SHARED_TILE, 4 * SHARED_TILE, cover(x.size)) if kind.sums else (SHARED_TILE,)
    vector = VECTOR_BYTES // x.dtype.itemsize  # Each thread must have whole ones, even in padding.
    covers = [_tile(x, 2**62, shared) for shared in sizes]
    for tile in dict.fromkeys([*(_trimmed(x, tile) for tile in covers), *covers]):
        tiles, size = _tiles_of_rows(x, tile), math.prod(tile)
        # A cluster then cuts the rows' length, and exchanges only a few numbers.
        most = min(tile[1] // 512, CLUSTER_BLOCKS) if target.has("clusters") else 1
        most = most if size // tile[1] <= MOST_ROWS_IN_A_CLUSTER else 1
        for cluster in (1 << n for n in range(max(most, 1).bit_length())):
            piece = size // cluster
            for warps in dict.fromkeys(cover(piece // (WARP * n), 1, MOST_WARPS) for n in EACH):
                is_even = size & (size - 1) == 0 or piece % (WARP * warps * vector) == 0
                if is_even and (work := _work(x, kind, target, tiles, piece, warps, cluster)):
                    blocks, time = work.blocks // cluster, timing.time_of(work, target.card)
                    occupancy = work.resident if blocks < tiles or work.resident == 2 else None
                    if kind.sums and blocks > 1:
                        time += adding_microseconds(blocks, kind.sums * x.shape[1], target.card)
                    yield Tiling(tile, blocks, cluster, warps, occupancy), time


def _multiprocessors(target: GpuModel, cluster: int) -> int:
    share = timing.CLUSTERED_SHARE if cluster > 2 else 1
    return max(int(share * target.multiprocessors) // cluster, 1) * cluster


def in_ranges(x: Ref, target: GpuModel) -> Tiling:
    tile = _tile(x, RANGE_TILE)
    tiles, along = _tiles_of_rows(x, tile), cdiv(x.shape[1], tile[1])
    # Every block of the second launch reads all the ranges of its rows, so they are kept few.
    most = max(MOST_RANGES, min(cover(8 * target.multiprocessors // tiles), tile[1] // 4))
    pieces = cover(cdiv(along, most))
    return Tiling(tile, tiles, ranges=cdiv(along, pieces), pieces=pieces)


def _in_ranges(x: Ref, kind: Kind, target: GpuModel) -> tuple[Tiling, float]:
    tiling = in_ranges(x, target)
    tile, tiles, along = tiling.tile, tiling.blocks, cdiv(x.shape[1], tiling.tile[1])
    if along == 1:
        return tiling, math.inf
    light = kind._replace(words=1, sums=0)
    work = _work(x, light, target, tiles * along, math.prod(tile), SCHEDULERS, 1)
    assert work is not None
    times = timing.time_of(work, target.card) - timing.LAUNCH_US
    launches = 3 if kind.sums else 2
    return tiling, launches * timing.LAUNCH_US + times * (2 - 1 / (kind.arrays + 1)) + launches - 2


def _work(
    x: Ref, kind: Kind, target: GpuModel, tiles: int, piece: int, warps: int, cluster: int
) -> Work | None:
    """Each block has a `piece` of a tile. None if that does not fit its registers."""
    each, wide = piece / (WARP * warps), accumulator(x.dtype).itemsize // 4
    registers = int(each * kind.words * wide) + SPARE_REGISTERS
    if registers > (most := min(REGISTERS_PER_THREAD, REGISTERS_PER_SM // (WARP * warps))):
        return None
    if not kind.sums:  # Where there is room, the vectors are loaded along with the row.
        registers = min(registers + int(each * kind.vectors * x.dtype.itemsize / 4), most)
    stored, ahead = x.nbytes / (tiles * cluster), kind.sums and target.has("cp.async")
    vectors = 0 if kind.sums else kind.vectors * x.shape[1] * x.dtype.itemsize / cluster
    stages = 3 * kind.arrays * piece * x.dtype.itemsize if ahead else 0
    resident = max(CHIPS[target.sm].occupancy(WARP * warps, registers, stages)[0], 1)
    blocks = tiles
    if kind.sums:
        resident = min(resident, MOST_LOOPING)
        blocks = cdiv(tiles, cdiv(tiles, resident * _multiprocessors(target, cluster) // cluster))
    issue = kind.instructions * each + 25 * kind.reductions + 60
    exchange = IN_A_WARP + IN_A_BLOCK * (warps > 1) + IN_A_CLUSTER * (cluster > 1)
    trip = Stretch(
        tiles / blocks,
        1.5 * issue + kind.reductions * exchange,
        {timing.ISSUE: issue * warps / SCHEDULERS * target.card.float32_cycles**0.5},
        warps / SCHEDULERS,
        "lockstep",
        kind.arrays * stored + vectors,
        *((0.5, 0) if ahead and blocks < tiles else (1, 1)),
    )
    store = Stretch(tiles / blocks, 0, stored=stored, stores_behind=blocks < tiles)
    moved = (kind.arrays + 1) * x.nbytes + 4 * blocks * kind.sums * x.shape[1]
    l2 = moved + tiles * cluster * vectors
    return Work([trip, store], blocks * cluster, resident, l2, moved, cluster)
