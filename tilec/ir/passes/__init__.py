"""Target-free passes. Each is a function from kernel to kernel that leaves its input as it was."""

from collections.abc import Callable

from tilec.ir.core import Kernel
from tilec.ir.passes.cse import merge_common_ops
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.fold import fold
from tilec.ir.passes.hoist import hoist_invariants
from tilec.ir.passes.split_loops import split_masked_loops
from tilec.ir.passes.waiting import acquire_while_waiting

PASSES: list[Callable[[Kernel], Kernel]] = [
    fold,
    acquire_while_waiting,  # Before such a loop is found to be dead.
    eliminate_dead_code,  # Folding leaves much behind, and the rest run faster without it.
    hoist_invariants,
    merge_common_ops,  # After hoisting, which brings the ops of sibling loops together.
    split_masked_loops,  # Last, as it must see what is invariant and what is equal.
]


def tidy(kernel: Kernel) -> Kernel:
    """The passes that only remove and move work, for after a rewrite."""
    return merge_common_ops(hoist_invariants(eliminate_dead_code(fold(kernel))))


def optimise(kernel: Kernel) -> Kernel:
    for step in PASSES:
        kernel = step(kernel)
    return kernel
