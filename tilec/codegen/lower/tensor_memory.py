"""Tensor memory: allocating it, and moving tiles between it and registers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.linear import LANE_BITS, Layout, span
from tilec.codegen.layout.tensor_memory import LANE
from tilec.codegen.layout.trim import UNTRIMMED, Trim
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.mma.scales import refuse_signs, scale_word
from tilec.codegen.lower.shared import apply
from tilec.codegen.lower.values import Fragment, register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import TensorType
from tilec.codegen.target import WARP, WARPGROUP
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of, log2
from tilec.ir.core import Op, Value

MOST_WORDS = 32  # For each thread, in one load or store.


def cta_group(op: Op) -> str:
    return f"cta_group::{2 if op.attrs['in_pairs'] else 1}"


@lowers(machine.tensor_allocate)
def _allocate(cx: Context, op: Op) -> None:
    f = cx.f
    cx.features.use("tcgen05")

    def allocate() -> None:
        name = f"tcgen05.alloc.{cta_group(op)}.sync.aligned.shared::cta.b32"
        f.asm(f"{name} [$0], {op.attrs['columns']};", f.address_of(op.attrs["buffer"]))
        f.asm(f"tcgen05.relinquish_alloc_permit.{cta_group(op)}.sync.aligned;")

    f.branch(f.compare("eq", cx.warp, 0), allocate)


@lowers(machine.tensor_address)
def _address(cx: Context, op: Op) -> Reg:
    written = cx.f.address_of(op.attrs["buffer"])
    return cx.f.asm("ld.shared.b32 $0, [$1];", written, gives=["i32"])[0]


@lowers(machine.tensor_free)
def _free(cx: Context, op: Op) -> None:
    code = f"tcgen05.dealloc.{cta_group(op)}.sync.aligned.b32 $0, {op.attrs['columns']};"
    cx.f.branch(cx.f.compare("eq", cx.warp, 0), lambda: cx.f.asm(code, cx.scalar(op["address"])))


@lowers(machine.tensor_tile)
def _tile(cx: Context, op: Op) -> Reg:
    return cx.scalar(op["address"])


def addresses_of(value: Value) -> Layout:
    assert isinstance(value.type, TensorType)
    return value.type.layout


@dataclass(frozen=True)
class _Strips:
    """How a warp loads or stores a tile, with one instruction for each strip."""

    shape: str
    addresses: dict[int, Reg]  # By the key of each strip's first register.
    keys: tuple[int, ...]  # Of an instruction's registers, from its first.


def _strips(cx: Context, tile: Value, layout: Layout, size: int, trim: Trim) -> _Strips:
    """An instruction takes 32 lanes if each thread has one, and then counts along the columns.

    Otherwise it takes 16. Its registers count through the part of a word or of a pair of words,
    then through the two halves of those lanes, and then along the columns.
    """
    place, held = addresses_of(tile), bits_of(layout.register_mask(size))
    start = cx.scalar(tile) + apply(Layout(layout.columns[LANE_BITS:]).then(place), cx.warp)
    bits, first, itemsize = [], 1, tile.dtype.itemsize
    if not (by_rows := place(layout.columns[0]) == LANE):
        bits = [bit for bit in held if bit < layout.columns[0]]
        bits += [bit for bit in held if place(bit) == 8 * LANE]
        first = 4 * layout.columns[0]
    further = (first << i for i in range(log2(4 * MOST_WORDS)))
    bits += takewhile(
        lambda bit: bit in held and bit < tile.shape[-1] and not bit & trim.cut, further
    )
    bits = bits[: log2(MOST_WORDS * 4 // itemsize)]
    words, width = (itemsize << len(bits)) // 4, 32 * first * itemsize // 4
    shape = f"32x32b.x{words}" if by_rows else f"16x{width}b.x{words * 64 // width}"
    firsts = trim.kept(sum(held) - sum(bits))
    return _Strips(shape, {key: start + place(key) for key in firsts}, span(tuple(bits)))


def _start_load(cx: Context, tile: Value, strips: _Strips, first: int) -> dict[int, Reg]:
    count, name = len(strips.keys), f"tcgen05.ld.sync.aligned.{strips.shape}.b32"
    code = f"{name} {packing.operand_list(0, count)}, [${count}];"
    words = cx.f.asm(code, strips.addresses[first], gives=[register_type(tile.dtype)] * count)
    return dict(zip((first | key for key in strips.keys), words, strict=True))


def _await_loads(cx: Context, regs: dict[int, Reg]) -> dict[int, Reg]:
    landed = cx.f.asm("tcgen05.wait::ld.sync.aligned;", updates=list(regs.values()))
    return dict(zip(regs, landed, strict=True))


def _start_store(cx: Context, strips: _Strips, first: int, regs: Mapping[int, Reg]) -> None:
    words = packing.operand_words([regs[first | key] for key in strips.keys])
    name = f"tcgen05.st.sync.aligned.{strips.shape}.b32"
    cx.f.asm(
        f"{name} [$0], {packing.operand_list(1, len(words))};", strips.addresses[first], *words
    )


@lowers(machine.from_tensor)
def _load(cx: Context, op: Op) -> Fragment:
    layout, tile, size = op.attrs["layout"], op["x"], size_of(op.result)
    strips = _strips(cx, tile, layout, size, Trim.of(tile.shape, op.attrs["extents"]))
    started = [_start_load(cx, tile, strips, first) for first in strips.addresses]
    regs = {key: x for strip in started for key, x in strip.items()}
    if not op.attrs["is_implied"]:  # Whatever reads the registers waits for them in any case.
        regs = _await_loads(cx, regs)
    padding = dict.fromkeys(layout.registers(size), cx.f.const(register_type(tile.dtype), 0))
    return Fragment(layout, size, padding | regs)


@lowers(machine.to_tensor)
def _store(cx: Context, op: Op) -> None:
    x = cx.tile(op["x"])
    strips = _strips(cx, op["target"], x.layout, x.size, UNTRIMMED)
    for first in strips.addresses:
        _start_store(cx, strips, first, x.regs)


@lowers(machine.update_sum)
def _update(cx: Context, op: Op) -> None:
    x, tile = cx.tile(op["x"]), op["target"]
    strips = _strips(cx, tile, x.layout, x.size, Trim.of(tile.shape, op.attrs["extents"]))
    loads = (_start_load(cx, tile, strips, x) for x in strips.addresses if op.attrs["scales"])
    loading, regs = next(loads, None), x.regs
    for first in strips.addresses:
        if loading:  # The next strip is on its way while this one is multiplied.
            old, loading = _await_loads(cx, loading), next(loads, None)
            code = "mul.rn.f32 $0, $1, $2;"
            regs = {key: cx.f.compute("float", code, old[key], x.regs[key]) for key in old}
        _start_store(cx, strips, first, regs)


@lowers(machine.scales_to_tensor)
def _store_scales(cx: Context, op: Op) -> None:
    x, place = cx.tile(op["x"]), addresses_of(op["target"])
    by_column = defaultdict[int, list[Reg]](list)
    for key in sorted(x.regs):
        by_column[place(key)].append(x.regs[key])
    words = [scale_word(by_column[column]) for column in sorted(by_column)]
    refuse_signs(words, op["x"].dtype)
    name = f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32"
    code = f"{name} [$0], {packing.operand_list(1, len(words))};"

    def write() -> None:
        cx.f.asm(code, cx.scalar(op["target"]) + cx.warp * (WARP * LANE), *words)

    cx.f.branch(cx.f.compare("ult", cx.warp, WARPGROUP // WARP), write)
