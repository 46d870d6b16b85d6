"""Products by `mma.sync`, for which each warp holds fragments of A, B and the accumulator."""

from tilec.codegen.layout.atoms import PTX_TYPES, Product
from tilec.codegen.layout.linear import span
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.mma.scales import refuse_signs, scale_word
from tilec.codegen.lower.shared import read
from tilec.codegen.lower.values import Fragment
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.layouts import operand_layout
from tilec.codegen.machine.types import shared_type
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of, log2
from tilec.ir.core import Op


def _step(cx: Context, op: Op, product: Product, name: str, start: int) -> dict[int, Reg]:
    """An operand in shared memory is read a step of K at a time, to hold few registers."""
    if not shared_type(op[name]):
        return cx.tile(op[name]).regs
    tile, layout = cx.shared(op[name]), operand_layout(op, name)
    own = [bit for bit in product.register_bits(op.attrs["choice"].atom, name) if bit]
    taken = sum({*own, *product.along(name, "k")})
    return read(cx, tile, layout, own + bits_of(layout.register_mask(tile.size) & ~taken), start)


def _scales(
    cx: Context, op: Op, product: Product, name: str, step: int, corners: list[int]
) -> dict[int, Reg]:
    """For each corner of the accumulator, the word that this thread supplies."""
    tile, count = op.rest[name == "of_b"], op.attrs["choice"].atom.scaling.count
    regs, carry = cx.tile(tile).regs, product.carry("c", name)
    keys = span(product.along(name, "k"))[step * count :][:count]
    words = {x: scale_word([regs[carry(x) | key] for key in keys]) for x in corners}
    refuse_signs(list(dict.fromkeys(words.values())), tile.dtype)
    return words


@lowers(machine.mma_sync)
def _product(cx: Context, op: Op) -> Fragment:
    product, atom, acc = Product(op), op.attrs["choice"].atom, cx.tile(op["acc"])
    cx.features.use(atom.feature)
    regs = dict(acc.regs)
    a_keys, b_keys, c_keys = (span(product.register_bits(atom, name)) for name in "abc")
    a_type, b_type, c_type = (PTX_TYPES[x.dtype] for x in op.operands[:3])
    types = f"{c_type}.{a_type}.{b_type}.{c_type}"
    if scaling := atom.scaling:
        kind = f"kind::{scaling.kind}.block_scale.scale_vec::{scaling.count}X"
        types = f"{kind}.{types.replace('u8', 'e2m1')}.{scaling.scale_type}"
    name = f"mma.sync.aligned.{atom.shape}.row.col.{types}"
    starts = [span(product.along(operand, "k")[log2(atom.depth) :]) for operand in "ab"]
    to_a, to_b = product.carry("c", "a"), product.carry("c", "b")
    corners = [key for key in acc.layout.registers(acc.size) if not key & max(c_keys)]

    for step in range(op.attrs["start"], op.attrs["stop"]):
        a_start, b_start = starts[0][step], starts[1][step]
        a, b = _step(cx, op, product, "a", a_start), _step(cx, op, product, "b", b_start)
        scales = [
            _scales(cx, op, product, x, step, corners) for x in ("of_a", "of_b")[: len(op.rest)]
        ]
        for corner in corners:
            left = packing.operand_words([a[a_start | to_a(corner) | key] for key in a_keys])
            right = packing.operand_words([b[b_start | to_b(corner) | key] for key in b_keys])
            old = [regs[corner | key] for key in c_keys]
            lists, first = [], 0
            for part in (old, left, right, old):
                lists.append(packing.operand_list(first, len(part), braces=True))
                first += len(part)
            lists += [f"${first + i}, {{0, 0}}" for i in range(len(scales))]
            code, inputs = (
                f"{name} {', '.join(lists)};",
                (*left, *right, *old, *(x[corner] for x in scales)),
            )
            new = cx.f.asm(code, *inputs, gives=[x.type for x in old], kind="read")
            regs.update(zip((corner | key for key in c_keys), new, strict=True))
    return Fragment(acc.layout, acc.size, regs)
