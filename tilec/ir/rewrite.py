"""Copying IR while changing it: the driver under every pass.

A pass overrides `visit`, which is handed each op with its operands already translated, and
returns the values that stand for the op's results. The input kernel is left as it was.
"""

from collections.abc import Sequence

from tilec.ir.core import Block, Builder, Kernel, Op, Value


def twin(op: Op, operands: list[Value], blocks: list[Block]) -> Op:
    """An op like `op`, with results of the same types, that is in no block yet."""
    new = Op(op.kind, operands, op.attrs.copy(), blocks, op.loc)
    new.results = [Value(x.type, new) for x in op.results]
    return new


class Rewriter:
    def __init__(self) -> None:
        self.values: dict[Value, Value] = {}

    def __getitem__(self, old: Value) -> Value:
        """The translation of a value; one defined outside the copied code stands for itself."""
        return self.values.get(old, old)

    def run(self, kernel: Kernel) -> Kernel:
        return Kernel(kernel.name, kernel.params, self.block(kernel.body))

    def block(self, old: Block) -> Block:
        new = Block([Value(x.type) for x in old.args])
        with Builder(new):
            new.results = self.inline(old, new.args)
        return new

    def inline(self, old: Block, args: Sequence[Value]) -> list[Value]:
        """Copy a block's ops into the block being built, and return its results."""
        self.values.update(zip(old.args, args, strict=True))
        self.ops(old.ops)
        return [self[x] for x in old.results]

    def ops(self, ops: Sequence[Op]) -> None:
        builder = Builder.current()
        outer = builder.loc
        for op in ops:
            builder.loc = op.loc
            results = self.visit(op, [self[x] for x in op.operands])
            self.values.update(zip(op.results, results, strict=True))
        builder.loc = outer

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return self.copy(op, operands).results

    def clone(self, op: Op, operands: list[Value]) -> Op:
        """A quicker `copy`, for a pass that changes no type."""
        new = twin(op, operands, [self.block(b) for b in op.blocks])
        Builder.current().block.ops.append(new)
        return new

    def copy(self, op: Op, operands: list[Value]) -> Op:
        return op.kind.emit(*operands, blocks=[self.block(b) for b in op.blocks], **op.attrs)
