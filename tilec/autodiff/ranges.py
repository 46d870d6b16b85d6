"""Keeps what lies between a cotangent and a gradient inside the range of its dtype.

In `log(1 / (1 + exp(-x)))` at -80 the gradient is 1, but on its way it is scaled by 1e35, 1e-70 and
1e35. So a gradient is *wide* wherever it may shrink and then grow again, or the other way round: it
is held in float64, or `Scaled` if its value is float64 itself. Everywhere else, as in a sum of
products, float32 is enough. `chains` has the one exception.
"""

from tilec.autodiff.activity import Activity, downstream
from tilec.autodiff.chains import BOUNDED, PLAIN, Chains
from tilec.autodiff.numbers import widest
from tilec.ir import dtypes, ops
from tilec.ir.core import Op, Value
from tilec.ir.dtypes import DType

_REPEATING = (ops.broadcast, ops.take)


def _scaling(op: Op | None, x: Value) -> tuple[bool, bool]:
    """Whether the derivative of an op by `x` may be far below 1, and whether far above."""
    if op is None or op.kind in PLAIN:
        widens = op is not None and op.kind is ops.cast and op.result.dtype is dtypes.float64
        return widens, widens  # The gradient comes from a wider range, so it may be of any size.
    if op.kind is ops.mma and x not in (op["a"], op["b"]):
        return False, False
    if op.kind is ops.fma and x not in (op["x"], op["y"]):
        return False, False
    if op.kind is ops.mul or op.kind is ops.fma:
        a, b = op["x"], op["y"]
        if (factor := (b if x is a else a).constant) is not None:
            return abs(factor) < 1, abs(factor) > 1
    return True, op.kind not in BOUNDED


class Ranges:
    """Chooses the dtype of each value's gradient."""

    def __init__(self, activity: Activity) -> None:
        edges = [(x, y) for x, y in activity.edges if x in activity and y in activity]
        backwards = [(y, x) for x, y in edges]
        scalings = [(x, y, _scaling(y.producer, x)) for x, y in edges]
        shrinking = [(x, y) for x, y, (shrinks, _) in scalings if shrinks]
        growing = [(x, y) for x, y, (_, grows) in scalings if grows]
        summing = [(x, y) for x, y in edges if y.producer and y.producer.kind in _REPEATING]
        self.wide: set[Value] = set()
        for first, then in (shrinking, growing), (growing + summing, shrinking):
            has_been = downstream((x for x, _ in first), backwards)
            self.wide |= has_been & downstream((y for _, y in then), edges)
        self.chains = Chains(activity)
        self.wide -= self.chains.narrow

    def is_scaled(self, x: Value) -> bool:
        return x in self.wide and x.dtype is dtypes.float64

    def dtype(self, *values: Value) -> DType:
        """One that serves the gradient of any of `values`."""
        return widest(*(dtypes.float64 if x in self.wide else x.dtype for x in values))
