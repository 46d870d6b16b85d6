"""The time of a launch, from a plain description of its work. See `docs/speed-model.md`.

A block runs `Stretch`es one after another. Each takes one warp's own latency, lengthened by the
other warps that want the same unit and by waits for memory. The blocks of an SM fill each other's
gaps in the same way. Memory answers later as it nears its bandwidth, so the time is a fixed point.

A block of a 128x256x64 matmul, with K = 4096 and four stages, is about:

    Stretch(1, latency=400, waits=1, loaded=49152)
    Stretch(64, latency=512, busy={"tensor cores": 1024}, warps=2, loaded=49152, waits=1/3, apart=0)
    Stretch(1, latency=500, stored=65536)
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tilec.codegen.target import LOAD_RATE, STORE_RATE, Card

# The units of an SM. Each scheduler has its own of the first six.
ISSUE, FLOAT, INTEGER, SPECIAL = "issue", "float pipe", "integer pipe", "special functions"
DOUBLE, TENSOR, SHARED = "float64 pipe", "tensor cores", "shared memory"
ISSUED = "tcgen05"  # The same tensor cores, when they work in tensor memory and need no registers.
LOADS, STORES = "an SM's loads", "an SM's stores"

# How the warps of a block that share a scheduler stand to each other: they meet at a barrier on
# every trip, they drift freely, or each signals when the next may start its products.
Pace = Literal["lockstep", "free", "turns"]


@dataclass(frozen=True)
class Fitted:
    """The constants that `benchmarks.calibration` fits to published timings."""

    block_cycles: float = 470  # To start a block, and to free its place.
    tensor_issue: float = 0.83  # The share of a product's cycles in which nothing else can issue.
    queueing: float = 0.4  # The further latencies for which a load waits, when DRAM is half busy.
    dram_share: float = 0.93  # Of the rated bandwidth, that endless loads would reach.
    copy_cycles: float = 450  # What a copy to shared memory and its signal add to the latency.


FITTED = Fitted()
CLUSTERED_SHARE = 0.91  # Of the SMs, assumed: a cluster lies within one of their uneven groups.
LAUNCH_US = 2.0  # From the end of one kernel until the next one's first blocks run.
# For `_together`. With 3, two jobs that each hold a unit half of the time keep it 81% busy, as two
# with random timing would. Blocks are free of each other.
OVERLAP: dict[Pace, float] = {"lockstep": 1, "free": 3, "turns": 12}


@dataclass(frozen=True)
class Stretch:
    """Code that a block runs `trips` times. All else is for one trip, in cycles or bytes."""

    trips: float
    latency: float  # Of one warp that has its scheduler to itself, and never waits for a load.
    busy: Mapping[str, float] = field(default_factory=dict)  # Of each unit, for the whole block.
    warps: float = 1  # That compute, on each scheduler.
    pace: Pace = "free"
    loaded: float = 0
    # With slow memory, a trip takes `waits` of its latencies and the share `apart` of its own time.
    # A plain load has 1 and 1. One that is made three trips before its use has 1/3 and 0.
    waits: float = 0
    apart: float = 1
    copies: bool = False  # Whether the loads go straight to shared memory.
    hidden: float = 0  # Further bytes, whose loads are made so early that nothing waits for them.
    stored: float = 0
    stores_behind: bool = False  # Whether the block goes on while they leave.


@dataclass(frozen=True)
class Work:
    """A launch. The stretches are those of its mean block, and the bytes those of all blocks."""

    stretches: Sequence[Stretch]
    blocks: int
    resident: int  # The most blocks on one SM.
    l2_bytes: float
    dram_bytes: float
    cluster: int = 1
    lengths: Sequence[float] = ()  # If blocks differ: each over the mean, in the order of launch.
    # What the problem needs at the least, for the share of the peak.
    tensor_flops: float = 0  # As for 16-bit floats: one of 8 bits counts half, and of tf32 double.
    least_bytes: float = 0


@dataclass(frozen=True)
class Estimate:
    microseconds: float
    bound: str
    share: float  # Of `peak`, which is the tensor cores or DRAM: whichever the problem needs more.
    peak: str

    def __str__(self) -> str:
        share = f"{self.share:.0%} of the peak of {self.peak}"
        return f"{self.microseconds:,.1f} us, {share}, bound by {self.bound}"


def time_of(work: Work, card: Card) -> float:
    """Only the microseconds, for a caller that prices many launches."""
    launch = _Launch(work, card, FITTED)
    return launch.microseconds(launch.cycles())


def estimate(work: Work, card: Card, fitted: Fitted = FITTED) -> Estimate:
    launch = _Launch(work, card, fitted)
    cycles = launch.cycles()
    microseconds = launch.microseconds(cycles)
    tensor_rate = 2 * card.tensor_fmas * card.multiprocessors * card.mhz
    least = {
        "DRAM": work.least_bytes / (card.dram_gb_s * 1e3),
        "the tensor cores": work.tensor_flops / tensor_rate if tensor_rate else 0,
    }
    peak = max(least, key=least.__getitem__)
    return Estimate(microseconds, launch.bound(cycles), least[peak] / microseconds, peak)


def _together(alone: float, need: float, count: float, pace: Pace) -> float:
    """The time of `count` like jobs, when one takes `alone` and holds a common unit for `need`.

    At an `overlap` of 1 each waits for all the others' use of the unit. As it grows, the time nears
    the larger of `alone` and `count * need`.
    """
    alone, overlap = max(alone, need), OVERLAP[pace]
    if count <= 1 or not need:
        return alone
    return float(alone * (1 + (need / alone) ** overlap * (count**overlap - 1)) ** (1 / overlap))


def _blocks_of_busiest(work: Work, places: int) -> float:
    """How many mean blocks fall to the last SM to finish, as each block goes to the first free."""
    if not work.lengths:
        return math.ceil(work.blocks / places)
    ends = [0.0] * places
    for length in work.lengths:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends) + (work.blocks - len(work.lengths)) / places


class _Launch:
    def __init__(self, work: Work, card: Card, fitted: Fitted) -> None:
        self.work, self.card, self.fitted = work, card, fitted
        usable = card.multiprocessors * (CLUSTERED_SHARE if work.cluster > 2 else 1)
        self.places = max(int(usable) // work.cluster, 1) * work.cluster
        self.turns = _blocks_of_busiest(work, self.places)
        self.longest = max(work.lengths, default=1)
        self.busy: defaultdict[str, float] = defaultdict(float)  # For a whole block.
        self.computing = [self._add(x) for x in work.stretches]
        self.need = max(self.busy.values(), default=0)
        self.l2 = work.l2_bytes / (card.l2_rate * card.multiprocessors)
        self.dram = work.dram_bytes * card.mhz / (card.dram_gb_s * 1e3 * fitted.dram_share)
        # A block's time is a fixed part, and for each stretch that waits, the larger of two.
        self.fixed = fitted.block_cycles
        self.waiting: list[tuple[float, float, float]] = []
        for x, own in zip(work.stretches, self.computing, strict=True):
            if x.waits:
                copying = x.waits * x.copies * fitted.copy_cycles
                rest = x.apart * own + copying + min(x.waits, 1) * x.loaded / LOAD_RATE
                self.waiting.append((x.trips * own, x.trips * rest, x.trips * x.waits))
            else:
                self.fixed += x.trips * own

    def _add(self, x: Stretch) -> float:
        """Count its demands, and return the time of a trip with all loads at hand."""
        # A running product holds the ports of its scheduler's registers.
        held = self.fitted.tensor_issue * x.busy.get(TENSOR, 0)
        busy, warps = {**x.busy, ISSUE: x.busy.get(ISSUE, 0) + held}, max(x.warps, 1)
        if ISSUED in busy:
            busy[TENSOR] = busy.get(TENSOR, 0) + busy.pop(ISSUED)
        own = _together(x.latency, max(busy.values()) / warps, warps, x.pace)
        busy[LOADS], busy[STORES] = (x.loaded + x.hidden) / LOAD_RATE, x.stored / STORE_RATE
        for unit, cycles in busy.items():
            self.busy[unit] += x.trips * cycles
        return own if x.stores_behind else max(own, busy[STORES])

    def _block(self, latency: float) -> float:
        return self.fixed + sum(max(own, rest + n * latency) for own, rest, n in self.waiting)

    def _all_blocks(self, latency: float) -> float:
        block, resident = self._block(latency), self.work.resident
        rounds, rest = divmod(self.turns, resident)
        full, last = (_together(block, self.need, n, "free") for n in (resident, rest))
        return max(rounds * full + min(rest, 1) * last, self.longest * max(block, self.need))

    def _latency(self, cycles: float) -> float:
        """Of a load, if the launch takes so long."""
        return self.card.dram_cycles * (1 + self.fitted.queueing * self.dram / (cycles - self.dram))

    def cycles(self) -> float:
        low = max(self._all_blocks(self.card.dram_cycles), 1.001 * max(self.l2, self.dram))
        high = max(self._all_blocks(self._latency(low)), low)
        while high > 1.0005 * low:
            middle = math.sqrt(low * high)
            if self._all_blocks(self._latency(middle)) > middle:
                low = middle
            else:
                high = middle
        return high

    def microseconds(self, cycles: float) -> float:
        """Busy tensor cores draw more power than the card has, and it slows its clock."""
        tensor = self.busy[TENSOR] * self.work.blocks / self.card.multiprocessors
        slowing = tensor * (1 / self.card.sustained_share - 1) * tensor / cycles
        return LAUNCH_US + (cycles + slowing) / self.card.mhz

    def bound(self, cycles: float) -> str:
        """What is nearest to its limit, or else what keeps everything so far from it."""
        work = self.work
        if cycles < LAUNCH_US * self.card.mhz:
            return "the launch"
        mean = work.blocks / self.card.multiprocessors
        used = {unit: mean * n for unit, n in self.busy.items()}
        used |= {"L2": self.l2, "DRAM": self.dram}
        busiest = max(used, key=used.__getitem__)
        if used[busiest] >= 0.7 * cycles:
            return busiest
        block = self._block(self._latency(cycles))
        most = max(x.trips for x in work.stretches)
        pairs = list(zip(work.stretches, self.computing, strict=True))
        computing = self.fitted.block_cycles + sum(x.trips * own for x, own in pairs)
        in_loops = sum(x.trips * own for x, own in pairs if x.trips > max(most / 4, 1))
        crowded = self.need * min(work.resident, self.turns) >= 0.7 * block
        losses = {
            "idle SMs": 1 - mean / max(self.turns, self.longest),
            "the latency of memory": 1 - computing / block,
            "the start and end of each block": 1 - in_loops / computing if in_loops else 0,
            busiest if crowded else "the latency of a warp": 0.25,
        }
        return max(losses, key=losses.__getitem__)
