"""How to cut a matrix product, or a convolution that is done as one."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import tilec as ct
from tilec.codegen.target import CHIPS
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops.kernels.matmul import BAND_ROWS
from tilec.ops.plan import Builder, GpuModel
from tilec.ops.tiles.pipelined import (
    LEAST_STAGES,
    Launch,
    Loop,
    Shape,
    Way,
    has_tensor_cores,
    known,
    ranked,
    ways_to_split,
)
from tilec.ops.tiling import cdiv, count_tiles, cover, round_up

SIDES = (256, 128, 64, 32, 16)
MOST_SUMS = 128 * 256  # Words of registers.
STEP_BYTES = (128, 64, 256, 512)  # Along K. The deep ones keep enough in flight with small tiles.
LEAST_STAGE_BYTES = 12 * 1024
MOST_SPLIT_WAVES = 12  # With more, the last one is too small a share to be worth a launch.


@dataclass(frozen=True)
class Product:
    """`batch` products of (m, k) by (k, n), and what their kernel can do."""

    m: int
    n: int
    k: int
    batch: int
    operand: DType
    # Whether rows of both operands are whole, aligned vectors, which a pipeline can copy.
    aligned: bool = True
    # Which operand's elements each have an address of their own, if any.
    gathers: Literal["a", "b", None] = None
    run: int = 0  # Along K. If a step divides it, TMA's im2col does the gathering.
    repeats: float = 1  # How often an element of the image is in the patches of a convolution.
    # Which tiles may be summed in ranges: any number of the last ones, or only all together.
    splits: Literal["last", "all", None] = None
    shares: bool = False  # Whether blocks may be persistent, and form clusters.
    may_trim: bool = False  # Whether a tile's sides may be any multiples of 16.
    weight_bits: int = 0  # Of b in memory, if it is converted on its way in.
    scaled_depth: int = 0  # If each step's product is scaled, a step must divide this.

    @property
    def is_kept_twice(self) -> bool:
        """Whether each step has sums of its own. Those of 8-bit floats do, for precision."""
        return self.scaled_depth > 0 or (self.operand.itemsize == 1 and self.operand.is_float)

    @property
    def b_size(self) -> float:
        return self.weight_bits / 8 or self.operand.itemsize


class Tiling(NamedTuple):
    tile: Shape  # Of one block. Tuning stores this, and the rest follows from it.
    cluster: tuple[int, int] = (1, 1)  # Blocks along M and N.
    persistent: bool = False
    split_tiles: int = 0  # So many of the last tiles are each summed in several `ranges` along K.
    ranges: int = 1
    blocks: int = 0  # Of the grid, where a cluster counts as one.
    occupancy: int | None = None

    @property
    def whole_tile(self) -> Shape:
        """That of a cluster."""
        return self.tile[0] * self.cluster[0], self.tile[1] * self.cluster[1], self.tile[2]

    def hinted(self, kernel: ct.kernel) -> ct.kernel:
        return kernel.replace_hints(num_ctas=math.prod(self.cluster), occupancy=self.occupancy)


def choose(builder: Builder, product: Product) -> Tiling:
    tilings = _ranked_tilings(product, builder.target)
    # Tuning tries only the first few, so these should differ in more than their depth.
    depths = {x.tile[:2]: x.tile for x in reversed(tilings)}
    tiles = [depths[x.tile[:2]] for x in tilings] + _tiles(product, builder.target)
    tiles += [x.tile for x in tilings]
    tile = builder.choose(list(dict.fromkeys(tiles)))
    return tilings[0] if tile == tiles[0] else ranked(_ways(product, tile, builder.target))[0]


def takes_im2col(product: Product, step: int) -> bool:
    return product.run > 0 and product.run % step == 0


def likeliest_tiles(product: Product, target: GpuModel) -> list[Shape]:
    return list(dict.fromkeys(x.tile for x in _ranked_tilings(product, target)))


@functools.lru_cache(maxsize=256)
def _ranked_tilings(product: Product, target: GpuModel) -> list[Tiling]:
    tiles = _tiles(product, target)

    def is_promising(tm: int, tn: int, tk: int) -> bool:
        """Not far thinner or smaller than the problem makes it, nor with too small a stage."""
        is_thin = (tm > 4 * tn and tn < product.n) or (tn > 4 * tm and tm < product.m)
        is_small = (tm * product.operand.itemsize + tn * product.b_size) * tk < LEAST_STAGE_BYTES
        is_crumb = (
            tm * tn < 32 * 32
            and count_tiles((product.m, product.n), (tm, tn)) > 4 * target.multiprocessors
        )
        return not (is_thin or is_crumb) and not (
            is_small and target.has("mma") and (tm, tn, 2 * tk) in tiles
        )

    promising = [tile for tile in tiles if is_promising(*tile)]
    if product.may_trim and product.aligned and has_tensor_cores(product.operand, target):
        trimmed = (x for tile in promising for x in _trimmed(product, tile, target))
        promising = list(dict.fromkeys([*promising, *trimmed]))
    return ranked(way for tile in promising for way in _ways(product, tile, target))


def _trimmed(product: Product, tile: Shape, target: GpuModel) -> Iterator[Shape]:
    """Shorter sides that need no more tiles, or no more waves of them: 200 rows take one of 208."""
    tm, tn, tk = tile
    if min(tm, tn) < 64:
        return
    down, across = cdiv(product.m, tm), cdiv(product.n, tn)
    room = round_up(product.batch * down * across, target.multiprocessors) // product.batch
    # Warps can share out only even numbers of instructions, and a narrow tile needs them to.
    unit = 16 if tn > 64 or target.has("wgmma") else 32
    lowered = {round_up(cdiv(product.m, n), unit) for n in (down, room // across)}
    narrower = round_up(cdiv(product.n, room // down), 16)
    for lower in sorted(lowered) if not target.has("tcgen05") else ():
        # Two warpgroups cannot share three instructions of 64 rows.
        if tm // 2 < lower < tm and not (lower == 192 and target.has("wgmma")):
            yield lower, tn, tk
            if not (target.has("wgmma") or product.gathers) and tn // 2 < narrower < tn:
                yield lower, narrower, tk  # `wgmma` would need 64 on one side.
    if tn // 2 < narrower < tn and not product.gathers:
        yield tm, narrower, tk


def _tiles(product: Product, target: GpuModel) -> list[Shape]:
    """Every tile that may be used."""
    operand, size = product.operand, product.operand.itemsize
    tensor_cores = has_tensor_cores(operand, target)
    narrow = 1 if tensor_cores else 2  # FMA holds its operands in registers too.
    tallest = 256 if tensor_cores else 64 if operand is dtypes.float64 else 128
    widest = 128 if product.is_kept_twice else 256 // narrow
    is_pipelined = tensor_cores and product.aligned and target.has("cp.async")
    room = CHIPS[target.sm].shared_bytes(1) // LEAST_STAGES if is_pipelined else 0
    depths = (cover(product.k, 32 // size, n // size // narrow) for n in STEP_BYTES)
    sides = (
        dict.fromkeys(cover(product.m, 16, min(n, tallest)) for n in SIDES),
        dict.fromkeys(cover(product.n, 8, min(n, widest)) for n in SIDES),
        dict.fromkeys(math.gcd(n, product.scaled_depth) for n in depths),
    )
    return [
        (tm, tn, tk)
        for tm, tn, tk in itertools.product(*sides)
        if tm * tn <= MOST_SUMS // (2 if product.is_kept_twice else 1)
        and (tk * size <= STEP_BYTES[0] // narrow or (tm * size + tn * product.b_size) * tk <= room)
    ]


def _ways(product: Product, tile: Shape, target: GpuModel) -> Iterator[Way[Tiling]]:
    (tm, tn, tk), size = tile, product.operand.itemsize
    gathered = {"a": tm, "b": tn, None: 0}[product.gathers] * tk * size
    gathered = 0 if takes_im2col(product, tk) else gathered
    # `wgmma` takes 64 rows at a time, so the compiler turns a product with others round.
    shape = (tn, tm, tk) if tm > 64 and tm % 64 and target.has("wgmma") else tile
    code = target, product.operand, (shape,), int((tm * size + tn * product.b_size) * tk)
    may_share = product.shares and product.aligned and known(Loop(*code)).is_async
    clusters = [(1, 1)]
    # Only pairs: the SMs of a GPC come in numbers that no larger cluster need divide.
    if may_share and target.has("multicast") and not gathered and shape == tile:
        # The compiler cuts the pair's tile where it likes, and cannot multicast patches.
        is_cut_down = tm >= 128 if product.gathers else tm <= tn or product.n <= tn
        if product.m > tm and is_cut_down:
            clusters.append((2, 1))
        elif product.n > tn and not product.gathers:
            clusters.append((1, 2))
    for cluster, persistent in itertools.product(clusters, (False, True)[: 1 + may_share]):
        loop = Loop(*code, persistent, math.prod(cluster), gathered_bytes=gathered)
        loop = replace(
            loop,
            is_kept_twice=product.is_kept_twice,
            converted=tn * tk if product.weight_bits else 0,
        )
        if cluster == (2, 1) and tm == 128 and target.has("tcgen05 pairs"):
            loop = replace(loop, stage_bytes=(tm + tn // 2) * tk * size, is_paired=True)
        loop = known(loop)
        yield from _splits(product, Tiling(tile, cluster, persistent), loop)


def _splits(product: Product, tiling: Tiling, loop: Loop) -> Iterator[Way[Tiling]]:
    """With whole sums, and then with those of the last wave split."""
    (tm, tn, tk), (down, across) = tiling.whole_tile, tiling.cluster
    m, n, size = product.m, product.n, product.operand.itemsize
    tiles, steps = product.batch * cdiv(m, tm) * cdiv(n, tn), cdiv(product.k, tk)
    if tiling.persistent and tiles <= loop.places:
        return
    rows, cols, step = m / cdiv(m, tm) / down, n / cdiv(n, tn) / across, min(tk, product.k) * size
    of_a, of_b = rows * step, cols * step * product.b_size / size
    from_l2 = of_a / across + of_b / down
    loads = from_l2 if loop.is_paired else of_a + of_b, from_l2
    from_dram = _operand_bytes(product, tiling, loop) / tiles

    def launch(count: int, ranges: int) -> Launch:
        stored = rows * cols * (max(size, 4) if ranges > 1 else size)
        return Launch(loop, count * ranges, cdiv(steps, ranges), *loads, stored, from_dram * count)

    def split(last: int, ranges: int) -> Tiling:
        turns = tiles + last * (ranges - 1)
        blocks = min(turns, loop.places) if tiling.persistent else turns
        return Tiling(*tiling[:3], last, ranges, blocks, loop.occupancy_for(turns))

    yield Way(split(0, 1), [launch(tiles, 1)])
    last = tiles % loop.places
    may_split = product.splits == "last" or (product.splits == "all" and last == tiles)
    if last and may_split and tiles < MOST_SPLIT_WAVES * loop.places:
        before = [launch(tiles - last, 1)] if last < tiles else []
        for ranges in ways_to_split(last, steps, loop.places):
            elements = last * min(tm, m) * min(tn, n)
            yield Way(split(last, ranges), [*before, launch(last, ranges)], ranges, elements)


def _operand_bytes(product: Product, tiling: Tiling, loop: Loop) -> float:
    """From DRAM. A wave spans some columns of a band, and reads again what L2 cannot keep."""
    m, n, (tm, tn, _) = product.m, product.n, tiling.whole_tile
    line = product.k * product.operand.itemsize
    height = min(m, BAND_ROWS, loop.places * tm)
    width = min(n, loop.places * tm * tn / height)
    room = loop.target.card.l2_mb * 2**20 / 2
    a = m * (n / width if (height + width) * line > room else 1)
    b = n * (m / height if (n + height) * line > room else 1)
    a, b = (a, b / product.repeats) if product.gathers == "b" else (a / product.repeats, b)
    return product.batch * (a + b * product.b_size / product.operand.itemsize) * line
