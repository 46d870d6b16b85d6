"""Replayed values again, as they would be if their dtypes had no least and no greatest number.

A derivative is made of forward values, and those can leave their range where the gradient does
not: `x * x` does in `x ** 3`, and `exp(-x)` in `sigmoid`. So such a value has a *twin* with more
range. Dead-code elimination removes the twins that no rule reads.
"""

import math
from typing import Any

from tilec.autodiff.numbers import (
    Number,
    Scaled,
    convert,
    linear,
    over,
    plus,
    rsqrt,
    sqrt,
    summed,
    times,
    widest,
)
from tilec.ir import dtypes, ops
from tilec.ir.analysis.flow import combiner_of
from tilec.ir.core import Op, OpDef, Value
from tilec.ir.dtypes import DType

MOVES = {ops.broadcast, ops.reshape, ops.permute, ops.cat, ops.extract, ops.where}
MOVES |= {ops.flip, ops.take}
_STRAYING = {ops.mul, ops.div, ops.exp, ops.exp2}
# A kernel may use these for the sake of their rounding.
_ROUNDING = {ops.add, ops.sub, ops.cast, ops.reduce}
_FOLLOWING = {*MOVES, *_ROUNDING, ops.neg, ops.abs_, ops.sqrt, ops.rsqrt}
_WITH_TWINS = dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64


def _roomy(x: Number, dtype: DType) -> Number:
    """In the range that the twins of `dtype` have."""
    if dtype is dtypes.float64:
        return Scaled.of(x)
    return convert(x, dtypes.float32 if dtype is dtypes.float16 else dtypes.float64)


def _move(kind: OpDef, operands: list[Number], **attrs: Any) -> Number:
    def apply(part: str) -> Value:
        parts = (getattr(x, part) if isinstance(x, Scaled) else x for x in operands)
        return kind(*parts, **attrs)

    is_scaled = any(isinstance(x, Scaled) for x in operands)
    return Scaled(apply("digits"), apply("exponent")) if is_scaled else apply("digits")


class Twins:
    def __init__(self) -> None:
        self._twins: dict[Value, Number] = {}

    def __getitem__(self, x: Value) -> Number:
        return self._twins.get(x) or convert(x, widest(x.dtype))

    def near(self, x: Value) -> Value:
        """In float32 unless `x` is float64, for the functions that are slow in float64."""
        return convert(self[x] if x.dtype is dtypes.float16 else x, widest(x.dtype))

    def add(self, op: Op) -> None:
        """Give a twin to the result of an op that was just replayed, if it may need one."""
        result, dtype = op.result, op.result.dtype
        if dtype not in _WITH_TWINS or not self._may_stray(op):
            return
        twin = self._compute(op)
        if op.kind in _ROUNDING:
            size = ops.abs_(convert(result, widest(dtype)))
            is_normal = (size >= float(dtype.finfo.tiny)) & (size < math.inf)
            twin = _move(ops.where, [is_normal, _roomy(result, dtype), twin])
        self._twins[result] = twin

    def _may_stray(self, op: Op) -> bool:
        if op.blocks and (op.kind is not ops.reduce or combiner_of(op) is not ops.add):
            return False
        floats = [x for x in op.operands if x.dtype.is_float]
        if op.result.dtype is dtypes.float16 and op.kind in (*_ROUNDING, ops.pow_, ops.expm1):
            return bool(floats)
        follows = op.kind in _FOLLOWING and any(x in self._twins for x in floats)
        return follows or op.kind in _STRAYING

    def _compute(self, op: Op) -> Number:
        kind, dtype = op.kind, op.result.dtype
        if kind is ops.exp or kind is ops.exp2:
            root = _roomy(kind(self.near(op["x"]) * 0.5), dtype)
            return times(root, root)
        if kind is ops.pow_ or kind is ops.expm1:
            return kind(*map(self.near, op.operands))
        operands = [_roomy(self[x], dtype) if x.dtype.is_float else x for x in op.operands]
        if kind in MOVES:
            return _move(kind, operands, **op.attrs)
        if kind is ops.cast:
            return operands[0]
        if kind is ops.neg or kind is ops.abs_:
            return linear(kind, operands[0])
        if kind is ops.reduce:
            return summed(operands[0], op.attrs["axis"])
        if kind is ops.rsqrt:
            return rsqrt(operands[0])
        if kind is ops.sqrt:
            return sqrt(operands[0])
        x, y = operands
        if kind is ops.add or kind is ops.sub:
            return plus(x, y if kind is ops.add else -y)
        return times(x, y) if kind is ops.mul else over(x, y)
