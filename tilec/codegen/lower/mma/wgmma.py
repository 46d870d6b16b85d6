"""Asynchronous products by `wgmma`.

The fence, the instructions and the commit of one product are a single piece of inline PTX. So
LLVM computes every input before the fence, and cannot put a copy of an accumulator in between.
"""

from dataclasses import dataclass
from itertools import product as combinations

from tilec.codegen.layout.atoms import PTX_TYPES, WARPGROUP_ROWS, WGMMA, Atom, Product
from tilec.codegen.layout.descriptors import Descriptor, describe_operand, instruction_columns
from tilec.codegen.layout.linear import Layout, span
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import apply
from tilec.codegen.lower.values import Fragment, SharedTile
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import shared_type
from tilec.codegen.target import WARPGROUP
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import log2
from tilec.ir.core import Op


@dataclass(frozen=True)
class _InFlight(Fragment):
    """The result of a product that has not been waited for, and the registers that it reads."""

    reads: tuple[Reg, ...]


class _Operand:
    """A or B, as the text that each instruction needs for it."""

    def __init__(self, cx: Context, op: Op, atom: Atom, name: str, inputs: dict[Reg, int]) -> None:
        product, value, acc = Product(op), op[name], op.attrs["choice"].accumulator
        self.name, self.inputs, self.carry = name, inputs, product.carry("c", name)
        self.steps = span(product.along(name, "k")[log2(atom.depth) :])
        self.descriptor: Descriptor | None = None
        if shared_type(value):
            tile, itemsize = cx.shared(value), value.dtype.itemsize
            self.descriptor = describe_operand(product, atom, name, acc, tile.layout, itemsize)
            assert self.descriptor is not None
            groups = Layout(acc.columns[log2(WARPGROUP) :]).then(self.carry)
            self.start = _first_descriptor(cx, tile, self.descriptor, groups)
        else:
            self.keys, self.regs = span(product.register_bits(atom, name)), cx.tile(value).regs

    def _input(self, x: Reg) -> str:
        return f"$<{self.inputs.setdefault(x, len(self.inputs))}>"

    def text(self, corner: int, step: int) -> tuple[str, str]:
        """Code that prepares the operand, and the operand."""
        first = self.carry(corner) | self.steps[step]
        if self.descriptor is None:
            words = packing.operand_words([self.regs[first | key] for key in self.keys])
            return "", f"{{{', '.join(map(self._input, words))}}}"
        offset = self.descriptor.offsets(first) >> 4
        return f"add.s64 {self.name}, {self._input(self.start)}, {offset};\n", self.name


def descriptor_start(
    cx: Context, tile: SharedTile, descriptor: Descriptor, own: Reg | int = 0
) -> Reg:
    """The low word of a descriptor that starts `own` bytes into the tile."""
    address = (cx.f.address_of(tile.buffer) + tile.offset + own) & 0x3FFFF
    low = (address >> 4) + descriptor.low_word
    if tile.stage is not None:
        low += tile.stage * (tile.unit >> 4) if tile.unit > 1 else tile.stage >> 4
    return low


def _first_descriptor(cx: Context, tile: SharedTile, descriptor: Descriptor, groups: Layout) -> Reg:
    """For this warpgroup's first instruction. The others each take one 64-bit addition."""
    f, own = cx.f, apply(groups.then(descriptor.offsets), cx.warp >> 2)
    low, high = descriptor_start(cx, tile, descriptor, own), f.i32(descriptor.high_word(WGMMA))
    if f.is_invariant(low):
        high = f.opaque(high)  # Or ptxas would build each descriptor from its two halves.
    return f.compute("i64", "mov.b64 $0, {$1, $2};", low, high)


@lowers(machine.wgmma)
def _product(cx: Context, op: Op) -> Fragment:
    product, atom, acc = Product(op), op.attrs["choice"].atom, cx.tile(op["acc"])
    cx.features.use(atom.feature)
    inputs: dict[Reg, int] = {}
    a, b = (_Operand(cx, op, atom, name, inputs) for name in "ab")
    columns = instruction_columns(product, atom, acc.layout)
    inner = span((*product.register_bits(atom, "c"), *product.along("c", "n")[3 : log2(columns)]))
    trim = product.trim(atom, "c")
    corners = {
        corner: [corner | key for key in inner if trim.keeps(corner | key)]
        for corner in trim.kept(acc.layout.register_mask(acc.size) & ~inner[-1])
    }
    keys = [key for own in corners.values() for key in own]
    old = [acc.regs[key] for key in keys]
    from_zero = all(x.is_constant and x.value == 0 for x in old)

    a_type, b_type, c_type = (PTX_TYPES[x.dtype] for x in op.operands)
    flags = ", 1, 1" if op.result.dtype.is_float else ""  # The signs of A and B.
    if op["a"].dtype.itemsize == 2:
        flags += "".join(f", {int(x.descriptor.transposed)}" for x in (a, b) if x.descriptor)
    code = "{\n.reg .b64 a, b;\nwgmma.fence.sync.aligned;\n"
    for step, (corner, own) in combinations(range(product.steps(atom)), corners.items()):
        shape = f"m{WARPGROUP_ROWS}n{columns * len(own) // len(inner)}k{atom.depth}"
        name = f"wgmma.mma_async.sync.aligned.{shape}.{c_type}.{a_type}.{b_type}"
        (prepare_a, left), (prepare_b, right) = a.text(corner, step), b.text(corner, step)
        sums, keep = packing.operand_list(keys.index(corner), len(own)), step > 0 or not from_zero
        code += f"{prepare_a}{prepare_b}{name} {sums}, {left}, {right}, {int(keep)}{flags};\n"
    code += "wgmma.commit_group.sync.aligned;\n}"
    for number in inputs.values():
        code = code.replace(f"$<{number}>", f"${len(keys) + number}")

    for tile in map(cx.shared, filter(shared_type, op.operands)):
        cx.f.touch(tile.buffer, writes=False, owner=tile.owner)
    if from_zero:
        new = cx.f.asm(code, *inputs, gives=[x.type for x in old])
    else:
        new = cx.f.asm(code, *inputs, updates=old)
    reads = (*_reads(acc), *(x for x in inputs if x.type == "i32" and not x.is_constant))
    return _InFlight(acc.layout, acc.size, acc.regs | dict(zip(keys, new, strict=True)), reads)


def _reads(x: Fragment) -> tuple[Reg, ...]:
    return x.reads if isinstance(x, _InFlight) else ()


@lowers(machine.wgmma_wait)
def _wait(cx: Context, op: Op) -> list[Fragment]:
    sums, results = [cx.tile(x) for x in op.rest if not shared_type(x)], []
    flying = [reg for x in sums for key, reg in x.regs.items() if x.trim.keeps(key)]
    # Naming the registers of A keeps LLVM from giving them to another value before now.
    read = [reg for x in sums for reg in _reads(x)]
    code = f"wgmma.wait_group.sync.aligned {op.attrs['pending']};"
    landed = iter(cx.f.asm(code, *read, updates=flying))
    for i, x in enumerate(sums):
        regs = {key: next(landed) if x.trim.keeps(key) else reg for key, reg in x.regs.items()}
        if i in op.attrs["copied"]:  # ptxas would lift a plain copy above the wait.
            words = {key: cx.f.opaque(packing.as_integer(reg)) for key, reg in regs.items()}
            regs = {key: packing.bitcast(word, x.type) for key, word in words.items()}
        results.append(Fragment(x.layout, x.size, regs))
    for tile in map(cx.shared, filter(shared_type, op.rest)):
        cx.f.finish(tile.buffer, writes=False, owner=tile.owner)
    return results
