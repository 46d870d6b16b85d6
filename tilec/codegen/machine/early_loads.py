"""Moves loads above the reductions before them, so that their latency is hidden.

A reduction across warps has a barrier, and ptxas moves nothing across one. In a layer norm, the
gain and the bias would be requested only after the row's mean and variance are known.
"""

from tilec.codegen.machine.values import size_of
from tilec.codegen.plan.survey import Survey, acquires
from tilec.codegen.plan.transport import can_be_repeated
from tilec.ir import ops
from tilec.ir.core import Block, Effect, Op


def load_early(survey: Survey) -> bool:
    """Reorder the kernel in place, and say whether anything moved."""
    everything = survey.flow.ops
    ordered = any(acquires(op) or op.kind.effect is Effect.OTHER for op in everything)
    if ordered or survey.products:  # Products have rings, and no registers to spare.
        return False
    blocks = (survey.kernel.body, *(block for op in everything for block in op.blocks))
    return sum(_reorder(survey, block) for block in blocks) > 0


def _reorder(survey: Survey, block: Block) -> bool:
    first = next((op for op in block.ops if op.kind in (ops.reduce, ops.scan)), None)
    if first is None:
        return False
    split = block.ops.index(first)
    later, moved = block.ops[split:], set[Op]()
    # As many words as the reduced tile has elements, which at most doubles the registers.
    room = 4 * size_of(first.operands[0])
    # The ops that need nothing but what is there already, and make scalars or free tiles.
    ready, unready = dict[Op, set[Op]](), set(later)
    for op in later:
        needs = {x.producer for x in op.operands if x.producer in unready or x.producer in ready}
        if op.blocks or len(op.results) != 1 or not unready.isdisjoint(needs):
            continue
        with_sources = {op}.union(*(ready[maker] for maker in needs if maker))
        if op.kind in (ops.load, ops.gather) and can_be_repeated(survey, [op]):
            room -= size_of(op.result) * op.result.dtype.itemsize
            moved |= with_sources if room >= 0 else set()
        elif not op.kind.effect and (size_of(op.result) == 1 or op.result in survey.free):
            ready[op] = with_sources
            unready.remove(op)
    block.ops[split:] = sorted(later, key=lambda op: op not in moved)
    return bool(moved)
