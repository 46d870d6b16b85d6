"""For an array in which a load may see many stores: repeats them, and keeps what each load saw.

With n updates at indices known only at run time, `forwarding` would make n * n / 2 choices. So the
adjoint first runs the kernel forwards, on a copy of such an array, and puts each load's result in
scratch memory. The gradient then passes from a load to a store through the array's shadow.
A load in a loop follows every store, so it keeps nothing, and reads that copy again.
"""

from collections.abc import Collection, Sequence

from tilec.autodiff.replay import Replay
from tilec.autodiff.tapes import Tapes, get, put
from tilec.ir import build
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import Flow
from tilec.ir.core import Effect, Kernel, Op, Value


def record(
    kernel: Kernel, args: Sequence[Value], positions: Collection[int], tapes: Tapes
) -> Replay:
    """Emit that run. In the replay that it returns, those loads read the scratch memory."""
    if not positions:
        return Replay()
    views = Arrays(kernel).views_of(kernel.body.args[i] for i in positions)
    recorder = _Recorder(views, Flow(kernel.body), tapes)
    recorder.inline(kernel.body, args)
    return _Player(recorder.kept)


class _Recorder(Replay):
    def __init__(self, arrays: Collection[Value], flow: Flow, tapes: Tapes) -> None:
        super().__init__(arrays)
        self.flow, self.tapes, self.kept = flow, tapes, dict[Op, Value]()

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results = super().visit(op, operands)
        is_recorded = op.kind.effect is Effect.READ and op["array"] in self.written
        if is_recorded and not self.flow.loops_around(op):
            self.kept[op] = self.tapes.allocate(op.result, 1)
            put(self.kept[op], build.full(0), results[0])
        return results


class _Player(Replay):
    def __init__(self, kept: dict[Op, Value]) -> None:
        super().__init__()
        self.kept = kept

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.kept:
            return [get(self.kept[op], build.full(0), op.result)]
        return super().visit(op, operands)
