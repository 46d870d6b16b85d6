"""Runs the trips of a loop in reverse, in fixed memory for any number of trips.

If a reversed trip reads nothing that the loop carries, as in a sum or a matrix product, nothing is
stored. Otherwise the trips are taken in segments, last first: replay up to the segment, write its
carried values to a *tape* in scratch memory, and reverse it. With n trips and room for K, that
replays about n * n / 2K trips. No update is ever undone by dividing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilec.autodiff.footprints import increment
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import Flow, controls
from tilec.ir.core import Block, Builder, Effect, Op, Value, build_block
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType

MAX_SEGMENT = 4096
COUNT = TileType(dtypes.int32)

# From the arguments of the loop's body and the gradients after a trip, to the gradients before it.
Trip = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


@dataclass
class Tapes:
    limit_bytes: int  # For one loop.
    allocations: Block = field(default_factory=Block)

    def segment(self, values: Sequence[Value]) -> int:
        """How many trips' worth of `values` fit. Arrays cannot be stored at all."""
        if not all(isinstance(x.type, TileType) for x in values):
            return 1
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in values)
        return max(min(self.limit_bytes // size, MAX_SEGMENT), 1)

    def allocate(self, like: Value, length: int) -> Value:
        with Builder(self.allocations):
            return ops.scratch(dtype=like.dtype, shape=(length, *like.shape))


def reverse_loop(
    op: Op, replay: Rewriter, gradients: Sequence[Value], trip: Trip, tapes: Tapes
) -> Sequence[Value]:
    """Apply `trip` to `gradients` for each trip of the loop, last first."""
    loop = _Loop(op, replay)
    count, carried = loop.count(), len(loop.initial)
    types = [COUNT, *(x.type for x in (*loop.initial, *gradients))]
    template = build_block(types, lambda t, *xs: trip(loop.args(t, xs[:carried]), xs[carried:]))
    sources = _needs(template)
    needed = [i for i in range(carried) if template.args[1 + i] in sources]

    def undo(t: Value, state: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        return Rewriter().inline(template, [t, *state, *later])

    if not needed:
        return _backwards(count, gradients, lambda t, later: undo(t, loop.initial, later))
    length = tapes.segment([loop.initial[i] for i in needed])
    if length == 1:
        return _backwards(count, gradients, lambda t, later: undo(t, loop.state_at(t), later))
    length = min(length, loop.known_count() or length)
    tape = {i: tapes.allocate(loop.initial[i], length) for i in needed}

    def segment(number: Value, later: Sequence[Value]) -> Sequence[Value]:
        start = number * length
        size = ops.minimum(count - start, build.full(length))

        def record(slot: Value, *state: Value) -> list[Value]:
            for i, array in tape.items():
                _put(array, slot, state[i])
            return loop.advance(start + slot, *state)

        def play(slot: Value, later: Sequence[Value]) -> list[Value]:
            state = [_get(tape[i], slot, x) if i in tape else x for i, x in enumerate(loop.initial)]
            return undo(start + slot, state, later)

        build.loop(build.full(0), size, loop.state_at(start), record)
        return _backwards(size, later, play)

    return _backwards(ops.cdiv(count, build.full(length)), gradients, segment)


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
            start, stop, step = self.bounds
            if start.constant != 0:  # The distance may not fit in the index's own type.
                start, stop, step = (build.cast(x, dtypes.int64) for x in self.bounds)
            trips = ops.cdiv(ops.maximum(stop, start) - start, step)
            return build.cast(trips, COUNT.dtype)
        (test, body), types = self.op.blocks, [COUNT, *(x.type for x in self.initial)]
        blocks = [
            build_block(types, lambda n, *state: self.replay.inline(test, state)),
            build_block(types, lambda n, *state: [n + 1, *self.replay.inline(body, state)]),
        ]
        return ops.while_.emit(build.full(0), *self.initial, blocks=blocks).results[0]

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

    def state_at(self, t: Value) -> list[Value]:
        return build.loop(build.full(0), t, self.initial, self.advance)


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


def _put(tape: Value, slot: Value, x: Value) -> None:
    shape, index = (1, *x.shape), [slot, *(build.full(0) for _ in x.shape)]
    ops.store.emit(tape, build.reshape(x, shape), *index, steps=shape, check_bounds=False)


def _get(tape: Value, slot: Value, like: Value) -> Value:
    shape, index = (1, *like.shape), [slot, *(build.full(0) for _ in like.shape)]
    row = ops.load(tape, *index, shape=shape, steps=shape, check_bounds=False)
    return build.reshape(row, like.shape)
