"""How values flow: who uses them, what they depend on, and where control flow merges them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from tilec.ir import ops
from tilec.ir.core import Block, Op, OpDef, Value

T = TypeVar("T")


def reachable(starts: Iterable[T], successors: Mapping[T, Iterable[T]]) -> set[T]:
    """`starts`, and all that follows from them."""
    found, pending = set(), list(starts)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += successors.get(item, ())
    return found


def made_by(kind: OpDef, x: Value) -> Value | None:
    """The first operand of the op that made `x`, if that op is of this kind."""
    return x.producer.operands[0] if x.producer and x.producer.kind is kind else None


def unstretched(x: Value) -> Value:
    """`x` as it was before any broadcasts and reshapes."""
    while x.producer and x.producer.kind in (ops.broadcast, ops.reshape):
        x = x.producer["x"]
    return x


def combiner_of(op: Op) -> OpDef | None:
    """The op that a reduction or a scan of one tile applies to its two arguments, if it is one."""
    (block,) = op.blocks
    if len(op.operands) == 1 and len(block.ops) == 1 and block.results == block.ops[0].results:
        return block.ops[0].kind if set(block.ops[0].operands) == set(block.args) else None
    return None


def merges(op: Op) -> Iterator[tuple[list[Value], list[Value]]]:
    """For each variable of a branch or a loop: the values that name it, and those put into it."""
    if op.kind is ops.if_:
        for i, result in enumerate(op.results):
            yield [result], [block.results[i] for block in op.blocks]
    elif op.kind in (ops.for_, ops.while_):
        for i in range(-len(op.results), 0):
            names = [op.results[i], *(block.args[i] for block in op.blocks)]
            yield names, [op.operands[i], op.blocks[-1].results[i]]


def is_loop(op: Op) -> bool:
    return op.kind in (ops.for_, ops.while_)


def nested(op: Op) -> Iterator[Op]:
    """An op, and all the ops inside it."""
    yield op
    for block in op.blocks:
        yield from block.walk()


def reads(op: Op) -> Iterator[Value]:
    """Every value that an op uses, inside its blocks too."""
    for inner in nested(op):
        yield from inner.operands
        for block in inner.blocks:
            yield from block.results


def controls(op: Op) -> list[Value]:
    """The values that decide whether, and how often, an op's blocks run."""
    if op.kind is ops.while_:
        return op.blocks[0].results
    return op.operands[:3] if op.kind in (ops.for_, ops.if_) else []


class Flow:
    """Indexes one block, with all that is nested in it."""

    def __init__(self, body: Block) -> None:
        self.ops = list(body.walk())
        # A block's results count as used by the op that owns the block.
        self.users: defaultdict[Value, list[Op]] = defaultdict(list)
        self.inputs: dict[Value, list[Value]] = {}
        self.block_of: dict[Op, Block] = dict.fromkeys(body.ops, body)
        self.parent: dict[Op, Op] = {}
        for op in self.ops:
            self._add(op)

    def _add(self, op: Op) -> None:
        used = list(op.operands)
        for block in op.blocks:
            self.block_of.update(dict.fromkeys(block.ops, block))
            self.parent.update(dict.fromkeys(block.ops, op))
            self.inputs.update(dict.fromkeys(block.args, op.operands[:3]))
            used += block.results
        for value in used:
            self.users[value].append(op)
        self.inputs.update(dict.fromkeys(op.results, used))
        for names, sources in merges(op):
            self.inputs.update(dict.fromkeys(names, sources + controls(op)))

    def around(self, op: Op) -> list[Op]:
        """The ops that enclose `op`, innermost first."""
        found = []
        while op in self.parent:
            op = self.parent[op]
            found.append(op)
        return found

    def loops_around(self, op: Op) -> list[Op]:
        return [outer for outer in self.around(op) if is_loop(outer)]

    def sources(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that they are computed from."""
        return reachable(values, self.inputs)
