"""Copies a tile into shared memory, in the arrangement that tensor cores and TMA read."""

from tilec.codegen.layout.access import Access
from tilec.codegen.layout.shared import VECTOR_BYTES, Strips
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.values import SharedTile
from tilec.codegen.machine import ops as machine
from tilec.codegen.thread.code import Buffer
from tilec.ir.bits import log2, lowest_bit
from tilec.ir.core import Op, Value


def write_strips(cx: Context, value: Value, strips: Strips, buffer: Buffer) -> SharedTile:
    """Write a tile to shared memory, from its own layout if it has one."""
    layout = cx.own_layout([value])
    if layout is None:
        source, order = cx.shared(value), strips.order
        count = min(log2(VECTOR_BYTES // strips.itemsize), len(order))
        # A tile that is being turned is read along its old rows, in pieces of the new ones.
        rows = (
            sorted(order, key=lambda bit: lowest_bit(source.layout(bit)) or 1 << 30)
            if source
            else order
        )
        access = Access(tuple(order), len(order), count, strips.itemsize)
        layout = access.coalesced(cx.count, sum(rows[:count]))
    x = cx.get(value, layout)
    tile = SharedTile(buffer, strips.layout, x.type)
    cx.write(tile, x)
    return tile


@lowers(machine.share)
def _share(cx: Context, op: Op) -> SharedTile:
    strips = op.attrs["strips"]
    tile = write_strips(cx, op.operands[0], strips, Buffer(strips.bytes, strips.alignment))
    if cx.module.has_async_products:
        cx.f.asm("fence.proxy.async.shared::cta;")
    return tile
