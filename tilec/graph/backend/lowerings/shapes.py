"""Lowerings of the ops that make tensors, rearrange them, or index them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tilec.graph.backend.calls import (
    AtenCall,
    Declined,
    has_gaps,
    lowers,
    lowers_by_name,
    order_in_memory,
)
from tilec.graph.model import indexing, maths, views, writes
from tilec.graph.model.index import coordinates
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import Size
from tilec.ir import dtypes
from tilec.ops.tiling import cdiv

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
lowers("flip")(lambda call, x, dims: views.flip(x, dims if x.ndim else ()))
lowers("unfold")(lambda call, x, dim, size, step: views.windows(x, _axis(x, dim), size, step))
lowers("repeat")(lambda call, x, counts: views.tile(x, counts))
lowers("full")(lambda call, size, value, **_: call.owner.full(value, size, call.dtype))
lowers("full_like")(lambda call, x, value, **_: call.owner.full(value, x.shape, call.dtype))
lowers("new_empty_strided")(lambda call, x, size, *_, **more: call.owner.full(0, size, call.dtype))
lowers("scalar_tensor")(lambda call, value, **_: call.node(value))
lowers("empty empty_strided empty_permuted")(
    lambda call, size, *_, **options: call.owner.full(0, size, call.dtype)
)


@lowers("view _unsafe_view")
def _view(call: AtenCall, x: Node, size: Any) -> Node:
    if not isinstance(size, Sequence):
        raise Declined("as another dtype")
    return views.reshape(x, size)


@lowers("expand")
def _expand(call: AtenCall, x: Node, size: Ints, implicit: bool = False) -> Node:
    shape = [x.shape[i - len(size)] if n == -1 else n for i, n in enumerate(size)]
    return views.broadcast(x, shape)


@lowers("squeeze")
def _squeeze(call: AtenCall, x: Node, dim: Any = None) -> Node:
    axes = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    return views.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@lowers_by_name("slice")
def _slice(call: AtenCall, op: Any) -> Node:
    return views.slice_(op.self, _axis(op.self, op.dim), slice(op.start, op.end, op.step))


@lowers("split_with_sizes")
def _split(call: AtenCall, x: Node, sizes: Ints, dim: int = 0) -> list[Node]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [views.slice_(x, _axis(x, dim), slice(start, end)) for start, end in ends]


@lowers("constant_pad_nd")
def _pad(call: AtenCall, x: Node, pad: Ints, value: float = 0) -> Node:
    widths = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return views.pad(x, [(0, 0)] * (x.ndim - len(widths)) + widths, value)


@lowers("cat")
def _cat(call: AtenCall, xs: Sequence[Node], dim: int = 0) -> Node:
    parts = [x for x in xs if x.shape != (0,)] or xs[:1]  # An empty vector goes with any shape.
    return indexing.concatenate([call.node(x) for x in parts], dim)


@lowers_by_name("slice_scatter select_scatter")
def _slice_scatter(call: AtenCall, op: Any) -> Node:
    parts = [slice(None)] * op.self.ndim
    if call.name == "select_scatter":
        parts[op.dim] = slice(op.index, op.index + 1 or None)
    else:
        parts[op.dim] = slice(op.start, op.end, op.step)
    overwrite = writes.overwrite if writes.is_in_place(op.self) else indexing.overwrite
    return overwrite(op.self, parts, call.node(op.src))


@lowers("diagonal_scatter")
def _diagonal_scatter(
    call: AtenCall, x: Node, values: Node, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Node:
    first, second = views.axes_of(x, "diagonal", [dim1, dim2])
    at = coordinates(x.shape)
    rest = [index for axis, index in enumerate(at) if axis not in (first, second)]
    spread = views.view(values, "diagonal", x.shape, [*rest, at[first] - max(-offset, 0)])
    rows, columns = (maths.iota(call.owner, x.shape, axis) for axis in (first, second))
    return maths.where(maths.apply("eq", maths.add(rows, offset), columns), call.node(spread), x)


@lowers("as_strided_scatter")
def _as_strided_scatter(
    call: AtenCall, x: Node, values: Node, size: Ints, stride: Ints, start: int | None = None
) -> Node:
    """It addresses memory, whose layout is certain only for a tensor that the graph has made."""
    source = call.fx_node.args[0]
    if getattr(source.target, "is_view", True) or has_gaps(source.meta["val"]):
        raise Declined("into an input, a view or a tensor with gaps")
    order = order_in_memory(source.meta["val"])
    stored, address = views.transpose(x, order), call.owner.full(start or 0, size, dtypes.int64)
    for axis, step in enumerate(stride):
        along = maths.cast(maths.iota(call.owner, size, axis), dtypes.int64)
        address = maths.add(address, maths.mul(along, step))
    flat = views.reshape(stored, [-1])
    flat = indexing.scatter(flat, [address], call.node(values), accumulate=False)
    return views.move(views.reshape(flat, stored.shape), range(x.ndim), order)


@lowers("arange")
def _arange(call: AtenCall, *bounds: Any, **_: Any) -> Node:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_whole = all(isinstance(bound, int | Size) for bound in bounds)
    if is_whole:
        count = max(cdiv(end - start, step) if step > 0 else cdiv(start - end, -step), 0)
    else:
        count = math.ceil((end - start) / step)
    return _iota(call, count, start=start, step=step)


@lowers("prims.iota")
def _iota(call: AtenCall, length: int, *, start: float, step: float, **_: Any) -> Node:
    is_whole = isinstance(start, int | Size) and isinstance(step, int | Size)
    dtype = dtypes.int64 if is_whole else dtypes.float64
    numbers = maths.cast(maths.iota(call.owner, [length]), dtype)
    return numbers if (start, step) == (0, 1) else maths.add(maths.mul(numbers, step), start)


def _positions(x: Node, indices: Sequence[Node | None]) -> list[Node]:
    if any(index and index.dtype in (dtypes.bool_, dtypes.uint8) for index in indices):
        raise Declined("with a mask")
    chosen = [
        index and indexing.from_end(index, n) for index, n in zip(indices, x.shape, strict=False)
    ]
    return indexing.positions_for(x, "index", chosen)


@lowers("index _unsafe_index")
def _index(call: AtenCall, x: Node, indices: Sequence[Node | None]) -> Node:
    return indexing.lookup(x, _positions(x, indices))


@lowers("embedding")
def _embedding(call: AtenCall, weight: Node, indices: Node, *_: Any) -> Node:
    return indexing.lookup(weight, indexing.positions_for(weight, "embedding", [indices]))


@lowers("index_select")
def _index_select(call: AtenCall, x: Node, dim: int, index: Node) -> Node:
    chosen = [*[None] * _axis(x, dim), views.reshape(index, [index.size])]
    return indexing.lookup(x, indexing.positions_for(x, "index_select", chosen))


def _positions_along(x: Node, dim: int, index: Node) -> list[Node]:
    return indexing.positions_for(x, "gather", [*[None] * _axis(x, dim), index], index.shape)


@lowers("gather")
def _gather(call: AtenCall, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    return indexing.lookup(x, _positions_along(x, dim, index))


@lowers("index_put _unsafe_index_put")
def _index_put(
    call: AtenCall, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Node:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype is dtypes.bool_ and values.size == 1:
        mask = views.expand_dims(mask, range(mask.ndim, x.ndim))
        value = call.node(views.reshape(values, ()))
        return maths.where(mask, maths.add(x, value) if accumulate else value, x)
    positions = _positions(x, indices)
    values = views.squeeze(values, range(max(values.ndim - positions[0].ndim, 0)))
    return indexing.scatter(x, positions, call.node(values), accumulate=accumulate)


@lowers("scatter")
def _scatter(
    call: AtenCall, x: Node, dim: int, index: Node, source: Any, reduce: str | None = None
) -> Node:
    if reduce not in (None, "add"):
        raise Declined(f"with reduce={reduce!r}")
    values = call.node(source)
    for axis, n in enumerate(index.shape if values.ndim else ()):
        values = views.slice_(values, axis, slice(n))
    return indexing.scatter(x, _positions_along(x, dim, index), values, accumulate=bool(reduce))


lowers("scatter_add")(functools.partial(_scatter, reduce="add"))
