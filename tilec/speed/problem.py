"""What a cubin cannot tell of a launch: the trips of its loops, and the bytes that it moves.

They come from the tile IR, by evaluating only what steers control or makes an address. A large
grid is sampled in a few runs of blocks, and a long loop at every nth trip.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilec.codegen.target import SECTOR
from tilec.ir import dtypes, ops
from tilec.ir.analysis.flow import Flow, controls, is_loop, nested
from tilec.ir.core import Block, Effect, Kernel, Op, Value
from tilec.ir.numerics import Array
from tilec.ir.types import TileType
from tilec.speed.lanes import Arrays, Lanes, Launch
from tilec.speed.reuse import Trace

RUNS, RUN_BLOCKS = 4, 2048
MOST_LANES = 1 << 16  # For one loop.
MOST_STEPS = 512  # Of a loop whose trips must be followed one by one.
MOST_TRIPS = 2**40
UNKNOWN_TRIPS = 16  # Of a `for` whose bounds cannot be known.
SAMPLED_ELEMENTS = 4  # Of a gather's mask.


@dataclass(eq=False)
class Region:
    """The kernel or one of its loops, without the loops inside. The sums are a mean block's."""

    outer: Region | None = None
    trips: float = 0
    flops: float = 0  # Of products.
    sums: float = 0  # The elements of their results.
    sums_used: float = 0  # Of those, the ones that the same loop does more with than add to them.
    loaded: float = 0  # Bytes of whole tiles, padding included.
    stored: float = 0
    widest_load: float = 0  # The part of `loaded` that its largest load has.
    # Bytes of the sectors that L2 is asked for.
    read: float = 0
    written: float = 0
    read_again: float = 0  # By an odd block, that the block before it reads too.
    inner: list[Region] = field(default_factory=list)

    def scaled(self, factor: float, outer: Region) -> Region:
        sums = {name: factor * x for name, x in vars(self).items() if isinstance(x, int | float)}
        region = Region(outer, **sums)  # type: ignore[arg-type]
        region.inner = [x.scaled(factor, region) for x in self.inner]
        return region

    def nest(self) -> Iterator[Region]:
        yield self
        for region in self.inner:
            yield from region.nest()


@dataclass(frozen=True)
class Problem:
    """A launch's work, whichever compiler's code does it."""

    blocks: int
    body: Region
    lengths: tuple[float, ...]  # Of the sampled blocks, over their mean. None if all are alike.
    tensor_flops: float  # Of all blocks, as `timing.Work` counts them.
    trace: Trace
    scratch_bytes: int  # Each block's own,
    scratch_traffic: float  # and what all blocks move to and from it.
    guessed: bool  # Whether some loop's trips depend on values that could not be read.

    def total(self, measure: str) -> float:
        """A field of `Region`, summed over a mean block."""
        return float(sum(getattr(region, measure) for region in self.body.nest()))

    def until_all_is_written(self) -> Problem:
        """As many times these blocks as would write the whole of some array."""
        trace = self.trace
        written = np.bincount(trace.source, trace.bytes * trace.stores, len(trace.sizes))
        times = math.ceil(max(trace.sizes[written > 0] / written[written > 0], default=1))
        return replace(
            self,
            blocks=self.blocks * times,
            tensor_flops=self.tensor_flops * times,
            trace=replace(trace, scale=trace.scale * times),
            scratch_traffic=self.scratch_traffic * times,
        )

    def shared_among(self, workers: int) -> Problem:
        """For a persistent kernel, each of whose blocks loops over every nth of the grid."""
        rounds, body = self.blocks / workers, Region(trips=1)
        body.inner.append(self.body.scaled(rounds, body))
        lengths = np.resize(self.lengths or (1.0,), min(self.blocks, 1 << 20))
        totals = np.bincount(np.arange(len(lengths)) % workers, lengths)
        return replace(self, blocks=workers, body=body, lengths=tuple(totals / totals.mean()))

    def dram_bytes(self, concurrent: int, capacity: float) -> float:
        """With so many blocks running at once, and a cache of so many bytes."""
        scratch = self.scratch_bytes * min(concurrent, self.blocks)
        spilled = max(1 - capacity / scratch, 0) if scratch else 0
        concurrent = min(concurrent, self.blocks)
        return self.trace.dram_bytes(concurrent, capacity) + spilled * self.scratch_traffic


def describe(kernel: Kernel, grid: Sequence[int], args: Sequence[Any]) -> Problem:
    """`args` has a number, a `lanes.Argument` or a list of them for each of the parameters."""
    blocks = math.prod(grid)
    sampled = np.arange(min(blocks, RUNS * RUN_BLOCKS))
    if blocks > len(sampled):
        starts = np.linspace(0, blocks - RUN_BLOCKS, RUNS).astype(np.int64)
        sampled = (starts[:, None] + np.arange(RUN_BLOCKS)).ravel()
    survey = _Survey(kernel, Launch(kernel.body, grid, args), sampled)
    return survey.problem(blocks)


@dataclass(frozen=True)
class _Visits:
    """Lanes, how many visits each stands for, and a span of numbers that orders it in its block."""

    lanes: Lanes
    weight: Array
    start: Array
    span: Array

    def part(self, number: Any, count: Any) -> _Visits:
        return replace(self, start=self.start + self.span * number / count, span=self.span / count)

    def enter(self, block: Block, picked: Array, args: Sequence[Any] = ()) -> _Visits:
        lanes = self.lanes.enter(block, picked, args)
        return _Visits(lanes, self.weight[picked], self.start[picked], self.span[picked])


class _Survey:
    def __init__(self, kernel: Kernel, launch: Launch, sampled: Array) -> None:
        self.kernel, self.launch, self.sampled = kernel, launch, sampled
        self.flow = flow = Flow(kernel.body)
        accesses = [op for op in flow.ops if op.kind.effect & (Effect.READ | Effect.WRITE)]
        steering = [x for op in accesses for x in (op["array"], *op.rest)]
        self.steering = flow.sources(steering + [x for op in flow.ops for x in controls(op)])
        self.body = Region(trips=1)
        self.regions: dict[Op, Region] = {}
        for op in filter(is_loop, flow.ops):
            outer = next((self.regions[x] for x in flow.loops_around(op)), self.body)
            self.regions[op] = Region(outer)
            outer.inner.append(self.regions[op])
        self.loaded_by: dict[Op, float] = {}
        self.effort = np.zeros(len(sampled))  # By block, in bytes, to compare their lengths.
        self.tensor_flops, self.scratch_traffic, self.guessed = 0.0, 0.0, False
        self.itemsizes = np.ones(len(launch.sources))
        self.entries: list[tuple[Array, ...]] = []
        ones = np.ones(len(sampled))
        self.visit(
            _Visits(Lanes(launch, kernel.body, sampled, None), ones, 0 * ones, ones), self.body
        )

    def problem(self, blocks: int) -> Problem:
        empty = [np.zeros(0, kind) for kind in (float, int, int, np.int64, float, float, bool)]
        when, *columns = map(np.concatenate, zip(empty, *self.entries, strict=True))
        order = np.lexsort((when, columns[0]))
        block, source, address, size, durations, stores = (column[order] for column in columns)
        elements = [
            math.prod(n for n, step in zip(x.shape, x.strides, strict=True) if step)
            for x in self.launch.sources
        ]
        scale, sizes = blocks / len(self.sampled), self.itemsizes * elements
        # Tiles that overlap, as a convolution's do, each have only a share of the array's bytes.
        _, firsts = np.unique(address, return_index=True)
        distinct = np.bincount(source[firsts], size[firsts], len(sizes))
        size = size * np.minimum(sizes / np.maximum(distinct, 1), 1)[source]
        # A block that does nothing still takes about as long as moving this many bytes.
        effort = self.effort + 16384
        lengths = effort / effort.mean()
        scratch = (op for op in self.kernel.body.ops if op.kind is ops.scratch)
        return Problem(
            blocks,
            self.body,
            tuple(lengths.tolist()) if np.ptp(lengths) > 0.01 else (),
            self.tensor_flops * blocks,
            Trace(block, source, address, size, durations, stores, scale, sizes),
            sum(math.prod(op.attrs["shape"]) * op.result.dtype.itemsize for op in scratch),
            self.scratch_traffic * blocks,
            self.guessed,
        )

    def _mean(self, values: Array) -> float:
        return float(values.sum() / len(self.sampled))

    def _add_effort(self, visits: _Visits, amount: float) -> Array:
        block = np.searchsorted(self.sampled, visits.lanes.blocks)
        self.effort += np.bincount(block, visits.weight * amount, len(self.sampled))
        return block

    def visit(self, visits: _Visits, region: Region) -> None:
        acts = [op for op in visits.lanes.block.ops if _acts(op)] if visits.lanes.count else []
        for number, op in enumerate(acts):
            part = visits.part(number, len(acts))
            if op.kind is ops.if_:
                self._branch(op, part, region)
            elif is_loop(op):
                self._loop(op, part)
            elif op.kind is ops.mma:
                self._product(op, part, region)
            else:
                self._access(op, part, region)

    def _product(self, op: Op, visits: _Visits, region: Region) -> None:
        sums, dtype, times = math.prod(op.result.shape), op["a"].dtype, self._mean(visits.weight)
        flops = 2 * sums * op["a"].shape[-1]
        region.sums += sums * times
        region.sums_used += sums * times * self._is_used_in_its_loop(op)
        region.flops += flops * times
        if dtype.bitwidth <= 16 or dtype is dtypes.tfloat32:
            bits = 4 if dtype.bitwidth == 4 else 8 * dtype.itemsize
            self.tensor_flops += flops * times * bits / 16
        self._add_effort(visits, flops / 128)

    def _is_used_in_its_loop(self, product: Op) -> bool:
        before, around = product["acc"].producer, self.flow.around(product)
        is_changed = before and before.kind is not ops.mma and self.flow.around(before) == around
        users = self.flow.users[product.result]
        return bool(is_changed) or any(x.kind is not ops.mma and x not in around for x in users)

    def _branch(self, op: Op, visits: _Visits, region: Region) -> None:
        lanes = visits.lanes
        if (condition := lanes.get(op["condition"])) is None:  # The side with more to do.
            condition = np.full(lanes.count, len(op.blocks[0].ops) >= len(op.blocks[1].ops))
        results: list[Any] = [None] * len(op.results)
        for side, (block, taken) in enumerate(zip(op.blocks, (condition, ~condition), strict=True)):
            inner = visits.enter(block, picked := np.flatnonzero(taken))
            self.visit(inner, region)
            if len(picked):
                is_first = side == 0 or not condition.any()
                for i, found in enumerate(self._followed(op.results, block.results, inner.lanes)):
                    if is_first and found is not None:
                        results[i] = found[np.zeros(lanes.count, int)]
                    results[i] = _updated(results[i], picked, found)
        for x, value in zip(op.results, results, strict=True):
            lanes.set(x, value)

    def _followed(self, names: Sequence[Value], values: Sequence[Value], lanes: Lanes) -> list[Any]:
        """The values of those variables that steer. Tiles are not followed."""
        pairs = zip(names, values, strict=True)
        return [lanes.get(x) if self._is_followed(name) else None for name, x in pairs]

    def _is_followed(self, x: Value) -> bool:
        return x in self.steering and not (isinstance(x.type, TileType) and x.shape)

    def _loop(self, op: Op, visits: _Visits) -> None:
        if op.kind is ops.while_:
            self._step_by_step(op, visits, None)
            return
        lanes = visits.lanes
        start, stop, step = (lanes.get(x) for x in op.operands[:3])
        if start is None or stop is None or step is None:
            trips, start, self.guessed = np.full(lanes.count, UNKNOWN_TRIPS), None, True
        else:
            # The difference of the bounds may not fit their own type.
            span = (stop.astype(np.uint64) - start.astype(np.uint64)) * (stop > start)
            steps = (span - (span > 0)) // np.maximum(step, 1).astype(np.uint64) + (span > 0)
            trips = np.minimum(steps, MOST_TRIPS).astype(np.int64)
        if start is not None and any(map(self._is_followed, (*op.results, *op.blocks[0].args[1:]))):
            self._step_by_step(op, visits, trips)
            return
        stride = 1 << (int(trips.sum()) // MOST_LANES).bit_length()
        counts = -(-trips // stride)
        picked = np.repeat(np.arange(lanes.count), counts)
        trip = (np.arange(len(picked)) - (np.cumsum(counts) - counts)[picked]) * stride
        index = None if start is None else start[picked] + trip.astype(start.dtype) * step[picked]
        inner = visits.enter(op.blocks[0], picked, [index]).part(trip, trips[picked])
        self._trip(
            op, replace(inner, weight=inner.weight * np.minimum(trips[picked] - trip, stride))
        )

    def _trip(self, op: Op, visits: _Visits) -> None:
        self.regions[op].trips += self._mean(visits.weight)
        self.visit(visits, self.regions[op])

    def _step_by_step(self, op: Op, visits: _Visits, trips: Array | None) -> None:
        """A `while`, or a `for` of so many trips, whose variables steer."""
        lanes, body = visits.lanes, op.blocks[-1]
        names = body.args[len(body.args) - len(op.results) :]
        carried = self._followed(names, op.operands[len(op.operands) - len(names) :], lanes)
        picked = np.arange(lanes.count)
        for trip in range(MOST_STEPS):
            if trips is not None:
                goes_on = trip < trips[picked]
            else:
                test = lanes.enter(op.blocks[0], picked, _picked(carried, picked))
                if (goes_on := test.get(test.block.results[0])) is None:
                    goes_on, self.guessed = np.full(len(picked), trip == 0), True
            if not len(picked := picked[goes_on]):
                break
            args = _picked(carried, picked)
            if trips is not None:
                start, step = lanes.get(op["start"]), lanes.get(op["step"])
                args.insert(0, (start + np.array(trip).astype(start.dtype) * step)[picked])
            inner = visits.enter(body, picked, args).part(trip, MOST_STEPS)
            if trip == MOST_STEPS - 1:  # It stands for all the rest.
                self.guessed |= trips is None
                inner = replace(
                    inner, weight=inner.weight * (1 if trips is None else trips[picked] - trip)
                )
            self._trip(op, inner)
            found = self._followed(names, body.results, inner.lanes)
            carried = [_updated(old, picked, new) for old, new in zip(carried, found, strict=True)]
        for x, value in zip(op.results, carried, strict=True):
            lanes.set(x, value)

    def _access(self, op: Op, visits: _Visits, region: Region) -> None:
        lanes, itemsize = visits.lanes, op["array"].dtype.itemsize
        stores = Effect.WRITE in op.kind.effect
        shape = (op.results[0] if op.results else op["tile"]).shape
        whole = math.prod(shape) * itemsize
        arrays: Arrays | None = lanes.get(op["array"])
        is_window = op.kind in (ops.load, ops.store)
        found = arrays and (_window if is_window else _scattered)(op, lanes, arrays, shape)
        offset, moved = found or (None, np.full(lanes.count, whole))
        moved = moved * visits.weight
        block = self._add_effort(visits, whole)
        if stores:
            region.stored += whole * self._mean(visits.weight)
            region.written += self._mean(moved)
        else:
            self.loaded_by[op] = self.loaded_by.get(op, 0) + whole * self._mean(visits.weight)
            region.loaded += whole * self._mean(visits.weight)
            region.widest_load = max(region.widest_load, self.loaded_by[op])
            region.read += self._mean(moved)
        if arrays is None:
            return
        if arrays.source[0] < 0:
            self.scratch_traffic += self._mean(moved)
            return
        self.itemsizes[arrays.source] = itemsize
        if offset is None:  # Somewhere new each time.
            address = -(len(self.entries) * 2**32 + 1 + np.arange(lanes.count))
        else:
            bases = np.array([x.address for x in self.launch.sources], np.int64)
            address = bases[arrays.source] + offset * itemsize
        if not stores:
            paired, is_odd = address * (len(self.sampled) + 1) + block // 2, block % 2 == 1
            region.read_again += self._mean(moved[is_odd][np.isin(paired[is_odd], paired[~is_odd])])
        writes = np.full(lanes.count, stores)
        sizes = moved, whole * visits.weight
        self.entries.append((visits.start, block, arrays.source, address, *sizes, writes))


def _acts(op: Op) -> bool:
    moves = any(x.kind.effect & (Effect.READ | Effect.WRITE) for x in nested(op))
    return moves or op.kind in (ops.mma, ops.if_) or is_loop(op)


def _picked(values: Sequence[Any], picked: Array) -> list[Any]:
    return [None if x is None else x[picked] for x in values]


def _updated(old: Any, picked: Array, new: Any) -> Any:
    if old is None or new is None:
        return None
    if isinstance(old, Arrays):
        pairs = zip(vars(old).values(), vars(new).values(), strict=True)
        return Arrays(*(_updated(a, picked, b) for a, b in pairs))
    old = old.copy()
    old[picked] = new
    return old


def _sector_bytes(extents: Array, strides: Array, itemsize: int) -> Array:
    """Of a box in each lane. Axes join into one run of memory while they leave no sector out."""
    order = np.argsort(np.abs(strides), axis=1)
    run, runs = np.full(len(extents), itemsize), np.ones(len(extents))
    for n, step in zip(
        *(np.take_along_axis(x, order, 1).T for x in (extents, strides)), strict=True
    ):
        joins = abs(step) * itemsize < run + SECTOR
        run = np.where(joins, run + (n - 1) * abs(step) * itemsize, run)
        runs *= np.where(joins, n > 0, n)
    sectors: Array = runs * -(-run // SECTOR) * SECTOR
    return sectors


def _window(op: Op, lanes: Lanes, arrays: Arrays, shape: tuple[int, ...]) -> Any:
    """Where a load or a store starts, and the bytes that it moves."""
    index = [lanes.get(x) for x in op.rest]
    starts = np.zeros_like(arrays.shape)
    for axis, (i, step) in enumerate(zip(index, op.attrs["steps"], strict=True)):
        starts[:, axis] = 0 if i is None else i.astype(np.int64) * step
    extents = np.maximum(np.minimum(starts + shape, arrays.shape) - np.maximum(starts, 0), 0)
    offset = None if any(i is None for i in index) else arrays.locate(list(starts.T))[0]
    return offset, _sector_bytes(extents, arrays.strides, op["array"].dtype.itemsize)


def _scattered(op: Op, lanes: Lanes, arrays: Arrays, shape: tuple[int, ...]) -> Any:
    """The same for a gather, a scatter or an atomic, judging by a few of its elements."""

    def element(at: int) -> tuple[Array, Array, bool]:
        index, mask = [lanes.get(x, at) for x in op.rest], lanes.get(op["mask"], at)
        zeros = np.zeros(lanes.count, int)
        offset, inside = arrays.locate([zeros if i is None else i for i in index])
        return offset, inside if mask is None else inside & mask, all(i is not None for i in index)

    size, itemsize = math.prod(shape), op["array"].dtype.itemsize
    first, _, is_known = element(0)
    strides = np.zeros((lanes.count, len(shape)), np.int64)
    for axis, n in enumerate(shape):
        strides[:, axis] = element(math.prod(shape[axis + 1 :]))[0] - first if n > 1 else 0
    moved = _sector_bytes(np.broadcast_to(shape, strides.shape), strides, itemsize)
    # One sample from each quarter of every axis.
    quarters = (np.arange(SAMPLED_ELEMENTS) + 0.5) / SAMPLED_ELEMENTS
    places = [np.roll(quarters * n, axis).astype(int) for axis, n in enumerate(shape)]
    samples = np.ravel_multi_index(places, shape).tolist() if shape else [0]
    active = np.mean([element(at)[1] for at in samples], axis=0)
    if is_known:
        return first, moved * active
    return None, np.maximum(moved, size * itemsize) * active
