"""Finds the tensor-core products that feed one another, as in attention or a fused MLP.

Their adjoint holds several large tiles at once, and has no registers for float64. So their
gradients stay in float32, the range in which the forward products sum. So do those of the values
that are joined to them by *tame* ops, whose derivatives are no steeper than some forward value.
"""

from functools import cached_property

from tilec.autodiff.activity import Activity, downstream
from tilec.autodiff.standins import reroute
from tilec.autodiff.twins import MOVES
from tilec.ir import dtypes, ops
from tilec.ir.analysis.flow import Flow
from tilec.ir.core import Op, Value

# The ops whose derivatives are 0, 1, -1 or a share of 1, and those whose derivatives are up to 1.
PLAIN = {*MOVES, ops.add, ops.sub, ops.neg, ops.abs_, ops.minimum, ops.maximum, reroute}
PLAIN |= {ops.cast, ops.reduce, ops.scan, ops.load, ops.gather, ops.if_, ops.for_, ops.while_}
PLAIN |= {ops.copysign, ops.scatter_add}
BOUNDED = {ops.sin, ops.cos, ops.tanh}
_TAME = {*PLAIN, *BOUNDED, ops.erf, ops.mul}
_WITHOUT_TENSOR_CORES = dtypes.float32, dtypes.float64
_LEAST_ROWS = 64  # Of a product that a warpgroup can take.
_ON_THE_WAY = ops.reshape, ops.permute, ops.cast


def _is_tame(x: Value, y: Value) -> bool:
    op = y.producer
    if dtypes.float64 in (x.dtype, y.dtype):
        return False
    if op is None or op.kind in _TAME:
        return True
    if op.kind is ops.div:
        return x is not op["y"] or _is_at_least_one(x)
    return op.kind is ops.mma and x is op["acc"]


def _is_at_least_one(x: Value) -> bool:
    """As a sigmoid's divisor is."""
    terms = x.producer.operands if x.producer and x.producer.kind is ops.add else []
    return any((y.constant or 0) >= 1 for y in terms) and any(map(_is_exponential, terms))


def _is_exponential(x: Value) -> bool:
    return x.producer is not None and x.producer.kind in (ops.exp, ops.exp2)


class Chains:
    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        edges = [(x, y) for x, y in activity.edges if x in activity and y in activity]
        backwards = [(y, x) for x, y in edges]
        made = (x.producer for x in activity.values if x.producer)
        everything = [op for op in made if op.kind is ops.mma]
        products = [op for op in everything if op["a"].dtype not in _WITHOUT_TENSOR_CORES]
        self.computed = downstream((op.result for op in products), edges)
        self._feeding = downstream((op[name] for op in products for name in "ab"), backwards)
        self.products = {
            op
            for op in products
            if op.result in self._feeding or not self.computed.isdisjoint(op.operands[:2])
        }

        tame = [(x, y) for x, y in edges if _is_tame(x, y)]
        tame_backwards = [(y, x) for x, y in tame]
        operands = {x for op in self.products for x in op.operands if x in activity}
        inputs = downstream(operands, tame_backwards)
        weights = filter(_is_exponential, inputs)
        outputs = downstream([*weights, *(op.result for op in self.products)], tame)
        self.narrow = downstream(outputs | inputs, tame_backwards)

        # Where a gradient ends in float16 arrays, or comes straight from one, it spans no more.
        loaded = (op.result for op in activity.loads if op.result.dtype is not dtypes.float16)
        self._ends_wide = downstream(loaded, edges)
        sources = [x for x in activity.written if x.dtype is not dtypes.float16]
        sources += [op[name] for op in everything for name in "ab"]
        self._starts_wide = downstream([*sources, *(activity.values - self.narrow)], backwards)

    def fits_float16(self, product: Op, operand: Value) -> bool:
        """Whether, for this operand's gradient, one scale can bring the result's into float16."""
        is_short = operand not in self._ends_wide or product.result not in self._starts_wide
        return operand.dtype is dtypes.float16 and is_short

    def is_narrow(self, op: Op) -> bool:
        values = (x for x in (*op.operands, op.result) if x in self.activity)
        return op.result.dtype is dtypes.float32 and self.narrow.issuperset(values)

    @cached_property
    def _flow(self) -> Flow:
        return Flow(self.activity.kernel.body)

    def _from_memory(self, product: Op, name: str) -> list[Op]:
        """The ops back from an operand to its load, if all of them run beside the product."""
        x, found, flow = product[name], [], self._flow
        while x in self.activity and (op := x.producer):
            if flow.block_of[op] is not flow.block_of[product]:
                break
            found.append(op)
            if op.kind in (ops.load, ops.gather):
                return found
            if op.kind not in _ON_THE_WAY:
                break
            x = op["x"]
        return []

    def way_in(self, product: Op, name: str) -> list[Op]:
        """Those ops, if they serve this product alone and nothing writes the array."""
        found = self._from_memory(product, name)
        is_private = all(len(self._flow.users[op.result]) == 1 for op in found)
        is_fixed = found and not self.activity.arrays.is_written(found[-1]["array"])
        return found if is_private and is_fixed else []

    def is_row_major(self, product: Op, name: str) -> bool:
        """If so, its gradient is best transposed: then a warp's atomics fill whole sectors.

        That is because eight lanes hold neighbouring rows of an accumulator, but no two hold
        neighbouring columns.
        """
        found = self._from_memory(product, name)
        is_wide = product[name].shape[-1] >= _LEAST_ROWS
        return is_wide and bool(found) and all(op.kind is not ops.permute for op in found)

    def is_steady(self, product: Op, x: Value) -> bool:
        """Whether `x` is the same in every trip of the loop around a product."""
        loops = self._flow.loops_around(product)
        return bool(loops and x.producer and loops[0] not in self._flow.around(x.producer))

    def only_sums(self, product: Op) -> bool:
        """Whether a product's result is only added up, so that its gradient is steady."""
        return product.result not in self._feeding
