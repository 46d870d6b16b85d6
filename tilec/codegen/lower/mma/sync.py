"""Products by `mma.sync`, for which each warp holds fragments of A, B and the accumulator."""

from collections import defaultdict
from typing import NamedTuple

from tilec.codegen.layout.atoms import PTX_TYPES, Product
from tilec.codegen.layout.linear import span
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.mma.scales import refuse_signs, scale_word
from tilec.codegen.lower.shared import is_kept, read
from tilec.codegen.lower.values import Fragment
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.layouts import operand_layout
from tilec.codegen.machine.types import shared_type
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of, log2
from tilec.ir.core import Op


class _Step(NamedTuple):
    """The operands of one step along K, and the keys at which that starts."""

    a: dict[int, Reg]
    a_start: int
    b: dict[int, Reg]
    b_start: int
    scales: list[dict[int, Reg]]


def _read(cx: Context, op: Op, product: Product, name: str, start: int) -> dict[int, Reg]:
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
    trim = product.trim(atom, "c")
    corners = trim.kept(acc.layout.register_mask(acc.size) & ~max(c_keys))

    # For some warps, a corner may be all padding.
    by_need = defaultdict[Reg, list[int]](list)
    for corner in corners:
        by_need[is_kept(trim, acc.layout, cx.thread, corner)].append(corner)

    def multiply(corner: int, step: _Step) -> list[Reg]:
        left = packing.operand_words([step.a[step.a_start | to_a(corner) | key] for key in a_keys])
        right = packing.operand_words([step.b[step.b_start | to_b(corner) | key] for key in b_keys])
        old, lists, first = [regs[corner | key] for key in c_keys], [], 0
        for part in (old, left, right, old):
            lists.append(packing.operand_list(first, len(part), braces=True))
            first += len(part)
        lists += [f"${first + i}, {{0, 0}}" for i in range(len(step.scales))]
        inputs = *left, *right, *old, *(words[corner] for words in step.scales)
        code = f"{name} {', '.join(lists)};"
        return cx.f.asm(code, *inputs, gives=[x.type for x in old], kind="read")

    def multiply_if(needed: Reg, group: list[int], step: _Step) -> None:
        keys = [corner | key for corner in group for key in c_keys]
        sums = cx.f.branch(
            needed,
            lambda: [x for corner in group for x in multiply(corner, step)],
            lambda: [regs[key] for key in keys],
        )
        regs.update(zip(keys, sums, strict=True))

    for i in range(op.attrs["start"], op.attrs["stop"]):
        a, b = _read(cx, op, product, "a", starts[0][i]), _read(cx, op, product, "b", starts[1][i])
        scales = [_scales(cx, op, product, x, i, corners) for x in ("of_a", "of_b")[: len(op.rest)]]
        for needed, group in by_need.items():
            multiply_if(needed, group, _Step(a, starts[0][i], b, starts[1][i], scales))
    return Fragment(acc.layout, acc.size, regs)
