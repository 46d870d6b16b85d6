"""Reductions and scans, one bit of the axis at a time.

A register bit is combined within the thread, a lane bit by a shuffle, and the warp bits by
converting to a layout in which they are register bits. Threads that hold copies of a result
combine the same numbers in the same order, so they agree exactly.
"""

import functools
from collections.abc import Sequence
from itertools import takewhile

from tilec.codegen.analysis.values import VIEWS, size_of, through_views
from tilec.codegen.layout.exchange import across_warps
from tilec.codegen.layout.linear import LANE_BITS, Layout, span
from tilec.codegen.lower.abreast import Steps, abreast, to_the_end
from tilec.codegen.lower.arithmetic import is_native, native_op
from tilec.codegen.lower.casts import constant
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.convert import shuffle, through_shared
from tilec.codegen.lower.elementwise import compute
from tilec.codegen.lower.values import Fragment
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.layouts import reduced
from tilec.codegen.prepare.ops import summed_mul
from tilec.codegen.thread.code import Reg
from tilec.ir import ops
from tilec.ir.bits import axis_bits, bits_of
from tilec.ir.core import Op
from tilec.ir.errors import TileUnsupportedFeatureError
from tilec.ir.passes.padding import identity_of

COMMUTATIVE = (ops.add, ops.mul, ops.minimum, ops.maximum, ops.and_, ops.or_, ops.xor)
Row = Sequence[Reg]  # One element of each operand.
Rows = dict[int, Row]


class Combiner:
    def __init__(self, cx: Context, op: Op) -> None:
        tiles = list(map(cx.tile, op.rest))
        self.cx, self.block, self.buffers = cx, op.blocks[0], iter(op.attrs["buffers"])
        self.layout, self.size = tiles[0].layout, tiles[0].size
        self.bits = axis_bits(op.rest[0].shape, op.attrs["axis"])
        self.rows: Rows = {k: [x.regs[k] for x in tiles] for k in self.layout.registers(self.size)}
        first, *others = self.block.ops or [op]
        whole = set(first.operands) == set(self.block.args) and first.results == self.block.results
        self.commutes = not others and first.kind in COMMUTATIVE and whole
        plain_sum = self.commutes and first.kind is ops.add and is_native("add", first.attrs)
        is_extreme = self.commutes and first.kind in (ops.minimum, ops.maximum)
        self.takes_three = is_extreme and cx.features.has("three-way minimum")
        identity = identity_of(op) if self.commutes else None
        self.identity = None if identity is None else constant(cx.f, op.rest[0].dtype, identity)
        terms = through_views(op.rest[0])[0]
        if terms.producer and terms.producer.kind is ops.where:  # As masks its padding.
            terms = terms.producer["x"]
        is_marked = terms.producer is not None and terms.producer.kind is summed_mul
        self.sums_products = plain_sum and is_marked and _is_product(tiles[0].regs[0])

    def __call__(self, left: Row, right: Row) -> Row:
        if right[0] is self.identity:  # Such as a register of padding.
            return left
        cx, known = self.cx, dict(zip(self.block.args, (*left, *right), strict=True))
        for op in self.block.ops:
            xs = [known.get(x) or cx.scalar(x) for x in op.operands]
            if op.kind.elementwise:
                known[op.result] = compute(cx.features, op, *xs)
            elif op.kind is ops.constant:
                known[op.result] = constant(cx.f, op.result.dtype, op.attrs["value"])
            elif op.kind in VIEWS and size_of(op.result) == 1:
                known[op.result] = xs[0]
            else:
                raise TileUnsupportedFeatureError(f"a combiner cannot use `{op.kind}`", op.loc)
        return [known.get(x) or cx.scalar(x) for x in self.block.results]

    def choose(self, condition: Reg, x: Row, y: Row) -> Row:
        return [self.cx.f.select(condition, a, b) for a, b in zip(x, y, strict=True)]

    def is_set(self, bit: int) -> Reg:
        """Whether a thread bit is set in the numbers of this thread's elements."""
        return self.cx.f.compare("ne", self.cx.thread & (1 << self.layout.columns.index(bit)), 0)

    def across_lanes(self, row: Row, bit: int) -> tuple[Row, Row]:
        """The two halves of a pair of lanes, in the order of their numbers if that matters."""
        lane = self.cx.f.i32(1 << self.layout.lanes.index(bit))
        other, upper = [shuffle(x, "bfly", lane) for x in row], self.is_set(bit)
        return self.choose(upper, other, row), self.choose(upper, row, other)

    def across_warps(self, rows: Rows, bits: int, finished: int) -> Steps[Rows]:
        """Bring the warp `bits` into registers. The `finished` bits no longer matter."""
        kept, source, target = across_warps(self.layout, self.size, bits, finished)
        dense, size = kept.inverse(self.size), 1 << len(kept.columns)
        parts = self.fragments({dense(key): row for key, row in rows.items()}, source, size)
        tiles = []
        for x in parts:
            tiles.append((yield from through_shared(self.cx, x, target, next(self.buffers))))
        return {kept(key): [x.regs[key] for x in tiles] for key in target.registers(size)}

    def fold(self, rows: Rows, bits: int) -> Rows:
        """Combine in pairs over register bits, which keeps chains and rounding errors short."""
        if self.takes_three:
            others = span(tuple(bits_of(bits)))
            firsts = (key for key in rows if not key & bits)
            return {key: self._in_threes([rows[key | x] for x in others]) for key in firsts}
        for bit in bits_of(bits):
            rows = {key: self(rows[key], rows[key | bit]) for key in rows if not key & bit}
        return rows

    def _in_threes(self, line: list[Row]) -> Row:
        while len(line) > 1:
            line = [functools.reduce(self, line[i : i + 3]) for i in range(0, len(line), 3)]
        return line[0]

    def fragments(self, rows: Rows, layout: Layout, size: int) -> list[Fragment]:
        columns = zip(*rows.values(), strict=True)
        return [Fragment(layout, size, dict(zip(rows, x, strict=True))) for x in columns]


def _is_product(x: Reg) -> bool:
    return x.op == "mul" and x.type in ("float", "double")


def _sum_of_products(combine: Combiner, axis: int) -> Rows:
    """A chain of FMAs, for products that nothing else uses."""
    sums: Rows = {}
    for key, (x,) in combine.rows.items():
        if (line := key & ~axis) not in sums:
            sums[line] = [x]
        elif _is_product(x):
            sums[line] = [native_op("fma", *x.args, *sums[line])]
        else:
            sums[line] = combine(sums[line], [x])
    return sums


@lowers(machine.reduce)
def _reduce(cx: Context, op: Op) -> list[Fragment]:
    return to_the_end(_reduction(cx, op))


@lowers(machine.abreast)
def _reduce_abreast(cx: Context, op: Op) -> list[Fragment]:
    pieces = [_reduction(cx, inner) for inner in op.blocks[0].ops]
    return [x for results in abreast(pieces) for x in results]


def _reduction(cx: Context, op: Op) -> Steps[list[Fragment]]:
    combine = Combiner(cx, op)
    axis, layout = sum(combine.bits), combine.layout
    if combine.sums_products:
        rows = _sum_of_products(combine, axis)
    else:
        rows = combine.fold(combine.rows, axis & ~layout.mask)
    for i, bit in enumerate(layout.lanes):
        if bit & axis and combine.commutes:
            lane = cx.f.i32(1 << i)
            rows = {key: combine(row, [shuffle(row[0], "bfly", lane)]) for key, row in rows.items()}
        elif bit & axis:
            rows = {key: combine(*combine.across_lanes(row, bit)) for key, row in rows.items()}
        yield
    if warps := axis & sum(layout.columns[LANE_BITS:]):
        gathered = yield from combine.across_warps(rows, warps, axis & ~warps)
        rows = combine.fold(gathered, warps)
    to_result = reduced(op)
    rows = {to_result(key): row for key, row in rows.items()}
    return combine.fragments(rows, layout.then(to_result), size_of(op.results[0]))


@lowers(machine.scan)
def _scan(cx: Context, op: Op) -> list[Fragment]:
    """Scan each thread's own run, then put before it all that comes earlier, bit by bit."""
    combine, reverse = Combiner(cx, op), op.attrs["reverse"]
    layout, rows = combine.layout, dict(combine.rows)
    own = finished = sum(takewhile(lambda bit: not bit & layout.mask, combine.bits))
    totals: Rows = {}
    for key in sorted(rows, reverse=reverse):
        run = key & ~finished
        totals[run] = rows[key] = combine(totals[run], rows[key]) if run in totals else rows[key]

    # For each run, what precedes it so far, and whether anything does.
    nothing = ~cx.f.true
    before = {run: (total, nothing) for run, total in totals.items()}
    for bit in (bit for bit in combine.bits if not bit & finished):
        halves = _halves(combine, totals, bit, finished)
        for run, (known, exists) in before.items():
            earlier = halves[run & ~finished & ~bit][reverse]
            later = combine.is_set(bit) if bit & layout.mask else cx.f.const("i1", bool(run & bit))
            later ^= reverse
            longer = combine.choose(exists, combine(earlier, known), earlier)
            before[run] = combine.choose(later, longer, known), exists | later
        totals = {key: combine(pair[reverse], pair[not reverse]) for key, pair in halves.items()}
        finished |= bit
    for key, row in rows.items():
        known, exists = before[key & ~own]
        rows[key] = combine.choose(exists, combine(known, row), row)
    return combine.fragments(rows, layout, combine.size)


def _halves(combine: Combiner, totals: Rows, bit: int, finished: int) -> dict[int, tuple[Row, Row]]:
    if bit in combine.layout.lanes:
        return {key: combine.across_lanes(row, bit) for key, row in totals.items()}
    if bit & combine.layout.mask:
        totals = to_the_end(combine.across_warps(totals, bit, finished))
    return {key: (row, totals[key | bit]) for key, row in totals.items() if not key & bit}
