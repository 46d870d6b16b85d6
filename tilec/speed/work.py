"""Joins a cubin and a problem into the `Work` that `codegen.timing` prices."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilec.codegen import timing
from tilec.codegen.target import CARDS, CHIPS, SCHEDULERS, SHARED_RATE, WARP, Card
from tilec.codegen.timing import Stretch, Work
from tilec.speed import warp
from tilec.speed.issuer import Role, beside_an_issuer
from tilec.speed.paths import COPIES, GLOBAL_STORES, TMA_STORES, Loop, Paths
from tilec.speed.problem import Problem, Region
from tilec.speed.sass import Binary, Instruction
from tilec.speed.trips import announced, count_trips, measure

L2_SHARE = 0.5  # Of its size, that holds distinct data: each half of it copies from the other.
L1_EXTRA_KB = 28  # What L1 has beyond the most that shared memory can take of it.

Code = Sequence[Instruction]


def describe(binary: Binary, problem: Problem, split: int = 1, card: Card | None = None) -> Work:
    """`split` is the number of blocks that share each block of the problem, as by `num_ctas`."""
    card = card or CARDS[binary.sm]
    reader = _Reader(binary, problem, split, card)
    stretches = reader.stretches()
    blocks, resident = problem.blocks * split, max(binary.blocks_per_sm, 1)
    concurrent = max(resident * card.multiprocessors // split, 1)
    capacity = L2_SHARE * card.l2_mb * 2**20
    spills = blocks * reader.spilled_past_l1
    spill_room = binary.stack_bytes * binary.threads * concurrent
    # A consumer card's rated peak is that of float32 sums, which block scales double.
    doubled = any(x.product and ".SF" in x.op and not x.is_issued for x in binary.program.code)
    return Work(
        stretches,
        blocks,
        resident,
        l2_bytes=problem.blocks * (reader.read_from_l2() + problem.total("written")) + spills,
        dram_bytes=problem.dram_bytes(concurrent, capacity)
        + (spills if spill_room > capacity else 0),
        cluster=binary.cluster,
        lengths=[length for length in problem.lengths for _ in range(split)],
        tensor_flops=problem.tensor_flops / (1 + doubled),
        least_bytes=problem.trace.least_bytes(),
    )


def _has(code: Code, *names: str) -> bool:
    return any(x.name in names for x in code)


def _awaits_mbarrier(code: Code) -> bool:
    return any("PHASECHK" in x.op for x in code)


class _Reader:
    def __init__(
        self, binary: Binary, problem: Problem, split: int, card: Card, *, is_issuer: bool = False
    ) -> None:
        self.binary, self.problem, self.split, self.card = binary, problem, split, card
        paths = Paths(binary.program, of_issuer=is_issuer)
        self.usual = paths.usual
        code = [x for loop in self.usual.nest() for x in loop.code]
        on_path = set(map(id, code))
        others = [x for x in binary.program.code if id(x) not in on_path]
        self.copy_loops = [x.code for x in paths.aside if not x.inner and _has(x.code, *COPIES)]
        self.has_producer = _awaits_mbarrier(code) and _has(others, *COPIES)
        self.has_producer &= bool(self.copy_loops) or not _has(code, *COPIES)
        self.stores_by_tma = _has(binary.program.code, *TMA_STORES)
        self.warps = -(-binary.threads // WARP)
        if self.has_producer:  # A warpgroup of its own, or the warps left over beside whole ones.
            self.warps -= (self.warps % 4 or 4) if self.warps > 4 else 1
        self.has_issuer = not is_issuer and not any(x.is_issued for x in code)
        self.has_issuer &= any(x.is_issued for x in others)
        if is_issuer:
            self.warps = 1
        elif self.has_issuer:  # There may be several sets of warps. These meet at their barrier.
            self.warps = max(map(_barrier_threads, code)) // WARP or self.warps
        self.runs = count_trips(
            self.usual, problem, self.warps, split, self.copy_loops if self.has_producer else ()
        )
        for loop, run in self.runs.items() if self.has_issuer else ():
            # Together, the warps read no more from tensor memory than the products have made.
            words = sum(x.bits // 32 for x in loop.code if x.name == "LDTM")
            if words and run.region and run.region.sums:
                most = run.region.sums / run.region.trips / split / (WARP * words)
                self.warps = min(self.warps, SCHEDULERS * max(round(most / SCHEDULERS), 1))
        self.spilled_past_l1 = 0.0

    def stretches(self) -> list[Stretch]:
        pieces = list(self._pieces(self.usual))
        found = [stretch for _, stretch in pieces]
        if self.has_issuer:
            issuer = _Reader(self.binary, self.problem, self.split, self.card, is_issuer=True)
            products = [x for _, x in issuer._pieces(issuer.usual) if timing.ISSUED in x.busy]
            found = beside_an_issuer([(self._role(code, x), x) for code, x in pieces], products)
        looped = sum(x.trips * (x.loaded + x.hidden) for x in found)
        # What no loop loads is shared among the straight pieces that wait for memory.
        waiting = [i for i, x in enumerate(found) if x.waits and not x.loaded]
        if self.has_producer:
            found.append(Stretch(1, 0, waits=1, copies=True))
            waiting.append(len(found) - 1)
        rest = max(self.problem.total("read") / self.split - looped, 0)
        for i in waiting:
            found[i] = replace(found[i], loaded=rest / sum(found[j].trips for j in waiting))
        if self.has_producer:  # It runs on, so only the first tile of a persistent block waits.
            tiles = max([1, *(x.trips for x in self.problem.body.nest() if x.inner)])
            first = found[-1].loaded / tiles
            found[-1] = replace(found[-1], loaded=first, hidden=found[-1].loaded - first)
        return found + self._stores(pieces)

    def _role(self, code: Code, stretch: Stretch) -> Role:
        looped = (run.region for loop, run in self.runs.items() if code and code[0] is loop.path[0])
        if stretch.loaded and any(x and x.flops for x in looped):
            return "unpacks" if _has(code, "LDS", "LDSM") else "in step"
        return "reads" if _has(code, "LDTM") else "other"

    def _stores(self, pieces: list[tuple[Code, Stretch]]) -> list[Stretch]:
        """Those by TMA. A block must wait for its last, and the others leave behind its back."""
        total = self.problem.total("written") / self.split
        total -= sum(x.trips * x.stored for code, x in pieces if _has(code, *GLOBAL_STORES))
        if total <= 0 or not self.stores_by_tma:
            return []
        times = max(x.trips for x in self.problem.body.nest() if x.written)
        times = max(times, 1)
        busy = {timing.SHARED: total / times / SHARED_RATE}
        last = Stretch(1, 0, busy, stored=total / times)
        return [Stretch(times - 1, 0, stored=last.stored, stores_behind=True), last]

    def _pieces(self, loop: Loop) -> Iterator[tuple[Code, Stretch]]:
        run = self.runs[loop]
        if not run.trips:
            return
        if loop is not self.usual and not loop.inner:
            code = loop.code
            if run.is_fused and run.region and run.region.outer:
                code = [x for x in loop.without_stores if isinstance(x, Instruction)]
                always = set(map(id, code))
                rare = [x for x in loop.code if id(x) not in always]
                yield rare, self._straight(rare, run.region.outer.trips)
            yield code, self._looping(code, run.trips, run.region)
            return
        for is_loop, group in itertools.groupby(loop.path, lambda x: isinstance(x, Loop)):
            steps = list(group)
            if is_loop:
                yield from (y for x in steps if isinstance(x, Loop) for y in self._pieces(x))
            else:
                code = [x for x in steps if isinstance(x, Instruction)]
                yield code, self._straight(code, run.trips)

    def _stretch(self, code: Code, trips: float, timed: warp.Timing) -> Stretch:
        stored = 0.0
        if plain := measure(code, self.warps)["stored"]:
            everywhere = sum(
                measure(x.code, self.warps)["stored"] * self._storing_trips(x) for x in self.runs
            )
            share = self.problem.total("written") / self.split / max(everywhere, 1)
            stored = plain * (min(share, 1) if self.stores_by_tma else share)
        spilled = self._spills(code)
        self.spilled_past_l1 += trips * sum(spilled)
        return Stretch(
            trips,
            timed.latency,
            warp.demands(code, self.card, self.warps),
            self.warps / SCHEDULERS,
            self._pace(code),
            waits=timed.waits,
            apart=timed.apart,
            copies=_has(code, *COPIES),
            stored=stored + spilled[1],
        )

    def _storing_trips(self, loop: Loop) -> float:
        run = self.runs[loop]
        outer = run.region.outer if run.is_fused and run.region else None
        return outer.trips if outer else run.trips

    def _spills(self, code: Code) -> tuple[float, float]:
        """The bytes of spilled registers that come from L2 and that go there."""
        binary, blocks = self.binary, max(self.binary.blocks_per_sm, 1)
        l1 = 1024 * (CHIPS[binary.sm].sm_shared_kb + L1_EXTRA_KB) - blocks * binary.shared_bytes
        missing = max(1 - l1 / max(blocks * WARP * self.warps * binary.stack_bytes, 1), 0)
        loaded, stored = (sum(x.bits // 8 for x in code if x.name == n) for n in ("LDL", "STL"))
        return missing * WARP * self.warps * loaded, missing * WARP * self.warps * stored

    def _pace(self, code: Code) -> timing.Pace:
        if _takes_turns(code):
            return "turns"
        for i, x in enumerate(code):
            is_for_all = x.name == "BAR" and not 0 < _barrier_threads(x) < WARP * self.warps
            if is_for_all and not _all_in_flight([*code[i:], *code[:i]]):
                return "lockstep"
        return "free"

    def _straight(self, code: Code, trips: float) -> Stretch:
        timed = warp.time_once(code, self.card, min(self.warps, SCHEDULERS))
        return self._stretch(code, trips, timed)

    def _looping(self, code: Code, trips: float, region: Region | None) -> Stretch:
        timed = warp.time_loop(code, self.card, min(self.warps, SCHEDULERS))
        stretch = self._stretch(code, trips, timed)
        if not (region and region.loaded):
            return replace(stretch, loaded=measure(code, self.warps)["loaded"])
        # The trips of the source that one of these stands for.
        flops = measure(code, self.warps)["flops"] * self.split
        unrolled = region.trips / trips
        if flops and region.flops:
            unrolled = min(flops * region.trips / region.flops, max(unrolled, 1))
        whole = region.loaded / region.trips * unrolled / self.split
        if any(x.is_paired for x in code):  # Each block of a pair holds half of B.
            whole -= region.read_again / region.trips * unrolled if self.split == 1 else 0
        elif self.split > 1 and region.flops:  # Each block needs the whole of the smaller operand.
            whole += (
                (region.loaded - region.widest_load)
                / region.trips
                * unrolled
                * (1 - 1 / self.split)
            )
        stretch = replace(stretch, loaded=whole * region.read / region.loaded)
        # A loop that counts its own groups of copies awaits an mbarrier only for its products.
        has_ring = _has(code, "UTMALDG") or not _has(code, "LDGDEPBAR")
        fed = (
            self._with_ring(stretch, code, whole)
            if has_ring and _awaits_mbarrier(code)
            else stretch
        )
        plain = measure([x for x in code if x.name == "LDG"], self.warps)["loaded"]
        if fed.copies and plain and stretch.waits >= max(fed.waits, 1):  # These hold it up more.
            plain = min(plain, fed.loaded)
            fed = replace(fed, waits=stretch.waits, apart=stretch.apart, copies=False)
            return replace(fed, loaded=plain, hidden=stretch.loaded - plain)
        return fed

    def _with_ring(self, stretch: Stretch, code: Code, trip_bytes: float) -> Stretch:
        """A loop whose loads come through stages that mbarriers guard."""
        copier = code if _has(code, *COPIES) else min(self.copy_loops, key=len, default=code)
        busy, latency = dict(stretch.busy), stretch.latency
        gathered = 0.0
        if copier is not code and _has(copier, "LDGSTS"):  # A warp on each scheduler gathers.
            for unit, cycles in warp.demands(copier, self.card, SCHEDULERS).items():
                busy[unit] = busy.get(unit, 0) + cycles
            latency = max(latency, warp.time_loop(copier, self.card, SCHEDULERS).latency)
        if _has(copier, "LDGSTS"):
            warps = self.warps if copier is code else SCHEDULERS
            gathered = WARP * warps * sum(x.bits // 8 for x in copier if x.name == "LDGSTS")
        busy[timing.SHARED] = (
            busy.get(timing.SHARED, 0) + max(trip_bytes - gathered, 0) / SHARED_RATE
        )
        fills = max(sum(x.expects for x in copier), 1)
        stages = self._stages(copier, fills, trip_bytes, gathered)
        # With one stage each, a fill still overlaps the use of the others.
        waits, apart = (1 / (stages - 1), 0) if stages >= 2 else (1, 1 / fills)
        return replace(stretch, latency=latency, busy=busy, waits=waits, apart=apart, copies=True)

    def _stages(self, copier: Code, fills: int, trip_bytes: float, gathered: float) -> float:
        """For how many trips there is room. The mbarriers and shared memory each set a limit."""
        mbarriers = sum(x.op.startswith("SYNCS.EXCH") for x in self.binary.program.code)
        rings = len({_offset(x) for x in copier if x.expects}) or 1
        stages = mbarriers // (rings * (2 if self.has_producer else 1))
        if self.has_producer:  # Those for "empty" usually follow those for "full".
            full = [_offset(x) for x in copier if x.expects]
            empty = [_offset(x) for x in copier if "TRYWAIT" in x.op]
            gaps = [(b - a) // 8 for a, b in zip(full, empty, strict=False)]
            stages = min([stages, *(gap for gap in gaps if gap > 0)])
        copied = announced(copier) + gathered if announced(copier) else trip_bytes
        by_mbarriers = stages * rings / fills * copied / trip_bytes
        # Rounded, as a few bytes of a trip, such as a page's number, pass through no stage.
        return round(min(by_mbarriers, self.binary.shared_bytes / trip_bytes), 2)

    def read_from_l2(self) -> float:
        """For one block of the problem. Under multicast, a cluster reads a tile once."""
        code = self.binary.program.code
        multicast = any(x.is_paired or (x.name == "UTMALDG" and "MULTICAST" in x.op) for x in code)
        total = 0.0
        for region in self.problem.body.nest():
            widest = region.widest_load / region.loaded if region.flops and region.loaded else 0
            if self.split > 1 and widest and not multicast:
                total += region.read * (widest + (1 - widest) * self.split)
            elif self.split == 1 and multicast and region.flops:
                total += region.read - 2 * region.read_again * (1 - 1 / self.binary.cluster)
            else:
                total += region.read
        return total


def _barrier_threads(x: Instruction) -> int:
    """Of a barrier that names their number."""
    count = re.search(r", (0x\w+)", x.operands) if x.name == "BAR" else None
    return int(count[1], 16) if count else 0


def _takes_turns(code: Code) -> bool:
    """Whether the products, or else most of the special functions, lie just before a signal."""
    passes = [i for i, x in enumerate(code) if x.op.startswith("BAR.ARV")]
    if any(x.product and not x.is_issued for x in code):
        return bool(passes)
    turns = (itertools.takewhile(lambda x: x.name != "BAR", reversed(code[:i])) for i in passes)
    within = sum(x.name == "MUFU" for turn in turns for x in turn)
    return within > 0.75 * sum(x.name == "MUFU" for x in code)


def _all_in_flight(code: Code) -> bool:
    """Whether a trip ends with no wait for any of its `wgmma`s. A barrier there orders none."""
    groups = 0
    for x in code:
        groups += x.name.endswith("GMMA") and "gsb" in x.operands
        if x.op.startswith("WARPGROUP.DEPBAR") and int(x.operands.split()[-1], 16) < groups:
            return False
    return groups > 0


def _offset(x: Instruction) -> int:
    """The constant part of an address."""
    match = re.search(r"\+(-?0x\w+)\]", x.operands)
    return int(match[1], 16) if match else 0
