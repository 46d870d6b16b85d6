"""NumPy's functions, by their names within `numpy`.

Each takes the graph's nodes first, and then NumPy's arguments.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec.graph.model import indexing, maths, reductions, views
from tilec.graph.model.index import coordinates
from tilec.graph.model.nodes import Node, Nodes
from tilec.graph.tracing import contractions
from tilec.graph.tracing.promotion import as_axes, as_ints, as_node, promoted, read_dtype
from tilec.graph.tracing.subscripts import subscript
from tilec.graph.tracing.ufuncs import call_ufunc

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def _defines(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _on_array(names: str, function: Callable[..., Any]) -> None:
    """For a function whose first argument is its only array."""

    @_defines(*names.split())
    def call(owner: Nodes, a: Any, *args: Any, **options: Any) -> Any:
        return function(as_node(owner, a), *args, **options)


def _reduction(names: str, function: Callable[..., Node]) -> None:
    name = names.split()[0]

    def call(
        x: Node, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **options: Any
    ) -> Node:
        axes, example = as_axes(x, name, axis), np.ones(2, x.dtype.numpy)
        own = read_dtype(x.owner, dtype or getattr(np, name)(example).dtype)
        found = function(maths.cast(x, own), axes, **options)
        return found if keepdims else views.squeeze(found, axes)

    _on_array(names, call)


def _variance(x: Node, axes: Sequence[int], ddof: float = 0, correction: float = 0) -> Node:
    return reductions.variance(x, axes, ddof or correction)


_reduction("sum", lambda x, axes: reductions.reduce(x, "add", axes))
_reduction("prod", lambda x, axes: reductions.reduce(x, "mul", axes))
_reduction("max amax", lambda x, axes: reductions.reduce(x, "maximum", axes))
_reduction("min amin", lambda x, axes: reductions.reduce(x, "minimum", axes))
_reduction("any", lambda x, axes: reductions.reduce(x, "maximum", axes))
_reduction("all", lambda x, axes: reductions.reduce(x, "minimum", axes))
_reduction("mean", reductions.mean)
_reduction("var", _variance)
_reduction("std", lambda x, axes, **more: maths.apply("sqrt", _variance(x, axes, **more)))


def _along(x: Node, op: str, axis: int | None) -> tuple[Node, int]:
    return (views.reshape(x, [-1]), 0) if axis is None else (x, views.axis_of(x, op, axis))


def _arg_extreme(combine: str, x: Node, axis: int | None = None, *, keepdims: bool = False) -> Node:
    line, along = _along(x, f"arg{combine[:3]}", axis)
    found = reductions.arg_extreme(line, combine, along)
    if not keepdims:
        return views.squeeze(found, [along])
    return views.reshape(found, (1,) * x.ndim) if axis is None else found


def _scan(combine: str, x: Node, axis: int | None = None, dtype: Any = None) -> Node:
    line, along = _along(x, "the running total", axis)
    own = read_dtype(x.owner, dtype or np.ones(1, x.dtype.numpy).cumsum().dtype)
    return reductions.scan(maths.cast(line, own), combine, along)


def _squeeze(x: Node, axis: Any = None) -> Node:
    units = [i for i, n in enumerate(x.shape) if n == 1]
    return views.squeeze(x, units if axis is None else as_ints(axis))


def _pad(x: Node, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Node:
    if mode != "constant" or np.ndim(constant_values) or np.min(pad_width) < 0:
        x.owner.refuse("pad supports only one constant value, and no negative widths")
    widths = list(map(as_ints, np.broadcast_to(pad_width, (x.ndim, 2))))
    return views.pad(x, widths, constant_values)


def _split(x: Node, indices_or_sections: Any, axis: int = 0) -> list[Node]:
    axis = views.axis_of(x, "split", axis)
    if not np.iterable(cuts := indices_or_sections):
        if cuts < 1 or x.shape[axis] % cuts:
            x.owner.refuse(
                f"split cannot cut axis {axis} of shape {x.shape} into {cuts} equal parts"
            )
        cuts = [x.shape[axis] // cuts * i for i in range(1, cuts)]
    ends = [0, *as_ints(cuts), None]
    return [views.slice_(x, axis, slice(a, b)) for a, b in itertools.pairwise(ends)]


def _sliding_windows(x: Node, window_shape: Any, axis: Any = None) -> Node:
    sizes, axes = as_ints(window_shape), as_axes(x, "sliding_window_view", axis)
    pairs = list(zip(axes, sizes, strict=False))
    if len(sizes) != len(axes) or not all(0 < n <= x.shape[one] for one, n in pairs):
        x.owner.refuse(f"sliding_window_view cannot fit a window of {sizes} in shape {x.shape}")
    for one, size in pairs:
        x = views.windows(x, one, size)
    return x


def _triangle(lower: bool, x: Node, k: int = 0) -> Node:
    axes = views.axes_of(x, "tril", [-2, -1])
    rows, columns = (maths.iota(x.owner, x.shape, axis) for axis in axes)
    reach = min(max(operator.index(k), -x.shape[-2]), x.shape[-1])  # So that it cannot wrap.
    pair = [columns, maths.add(rows, reach)]
    return maths.where(maths.apply("le", *(pair if lower else pair[::-1])), x, 0)


def _repeat(x: Node, repeats: int, axis: int | None = None) -> Node:
    return views.repeat(*_along(x, "repeat", axis), operator.index(repeats))


def _roll(x: Node, shift: Any, axis: Any = None) -> Node:
    if axis is None:
        return views.reshape(_roll(views.reshape(x, [-1]), shift, 0), x.shape)
    for count, one in np.broadcast(shift, axis):
        at = list(coordinates(x.shape))
        one = views.axis_of(x, "roll", int(one))
        at[one] = (at[one] - int(count)) % max(x.shape[one], 1)
        x = views.view(x, "roll", x.shape, at)
    return x


def _round(x: Node) -> Node:
    return x if x.dtype.is_integer else call_ufunc(x.owner, np.rint, [x])


def _full_like(x: Node, fill_value: Any, dtype: Any = None) -> Node:
    return views.broadcast(as_node(x.owner, fill_value, dtype or x.dtype.numpy), x.shape)


def _norm(x: Node, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    if ord not in (None, 2) or (ord and len(as_axes(x, "norm", axis)) > 1) or not x.dtype.is_float:
        x.owner.refuse("norm supports only the Euclidean norm of floats")
    wide = maths.widen(x)
    squares = FUNCTIONS["sum"](x.owner, maths.mul(wide, wide), axis, keepdims=keepdims)
    return maths.cast(maths.apply("sqrt", squares), x.dtype)


_on_array("argmax", functools.partial(_arg_extreme, "maximum"))
_on_array("argmin", functools.partial(_arg_extreme, "minimum"))
_on_array("cumsum", functools.partial(_scan, "add"))
_on_array("cumprod", functools.partial(_scan, "mul"))
_on_array("tril", functools.partial(_triangle, True))
_on_array("triu", functools.partial(_triangle, False))
_on_array("reshape", lambda x, shape: views.reshape(x, as_ints(shape)))
_on_array("ravel", lambda x: views.reshape(x, [-1]))
_on_array(
    "transpose",
    lambda x, axes=None: views.transpose(x, range(x.ndim)[::-1] if axes is None else as_ints(axes)),
)
_on_array("matrix_transpose linalg.matrix_transpose", views.swap)
_on_array("swapaxes", lambda x, axis1, axis2: views.swap(x, axis1, axis2))
_on_array(
    "moveaxis", lambda x, source, destination: views.move(x, as_ints(source), as_ints(destination))
)
_on_array("expand_dims", lambda x, axis: views.expand_dims(x, as_ints(axis)))
_on_array("broadcast_to", lambda x, shape: views.broadcast(x, as_ints(shape)))
_on_array("tile", lambda x, reps: views.tile(x, as_ints(reps)))
_on_array("diagonal", lambda x, offset=0, axis1=0, axis2=1: views.diagonal(x, axis1, axis2, offset))
_on_array("linalg.diagonal", lambda x, offset=0: views.diagonal(x, -2, -1, offset))
_on_array("astype", lambda x, dtype, copy=True: maths.cast(x, read_dtype(x.owner, dtype)))
_on_array("copy", lambda x: x)
_on_array("round around", _round)
_on_array("zeros_like empty_like", lambda x, dtype=None: _full_like(x, 0, dtype))
_on_array("ones_like", lambda x, dtype=None: _full_like(x, 1, dtype))
_on_array("shape", lambda x: x.shape)
_on_array("ndim", lambda x: x.ndim)
_on_array("size", lambda x: x.size)
_on_array("flip", lambda x, axis=None: views.flip(x, as_axes(x, "flip", axis)))
_on_array("squeeze", _squeeze)
_on_array("pad", _pad)
_on_array("split", _split)
_on_array("lib.stride_tricks.sliding_window_view", _sliding_windows)
_on_array("repeat", _repeat)
_on_array("roll", _roll)
_on_array("full_like", _full_like)
_on_array("linalg.norm", _norm)


@_defines("where")
def _where(owner: Nodes, condition: Any, x: Any, y: Any) -> Node:
    return maths.where(as_node(owner, condition, bool), *promoted(owner, [x, y], weak=True))


@_defines("clip")
def _clip(
    owner: Nodes, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    x = as_node(owner, a)
    bounds = (np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max)
    for ufunc, bound in bounds:
        x = x if bound is None else call_ufunc(owner, ufunc, [x, bound])
    return x


@_defines("concatenate")
def _concatenate(owner: Nodes, arrays: Sequence[Any], axis: int = 0) -> Node:
    return indexing.concatenate(promoted(owner, list(arrays)), axis)


@_defines("stack")
def _stack(owner: Nodes, arrays: Sequence[Any], axis: int = 0) -> Node:
    parts = [views.expand_dims(x, [axis]) for x in promoted(owner, list(arrays))]
    return indexing.concatenate(parts, axis)


@_defines("take")
def _take(owner: Nodes, a: Any, indices: Any, axis: int | None = None) -> Node:
    x, along = _along(as_node(owner, a), "take", axis)
    return subscript(x, (*[slice(None)] * along, indices))


@_defines("take_along_axis")
def _take_along_axis(owner: Nodes, arr: Any, indices: Any, axis: int | None = -1) -> Node:
    x, along = _along(as_node(owner, arr), "take_along_axis", axis)
    chosen = as_node(owner, indices)
    if chosen.ndim != x.ndim:
        owner.refuse(f"take_along_axis cannot use positions of shape {chosen.shape} in {x.shape}")
    pairs = enumerate(zip(x.shape, chosen.shape, strict=True))
    shape = [m if i == along or n == 1 else n for i, (n, m) in pairs]
    x = views.broadcast(x, [*shape[:along], x.shape[along], *shape[along + 1 :]])
    chosen = views.broadcast(indexing.from_end(chosen, x.shape[along]), shape)
    positions = indexing.positions_for(x, "take_along_axis", [*[None] * along, chosen], shape)
    return indexing.lookup(x, positions)


_defines("tensordot", "linalg.tensordot")(contractions.tensordot)
_defines("outer", "linalg.outer")(contractions.outer)
_defines("dot")(contractions.dot)
_defines("einsum")(contractions.einsum)
