"""Finds the instructions that use the registers of a `wgmma`, and has them report each use."""

from tilec.sim.instructions.decoding import Instruction
from tilec.sim.machine.batch import Batch, Step


def _is_copy(ins: Instruction) -> bool:
    return ins.name == "mov" and len(ins.writes) == 1 and "{" not in ins.texts[1]


def watched_registers(instructions: list[Instruction]) -> dict[int, int]:
    """Number the registers of every wgmma, and those that are copied from or to them."""
    watched = {slot for ins in instructions for slots in ins.product or () for slot in slots}
    if not watched:
        return {}
    copied: dict[int, list[int]] = {}
    for ins in filter(_is_copy, instructions):
        for source in ins.reads[-1:]:
            copied.setdefault(source, []).append(ins.writes[0])
            copied.setdefault(ins.writes[0], []).append(source)
    pending = list(watched)
    while pending:
        linked = set(copied.get(pending.pop(), ())) - watched
        watched |= linked
        pending += linked
    return {slot: number for number, slot in enumerate(watched)}


def hazard_check(ins: Instruction, watched: dict[int, int]) -> Step | None:
    reads, writes = (
        [watched[s] for s in slots if s in watched] for slots in (ins.reads, ins.writes)
    )
    if not writes and not reads:
        return None
    product = [[watched[slot] for slot in slots] for slots in ins.product or ()]
    is_copy = _is_copy(ins)

    def check(batch: Batch) -> None:
        if batch.wgmma and product:
            batch.wgmma.issue(batch.site, batch.lanes.warps, *product)
        elif batch.wgmma and not is_copy:
            batch.wgmma.use(batch.site, batch.lanes.warps, reads, writes)
        elif batch.wgmma and reads and writes:
            batch.wgmma.copy(batch.lanes.warps, writes[0], reads[-1])

    return check
