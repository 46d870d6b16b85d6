"""Walks a block backwards, after replaying it, and sums the gradient of each value.

A value with no entry in the table of gradients has a gradient of zero. A branch or a loop hands
the gradients of the outer values that it uses back as further results.
"""

from collections.abc import Sequence
from functools import partial

from tilec.autodiff.activity import Activity, written_value
from tilec.autodiff.loops import Tapes, reverse_loop
from tilec.autodiff.memory import Memory, reached
from tilec.autodiff.rules import RULES, only, zeros_like
from tilec.ir import build, ops
from tilec.ir.analysis.flow import is_loop, nested, reads
from tilec.ir.core import Block, Builder, Effect, Kernel, Op, Value
from tilec.ir.rewrite import Rewriter

Gradients = dict[Value, Value]  # From a forward value to its gradient in the adjoint.


def reverse_kernel(
    kernel: Kernel, activity: Activity, memory: Memory, shadows: dict[Value, Value], tape_bytes: int
) -> Kernel:
    reverser = _Reverser(activity, memory, shadows, Tapes(tape_bytes))
    body = Block([Value(x.type) for x in kernel.body.args])
    with Builder(body):
        reverser.block(kernel.body, body.args, {})
    body.ops[:0] = reverser.tapes.allocations.ops
    return Kernel(f"{kernel.name}_adjoint", kernel.params, body)


class _Replay(Rewriter):
    """Copies what computes values, and leaves out what acts."""

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind.effect & (Effect.WRITE | Effect.OTHER):
            return [ops.undefined(type=x.type) for x in op.results]
        return self.clone(op, operands).results


class _Reverser:
    def __init__(
        self, activity: Activity, memory: Memory, shadows: dict[Value, Value], tapes: Tapes
    ) -> None:
        self.activity, self.memory, self.shadows, self.tapes = activity, memory, shadows, tapes
        self.replay = _Replay()

    def add(self, gradients: Gradients, x: Value, gradient: Value | None) -> None:
        if gradient is not None and x in self.activity:
            gradients[x] = gradients[x] + gradient if x in gradients else gradient

    def block(self, block: Block, args: Sequence[Value], gradients: Gradients) -> None:
        self.replay.inline(block, args)
        builder = Builder.current()
        outer = builder.loc
        for op in reversed(block.ops):
            builder.loc = op.loc
            if any(x in gradients for x in op.results) or any(map(self._overwrites, nested(op))):
                self._op(op, gradients)
        builder.loc = outer

    def _overwrites(self, op: Op) -> bool:
        return Effect.WRITE in op.kind.effect and op.operands[0] in self.shadows

    def _op(self, op: Op, gradients: Gradients) -> None:
        operands = [self.replay[x] for x in op.operands]
        if op.kind is ops.if_:
            self._branch(op, operands[0], gradients)
        elif is_loop(op):
            self._loop(op, gradients)
        elif Effect.WRITE in op.kind.effect:
            shadow = self.replay[self.shadows[op.operands[0]]]
            self.add(gradients, written_value(op), self.memory.take(op, operands, shadow))
        elif op.kind.effect:
            self._load(op, operands, gradients)
        else:
            found = RULES[op.kind](op, gradients[op.result], self.replay[op.result], *operands)
            for x, gradient in zip(op.operands, found, strict=True):
                self.add(gradients, x, gradient)

    def _load(self, op: Op, operands: list[Value], gradients: Gradients) -> None:
        gradient = gradients[op.result]
        if op in self.activity.loads:
            self.memory.give(op, operands, self.replay[self.shadows[op.operands[0]]], gradient)
        if op.kind is ops.gather:
            self.add(gradients, op.operands[2], only(~reached(op, operands), gradient))

    def _captured(self, op: Op) -> list[Value]:
        """The values with a gradient that an op's blocks take from outside."""
        inside = [inner for block in op.blocks for inner in block.walk()]
        own = {x for inner in inside for x in inner.results}
        own |= {x for inner in (op, *inside) for block in inner.blocks for x in block.args}
        used = [x for inner in inside for x in reads(inner)]
        used += [x for block in op.blocks for x in block.results]
        return [x for x in dict.fromkeys(used) if x in self.activity and x not in own]

    def _branch(self, op: Op, condition: Value, gradients: Gradients) -> None:
        captured = self._captured(op)

        def side(block: Block) -> list[Value]:
            inner = {x: gradients[x] for x in captured if x in gradients}
            for x, result in zip(block.results, op.results, strict=True):
                self.add(inner, x, gradients.get(result))
            self.block(block, (), inner)
            return _gradients_of(captured, inner)

        results = build.branch(condition, *(partial(side, block) for block in op.blocks))
        gradients.update(zip(captured, results, strict=True))

    def _loop(self, op: Op, gradients: Gradients) -> None:
        body, captured = op.blocks[-1], self._captured(op)
        channels = [
            i
            for i in range(-len(op.results), 0)
            if op.results[i] in self.activity or body.args[i] in self.activity
        ]

        def trip(args: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
            inner = dict(zip(captured, carried[len(channels) :], strict=True))
            for i, gradient in zip(channels, carried, strict=False):
                self.add(inner, body.results[i], gradient)
            self.block(body, args, inner)
            return _gradients_of([*(body.args[i] for i in channels), *captured], inner)

        last = _gradients_of([*(op.results[i] for i in channels), *captured], gradients)
        first = reverse_loop(op, self.replay, last, trip, self.tapes)
        gradients.update(zip(captured, first[len(channels) :], strict=True))
        for i, gradient in zip(channels, first, strict=False):
            self.add(gradients, op.operands[i], gradient)


def _gradients_of(values: Sequence[Value], gradients: Gradients) -> list[Value]:
    return [gradients.get(x) or zeros_like(x) for x in values]
