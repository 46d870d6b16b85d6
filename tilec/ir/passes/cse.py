"""Common subexpressions: a pure op that repeats one in scope is replaced by it."""

from collections.abc import Hashable, Sequence
from typing import Any

from tilec.ir import ops
from tilec.ir.core import Block, Kernel, Op, Value
from tilec.ir.rewrite import Rewriter
from tilec.ir.text import attribute_text


def merge_common_ops(kernel: Kernel) -> Kernel:
    return _Merger().run(kernel)


def _attributes(attrs: dict[str, Any]) -> Hashable:
    # By ==, 0.0 would be -0.0 and a NaN would be nothing.
    return frozenset(
        (name, type(value), attribute_text(value) if isinstance(value, float) else value)
        for name, value in attrs.items()
    )


class _Merger(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.known: dict[Hashable, list[Value]] = {}

    def block(self, old: Block) -> Block:
        outside = len(self.known)
        new = super().block(old)
        while len(self.known) > outside:
            self.known.popitem()
        return new

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        combines = op.kind is ops.reduce or op.kind is ops.scan
        if op.kind.effect or not op.results or (op.blocks and not combines):
            return self.clone(op, operands).results
        key = (op.kind, _attributes(op.attrs), *operands, *map(self.structure, op.blocks))
        found = self.known.get(key)
        if found is None:
            found = self.known[key] = self.clone(op, operands).results
        return found

    def structure(self, combiner: Block) -> Hashable:
        """Something that is equal for two combiners that do the same."""
        own = [*combiner.args, *(x for op in combiner.ops for x in op.results)]
        numbers = {x: i for i, x in enumerate(own)}

        def names(values: list[Value]) -> Hashable:
            return tuple(numbers.get(x, self[x]) for x in values)

        steps = [(op.kind, _attributes(op.attrs), names(op.operands)) for op in combiner.ops]
        return (*steps, names(combiner.results))
