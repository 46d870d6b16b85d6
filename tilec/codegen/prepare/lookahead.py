"""Runs a slice of a loop some iterations ahead of the rest, for whatever fetches early.

The carried values that the slice reads get a second copy, its *state*, which the loop carries too.
A `for` loop knows by its index whether a later iteration exists. A `while` loop tests its condition
on the state, and keeps the answer there.

What is replayed may mention values that were left out. They are dead: eliminate them afterwards.
"""

from collections.abc import Callable, Iterable, Sequence

from tilec.codegen.analysis.slices import LoopSlice, variables
from tilec.codegen.prepare.ops import assume_if
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, Op, Value, build_block
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType

Values = Sequence[Value]


class Replay(Rewriter):
    """Repeats the ops that make `needed`. Unless `exists`, they read and assume nothing."""

    def __init__(self, needed: set[Value], values: dict[Value, Value], exists: Value) -> None:
        super().__init__()
        self.needed, self.values, self.exists = needed, values, exists

    def visit(self, op: Op, operands: list[Value]) -> Values:
        if self.needed.isdisjoint(op.results):
            return op.results
        if op.kind.base in (ops.load, ops.gather):
            return [load_if(self.exists, op, operands)]
        if op.kind.base is ops.assume and not self.exists.constant:
            exists = build.broadcast(self.exists, op.result.shape)
            holds = exists & operands[1] if op.kind is assume_if else exists
            return [assume_if(operands[0], holds, **op.attrs)]
        return self.copy(op, operands).results


def load_if(enabled: Value, load: Op, operands: list[Value]) -> Value:
    """A load or a gather that gives only its padding unless `enabled`."""
    array, *rest = operands
    if enabled.constant or not rest:
        return load.kind(*operands, **load.attrs)
    if load.kind.base is ops.gather:
        mask = rest[0] & build.broadcast(enabled, rest[0].shape)
        return load.kind(array, mask, *rest[1:], **load.attrs)
    first = rest[0] if rest[0].dtype.is_signed else build.cast(rest[0], dtypes.int64)
    first = ops.where(enabled, first, build.full(-1, first.dtype))  # That is outside any array.
    return load.kind(array, first, *rest[1:], **load.attrs | {"check_bounds": True})


def exists_at(index: Value, distance: int, stop: Value, step: Value) -> Value:
    """Whether `index + distance * step < stop`, given `index < stop`, with no overflow."""
    left = build.cast(stop - index, dtypes.UNSIGNED[index.dtype.bitwidth])
    narrow = step.constant is not None and step.constant < 2**24 and index.dtype.bitwidth >= 32
    wide = left.dtype if narrow else dtypes.uint64
    return build.full(distance, wide) * build.cast(step, wide) < build.cast(left, wide)


# Emits the early accesses of one iteration, if that `exists`, and returns what they give.
Fetch = Callable[[Replay], Values]


class Lookahead:
    """`fetch` needs the values `wanted`, and gives tiles of these `types`."""

    def __init__(
        self, loop: Op, wanted: Iterable[Value], fetch: Fetch, types: Sequence[TileType] = ()
    ) -> None:
        self.loop, self.part = loop, LoopSlice(loop, wanted)
        self.fetch, self.types = fetch, types

    def first_state(self, outer: Rewriter, wanted: Value) -> list[Value]:
        state = [outer[self.loop.rest[i]] for i in self.part.carried]
        return state if self.loop.kind is ops.for_ else [*state, wanted]

    def before_loop(
        self, outer: Rewriter, state: Values, iteration: int, wanted: Value
    ) -> tuple[Values, Values]:
        """Fetch for one of the first iterations. Gives the next state, and what was fetched."""
        if self.loop.kind is ops.while_:
            return self._in_while(outer, state)
        start, stop = outer[self.loop["start"]], outer[self.loop["stop"]]
        return self._in_for(outer, state, start, iteration, wanted & (start < stop))

    def in_loop(
        self, outer: Rewriter, state: Values, args: Values, distance: int
    ) -> tuple[Values, Values]:
        """Likewise for the iteration `distance` after the one whose arguments are `args`."""
        if self.loop.kind is ops.while_:
            return self._in_while(outer, state)
        return self._in_for(outer, state, args[0], distance, None)

    def _in_for(
        self, outer: Rewriter, state: Values, index: Value, distance: int, runs: Value | None
    ) -> tuple[Values, Values]:
        stop, step = outer[self.loop["stop"]], outer[self.loop["step"]]
        exists = exists_at(index, distance, stop, step)
        known = outer.values | {self.loop.blocks[0].args[0]: index + step * distance}
        return self._iteration(known, state, runs & exists if runs else exists)

    def _in_while(self, outer: Rewriter, state: Values) -> tuple[Values, Values]:
        (*carried, runs), test = state, self.loop.blocks[0]

        def holds(enabled: Value) -> Values:
            return [self._replay(test, outer.values, carried, enabled)[test.results[0]]]

        if self.part.is_harmless:
            exists = runs & holds(runs)[0]
        else:
            (exists,) = build.branch(runs, lambda: holds(_true()), lambda: [runs])
        following, fetched = self._iteration(outer.values, carried, exists)
        return [*following, exists], fetched

    def _replay(
        self, block: Block, known: dict[Value, Value], carried: Values, exists: Value
    ) -> Replay:
        names = (variables(self.loop, block)[i] for i in self.part.carried)
        replay = Replay(self.part.values, known | dict(zip(names, carried, strict=True)), exists)
        replay.ops(block.ops)
        return replay

    def _iteration(
        self, known: dict[Value, Value], carried: Values, exists: Value
    ) -> tuple[Values, Values]:
        body = self.loop.blocks[-1]

        def run(enabled: Value) -> list[Value]:
            replay = self._replay(body, known, carried, enabled)
            return [*(replay[body.results[i]] for i in self.part.carried), *self.fetch(replay)]

        def skip() -> list[Value]:
            return [*carried, *(ops.undefined(type=x) for x in self.types)]

        # With no branch, copies can mingle with products. A tile's mask might narrow its load.
        if self.part.is_harmless and all(x.size == 1 for x in self.types):
            found = run(exists)
        else:
            found = build.branch(exists, lambda: run(_true()), skip)
        return found[: len(carried)], found[len(carried) :]

    def rebuild(
        self,
        outer: Rewriter,
        operands: Values,
        extra: Values,
        iteration: Callable[[Values, Values], Values],
    ) -> list[Value]:
        """The loop, also carrying `extra`. `iteration` takes the body's own arguments and those."""
        *tests, body = self.loop.blocks
        count, types = len(body.args), [x.type for x in (*body.args, *extra)]
        blocks = [build_block(types, lambda *xs: outer.inline(tests[0], xs[:count])) for _ in tests]
        blocks.append(build_block(types, lambda *xs: iteration(xs[:count], xs[count:])))
        new = self.loop.kind.emit(*operands, *extra, blocks=blocks)
        return new.results[: len(self.loop.results)]


def _true() -> Value:
    return build.full(True, dtypes.bool_)
