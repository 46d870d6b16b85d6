"""How to cut attention: the tile of scores, and the ranges of keys that blocks share out."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tilec as ct
from tilec.codegen.target import CHIPS
from tilec.ir.dtypes import DType
from tilec.ops.plan import Builder, GpuModel
from tilec.ops.tiles.pipelined import (
    Launch,
    Loop,
    Way,
    has_tensor_cores,
    known,
    ranked,
    ways_to_split,
)
from tilec.ops.tiling import cdiv, cover

# Queries and keys, for heads of 128 features of 16 bits.
TILES = ((128, 128), (128, 64), (128, 32), (64, 128), (64, 64), (64, 32), (16, 64))
WIDE_TILES = (*TILES, (64, 16))
ROUNDS_UNDER_A_MASK = 3
MOST_WORDS = 256 * 176  # Of sums, scores and weights, in two warpgroups.


@dataclass(frozen=True)
class Attention:
    heads: int  # Of queries, in the whole batch.
    key_heads: int
    queries: int
    keys: int
    features: int  # These two are multiples of 16.
    values: int
    operand: DType
    causal: bool
    shares: bool = False  # Whether blocks may be persistent, and split the keys.
    aligned: bool = False  # Whether rows are whole, aligned vectors, which TMA can copy.
    converts: bool = False  # Whether keys or values have 8 bits.


@dataclass(frozen=True)
class Tiling:
    tile: tuple[int, int]  # Tuning stores this, and the rest follows from it.
    persistent: bool = False
    blocks: int = 0  # For each range.
    ranges: int = 1
    occupancy: int | None = None
    warps: int | None = None

    def hinted(self, kernel: ct.kernel) -> ct.kernel:
        return kernel.replace_hints(occupancy=self.occupancy, num_worker_warps=self.warps)


def fit_scores(
    tile: tuple[int, int], rows: int, cols: int, width: int, operand: DType
) -> tuple[int, int]:
    """Fit a tile meant for 128 features of 16 bits to these lengths and this width of head."""
    excess = cover(cdiv(width * operand.itemsize, 256))
    return cover(rows, 16, tile[0] // excess), cover(cols, 16, tile[1] // excess)


def choose(builder: Builder, problem: Attention) -> Tiling:
    tilings = _ranked_tilings(problem, builder.target)
    tiles = [x.tile for x in tilings] + _tiles(problem)
    tile = builder.choose(list(dict.fromkeys(tiles)))
    return tilings[0] if tile == tiles[0] else ranked(_ways(problem, tile, builder.target))[0]


def likeliest_tiles(problem: Attention, target: GpuModel) -> list[tuple[int, int]]:
    return list(dict.fromkeys(x.tile for x in _ranked_tilings(problem, target)))


def _tiles(problem: Attention, among: Sequence[tuple[int, int]] = TILES) -> list[tuple[int, int]]:
    sizes = problem.queries, problem.keys, max(problem.features, problem.values)
    return list(dict.fromkeys(fit_scores(tile, *sizes, problem.operand) for tile in among))


@functools.lru_cache(maxsize=256)
def _ranked_tilings(problem: Attention, target: GpuModel) -> list[Tiling]:
    if not has_tensor_cores(problem.operand, target):
        # FMA holds its operands in registers too, which leaves no room for the larger tiles.
        tiles = _tiles(problem, [tile for tile in TILES if max(tile) <= 64])
    else:
        fitted = (
            (cover(problem.queries, 16, m), cover(problem.keys, 16, n)) for m, n in WIDE_TILES
        )
        is_wide = max(problem.features, problem.values) * problem.operand.itemsize > 256
        roomy = [tile for tile in fitted if is_wide and _fits(problem, tile, target)]
        tiles = list(dict.fromkeys(_tiles(problem) + roomy))
    if _shares_conversions(problem, tiles[0]):
        tiles = _tiles(problem, [(64, 128)])
    return ranked(way for tile in tiles for way in _ways(problem, tile, target))


def _fits(problem: Attention, tile: tuple[int, int], target: GpuModel) -> bool:
    """Whether a tile that was not scaled down leaves wide heads their registers, and two stages."""
    (tm, tn), size = tile, problem.operand.itemsize
    shared = (tm * problem.features + 2 * tn * (problem.features + problem.values)) * size
    words = tm * (problem.values + 1.5 * tn)
    return tm >= 64 and words <= MOST_WORDS and shared <= CHIPS[target.sm].shared_bytes(1)


def _shares_conversions(problem: Attention, tile: tuple[int, int]) -> bool:
    """So few queries would get one warp, which could not convert keys as fast as they arrive."""
    return problem.converts and problem.queries <= tile[0] < 64


def _ways(problem: Attention, tile: tuple[int, int], target: GpuModel) -> Iterator[Way[Tiling]]:
    (tm, tn), size, width = tile, problem.operand.itemsize, problem.features + problem.values
    down = cdiv(problem.queries, tm)
    tiles, steps = problem.heads * down, cdiv(problem.keys, tn)
    seen: float = steps
    if problem.causal:  # The mean tile stops at the diagonal.
        reach = min(problem.keys / (down * tm), 1)
        seen = min(steps * (1 - reach / 2) if reach < 1 else (down + 1) * tm / tn / 2, steps)
        seen = max(seen, min(steps, 1))
    loaded, rows = min(tn, problem.keys) * width * size, problem.queries / down
    operands = problem.key_heads * problem.keys * width + tiles * rows * problem.features

    products = (tm, tn, problem.features), (tm, problem.values, tn)
    code = target, problem.operand, products, tn * width * size
    held, warps = tm * problem.features * size, 4 if _shares_conversions(problem, tile) else None

    def launch(ranges: int, *, persistent: bool = False) -> Launch:
        loop = known(Loop(*code, persistent, scores=tm * tn, held_bytes=held))
        stored = rows * problem.values * (max(size, 4) if ranges > 1 else size)
        each = seen if ranges == 1 else math.ceil(seen / ranges)
        return Launch(loop, tiles * ranges, each, loaded, loaded, stored, operands * size)

    def way(work: Launch, blocks: int, ranges: int = 1) -> Way[Tiling]:
        occupancy = work.loop.occupancy_for(work.tiles)
        tiling = Tiling(tile, work.loop.persistent, blocks, ranges, occupancy, warps)
        elements = problem.heads * problem.queries * problem.values
        return Way(tiling, [work], ranges if ranges > 1 else 0, elements)

    yield way(plain := launch(1), tiles)
    if problem.shares and plain.loop.is_async and problem.aligned:
        # Under a mask, tiles differ in length. Each block must then take all kinds, several times.
        looping, kinds = launch(1, persistent=True), down if problem.causal else 1
        blocks = next(n for n in range(looping.loop.places, 0, -1) if math.gcd(n, kinds) == 1)
        least_turns = ROUNDS_UNDER_A_MASK * kinds if kinds > 1 else 1
        if tiles > least_turns * blocks and looping.loop.residence[1] > 1:
            yield way(looping, blocks)
    if problem.shares and tiles < 2 * plain.loop.places:
        for ranges in ways_to_split(tiles, math.ceil(seen), plain.loop.places):
            yield way(launch(ranges), tiles, ranges)
