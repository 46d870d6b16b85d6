"""Describes a schedule to `codegen.timing`, from tile IR alone.

A kernel is compiled for many launches, so the trips that it does not fix are guessed.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from tilec.codegen import timing
from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.streams import trip_count
from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.atoms import FMA
from tilec.codegen.schedule.resources import least_shared_bytes
from tilec.codegen.schedule.schedule import Pipeline, Schedule
from tilec.codegen.schedule.steps import Pass
from tilec.codegen.target import SCHEDULERS, SHARED_RATE, STORE_RATE, WARP
from tilec.codegen.timing import Stretch, Work
from tilec.ir import ops
from tilec.ir.analysis.affine import affine_forms
from tilec.ir.analysis.flow import is_loop, nested
from tilec.ir.core import Block, Effect, Op

INNER_TRIPS, OUTER_TRIPS = 32, 4
LATER_TRIPS = 2  # Of a loop that goes on with another's sums, as for attention's diagonal.
START_CYCLES, PRODUCER_START_CYCLES = 150, 250
REUSE = 8  # Blocks that run at once share each operand, if their tiles have so many rows:
REUSED_ROWS = 64
SPILL_CYCLES = 30  # For each register too many, on each trip.
MOST_HINTED_DEPTH = 8
HELD_BESIDE_A_SOFTMAX = 0.4  # The share of a trip for which `tcgen05` products then need a stage.


@dataclass(frozen=True, eq=False)
class _Piece:
    """Ops with no loop among them."""

    code: list[Op]
    accesses: dict[Op, int]  # With their bytes.
    trips: float  # For each block of the user's grid.
    loop: Op | None  # If they are the whole body of one.


class Sketch:
    def __init__(self, info: KernelInfo) -> None:
        self.info, self.card = info, info.target.card
        split = 1 if info.split.are_neighbours else info.split.blocks
        self.blocks = info.options.grid_size.blocks(self.card.multiprocessors) * split
        self.forms = affine_forms(info.kernel.body)
        self.pieces = list(self._pieces(info.kernel.body, 1, None))
        hints = (op.attrs.get("latency") or 0 for op in info.accesses if op.results)
        self.hinted_depth = min(max(hints, default=0), MOST_HINTED_DEPTH) if info.products else 0
        rows = min(map(self._rows, info.products), default=0)
        self.reuse = REUSE * split if rows * split >= REUSED_ROWS else 1
        self._computed: dict[Hashable, list[Stretch]] = {}

    def _rows(self, product: Op) -> int:
        """Those that meet each weight. They are columns where quantised weights have become A."""
        columns = product.result.shape[-1]
        is_turned = self.info.is_dequantised(product["a"])
        return columns if is_turned else size_of(product.result) // columns

    def _pieces(self, block: Block, trips: float, loop: Op | None) -> Iterator[_Piece]:
        code = list(_without_branches(block))
        run: list[Op] = []
        for op in code:
            if is_loop(op):
                yield self._piece(run, trips, None)
                yield from self._pieces(op.blocks[-1], trips * self._trips(op), op)
                run, loop = [], None
            else:
                run.append(op)
        yield self._piece(run, trips, loop)

    def _piece(self, code: list[Op], trips: float, loop: Op | None) -> _Piece:
        found = ((op, self.info.accesses.get(op)) for op in code)
        return _Piece(code, {op: x.bytes for op, x in found if x}, trips, loop)

    def _trips(self, loop: Op) -> float:
        if (known := trip_count(loop)) is not None:
            return known
        return min(self._guessed_trips(loop), self._most_trips(loop))

    def _most_trips(self, loop: Op) -> float:
        """As for `range(start, min(start + 2, n))`."""
        if loop.kind is not ops.for_ or not (step := loop["step"].constant):
            return math.inf
        stops, found = [loop["stop"]], math.inf
        for stop in stops:
            first, last = self.forms.of(loop["start"]), self.forms.of(stop)
            if first and last and not (span := last + first * -1).terms:
                found = min(found, max(math.ceil(span.least / step), 0))
            elif stop.producer and stop.producer.kind is ops.minimum:
                stops += stop.producer.operands
        return found

    def _guessed_trips(self, loop: Op) -> float:
        flow = self.info.flow
        if self.info.is_persistent and not flow.around(loop):
            return 1
        if any(map(is_loop, list(nested(loop))[1:])):
            return OUTER_TRIPS
        sums = flow.sources(x for x in loop.operands if size_of(x) > 1)
        earlier = {x.producer for x in sums if x.producer and is_loop(x.producer)}
        is_later = bool(self.info.products) and earlier - {loop, *flow.loops_around(loop)}
        return LATER_TRIPS if is_later else INNER_TRIPS

    def work(self, schedule: Schedule) -> Work:
        resident = self._resident(schedule)
        places = resident * self.card.multiprocessors
        blocks = min(self.blocks, places) if self.info.is_persistent else self.blocks
        rounds = self.blocks / blocks
        has_producer = len(schedule.partitions) > 1
        start = START_CYCLES + has_producer * PRODUCER_START_CYCLES
        stretches = [Stretch(1, start, waits=has_producer, copies=True)]
        spilled = self._spilled(schedule)
        l2 = dram = 0.0
        for piece, stretch in zip(self.pieces, self._computing(schedule), strict=True):
            stretch = self._fed(piece, stretch, piece.trips * rounds, schedule)
            if spilled and any(map(stretch.busy.get, (timing.TENSOR, timing.ISSUED))):
                stretch = _with_spills(stretch, spilled, schedule)
            stretches.append(stretch)
            for op, size in piece.accesses.items():
                l2 += piece.trips * size * self._own_share(op, schedule)
                dram += piece.trips * size / (self.reuse if op.results else 1)
        # A block must wait for its last store, whoever makes it.
        behind = [x.stored for x in stretches if x.stores_behind]
        stretches.append(Stretch(1, max(behind, default=0) / STORE_RATE))
        totals = l2 * self.blocks, dram * self.blocks
        return Work(stretches, blocks, resident, *totals, cluster=schedule.cluster)

    def _own_share(self, access: Op, schedule: Schedule) -> float:
        """How much of its tile a block asks L2 for."""
        boxes = schedule.staged[access][1].boxes if access in schedule.staged else None
        share = 1 / (1 << boxes.shares.mask.bit_count()) if boxes else 1
        # Neighbours have one of two operands in common.
        return (1 + share) / 2 if self.info.split.are_neighbours else share

    def _needed_registers(self, schedule: Schedule) -> int:
        spare = min(
            (x.spare_registers for x in schedule.families), default=FMA.spare_registers // 2
        )
        return schedule.live_words // schedule.partition("compute").threads + spare

    def _spilled(self, schedule: Schedule) -> int:
        return max(self._needed_registers(schedule) - schedule.partition("compute").registers, 0)

    def _resident(self, schedule: Schedule) -> int:
        """The assembler takes the registers that it is allowed, where products can use them."""
        registers = schedule.partition("compute").registers
        if schedule.trades_registers:
            registers = schedule.entry_registers or registers
        else:
            registers = min(registers, round(1.25 * self._needed_registers(schedule)))
        shared = least_shared_bytes(self.info, schedule)
        blocks, _ = self.info.target.chip.occupancy(schedule.threads, registers, shared)
        return max(blocks, 1)

    def _computing(self, schedule: Schedule) -> list[Stretch]:
        """One trip of each piece with its loads at hand, which the depth does not change."""
        warps = schedule.partition("compute").warps
        feeds = tuple((x.producer, x.methods, len(x.loads)) for x in schedule.pipelines)
        key = (
            warps,
            frozenset(schedule.families),
            feeds,
            schedule.tma_stores,
            schedule.cluster,
            schedule.rescales,
        )
        if key not in self._computed:
            found = self._computed[key] = []
            for piece in self.pieces:
                warp = Pass(self.info, schedule)
                latency = [warp.run(piece.code) for _ in range(2 if piece.loop else 1)][-1]
                # A barrier orders nothing among products that are all in flight as it is passed.
                is_held = warp.barriers and (warp.now >= warp.tensor_free or warp.barriers > 1)
                pace: timing.Pace = "lockstep" if is_held else "free"
                found.append(Stretch(1, latency, dict(warp.busy), warps / SCHEDULERS, pace))
        return self._computed[key]

    def _fed(self, piece: _Piece, stretch: Stretch, trips: float, schedule: Schedule) -> Stretch:
        """With its bytes, and its waits for them."""
        feeds: Counter[tuple[float, float, bool]] = Counter()  # Bytes, by how they are awaited.
        stored, behind = 0, True
        fills = {
            x: sum(fill.loads[0] in piece.accesses for fill in x.fills) for x in schedule.pipelines
        }
        for op, size in piece.accesses.items():
            if Effect.WRITE in op.kind.effect:
                stored, behind = stored + size, behind and op in schedule.tma_stores
            else:
                feeds[*self._waits(piece, op, schedule, fills), op in schedule.staged] += size
        waits, apart, copies = slowest = max(feeds, default=(0, 1, False))
        if piece.loop is None and not waits and self._starts_a_pipeline(piece, schedule):
            waits, apart, copies = 1, 1, True
        takes_turns = schedule.takes_turns and piece.loop and stretch.pace == "free"
        return Stretch(
            trips,
            stretch.latency,
            stretch.busy,
            stretch.warps,
            "turns" if takes_turns else stretch.pace,
            loaded=feeds[slowest],
            waits=waits,
            apart=apart,
            copies=copies,
            hidden=feeds.total() - feeds[slowest],
            stored=stored,
            stores_behind=behind and bool(stored),
        )

    def _starts_a_pipeline(self, piece: _Piece, schedule: Schedule) -> bool:
        """Whether the loop after it begins with a wait for its first stage."""
        following = self.pieces[self.pieces.index(piece) + 1 :][:1]
        loads = (op for x in following for op in x.accesses if op in schedule.staged)
        return any(schedule.staged[op][0].protocol == "groups" for op in loads)

    def _waits(
        self, piece: _Piece, load: Op, schedule: Schedule, fills: dict[Pipeline, int]
    ) -> tuple[float, float]:
        """A `Stretch`'s `waits` and `apart` for one load, given each pipeline's fills in a trip."""
        if load not in schedule.staged:
            is_carried = self.info.real_users(load.result) == [piece.loop]
            return (1, 0.3) if is_carried else (1, 1)
        pipeline = schedule.staged[load][0]
        if pipeline.producer == "load" and not piece.loop:
            return 0, 0
        held = HELD_BESIDE_A_SOFTMAX if schedule.rescales and pipeline.stages > 1 else 1
        ahead = (pipeline.stages - held) / max(fills[pipeline], 1)
        if ahead:  # The same warps start their copies some way into a trip.
            return 1 / ahead, 0 if pipeline.producer == "load" else 0.4 / max(ahead, 2)
        rings = sum(
            x.producer == "load" and x.loads[0] in piece.accesses for x in schedule.pipelines
        )
        return 1, 1 / max(rings, 1)


def _without_branches(block: Block) -> Iterator[Op]:
    """Each `if` gives way to its longer side."""
    for op in block.ops:
        if op.kind is ops.if_:
            yield from _without_branches(max(op.blocks, key=lambda side: len(side.ops)))
        else:
            yield op


def _with_spills(stretch: Stretch, registers: int, schedule: Schedule) -> Stretch:
    moved = 2 * 4 * WARP * registers * schedule.partition("compute").warps / SHARED_RATE
    busy = {**stretch.busy, timing.SHARED: stretch.busy.get(timing.SHARED, 0) + moved}
    return replace(stretch, latency=stretch.latency + SPILL_CYCLES * registers, busy=busy)
