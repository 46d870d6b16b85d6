"""Moves each pure op out of every loop that it does not depend on.

A loop may have no trips, so an op that can fault, or that makes a promise, is `pinned`.
Nothing leaves a branch: that would add work to the other side.
"""

from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Block, Kernel, Op, Value
from tilec.ir.rewrite import twin


def hoist_invariants(kernel: Kernel) -> Kernel:
    return Kernel(kernel.name, kernel.params, _Hoister().block(kernel.body, 0))


class _Hoister:
    def __init__(self) -> None:
        self.open: list[Block] = []  # The new blocks around the current op, outermost first.
        self.values: dict[Value, Value] = {}
        self.depth: dict[Value, int] = {}

    def define(self, old: list[Value], new: list[Value], depth: int) -> None:
        for x, y in zip(old, new, strict=True):
            self.values[x], self.depth[x] = y, depth

    def block(self, old: Block, floor: int) -> Block:
        """Copy a block. Its ops may move out as far as the open block at depth `floor`."""
        new, here = Block([Value(x.type) for x in old.args]), len(self.open)
        self.open.append(new)
        self.define(old.args, new.args, here)
        for op in old.ops:
            blocks = [self.block(inner, floor if is_loop(op) else here + 1) for inner in op.blocks]
            copy = twin(op, [self.values[x] for x in op.operands], blocks)
            depth = here if floor == here else max(floor, self.least_depth(op, here))
            self.open[depth].ops.append(copy)
            self.define(op.results, copy.results, depth)
        new.results = [self.values[x] for x in old.results]
        return self.open.pop()

    def least_depth(self, op: Op, here: int) -> int:
        if op.kind.effect or op.kind.pinned:
            return here
        used = list(op.operands)
        for combiner in op.blocks:
            if any(inner.kind.pinned for inner in combiner.ops):
                return here
            used += [*combiner.results, *(x for inner in combiner.ops for x in inner.operands)]
        return max((self.depth[x] for x in used if self.depth[x] <= here), default=0)
