"""Starts neighbouring loads together, before anything waits for one of them.

To save registers, ptxas may put a load off until an earlier one has been used, or move the next
iteration's load to the end of this one. It moves nothing across a `schedule_fence`.
"""

from tilec.codegen.analysis.values import bytes_of, size_of
from tilec.codegen.machine import ops as machine
from tilec.ir import ops
from tilec.ir.core import Block, Builder, Kernel, Op, Value

MOST_BYTES = 256  # Of a batch, in each thread.
MEETINGS = (machine.exchange, machine.shuffle, machine.from_shared)  # They keep their order.


def batch_loads(kernel: Kernel, threads: int) -> Kernel:
    """Changes the kernel in place."""
    for block in (kernel.body, *(block for op in kernel.body.walk() for block in op.blocks)):
        pending, block.ops = block.ops[::-1], []
        while pending:
            if _is_tile_load(pending[-1]):
                _take_batch(pending, block, MOST_BYTES * threads)
            else:
                block.ops.append(pending.pop())
    return kernel


def _is_tile_load(op: Op) -> bool:
    is_load = op.kind in (machine.load, machine.gather) and op.attrs["order"] == "weak"
    return is_load and size_of(op.result) > 1


def _take_batch(pending: list[Op], block: Block, room: int) -> None:
    """Move the next loads, with what they need, from the end of `pending` to the block."""
    seen, late, loads, count = list[Op](), set[Value](), list[Op](), 0
    for op in reversed(pending):
        waits = not late.isdisjoint(op.operands)
        if _is_tile_load(op):
            room -= bytes_of(op.result)
            if loads and (waits or room < 0):
                break
            loads.append(op)
            count = len(seen) + 1
        elif op.blocks or op.kind.effect or op.kind in MEETINGS:
            break
        seen.append(op)
        late.update(op.results if waits or op in loads else ())
    del pending[-count:]
    users = [op for op in seen[:count] if op not in loads and not late.isdisjoint(op.results)]
    block.ops += [op for op in seen[:count] if op not in users]
    if room >= 0 and (len(loads) > 1 or _is_for_later(loads[0].result, pending, block)):
        with Builder(block, loads[-1].loc):
            machine.schedule_fence.emit()
    pending += reversed(users)


def _is_for_later(tile: Value, rest: list[Op], block: Block) -> bool:
    """Whether the block only hands a tile on, at most with another type."""
    for op in reversed(rest):
        if op.kind in (ops.cast, ops.bitcast) and op["x"] is tile and op.result.dtype.is_integer:
            tile = op.result
    return tile in block.results
