"""Stores by the tensor memory accelerator, which finish in bulk groups, and its maps.

write the tile to shared memory; fence.proxy.async; bar.sync
one thread: cp.async.bulk.tensor ...; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0

Where each warp stores its own rows, it meets no other. One warpgroup can then start on its next
products while another is still writing its result.
"""

from collections.abc import Callable, Iterable
from functools import partial

from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.protocols.stages import in_one_thread
from tilec.codegen.program import TensorMapRecipe
from tilec.ir.core import Kernel, Op, Value


def acquire_maps(array: Value, users: Iterable[Op]) -> None:
    """A list's maps are in ordinary memory, and TMA may have cached what was there before."""
    uses = ((op.attrs["map"], op.attrs.get("by_warps", False)) for op in users if "map" in op.attrs)
    for recipe, by_warps in dict.fromkeys(uses):
        in_one_thread(partial(machine.acquire_map.emit, array, map=recipe), of_each_warp=by_warps)


def store(op: Op, tile: Value, issue: Callable[[Value], object], *, repeats: bool) -> None:
    """In a loop, a store finishes during the next iteration, and keeps its buffer for itself."""
    swizzled, layout = op.attrs["swizzled"], op.attrs["layout"]
    buffer = Buffer(swizzled.bytes, swizzled.alignment, from_start=repeats, to_end=repeats)
    by_warps = layout is not None
    owner = buffer if by_warps else None

    def finish() -> None:
        # A later iteration may store the same tile, so then the write itself must be complete.
        wait = machine.tma_wait_written if repeats else machine.tma_wait_read
        in_one_thread(wait.emit, of_each_warp=by_warps)
        if by_warps and repeats:
            machine.warp_sync.emit()
        machine.touch.emit(buffer=buffer, writes=False, owner=owner, finishes=True)

    def send(shared: Value) -> None:
        issue(shared)
        machine.tma_commit.emit()

    if repeats:
        finish()
    where = {"buffer": buffer, "owner": owner, "layout": layout}
    shared = machine.to_shared(tile, swizzled=swizzled, fence=True, **where)
    if by_warps:
        machine.warp_sync.emit()
    machine.touch.emit(buffer=buffer, writes=False, owner=owner, finishes=False)
    in_one_thread(partial(send, shared), of_each_warp=by_warps)
    if not repeats:
        finish()


def tensor_maps(kernel: Kernel) -> tuple[TensorMapRecipe, ...]:
    """All that a kernel needs: those of its loads, then those of its stores."""
    everything, kinds = list(kernel.body.walk()), (machine.tma_load, machine.tma_store)
    return tuple(dict.fromkeys(op.attrs["map"] for x in kinds for op in everything if op.kind is x))
