"""How often each loop of the machine code runs, given the loops of the problem.

A compiler may unroll, peel, split or fuse loops, but the products and the bytes stay. So innermost
loops are paired in their order, and each runs until it has done its partner's work.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilec.codegen.target import WARP
from tilec.speed.paths import COPIES, GLOBAL_STORES, TENSOR_MEMORY, TMA_STORES, Loop
from tilec.speed.problem import Problem, Region
from tilec.speed.sass import Instruction

MEASURES = ("flops", "loaded", "stored")
LEAST_SPECIAL = 16  # Instructions in a trip, so that an epilogue's few do not pass for one.


def measure(code: Sequence[Instruction], warps: int) -> dict[str, float]:
    """What a block does in one pass, as far as the instructions say."""
    threads = WARP * warps
    loads = [x for x in code if x.name in ("LDG", "LD", "LDGSTS")]
    return {
        "flops": sum(x.flops * (1 if x.is_issued else warps) for x in code),
        "loaded": threads * sum(x.bits // 8 for x in loads) + announced(code),
        "stored": threads * sum(x.bits // 8 for x in code if x.name in GLOBAL_STORES),
    }


def announced(code: Sequence[Instruction]) -> int:
    """The bytes that TMA brings, or 0 unless all of them are known."""
    sizes = [x.constant for x in code if x.expects]
    return sum(sizes) if all(sizes) else 0


def _from_producer(code: Sequence[Instruction], copy_loops: Sequence[Sequence[Instruction]]) -> int:
    """The bytes of the stages that a consumer releases in one pass."""
    copier = max(copy_loops, key=announced, default=())
    releases = sum(x.op.startswith("SYNCS.ARRIVE") for x in code)
    fills = max(sum(x.expects for x in copier), 1)
    # A loop may arrive for other reasons too. With products, their flops keep this in check.
    unrolled = max(releases // fills, 1) if any(x.product for x in code) else 1
    return announced(copier) * unrolled


@dataclass(frozen=True)
class Run:
    """How a mean block runs a loop."""

    trips: float
    region: Region | None  # Its partner.
    is_fused: bool = False  # Whether it also does the stores of the loop around its partner.


def count_trips(
    usual: Loop,
    problem: Problem,
    warps: int,
    split: int,
    copy_loops: Sequence[Sequence[Instruction]],
) -> dict[Loop, Run]:
    """`split` blocks share the work of each of the problem's. `copy_loops` are a producer's."""
    loops = [loop for loop in usual.nest() if not loop.inner and loop is not usual]
    regions = [x for x in problem.body.nest() if x.outer and x.trips and _is_innermost(x)]
    does = {
        loop: {name: split * n for name, n in measure(loop.code, warps).items()}
        for loop in usual.nest()
    }
    for loop in (x for x in loops if any("PHASECHK" in y.op for y in x.code)):
        brought = _from_producer(loop.code, copy_loops)
        does[loop]["loaded"] += split * brought
        if not (brought or announced(loop.code)):  # Its plain loads are only a part.
            does[loop]["loaded"] = 0
    runs = {loop: Run(0, None) for loop in loops}
    for loop, region in _pair(loops, regions, does):
        if _only_writes_out(loop, region) and region.outer:
            runs[loop] = Run(region.outer.trips, region.outer)
            continue
        is_fused = not region.stored and len(loop.without_stores) < len(loop.path)
        # Each measure may overstate a trip's progress, as warps can repeat each other's work.
        counts = [
            getattr(region, x) / does[loop][x]
            for x in MEASURES
            if getattr(region, x) and does[loop][x]
        ]
        by_flops = region.flops and does[loop]["flops"]
        trips = max(counts, default=region.trips)
        if by_flops:  # Bytes correct this only as far as the trips that the source has.
            trips = min(trips, max(counts[0], region.trips))
        elif counts:
            trips = _unrolled(trips, region.trips)
        runs[loop] = Run(trips, region, is_fused)
    _count_outer(usual, runs)
    runs[usual] = Run(1, problem.body)
    _balance(usual, problem, runs, does)
    _discount_peeled_readers(usual, runs)
    return runs


def _only_writes_out(loop: Loop, region: Region) -> bool:
    """Where another warp issues the products, a loop over tiles has no loop along K in it."""
    reads, is_issuer = any(x.name == "LDTM" for x in loop.code), any(x.product for x in loop.code)
    return reads and not (is_issuer or region.stored or region.sums_used)


def _is_innermost(region: Region) -> bool:
    return not any(x.trips for x in region.inner)


def _unrolled(by_bytes: float, trips: float) -> float:
    """Threads that share a small tile all load it, which makes a trip look like several."""
    factor = trips / by_bytes
    return trips if factor > 16 or 1 < factor < 1.9 else by_bytes


def _pair(
    loops: list[Loop], regions: list[Region], does: dict[Loop, dict[str, float]]
) -> tuple[tuple[Loop, Region], ...]:
    """As many pairs as can be, in order, so that the longest loops get the likest and leanest."""
    sizes = [x.flops / 128 + x.loaded + x.stored + x.trips for x in regions]

    def fit(loop: Loop, region: Region) -> float:
        names = {x.name for x in loop.code}
        has = {
            "flops": does[loop]["flops"] or names & {*TENSOR_MEMORY},
            "loaded": does[loop]["loaded"] or names & {*COPIES, "SYNCS"},
            "stored": does[loop]["stored"] or names & {*TMA_STORES},
        }
        if has["flops"] and not region.flops:
            return -1e3
        alike = sum(bool(has[x]) == bool(getattr(region, x)) for x in MEASURES)
        alike += 2 * bool(has["flops"] and region.flops)
        work = does[loop]["flops"] / 128 or does[loop]["loaded"] + does[loop]["stored"]
        return alike + work / (work + 1000 * len(loop.code))

    @functools.cache
    def best(i: int, j: int) -> tuple[float, tuple[tuple[Loop, Region], ...]]:
        if i == len(loops) or j == len(regions):
            return 0, ()
        score, pairs = best(i + 1, j + 1)
        score += 0.5 + fit(loops[i], regions[j]) * (sizes[j] / sum(sizes) + 0.01)
        paired = score, ((loops[i], regions[j]), *pairs)
        return max(paired, best(i + 1, j), best(i, j + 1), key=lambda way: way[0])

    for i in reversed(range(len(loops))):  # From the end, so that the recursion stays shallow.
        for j in reversed(range(len(regions))):
            best(i, j)
    return best(0, 0)[1]


def _count_outer(loop: Loop, runs: dict[Loop, Run]) -> Run:
    """A loop around others runs as often as the one around their partners."""
    if loop not in runs:
        inner = [_count_outer(x, runs).region for x in loop.inner]
        around = [x.outer for x in inner if x and x.outer]
        region = max(around, key=lambda x: x.trips, default=None)
        runs[loop] = Run(region.trips if region else 1, region)
    return runs[loop]


def _balance(
    usual: Loop, problem: Problem, runs: dict[Loop, Run], does: dict[Loop, dict[str, float]]
) -> None:
    """Take peeled trips off the longest loop, and give it the work of loops with no partner."""
    name = "flops" if any(x["flops"] for x in does.values()) else "loaded"
    able = [x for x in usual.nest() if x is not usual and not x.inner and does[x][name]]
    if not able:
        return
    longest = max(able, key=lambda x: (runs[x].trips * does[x][name], does[x][name] / len(x.code)))
    run = runs[longest]
    if name == "loaded" and run.region:  # Fetching ahead moves loads out of a loop, but no trips.
        return
    whole = getattr(run.region, name) / run.trips if run.region else does[longest][name]
    # Where warps or blocks repeat each other's work in the loop, they do in its peeled trips too.
    useful = min(whole / does[longest][name], 1)
    owed = problem.total(name)
    for loop, other in runs.items():
        if loop not in able:
            owed -= other.trips * does[loop][name] * useful
        elif other.region:
            owed -= getattr(other.region, name)
    runs[longest] = Run(max(run.trips + owed / whole, 0), run.region, run.is_fused)


def _discount_peeled_readers(usual: Loop, runs: dict[Loop, Run]) -> None:
    """Beside a warp that multiplies, a loop has no flops. Its exponentials show the peeling."""

    def special(loop: Loop) -> int:
        return sum(x.name == "MUFU" for x in loop.code)

    for outer in usual.nest():
        readers = [x for x in outer.inner if not x.inner and special(x) >= LEAST_SPECIAL]
        readers = [x for x in readers if any(y.name == "LDTM" for y in x.code)]
        if readers and not any(x.product for loop in outer.nest() for x in loop.code):
            longest = max(readers, key=lambda x: runs[x].trips)
            peeled = runs[outer].trips * (special(outer) // special(longest))
            runs[longest] = replace(runs[longest], trips=max(runs[longest].trips - peeled, 0))
