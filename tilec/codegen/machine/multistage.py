"""Makes a pipeline's copies run ahead in the warps that read it.

With S stages, a prologue starts the first S - 1 iterations. Each iteration then waits for its own
stage, and refills the one that the iteration before it read. So one barrier serves both.

    for i in range(S - 1): fetch(i)
    for i in range(n): wait; fetch(i + S - 1); compute(i)

A fetch for an iteration that does not exist copies nothing. In a loop over output tiles, the next
tile's prologue moves up to the end of this tile's loop, so that its copies run in the epilogue.
"""

from collections.abc import Callable, Sequence

from tilec.codegen.analysis.order import holds_loads_back
from tilec.codegen.analysis.slices import LoopSlice
from tilec.codegen.machine import ops as machine
from tilec.codegen.prepare.lookahead import Lookahead, Replay, Values, exists_at
from tilec.codegen.schedule.schedule import Pipeline
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import is_loop, nested
from tilec.ir.core import Builder, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter


def fetch_ahead(kernel: Kernel) -> Kernel:
    return _Prefetcher(Arrays(kernel)).run(kernel)


class _Fetch:
    """A loop's copies into one pipeline, for another iteration."""

    def __init__(self, loop: Op, pipeline: Pipeline) -> None:
        self.loop, self.body, self.pipeline = loop, loop.blocks[-1], pipeline
        copies = (op for op in self.body.ops if op.kind in machine.COPIES)
        self.copies = [op for op in copies if op.attrs["pipeline"] is pipeline]
        self.ahead = Lookahead(loop, (x for op in self.copies for x in op.operands), self._copy)

    def _copy(self, iteration: Replay) -> Values:
        for copy in self.copies:
            iteration.clone(copy, [iteration.exists, *(iteration[x] for x in copy.operands[1:])])
        return []

    def prologue(self, outer: Rewriter, wanted: Value) -> Values:
        state: Values = self.ahead.first_state(outer, wanted)
        for iteration in range(self.pipeline.stages - 1):
            state, _ = self.ahead.before_loop(outer, state, iteration, wanted)
            # An empty group counts too.
            machine.commit.emit(pipeline=self.pipeline, in_prologue=True)
        return state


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
        # For a loop whose prologue has run: its state, and what starts the next prologue.
        self.started: dict[Op, tuple[Sequence[Value], Callable[[], None]]] = {}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if _runs_ahead(op) and op.kind in (*machine.FILLING, machine.wait):
            return []
        if fetch := _fetch_of(op):
            return self._with_pipeline(fetch, operands)
        body = op.blocks[0].ops if op.kind is ops.for_ else []
        inner = list(filter(None, map(_fetch_of, body)))
        if len(inner) == 1 and not any(map(holds_loads_back, nested(op))):
            part = LoopSlice(op, inner[0].ahead.part.values - _inside(inner[0].loop))
            is_pure = part.is_harmless and not any(x.kind.effect for x in part.ops)
            if is_pure and not part.carried and not self._reads_stores(inner[0]):
                return self._over_tiles(op, operands, inner[0], part)
        return self.clone(op, operands).results

    def _reads_stores(self, fetch: _Fetch) -> bool:
        """Whether the copies may read what the kernel has written before their loop."""
        return any(self.arrays.is_written(copy["array"]) for copy in fetch.copies)

    def _with_pipeline(self, fetch: _Fetch, operands: list[Value]) -> list[Value]:
        pipeline = fetch.pipeline

        def iteration(args: Values, state: Values) -> Values:
            machine.wait.emit(pipeline=pipeline, pending=pipeline.stages - 2)
            following, _ = fetch.ahead.in_loop(self, state, args, pipeline.stages - 1)
            machine.commit.emit(pipeline=pipeline, in_prologue=False)
            return [*self.inline(fetch.body, args), *following]

        state, finish = self.started.get(fetch.loop) or self._open(fetch)
        results = fetch.ahead.rebuild(self, operands, state, iteration)
        finish()
        return results

    def _open(
        self, fetch: _Fetch, wanted: Value | None = None, outer: Rewriter | None = None
    ) -> tuple[Sequence[Value], Callable[[], None]]:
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
                following.extend(fetch.prologue(at(index + step, exists), exists))

            self.started[fetch.loop] = carried[len(first) :], start_next
            return [*self.inline(body, [index, *carried[: len(first)]]), *following]

        exists = start < stop
        ahead, close = self._open(fetch, exists, at(start, exists))
        block = build_block([x.type for x in (start, *first, *ahead)], tile)
        results = ops.for_.emit(*operands, *ahead, blocks=[block]).results
        close()
        return results[: len(first)]
