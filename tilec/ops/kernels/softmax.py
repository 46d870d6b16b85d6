"""Softmax along axis 1 of (outer, length, inner) arrays, and its gradient.

If a tile covers the length, each element is read once. Otherwise a first launch reduces each
*range* of the length, into arrays of (outer, ranges, inner), and a second one joins the ranges.
"""

import math
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    LOG2_E,
    Index,
    Int,
    Shape,
    exp2,
    own_pieces,
    sum_of_pieces,
    tiles_along,
    unravel,
    widened,
)


def own_rows(x: ct.Array, tile: tuple[int, ...]) -> Index:
    return unravel(ct.bid(0), tiles_along(x.shape[::2], tile[::2]))


def own_tile(x: ct.Array, tile: tuple[int, ...]) -> Index:
    """For a second launch. It starts with the last tiles, which L2 may still hold."""
    outer, pieces, inner = tiles_along(x.shape, tile)
    i, k, j = unravel(ct.num_blocks(0) - 1 - ct.bid(0), (outer, inner, pieces))
    return i, j, k


def scores(x: ct.Array, index: Index, tile: tuple[int, ...]) -> ct.Tile:
    return widened(ct.load(x, index, tile, padding_mode=ct.PaddingMode.NEG_INF))


def powers(values: ct.Tile, peak: Any) -> Any:
    # A range may hold nothing but -inf, which must weigh 0 and not NaN.
    return exp2((values - ct.where(peak == -math.inf, 0, peak)) * LOG2_E)


def peak_and_total(values: ct.Tile) -> tuple[Any, Any]:
    peak = ct.max(values, axis=1, keepdims=True)
    return peak, ct.sum(powers(values, peak), axis=1, keepdims=True)


@ct.kernel
def softmax(x: ct.Array, out: ct.Array, TILE: Shape) -> None:
    i, k = own_rows(x, TILE)
    values = scores(x, (i, 0, k), TILE)
    peak, total = peak_and_total(values)
    ct.store(out, (i, 0, k), (powers(values, peak) * (1 / total)).astype(out.dtype))


@ct.kernel
def range_totals(x: ct.Array, peaks: ct.Array, totals: ct.Array, TILE: Shape, PIECES: Int) -> None:
    """Axis 1 of the grid numbers the ranges, each of so many PIECES."""
    (i, k), (first, count) = own_rows(x, TILE), own_pieces(x.shape[1], TILE[1], PIECES)
    peak, total = peak_and_total(scores(x, (i, first, k), TILE))
    for j in range(1, count):
        top, added = peak_and_total(scores(x, (i, first + j, k), TILE))
        higher = ct.maximum(peak, top)
        peak, total = higher, total * powers(peak, higher) + added * powers(top, higher)
    ct.store(peaks, (i, ct.bid(1), k), peak)
    ct.store(totals, (i, ct.bid(1), k), total)


@ct.kernel
def long_softmax(
    x: ct.Array, peaks: ct.Array, totals: ct.Array, out: ct.Array, TILE: Shape, RANGES: Int
) -> None:
    (i, j, k), shape = own_tile(x, TILE), (TILE[0], RANGES, TILE[2])
    values, tops = scores(x, (i, j, k), TILE), scores(peaks, (i, 0, k), shape)
    peak = ct.max(tops, axis=1, keepdims=True)
    total = ct.sum(ct.load(totals, (i, 0, k), shape) * powers(tops, peak), axis=1, keepdims=True)
    ct.store(out, (i, j, k), (powers(values, peak) * (1 / total)).astype(out.dtype))


@ct.kernel
def softmax_backward(grad: ct.Array, y: ct.Array, out: ct.Array, TILE: Shape) -> None:
    i, k = own_rows(y, TILE)
    d_out, weight = widened(ct.load(grad, (i, 0, k), TILE)), widened(ct.load(y, (i, 0, k), TILE))
    delta = ct.sum(d_out * weight, axis=1, keepdims=True)
    ct.store(out, (i, 0, k), (weight * (d_out - delta)).astype(out.dtype))


@ct.kernel
def range_dots(grad: ct.Array, y: ct.Array, dots: ct.Array, TILE: Shape, PIECES: Int) -> None:
    (i, k), (first, count) = own_rows(y, TILE), own_pieces(y.shape[1], TILE[1], PIECES)

    def products(j: int) -> ct.Tile:
        index = i, first + j, k
        return widened(ct.load(grad, index, TILE)) * widened(ct.load(y, index, TILE))

    total = sum_of_pieces(products, count)
    ct.store(dots, (i, ct.bid(1), k), ct.sum(total, axis=1, keepdims=True))


@ct.kernel
def long_softmax_backward(
    grad: ct.Array, y: ct.Array, dots: ct.Array, out: ct.Array, TILE: Shape, RANGES: Int
) -> None:
    i, j, k = own_tile(y, TILE)
    d_out, weight = widened(ct.load(grad, (i, j, k), TILE)), widened(ct.load(y, (i, j, k), TILE))
    delta = ct.sum(ct.load(dots, (i, 0, k), (TILE[0], RANGES, TILE[2])), axis=1, keepdims=True)
    ct.store(out, (i, j, k), (weight * (d_out - delta)).astype(out.dtype))
