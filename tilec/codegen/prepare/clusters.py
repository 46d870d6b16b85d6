"""Shares each block of the user's grid among several launched blocks, which take a piece each.

With two, a product of 128x256 becomes two of 128x128. Both load the same A, which a schedule may
then multicast. A row of 65,536 becomes two halves, which exchange their partial sums.

Whatever is not cut, every block computes alike, and only the first writes. The blocks keep no
order among their accesses to memory, so a kernel that needs one is left whole.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from tilec.codegen.analysis.cluster import Split, all_gather, rank_bit
from tilec.codegen.analysis.order import acquires, releases
from tilec.codegen.layout.access import WINDOWS, accessed_tile
from tilec.codegen.layout.atoms import WARPGROUP_ROWS
from tilec.ir import build, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.bits import bits_of
from tilec.ir.core import Effect, Kernel, Op, Value
from tilec.ir.passes.cutting import Counts, Cutter, cut_shape
from tilec.ir.passes.dimensions import Dimension, Dimensions

MOST_GATHERED_BYTES = 16 * 1024  # By one reduction. A block keeps room for twice as many.
EXCHANGE_COST = 1024  # An exchange takes about as long as to handle so many bytes.


def split_blocks(kernel: Kernel, blocks: int, *, may_exchange: bool) -> tuple[Kernel, Split]:
    """Among up to `blocks`. Parts that share no op, such as two loops in a row, are each cut."""
    chooser = _Chooser(kernel, may_exchange)
    counts, obstacle = chooser.next_part(Counts(), blocks)
    parts, blocks = [counts], math.prod(counts.values())
    while blocks > 1:
        more, _ = chooser.next_part(counts, blocks)
        if math.prod(more.values()) < blocks:
            break
        parts, counts = [*parts, more], counts | more
    if counts:
        kernel = _Splitter(chooser.dimensions, parts).run(kernel)
    return kernel, Split(blocks, obstacle)


class _Chooser:
    def __init__(self, kernel: Kernel, may_exchange: bool) -> None:
        self.dimensions, self.arrays = Dimensions(kernel), Arrays(kernel)
        self.may_exchange = may_exchange
        self.flow = self.dimensions.flow

    def next_part(self, done: Counts, blocks: int) -> tuple[Counts, str | None]:
        """Each doubling cuts the dimension that leaves a block the least work."""
        dimensions, counts = self.dimensions, Counts()
        depths = {dimensions.joined_by(op) for op in self.flow.ops if op.kind is ops.mma}
        free = set(range(len(dimensions.most_pieces))) - depths - dimensions.meeting(done)
        while math.prod(counts.values()) < blocks:
            doubled = (counts | {x: 2 * counts.get(x, 1)} for x in sorted(free))
            options = [
                x for x in doubled if all(dimensions.most_pieces[d] % n == 0 for d, n in x.items())
            ]
            options.sort(key=lambda x: self.work(done | x))
            options = [x for x in options if self.work(done | x) < 0.9 * self.work(done | counts)]
            legal = next((x for x in options if self.obstacle(done | x) is None), None)
            if legal is None:
                reason = "no axis of its tiles can be cut"
                return counts, self.obstacle(done | options[0]) if options else reason
            counts, free = legal, free & dimensions.meeting(legal)
        return counts, None

    def _shapes(self, op: Op, counts: Counts) -> list[tuple[int, ...]]:
        pairs = zip(op.operands + op.results, self.dimensions.signature(op), strict=True)
        return [cut_shape(x.shape, axes, counts) if axes else () for x, axes in pairs]

    def work(self, counts: Counts) -> int:
        """About the bytes that a block handles. An inner loop counts for far more."""
        total = 0
        for op in self.flow.ops:
            shapes = self._shapes(op, counts)
            work = 4 * max(map(math.prod, shapes), default=0)
            if op.kind is ops.mma:  # The tensor cores read all of B for every 64 rows.
                (*batch, m, k), n = shapes[0], shapes[1][-1]
                work += 2 * math.prod(batch) * -(-m // WARPGROUP_ROWS) * (n + WARPGROUP_ROWS) * k
            elif self.dimensions.joined_by(op) in counts:
                work += EXCHANGE_COST
            total += work * 8 ** len(self.flow.loops_around(op))
        return total

    def obstacle(self, counts: Counts) -> str | None:
        for op in self.flow.ops:
            joined = self.dimensions.joined_by(op)
            if acquires(op) or releases(op):
                return "it has an acquire or a release"
            if op.attrs.get("order") == "relaxed" and any(map(self.flow.users.get, op.results)):
                return "it uses the result of an atomic access"
            if op.kind is ops.scratch:
                return "it keeps tiles in a workspace"
            if joined is not None and joined in counts:
                parts = counts[joined] * math.prod(self._shapes(op, counts)[-1])
                if not self.may_exchange:
                    return "its blocks would have to exchange partial results"
                if parts * sum(max(x.dtype.itemsize, 4) for x in op.results) > MOST_GATHERED_BYTES:
                    return "its blocks would have to exchange too many partial results"
        written, by_region = self.arrays.regions_of(self.arrays.writes), defaultdict(list)
        for op in self.arrays.accesses:
            for region in self.arrays.regions(op["array"]) & written:
                by_region[region].append(op)
        if not all(self._needs_no_order(group, counts) for group in by_region.values()):
            return "one of its blocks might overwrite what another has yet to read or write"
        return None

    def _needs_no_order(self, accesses: list[Op], counts: Counts) -> bool:
        """For all the accesses to some memory that is written."""
        first, array = accesses[0], accesses[0]["array"]
        if len(accesses) == 1 and not self.flow.loops_around(first):
            return True
        if all(op.kind is ops.atomic for op in accesses):  # Such updates commute.
            kinds = {(op.attrs["combine"], op["array"].dtype) for op in accesses}
            return len(kinds) == 1 and first.attrs["combine"] != "xchg"
        # Whole tiles of one shape are the same or disjoint, so each element stays with one block.
        maker = array.producer
        moves = maker and maker.kind is not ops.list_item and self.flow.loops_around(maker)
        is_variable = maker is None and array in self.flow.inputs
        if moves or is_variable or self.arrays.facts_of(array).self_overlap:
            return False
        tilings = set()
        for op in accesses:
            if op.kind not in WINDOWS or op["array"] is not array:
                return False
            tile, axes = accessed_tile(op), self.dimensions.accessed_by(op)
            cut = tuple(x if x in counts else None for x in axes)
            is_read_by_several = op.results and not counts.keys() <= set(cut)
            if is_read_by_several or op.attrs["steps"] != tile.shape:
                return False
            tilings.add((tile.shape, cut))
        return len(tilings) == 1


class _Splitter(Cutter):
    def __init__(self, dimensions: Dimensions, parts: list[Counts]) -> None:
        """Each of the `parts` uses all the bits of a block's rank."""
        super().__init__(dimensions, {x: n for part in parts for x, n in part.items()}, held=1)
        self.parts, self.ranks = parts, dict[Dimension, int]()
        for part in parts:
            units = accumulate(part.values(), int.__mul__, initial=1)
            self.ranks |= {
                x: (n - 1) * unit for (x, n), unit in zip(part.items(), units, strict=False)
            }

    def position(self, dimension: Dimension, number: int) -> Value:
        bits = enumerate(bits_of(self.ranks[dimension]))
        return sum((rank_bit(bit=bit) << i for i, bit in bits), build.full(0))

    def all_parts(self, dimension: Dimension, own: list[list[Value]]) -> list[list[Value]]:
        parts = all_gather.emit(*own[0], ranks=self.ranks[dimension]).results
        return [parts[i : i + len(own[0])] for i in range(0, len(parts), len(own[0]))]

    def uncut(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _is_done_once(op):
            return super().uncut(op, operands)
        self.cut(op)
        return op.results

    def cut(self, op: Op) -> None:
        own = {axis for axes in self.dimensions.signature(op) for axis in axes}
        part = next((part for part in self.parts if not own.isdisjoint(part)), self.parts[0])
        copies = [self.position(x, 0) for x in part if x not in own and _is_done_once(op)]
        if copies:
            is_first = ops.eq(sum(copies[1:], copies[0]), build.full(0))
            build.branch(is_first, lambda: self.emit_piece(op, 0)[:0])
        else:
            super().cut(op)


def _is_done_once(op: Op) -> bool:
    return bool(op.kind.effect & Effect.WRITE) or op.kind is ops.print_
