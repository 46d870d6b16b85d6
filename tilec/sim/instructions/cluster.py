"""Instructions that exist for clusters alone: their barrier, their addresses and `st.async`."""

from functools import partial

import numpy as np

from tilec.sim.blocks import RANK_SHIFT
from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Form, Instruction, Modifiers, Together, form, rule
from tilec.sim.instructions.mbarriers import deliver, mbarriers
from tilec.sim.instructions.memory import to_bytes, vector_length
from tilec.sim.lanes import Array
from tilec.sim.machine.barriers import Waiter
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.types import BITS


@rule("barrier.cluster")
def cluster_barrier(ins: Instruction) -> Step:
    ins.operands(0)
    if ins.flag("aligned"):
        ins.together = Together.WARP
    if ins.need("arrive", "wait") == "arrive":
        release, ins.ends_block = ins.take("release", "relaxed") != "relaxed", True

        def arrive(batch: Batch) -> None:
            batch.cluster_barrier.arrive(batch.lanes, release)
            batch.cluster_barrier.settle(batch.threads.live)

        return arrive
    ins.flag("acquire")
    ins.transfers = True

    def wait(batch: Batch) -> None:
        go_on = partial(batch.threads.release, batch.following)
        batch.cluster_barrier.wait(Waiter(batch.site, batch.lanes, go_on))

    return wait


@form("mapa")
def map_address(m: Modifiers) -> Form:
    """A rank that does not exist is a fault only once the address is used."""
    m.flag("shared::cluster")
    t = m.need("u32", "u64")

    def move(address: Array, rank: Array) -> Array:
        change = (address ^ (np.minimum(rank, 0xFF) << RANK_SHIFT)) & (0xFF << RANK_SHIFT)
        return address ^ change

    return Form(move, t, [t, "u32"])


@form("getctarank")
def rank_of_address(m: Modifiers) -> Form:
    m.flag("shared::cluster")
    return Form(lambda x: x.astype(np.uint32) >> RANK_SHIFT, "u32", [m.need("u32", "u64")])


@rule("st.async")
def store_and_signal(ins: Instruction) -> Step:
    """Like a TMA load, it counts its bytes on an mbarrier, and is over when that phase ends."""
    ins.flag("weak")
    ins.need_all("shared::cluster", "mbarrier::complete_tx::bytes")
    t, count = ins.need(*(k + n for k in "busf" for n in ("32", "64"))), vector_length(ins)
    target, source, barrier = ins.operands(3)
    where, signal = ins.address(target, "cluster"), ins.address(barrier, "cluster")
    slots, size = ins.sources(source, t, count), BITS[t] // 8 * count
    if size > 16:
        raise ins.unknown()
    ins.ends_block = True

    def step(batch: Batch) -> None:
        addresses, data = where.of(batch), to_bytes(batch.pick_all(slots))
        for use in mbarriers(batch, signal):
            mine = batch.lanes.pick(use.lanes.mask)
            shifts, place = batch.shared.resolve(use.lanes.warp, addresses[mine], remote=True)
            if np.any(shifts != use.shift):
                raise SimError("st.async and its mbarrier must be in the same block")
            deliver(batch, use, place, data[mine], async_proxy=False)
            batch.launch.meter.shared_access(batch.site, use.lanes, place, size)

    return step
