"""Runs the trips of a loop in reverse, in fixed memory for any number of trips.

If a reversed trip reads nothing that the loop carries, as in a sum or a matrix product, nothing is
stored. Otherwise the carried values are kept at *checkpoints*, a stack in scratch memory, and each
trip's are recomputed from the checkpoint before it. If all trips fit, each has its own. If not,
they are spaced by Griewank's binomial rule: with s checkpoints, C(s + r, s) trips are reversed
while none is replayed more than r times. No update is ever undone by dividing.
"""

from collections.abc import Callable, Sequence

from tilec.autodiff.footprints import increment
from tilec.autodiff.tapes import MAX_CHECKPOINTS, Tapes, get, put
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import Flow, controls
from tilec.ir.core import Block, Effect, Op, Value, build_block
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType

COUNT = TileType(dtypes.int32)

# From the arguments of the loop's body and the gradients after a trip, to the gradients before it.
Trip = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def reverse_loop(
    op: Op, replay: Rewriter, gradients: Sequence[Value], trip: Trip, tapes: Tapes
) -> Sequence[Value]:
    """Apply `trip` to `gradients` for each trip of the loop, last first."""
    loop = _Loop(op, replay)
    count, carried = loop.count(), len(loop.initial)
    types = [COUNT, *(x.type for x in (*loop.initial, *gradients))]
    template = build_block(types, lambda t, *xs: trip(loop.args(t, xs[:carried]), xs[carried:]))
    sources = _needs(template)
    needed = loop.closure([i for i in range(carried) if template.args[1 + i] in sources])

    def undo(t: Value, kept: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        return Rewriter().inline(template, [t, *state(kept), *later])

    def state(kept: Sequence[Value]) -> list[Value]:
        known = dict(zip(needed, kept, strict=True))
        return [known.get(i, x) for i, x in enumerate(loop.initial)]

    def advance(t: Value, *kept: Value) -> list[Value]:
        after = loop.advance(t, *state(kept))
        return [after[i] for i in needed]

    if not needed:
        return _backwards(count, gradients, lambda t, later: undo(t, [], later))
    first = [loop.initial[i] for i in needed]
    room = min(tapes.checkpoints(first), loop.known_count() or MAX_CHECKPOINTS)
    stack = _Stack(tapes, [build.full(0), *first], room)

    def step(t: Value, carried: Sequence[Value]) -> list[Value]:
        handle, later = carried[: len(stack.start)], carried[len(stack.start) :]
        handle, kept = stack.reach(t, handle, advance)
        return [*handle, *undo(t, kept, later)]

    return _backwards(count, [*stack.start, *gradients], step)[len(stack.start) :]


class _Stack:
    """Checkpoints, each a trip's number followed by the values that the trip starts with.

    Code carries a *handle*: the number of the top checkpoint and, as arrays cannot be stored, every
    checkpoint's arrays, from the top down.
    """

    def __init__(self, tapes: Tapes, first: list[Value], room: int) -> None:
        self.first, self.room = first, room
        self.tapes = {
            i: tapes.allocate(x, room) for i, x in enumerate(first) if isinstance(x.type, TileType)
        }
        self.arrays = [i for i in range(len(first)) if i not in self.tapes]
        self.start = [build.full(0), *[first[i] for i in self.arrays] * room]
        self._write(self.start[0], first)

    def _write(self, top: Value, entry: Sequence[Value]) -> None:
        for i, tape in self.tapes.items():
            put(tape, top, entry[i])

    def _push(self, handle: Sequence[Value], entry: Sequence[Value]) -> list[Value]:
        top, *arrays = handle
        self._write(top + 1, entry)
        return [top + 1, *(entry[i] for i in self.arrays), *arrays][: len(handle)]

    def _pop(self, handle: Sequence[Value]) -> list[Value]:
        top, *arrays = handle
        return [top - 1, *arrays[len(self.arrays) :], *arrays[: len(self.arrays)]]

    def _peek(self, handle: Sequence[Value]) -> list[Value]:
        arrays = iter(handle[1:])
        return [
            get(self.tapes[i], handle[0], x) if i in self.tapes else next(arrays)
            for i, x in enumerate(self.first)
        ]

    def reach(
        self, t: Value, handle: Sequence[Value], advance: Callable[..., Sequence[Value]]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """The handle with checkpoints only before trip `t`, and the values that `t` starts with."""
        entry, size = self._peek(handle), len(self.first)
        handle = build.branch(ops.eq(entry[0], t), lambda: self._pop(handle), lambda: handle)

        def leap(*carried: Value) -> list[Value]:
            (at, *values), handle = carried[:size], carried[size:]
            stop = at + _stride(t - at + 1, self.room - handle[0])
            entry = [stop, *build.loop(at, stop, values, advance)]
            return entry + build.branch(stop < t, lambda: self._push(handle, entry), lambda: handle)

        found = build.repeat_while([*entry, *handle], lambda at, *_: at < t, leap)
        return found[size:], found[1:size]


def _stride(trips: Value, checkpoints: Value) -> Value:
    """How far to go before the next checkpoint. `checkpoints` counts the top one and the free."""
    n, s = (build.cast(x, dtypes.int64) for x in (trips, checkpoints))

    def repeat(r: Value, older: Value, old: Value, reach: Value) -> list[Value]:
        return [r + 1, old, reach, reach * (s + r + 1) // (r + 1)]

    # C(s + r, s) for the least r that reaches n, and for the two before it.
    zero, one = build.full(0, dtypes.int64), build.full(1, dtypes.int64)
    _, older, old, reach = build.repeat_while(
        [one, zero, one, s + 1], lambda *xs: xs[-1] < n, repeat
    )
    return build.cast(ops.maximum(ops.maximum(older, n - (reach - old)), one), trips.dtype)


class _Loop:
    """A forward loop, seen as trips that are numbered from zero."""

    def __init__(self, op: Op, replay: Rewriter) -> None:
        self.op, self.replay = op, replay
        operands, first = [replay[x] for x in op.operands], len(op.operands) - len(op.results)
        self.bounds, self.initial = operands[:first], operands[first:]

    def known_count(self) -> int | None:
        bounds = [x.constant for x in self.bounds]
        return len(range(*bounds)) if bounds and None not in bounds and bounds[2] > 0 else None

    def count(self) -> Value:
        if self.bounds:
            return trip_count(*self.bounds)
        test, body = self.op.blocks
        return build.repeat_while(
            [build.full(0), *self.initial],
            lambda n, *state: self.replay.inline(test, state)[0],
            lambda n, *state: [n + 1, *self.replay.inline(body, state)],
        )[0]

    def closure(self, channels: list[int]) -> list[int]:
        """These carried values, and those that it takes to recompute them."""
        if not channels:
            return []
        body = build_block([COUNT, *(x.type for x in self.initial)], self.advance)
        flow, args = Flow(body), body.args[1:]
        flow.inputs.update((x, [y]) for x, y in zip(args, body.results, strict=True))
        sources = flow.sources(args[i] for i in channels)
        return [i for i, x in enumerate(args) if x in sources]

    def args(self, t: Value, state: Sequence[Value]) -> list[Value]:
        """The body's arguments in trip `t`. Counters follow from `t`, and so need no tape."""

        def trips(like: Value) -> Value:
            return build.broadcast(build.cast(t, like.dtype), like.shape)

        args = list(state)
        for i in range(-len(args), 0):
            if step := increment(self.op, i):
                moved = trips(args[i]) * abs(step)
                args[i] = self.initial[i] + moved if step > 0 else self.initial[i] - moved
        if self.bounds:
            start, _, stride = self.bounds
            args.insert(0, start + trips(start) * stride)
        return args

    def advance(self, t: Value, *state: Value) -> list[Value]:
        return self.replay.inline(self.op.blocks[-1], self.args(t, state))


def trip_count(start: Value, stop: Value, step: Value) -> Value:
    if start.constant != 0:  # The distance may not fit in the index's own type.
        start, stop, step = (build.cast(x, dtypes.int64) for x in (start, stop, step))
    return build.cast(ops.cdiv(ops.maximum(stop, start) - start, step), COUNT.dtype)


def _needs(block: Block) -> set[Value]:
    """The values that a block's results and writes depend on."""
    flow, wanted = Flow(block), list(block.results)
    for op in flow.ops:
        if Effect.WRITE in op.kind.effect:
            wanted += [*op.operands, *(x for outer in flow.around(op) for x in controls(outer))]
    return flow.sources(wanted)


def _backwards(
    count: Value,
    carried: Sequence[Value],
    body: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    return build.loop(build.full(0), count, carried, lambda i, *xs: body(count - 1 - i, xs))
