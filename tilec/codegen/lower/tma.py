"""Copies of whole tiles by the tensor memory accelerator, which tests the bounds itself."""

from collections.abc import Sequence

from tilec.codegen.layout.linear import Layout, span
from tilec.codegen.layout.shared import Strips, swizzle
from tilec.codegen.lower.addresses import origin
from tilec.codegen.lower.context import Context
from tilec.codegen.lower.share import write_strips
from tilec.codegen.machine import ops as machine
from tilec.codegen.plan.transport import MAX_BOX
from tilec.codegen.program import TensorMapRecipe
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Buffer, Reg
from tilec.ir import ops
from tilec.ir.bits import axis_bits, log2
from tilec.ir.core import Kernel, Op, Value


def _box(strips: Strips) -> list[int]:
    """What one instruction moves, by the tile's own axes."""
    box = [min(n, MAX_BOX) for n in strips.shape]
    box[strips.axes[-1]] = strips.width // strips.itemsize
    return box


def _recipe(kernel: Kernel, array: Value, strips: Strips) -> TensorMapRecipe:
    box = tuple(_box(strips)[axis] for axis in strips.axes)
    width = strips.width if strips.width > 16 else 0
    return TensorMapRecipe(kernel.body.args.index(array), strips.axes, box, width)


def tensor_maps(kernel: Kernel) -> list[TensorMapRecipe]:
    found = []
    for op in kernel.body.walk():
        if op.kind is ops.store and "strips" in op.attrs:
            found.append(_recipe(kernel, op.operands[0], op.attrs["strips"]))
        if op.kind is machine.ring_copy:
            member = op.attrs["member"]
            found += [_recipe(kernel, op.operands[1], member.strips)] if member.by_tma else []
    return list(dict.fromkeys(found))


def _boxes(
    cx: Context, strips: Strips, array: Value, index: Sequence[Value]
) -> list[tuple[int, list[Reg]]]:
    """For each instruction, its offset in shared memory and its coordinates, innermost first."""
    shape, size = strips.shape, 1 << len(strips.order)
    starts = [origin(cx, x, n, "i32", cx.array(array)) for x, n in zip(index, shape, strict=True)]
    beyond = (
        bit for axis, n in enumerate(_box(strips)) for bit in axis_bits(shape, axis)[log2(n) :]
    )
    along = [Layout(axis_bits(shape, axis)).inverse(size) for axis in range(len(shape))]
    return [
        (
            swizzle(strips.layout(key), strips.width),
            [starts[axis] + along[axis](key) for axis in reversed(strips.axes)],
        )
        for key in span(tuple(beyond))
    ]


def load_by_tma(cx: Context, op: Op, address: Reg, barrier: Reg) -> None:
    """For a `ring_copy`, in one thread."""
    operands, strips = op.operands[1:], op.attrs["member"].strips
    cx.f.loc = op.loc
    cx.target.use("tma")
    tensor_map = cx.module.tensor_maps[_recipe(cx.module.kernel, operands[0], strips)]
    tensor_map = cx.f.opaque(cx.f.pure("i64", "address", "ptrtoint ptr {} to i64", tensor_map))
    rank = len(strips.shape)
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    code = f"{name} [$0], [$1, {packing.operand_list(3, rank, braces=True)}], [$2];"
    for offset, coordinates in _boxes(cx, strips, operands[0], operands[1:]):
        cx.f.asm(code, address + offset, tensor_map, barrier, *coordinates)


def store_by_tma(cx: Context, op: Op) -> None:
    """In a loop, a store finishes during the next trip, and keeps its buffer for itself."""
    f, strips, (array, tile, *index) = cx.f, op.attrs["strips"], op.operands
    cx.target.use("tma")
    tensor_map, rank = cx.module.tensor_maps[_recipe(cx.module.kernel, array, strips)], len(index)
    repeats = bool(cx.flow.loops_around(op))
    buffer = Buffer(strips.bytes, strips.alignment, from_start=repeats, to_end=repeats)

    def finish() -> None:
        # A later trip may store the same tile, so then the write itself must be complete.
        cx.as_one_thread(lambda: f.asm(f"cp.async.bulk.wait_group{'' if repeats else '.read'} 0;"))

    def issue() -> None:
        name = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
        code = f"{name} [$0, {packing.operand_list(2, rank, braces=True)}], [$1];"
        for offset, coordinates in boxes:
            allowed = f.all_of(f.compare("sle", f.i32(0), x) for x in coordinates)
            f.asm(code, tensor_map, f.address_of(buffer) + offset, *coordinates, when=allowed)
        f.asm("cp.async.bulk.commit_group;")

    if repeats:
        finish()
        f.finish(buffer, writes=False)
        cx.at_exit.append(finish)
    write_strips(cx, tile, strips, buffer)
    f.asm("fence.proxy.async.shared::cta;")
    f.touch(buffer, writes=False)
    boxes = _boxes(cx, strips, array, index)
    cx.as_one_thread(issue)
    if not repeats:
        finish()
        f.finish(buffer, writes=False)
