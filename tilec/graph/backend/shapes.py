"""Lowerings of the ops that make tensors, rearrange them, or index them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch._prims_common import is_non_overlapping_and_dense_or_false

from tilec.graph.backend.calls import Call, Declined, hint, lowers, order_in_memory
from tilec.graph.model import maths, views
from tilec.graph.model.index import coordinates, offset
from tilec.graph.model.nodes import Node
from tilec.ir import dtypes

Ints = Sequence[int]


def _axis(x: Node, dim: int) -> int:
    return views.axis_of(x, "the op", dim)


lowers("alias detach clone lift_fresh_copy _to_copy prims.convert_element_type")(
    lambda call, x, *_, **options: x
)
lowers("copy")(lambda call, x, source, *_: views.broadcast(source, x.shape))
lowers("permute")(lambda call, x, dims: views.transpose(x, dims))
lowers("unsqueeze")(lambda call, x, dim: views.expand_dims(x, [dim]))
lowers("select")(lambda call, x, dim, index: views.select(x, _axis(x, dim), index))
lowers("diagonal")(lambda call, x, offset=0, dim1=0, dim2=1: views.diagonal(x, dim1, dim2, offset))
lowers("repeat")(lambda call, x, counts: views.tile(x, counts))
lowers("full")(lambda call, size, value, **_: call.owner.full(value, size, call.dtype))
lowers("full_like")(lambda call, x, value, **_: call.owner.full(value, x.shape, call.dtype))
lowers("scalar_tensor")(lambda call, value, **_: call.node(value))
lowers("empty empty_strided empty_permuted")(
    lambda call, size, *_, **options: call.owner.full(0, size, call.dtype)
)


@lowers("view _unsafe_view")
def _view(call: Call, x: Node, size: Any) -> Node:
    if not isinstance(size, Sequence):
        raise Declined("as another dtype")
    return views.reshape(x, size)


@lowers("expand")
def _expand(call: Call, x: Node, size: Ints, implicit: bool = False) -> Node:
    return views.broadcast(
        x, [x.shape[i - len(size)] if n == -1 else n for i, n in enumerate(size)]
    )


@lowers("squeeze")
def _squeeze(call: Call, x: Node, dim: Any = None) -> Node:
    axes = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    return views.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@lowers("slice")
def _slice(
    call: Call, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Node:
    return views.slice_(x, _axis(x, dim), slice(start, end, step))


@lowers("split_with_sizes")
def _split(call: Call, x: Node, sizes: Ints, dim: int = 0) -> list[Node]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_slice(call, x, dim, start, end) for start, end in ends]


@lowers("flip")
def _flip(call: Call, x: Node, dims: Ints) -> Node:
    for dim in dims if x.ndim else ():
        x = _slice(call, x, dim, step=-1)
    return x


@lowers("unfold")
def _unfold(call: Call, x: Node, dim: int, size: int, step: int) -> Node:
    axis, shape = _axis(x, dim), [*x.shape, size]
    shape[axis] = (shape[axis] - size) // step + 1
    *at, tap = coordinates(shape)
    at[axis] = at[axis] * step + tap
    return views.view(x, "windows", shape, at)


@lowers("as_strided")
def _as_strided(call: Call, x: Node, size: Ints, stride: Ints, start: int | None = None) -> Node:
    """It addresses memory, so the operand must be the whole of its own."""
    example = call.fx_node.args[0].meta["val"]
    address = offset(coordinates(size), stride) + (start or 0)
    is_whole = is_non_overlapping_and_dense_or_false(example) and not hint(example.storage_offset())
    if not is_whole or not address.is_within(x.size):
        raise Declined("of a part of a tensor")
    flat = views.reshape(views.transpose(x, order_in_memory(example)), [-1])
    return views.view(flat, "as_strided", size, [address])


@lowers("constant_pad_nd")
def _pad(call: Call, x: Node, pad: Ints, value: float = 0) -> Node:
    widths = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return views.pad(x, [(0, 0)] * (x.ndim - len(widths)) + widths, value)


@lowers("cat")
def _cat(call: Call, xs: Sequence[Node], dim: int = 0) -> Node:
    parts = [x for x in xs if x.shape != (0,)] or xs[:1]  # An empty vector goes with any shape.
    return maths.concatenate([call.node(x) for x in parts], dim)


@lowers("slice_scatter")
def _slice_scatter(
    call: Call,
    x: Node,
    values: Node,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Node:
    parts = [slice(None)] * x.ndim
    parts[dim] = slice(start, end, step)
    return maths.overwrite(x, parts, call.node(values))


@lowers("select_scatter")
def _select_scatter(call: Call, x: Node, values: Node, dim: int, index: int) -> Node:
    return _slice_scatter(call, x, values, dim, index, index + 1 or None)


@lowers("arange")
def _arange(call: Call, *bounds: Any, **_: Any) -> Node:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_whole = all(isinstance(bound, int) for bound in bounds)
    count = len(range(start, end, step)) if is_whole else math.ceil((end - start) / step)
    return _iota(call, count, start=start, step=step)


@lowers("prims.iota")
def _iota(call: Call, length: int, *, start: float, step: float, **_: Any) -> Node:
    is_whole = isinstance(start, int) and isinstance(step, int)
    numbers = maths.cast(
        maths.iota(call.owner, [length]), dtypes.int64 if is_whole else dtypes.float64
    )
    return numbers if (start, step) == (0, 1) else maths.add(maths.mul(numbers, step), start)


def _positions(x: Node, indices: Sequence[Node | None]) -> list[Node]:
    if any(index and index.dtype in (dtypes.bool_, dtypes.uint8) for index in indices):
        raise Declined("with a mask")
    chosen = [
        index and maths.from_end(index, n) for index, n in zip(indices, x.shape, strict=False)
    ]
    return maths.positions_for(x, "index", chosen)


@lowers("index _unsafe_index")
def _index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    return maths.lookup(x, _positions(x, indices))


@lowers("embedding")
def _embedding(call: Call, weight: Node, indices: Node, *_: Any) -> Node:
    return maths.lookup(weight, maths.positions_for(weight, "embedding", [indices]))


@lowers("index_select")
def _index_select(call: Call, x: Node, dim: int, index: Node) -> Node:
    chosen = [*[None] * _axis(x, dim), views.reshape(index, [index.size])]
    return maths.lookup(x, maths.positions_for(x, "index_select", chosen))


def _positions_along(x: Node, dim: int, index: Node) -> list[Node]:
    return maths.positions_for(x, "gather", [*[None] * _axis(x, dim), index], index.shape)


@lowers("gather")
def _gather(call: Call, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    return maths.lookup(x, _positions_along(x, dim, index))


@lowers("index_put _unsafe_index_put")
def _index_put(
    call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Node:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype is dtypes.bool_ and values.size == 1:
        mask, value = (
            views.expand_dims(mask, range(mask.ndim, x.ndim)),
            call.node(views.reshape(values, ())),
        )
        return maths.where(mask, maths.add(x, value) if accumulate else value, x)
    positions = _positions(x, indices)
    values = views.squeeze(values, range(max(values.ndim - positions[0].ndim, 0)))
    return maths.scatter(x, positions, call.node(values), accumulate=accumulate)


@lowers("scatter")
def _scatter(
    call: Call, x: Node, dim: int, index: Node, source: Any, reduce: str | None = None
) -> Node:
    if reduce not in (None, "add"):
        raise Declined(f"with reduce={reduce!r}")
    values = call.node(source)
    for axis, n in enumerate(index.shape if values.ndim else ()):
        values = views.slice_(values, axis, slice(n))
    return maths.scatter(x, _positions_along(x, dim, index), values, accumulate=bool(reduce))


lowers("scatter_add")(functools.partial(_scatter, reduce="add"))
