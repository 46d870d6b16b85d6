"""Follows what happens to each value when a running maximum is replaced by another number.

Each value that the maximum takes is a *level*, and is thought of as moved by an amount of its own.
Another value then stays as it is, or is *shifted* by a multiple of those amounts, or is *scaled* by
the exponential of one. If `top` moves by a and `higher` by b:

    scores - higher           is shifted by -b
    exp(scores - higher)      is scaled by exp(-b)
    total * exp(top - higher) is scaled by exp(-b), if `total` was by exp(-a)
    mixed / total             stays, if both are scaled alike
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from tilec.autodiff.activity import FLAT
from tilec.autodiff.polynomials import Polynomial, as_term
from tilec.ir import dtypes, ops
from tilec.ir.analysis.flow import combiner_of, controls, reads, unstretched
from tilec.ir.core import Effect, Op, Value
from tilec.ir.passes.pieces import keeps_axes

_LOG_OF_BASE = {ops.exp: 1.0, ops.log: 1.0, ops.exp2: math.log(2), ops.log2: math.log(2)}


@dataclass(frozen=True)
class Change:
    amount: Polynomial  # In the levels, each of which stands for how far it moves.
    axes: tuple[int, ...]  # Where the value has the axes of a level that are longer than 1.
    scales: bool = False
    is_pure: bool = False  # It is made of nothing but levels and scalars.

    def is_like(self, other: Change) -> bool:
        alike = (self.axes, self.scales) == (other.axes, other.scales)
        return alike and not self.amount - other.amount


UNKNOWN = Change(Polynomial(), (-1,))


def long_axes(x: Value) -> tuple[int, ...]:
    return tuple(axis for axis, n in enumerate(x.shape) if n > 1)


class Shifts:
    """A value that stays has no entry in `changes`. No factor of a level may be in `varying`.

    If only `slightly` moved, levels change no comparison.
    """

    def __init__(self, level: Value, varying: Collection[Value], *, slightly: bool = False) -> None:
        self.varying, self.slightly = varying, slightly
        self.tolerance = 1e-15 if level.dtype is dtypes.float64 else 3e-7
        self.changes: dict[Value, Change] = {}
        self.levels: set[Value] = set()
        self.totals: set[Value] = set()  # Where one of these is zero, all that is scaled is too.
        self.rivals: dict[Value, Value] = {}  # For a level, what the one before was compared with.
        self.guards: dict[Op, Value] = {}  # Each `where` on a level of -inf, and its usual side.
        self.exponentials: list[Op] = []  # Those that are scaled.
        self.is_seen = False  # Whether a change reaches memory, or decides what runs.
        self._add_level(level)

    def _add_level(self, x: Value) -> None:
        self.levels.add(x)
        self.changes[x] = Change(Polynomial.of(x, self.tolerance), long_axes(x), is_pure=True)

    def follow(self, listed: Iterable[Op]) -> None:
        for op in listed:
            if self.changes.keys().isdisjoint(reads(op)):
                continue
            if controls(op):
                self._control(op)
            elif Effect.WRITE in op.kind.effect:
                self.is_seen = True
            elif op.kind is ops.maximum and (rival := self._rival(op)):
                self._add_level(op.result)
                self.rivals[op.result] = rival
            else:
                self._set(op.results, [self._change(op)] * len(op.results))

    def _set(self, values: Sequence[Value], changes: Sequence[Change | None]) -> None:
        for x, change in zip(values, changes, strict=True):
            if change is not None and (change is UNKNOWN or change.amount):
                self.changes[x] = change

    def _rival(self, op: Op) -> Value | None:
        pairs = (op.operands, op.operands[::-1])
        return next((y for x, y in pairs if x in self.levels and y not in self.changes), None)

    def handed_on(self, values: Sequence[Value], at: int, name: Value) -> list[Change | None]:
        """The changes of `values`, if the level that is at position `at` is called `name`."""
        own = self.changes.get(values[at], UNKNOWN)
        old = next((x for x in own.amount.values if x in self.levels), None)
        if old is None or not own.is_like(self.changes[old]):
            return [UNKNOWN] * len(values)

        def rename(change: Change | None) -> Change | None:
            if change is None or change is UNKNOWN:
                return change
            amount = change.amount.renamed(lambda x: name if x is old else x)
            return replace(change, amount=amount, is_pure=False)

        return [rename(self.changes.get(x)) for x in values]

    def _control(self, op: Op) -> None:
        """A branch or a loop may hand a level on, with what is scaled by it."""
        if op.kind is ops.if_:
            for block in op.blocks:
                self.follow(block.ops)
        sides = [b.results for b in op.blocks] if op.kind is ops.if_ else [op.rest]
        at = next((i for i, x in enumerate(sides[0]) if x in self.levels), None)
        if op.kind is not ops.if_:
            for block in op.blocks:
                self._merge(block.args[len(block.args) - len(op.rest) :], sides, at)
                self.follow(block.ops)
            sides.append(op.blocks[-1].results)
        self._merge(op.results, sides, at)
        broken = op.kind is not ops.if_ and UNKNOWN in map(self.changes.get, op.results)
        if broken or not self.changes.keys().isdisjoint(controls(op)):
            self.is_seen = True  # What was assumed of the body's arguments does not hold.
            self._set(op.results, [UNKNOWN] * len(op.results))

    def _merge(self, names: Sequence[Value], sides: list[list[Value]], at: int | None) -> None:
        if at is None:
            found = [list(map(self.changes.get, side)) for side in sides]
        else:
            found = [self.handed_on(side, at, names[at]) for side in sides]
        self._set(names, [_common(column) for column in zip(*found, strict=True)])
        if at is not None and self.changes[names[at]] is not UNKNOWN:
            self._add_level(names[at])

    def _change(self, op: Op) -> Change | None:
        kind, found = op.kind, [self.changes.get(x) for x in op.operands]
        if kind in FLAT and self.slightly:
            return None
        if kind is ops.where and (usual := self._usual_side(op)):
            self.guards[op] = usual
            return self.changes.get(usual, None if self.slightly else UNKNOWN)
        if kind.effect or UNKNOWN in found or len(op.results) != 1 or not op.result.dtype.is_float:
            return UNKNOWN
        if kind is ops.mma:
            return self._product(op, *found)
        if kind is ops.where:
            return UNKNOWN if found[0] else self._either(op.operands[1:])
        if kind is ops.maximum or kind is ops.minimum:
            return self._either(op.operands)
        if len(found) == 2 and kind.elementwise:
            return self._arithmetic(op, *found)
        return self._unary(op, found[0]) if len(found) == 1 and found[0] else UNKNOWN

    def tested(self, guard: Op) -> list[Value]:
        test = unstretched(guard["condition"]).producer
        return list(map(unstretched, test.operands)) if test else []

    def _usual_side(self, op: Op) -> Value | None:
        """Of a choice by whether a level is -inf or a total 0, as when all scores are masked."""
        test = unstretched(op["condition"]).producer
        if test is None or test.kind not in (ops.eq, ops.ne, ops.lt, ops.le):
            return None
        x, y = map(unstretched, test.operands)
        for values, least in (self.levels, -math.inf), (self.totals, 0):
            if x.constant == least and y in values and test.kind is not ops.le:
                return op["y" if test.kind is ops.eq else "x"]
            if y.constant == least and x in values and test.kind is not ops.lt:
                return op["x" if test.kind is ops.ne else "y"]
        return None

    def _either(self, values: Sequence[Value]) -> Change | None:
        """No scale changes a zero, and nothing changes an infinity."""
        scales = any(self.changes[x].scales for x in values if x in self.changes)
        fixed = (math.inf, -math.inf, 0) if scales else (math.inf, -math.inf)
        return _common([self.changes.get(x) for x in values if x.constant not in fixed])

    def _product(self, op: Op, a: Change | None, b: Change | None, acc: Change | None) -> Change:
        rank, term = len(op.result.shape), a or b
        if term is None or (a and b) or not term.scales or rank - (1 if a else 2) in term.axes:
            return UNKNOWN
        return (_common([term, acc]) if op["acc"].constant != 0 else term) or UNKNOWN

    def _arithmetic(self, op: Op, x: Change | None, y: Change | None) -> Change | None:
        kind, some = op.kind, x or y
        assert some is not None
        if x and y and (x.axes, x.scales) != (y.axes, y.scales):
            return UNKNOWN
        adds, multiplies = kind in (ops.add, ops.sub), kind in (ops.mul, ops.div)
        if adds and some.scales:
            return self._either(op.operands)
        if adds or (multiplies and some.scales):
            a, b = (z.amount if z else Polynomial() for z in (x, y))
            amount = a + b if kind in (ops.add, ops.mul) else a - b
            return replace(some, amount=amount, is_pure=bool(x and y and x.is_pure and y.is_pure))
        if not multiplies or (y and (x or kind is ops.div)):
            return UNKNOWN
        factor = as_term(op["y" if x else "x"])
        if factor is None or any(z in self.varying for z in factor.values):
            return UNKNOWN
        return replace(some, amount=some.amount * (factor if kind is ops.mul else factor.inverse()))

    def _unary(self, op: Op, x: Change) -> Change:
        kind = op.kind
        if kind in (ops.cast, ops.broadcast) or (kind in (ops.neg, ops.abs_) and x.scales):
            return x
        if kind is ops.neg:
            return replace(x, amount=-x.amount)
        if kind is ops.permute:
            return replace(x, axes=tuple(map(op.attrs["axes"].index, x.axes)))
        if kind is ops.reshape and keeps_axes(op):
            moved = dict(zip(long_axes(op["x"]), long_axes(op.result), strict=True))
            return replace(x, axes=tuple(moved[axis] for axis in x.axes))
        if kind is ops.reduce and op.attrs["axis"] not in x.axes:
            allowed = (ops.maximum, ops.minimum, *([ops.add] if x.scales else []))
            return replace(x, is_pure=False) if combiner_of(op) in allowed else UNKNOWN
        if kind in (ops.exp, ops.exp2) and not x.scales:
            self.exponentials.append(op)
            return replace(x, amount=x.amount * Polynomial.of(_LOG_OF_BASE[kind]), scales=True)
        if kind in (ops.log, ops.log2) and x.scales:
            return Change(x.amount * Polynomial.of(1 / _LOG_OF_BASE[kind]), x.axes)
        return UNKNOWN


def _common(changes: Sequence[Change | None]) -> Change | None:
    first = changes[0] if changes else None
    if first is None or first is UNKNOWN:
        return UNKNOWN if any(changes) else None
    alike = all(x is not None and x.is_like(first) for x in changes)
    return replace(first, is_pure=False) if alike else UNKNOWN
