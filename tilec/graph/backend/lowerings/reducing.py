"""Lowerings of reductions, running totals and softmax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilec.graph.backend.calls import AtenCall, lowers
from tilec.graph.model import maths, reductions, views
from tilec.graph.model.maths import apply
from tilec.graph.model.nodes import Node
from tilec.ir import dtypes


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


_reduction("sum", functools.partial(reductions.reduce, combine="add"))
_reduction("prod", functools.partial(reductions.reduce, combine="mul"))
_reduction("amax", functools.partial(reductions.reduce, combine="maximum"))
_reduction("amin", functools.partial(reductions.reduce, combine="minimum"))
_reduction("mean", reductions.mean)


@lowers("any")
def _any(call: AtenCall, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    axes = [] if dim == [] else _axes(x, dim)  # Only here does no axis mean none.
    found = reductions.reduce(maths.cast(x, dtypes.bool_), "maximum", axes)
    return found if keepdim else views.squeeze(found, axes)


@lowers("var var_mean std std_mean")
def _moments(
    call: AtenCall, x: Node, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Node | list[Node]:
    correction = 1 if correction is None else correction
    found = reductions.moments(call.wide(x), _axes(x, dim), correction)
    deviation, variance, mean = (_dropped(y, dim, keepdim) for y in found)
    spread = deviation if call.name.startswith("std") else variance
    return [spread, mean] if call.name.endswith("_mean") else spread


def _arg_extreme(
    combine: str, call: AtenCall, x: Node, dim: int | None = None, keepdim: bool = False
) -> Node:
    if dim is not None and x.ndim:
        return _dropped(reductions.arg_extreme(x, combine, dim), dim, keepdim)
    found = reductions.arg_extreme(views.reshape(x, [-1]), combine, 0)
    return views.reshape(found, [1] * x.ndim if keepdim else [])


def _extreme(combine: str, call: AtenCall, x: Node, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Node):
        return apply(combine, call.wide(x), call.wide(dim))
    value = _dropped(reductions.reduce(x, combine, _axes(x, dim)), dim, keepdim)
    return value if dim is None else (value, _arg_extreme(combine, call, x, dim, keepdim))


def _along(function: Callable[[Node, int], Node]) -> Callable[..., Node]:
    def lowering(call: AtenCall, x: Node, dim: int, *_: Any, **options: Any) -> Node:
        return views.reshape(function(views.reshape(call.node(x), x.shape or [1]), dim), x.shape)

    return lowering


for _name in ("max", "min"):
    lowers(_name)(functools.partial(_extreme, f"{_name}imum"))
    lowers(f"arg{_name}")(functools.partial(_arg_extreme, f"{_name}imum"))
lowers("cumsum")(_along(lambda x, axis: reductions.scan(x, "add", axis)))
lowers("cumprod")(_along(lambda x, axis: reductions.scan(x, "mul", axis)))
lowers("_softmax")(_along(reductions.softmax))
