"""Starts neighbouring loads, and neighbouring reductions, before anything waits for one of them.

To save registers, ptxas may put a load off until an earlier one has been used, or move the next
iteration's load to the end of this one. It moves nothing across a `schedule_fence`.

Reductions that do not need each other run `abreast`, and meet at one barrier.
"""

from tilec.codegen.analysis.values import bytes_of, size_of
from tilec.codegen.machine import ops as machine
from tilec.ir import ops
from tilec.ir.analysis.flow import reads
from tilec.ir.core import Block, Builder, Kernel, Op, Value

MOST_BYTES = 256  # Of a batch, in each thread.
MOST_ABREAST, MOST_GATHERED_BYTES = 4, 1024  # Of reductions, and of their buffers.
MEETINGS = (machine.exchange, machine.shuffle, machine.from_shared)  # They keep their order.


def start_together(kernel: Kernel, threads: int) -> Kernel:
    """Changes the kernel in place."""
    for block in (kernel.body, *(block for op in kernel.body.walk() for block in op.blocks)):
        pending, block.ops = block.ops[::-1], []
        while pending:
            if _is_tile_load(pending[-1]):
                _take_batch(pending, block, MOST_BYTES * threads)
            elif pending[-1].kind is machine.reduce:
                _take_reductions(pending, block)
            else:
                block.ops.append(pending.pop())
    return kernel


def _take_reductions(pending: list[Op], block: Block) -> None:
    """Move the next ones, with what they need, from the end of `pending` to the block."""
    seen, late, joined, count, room = list[Op](), set[Value](), list[Op](), 0, MOST_GATHERED_BYTES
    for op in reversed(pending):
        waits = not late.isdisjoint(reads(op))
        if op.kind is machine.reduce:
            room -= sum(buffer.size for buffer in op.attrs["buffers"])
            if joined and (waits or room < 0 or len(joined) == MOST_ABREAST):
                break
            joined.append(op)
            count = len(seen) + 1
        elif op.blocks or op.kind.effect or op.kind in MEETINGS:
            break
        seen.append(op)
        late.update(op.results if waits or op in joined else ())
    del pending[-count:]
    block.ops += [op for op in seen[:count] if late.isdisjoint(op.results)]
    block.ops.append(_abreast(joined) if joined[1:] else joined[0])
    users = [op for op in seen[:count] if op not in joined and not late.isdisjoint(op.results)]
    pending += reversed(users)


def _abreast(reductions: list[Op]) -> Op:
    """The new op takes over their results."""
    buffers = tuple(buffer for op in reductions for buffer in op.attrs["buffers"])
    results = [x for op in reductions for x in op.results]
    for op in reductions:
        op.results = [Value(x.type, op) for x in op.results]
    inner = Block([], reductions, [x for op in reductions for x in op.results])
    new = Op(machine.abreast, [], {"buffers": buffers}, [inner], reductions[0].loc, results)
    for x in results:
        x.producer = new
    return new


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
