"""Repeats a kernel's computations without its effects."""

from collections.abc import Collection, Sequence

from tilec.autodiff.standins import reroute
from tilec.ir import ops
from tilec.ir.core import Effect, Op, Value
from tilec.ir.rewrite import Rewriter


class Replay(Rewriter):
    """It keeps only the stores to the arrays `written`."""

    def __init__(self, written: Collection[Value] = ()) -> None:
        super().__init__()
        self.written = written

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is reroute:
            return operands[:1]
        is_kept = Effect.WRITE in op.kind.effect and op["array"] in self.written
        if op.kind.effect & (Effect.WRITE | Effect.OTHER) and not is_kept:
            return [ops.undefined(type=x.type) for x in op.results]
        return self.clone(op, operands).results
