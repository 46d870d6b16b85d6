"""Makes a pipeline's copies run ahead in the warps that read it.

With S stages, a prologue starts the first S - 1 fills. Each fill is then waited for in its turn,
and the stage of the one before it is refilled. So one barrier serves both.

    for i in range(S - 1): fetch(i)
    for i in range(n): wait; fetch(i + S - 1); compute(i)

An iteration may have several fills, and so may code that is no loop: `i` counts them all.
A fetch for an iteration that does not exist copies nothing. In a loop over output tiles, the next
tile's prologue moves up to the end of this tile's loop, so that its copies run in the epilogue.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from tilec.codegen.analysis.order import holds_loads_back
from tilec.codegen.analysis.slices import LoopSlice
from tilec.codegen.machine import ops as machine
from tilec.codegen.prepare.lookahead import Lookahead, Replay, Values, exists_at
from tilec.codegen.schedule.schedule import Pipeline
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import Flow, is_loop, nested
from tilec.ir.core import Block, Builder, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter


def fetch_ahead(kernel: Kernel) -> Kernel:
    return _Prefetcher(Arrays(kernel)).run(kernel)


def _fills(block: Sequence[Op], pipeline: Pipeline) -> list[list[Op]]:
    """The copies of each."""
    fills: list[list[Op]] = []
    for op in (op for op in block if op.attrs.get("pipeline") is pipeline):
        if op.kind is machine.acquire:
            fills.append([])
        elif op.kind in machine.COPIES:
            fills[-1].append(op)
    return fills


def _copy(copies: list[Op], iteration: Replay) -> Values:
    for copy in copies:
        iteration.clone(copy, [iteration.exists, *(iteration[x] for x in copy.operands[1:])])
    return []


class _Fetch:
    """A loop's copies into one pipeline, for other iterations. Each fill has a state of its own."""

    def __init__(self, loop: Op, pipeline: Pipeline) -> None:
        self.loop, self.body, self.pipeline = loop, loop.blocks[-1], pipeline
        fills = _fills(self.body.ops, pipeline)
        self.copies = [op for copies in fills for op in copies]
        self.fills = [
            Lookahead(loop, (x for op in copies for x in op.operands), partial(_copy, copies))
            for copies in fills
        ]

    def prologue(self, outer: Rewriter, wanted: Value) -> list[Values]:
        states: list[Values] = [fill.first_state(outer, wanted) for fill in self.fills]
        for number in range(self.pipeline.stages - 1):
            iteration, i = divmod(number, len(self.fills))
            states[i], _ = self.fills[i].before_loop(outer, states[i], iteration, wanted)
            # An empty group counts too.
            machine.commit.emit(pipeline=self.pipeline, in_prologue=True)
        return states


def _regrouped(values: Values, like: list[Values]) -> list[Values]:
    rest = iter(values)
    return [list(islice(rest, len(group))) for group in like]


def _inside(loop: Op) -> set[Value]:
    args = {x for op in nested(loop) for block in op.blocks for x in block.args}
    return args.union(*(op.results for op in nested(loop)))


def _runs_ahead(op: Op) -> bool:
    return "pipeline" in op.attrs and op.attrs["pipeline"].protocol == "groups"


def _fetch_of(op: Op) -> _Fetch | None:
    found = next(filter(_runs_ahead, op.blocks[-1].ops), None) if is_loop(op) else None
    return _Fetch(op, found.attrs["pipeline"]) if found else None


class _Prefetcher(Rewriter):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.arrays = arrays
        # For a loop whose prologue has run: its states, and what starts the next prologue.
        self.started: dict[Op, tuple[list[Values], Callable[[], None]]] = {}
        # For each pipeline that is open: what follows each of its releases that are yet to come.
        self.steps: dict[Pipeline, Iterator[Callable[[], object]]] = {}

    def ops(self, block: Sequence[Op]) -> None:
        starts = (i for i, op in enumerate(block) if _runs_ahead(op))
        first = next(
            (i for i in starts if block[i].attrs["pipeline"] not in self.steps), len(block)
        )
        super().ops(block[:first])
        if block[first:]:
            self._unrolled(block[first:], block[first].attrs["pipeline"])

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if _runs_ahead(op) and op.kind in (*machine.FILLING, machine.wait):
            return []
        if _runs_ahead(op) and op.kind is machine.release:
            self.clone(op, operands)
            next(self.steps[op.attrs["pipeline"]], lambda: None)()
            return []
        if fetch := _fetch_of(op):
            return self._with_pipeline(fetch, operands)
        body = op.blocks[0].ops if op.kind is ops.for_ else []
        inner = list(filter(None, map(_fetch_of, body)))
        if len(inner) == 1 and not any(map(holds_loads_back, nested(op))):
            part = LoopSlice(
                op, {x for f in inner[0].fills for x in f.part.values} - _inside(inner[0].loop)
            )
            is_pure = part.is_harmless and not any(x.kind.effect for x in part.ops)
            if is_pure and not part.carried and not self._reads_stores(inner[0]):
                return self._over_tiles(op, operands, inner[0], part)
        return self.clone(op, operands).results

    def _reads_stores(self, fetch: _Fetch) -> bool:
        """Whether the copies may read what the kernel has written before their loop."""
        return any(self.arrays.is_written(copy["array"]) for copy in fetch.copies)

    def _unrolled(self, block: Sequence[Op], pipeline: Pipeline) -> None:
        """For ops that are no loop's body, from the first that uses a pipeline."""
        fills, ahead = _fills(block, pipeline), pipeline.stages - 1
        flow, always = Flow(Block(ops=list(block))), build.full(True, dtypes.bool_)
        position = {op: i for i, op in enumerate(block)}

        def fetch(number: int) -> None:
            for copies in fills[number : number + 1]:
                needed = flow.sources(x for op in copies for x in op.operands)
                makers = {x.producer for x in needed if x not in self.values}
                early = Replay(needed, self.values.copy(), always)
                early.ops(sorted((op for op in makers if op), key=position.__getitem__))
                _copy(copies, early)
            machine.commit.emit(pipeline=pipeline, in_prologue=number < ahead)

        def step(number: int) -> None:
            if number == len(fills):
                machine.close.emit(pipeline=pipeline)
                return
            machine.wait.emit(pipeline=pipeline, pending=ahead - 1)
            fetch(number + ahead)

        machine.open_.emit(pipeline=pipeline, fresh=True)
        for number in range(ahead):
            fetch(number)
        self.steps[pipeline] = (partial(step, number + 1) for number in range(len(fills)))
        step(0)
        self.ops(block)

    def _with_pipeline(self, fetch: _Fetch, operands: list[Value]) -> list[Value]:
        pipeline = fetch.pipeline
        first, finish = self.started.get(fetch.loop) or self._open(fetch)

        def iteration(args: Values, carried: Values) -> Values:
            states = _regrouped(carried, first)

            def step(number: int) -> None:
                distance, i = divmod(number + pipeline.stages - 1, len(states))
                machine.wait.emit(pipeline=pipeline, pending=pipeline.stages - 2)
                states[i], _ = fetch.fills[i].in_loop(self, states[i], args, distance)
                machine.commit.emit(pipeline=pipeline, in_prologue=False)

            self.steps[pipeline] = (partial(step, number) for number in range(1, len(states)))
            step(0)
            return [*self.inline(fetch.body, args), *chain(*states)]

        results = fetch.fills[0].rebuild(self, operands, list(chain(*first)), iteration)
        finish()
        return results

    def _open(
        self, fetch: _Fetch, wanted: Value | None = None, outer: Rewriter | None = None
    ) -> tuple[list[Values], Callable[[], None]]:
        # The prologue goes before the waits for the loop's other operands, to load beside them.
        emitted, waits = Builder.current().block.ops, []
        for op in emitted[::-1]:
            if op.kind is machine.wait and not _runs_ahead(op):
                # Its copies join the first group.
                op.attrs["pending"] = fetch.pipeline.stages - 2
                waits.append(op)
                emitted.remove(op)
            elif op.kind not in (ops.constant, machine.view):
                break
        if self._reads_stores(fetch):
            machine.barrier.emit()
        machine.open_.emit(pipeline=fetch.pipeline, fresh=True)
        ahead = fetch.prologue(outer or self, wanted or build.full(True, dtypes.bool_))
        emitted += reversed(waits)

        def close() -> None:
            machine.close.emit(pipeline=fetch.pipeline)

        return ahead, close

    def _over_tiles(
        self, loop: Op, operands: list[Value], fetch: _Fetch, part: LoopSlice
    ) -> list[Value]:
        (start, stop, step, *first), body = operands, loop.blocks[0]

        def at(index: Value, exists: Value) -> Rewriter:
            replay = Replay(part.values, self.values | {body.args[0]: index}, exists)
            replay.ops(body.ops)
            return replay

        def tile(index: Value, *carried: Value) -> list[Value]:
            following: list[Value] = []

            def start_next() -> None:
                machine.open_.emit(pipeline=fetch.pipeline, fresh=False)
                exists = exists_at(index, 1, stop, step)
                following.extend(chain(*fetch.prologue(at(index + step, exists), exists)))

            self.started[fetch.loop] = _regrouped(carried[len(first) :], states), start_next
            return [*self.inline(body, [index, *carried[: len(first)]]), *following]

        exists = start < stop
        states, close = self._open(fetch, exists, at(start, exists))
        ahead = list(chain(*states))
        block = build_block([x.type for x in (start, *first, *ahead)], tile)
        results = ops.for_.emit(*operands, *ahead, blocks=[block]).results
        close()
        return results[: len(first)]
