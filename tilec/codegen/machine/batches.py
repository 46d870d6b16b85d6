"""Starts neighbouring loads, and neighbouring reductions, before anything waits for one of them.

To save registers, ptxas may put a load off until an earlier one has been used, or move the next
iteration's load to the end of this one. It moves nothing across a `schedule_fence`.

Reductions that do not need each other run `abreast`, and meet at one barrier.
"""

from collections.abc import Callable
from typing import NamedTuple

from tilec.codegen.analysis.values import bytes_of, size_of
from tilec.codegen.machine import ops as machine
from tilec.ir import ops
from tilec.ir.analysis.flow import reads
from tilec.ir.core import Block, Builder, Kernel, Op, Value

MOST_BYTES = 256  # Of a batch, in each thread.
MOST_ABREAST, MOST_GATHERED_BYTES = 4, 1024  # Of reductions, and of their buffers.
MEETINGS = (machine.exchange, machine.shuffle, machine.from_shared)  # They keep their order.


class _Batch(NamedTuple):
    taken: list[Op]  # The members, and the ops between them that need none of their results.
    members: list[Op]
    is_full: bool  # Whether the room ran out.


def start_together(kernel: Kernel, threads: int) -> Kernel:
    """Changes the kernel in place."""
    for block in kernel.body.with_inner():
        pending, block.ops = block.ops[::-1], []
        while pending:
            if _is_tile_load(pending[-1]):
                _take_loads(pending, block, MOST_BYTES * threads)
            elif pending[-1].kind is machine.reduce:
                _take_reductions(pending, block)
            else:
                block.ops.append(pending.pop())
    return kernel


def _look_ahead(
    pending: list[Op], cost_of: Callable[[Op], int | None], room: int, most: int | None = None
) -> _Batch:
    """Take the next op from the end of `pending`, with those like it that can start as early.

    `cost_of` gives the room that such an op takes, and None for any other. An op between them that
    needs one of their results goes back to `pending`.
    """
    seen, late, members, count = list[Op](), set[Value](), list[Op](), 0
    for op in reversed(pending):
        waits = not late.isdisjoint(reads(op))
        if (cost := cost_of(op)) is not None:
            room -= cost
            if members and (waits or room < 0 or len(members) == most):
                break
            members.append(op)
            count = len(seen) + 1
        elif op.blocks or op.kind.effect or op.kind in MEETINGS:
            break
        seen.append(op)
        late.update(op.results if waits or op in members else ())
    taken = [op for op in seen[:count] if op in members or late.isdisjoint(op.results)]
    pending[-count:] = [op for op in reversed(seen[:count]) if op not in taken]
    return _Batch(taken, members, is_full=room < 0)


def _gathered_bytes(op: Op) -> int | None:
    return sum(x.size for x in op.attrs["buffers"]) if op.kind is machine.reduce else None


def _take_reductions(pending: list[Op], block: Block) -> None:
    """Move the next ones, with what they need, from the end of `pending` to the block."""
    taken, joined, _ = _look_ahead(pending, _gathered_bytes, MOST_GATHERED_BYTES, MOST_ABREAST)
    block.ops += [op for op in taken if op not in joined]
    block.ops.append(_abreast(joined) if joined[1:] else joined[0])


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


def _loaded_bytes(op: Op) -> int | None:
    return bytes_of(op.result) if _is_tile_load(op) else None


def _take_loads(pending: list[Op], block: Block, room: int) -> None:
    """Move the next ones, with what they need, from the end of `pending` to the block."""
    taken, loads, is_full = _look_ahead(pending, _loaded_bytes, room)
    block.ops += taken
    if not is_full and (len(loads) > 1 or _is_for_later(loads[0].result, pending, block)):
        with Builder(block, loads[-1].loc):
            machine.schedule_fence.emit()


def _is_for_later(tile: Value, rest: list[Op], block: Block) -> bool:
    """Whether the block only hands a tile on, at most with another type."""
    for op in reversed(rest):
        if op.kind in (ops.cast, ops.bitcast) and op["x"] is tile and op.result.dtype.is_integer:
            tile = op.result
    return tile in block.results
