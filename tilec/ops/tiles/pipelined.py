"""The time of a launch whose blocks take operands through a pipeline to a loop of products."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from tilec.codegen import timing
from tilec.codegen.target import (
    CHIPS,
    LOAD_RATE,
    REGISTERS_PER_THREAD,
    SCHEDULERS,
    SHARED_RATE,
    STORE_RATE,
    WARP,
    WARPGROUP,
    Card,
)
from tilec.codegen.timing import Stretch, Work
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops.plan import GpuModel
from tilec.ops.tiling import SUMMED_TILE, cdiv, parts_in_flight

T = TypeVar("T")
Shape = tuple[int, int, int]  # Of a product: M, N and K.

MOST_PRICED = 10
LEAST_STAGES, USUAL_STAGES = 3, 4
# Cycles, read off the compiler's cubins.
PROLOGUE, EPILOGUE, LOOP = 700, 550, 120
ENDS = 2500  # All that a block takes outside its loop, at the least.
FIRST_COPIES = 6  # For each instruction that a copy takes in the loop.
MMA_LATENCY, WGMMA_LATENCY = 33, 20  # Of one instruction, in a chain along K.
# A thread's instructions: for each score of a softmax, and for 16 bytes that it copies or gathers.
PER_SCORE, PER_COPY, PER_GATHER = 5, 4, 12
PER_CONVERSION = 2
PER_ROW = 170  # Of a softmax in each step, by all the threads that share it.
SPARE_REGISTERS = 48


def has_tensor_cores(operand: DType, target: GpuModel) -> bool:
    return target.has("mma m16n8k8") and operand not in (dtypes.float32, dtypes.float64)


@dataclass(frozen=True)
class Loop:
    """The code of a block, whatever the size of the problem."""

    target: GpuModel
    operand: DType
    products: tuple[Shape, ...]  # Of one step. The last gives the block's result.
    stage_bytes: int
    persistent: bool = False
    cluster: int = 1
    scores: int = 0  # That pass through a softmax in each step, between the products.
    held_bytes: int = 0  # Of an operand that stays in shared memory.
    gathered_bytes: int = 0  # Of a stage, whose addresses threads must work out.
    is_paired: bool = False  # Whether two blocks share each product, and each holds half of B.
    is_kept_twice: bool = False  # Whether each step has sums of its own.
    converted: int = 0  # Elements of a stage, that threads turn into operands.

    @functools.cached_property
    def is_async(self) -> bool:
        """Whether the tensor cores read shared memory themselves, while the warps go on."""
        is_able = self.target.has("wgmma") or self.target.has("tcgen05")
        return is_able and self.products[0][0] >= 64 and has_tensor_cores(self.operand, self.target)

    @functools.cached_property
    def words(self) -> int:
        """Of all the sums that a block keeps in registers."""
        twice = self.is_kept_twice or self.operand.itemsize == 8
        return sum(m * n for m, n, _ in self.products) * (2 if twice else 1)

    @functools.cached_property
    def warps(self) -> int:
        rows, cols, _ = self.products[-1]
        if self.words + self.scores // 2 > WARPGROUP * (REGISTERS_PER_THREAD - SPARE_REGISTERS):
            return 8
        return min(rows // 16, 4) if self.scores else 4 if rows * cols > 64 else 1

    @functools.cached_property
    def residence(self) -> tuple[int, int]:
        """The blocks on each SM, and the stages of each."""
        chip, (rows, cols, _) = CHIPS[self.target.sm], self.products[-1]
        fixed = self.held_bytes + (rows * cols * self.operand.itemsize if self.persistent else 0)
        registers = self.words // (WARP * self.warps) + SPARE_REGISTERS
        if not self.target.has("cp.async"):
            return max(chip.occupancy(WARP * self.warps, registers, self.stage_bytes)[0], 1), 1
        has_producer = self.target.has("warp specialisation")
        for blocks in (2, 1):
            stages = min((chip.shared_bytes(blocks) - fixed) // self.stage_bytes, USUAL_STAGES)
            if stages >= LEAST_STAGES and (self.warps <= 4 or blocks == 1):
                break
        stages = max(stages, 1)
        most = chip.occupancy(WARP * self.warps, registers, fixed + stages * self.stage_bytes)[0]
        return max(min(most, blocks) if has_producer else most, 1), stages

    @functools.cached_property
    def places(self) -> int:
        """How many tiles are worked on at once. A cluster has one."""
        return max(self.target.multiprocessors // self.cluster, 1) * self.residence[0]

    @functools.cached_property
    def copying(self) -> float:
        """The instructions of all threads that fill a stage."""
        by_tma = self.target.has("warp specialisation")
        copied = 0 if by_tma else self.stage_bytes - self.gathered_bytes
        return (PER_COPY * copied + PER_GATHER * self.gathered_bytes) / 16

    @functools.cached_property
    def filling(self) -> float:
        """The cycles in which threads find their addresses, and start the first stages' copies."""
        return FIRST_COPIES * self.copying / (WARP * self.warps) * (self.residence[1] - 1)

    def occupancy_for(self, tiles: int) -> int | None:
        """The hint that keeps the compiler to the blocks on each SM that were counted on."""
        crowded = tiles * self.cluster > self.target.multiprocessors and self.residence[0] > 1
        if self.persistent:
            return self.residence[0]
        return 2 if crowded and self.residence[1] > 1 else None

    @functools.cached_property
    def step(self) -> Stretch:
        card, size, warps = self.target.card, self.operand.itemsize, self.warps
        fmas = sum(map(math.prod, self.products))
        chain = sum(k for _, _, k in self.products) * size / 32
        if has_tensor_cores(self.operand, self.target):
            rate = card.tensor_fmas * 2 / size * (1 if self.is_async else card.mma_sync_share)
            unit, cycles = timing.TENSOR, fmas / rate
        else:
            each = card.float64_cycles if size == 8 else card.float32_cycles
            unit, cycles = timing.FLOAT, fmas * each / (WARP * SCHEDULERS)
        read = sum(self._operands_read(m, n) * k * size for m, n, k in self.products)
        has_producer = self.target.has("warp specialisation")
        others = self.words - self.scores + PER_ROW * self.products[0][0]
        softmax = PER_SCORE * self.scores + others if self.scores else 0
        fetching = 0 if self.is_async else read / 8
        instructions = self.copying + softmax + PER_CONVERSION * self.converted + fetching
        issue = instructions / (WARP * SCHEDULERS)
        shared = (read + self.stage_bytes) / SHARED_RATE
        busy = {unit: cycles, timing.SHARED: shared, timing.ISSUE: issue}
        alone, stages = SCHEDULERS / warps, self.residence[1]
        if self.is_async:
            latency = max(cycles * alone, WGMMA_LATENCY * chain) + 1.3 * issue * alone
        else:
            latency = max(cycles * alone, MMA_LATENCY * chain) + 1.3 * issue * alone + LOOP
        pace: timing.Pace = "lockstep" if not has_producer else "turns" if self.scores else "free"
        waits, apart = (1 / (stages - 1), 0 if has_producer else 0.15) if stages > 1 else (1, 1)
        return Stretch(1, latency, busy, warps / SCHEDULERS, pace, 0, waits, apart, copies=True)

    @functools.cached_property
    def step_cycles(self) -> tuple[float, float]:
        """Of the busiest unit, and of a block that has its SM to itself."""
        step, card, fitted = self.step, self.target.card, timing.FITTED
        tensor = step.busy.get(timing.TENSOR, 0)
        issue = step.busy[timing.ISSUE] + fitted.tensor_issue * tensor
        busiest = max(*step.busy.values(), issue, tensor / card.sustained_share)
        arriving = step.waits * (
            card.dram_cycles + fitted.copy_cycles + self.stage_bytes / LOAD_RATE
        )
        return busiest, max(step.latency, busiest, arriving + step.apart * step.latency)

    def _operands_read(self, m: int, n: int) -> float:
        """From shared memory by all warps, for each element along K."""
        if self.is_async:
            rows = 128 if self.target.has("tcgen05") else 64  # Of one instruction.
            return cdiv(m, rows) * (
                n // (1 + self.is_paired) + (rows // 2 if self.scores else rows)
            )
        if self.scores:
            return self.warps * n + m // 2
        # Warps stand in a grid, and each takes whole instructions of 16x8.
        grids = [(1 << i, self.warps >> i) for i in range(self.warps.bit_length())]
        even = [
            (down, across) for down, across in grids if m % (16 * down) == n % (8 * across) == 0
        ]
        return min(m * across + n * down for down, across in even or grids[:1])


@functools.lru_cache(maxsize=4096)
def known(loop: Loop) -> Loop:
    """The first that was equal to it, and has worked out its properties by now."""
    return loop


class Launch(NamedTuple):
    """So many `tiles` of the result, each a cluster's. Bytes are without the padding of tiles."""

    loop: Loop
    tiles: int
    steps: float
    loaded: float  # By a block in each step,
    from_l2: float  # of which it asks for this much itself, and multicast brings the rest.
    stored: float  # By a block for each tile.
    operands: float  # What the whole launch reads from DRAM.

    def traffic(self) -> tuple[float, float]:
        """The bytes of L2 and of DRAM."""
        blocks, each = self.tiles * self.loop.cluster, self.steps * self.from_l2
        l2 = blocks * (each + self.stored + self.loop.held_bytes)
        return l2, self.operands + blocks * self.stored

    def roughly(self) -> float:
        """Microseconds, by the model's largest bound alone. This is a hundred times quicker."""
        loop, (l2, dram) = self.loop, self.traffic()
        card, (least, alone) = loop.target.card, loop.step_cycles
        turns = cdiv(self.tiles, loop.places // loop.residence[0])
        waves = cdiv(self.tiles, loop.places)
        ends = (1 if loop.persistent else waves) * (ENDS + loop.filling + self.stored / STORE_RATE)
        cycles = max(
            turns * self.steps * max(least, self.loaded / LOAD_RATE) + ENDS,
            waves * self.steps * alone + ends,
            l2 / (card.l2_rate * card.multiprocessors),
        )
        return max(cycles / card.mhz, dram / (card.dram_gb_s * 1e3 * timing.FITTED.dram_share))

    def work(self) -> Work:
        loop, resident = self.loop, self.loop.residence[0]
        blocks, turns = self.tiles, 1.0
        if loop.persistent:
            blocks = min(self.tiles, loop.places)
            turns = max(cdiv(self.tiles, loop.places // resident) / resident, 1)
        per_thread = loop.products[-1][0] * loop.products[-1][1] / (WARP * loop.warps)
        reordering = {timing.SHARED: 2 * self.stored / SHARED_RATE}
        stretches = [
            Stretch(1, PROLOGUE + loop.filling, waits=1, copies=True, loaded=loop.held_bytes),
            replace(loop.step, trips=turns * self.steps, loaded=self.loaded),
            Stretch(turns, EPILOGUE + 5 * per_thread, reordering, loop.step.warps),
            # Nothing overlaps the first softmax, nor the last.
            Stretch(turns, loop.step.latency if loop.scores else 0),
            Stretch(turns - 1, 0, stored=self.stored, stores_behind=True),
            Stretch(1, 0, stored=self.stored),
        ]
        return Work(stretches, blocks * loop.cluster, resident, *self.traffic(), loop.cluster)


@dataclass
class Way(Generic[T]):
    """One way to do an operation. Its `launches` are one, whose blocks differ in kind."""

    tiling: T
    launches: Sequence[Launch]
    parts: int = 0  # If any, a second launch adds up so many float32 arrays of so many `elements`.
    elements: int = 0

    def roughly(self) -> float:
        time, card = sum(x.roughly() for x in self.launches), self.launches[0].loop.target.card
        if self.parts:
            moved = 4 * self.parts * self.elements
            time += timing.LAUNCH_US + ENDS / card.mhz + moved / (card.dram_gb_s * 1e3)
        return timing.LAUNCH_US + time

    def microseconds(self) -> float:
        card = self.launches[0].loop.target.card
        times = (timing.time_of(x.work(), card) for x in self.launches)
        time = timing.LAUNCH_US + sum(x - timing.LAUNCH_US for x in times)
        return time + (adding_microseconds(self.parts, self.elements, card) if self.parts else 0)

    def handicap(self) -> float:
        """Among ways that the model finds alike, the best has all SMs at work and nothing extra.

        Persistence is no extra: in published timings it gains more than the model says.
        """
        loop, tiles = self.launches[0].loop, sum(x.tiles for x in self.launches)
        idle = max(1 - tiles * loop.cluster / loop.target.multiprocessors, 0)
        return 1 + 0.03 * idle + 0.01 * (bool(self.parts) + (loop.cluster > 1) - loop.persistent)


def adding_microseconds(parts: int, elements: int, card: Card) -> float:
    """Of the launch that adds up so many float32 arrays."""
    (depth, at_once), moved = parts_in_flight(parts), (4 * parts + 2) * elements
    loads = Stretch(cdiv(parts, depth * at_once), 400, waits=1, loaded=4 * SUMMED_TILE * at_once)
    blocks = cdiv(elements * depth, SUMMED_TILE)
    return timing.time_of(Work([loads, Stretch(1, 500)], blocks, 8, moved, moved), card)


def ranked(ways: Iterable[Way[T]]) -> list[T]:
    """With the fastest first. The model prices only the few that are roughly the best."""
    listed = sorted(((way.roughly() * way.handicap(), way) for way in ways), key=itemgetter(0))
    priced: list[tuple[float, Way[T]]] = []
    for rough, way in listed[:MOST_PRICED]:
        if priced and rough >= min(map(itemgetter(0), priced)):
            break
        priced.append((way.microseconds() * way.handicap(), way))
    return [way.tiling for _, way in sorted(priced, key=itemgetter(0)) + listed[len(priced) :]]


def ways_to_split(tiles: int, steps: int, places: int) -> list[int]:
    """Numbers of ranges for each sum, none of them empty, that make better use of the SMs."""
    filling = places // tiles
    wanted = (filling // 2, filling, 2 * places // tiles if filling < 2 else 0)
    found = {cdiv(steps, cdiv(steps, n)) for n in wanted if n > 1 and steps > 1}
    return sorted(found - {1})
