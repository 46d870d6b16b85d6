"""Finds the *sums* of a kernel: runs of products in which each only adds to the one before.

In `for k in range(n): acc = mma(a, b, acc)` nothing looks at `acc` until the loop has ended, so it
need not be in registers until then.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.slices import variables
from tilec.ir import ops
from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Op, Value


@dataclass(eq=False)
class Sum:
    """Its steps are products, and loops round products, that stand in one block."""

    first: Op
    operand: int  # Of `first`: the tile to which the products are added.
    steps: list[Op] = field(default_factory=list)
    products: list[Op] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)  # All that name it, and last its total.

    @property
    def total(self) -> Value:
        return self.values[-1]


def sums_of(info: KernelInfo, products: Collection[Op]) -> list[Sum]:
    """Each of `products` is in just one."""
    found, taken = [], set[Value]()
    for op in info.flow.ops:
        for position, result in _passed_through(op, products):
            if result not in taken and _extend(
                info, products, one := Sum(op, position), op, position
            ):
                found.append(one)
                taken.update(one.values)
    return found


def _passed_through(op: Op, products: Collection[Op]) -> list[tuple[int, Value]]:
    """The operands that an op may go on summing, each with the result that it becomes."""
    if is_loop(op):
        return list(enumerate(op.results, len(op.kind.operands)))
    return [(2, op.result)] if op in products else []


def _extend(info: KernelInfo, products: Collection[Op], one: Sum, op: Op, position: int) -> bool:
    """Add the step `op` and as many after it as there are. Says whether `op` is one."""
    block = info.flow.block_of[op]
    while _step(info, products, one, op, position):
        op, *others = info.flow.users[one.total] or [op]
        if others or info.flow.block_of[op] is not block or one.total not in op.operands:
            break
        position = op.operands.index(one.total)
    return bool(one.steps)


def _step(info: KernelInfo, products: Collection[Op], one: Sum, op: Op, position: int) -> bool:
    result = dict(_passed_through(op, products)).get(position)
    if result is None:
        return False
    if op.kind is ops.mma:
        one.products.append(op)
    else:
        i, body = op.results.index(result), op.blocks[-1]
        *tested, inside = (variables(op, block)[i] for block in op.blocks)
        user, *others = info.flow.users[inside] or [op]
        if others or any(map(info.flow.users.get, tested)) or info.flow.block_of[user] is not body:
            return False
        if inside not in user.operands:
            return False
        inner = Sum(user, user.operands.index(inside))
        if not _extend(info, products, inner, user, inner.operand):
            return False
        if inner.total is not body.results[i] or info.flow.users[inner.total] != [op]:
            return False
        one.products += inner.products
        one.values += [*tested, inside, *inner.values]
    one.steps.append(op)
    one.values.append(result)
    return True
