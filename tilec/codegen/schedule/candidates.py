"""Lists the schedules that could run a kernel, cheapest first.

A candidate is one choice on each of these: the instructions of the products; the warps; who copies
the operands; the depth of the pipelines; whether TMA stores the results; and the blocks on each SM.
Those that plainly cannot fit are left out. `machine.build` counts the rest exactly.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.pressure import Pressure
from tilec.codegen.analysis.products import is_only_accumulated
from tilec.codegen.analysis.sums import rescaled_sums
from tilec.codegen.layout.atoms import (
    FMA,
    TCGEN05,
    WARPGROUP_ROWS,
    WGMMA,
    Atom,
    Family,
    Product,
    with_a_row_for_each_thread,
)
from tilec.codegen.schedule import copies, pipelines, streams
from tilec.codegen.schedule.cost import GREATEST_DEPTH, Cost, Prices, wanted_depth
from tilec.codegen.schedule.resources import has_registers, may_fit
from tilec.codegen.schedule.schedule import MmaChoice, Pipeline, Schedule
from tilec.codegen.schedule.tensor_plan import for_a_pair, tensor_plan
from tilec.codegen.schedule.warps import divide_block, has_room, legal_warps, usual_warps
from tilec.codegen.target import WARP, WARPGROUP
from tilec.ir.bits import lowest_bit
from tilec.ir.core import Op

USUAL_BLOCKS, MOST_BLOCKS = 2, 4  # With pipelines. Two hide each other's prologue and epilogue.

Atoms = dict[Op, Atom | None]
Series = Iterator[Schedule]  # That differ only in their depth, deepest first.


@dataclass(frozen=True)
class _Feed:
    """One way to bring the products' operands in: its pipelines, for each depth."""

    staged: pipelines.Tiles
    has_producer: bool
    by_depth: dict[int, tuple[Pipeline, ...]]


class _Words(NamedTuple):
    """Those of the live tiles."""

    usual: int
    least: int | None  # If sums can be rescaled in tensor memory.


def candidates(info: KernelInfo) -> Iterator[Schedule]:
    return (schedule for _, schedule in priced_candidates(info))


def priced_candidates(info: KernelInfo) -> Iterator[tuple[Cost, Schedule]]:
    """To price them all would take long, so most are priced only when those before have failed."""
    pressure, feeds, prices = Pressure(info), list(_feeds(info)), Prices(info)
    tiers: tuple[list[Iterator[Series]], ...] = [], []
    for atoms, feed in itertools.product(_instructions(info), feeds):
        families = {op: atom.family if atom else FMA for op, atom in atoms.items()}
        if not _can_feed(info, feed, families):
            continue
        words = _live_words(info, pressure, feed, families)
        is_outdone = _is_outdone(info, feed, feeds, families)
        for warps, is_usual in _warps(info, feed, families, words):
            is_last = is_outdone or prices.is_last_resort(families.values(), is_usual)
            tiers[is_last].append(_series(info, atoms, feed, warps, words))
    for is_last in (False, True):
        yield from _cheapest_first(prices, itertools.chain(*tiers[is_last]), is_last)


def _live_words(
    info: KernelInfo, pressure: Pressure, feed: _Feed, families: dict[Op, Family]
) -> _Words:
    in_background = [op for op, family in families.items() if family.async_proxy]
    usual = pressure.words(feed.staged, in_background)
    issued = [op for op, family in families.items() if family is TCGEN05]
    kept = issued and {x for one in rescaled_sums(info, issued) for x in one.values[:-1]}
    return _Words(usual, pressure.words(feed.staged, in_background, kept) if kept else None)


def _cheapest_first(
    prices: Prices, listed: Iterable[Series], is_last: bool
) -> Iterator[tuple[Cost, Schedule]]:
    """A series waits at the price of its deepest schedule, as fewer stages seldom save time."""
    heap: list[tuple[Cost, int, Schedule, Series | None]] = []
    order = itertools.count()
    for series in listed:
        if deepest := next(series, None):
            cost = prices.cost(deepest, is_last, at_best_depth=True)
            heapq.heappush(heap, (cost, next(order), deepest, series))
    while heap:
        cost, _, schedule, rest = heapq.heappop(heap)
        if rest is None:
            yield cost, schedule
            continue
        for x in (schedule, *rest):
            heapq.heappush(heap, (prices.cost(x, is_last), -next(order), x, None))


def _is_outdone(
    info: KernelInfo, feed: _Feed, feeds: list[_Feed], families: dict[Op, Family]
) -> bool:
    """In a loop of products, running ahead beats waiting, and TMA beats the warps' own copies.

    A pair asks L2 for as little as multicast does, and holds less.
    """

    def rank(x: _Feed) -> int:
        looped = [tile for op, tile in x.staged.items() if info.flow.loops_around(op)]
        by_tma = bool(looped) and all(tile.boxes for tile in looped)
        return (by_tma or (bool(looped) and len(x.by_depth) > 1)) + by_tma

    others = [x for x in feeds if _can_feed(info, x, families)]
    if any(tile.multicast for tile in feed.staged.values()):
        return any(tile.in_pairs for x in others for tile in x.staged.values())
    return bool(families) and not feed.has_producer and rank(feed) < max(map(rank, others))


def _instructions(info: KernelInfo) -> list[Atoms]:
    """The best for each product, and the best that each warp issues for itself."""
    usable = info.atoms
    best = {op: next(iter(atoms), None) for op, atoms in usable.items()}
    by_warps = {
        op: next((x for x in atoms if not x.family.async_proxy), None)
        for op, atoms in usable.items()
    }
    listed = [best] if by_warps == best else [best, by_warps]
    return [atoms for atoms in listed if all(atom or not op.rest for op, atom in atoms.items())]


def _feeds(info: KernelInfo) -> Iterator[_Feed]:
    def depths(found: list[Pipeline]) -> dict[int, tuple[Pipeline, ...]]:
        repeats = any(fill.streams for pipeline in found for fill in pipeline.fills)
        listed = range(1, GREATEST_DEPTH + 1) if repeats else [wanted_depth(found)]
        by_stages: dict[tuple[int, ...], tuple[int, tuple[Pipeline, ...]]] = {}
        for n in listed:
            deep = tuple(pipelines.deepened(info, x, n) for x in found)
            by_stages.setdefault(tuple(x.stages for x in deep), (n, deep))
        return dict(by_stages.values())

    loads = copies.operand_loads(info) if info.target.has("cp.async") else []
    if info.target.has("warp specialisation"):
        tiles = copies.stage_tiles(info, loads, by_tma=True)
        if tiles and not any(map(info.producer_obstacle, tiles)):
            shared = {op: copies.with_multicast(info, op, tile) for op, tile in tiles.items()}
            if shared != tiles and info.target.has("multicast"):
                yield _Feed(shared, True, depths(pipelines.from_a_producer(info, shared)))
            if halves := for_a_pair(info, tiles):
                yield _Feed(halves, True, depths(pipelines.from_a_producer(info, halves)))
            yield _Feed(tiles, True, depths(pipelines.from_a_producer(info, tiles)))
    if tiles := copies.stage_tiles(info, loads, by_tma=False):
        by_depth = depths(pipelines.in_the_same_warps(info, tiles, ahead=True))
        if 1 in by_depth:  # Nothing runs ahead then, so a load must not wait for a later one.
            by_depth[1] = tuple(pipelines.in_the_same_warps(info, tiles, ahead=False))
        if in_turn := pipelines.in_turn(info, tiles):
            yield _Feed(tiles, False, {n: x for n, x in depths(in_turn).items() if n > 1})
        yield _Feed(tiles, False, by_depth)
    if tiles := streams.stream_tiles(info):
        found = streams.stream_pipelines(info, tiles)
        yield _Feed(tiles, False, {max(x.stages for x in found): found})
    yield _Feed({}, False, {0: ()})


def _warps(
    info: KernelInfo, feed: _Feed, families: dict[Op, Family], words: _Words
) -> Iterator[tuple[int, bool]]:
    """Each number that may compute, and whether it is the usual one."""
    legal = legal_warps(families.values(), has_producer=feed.has_producer)
    least = words.least or words.usual
    needed = least if info.options.num_worker_warps else words.usual
    usual = usual_warps(info, families.values(), needed, legal)
    more = (4, 8) if set(families.values()) - {FMA} else ()
    # A narrower `wgmma` reads all of A for little work, and cannot read B as TMA has laid it out.
    sums = [_divisible_size(op) for op, family in families.items() if family is WGMMA]
    most = max(sums) // WARPGROUP_ROWS**2 * (WARPGROUP // WARP) if sums else legal[-1]
    for warps in dict.fromkeys((usual, 2 * usual, usual // 2, *(n for n in more if n > usual))):
        if (
            warps in legal
            and warps <= max(most, usual)
            and (warps >= usual or has_room(warps, least))
        ):
            yield warps, warps == usual


def _divisible_size(op: Op) -> int:
    """Of a product's result, as far as warpgroups can take equal shares of it."""
    covered = Product(op).covered(None)
    return math.prod(max(lowest_bit(covered[x]), min(covered[x], WARPGROUP_ROWS)) for x in "mn")


def _series(
    info: KernelInfo, atoms: Atoms, feed: _Feed, warps: int, words: _Words
) -> Iterator[Series]:
    """One for each choice of turns, of stores and of blocks."""
    products = {op: _choice(info, op, atom, warps) for op, atom in atoms.items()}
    families = {op: choice.family for op, choice in products.items()}
    shares = any(tile.boxes and tile.boxes.shares.mask for tile in feed.staged.values())
    cluster = info.split.blocks if info.gathers or shares else 1
    multiplies = TCGEN05 in families.values()

    def by_depth(takes_turns: bool, stores: frozenset[Op], blocks: int) -> Series:
        for depth, staging in sorted(feed.by_depth.items(), reverse=True):
            partitions, entry = divide_block(warps, staging, blocks, multiplies=multiplies)
            found = Schedule(
                partitions, products, staging, depth, words.usual, stores, blocks, entry
            )
            found = replace(found, cluster=cluster, takes_turns=takes_turns)
            if words.least is not None and not has_registers(found):
                found = replace(found, live_words=words.least, rescales=True)
            if multiplies:
                found = replace(found, tensor=tensor_plan(info, found))
            if (found.tensor or not multiplies) and may_fit(info, found):
                yield found

    in_two = feed.has_producer and WARP * warps == 2 * WARPGROUP
    turns = (True, False) if in_two and _waits_in_a_loop(info, families) else (False,)
    hinted = info.options.occupancy
    most = min(hinted or USUAL_BLOCKS, MOST_BLOCKS) if feed.staged and products else hinted or 1
    choices = itertools.product(turns, _tma_stores(info, atoms), range(1, most + 1))
    yield from itertools.starmap(by_depth, choices)


def _can_feed(info: KernelInfo, feed: _Feed, families: dict[Op, Family]) -> bool:
    rounded = (feed.staged.get(op) for op in info.accesses if op.attrs.get("rounds"))
    if not all(tile and tile.boxes for tile in rounded):
        return False
    issued = [op for op, family in families.items() if family is TCGEN05]
    if not issued:
        return not any(tile.in_pairs for tile in feed.staged.values())
    # The warp that multiplies must find its own way to each product, as a producer does.
    deciding = info.flow.sources(x for op in issued for x in info.deciders(op))
    if any(map(info.producer_obstacle, issued)) or any(op.result in deciding for op in feed.staged):
        return False
    # It releases a stage in its own block or in both of two.
    is_shared = any(tile.multicast for tile in feed.staged.values())
    return feed.has_producer and not (is_shared and info.split.blocks > 2)


def _waits_in_a_loop(info: KernelInfo, families: dict[Op, Family]) -> bool:
    """Whether some iteration needs an asynchronous product for more than to add to it."""
    return any(
        family.async_proxy and info.flow.loops_around(op) and not is_only_accumulated(info.flow, op)
        for op, family in families.items()
    )


def _choice(info: KernelInfo, op: Op, atom: Atom | None, warps: int) -> MmaChoice:
    # A warp that shares its part of the weights with no other converts them in registers. But it
    # then reads all of the other operand, which pays only while that is narrow.
    *_, m, n = op.result.shape
    of_a, of_b = (info.is_dequantised(op[name]) for name in "ab")
    whole_rows = op.result.shape in info.needs_whole_rows or (of_a and not of_b and n <= m)
    whole_columns = of_b and not of_a and m <= n
    has_rows = atom and atom.family is TCGEN05 and m >= WARP * warps and not op.rest
    if atom and has_rows and op.result.shape in info.needs_whole_rows:  # Then none needs a shuffle.
        atom = with_a_row_for_each_thread(atom)
    layout = Product(op).accumulator_layout(atom, WARP * warps, whole_rows, whole_columns)
    return MmaChoice(atom, layout)


def _tma_stores(info: KernelInfo, atoms: Atoms) -> list[frozenset[Op]]:
    is_async = any(atom and atom.family.async_proxy for atom in atoms.values())
    stores = copies.result_stores(info) if is_async else []
    possible = frozenset(op for op in stores if copies.store_obstacle(info, op) is None)
    return [possible, frozenset()] if possible else [possible]
