"""Steps of a plan that only move data: copy, clear, and add up partial results."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilec.ops.kernels import copy as kernels
from tilec.ops.kernels.common import accumulator
from tilec.ops.plan import Builder
from tilec.ops.tiling import SUMMED_TILE, cdiv, count_splits, count_tiles, cover, parts_in_flight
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
    blocks, constants = count_tiles(out.shape, tile), ((depth, *tile), at_once)
    ranges = count_splits(blocks, cdiv(count, depth * at_once), builder.target)
    if ranges == 1:
        builder.follow(kernel, blocks, parts, out, *constants)
        return
    sums = builder.empty((ranges, *out.shape), accumulator(parts.dtype))
    builder.launch(kernels.add_ranges, (blocks, ranges), parts, sums, *constants)
    add_up(builder, sums, out)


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
    out = out[(None,) * (full.ndim - out.ndim)]
    summed = [axis for axis in full.order if out.shape[axis] != full.shape[axis]]
    kept = [axis for axis in full.order if axis not in summed]
    parts, out = full.permute(*summed, *kept), out.permute(*summed, *kept)[(0,) * len(summed)]
    # Axes that no view can join are summed in turn, from the slowest in memory.
    for _ in summed[1:]:
        joined = _joined(parts, 0)
        if joined is None:
            order = [axis - 1 for axis in parts.order if axis]
            joined = builder.empty(parts.shape[1:], accumulator(parts.dtype), order)
            add_up(builder, parts, joined)
        parts = joined
    add_up(builder, parts if summed else parts[None], out)
