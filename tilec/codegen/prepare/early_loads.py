"""Moves loads above the reductions before them, so that their latency is hidden.

A reduction across warps has a barrier, and ptxas moves nothing across one. In a layer norm, the
gain and the bias would be requested only after the row's mean and variance are known.
"""

from collections.abc import Sequence
from itertools import takewhile

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.order import holds_loads_back
from tilec.codegen.analysis.values import bytes_of, size_of
from tilec.ir import ops
from tilec.ir.analysis.flow import nested
from tilec.ir.core import Kernel, Op
from tilec.ir.rewrite import Rewriter


def load_early(info: KernelInfo) -> Kernel | None:
    """The reordered kernel, or None if nothing moves."""
    if info.products:  # They have pipelines, and no registers to spare.
        return None
    blocks = (info.kernel.body, *(block for op in info.flow.ops for block in op.blocks))
    early = {op for block in blocks for op in _movable(info, block.ops)}
    return _Reorderer(early).run(info.kernel) if early else None


def _from_first_reduction(block: Sequence[Op]) -> Sequence[Op]:
    found = (i for i, op in enumerate(block) if op.kind in (ops.reduce, ops.scan))
    return block[next(found, len(block)) :]


def _movable(info: KernelInfo, block: Sequence[Op]) -> set[Op]:
    later, moved = _from_first_reduction(block), set[Op]()
    # As many words as the reduced tile has elements, which at most doubles the registers.
    room = 4 * size_of(later[0].rest[0]) if later else 0
    # The ops that need nothing but what is there already, and hold no tile in registers.
    ready, unready = dict[Op, set[Op]](), set(later)
    for op in takewhile(lambda op: not any(map(holds_loads_back, nested(op))), later):
        needs = {x.producer for x in op.operands if x.producer in unready or x.producer in ready}
        if op.blocks or len(op.results) != 1 or not unready.isdisjoint(needs):
            continue
        with_sources = {op}.union(*(ready[maker] for maker in needs if maker))
        if op.kind in (ops.load, ops.gather) and info.reads_fixed_memory(op):
            room -= bytes_of(op.result)
            moved |= with_sources if room >= 0 else set()
        elif not op.kind.effect and (size_of(op.result) == 1 or op.result in info.rematerialised):
            ready[op] = with_sources
            unready.remove(op)
    return moved


class _Reorderer(Rewriter):
    def __init__(self, early: set[Op]) -> None:
        super().__init__()
        self.early = early

    def ops(self, block: Sequence[Op]) -> None:
        later = _from_first_reduction(block)
        super().ops(block[: len(block) - len(later)])
        super().ops(sorted(later, key=lambda op: op not in self.early))
