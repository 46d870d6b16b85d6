"""Lowerings of element-wise ops, with torch's rules for dtypes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilec.graph.backend.calls import AtenCall, Declined, lowers
from tilec.graph.model import maths
from tilec.graph.model.maths import add, apply, div, mul, sub, where
from tilec.graph.model.nodes import Node
from tilec.ir import dtypes


def _arithmetic(names: str, function: Callable[..., Node]) -> None:
    lowers(names)(lambda call, *xs: function(*map(call.wide, xs)))


def _comparison(name: str, op: str, is_swapped: bool = False) -> None:
    @lowers(name)
    def compare(call: AtenCall, *xs: Any) -> Node:
        common = call.common_dtype(*xs)
        left, right = (call.node(x, common) for x in xs)
        return apply(op, right, left) if is_swapped else apply(op, left, right)


def _cosine_of(x: Node) -> Node:
    """From the sine, in a form that stays accurate near 1."""
    return apply("sqrt", mul(sub(1, x), add(x, 1)))


for _name, _function in maths.COMMON.items():
    _arithmetic(_name, _function)
for _name in ("abs", "neg", "rsqrt", "mul", "atan2"):
    _arithmetic(_name, functools.partial(apply, _name))
for _name in ("and", "or", "xor"):
    _arithmetic(f"logical_{_name}", functools.partial(apply, _name))
_arithmetic("bitwise_not logical_not", functools.partial(apply, "not"))
for _name in ("eq", "ne", "lt", "le"):
    _comparison(_name, _name)
_comparison("gt", "lt", is_swapped=True)
_comparison("ge", "le", is_swapped=True)
_arithmetic("bitwise_left_shift __lshift__", functools.partial(maths.shift, "shl"))
_arithmetic("bitwise_right_shift __rshift__", functools.partial(maths.shift, "shr"))
_arithmetic("prims.fma", lambda x, y, z: add(mul(x, y), z))
_arithmetic("sigmoid", maths.sigmoid)
_arithmetic("relu", lambda x: apply("maximum", x, 0))
_arithmetic("sign", lambda x: where(apply("eq", x, x), maths.sign(x), 0))
_arithmetic("atan", lambda x: apply("atan2", x, 1))
_arithmetic("asin", lambda x: apply("atan2", x, _cosine_of(x)))
_arithmetic("acos", lambda x: apply("atan2", _cosine_of(x), x))
lowers("isnan")(lambda call, x: maths.is_nan(x))
lowers("isinf")(lambda call, x: maths.is_infinite(x))
lowers("where")(lambda call, mask, x, y: where(mask, call.node(x), call.node(y)))


def _scaled(call: AtenCall, x: Any, alpha: float) -> Node:
    return call.wide(x) if alpha == 1 else mul(call.wide(x), alpha)


lowers("add")(lambda call, x, y, alpha=1: add(call.wide(x), _scaled(call, y, alpha)))
lowers("sub")(lambda call, x, y, alpha=1: sub(call.wide(x), _scaled(call, y, alpha)))


@lowers("round")
def _round(call: AtenCall, x: Node, decimals: int = 0) -> Node:
    if decimals:
        raise Declined("with decimals")
    return maths.rint(call.wide(x))


@lowers("div true_divide")
def _div(call: AtenCall, x: Any, y: Any, rounding_mode: str | None = None) -> Node:
    x, y = call.wide(x), call.wide(y)
    if rounding_mode is None:
        return div(x, y)
    if rounding_mode == "floor":
        return maths.floor_divide(x, y)
    if x.dtype.is_float:
        return maths.trunc(div(x, y))
    return maths.floor_divide(sub(x, maths.fmod(x, y)), y)


@lowers("pow")
def _pow(call: AtenCall, x: Any, y: Any) -> Node:
    if not isinstance(y, Node) and abs(y) == 0.5:
        return apply("sqrt" if y > 0 else "rsqrt", call.wide(x))
    return maths.power(call.wide(x), call.wide(y))


@lowers("clamp")
def _clamp(call: AtenCall, x: Node, min: Any = None, max: Any = None) -> Node:
    x = call.wide(x) if min is None else apply("maximum", call.wide(x), call.wide(min))
    return x if max is None else apply("minimum", x, call.wide(max))


@lowers("rand")
def _rand(call: AtenCall, size: Sequence[int], **options: Any) -> Node:
    if options.get("generator") is not None or call.dtype is not dtypes.float32:
        raise Declined("with a generator, or not of float32")
    return maths.uniform(call.seed(), size)


@lowers("native_dropout")
def _dropout(call: AtenCall, x: Node, rate: float, train: bool | None) -> tuple[Node, Node]:
    if train is False:
        return x, call.owner.full(True, x.shape, dtypes.bool_)
    kept, wide = apply("le", rate, maths.uniform(call.seed(), x.shape)), call.wide(x)
    return mul(mul(wide, maths.cast(kept, wide.dtype)), 1 / (1 - rate) if rate < 1 else 0), kept
