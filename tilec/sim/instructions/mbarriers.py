"""mbarriers, in the block's own shared memory or in that of another block of its cluster."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tilec.sim.blocks import RANK_SHIFT
from tilec.sim.checks.clocks import Signal
from tilec.sim.checks.cluster_clocks import ClusterClocks
from tilec.sim.checks.shared_races import Access
from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Address, Instruction, rule
from tilec.sim.lanes import Array, Lanes
from tilec.sim.machine.barriers import Mbarrier, Waiter
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.machine.host_memory import read_pieces, write_pieces
from tilec.sim.machine.spaces import WINDOWS

_MBARRIER_BYTES = b"mbarrier"  # kept at its address, to notice a store on top of it


class Use(NamedTuple):
    """An mbarrier, the threads that name it, and the shift from their blocks to its block."""

    state: Mbarrier
    lanes: Lanes
    shift: int


def shared_address(batch: Batch, where: Address) -> Array:
    return where.of(batch) - (WINDOWS["shared"] if where.space == "generic" else 0)


def mbarriers(
    batch: Batch, where: Address, remote: bool = True, fresh: bool = False
) -> Iterator[Use]:
    """Each mbarrier that the active threads name. Only some instructions allow a `remote` one."""
    remote &= where.space != "shared"
    shift, place = batch.shared.resolve(batch.lanes.warp, shared_address(batch, where), remote)
    return mbarriers_at(batch, batch.lanes, place, shift, fresh)


def mbarriers_at(
    batch: Batch, users: Lanes, place: Array, shifts: int | Array, fresh: bool = False
) -> Iterator[Use]:
    in_cluster = batch.blocks.per_cluster > 1
    for key, lanes in users.split(place + (shifts << RANK_SHIFT)):
        shift, address = divmod(key, 1 << RANK_SHIFT) if in_cluster else (0, key)
        offsets = batch.shared.offsets(lanes.warps, np.full(len(lanes.warps), address), 8, shift)
        if address not in batch.mbarriers:
            batch.mbarriers[address] = Mbarrier(batch.blocks, batch.clocks)
        state, marks = batch.mbarriers[address], _MBARRIER_BYTES * len(offsets)
        if fresh:
            write_pieces(batch.shared.bytes, offsets, np.frombuffer(marks, (np.uint8, 8)))
        else:
            state.check_initialised(batch.site, lanes, shift)
            if read_pieces(batch.shared.bytes, offsets, 8).tobytes() != marks:
                raise SimError(f"the mbarrier at shared address {address} has been overwritten")
        if shift and isinstance(batch.clocks, ClusterClocks):
            batch.clocks.touch(batch.site, lanes.warps, shift)
        yield Use(state, lanes, shift)


def deliver(batch: Batch, use: Use, place: Array, data: Array, async_proxy: bool) -> None:
    """Write a row of bytes for each thread into an mbarrier's block, and count them on it."""
    (state, lanes, shift), size = use, data.shape[1]
    offset = batch.shared.offsets(lanes.warp, place, size, shift)
    access = Access(batch.site, lanes.warp, lanes.lane, offset, size, state, async_proxy, shift)
    batch.shared.write(access, data)
    state.complete_copy(lanes, size, shift, shift)


def receivers(batch: Batch, lanes: Lanes, masks: Array) -> Iterator[tuple[int, Array]]:
    """Each shift that a multicast goes to, and which of the lanes have it in their masks."""
    ranks, own = batch.blocks.per_cluster, batch.blocks.rank(lanes.warp)
    masks = masks.astype(np.int64)
    if (wrong := (masks >> ranks != 0) | (masks == 0)).any():
        raise SimError(
            f"the multicast mask {masks[wrong][0]:#b} must name some of the cluster's {ranks} "
            "blocks, and no others"
        )
    for shift in range(ranks):
        if (rows := (masks >> ((own + shift) % ranks)) & 1 == 1).any():
            yield shift, rows


@rule("mbarrier")
def mbarrier(ins: Instruction) -> Step:
    action = ins.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    ins.need("b64")
    wide = ins.take("cta", "cluster") == "cluster"
    ins.ends_block = True
    if action == "arrive":
        return _arrive(ins, wide)
    if action.endswith("wait"):
        return _wait(ins, wide, blocking=action == "try_wait")
    ins.flag("relaxed")
    address, *texts = ins.operands(1 if action == "inval" else 2)
    where, amount = ins.address(address, ins.space()), [ins.source(text, "u32") for text in texts]

    def step(batch: Batch) -> None:
        for state, lanes, shift in mbarriers(batch, where, action == "expect_tx", action == "init"):
            if action == "inval":
                state.count[batch.blocks.of(lanes.warps)] = 0
            elif action == "init":
                state.initialise(batch.site, lanes, lanes.pick(batch.registers[amount[0]]))
            else:
                state.expect(lanes, lanes.pick(batch.registers[amount[0]]), shift)

    return step


def _arrive(ins: Instruction, wide: bool) -> Step:
    expects, release = ins.flag("expect_tx"), ins.take("release", "relaxed") != "relaxed"
    ins.flag("noComplete")
    name, address, *texts = ins.operands(2 + expects, 3)
    where, amount = ins.address(address, ins.space()), [ins.source(text, "u32") for text in texts]
    token = ins.target(name, "b64")

    def step(batch: Batch) -> None:
        for state, lanes, shift in mbarriers(batch, where, remote=name == "_"):
            if name != "_":  # the opaque state is the number of the phase
                batch.assign(token, batch.per_thread(state.phase).view(np.uint64), lanes)
            counts = lanes.pick(batch.registers[amount[0]]) if amount else None
            if expects and counts is not None:
                state.expect(lanes, counts, shift)
            if shift and isinstance(batch.clocks, ClusterClocks):
                batch.clocks.send_arrival(state, lanes.warps, shift)
            how = Signal(release, wide, shift)
            state.arrive(batch.site, lanes, None if expects else counts, how)

    if name != "_":
        ins.reads.append(token)
    return step


def _wait(ins: Instruction, wide: bool, blocking: bool) -> Step:
    """A `try_wait` sleeps until its phase ends, and fails only if nothing else can run."""
    by_parity = ins.flag("parity")
    ins.flag("acquire")
    name, address, phase, *_ = ins.operands(3, 3 + blocking)
    where = ins.address(address, ins.space())
    awaited = ins.source(phase, "b32" if by_parity else "b64")
    target = ins.target(name, "pred")
    ins.transfers = True

    def step(batch: Batch) -> None:
        following, site = batch.following, batch.site

        def finish(state: Mbarrier, success: bool, lanes: Lanes) -> None:
            batch.assign(target, np.array([success]), lanes)
            batch.threads.polled |= not success
            if success and state.phases:
                state.phases.finish_wait(site, lanes)
            if success and wide and batch.clocks:
                batch.clocks.acquire_wide(lanes.warps)
            batch.threads.resume(following, lanes)

        for state, lanes, _ in mbarriers(batch, where, remote=False):
            over = batch.per_thread(state.phase & 1) != (batch.registers[awaited] & 1)
            if passed := lanes.where(over):
                if batch.clocks and state.phases:
                    state.phases.start_wait(site, passed.warps, blocked=False)
                    batch.clocks.acquire_from(state.completed, passed.warps)
                finish(state, True, passed)
            if passed is not lanes:
                rest = lanes.where(over, False)
                if state.phases:
                    state.phases.start_wait(site, rest.warps, blocked=True)
                wake, give_up = partial(finish, state, True), partial(finish, state, False)
                if blocking:
                    state.waiters.append(Waiter(batch.site, rest, wake, give_up))
                else:
                    give_up(rest)

    return step
