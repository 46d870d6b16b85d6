"""Finds the *sums* of a kernel: runs of products in which each only adds to the one before.

In `for k in range(n): acc = mma(a, b, acc)` nothing looks at `acc` until the loop has ended, so it
need not be in registers until then. With `acc = mma(a, b, acc * decay)` it need not either, if
it can be *rescaled* where it lies.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.slices import variables
from tilec.ir import dtypes, ops
from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Block, Op, Value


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


@dataclass(eq=False)
class RescaledSum(Sum):
    """Its steps may also be branches, and products with a factor for each row or column."""

    start: Value = field(kw_only=True)
    factors: dict[Op, Value] = field(kw_only=True)  # By the op that applies each.


def rescaled_sums(info: KernelInfo, products: Collection[Op]) -> list[RescaledSum]:
    """Those that a loop rescales. Each is followed back from its total, outer ones first."""
    found, taken, flow = [], set[Value](), info.flow
    lasts = (op for op in reversed(flow.ops) if op in products or op.kind in (ops.for_, ops.if_))
    for last in sorted(lasts, key=lambda op: len(flow.around(op))):
        for total in (x for x in last.results if x not in taken):
            trail = _Trail(info, products)
            start, steps = trail.back(total, flow.block_of[last], is_total=True)
            if any(len(flow.loops_around(x)) > len(flow.loops_around(last)) for x in trail.factors):
                own = sorted(trail.found, key=info.position.__getitem__)
                parts = steps, own, trail.values[::-1]
                found.append(RescaledSum(steps[0], 0, *parts, start=start, factors=trail.factors))
                taken.update(trail.values)
    return found


class _Trail:
    """What a sum has passed through, latest first."""

    def __init__(self, info: KernelInfo, products: Collection[Op]) -> None:
        self.info, self.products = info, products
        self.values: list[Value] = []
        self.found: list[Op] = []
        self.factors: dict[Op, Value] = {}
        self.uses = Counter[Value]()

    def back(self, value: Value, block: Block, *, is_total: bool = False) -> tuple[Value, list[Op]]:
        """The earliest value that the ops of `block` lead back to, with those ops in order."""
        steps: list[Op] = []
        while (op := value.producer) and self.info.flow.block_of[op] is block:
            step = _Trail(self.info, self.products)
            is_private = self._is_private(value) or (is_total and not steps)
            if not is_private or (earlier := step.through(op, value)) is None:
                break
            self.values += [value, *step.values]
            self.found += step.found
            self.factors |= step.factors
            self.uses += step.uses
            value, steps = earlier, [op, *steps]
        return value, steps

    def _is_private(self, value: Value) -> bool:
        return self.uses[value] == len(self.info.flow.users[value])

    def through(self, op: Op, result: Value) -> Value | None:
        """What `op` makes `result` of, if it only adds products and applies factors."""
        i = op.results.index(result)
        if op.kind in (ops.for_, ops.if_):
            self.uses.update(block.results[i] for block in op.blocks)
            earlier, *others = {self.back(block.results[i], block)[0] for block in op.blocks}
            if others or not self.found:
                return None
            if op.kind is ops.if_:
                return earlier
            if earlier is not op.blocks[0].args[1 + i] or not self._is_private(earlier):
                return None
            self.values.append(earlier)
            earlier = op.rest[i]
        elif op in self.products:
            self.found.append(op)
            earlier = op["acc"]
        elif op.kind is ops.mul and result.dtype is dtypes.float32 and not any(op.attrs.values()):
            earlier, factor = sorted(op.operands, key=_is_broadcast)
            if not _is_broadcast(factor):
                return None
            self.factors[op] = factor
        else:
            return None
        self.uses[earlier] += 1
        return earlier


def _is_broadcast(x: Value) -> bool:
    return x.constant is not None or bool(x.producer and x.producer.kind is ops.broadcast)
