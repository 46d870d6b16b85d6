"""Convolution by direct sums, for groups with too few filters to fill a matrix product.

The arrays are as in `convolution`. A tile's axes are filters, positions, groups and channels.
"""

import math

import tilec as ct
from tilec.ops.kernels.common import (
    Index,
    Int,
    Shape,
    accumulator,
    along,
    split_k_range,
    unravel,
    widened,
)
from tilec.ops.kernels.convolution import Window

WARPS = 4  # A thread has several taps in flight for each of its elements, so it should have few.


@ct.kernel(num_worker_warps=WARPS)
def correlate(
    x: ct.Array,
    w: ct.Array,
    bias: ct.Array | None,
    y: ct.Array,
    window: Window,
    TILE: Shape,
    UNROLLED: Int,
) -> None:
    """A tile holds all the filters. UNROLLED divides the number of taps."""
    i, j = unravel(ct.bid(0), (0, ct.cdiv(y.shape[-2], TILE[2])))
    filters, row, group = along(0, 0, TILE), along(1, i, TILE), along(2, j, TILE)
    position = unravel(row, (x.shape[0], *window.outputs))

    acc, rounds = ct.zeros(TILE, accumulator(x.dtype)), window.size // UNROLLED
    for step in range(rounds * ct.cdiv(x.shape[-1], TILE[3])):
        channel = along(3, step // rounds, TILE)
        for t in ct.static_iter(range(UNROLLED)):
            tap = unravel(step % rounds * UNROLLED + t, window.taps)
            values = ct.gather(x, (*window.source(position, tap), group, channel))
            acc += widened(values) * widened(ct.gather(w, (group, filters, *tap, channel)))
    total = ct.sum(acc, axis=3, keepdims=True)
    if bias is not None:
        total += ct.gather(bias, (group, filters)).astype(total.dtype)
    ct.scatter(y, (*unravel(row, y.shape[:-2]), group, filters), total.astype(y.dtype))


@ct.kernel(num_worker_warps=WARPS)
def weight_gradient(
    x: ct.Array,
    dy: ct.Array,
    parts: ct.Array,
    window: Window,
    OUTPUTS: Shape,
    TILE: Shape,
    UNROLLED: Int,
) -> None:
    """A block keeps a sum for each of UNROLLED taps. Axis 1 of the grid splits the positions."""
    j, k, round_ = unravel(ct.bid(0), (0, ct.cdiv(x.shape[-1], TILE[3]), window.size // UNROLLED))
    filters, group, channel = along(0, 0, TILE), along(2, j, TILE), along(3, k, TILE)
    each = ct.static_eval(tuple(range(UNROLLED)))
    taps = tuple(unravel(round_ * UNROLLED + t, window.taps) for t in ct.static_iter(each))

    def values(position: Index, t: int) -> ct.Tile:
        return widened(ct.gather(x, (*window.source(position, taps[t]), group, channel)))

    sums = tuple(ct.zeros(TILE, accumulator(x.dtype)) for _ in ct.static_iter(each))
    first, last = split_k_range(ct.cdiv(dy.shape[0] * ct.static_eval(math.prod(OUTPUTS)), TILE[1]))
    for i in range(first, last):
        position = unravel(along(1, i, TILE), (dy.shape[0], *OUTPUTS))
        d_out = widened(ct.gather(dy, (*position, group, filters)))
        sums = tuple(sums[t] + d_out * values(position, t) for t in ct.static_iter(each))
    for t in ct.static_iter(each):
        total = ct.sum(sums[t], axis=1, keepdims=True).astype(parts.dtype)
        ct.scatter(parts, (ct.bid(1), group, filters, *taps[t], channel), total)
