"""Walks a block backwards, after replaying it, and sums the gradient of each value.

A value with no entry in the table of gradients has a gradient of zero. A branch or a loop hands
the gradients of the outer values that it uses back as further results.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from tilec.autodiff.accesses import reached
from tilec.autodiff.activity import Activity, written_value
from tilec.autodiff.chained_products import chained_gradient
from tilec.autodiff.claims import Claims
from tilec.autodiff.derivatives import NARROW
from tilec.autodiff.loops import reverse_loop
from tilec.autodiff.memory import Memory
from tilec.autodiff.numbers import Number, Scaled, convert, nonzero, only, plus, widest
from tilec.autodiff.ranges import Ranges
from tilec.autodiff.recording import record
from tilec.autodiff.replay import Replay
from tilec.autodiff.rules import RULES, SUMS, pull_back
from tilec.autodiff.shadows import Shadows
from tilec.autodiff.standins import reroute
from tilec.autodiff.tapes import Tapes
from tilec.autodiff.twins import Twins
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Block, Builder, Effect, Kernel, Op, Value
from tilec.ir.types import TileType

Gradients = dict[Value, Number]  # From a forward value to its gradient in the adjoint.


class Reverser:
    def __init__(
        self, activity: Activity, memory: Memory, shadows: Shadows, claims: Claims, tapes: Tapes
    ) -> None:
        self.activity, self.memory, self.shadows, self.tapes = activity, memory, shadows, tapes
        self.claims, self.replay = claims, Replay()
        self.ranges, self.twins = Ranges(activity), Twins()
        self.chains = self.ranges.chains
        self.outer: dict[Op, list[Value]] = {}  # What the blocks of an op take from outside.
        self.overwriting: set[Op] = set()  # The ops that write an array with a shadow, or hold one.

    def run(self, kernel: Kernel) -> Kernel:
        self.survey(kernel.body)
        body = Block([Value(x.type) for x in kernel.body.args])
        with Builder(body):
            self.replay = record(kernel, body.args, self.activity.recorded, self.tapes)
            self.block(kernel.body, body.args, {})
        body.ops[:0] = self.tapes.allocations.ops
        return Kernel(f"{kernel.name}_adjoint", kernel.params, body)

    def survey(self, block: Block) -> list[Value]:
        """Fill in `outer` and `overwriting`, and return what the block takes from outside."""
        used, own = list(block.results), set(block.args)
        for op in block.ops:
            self.outer[op] = list(dict.fromkeys(x for b in op.blocks for x in self.survey(b)))
            writes = Effect.WRITE in op.kind.effect and op["array"] in self.shadows
            if writes or any(not self.overwriting.isdisjoint(b.ops) for b in op.blocks):
                self.overwriting.add(op)
            used += [*op.operands, *self.outer[op]]
            own.update(op.results)
        return [x for x in used if x not in own]

    def add(self, gradients: Gradients, x: Value, gradient: Number | None) -> None:
        if gradient is not None and x in self.activity:
            if isinstance(gradient, Value) or not self.ranges.is_scaled(x):
                gradient = convert(gradient, self.ranges.dtype(x))
            gradients[x] = plus(gradients[x], gradient) if x in gradients else gradient

    def block(self, block: Block, args: Sequence[Value], gradients: Gradients) -> None:
        builder = Builder.current()
        outer = builder.loc
        self.replay.values.update(zip(block.args, args, strict=True))
        used = {x for op in block.ops for x in (*op.operands, *self.outer[op])}
        for op in block.ops:
            # Otherwise each link of a chain of `elif` would copy all the links after it.
            is_idle = used.isdisjoint(op.results)
            if (op.kind is ops.if_ or is_loop(op)) and is_idle:
                continue
            self.replay.ops([op])
            is_single = len(op.results) == 1 and not op.kind.effect
            has_twin = is_single and op.kind is not reroute and op.result not in self.chains.narrow
            if has_twin and op.result in self.activity:
                builder.loc = op.loc
                self.twins.add(builder.block.ops[-1])
        for op in reversed(block.ops):
            builder.loc = op.loc
            if any(x in gradients for x in op.results) or op in self.overwriting:
                self._op(op, gradients)
        builder.loc = outer

    def _op(self, op: Op, gradients: Gradients) -> None:
        operands = [self.replay[x] for x in op.operands]
        if op.kind is ops.if_:
            self._branch(op, operands[0], gradients)
        elif is_loop(op):
            self._loop(op, gradients)
        elif Effect.WRITE in op.kind.effect:
            self._store(op, operands, gradients)
        elif op.kind.effect:
            self._load(op, operands, gradients)
        elif op.kind is reroute:
            self.add(gradients, op["stand_in"], gradients[op.result])
        elif op in self.chains.products:
            self._chained_product(op, gradients)
        else:
            self._compute(op, operands, gradients)

    def _compute(self, op: Op, operands: list[Value], gradients: Gradients) -> None:
        g, out = gradients[op.result], self.replay[op.result]
        if op.kind in NARROW and self.chains.is_narrow(op):
            assert isinstance(g, Value)
            for x, narrow in zip(op.operands, NARROW[op.kind](g, out, *operands), strict=True):
                self.add(gradients, x, only(nonzero(g), narrow))
            return
        is_one_step = op.kind in (ops.mul, *SUMS) and self.ranges.wide.isdisjoint(op.operands)
        if out.dtype is dtypes.float64 and op.kind not in RULES and not is_one_step:
            g = Scaled.of(g)
        for dtype in dict.fromkeys(self.ranges.dtype(x) for x in op.operands if x in self.activity):
            wide = g if isinstance(g, Scaled) else convert(g, widest(g.dtype, dtype))
            found = pull_back(op, wide, out, operands, self.twins)
            for x, gradient in zip(op.operands, found, strict=True):
                if x in self.activity and self.ranges.dtype(x) is dtype:
                    self.add(gradients, x, gradient)

    def _chained_product(self, op: Op, gradients: Gradients) -> None:
        """A gradient that is bound for memory comes first and leaves at once, to free registers."""
        g, paths = gradients[op.result], {name: self.chains.way_in(op, name) for name in "ab"}
        assert isinstance(g, Value)
        for name in sorted("ab", key=lambda name: not paths[name]):
            other = self.replay[op["b" if name == "a" else "a"]]
            self.add(gradients, op[name], chained_gradient(self.chains, op, name, g, other))
            for step in paths[name]:
                self._op(step, gradients)
                del gradients[step.result]
        self.add(gradients, op["acc"], g)

    def _store(self, op: Op, operands: list[Value], gradients: Gradients) -> None:
        array, won = op["array"], None
        if op in self.claims.stores:
            won = self.claims.won(op, operands, self.replay[self.claims.arrays[array]])
        gradient = self.memory.take(op, operands, self.replay[self.shadows[array]], won)
        self.add(gradients, written_value(op), gradient)

    def _load(self, op: Op, operands: list[Value], gradients: Gradients) -> None:
        gradient = convert(gradients[op.result], self.ranges.dtype(op.result))
        if op in self.activity.loads:
            self.memory.give(op, operands, self.replay[self.shadows[op["array"]]], gradient)
        if op.kind is ops.gather:
            self.add(gradients, op["padding"], only(~reached(op, operands), gradient))

    def _captured(self, op: Op) -> list[Value]:
        return [x for x in self.outer[op] if x in self.activity]

    def _branch(self, op: Op, condition: Value, gradients: Gradients) -> None:
        captured = self._captured(op)
        bundle = _Bundle(self.ranges, [[x] for x in captured])

        def side(block: Block) -> list[Value]:
            inner = {x: gradients[x] for x in captured if x in gradients}
            for x, result in zip(block.results, op.results, strict=True):
                self.add(inner, x, gradients.get(result))
            self.block(block, (), inner)
            return bundle.pack(map(inner.get, captured))

        results = build.branch(condition, *(partial(side, block) for block in op.blocks))
        gradients.update(zip(captured, bundle.unpack(results), strict=True))

    def _loop(self, op: Op, gradients: Gradients) -> None:
        body, captured = op.blocks[-1], self._captured(op)
        channels = [
            i
            for i in range(-len(op.results), 0)
            if op.results[i] in self.activity or body.args[i] in self.activity
        ]
        variables = [[op.results[i], body.args[i]] for i in channels]
        bundle = _Bundle(self.ranges, [*variables, *([x] for x in captured)])

        def carry(names: Sequence[Value], gradients: Gradients) -> list[Value]:
            return bundle.pack(map(gradients.get, [*(names[i] for i in channels), *captured]))

        def receive(names: Sequence[Value], carried: Sequence[Value], into: Gradients) -> None:
            found = bundle.unpack(carried)
            into.update(zip(captured, found[len(channels) :], strict=True))
            for i, gradient in zip(channels, found, strict=False):
                self.add(into, names[i], gradient)

        def trip(args: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
            inner: Gradients = {}
            receive(body.results, carried, inner)
            self.block(body, args, inner)
            return carry(body.args, inner)

        first = reverse_loop(op, self.replay, carry(op.results, gradients), trip, self.tapes)
        receive(op.operands, first, gradients)


class _Bundle:
    """Gradients as the plain values that a branch or a loop hands on.

    Each entry of `names` has the forward values whose gradients pass through one place.
    """

    def __init__(self, ranges: Ranges, names: Sequence[Sequence[Value]]) -> None:
        self.types = [TileType(ranges.dtype(*xs), xs[0].shape) for xs in names]
        self.are_scaled = [any(map(ranges.is_scaled, xs)) for xs in names]

    def pack(self, gradients: Iterable[Number | None]) -> list[Value]:
        values = []
        for x, type, is_scaled in zip(gradients, self.types, self.are_scaled, strict=True):
            x = x or build.full(0, type.dtype, type.shape)
            if is_scaled:
                x = Scaled.of(x)
                values += [x.digits, x.exponent]
            else:
                values.append(convert(x, type.dtype))
        return values

    def unpack(self, values: Sequence[Value]) -> list[Number]:
        rest = iter(values)
        return [Scaled(next(rest), next(rest)) if two else next(rest) for two in self.are_scaled]
