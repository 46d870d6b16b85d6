"""Target-free passes. Each is a function from kernel to kernel that leaves its input as it was."""

from collections.abc import Callable

from tilec.ir.core import Kernel
from tilec.ir.passes.cse import merge_common_ops
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.fold import fold
from tilec.ir.passes.hoist import hoist_invariants

PASSES: list[Callable[[Kernel], Kernel]] = [
    fold,
    eliminate_dead_code,  # Folding leaves much behind, and the rest run faster without it.
    hoist_invariants,
    merge_common_ops,  # After hoisting, which brings the ops of sibling loops together.
]


def optimise(kernel: Kernel) -> Kernel:
    for step in PASSES:
        kernel = step(kernel)
    return kernel
