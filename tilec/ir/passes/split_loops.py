"""Splits a loop of matrix products where its mask starts to cut, so that earlier trips have none.

    for j in range(n):                          for j in range(split): use(s)
        use(where(j * 64 + iota < k, s, 0))     for j in range(split, n): use(where(...))

`split` is computed at run time. Tile arithmetic wraps, so a side of a comparison is known only
modulo 2**32; the first loop takes only trips in which neither side leaves the range of int32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilec.ir import ops
from tilec.ir.analysis.affine import REARRANGE, Affine, Forms, affine_forms
from tilec.ir.build import cast, full
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.dtypes import bool_, int32, int64
from tilec.ir.passes.cse import merge_common_ops
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.fold import fold
from tilec.ir.rewrite import Rewriter

_MOST_NESTING = 8
_LARGEST = int32.limits[1]


def split_masked_loops(kernel: Kernel) -> Kernel:
    """Expects invariants to have been hoisted."""
    masked = [op for op in kernel.body.walk() if op.kind is ops.for_ and _holds_masked_mma(op)]
    if not masked:
        return kernel
    forms, plans = affine_forms(kernel.body), dict[Op, list[_Guard]]()
    for loop in reversed(masked):  # Inner loops first: no code is doubled twice.
        if plans.keys().isdisjoint(loop.blocks[0].walk()) and (guards := _guards(loop, forms)):
            plans[loop] = guards
    if not plans:
        return kernel
    return merge_common_ops(eliminate_dead_code(fold(_Splitter(plans).run(kernel))))


def _holds_masked_mma(loop: Op) -> bool:
    body = loop.blocks[0]
    masked = any(op.kind is ops.where or op.kind is ops.if_ for op in body.ops)
    return masked and any(op.kind is ops.mma for op in body.walk())


@dataclass(frozen=True)
class _Guard:
    """`comparison` is `value` throughout while low + gap <= high, and the index closes that gap."""

    comparison: Value
    value: bool
    low: Affine
    high: Affine
    gap: int
    rate: int  # How far the sides approach as the index grows by 1.


def _guards(loop: Op, forms: Forms) -> list[_Guard]:
    """The comparisons that, once fixed, remove whole masks or branches from the loop's body."""
    body, found = loop.blocks[0], list[_Guard]()
    index = body.args[0]
    varying = {*body.args[1:], *(x for op in body.ops for x in op.results)}
    start = forms.of(loop["start"])

    def compare(op: Op, value: bool) -> list[_Guard] | None:
        low, high = (forms.of(x) for x in (op.operands if value else op.operands[::-1]))
        if not (low and high and start) or not varying.isdisjoint(low.terms | high.terms):
            return None
        rise, fall = low.terms.get(index, 0), -high.terms.get(index, 0)
        if min(rise, fall) < 0 or rise + fall == 0:
            return None
        guard = _Guard(op.result, value, low, high, (op.kind is ops.lt) == value, rise + fall)
        slack = high + low * -1 + (Affine({index: 1}) + start * -1) * guard.rate
        too_few_trips = not slack.terms and slack.least - guard.gap < guard.rate
        return None if too_few_trips else [guard]

    def decide(condition: Value, value: bool, depth: int = 0) -> list[_Guard] | None:
        op = condition.producer
        if op is None or depth > _MOST_NESTING:
            return None
        if op.kind is ops.lt or op.kind is ops.le:
            return compare(op, value)
        if op.kind in REARRANGE or op.kind is ops.not_:
            return decide(op["x"], value != (op.kind is ops.not_), depth + 1)
        if op.kind is ops.and_ or op.kind is ops.or_:
            left, right = (decide(x, value, depth + 1) for x in op.operands)
            if (op.kind is ops.and_) == value:
                return left and right and left + right
            return left or right
        return None

    for op in body.ops:
        options = (decide(op["condition"], value) for value in _useful_values(op))
        found += next(filter(None, options), [])
    return found


def _useful_values(op: Op) -> list[bool]:
    """The values of an op's condition for which a loop of its own is worth having."""
    if op.kind is ops.where:  # Few trips will be masked off altogether.
        sides = zip((True, False), (op["x"], op["y"]), strict=True)
        return [value for value, chosen in sides if chosen.constant is None]
    return [True, False] if op.kind is ops.if_ else []


class _Splitter(Rewriter):
    def __init__(self, plans: dict[Op, list[_Guard]]) -> None:
        super().__init__()
        self.plans = plans
        self.fixed: dict[Value, bool] = {}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.results and op.results[0] in self.fixed:
            return [full(self.fixed[op.result], bool_, op.result.shape)]
        if op not in self.plans:
            return self.clone(op, operands).results
        start, stop, step = (cast(x, int64) for x in operands[:3])
        span = stop - start
        for guard in self.plans[op]:
            span = ops.minimum(span, self.span(guard, op))
        whole_steps = ops.cdiv(ops.maximum(span, full(0, int64)), step) * step
        split = cast(ops.minimum(start + whole_steps, stop), int32)
        self.fixed = {guard.comparison: guard.value for guard in self.plans[op]}
        carried = self.clone(op, [operands[0], split, *operands[2:]]).results
        self.fixed = {}
        return self.clone(op, [split, *operands[1:3], *carried]).results

    def span(self, guard: _Guard, loop: Op) -> Value:
        """For how many values of the index, from the first on, the guard holds."""

        def first(side: Affine) -> Value:
            total = full(side.least)
            for x, factor in side.terms.items():
                total += self[loop["start"] if x is loop.blocks[0].args[0] else x] * factor
            return cast(total, int64)

        # The low side only rises and the high side only falls, so while they are in order, both
        # stay between the least value of the one and the greatest of the other at the first trip.
        low, high = first(guard.low), first(guard.high)
        span = (high - low - (guard.low.width + guard.gap)) // guard.rate + 1
        if not guard.high.width:
            return span
        return ops.where(high <= _LARGEST - guard.high.width, span, full(0, int64))
