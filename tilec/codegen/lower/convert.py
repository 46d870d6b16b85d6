"""Views, and changes of layout: within a thread, a warp, or the block."""

from dataclasses import replace

from tilec.codegen.analysis.values import VIEWS, size_of, to_operand
from tilec.codegen.layout.exchange import exchange_layout, round_bits
from tilec.codegen.layout.linear import Layout, span
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.lower.abreast import Steps, to_the_end
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import apply, read, write
from tilec.codegen.lower.values import Fragment, SharedTile
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import shared_type
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of
from tilec.ir.core import Op


@lowers(*VIEWS)
def _view(cx: Context, op: Op) -> Fragment | SharedTile:
    if shared := shared_type(op.result):
        return replace(cx.shared(op["x"]), layout=shared.layout)
    x, source = cx.tile(op["x"]), to_operand(op)
    layout, size = cx.layout_of(op.result), size_of(op.result)
    return Fragment(layout, size, {key: x.regs[source(key)] for key in layout.registers(size)})


@lowers(machine.select)
def _select(cx: Context, op: Op) -> Fragment:
    x, target = cx.tile(op["x"]), cx.layout_of(op.result)
    regs = x.regs
    for i, (before, bit) in enumerate(zip(x.layout.columns, target.columns, strict=True)):
        if bit != before:
            upper = cx.f.compare("ne", cx.thread & (1 << i), 0)
            regs = {k: cx.f.select(upper, regs[k | bit], regs[k]) for k in regs if not k & bit}
    return Fragment(target, x.size, regs)


@lowers(machine.shuffle)
def _shuffle(cx: Context, op: Op) -> Fragment:
    x, target = cx.tile(op["x"]), cx.layout_of(op.result)
    to_lane = Layout(x.layout.lanes).inverse(x.size)
    own = apply(Layout(target.lanes).then(to_lane), cx.thread)
    regs = {
        key: shuffle(x.regs[key & ~x.layout.mask], "idx", own | to_lane(key))
        for key in target.registers(x.size)
    }
    return Fragment(target, x.size, regs)


def shuffle(x: Reg, mode: str, lane: Reg) -> Reg:
    f = x.scope.emitter
    if x.is_constant:
        return x
    if packing.size_of(x.type) == 8:
        bits = packing.as_integer(x)
        low, high = (
            shuffle(f.resize(half, "i32", signed=False), mode, lane) for half in (bits, bits >> 32)
        )
        joined = f.resize(low, "i64", signed=False) | (f.resize(high, "i64", signed=False) << 32)
        return packing.bitcast(joined, x.type)
    if packing.size_of(x.type) < 4:
        bits = x if x.type == "i1" else packing.as_integer(x)
        moved = f.resize(
            shuffle(f.resize(bits, "i32", signed=False), mode, lane), bits.type, signed=False
        )
        return packing.bitcast(moved, x.type)
    code = f"shfl.sync.{mode}.b32 $0, $1, {lane.value if lane.is_constant else '$2'}, 31, -1;"
    return f.asm(code, x, *([] if lane.is_constant else [lane]), gives=[x.type], kind="read")[0]


@lowers(machine.exchange)
def _exchange(cx: Context, op: Op) -> Fragment:
    x, target = cx.tile(op["x"]), cx.layout_of(op.result)
    return to_the_end(through_shared(cx, x, target, op.attrs["buffer"]))


def through_shared(
    cx: Context, x: Fragment, target: Layout, buffer: Buffer, flipped: int = 0
) -> Steps[Fragment]:
    """In as many rounds as the buffer's size asks for, which fix the highest bits that they can.

    Each element comes from the one whose number differs in the warp bits `flipped`.
    """
    itemsize, possible, rounds = packing.size_of(x.type), round_bits(x.layout, target, x.size), 0
    while (buffer.size << rounds.bit_count()) < x.size * itemsize:
        rounds |= possible.pop()
    matrices = cx.features.has("stmatrix") and not x.layout.copies, cx.features.has("ldmatrix")
    layout = exchange_layout(x.layout, target, x.size, itemsize, rounds, matrices)
    tile, regs = SharedTile(buffer, layout, x.type), dict[int, Reg]()
    moved = (cx.f.i32(layout(flipped)), layout(flipped)) if flipped else None
    for start in span(tuple(bits_of(rounds))):
        if x.trim.keeps(start):
            write(cx, tile, x, rounds, start)
            yield
            bits = bits_of(target.register_mask(x.size) & ~rounds)
            regs |= read(cx, tile, target, bits, start, moved)
    regs |= {key: cx.f.const(x.type, 0) for key in target.registers(x.size) if key not in regs}
    return Fragment(target, x.size, regs)
