"""Products by `tcgen05.mma`, and the tensor memory in which they are summed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product as combinations
from itertools import takewhile

from tilec.codegen.layout.atoms import PTX_TYPES, Product
from tilec.codegen.layout.descriptors import describe_operand, instruction_columns
from tilec.codegen.layout.linear import LANE_BITS, Layout, span
from tilec.codegen.layout.tensor_memory import LANE
from tilec.codegen.layout.trim import UNTRIMMED, Trim
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.mma.scales import refuse_signs, scale_word
from tilec.codegen.lower.mma.wgmma import descriptor_start
from tilec.codegen.lower.shared import apply
from tilec.codegen.lower.values import Fragment, register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import TensorType, shared_type
from tilec.codegen.target import WARP, WARPGROUP
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of, log2
from tilec.ir.core import Op, Value

# The instruction's kind for each type of operand, and the type's code in its descriptor.
KINDS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "tf32": ("tf32", 2),
    "e4m3": ("f8f6f4", 0),
    "e5m2": ("f8f6f4", 1),
    "s8": ("i8", 1),
    "u8": ("mxf4", 1),  # Only with scales, as two 4-bit floats.
}
SUM_CODES = {"f32": 1, "s32": 2}
MOST_WORDS = 32  # For each thread, in one load or store.


def _group(op: Op) -> str:
    return f"cta_group::{2 if op.attrs['in_pairs'] else 1}"


@lowers(machine.tensor_allocate)
def _allocate(cx: Context, op: Op) -> None:
    f = cx.f
    cx.features.use("tcgen05")

    def allocate() -> None:
        code = (
            f"tcgen05.alloc.{_group(op)}.sync.aligned.shared::cta.b32 [$0], {op.attrs['columns']};"
        )
        f.asm(code, f.address_of(op.attrs["buffer"]))
        f.asm(f"tcgen05.relinquish_alloc_permit.{_group(op)}.sync.aligned;")

    f.branch(f.compare("eq", cx.warp, 0), allocate)


@lowers(machine.tensor_address)
def _address(cx: Context, op: Op) -> Reg:
    return cx.f.asm("ld.shared.b32 $0, [$1];", cx.f.address_of(op.attrs["buffer"]), gives=["i32"])[
        0
    ]


@lowers(machine.tensor_free)
def _free(cx: Context, op: Op) -> None:
    code = f"tcgen05.dealloc.{_group(op)}.sync.aligned.b32 $0, {op.attrs['columns']};"
    cx.f.branch(cx.f.compare("eq", cx.warp, 0), lambda: cx.f.asm(code, cx.scalar(op["address"])))


@lowers(machine.tensor_tile)
def _tile(cx: Context, op: Op) -> Reg:
    return cx.scalar(op["address"])


@lowers(machine.tcgen05_commit)
def _commit(cx: Context, op: Op) -> None:
    name, mbarrier = (
        f"tcgen05.commit.{_group(op)}.mbarrier::arrive::one.shared::cluster",
        cx.scalar(op["mbarrier"]),
    )
    if op.attrs["to_both"]:
        cx.f.asm(f"{name}.multicast::cluster.b64 [$0], $1;", mbarrier, cx.f.const("i16", 3))
    else:
        cx.f.asm(f"{name}.b64 [$0];", mbarrier)


def _addresses(value: Value) -> Layout:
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
    place, held = _addresses(tile), bits_of(layout.register_mask(size))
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
    layout, tile, size = op.attrs["layout"], op["x"], op.result.type.size  # type: ignore[union-attr]
    strips = _strips(cx, tile, layout, size, Trim.of(tile.shape, op.attrs["extents"]))
    started = [_start_load(cx, tile, strips, first) for first in strips.addresses]
    regs = _await_loads(cx, {key: x for strip in started for key, x in strip.items()})
    padding = dict.fromkeys(layout.registers(size), cx.f.const(register_type(tile.dtype), 0))
    return Fragment(layout, size, padding | regs)


@lowers(machine.to_tensor)
def _store(cx: Context, op: Op) -> None:
    x = cx.tile(op["x"])
    strips = _strips(cx, op["target"], x.layout, x.size, UNTRIMMED)
    for first in strips.addresses:
        _start_store(cx, strips, first, x.regs)
    cx.f.asm("tcgen05.wait::st.sync.aligned;")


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
    cx.f.asm("tcgen05.wait::st.sync.aligned;")


@lowers(machine.scales_to_tensor)
def _store_scales(cx: Context, op: Op) -> None:
    x, place, by_column = (
        cx.tile(op["x"]),
        _addresses(op["target"]),
        defaultdict[int, list[Reg]](list),
    )
    for key in sorted(x.regs):
        by_column[place(key)].append(x.regs[key])
    words = [scale_word(by_column[column]) for column in sorted(by_column)]
    refuse_signs(words, op["x"].dtype)
    name = f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32"
    code = f"{name} [$0], {packing.operand_list(1, len(words))};"

    def write() -> None:
        cx.f.asm(code, cx.scalar(op["target"]) + cx.warp * (WARP * LANE), *words)
        cx.f.asm("tcgen05.wait::st.sync.aligned;")

    cx.f.branch(cx.f.compare("ult", cx.warp, WARPGROUP // WARP), write)


@lowers(machine.tcgen05_mma)
def _product(cx: Context, op: Op) -> None:
    f, product, choice, pair = cx.f, Product(op), op.attrs["choice"], op.attrs["in_pairs"]
    atom, itemsize = choice.atom, op["a"].dtype.itemsize
    cx.features.use(atom.feature)
    columns = instruction_columns(product, atom, choice.accumulator)
    (kind, a_code), (_, b_code) = (KINDS[PTX_TYPES[op[name].dtype]] for name in "ab")
    fields = a_code << 7 | b_code << 10
    if scaling := atom.scaling:
        size = f"block{32 if scaling.scale_type == 'ue8m0' else 16}"
        size = size if cx.features.use("named scale blocks") else f"scale_vec::{scaling.count}X"
        kind, fields = (
            f"{scaling.kind}.block_scale.{size}",
            fields | (scaling.scale_type == "ue8m0") << 23,
        )
    else:
        fields |= SUM_CODES[PTX_TYPES[op["acc"].dtype]] << 4
    fields |= atom.rows * (2 if pair else 1) // 16 << 24
    descriptors = {}
    for i, name in enumerate("ab"):
        if shared := shared_type(op[name]):
            found = describe_operand(
                product, atom, name, choice.accumulator, shared.layout, itemsize, pair
            )
            assert found is not None
            descriptors[name], fields = found, fields | found.transposed << 15 + i

    def operand(name: str, corner: int, step: int) -> Reg:
        key = (
            product.carry("c", name)(corner)
            | span(product.along(name, "k")[log2(atom.depth) :])[step]
        )
        if name not in descriptors:
            return cx.scalar(op[name]) + _addresses(op[name])(key)
        descriptor = descriptors[name]
        low = descriptor_start(cx, cx.shared(op[name]), descriptor) + (descriptor.offsets(key) >> 4)
        return f.compute(
            "i64", "mov.b64 $0, {$1, $2};", low, f.i32(descriptor.high_word(atom.family))
        )

    a = "$1" if "a" in descriptors else "[$1]"
    operands = f"[$0], {a}, $2, $3, [$5], [$6], $4" if scaling else f"[$0], {a}, $2, $3, $4"
    code = f"tcgen05.mma.{_group(op)}.kind::{kind} {operands};"
    beyond = product.along("c", "m")[log2(atom.rows) :] + product.along("c", "n")[log2(columns) :]
    for corner, step in combinations(
        product.trim(atom, "c").kept(sum(beyond)), range(product.steps(atom))
    ):
        width = min(columns, product.covered(atom)["n"] - corner % product.n)
        total = cx.scalar(op["acc"]) + _addresses(op["acc"])(corner)
        keep, first = (
            f.true if step else cx.scalar(op["begun"]),
            step * scaling.count if scaling else 0,
        )
        scales = [
            cx.scalar(x)
            + _addresses(x)(
                product.carry("c", name)(corner) | span(product.along(name, "k"))[first]
            )
            for name, x in zip(("of_a", "of_b"), op.rest, strict=False)
        ]
        # The descriptor says at which byte of their words the scales of A and of B start.
        descriptor = f.i32(fields | (width // 8) << 17 | first % 4 << 29 | first % 4 << 4)
        f.asm(
            code,
            total,
            operand("a", corner, step),
            operand("b", corner, step),
            descriptor,
            keep,
            *scales,
        )
