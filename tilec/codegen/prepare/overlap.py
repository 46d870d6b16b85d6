"""Rotates a loop of two chained products, so that the work between them overlaps the second.

In attention each iteration computes scores, turns them into weights, and multiplies those by the
values. Call that last product, with its load and its accumulator's scaling, the *tail*. Each
rotated iteration starts its own first product, then the tail of the one before, and does its
softmax while that runs:

    head(0)
    for j in range(1, n): first(j); tail(j - 1); rest of head(j)
    tail(n - 1)

The same operations meet the same values, so results do not change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.order import acquires, releases
from tilec.codegen.analysis.values import VIEWS, size_of
from tilec.codegen.layout.atoms import WGMMA
from tilec.ir import build, ops
from tilec.ir.analysis.flow import Flow, controls, reads
from tilec.ir.core import Block, Kernel, Op, Value, build_block
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.rewrite import Rewriter

# What two consumer warpgroups can hold beside a producer.
MOST_WORDS = 256 * (232 - WGMMA.spare_registers)


@dataclass
class _Rotation:
    variable: int  # Which carried value is the second product's accumulator.
    first: Op
    head: list[Op]
    tail: list[Op]
    handed_on: list[Value]  # What the tail takes from the head.


def overlap_products(info: KernelInfo) -> Kernel | None:
    """The rotated kernel, or None if no loop has this form."""
    if len(info.products) < 2:
        return None
    # Of sibling loops the shortest is the steady state. The others, such as the masked one, run too
    # few iterations to pay for a second copy of their code.
    best: dict[object, tuple[Op, _Rotation]] = {}
    for loop in sorted(_loops(info), key=lambda op: len(op.blocks[0].ops)):
        if rotation := _rotation(info, loop):
            kind = info.flow.block_of[loop], rotation.first.result.type
            best.setdefault(kind, (loop, rotation))
    return eliminate_dead_code(_Rotator(dict(best.values())).run(info.kernel)) if best else None


def _loops(info: KernelInfo) -> list[Op]:
    return [op for op in info.flow.ops if op.kind is ops.for_ and op["step"].constant == 1]


def _runs_in_the_background(info: KernelInfo, op: Op) -> bool:
    return any(atom.family.async_proxy for atom in info.atoms[op])


def _rotation(info: KernelInfo, loop: Op) -> _Rotation | None:
    body = loop.blocks[0]
    products = [op for op in body.ops if op.kind is ops.mma]
    if len(products) != 2 or any(controls(op) or acquires(op) or releases(op) for op in body.ops):
        return None
    (first, second), flow = products, Flow(body)
    held = (first.result, second.result, second["a"])
    fits = sum(info.demand.bytes(x) // 4 for x in held) <= MOST_WORDS
    chained = first.result in flow.sources([second["a"]])
    if not (fits and chained and all(_runs_in_the_background(info, op) for op in products)):
        return None
    if body.results.count(second.result) != 1 or info.flow.users[second.result] != [loop]:
        return None
    variable = body.results.index(second.result)
    scaling = _scaling(body, body.args[1 + variable], second)
    if scaling is None:
        return None
    head = [op for op in body.ops if op is not second and op not in scaling]

    # Views, rematerialised tiles and the load of B are cheaper to make late than to carry.
    tail, handed_on = {second, *scaling}, dict[Value, None]()
    loaded = {x.producer for x in info.feeding(second["b"])}
    pending = [
        x for op in (*scaling, second) for x in op.operands if x is not body.args[1 + variable]
    ]
    for x in pending:
        maker = x.producer
        if maker in tail or (x not in body.args and maker not in flow.block_of):
            continue
        for_b = maker and maker in loaded and not maker.blocks and size_of(x) > 1
        late = maker and for_b and info.can_be_repeated([maker])
        if maker and (late or maker.kind in VIEWS or x in info.rematerialised):
            tail.add(maker)
            pending += maker.operands
        else:
            handed_on[x] = None
    return _Rotation(variable, first, head, [op for op in body.ops if op in tail], list(handed_on))


def _scaling(body: Block, acc: Value, product: Op) -> list[Op] | None:
    """The elementwise ops that lead from `acc` into `product`, if nothing else depends on it."""
    reached, found = {acc}, []
    for op in body.ops:
        if op is not product and not reached.isdisjoint(reads(op)):
            if not op.kind.elementwise:
                return None
            reached.add(op.result)
            found.append(op)
    return found if reached.isdisjoint([*body.results, product["a"], product["b"]]) else None


class _Rotator(Rewriter):
    def __init__(self, rotations: dict[Op, _Rotation]) -> None:
        super().__init__()
        self.rotations = rotations

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.rotations:
            return self.clone(op, operands).results
        return build.branch(
            operands[0] < operands[1], lambda: self._rotated(op, operands), lambda: operands[3:]
        )

    def _rotated(self, loop: Op, operands: list[Value]) -> list[Value]:
        rotation, body = self.rotations[loop], loop.blocks[0]
        (start, stop, step, *carried), variable = operands, rotation.variable
        split, count = rotation.head.index(rotation.first) + 1, len(carried)

        read_in_head = {x for op in rotation.head for x in reads(op)}

        def is_weights(op: Op) -> bool:
            return op.kind is ops.cast and op.result in set(rotation.handed_on) - read_in_head

        def tail(state: Sequence[Value]) -> Value:
            earlier = Rewriter()
            earlier.values = self.values | dict(zip(rotation.handed_on, state[count:], strict=True))
            earlier.values[body.args[1 + variable]] = state[variable]
            earlier.ops(rotation.tail)
            return earlier[body.results[variable]]

        def iteration(index: Value, *state: Value) -> list[Value]:
            self.values.update(zip(body.args, (index, *state), strict=False))
            self.ops(rotation.head[:split])
            acc = tail(state) if len(state) > count else state[variable]
            # The weights are narrowed last, into the registers that the tail reads until it ends.
            last = [op for op in rotation.head[split:] if is_weights(op)]
            self.ops([op for op in rotation.head[split:] if op not in last] + last)
            following = [acc if i == variable else self[x] for i, x in enumerate(body.results)]
            return [*following, *(self[x] for x in rotation.handed_on)]

        state = iteration(start, *carried)
        block = build_block([x.type for x in (start, *state)], iteration)
        state = ops.for_.emit(start + 1, stop, step, *state, blocks=[block]).results
        return [tail(state) if i == variable else x for i, x in enumerate(state[:count])]
