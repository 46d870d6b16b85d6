"""Leaves it to TMA to round float32 operands to tfloat32, so that no thread has to touch them.

    mma(cast(load(a)), ...)    becomes    mma(load(a) {rounds}, ...)

A tensor map of type TFLOAT32 rounds to nearest even as it copies, as the cast does. No other copy
can, so a kernel in this form has only the schedules in which TMA makes all such loads.
"""

from collections.abc import Sequence

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import VIEWS
from tilec.ir import dtypes, ops
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.rewrite import Rewriter


def round_in_copies(info: KernelInfo) -> Kernel | None:
    """None if it has no such operand."""
    # A host that makes its own tensor maps gives them the array's type.
    if not info.target.has("rounding copies") or info.options.plain_grid:
        return None
    loads = {op for op in info.accesses if op.kind is ops.load and _only_feeds_products(info, op)}
    casts = {cast for op in loads for cast in info.real_users(op.result)}
    return _Rounder(loads, casts).run(info.kernel) if casts else None


def _only_feeds_products(info: KernelInfo, load: Op) -> bool:
    casts = info.real_users(load.result)
    return (
        load.result.dtype is dtypes.float32
        and bool(casts)
        and all(
            cast.kind is ops.cast
            and cast.result.dtype is dtypes.tfloat32
            and cast.attrs["rounding"] in (None, "rn")
            and all(user.kind is ops.mma for user in info.real_users(cast.result))
            for cast in casts
        )
    )


class _Rounder(Rewriter):
    def __init__(self, loads: set[Op], casts: set[Op]) -> None:
        super().__init__()
        self.loads, self.casts = loads, casts

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.loads:
            return ops.load.emit(*operands, **op.attrs, rounds=True).results
        if op in self.casts:
            return operands
        return (self.copy if op.kind in VIEWS else self.clone)(op, operands).results
