"""Lowerings of element-wise ops and reductions, with torch's rules for dtypes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilec.graph.backend.calls import AtenCall, Declined, lowers
from tilec.graph.model import maths, views
from tilec.graph.model.maths import add, apply, div, mul, sub, where
from tilec.graph.model.nodes import Node
from tilec.ir import dtypes


def _arithmetic(names: str, function: Callable[..., Node]) -> None:
    lowers(names)(lambda call, *xs: function(*map(call.wide, xs)))


def _comparison(name: str, op: str, step: int = 1) -> None:
    @lowers(name)
    def compare(call: AtenCall, *xs: Any) -> Node:
        common = call.common_dtype(*xs)
        return apply(op, *(call.node(x, common) for x in xs[::step]))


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
_comparison("gt", "lt", -1)
_comparison("ge", "le", -1)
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


def _axes(x: Node, dim: Any) -> Sequence[int]:
    """No axis means all. A tensor with no axes has an axis 0 all the same."""
    given = [dim] if isinstance(dim, int) else dim
    return given if given and x.ndim else range(x.ndim)


def _dropped(x: Node, dim: Any, keepdim: bool) -> Node:
    return x if keepdim else views.squeeze(x, _axes(x, dim))


def _reduction(names: str, function: Callable[..., Node]) -> None:
    @lowers(names)
    def reduce(
        call: AtenCall, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Node:
        return _dropped(function(call.node(x), axes=_axes(x, dim)), dim, keepdim)


_reduction("sum", functools.partial(maths.reduce, combine="add"))
_reduction("prod", functools.partial(maths.reduce, combine="mul"))
_reduction("amax", functools.partial(maths.reduce, combine="maximum"))
_reduction("amin", functools.partial(maths.reduce, combine="minimum"))
_reduction("mean", maths.mean)


@lowers("any")
def _any(call: AtenCall, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    axes = [] if dim == [] else _axes(x, dim)  # Only here does no axis mean none.
    found = maths.reduce(maths.cast(x, dtypes.bool_), "maximum", axes)
    return found if keepdim else views.squeeze(found, axes)


@lowers("var var_mean std std_mean")
def _moments(
    call: AtenCall, x: Node, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Node | list[Node]:
    correction = 1 if correction is None else correction
    found = maths.moments(call.wide(x), _axes(x, dim), correction)
    deviation, variance, mean = (_dropped(y, dim, keepdim) for y in found)
    spread = deviation if call.name.startswith("std") else variance
    return [spread, mean] if call.name.endswith("_mean") else spread


def _arg_extreme(
    combine: str, call: AtenCall, x: Node, dim: int | None = None, keepdim: bool = False
) -> Node:
    if dim is not None and x.ndim:
        return _dropped(maths.arg_extreme(x, combine, dim), dim, keepdim)
    found = maths.arg_extreme(views.reshape(x, [-1]), combine, 0)
    return views.reshape(found, [1] * x.ndim if keepdim else [])


def _extreme(combine: str, call: AtenCall, x: Node, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Node):
        return apply(combine, call.wide(x), call.wide(dim))
    value = _dropped(maths.reduce(x, combine, _axes(x, dim)), dim, keepdim)
    return value if dim is None else (value, _arg_extreme(combine, call, x, dim, keepdim))


def _along(function: Callable[[Node, int], Node]) -> Callable[..., Node]:
    def lowering(call: AtenCall, x: Node, dim: int, *_: Any, **options: Any) -> Node:
        return views.reshape(function(views.reshape(call.node(x), x.shape or [1]), dim), x.shape)

    return lowering


for _name in ("max", "min"):
    lowers(_name)(functools.partial(_extreme, f"{_name}imum"))
    lowers(f"arg{_name}")(functools.partial(_arg_extreme, f"{_name}imum"))
lowers("cumsum")(_along(lambda x, axis: maths.scan(x, "add", axis)))
lowers("cumprod")(_along(lambda x, axis: maths.scan(x, "mul", axis)))
lowers("_softmax")(_along(maths.softmax))
