"""Two warpgroups take turns at the unit that both need most, by a named barrier for each.

Left alone they run in step: both start their products at once, and both then do their softmax
while the tensor cores are idle. Each turn is a run of products that start one after the other.

    bar.sync own; wgmma ...; wgmma ...; bar.arrive other

With `tcgen05` the products go on by themselves, and a turn is a run of exponentials instead. One
half of the rows then has the special-function unit, while the other finds its maxima.

Whatever lies within a turn must not wait for the other warpgroup, which is waiting for its own.
"""

from collections.abc import Hashable

from tilec.codegen.analysis.values import size_of, through_views
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import shared_type
from tilec.codegen.schedule.steps import SPECIAL_OPS
from tilec.codegen.target import WARPGROUP
from tilec.ir.analysis.flow import controls, is_loop
from tilec.ir.core import Block, Builder, Kernel, Op, Value

LEAST_TURN = 32 * WARPGROUP  # Elements. A shorter turn is not worth its barriers.


def take_turns(kernel: Kernel) -> Kernel:
    """Changes the kernel in place."""
    (divided,) = (op for op in kernel.body.ops if op.kind is machine.specialise)
    consumer = divided.blocks[0]
    bodies = [op.blocks[-1] for op in consumer.walk() if is_loop(op)]
    turns = {body: found for body in bodies if (found := _turns(body))}
    for body, found in turns.items():
        _mark_turns(body, found)
    if turns:
        rest, consumer.ops = consumer.ops, []
        with Builder(consumer):
            machine.first_turn.emit()
            consumer.ops += rest
            machine.last_turn.emit()
    return kernel


def _meets_other_warps(op: Op) -> bool:
    return op.kind in (machine.to_shared, machine.exchange) or bool(op.attrs.get("buffers"))


def _ends_a_run(op: Op) -> bool:
    reads_a_stage = op.kind in (machine.from_shared, machine.mma_sync)
    return op.kind is not machine.wgmma and bool(op.kind.effect or controls(op) or reads_a_stage)


def _turns(body: Block) -> list[list[Op]]:
    """None unless a loop waits for its results, and no barrier keeps its warpgroups in step."""
    if any(map(_meets_other_warps, body.walk())):
        return []
    runs: list[list[Op]] = [[]]
    for op in body.ops:
        if _ends_a_run(op):
            runs.append([])
        else:
            runs[-1].append(op)
    if any(op.kind is machine.wgmma_wait and op.results for op in body.ops):
        found = ([op for op in run if op.kind is machine.wgmma] for run in runs)
    elif any(op.kind is machine.from_tensor for op in body.ops):
        found = (_from_exponentials(run) for run in runs)
    else:
        return []
    return list(filter(None, found))


def _from_exponentials(run: list[Op]) -> list[Op]:
    """With the arithmetic before and after them, which fills the gaps between their issues."""
    for i, op in enumerate(run):
        if op.kind in SPECIAL_OPS and size_of(op.result) >= LEAST_TURN:
            before = (j + 1 for j in range(i) if run[j].kind is machine.reduce)
            return run[max(before, default=0) :]
    return []


def _storage(tile: Value) -> tuple[Buffer, Hashable]:
    maker = through_views(tile)[0].producer
    assert maker is not None
    return maker.attrs["buffer"], maker.attrs["owner"]


def _pin(op: Op) -> None:
    """`ptxas` would move arithmetic across the barrier."""
    if op.kind is not machine.wgmma:
        machine.schedule_fence.emit()


def _mark_turns(body: Block, turns: list[list[Op]]) -> None:
    firsts, lasts = {x[0]: x for x in turns}, {x[-1] for x in turns}
    old, body.ops = body.ops, []
    with Builder(body) as builder:
        for op in old:
            builder.loc = op.loc
            if op in firsts:
                tiles = (x for product in firsts[op] for x in product.operands if shared_type(x))
                machine.await_turn.emit(reads=tuple(dict.fromkeys(map(_storage, tiles))))
                _pin(op)
            body.ops.append(op)
            if op in lasts:
                _pin(op)
                machine.pass_turn.emit()
