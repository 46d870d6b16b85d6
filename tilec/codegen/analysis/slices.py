"""The part of a loop that decides some of its values. Run apart, it tells where later loads go."""

from collections.abc import Iterable

from tilec.ir import ops
from tilec.ir.analysis.flow import Flow, controls, is_loop
from tilec.ir.core import Block, Op, Value


class LoopSlice:
    """All that `wanted` depend on in any iteration, and what decides whether that one runs."""

    def __init__(self, loop: Op, wanted: Iterable[Value], flow: Flow | None = None) -> None:
        """`flow` is `of_loop(loop)`, for a caller that takes many slices."""
        flow = flow or self.of_loop(loop)
        self.values = flow.sources([*wanted, *controls(loop)])
        self.ops = [op for op in flow.ops[1:] if not self.values.isdisjoint(op.results)]
        # Positions among the loop's carried values.
        self.carried = [i for i in range(len(loop.results)) if self._has_variable(loop, i)]

    @staticmethod
    def of_loop(loop: Op) -> Flow:
        return Flow(Block(ops=[loop]))

    def _has_variable(self, loop: Op, i: int) -> bool:
        return any(block.args[i - len(loop.results)] in self.values for block in loop.blocks)

    @property
    def is_harmless(self) -> bool:
        """Whether it may run, with its loads masked, for an iteration that does not exist."""
        return not any(op.kind is ops.list_item or is_loop(op) for op in self.ops)


def variables(loop: Op, block: Block | None = None) -> list[Value]:
    """The carried values, as the loop's body or another of its blocks names them."""
    args = (block or loop.blocks[-1]).args
    return args[len(args) - len(loop.results) :]
