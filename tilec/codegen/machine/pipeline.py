"""Makes a ring's copies run ahead in the warps that read it.

With S slots, a prologue starts the first S - 1 trips. Each trip then waits for its own slot, and
refills the one that the trip before it read. So one barrier per trip serves both.

    for trip in range(S - 1): fetch(trip)
    for i in range(n): wait; fetch(i + S - 1); compute(i)
    drain
"""

from collections.abc import Sequence

from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.ops import Ring
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import Flow, nested
from tilec.ir.core import Block, Builder, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter


def pipeline_in_line(kernel: Kernel) -> Kernel:
    return _Pipeliner().run(kernel)


class _Fetch:
    """The part of a loop's body that a ring's copies need, to be run for another trip."""

    def __init__(self, body: Block, ring: Ring) -> None:
        self.body, self.ring = body, ring
        self.copies = [
            x for x in body.ops if x.kind is machine.ring_copy and x.attrs["ring"] is ring
        ]
        flow = Flow(body)
        flow.inputs.update({x: [y] for x, y in zip(body.args[1:], body.results, strict=True)})
        needed = flow.sources(x for copy in self.copies for x in copy.operands)
        self.ops = [op for op in body.ops if not needed.isdisjoint(op.results)]
        # The carried values that it reads get a second copy, which runs ahead too.
        self.carried = [i for i, x in enumerate(body.args[1:]) if x in needed]
        inner = [x for op in self.ops for x in nested(op)]
        self.is_harmless = not any(
            x.kind.effect or x.kind in (ops.list_item, ops.while_) for x in inner
        )

    def emit(
        self, outer: Rewriter, index: Value, exists: Value, carried: Sequence[Value]
    ) -> list[Value]:
        def fetch(enabled: Value) -> list[Value]:
            trip = _Cloner()
            trip.values = outer.values | {self.body.args[0]: index}
            trip.values.update(
                (self.body.args[1 + i], x) for i, x in zip(self.carried, carried, strict=True)
            )
            trip.ops(self.ops)
            for copy in self.copies:
                trip.clone(copy, [enabled, *(trip[x] for x in copy.operands[1:])])
            return [trip[self.body.results[i]] for i in self.carried]

        if self.is_harmless:  # Masks keep the trip one basic block, so copies overlap products.
            following = fetch(exists)
        else:
            always = build.full(True, dtypes.bool_)
            following = build.branch(exists, lambda: fetch(always), lambda: carried)
        machine.ring_commit.emit(ring=self.ring, tma_bytes=0)  # Even an empty group counts.
        return following


class _Cloner(Rewriter):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return self.clone(op, operands).results


def _runs_ahead(op: Op) -> bool:
    return "ring" in op.attrs and op.attrs["ring"].slots > 1


def _trip_exists(index: Value, distance: Value, stop: Value, step: Value) -> Value:
    """Whether `index + distance * step < stop`, given `index < stop`, with no overflow."""
    left = build.cast(stop - index, dtypes.UNSIGNED[index.dtype.bitwidth])
    narrow = step.constant is not None and step.constant < 1 << 24 and index.dtype.bitwidth >= 32
    wide = left.dtype if narrow else dtypes.uint64
    return build.cast(distance, wide) * build.cast(step, wide) < build.cast(left, wide)


class _Pipeliner(Rewriter):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if _runs_ahead(op) and op.kind in (*machine.FILLING, machine.ring_wait):
            return []
        rings = (
            [x.attrs["ring"] for x in op.blocks[0].ops if _runs_ahead(x)]
            if op.kind is ops.for_
            else []
        )
        return self._loop(op, operands, rings[0]) if rings else self.clone(op, operands).results

    def _loop(self, op: Op, operands: list[Value], ring: Ring) -> list[Value]:
        (start, stop, step, *first), body = operands, op.blocks[0]
        fetch, count = _Fetch(body, ring), len(first)
        # The prologue goes before the waits for the loop's other operands, to load beside them.
        emitted, waits = Builder.current().block.ops, []
        while emitted and emitted[-1].kind is machine.ring_wait:
            waits.append(emitted.pop())
        distance, nonempty = build.full(ring.slots - 1, start.dtype), start < stop

        def trip(index: Value, *carried: Value) -> list[Value]:
            machine.ring_wait.emit(ring=ring)
            exists = _trip_exists(index, distance, stop, step)
            following = fetch.emit(self, index + distance * step, exists, carried[count:])
            return [*self.inline(body, [index, *carried[:count]]), *following]

        machine.ring_open.emit(ring=ring)
        ahead = [first[i] for i in fetch.carried]
        for early in (build.full(n, start.dtype) for n in range(ring.slots - 1)):
            exists = nonempty & _trip_exists(start, early, stop, step)
            ahead = fetch.emit(self, start + early * step, exists, ahead)
        emitted += reversed(waits)
        block = build_block([x.type for x in (start, *first, *ahead)], trip)
        results = ops.for_.emit(start, stop, step, *first, *ahead, blocks=[block]).results
        machine.ring_drain.emit(ring=ring)
        return results[:count]
