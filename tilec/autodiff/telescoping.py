"""Turns sums that follow a running maximum into plain sums, which are reversed with no tape.

    higher = maximum(top, max(scores))
    total = total * exp(top - higher) + sum(exp(scores - higher))

Where `shifts` proves that the maximum may be any number at all, its final value can serve in every
trip. The factor is then 1, so the loop's stand-in is `total += sum(exp(scores - final))`.

If nothing after the loop depends on that number either, as in `mixed / total`, the maximum has no
gradient. Otherwise the loop notes the trip in which it last rose.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from tilec.autodiff.activity import Activity
from tilec.autodiff.carrying import carry_more
from tilec.autodiff.polynomials import Polynomial, as_term
from tilec.autodiff.replay import Replay
from tilec.autodiff.shifts import UNKNOWN, Change, Shifts
from tilec.autodiff.standins import frozen, reroute
from tilec.ir import build, ops
from tilec.ir.analysis.flow import Flow, combiner_of, nested, reachable, unstretched
from tilec.ir.core import Kernel, Op, OpDef, Value, build_block
from tilec.ir.rewrite import Rewriter


@dataclass
class _Running:
    """A loop with a running maximum, which is its variable number `at`."""

    loop: Op
    at: int
    sums: dict[int, Change]  # The variables that are scaled by it.
    shifts: Shifts
    decays: list[Op]  # The exponentials that take a sum from one level to another.
    is_seen: bool = False  # Whether the maximum has a gradient.

    @property
    def rises_once(self) -> bool:
        """Whether each trip takes one maximum, outside any branch."""
        (body,) = self.loop.blocks
        return self.shifts.levels == {body.args[1 + self.at], body.results[self.at]}

    @property
    def rate(self) -> Polynomial:
        """The logarithm of a sum's scale, for each unit by which the maximum moves."""
        level = Polynomial.of(self.loop.blocks[0].args[1 + self.at])
        return next(iter(self.sums.values())).amount * level.inverse()


def telescope(kernel: Kernel, activity: Activity) -> Kernel:
    flow, runs = Flow(kernel.body), dict[Op, list[_Running]]()  # By the last of their loops.
    for op in flow.ops:
        is_free = op.kind is ops.for_ and runs.keys().isdisjoint(flow.around(op))
        if is_free and (found := _find(op, activity)):
            before = op.rest[found.at].producer
            goes_on = before in runs and _goes_on(runs[before][-1], found, flow)
            runs[op] = [*runs.pop(before), found] if before and goes_on else [found]
    for last, run in list(runs.items()):
        is_seen = _is_seen(run, flow)
        for found in run:
            found.is_seen = is_seen
        if is_seen and not all(found.rises_once for found in run):
            del runs[last]
    return _Telescoper(runs, flow).run(kernel) if runs else kernel


def _find(loop: Op, activity: Activity) -> _Running | None:
    (body,) = loop.blocks
    if not any(op.kind in (ops.exp, ops.exp2) for op in body.walk()):
        return None
    inside = {x for op in nested(loop) for b in op.blocks for x in b.args}
    inside |= {x for op in body.walk() for x in op.results}
    for at, top in enumerate(body.args[1:]):
        found = _prove(loop, at, inside) if top in activity and top.dtype.is_float else None
        if found and (not found.shifts.guards or _guards_only_zeros(found, activity)):
            return found
    return None


def _prove(loop: Op, at: int, inside: set[Value]) -> _Running | None:
    """Assume that whatever a decay multiplies is scaled to match, and see that it stays so."""
    (body,) = loop.blocks
    args, top = body.args[1:], body.args[1 + at]
    probe = Shifts(top, inside)
    probe.follow(body.ops)
    decays = [op for op in probe.exponentials if _is_decay(probe, op, top)]
    if not decays:
        return None
    own = probe.changes[decays[0].result]
    earlier = min(own.amount.values & probe.levels, key=list(probe.changes).index)
    terms = [(p, a) for p, a in own.amount.terms.items() if (earlier, 1) in p]
    amount = -Polynomial(terms, probe.tolerance).renamed(lambda x: top if x is earlier else x)
    sums = {}
    for i, (x, result) in enumerate(zip(args, body.results, strict=True)):
        if i != at and result in probe.changes:
            if (axes := _axes(x, probe)) is None:
                return None
            sums[i] = Change(amount, axes, scales=True)
    shifts = Shifts(top, inside)
    shifts.changes.update((args[i], change) for i, change in sums.items())
    shifts.follow(body.ops)
    after = shifts.handed_on(body.results, at, top)
    for x, change in zip(args, after, strict=True):
        expected = shifts.changes.get(x)
        if change is UNKNOWN or (change is None) != (expected is None):
            return None
        if change and expected and not change.is_like(expected):
            return None
    if not sums or len(amount.terms) != 1:
        return None
    decays = [op for op in shifts.exponentials if _is_decay(shifts, op, top)]
    return _Running(loop, at, sums, shifts, decays)


def _is_decay(shifts: Shifts, op: Op, top: Value) -> bool:
    """Whether an exponential is 1 when all levels are the same."""
    change = shifts.changes[op.result]
    return change.is_pure and not change.amount.renamed(lambda x: top if x in shifts.levels else x)


def _axes(variable: Value, probe: Shifts) -> tuple[int, ...] | None:
    """A guess at how the maximum lies along a variable, from a scaled tile of that shape."""
    shape = getattr(variable.type, "shape", None)
    for x, change in probe.changes.items():
        if change.scales and x.shape == shape and list(change.axes) == sorted(change.axes):
            return change.axes
    return None


def _guards_only_zeros(found: _Running, activity: Activity) -> bool:
    """A trip that guards against a maximum of -inf follows other rules, so it must add nothing.

    It does not if each exponent is what the maximum was taken over, less that maximum.
    """
    shifts, starts = found.shifts, [found.loop.rest[i] for i in found.sums]

    def linear(x: Value) -> Polynomial:
        x = unstretched(x)
        op = x.producer
        if x in shifts.rivals:
            return linear(shifts.rivals[x])
        if op is None:
            return Polynomial.of(x)
        if op in shifts.guards:
            return linear(shifts.guards[op])
        if op.kind is ops.cast or (op.kind is ops.reduce and combiner_of(op) is ops.maximum):
            return linear(op.operands[0])
        if op.kind is ops.sub and x in shifts.changes:
            return linear(op["x"]) - linear(op["y"])
        for a, b in (op.operands, op.operands[::-1]) if op.kind is ops.mul else ():
            if factor := as_term(b):
                return linear(a) * factor
        return Polynomial.of(x, shifts.tolerance)

    def is_harmless(guard: Op, usual: Value) -> bool:
        change, other = shifts.changes[usual], guard["y" if usual is guard["x"] else "x"].constant
        if (
            change is UNKNOWN
            or other is None
            or change.amount.values.isdisjoint(shifts.tested(guard))
        ):
            return False
        return (
            math.isfinite(other) if change.is_pure else other == (0 if change.scales else -math.inf)
        )

    if not all(x in shifts.changes and is_harmless(op, x) for op, x in shifts.guards.items()):
        return False
    weights = (op for op in shifts.exponentials if op not in found.decays)
    is_given = any(x in activity and not (x.producer and x.producer.blocks) for x in starts)
    return not is_given and not any(linear(op["x"]) for op in weights)


def _totals(run: list[_Running], flow: Flow) -> set[Value]:
    """The results that add up all the weights that any sum is made from."""
    starts = {run[0].loop.rest[i]: run[0].loop.rest[i].constant for i in run[0].sums}
    totals = {x for x, start in starts.items() if start is not None and start >= 0}
    totals = {x for x in totals if all(start == 0 for y, start in starts.items() if y is not x)}
    for found in run:
        loop, kept = found.loop, (i for i in found.sums if _adds_all_weights(found, i, flow))
        totals = {loop.results[i] for i in kept if loop.rest[i] in totals}
    return totals


def _adds_all_weights(found: _Running, at: int, flow: Flow) -> bool:
    """Whether a sum is `total * decay + sum(weights)`, and no other sum gets round those."""
    (body,), shifts = found.loop.blocks, found.shifts
    exponentials = {op.result for op in shifts.exponentials if op not in found.decays}

    def parts(x: Value, kind: OpDef) -> list[Value]:
        return x.producer.operands if x.producer and x.producer.kind is kind else []

    def unmasked(x: Value) -> Value:
        rest = [y for y in parts(x, ops.where)[1:] if y.constant != 0] or parts(x, ops.cast)
        return unmasked(rest[0]) if len(rest) == 1 else x

    for kept, term in permutations(parts(body.results[at], ops.add), 2):
        factors = [unmasked(unstretched(x)) for x in parts(kept, ops.mul)]
        is_kept = body.args[1 + at] in factors and any(x.producer in found.decays for x in factors)
        total = unstretched(term).producer
        if is_kept and total and total.kind is ops.reduce and combiner_of(total) is ops.add:
            (weights,) = total.operands
            inputs = {x: ys for x, ys in flow.inputs.items() if x not in (weights, *body.args)}
            others = reachable((body.results[i] for i in found.sums), inputs) - {weights}
            return unmasked(weights) in exponentials and exponentials.isdisjoint(others)
    return False


def _is_seen(run: list[_Running], flow: Flow) -> bool:
    found = run[-1]
    loop, block = found.loop, flow.block_of[found.loop]
    final, later = loop.results[found.at], block.ops[block.ops.index(loop) + 1 :]
    shifts = Shifts(final, (), slightly=True)
    amount = found.rate * Polynomial.of(final)
    shifts.changes.update(
        (loop.results[i], replace(x, amount=amount)) for i, x in found.sums.items()
    )
    shifts.totals = _totals(run, flow)
    shifts.follow(later)
    return shifts.is_seen or not shifts.changes.keys().isdisjoint(block.results)


def _goes_on(first: _Running, second: _Running, flow: Flow) -> bool:
    """Whether a loop takes over the sums of another, so that one final maximum can serve both."""
    ends = {first.loop.results[i]: x.axes for i, x in first.sums.items()}
    starts = {second.loop.rest[i]: x.axes for i, x in second.sums.items()}
    top = first.loop.results[first.at]
    is_private = all(flow.users[x] == [second.loop] for x in [*ends, top])
    is_beside = flow.block_of[first.loop] is flow.block_of[second.loop]
    is_same = ends == starts and top is second.loop.rest[second.at] and not first.rate - second.rate
    return is_private and is_beside and is_same


def _unfused(found: _Running, flow: Flow) -> list[Op]:
    """The products that must not become part of an FMA once the maximum no longer reads them.

    A large score that is rounded in one loop and not in the other could be far above the maximum.
    """
    scores = flow.sources(found.shifts.rivals.values())
    return [
        op
        for op in found.loop.blocks[0].walk()
        if op.kind is ops.mul and op.result in scores and op.result.dtype.is_float
        if [user.kind for user in flow.users[op.result]] not in ([ops.add], [ops.sub])
    ]


def _rounded(op: Op, operands: list[Value]) -> Value:
    return op.kind(*operands, **op.attrs | {"rounding": op.attrs["rounding"] or "rn"})


class _Telescoper(Rewriter):
    def __init__(self, runs: dict[Op, list[_Running]], flow: Flow) -> None:
        super().__init__()
        self.unfused = {op for run in runs.values() for x in run for op in _unfused(x, flow)}
        self.runs = runs
        self.seen = {x.loop: x for run in runs.values() for x in run if x.is_seen}
        self.rises: dict[Op, Value] = {}  # The loop's index when each maximum last rose.

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.seen:
            results = self._noting_rises(self.seen[op], operands)
        elif op in self.unfused:
            results = [_rounded(op, operands)]
        else:
            results = self.clone(op, operands).results
        return self._rerouted(self.runs[op], results) if op in self.runs else results

    def _noting_rises(self, found: _Running, operands: list[Value]) -> list[Value]:
        loop, (body,) = found.loop, found.loop.blocks
        top = body.args[1 + found.at]

        def receive(own: Sequence[Value], further: Sequence[Value]) -> None:
            (self.rises[loop],) = further

        def hand_on(own: Sequence[Value]) -> list[Value]:
            has_risen = ops.ne(own[found.at], self[top])
            index = build.broadcast(self[body.args[0]], top.shape)
            return [ops.where(has_risen, index, self.rises[loop])]

        never = build.broadcast(self[loop["stop"]], top.shape)
        return carry_more(self, loop, operands, [never], receive, hand_on)

    def _rerouted(self, run: list[_Running], results: list[Value]) -> list[Value]:
        first, last = run[0], run[-1]
        final, start = frozen(results[last.at]), self[first.loop.rest[first.at]]
        known = {}
        for i, change in first.sums.items():
            x = self[first.loop.rest[i]]
            known[first.loop.rest[i]] = self._rescaled(x, first, change, start, final)
        for found in run:
            stand_in = _StandIn(found, self.unfused, final, self.rises.get(found.loop))
            stand_in.values = self.values | known
            sums = stand_in.emit()
            known = {found.loop.results[i]: sums[i] for i in (found.at, *found.sums)}
        results = list(results)
        top = reroute(final, sums[last.at]) if last.is_seen else final
        for i, change in last.sums.items():
            x = reroute(results[i], sums[i])
            results[i] = (
                reroute(x, self._rescaled(x, last, change, final, top)) if last.is_seen else x
            )
        results[last.at] = top
        return results

    def _rescaled(self, x: Value, found: _Running, change: Change, old: Value, new: Value) -> Value:
        """A sum that was taken at the level `old`, at the level `new`."""
        if x.constant == 0:
            return x
        are_infinite = ops.eq(old, new) & ops.eq(
            ops.abs_(new), build.full(math.inf, new.dtype, new.shape)
        )
        rise = ops.where(are_infinite, build.full(0, new.dtype, new.shape), new - old)
        ((powers, factor),) = found.rate.terms.items()
        for scalar, n in sorted(powers, key=lambda pair: list(self.values).index(pair[0])):
            stretched = build.broadcast(
                build.cast(build.reshape(self[scalar], ()), rise.dtype), rise.shape
            )
            for _ in range(abs(n)):
                rise = rise * stretched if n > 0 else rise / stretched
        shape = [n if axis in change.axes else 1 for axis, n in enumerate(x.shape)]
        scale = build.cast(build.reshape(ops.exp(rise * factor), shape), x.dtype)
        return x * build.broadcast(scale, x.shape)


class _StandIn(Replay):
    """The loop again, with the final maximum for every level."""

    def __init__(
        self, found: _Running, unfused: set[Op], final: Value, rises: Value | None
    ) -> None:
        super().__init__()
        self.found, self.unfused, self.final, self.rises = found, unfused, final, rises

    def __getitem__(self, old: Value) -> Value:
        return self.final if old in self.found.shifts.levels else super().__getitem__(old)

    def emit(self) -> list[Value]:
        loop, at = self.found.loop, self.found.at
        (body,) = loop.blocks

        def trip(index: Value, *variables: Value) -> list[Value]:
            results = self.inline(body, [index, *variables])
            if self.rises is not None:
                results[at] = self._maximum(index, variables[at], self.rises)
            return results

        block = build_block([x.type for x in body.args], trip)
        return ops.for_.emit(*(self[x] for x in loop.operands), blocks=[block]).results

    def _maximum(self, index: Value, top: Value, rises: Value) -> Value:
        """Only a rival that ends up as the maximum has a share of its gradient."""
        (rival,) = (self[x] for x in self.found.shifts.rivals.values())
        kept = ops.where(ops.eq(rival, self.final), (top + rival) * 0.5, top)
        return ops.where(ops.eq(build.broadcast(index, top.shape), rises), rival, kept)

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        usual = self.found.shifts.guards.get(op)
        if op in self.found.decays or (usual and unstretched(self[usual]).constant == 1):
            return [build.full(1, op.result.dtype, op.result.shape)]
        return [_rounded(op, operands)] if op in self.unfused else super().visit(op, operands)
