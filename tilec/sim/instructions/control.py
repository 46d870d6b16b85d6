"""Branches, the end of a thread, and instructions that only pace it."""

from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Instruction, nothing, rule
from tilec.sim.machine.batch import Batch, Step

RETURN_LABEL = "end of call"  # calls are inlined, and no PTX label has a space


@rule("bra")
def branch(ins: Instruction) -> Step:
    ins.flag("uni")
    return _jump(ins, ins.operands(1)[0])


@rule("brx")
def indexed_branch(ins: Instruction) -> Step:
    ins.need("idx")
    ins.flag("uni")
    text, table = ins.operands(2)
    index = ins.source(text, "u32")
    jumps = [_jump(ins, label) for label in ins.scope.jump_tables.get(table, ())]

    def step(batch: Batch) -> None:
        for which, lanes in batch.lanes.split(batch.pick(index)):
            if which >= len(jumps):
                raise SimError(f"the jump table `{table}` has no entry {which}")
            batch.lanes = lanes
            jumps[which](batch)

    return step


def _jump(ins: Instruction, label: str) -> Step:
    ins.transfers = True
    target = ins.scope.label(label)

    def step(batch: Batch) -> None:
        if target.block < batch.following:
            batch.threads.loop(target.block, batch.lanes)
        else:
            batch.threads.resume(target.block, batch.lanes)

    return step


@rule("ret")
def return_(ins: Instruction) -> Step:
    ins.flag("uni")
    ins.operands(0)
    return _jump(ins, RETURN_LABEL)


@rule("exit")
def exit_(ins: Instruction) -> Step:
    ins.operands(0)
    ins.transfers = True
    return exit_threads


def exit_threads(batch: Batch) -> None:
    threads, warps = batch.threads, batch.lanes.warps
    threads.exit(batch.lanes)
    if batch.clocks:
        batch.clocks.check_exit(warps[threads.live.ballots[warps] == 0])
    if threads.live:
        for barrier in batch.barriers.values():
            barrier.settle(threads.live)
        batch.cluster_barrier.settle(threads.live)


@rule("trap")
def trap(ins: Instruction) -> Step:
    ins.operands(0)

    def step(batch: Batch) -> None:
        raise SimError(f"trap in {first_thread(batch)}")

    return step


def first_thread(batch: Batch) -> str:
    """Name the first active thread, for a message."""
    block, thread = divmod(int(batch.lanes.index[0]), batch.size // batch.blocks.total)
    return f"block {batch.block_position(block)}, thread {thread}"


@rule("pmevent")
def signal_profiler(ins: Instruction) -> Step:
    ins.take("mask")
    ins.source(ins.operands(1)[0], "u32")
    return nothing


@rule("nanosleep")
def sleep(ins: Instruction) -> Step:
    ins.source(ins.operands(1)[0], ins.need("u32"))

    def step(batch: Batch) -> None:
        batch.threads.polled = True

    return step


@rule("griddepcontrol")
def grid_dependency(ins: Instruction) -> Step:
    """Launches run one after another, so the grid before this one has always finished."""
    ins.need("wait", "launch_dependents")
    ins.operands(0)
    return nothing
