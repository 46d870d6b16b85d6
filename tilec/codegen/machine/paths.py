"""Follows every path through a kernel, for an analysis that has few states."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVar

from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Block, Kernel, Op

State = TypeVar("State", bound=Hashable)


def follow_paths(
    kernel: Kernel, start: State, step: Callable[[Op, State], State], *, backwards: bool = False
) -> None:
    """Call `step` for each op, with each state in which some path comes to it."""

    def through_any(blocks: list[Block], states: set[State]) -> set[State]:
        return {after for block in blocks for state in states for after in through(block, state)}

    @cache
    def through(block: Block, first: State) -> set[State]:
        states = {first}
        for op in reversed(block.ops) if backwards else block.ops:
            states = {step(op, state) for state in states}
            if is_loop(op):  # Its blocks may run in any number.
                new = states
                while new := through_any(op.blocks, new) - states:
                    states |= new
            elif op.blocks:
                states = through_any(op.blocks, states)
        return states

    through(kernel.body, start)
