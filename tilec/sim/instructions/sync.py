"""A block's numbered barriers, and `setmaxnreg`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Instruction, Together, rule
from tilec.sim.lanes import WARP, Array, Lanes
from tilec.sim.machine.barriers import Barrier, Waiter
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.types import integer

BARRIERS = 16


@rule("bar", "barrier")
def barrier(ins: Instruction) -> Step:
    if ins.name == "bar" and ins.flag("warp"):
        ins.need("sync")
        ins.converge(ins.operands(1)[0])
        return Batch.sync_lanes
    ins.flag("cta")
    action = ins.need("sync", "arrive", "red")
    ins.together = Together.WARP if ins.flag("aligned") or ins.name == "bar" else Together.MEMBERS
    ins.transfers = True
    texts = ins.operands(3, 4)[1:-1] if action == "red" else ins.operands(1 + (action != "sync"), 2)
    number, *count = (ins.source(text, "u32") for text in texts)
    vote = _barrier_vote(ins) if action == "red" else None

    def step(batch: Batch) -> None:
        go_on = partial(batch.threads.release, batch.following)
        for which, lanes in batch.lanes.split(batch.pick(number)):
            if which >= BARRIERS:
                raise SimError(f"barrier {which} does not exist; a block has {BARRIERS}")
            if which not in batch.barriers:
                batch.barriers[which] = Barrier(batch.blocks, batch.clocks)
            state = batch.barriers[which]
            state.arrive(lanes, _expected_warps(batch, lanes, count[0]) if count else 0)
            if action == "arrive":
                go_on(lanes)
            else:
                wake = vote(batch, state, lanes, go_on) if vote else go_on
                state.waiters.append(Waiter(batch.site, lanes, wake))
            state.settle(batch.threads.live)

    return step


def _expected_warps(batch: Batch, lanes: Lanes, count: int) -> Array:
    threads = lanes.pick(batch.registers[count])
    if (threads % WARP).any() or not threads.all():
        raise SimError("a barrier's thread count must be a positive multiple of 32")
    expected = np.zeros(batch.blocks.total, np.int64)
    expected[batch.blocks.of(lanes.warp)] = threads // WARP
    return expected


Wake = Callable[[Lanes], None]


def _barrier_vote(ins: Instruction) -> Callable[[Batch, Barrier, Lanes, Wake], Wake]:
    """Decode `bar.red`. The result casts the votes, and returns how to wake the voters."""
    mode = ins.need("popc", "and", "or")
    predicate = ins.source(ins.texts[-1], "pred")
    target = ins.target(ins.texts[0], ins.need("u32" if mode == "popc" else "pred"))

    def vote(batch: Batch, state: Barrier, lanes: Lanes, go_on: Wake) -> Wake:
        ayes = lanes.pick(batch.registers[predicate])
        state.votes += [state.per_block(lanes.warp, side) for side in (~ayes, ayes)]

        def wake(woken: Lanes) -> None:
            against, for_ = state.votes
            result = {"popc": for_.astype(np.uint32), "and": against == 0, "or": for_ > 0}[mode]
            batch.assign(target, batch.per_thread(result), woken)
            go_on(woken)

        return wake

    return vote


@rule("setmaxnreg")
def set_register_count(ins: Instruction) -> Step:
    increase = ins.need("inc", "dec") == "inc"
    ins.need_all("sync", "aligned", "u32")
    count = integer(ins.operands(1)[0])
    if count % 8 or not 24 <= count <= 256:
        raise SimError("setmaxnreg takes a multiple of 8 from 24 to 256")
    ins.together, ins.transfers = Together.WARP, True

    def step(batch: Batch) -> None:
        if batch.launch.max_registers is None:
            raise SimError("setmaxnreg needs a .maxnreg directive, which sizes the register pool")
        batch.pool.request(batch.lanes, count, increase)
        wake = partial(batch.threads.resume, batch.following)
        batch.pool.waiters.append(Waiter(batch.site, batch.lanes, wake))
        batch.pool.settle()

    return step
