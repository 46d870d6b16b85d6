"""Joins a product whose only use is a sum with that sum, where the language allows it.

An elementwise product becomes an FMA, unless either op names its rounding mode. A matrix product
takes the sum as its accumulator only for integers: a float accumulator would round every term.

An FMA changes how results round, so it is decided once, on the kernel as written. Later steps
compute some values more than once, and every copy must come out the same: a softmax in which one
use of `x * scale` were fused and the other not could subtract a maximum that is too small.
"""

from collections.abc import Iterator, Sequence

from tilec.codegen.analysis.values import is_float8
from tilec.codegen.prepare.ops import summed_mul
from tilec.ir import ops
from tilec.ir.analysis.flow import Flow
from tilec.ir.core import Kernel, Op, OpDef, Value
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.rewrite import Rewriter


def fuse_products(kernel: Kernel) -> Kernel:
    return eliminate_dead_code(_Fuser(Flow(kernel.body)).run(kernel))


def sums_of_products(kernel: Kernel) -> list[Op]:
    """The ops such as `acc + a @ b`, which `mma` would do in half the registers."""
    flow, found = Flow(kernel.body), []
    for op in flow.ops:
        for term in op.operands if op.kind is ops.add and op.result.dtype.is_float else ():
            while len(flow.users[term]) == 1 and term.producer and term.producer.kind is ops.cast:
                term = term.producer["x"]
            product = term.producer
            if product and product.kind is ops.mma and len(flow.users[term]) == 1:
                a, _, start, *_ = product.operands
                if start.constant == 0 and not is_float8(a):  # Those restart in any case.
                    found.append(op)
    return found


def _may_fuse(op: Op) -> bool:
    return op.attrs.get("rounding") is None


class _Fuser(Rewriter):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow = flow

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is ops.add and (accumulated := self._accumulated(op, operands)):
            return [accumulated]
        if op.kind in (ops.add, ops.sub) and (fused := self._fused(op, operands)):
            return [fused]
        if op.kind is ops.mul and self._is_summed(op):
            return [summed_mul(*operands, **op.attrs)]
        return self.clone(op, operands).results

    def _is_summed(self, op: Op) -> bool:
        """Only the reduction's lowering knows what a thread adds, so the product is just marked."""
        user, *others = self.flow.users[op.result] or [op]
        if others or user.kind is not ops.reduce or not op.result.dtype.is_float:
            return False
        is_private = self.flow.block_of[user] is self.flow.block_of[op]
        return is_private and all(map(_may_fuse, [op, *user.blocks[0].ops]))

    def _private_terms(self, op: Op, kind: OpDef) -> Iterator[tuple[int, Op]]:
        """The ops of this kind, in the same block, whose only use is as a term of the sum `op`."""
        for i, term in enumerate(op.operands):
            maker, flow = term.producer, self.flow
            private = maker and maker.kind is kind and flow.users[term] == [op]
            if maker and private and flow.block_of[maker] is flow.block_of[op]:
                yield i, maker

    def _accumulated(self, op: Op, operands: list[Value]) -> Value | None:
        """`acc + a @ b` as one `mma`, which needs half the registers and can stay in flight."""
        if op.result.dtype.is_float:
            return None
        for i, product in self._private_terms(op, ops.mma):
            a, b, start = product.operands
            if start.constant == 0:
                return ops.mma(self[a], self[b], operands[1 - i], **product.attrs)
        return None

    def _fused(self, op: Op, operands: list[Value]) -> Value | None:
        """An FMA, for a float product whose only use is this sum."""
        if not op.result.dtype.is_float or not _may_fuse(op):
            return None
        for i, product in self._private_terms(op, ops.mul):
            if product.attrs != op.attrs:
                continue
            (x, y), other = (self[v] for v in product.operands), operands[1 - i]
            if op.kind is ops.sub:
                x, other = (_negated(x), other) if i else (x, _negated(other))
            return ops.fma(x, y, other, **op.attrs)
        return None


def _negated(x: Value) -> Value:
    """Before a broadcast, where it takes fewer registers."""
    op = x.producer
    return ops.broadcast(-op["x"], **op.attrs) if op and op.kind is ops.broadcast else -x
