"""Copies into a stage by `cp.async`: first their addresses, and later the instructions."""

from dataclasses import dataclass, replace

from tilec.codegen.layout.linear import span
from tilec.codegen.layout.trim import UNTRIMMED
from tilec.codegen.lower.addresses import Place, locate, promise_inside
from tilec.codegen.lower.casts import constant
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import addresses, is_stored
from tilec.codegen.machine import ops as machine
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of
from tilec.ir.core import Op


@dataclass(frozen=True)
class Copies:
    """A thread's `cp.async` instructions for one tile, each of `size` bytes."""

    sources: list[Place]
    targets: list[tuple[Reg, int]]
    enabled: list[Reg]
    size: int
    padding: list[Reg]  # The words that stand for a copy outside the array.


@lowers(machine.locate_window, machine.locate_gather)
def _locate(cx: Context, op: Op) -> Copies:
    layout, vector, access = op.attrs["layout"], op.attrs["vector"], op.attrs["access"]
    keys = span(tuple(bits_of(layout.register_mask(access.size) & ~sum(vector))))
    enabled, tile = cx.scalar(op["enabled"]), cx.shared(op["target"])
    keys = tuple(key for key in keys if tile.trim.keeps(tile.layout(key)))
    promise_inside(cx, op, layout, enabled, keys, sum(vector))
    sources = locate(cx, op, cx.f.true, layout, keys, sum(vector))
    enabled = cx.is_first_copy(layout) & enabled
    stored = [enabled & is_stored(cx, tile, layout, key) for key in keys]
    targets = addresses(cx, replace(tile, trim=UNTRIMMED), layout, keys)
    padding = [constant(cx.f, op.result.dtype, op.attrs["padding"])] * (1 << len(vector))
    words = [packing.as_integer(x) for x in packing.pack(padding)]
    return Copies(sources, targets, stored, access.itemsize << len(vector), words)


@lowers(machine.cp_async)
def _cp_async(cx: Context, op: Op) -> None:
    f, copies = cx.f, cx.held(op["addresses"], Copies)
    cx.features.use("cp.async")
    name = f"cp.async.{'cg' if copies.size == 16 else 'ca'}.shared.global"
    for source, (address, offset), enabled in zip(
        copies.sources, copies.targets, copies.enabled, strict=True
    ):
        code = f"{name} [$0+{offset}], [$1+{source.offset}], {copies.size}"
        if source.inside is f.true:
            f.asm(f"{code};", address, source.pointer, when=enabled)
        elif any(word.value != 0 for word in copies.padding):
            f.asm(f"{code};", address, source.pointer, when=enabled & source.inside)
            words = copies.padding
            store = f"st.shared{packing.access_suffix(words[0].type, len(words))} [$0+{offset}]"
            code = f"{store}, {packing.operand_list(1, len(words))};"
            f.asm(code, address, *words, when=enabled & ~source.inside)
        else:  # Outside the array nothing is read, and zeros are written.
            f.asm(f"{code}, $2;", address, source.pointer, ~source.inside, when=enabled)
