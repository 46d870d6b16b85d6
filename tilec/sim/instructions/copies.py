"""Asynchronous copies: `cp.async`, and the groups in which they and TMA stores are awaited.

The bytes move at issue. The clocks record the copy under its own agent, so whoever uses the bytes
without the right wait is reported.
"""

import numpy as np

from tilec.sim.checks.clocks import BULK_READ, BULK_WRITE, CP_ASYNC, MAX_GROUPS, Signal
from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import SHARED, Instruction, rule
from tilec.sim.instructions.mbarriers import mbarriers
from tilec.sim.instructions.memory import cache_hints
from tilec.sim.instructions.names import Register
from tilec.sim.instructions.tma import tensor_copy
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.types import integer


@rule("cp")
def copy(ins: Instruction) -> Step:
    ins.need("async")
    bulk = ins.flag("bulk")
    if "commit_group" in ins.left or "wait_group" in ins.left or "wait_all" in ins.left:
        if not bulk:
            return group_step(ins, [CP_ASYNC])
        return group_step(ins, [BULK_READ] if ins.flag("read") else [BULK_READ, BULK_WRITE])
    if bulk:
        return tensor_copy(ins)
    return _arrive_when_copied(ins) if ins.flag("mbarrier") else _thread_copy(ins)


def group_step(ins: Instruction, kinds: list[str]) -> Step:
    """Commit or await the groups of the warp's queues."""
    action = ins.need("commit_group", "wait_group", "wait_all")
    (pending,) = map(integer, ins.operands(int(action == "wait_group")) or ["0"])
    if not 0 <= pending <= MAX_GROUPS:
        raise SimError(f"a wait may leave from 0 to {MAX_GROUPS} groups pending")

    def step(batch: Batch) -> None:
        if batch.clocks:
            for kind in kinds:
                if action != "wait_group":
                    batch.clocks.commit(kind, batch.lanes.warps)
                if action != "commit_group":
                    batch.clocks.wait(kind, batch.lanes.warps, pending)

    return step


def _thread_copy(ins: Instruction) -> Step:
    sizes = (4, 8, 16) if ins.need("ca", "cg") == "ca" else (16,)
    ins.need(*SHARED)
    ins.need("global")
    hints = cache_hints(ins)
    texts = ins.operands(3 + hints, 4 + hints)
    target, source = ins.address(texts[0], "shared"), ins.address(texts[1], "global")
    size = integer(texts[2])
    if size not in sizes:
        raise SimError(f"`{ins.opcode}` cannot copy {size} bytes")
    text = texts[3] if len(texts) > 3 + hints else texts[2]
    found = None if text[0].isdigit() else ins.scope.find(text.lstrip("!"))
    ignores = isinstance(found, Register) and found.bits == 1
    limit = ins.source(text, "pred" if ignores else "u32")

    def step(batch: Batch) -> None:
        site, lanes, address = batch.site, batch.lanes, source.of(batch)
        used = ~batch.pick(limit) * size if ignores else batch.pick(limit).astype(np.int64)
        if used.max() > size:
            raise SimError(f"the source size {used.max()} is above the copy's {size} bytes")
        if used.min() == size:
            data = batch.global_.load(site, lanes, address, size, CP_ASYNC)
        else:
            data, rows = np.zeros((lanes.count, size), np.uint8), used > 0
            if reading := lanes.select(rows):
                part = None if used[rows].min() == size else used[rows]
                data[rows] = batch.global_.load(site, reading, address[rows], size, CP_ASYNC, part)
        batch.shared.store(site, lanes, target.of(batch), data, CP_ASYNC)

    return step


def _arrive_when_copied(ins: Instruction) -> Step:
    """Without `.noinc` the arrival is added to the count first, so the two cancel."""
    ins.need_all("arrive", "b64")
    counted, where = ins.flag("noinc"), ins.address(ins.operands(1)[0], ins.space())
    ins.ends_block = True

    def step(batch: Batch) -> None:
        for state, lanes, _ in mbarriers(batch, where, remote=False):
            state.track_cp_async(lanes)
            if counted:
                state.arrive(batch.site, lanes, None, Signal(release=False))

    return step
