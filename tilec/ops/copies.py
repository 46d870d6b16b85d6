"""Steps of a plan that only move data: copy, clear, and add up partial results."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilec.ops.kernels import copy as kernels
from tilec.ops.plan import Builder
from tilec.ops.tiling import SUMMED_TILE, cdiv, count_tiles, cover, parts_in_flight
from tilec.runtime.refs import Ref

COPIED_TILE = 2048


def add_up(builder: Builder, parts: Ref, out: Ref) -> None:
    """`out = parts.sum(axis=0)`. Where `out` is larger than a part, it gets zeros."""
    order = [axis for axis in out.order if out.shape[axis] != 1 or parts.shape[axis + 1] != 1]
    unit = [axis for axis in range(out.ndim) if axis not in order]
    out = out.permute(*unit, *order)[(0,) * len(unit)]
    parts = parts.permute(0, *(axis + 1 for axis in unit + order))[(slice(None), *[0] * len(unit))]
    parts, out = _merged(parts, out) if order else (parts[:, None], out[None])

    count, (depth, at_once) = parts.shape[0], parts_in_flight(parts.shape[0])
    kernel = kernels.add_up.replace_hints(num_worker_warps=4) if count > 1 else kernels.add_up
    size = SUMMED_TILE if count > 1 else COPIED_TILE
    # Grow the tile along the fastest axes of both sides in turn, so that both are coalesced.
    tile = [1] * out.ndim
    sides = (out.order, [axis - 1 for axis in parts.order if axis])
    for turn in range(int(math.log2(size // depth))):
        short = [axis for axis in sides[turn % 2] if tile[axis] < out.shape[axis]]
        if short:
            tile[short[-1]] *= 2
    builder.follow(kernel, count_tiles(out.shape, tile), parts, out, (depth, *tile), at_once)


def add_up_vectors(builder: Builder, parts: Sequence[Ref], outs: Sequence[Ref]) -> None:
    """`add_up` for one vector, or for two of one length in one launch."""
    if len(outs) == 1:
        add_up(builder, parts[0], outs[0])
        return
    (depth, at_once), length = parts_in_flight(parts[0].shape[0]), outs[0].size
    width = cover(length, most=SUMMED_TILE // depth)
    grid = cdiv(length, width), 2
    builder.follow(kernels.add_up_either, grid, *parts, *outs, (depth, width), at_once)


def _merged(parts: Ref, out: Ref) -> tuple[Ref, Ref]:
    """Join neighbouring axes where both arrays allow, so that tiles waste less at the edges."""
    for axis in reversed(range(out.ndim - 1)):
        if parts.shape[axis + 1 : axis + 3] == out.shape[axis : axis + 2]:
            source, target = _joined(parts, axis + 1), _joined(out, axis)
            if source and target:
                parts, out = source, target
    return parts, out


def _joined(ref: Ref, axis: int) -> Ref | None:
    shape = ref.shape
    return ref.try_reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def copy(builder: Builder, source: Ref, out: Ref) -> None:
    add_up(builder, source[None], out)


def clear(builder: Builder, out: Ref) -> None:
    add_up(builder, out[None][:0], out)


def reshaped(builder: Builder, source: Ref, *shape: int) -> Ref:
    """A view if there is one, and otherwise a copy."""
    if view := source.try_reshape(*shape):
        return view
    copy(builder, source, dense := builder.empty(source.shape, source.dtype))
    return dense.reshape(*shape)


def broadcast(x: Ref, shape: Sequence[int]) -> Ref:
    """A view, with strides of zero."""
    x = x[(None,) * (len(shape) - x.ndim)]
    strides = tuple(step if n > 1 else 0 for n, step in zip(x.shape, x.strides, strict=True))
    return replace(x, shape=tuple(shape), strides=strides)


def sum_to(builder: Builder, full: Ref, out: Ref) -> None:
    """The gradient of `broadcast`: `out` gets the sum over the axes that it lacks."""
    extents = ((1,) * full.ndim + out.shape)[out.ndim :]
    summed = [axis for axis, n in enumerate(extents) if n != full.shape[axis]]
    parts = full.permute(*summed, *(axis for axis in range(full.ndim) if axis not in summed))
    add_up(
        builder, reshaped(builder, parts, math.prod(parts.shape[: len(summed)]), *out.shape), out
    )
