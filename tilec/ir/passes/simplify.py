"""Rules that replace one tile op by something simpler with exactly the same value.

They keep tiles in a normal form in which a broadcast comes last, so that work on a row or a
scalar is done once:

    broadcast(x) * broadcast(y) + 1    becomes    broadcast(x * y + 1)

Operands are already in that form, so no rule looks further than two ops back.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.ir import ops
from tilec.ir.analysis.flow import made_by
from tilec.ir.build import full
from tilec.ir.core import Op, OpDef, Value
from tilec.ir.errors import TileRuntimeError
from tilec.ir.ops.elementwise import APPROXIMATE

Shape = tuple[int, ...]


def simplify(op: Op) -> Value:
    """A value for the result of `op`, which has just been added to the current block."""
    if op.kind.elementwise:
        return _evaluate(op) or _identity(op) or _shrink(op) or op.result
    if op.kind is ops.broadcast or op.kind is ops.reshape:
        (x,) = op.operands
        if x.shape == op.result.shape:
            return x
        if x.constant is not None:
            return _filled(x.constant, op.result)
    rule = _RULES.get(op.kind)
    return (rule and rule(op)) or op.result


def make(kind: OpDef, *operands: Value, **attrs: Any) -> Value:
    """Add an op, simplified."""
    return simplify(kind.emit(*operands, **attrs))


def _filled(value: Any, like: Value) -> Value:
    return full(value, like.dtype, like.shape)


def _evaluate(op: Op) -> Value | None:
    values = [x.constant for x in op.operands]
    inexact = op.kind in APPROXIMATE or op.attrs.get("rounding") in ("approx", "full")
    if None in values or inexact or op.kind.evaluate is None:
        return None
    arrays = [np.array(v, x.dtype.numpy) for v, x in zip(values, op.operands, strict=True)]
    try:
        result = op.evaluate(*arrays).item()
    except TileRuntimeError:  # A broken promise is reported if and when it is reached.
        return None
    # A constant cannot hold the bits of a particular NaN.
    if op.kind is ops.bitcast and (math.isnan(result) or math.isnan(values[0])):
        return None
    return _filled(result, op.result)


_ALL_ONES = object()
# For integers and bools: the right operand that changes nothing, and the one that decides all.
_NEUTRAL: dict[OpDef, Any] = {
    **dict.fromkeys([ops.add, ops.sub, ops.or_, ops.xor, ops.shl, ops.shr], 0),
    **dict.fromkeys([ops.mul, ops.floordiv, ops.cdiv], 1),
    ops.and_: _ALL_ONES,
}
_ABSORBING: dict[OpDef, Any] = {ops.mul: 0, ops.and_: 0, ops.or_: _ALL_ONES}
# x + 0.0 is not x when x is -0.0, and x * 0.0 is not 0.0 when x is NaN.
_FLOAT_NEUTRAL = {ops.add: "-0.0", ops.sub: "0.0", ops.mul: "1.0", ops.div: "1.0"}
_COMMUTATIVE = {ops.add, ops.mul, ops.and_, ops.or_, ops.xor}
_IDEMPOTENT = {ops.and_, ops.or_, ops.minimum, ops.maximum}
_ON_EQUALS = {ops.sub: 0, ops.xor: 0, ops.lt: False, ops.ne: False, ops.le: True, ops.eq: True}


def _identity(op: Op) -> Value | None:
    kind, x = op.kind, op.operands[0]
    if kind is ops.where:
        _, then, otherwise = op.operands
        if then is otherwise or x.constant is not None:
            return then if x.constant else otherwise
        return None
    if kind is ops.cast or kind is ops.bitcast:
        return x if x.type == op.result.type else None
    if kind is ops.neg or kind is ops.not_:
        return made_by(kind, x)
    if kind.operands != ["x", "y"]:
        return None
    y = op["y"]
    if kind in _COMMUTATIVE and x.constant is not None:
        x, y = y, x
    if x.dtype.is_float:
        plain = not op.attrs.get("ftz") and op.attrs.get("rounding") is None
        return x if plain and repr(y.constant) == _FLOAT_NEUTRAL.get(kind) else None
    return _integer_identity(op, x, y)


def _integer_identity(op: Op, x: Value, y: Value) -> Value | None:
    kind = op.kind
    if x is y and kind in _IDEMPOTENT:
        return x
    if x is y and kind in _ON_EQUALS:
        return _filled(_ON_EQUALS[kind], op.result)
    if y.constant is None:
        return None
    all_ones = -1 if y.dtype.is_signed else y.dtype.limits[1]
    value = _ALL_ONES if y.constant == all_ones else y.constant
    if kind is ops.mod and value == 1:
        return _filled(0, x)
    return x if value == _NEUTRAL.get(kind) else y if value == _ABSORBING.get(kind) else None


def _shrink(op: Op) -> Value | None:
    """Do an elementwise op before the broadcasts of its operands."""
    shape = op.result.shape
    if not shape:
        return None
    sources = {x: made_by(ops.broadcast, x) or x for x in op.operands if x.constant is None}
    small = tuple(
        map(max, zip((1,) * len(shape), *(x.shape for x in sources.values()), strict=True))
    )
    if all(_is_scalar(x) for x in sources.values()):
        small = ()
    if small == shape:
        return None
    operands = [
        _stretch(sources[x], small) if x in sources else full(x.constant, x.dtype, small)
        for x in op.operands
    ]
    return _stretch(make(op.kind, *operands, **op.attrs), shape)


def _is_scalar(x: Value) -> bool:
    source = made_by(ops.reshape, x)
    return source is not None and not source.shape


def _stretch(x: Value, shape: Shape) -> Value:
    """Broadcast `x`, which has the rank of `shape` or else only one element."""
    if len(x.shape) != len(shape):
        x = make(ops.reshape, x, shape=(1,) * len(shape))
    return x if x.shape == shape else make(ops.broadcast, x, shape=shape)


def _broadcast(op: Op) -> Value | None:
    source = made_by(ops.broadcast, op["x"])
    return source and ops.broadcast(source, shape=op.result.shape)


def _reshape(op: Op) -> Value | None:
    (x,), shape = op.operands, op.result.shape
    if source := made_by(ops.reshape, x):
        return make(ops.reshape, source, shape=shape)
    if source := made_by(ops.broadcast, x):
        if math.prod(source.shape) == 1:
            return _stretch(source, shape)
        if [n for n in x.shape if n > 1] == [n for n in shape if n > 1]:  # Only unit axes change.
            extents = (m for m, n in zip(source.shape, x.shape, strict=True) if n > 1)
            small = tuple(next(extents) if n > 1 else 1 for n in shape)
            return _stretch(make(ops.reshape, source, shape=small), shape)
    return None


def _permute(op: Op) -> Value | None:
    (x,), axes, shape = op.operands, op.attrs["axes"], op.result.shape
    moved = [axis for axis in axes if x.shape[axis] > 1]
    if moved == sorted(moved):
        return make(ops.reshape, x, shape=shape)
    if x.constant is not None:
        return _filled(x.constant, op.result)
    if x.producer and (source := made_by(ops.permute, x)):
        inner = x.producer.attrs["axes"]
        return make(ops.permute, source, axes=tuple(inner[axis] for axis in axes))
    source = made_by(ops.broadcast, x)
    return source and _stretch(make(ops.permute, source, axes=axes), shape)


def _extract(op: Op) -> Value | None:
    x, *index = op.operands
    return x if x.type == op.result.type and all(i.constant == 0 for i in index) else None


_RULES: dict[OpDef, Callable[[Op], Value | None]] = {
    ops.broadcast: _broadcast,
    ops.reshape: _reshape,
    ops.permute: _permute,
    ops.extract: _extract,
    ops.iota: lambda op: _filled(0, op.result) if op.attrs["size"] == 1 else None,
}
