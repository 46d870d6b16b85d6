"""Two warpgroups take turns at the tensor cores, by a named barrier for each.

Left alone they run in step: both start their products at once, and both then do their softmax
while the tensor cores are idle. Each turn is a run of products that start one after the other.

    bar.sync own; wgmma ...; wgmma ...; bar.arrive other

Whatever lies within a turn must not wait for the other warpgroup, which is waiting for its own.
"""

from collections.abc import Hashable

from tilec.codegen.analysis.values import through_views
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import shared_type
from tilec.ir.analysis.flow import controls, is_loop
from tilec.ir.core import Block, Builder, Kernel, Op, Value


def take_turns(kernel: Kernel) -> Kernel:
    """Changes the kernel in place."""
    (divided,) = (op for op in kernel.body.ops if op.kind is machine.specialise)
    consumer = divided.blocks[0]
    loops = [op for op in consumer.walk() if is_loop(op) and _gains(op.blocks[-1])]
    for loop in loops:
        _mark_turns(loop.blocks[-1])
    if loops:
        rest, consumer.ops = consumer.ops, []
        with Builder(consumer):
            machine.first_turn.emit()
            consumer.ops += rest
            machine.last_turn.emit()
    return kernel


def _meets_other_warps(op: Op) -> bool:
    return op.kind in (machine.to_shared, machine.exchange) or bool(op.attrs.get("buffers"))


def _gains(body: Block) -> bool:
    """Whether a loop waits for its results, and no barrier keeps its warpgroups in step anyway."""
    waits = any(op.kind is machine.wgmma_wait and op.results for op in body.ops)
    return waits and not any(map(_meets_other_warps, body.walk()))


def _storage(tile: Value) -> tuple[Buffer, Hashable]:
    maker = through_views(tile)[0].producer
    assert maker is not None
    return maker.attrs["buffer"], maker.attrs["owner"]


def _mark_turns(body: Block) -> None:
    turns: list[list[Op]] = [[]]
    for op in body.ops:
        if op.kind is machine.wgmma:
            turns[-1].append(op)
        elif op.kind.effect or controls(op) or op.kind in (machine.from_shared, machine.mma_sync):
            turns.append([])
    firsts, lasts = {x[0]: x for x in turns if x}, {x[-1] for x in turns if x}
    old, body.ops = body.ops, []
    with Builder(body) as builder:
        for op in old:
            builder.loc = op.loc
            if op in firsts:
                tiles = (x for product in firsts[op] for x in product.operands if shared_type(x))
                machine.await_turn.emit(reads=tuple(dict.fromkeys(map(_storage, tiles))))
            body.ops.append(op)
            if op in lasts:
                machine.pass_turn.emit()
