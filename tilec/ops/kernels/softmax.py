"""Softmax along axis 1 of (outer, length, inner) arrays, or with LOG its logarithm; and gradients.

If a tile covers the length, each element is read once. Otherwise a first launch reduces each
*range* of the length, into arrays of (outer, ranges, inner), and a second one joins the ranges.
"""

import math
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    LOG2_E,
    Flag,
    Index,
    Int,
    Shape,
    exp2,
    tiles_along,
    unravel,
    widened,
)
from tilec.ops.kernels.rows import fold_pieces, own_pieces, sum_rows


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


def join_totals(a: Index, b: Index) -> Index:
    """Each begins with a peak, and the total of the powers below it. All else is added."""
    peak = ct.maximum(a[0], b[0])
    rest = tuple(a[n] + b[n] for n in ct.static_iter(range(2, len(a))))
    return peak, a[1] * powers(a[0], peak) + b[1] * powers(b[0], peak), *rest


def join_ranges(peaks: ct.Array, totals: ct.Array, index: Index, shape: tuple[int, ...]) -> Index:
    tops = scores(peaks, index, shape)
    peak = ct.max(tops, axis=1, keepdims=True)
    return peak, ct.sum(ct.load(totals, index, shape) * powers(tops, peak), axis=1, keepdims=True)


def normalised(values: ct.Tile, peak: Any, total: Any, log: bool) -> Any:
    if log:  # A row with an infinite peak has no softmax.
        return values - peak - ct.where(peak == math.inf, math.nan, ct.log(total))
    return powers(values, peak) * (1 / total)


@ct.kernel
def softmax(x: ct.Array, out: ct.Array, TILE: Shape, LOG: Flag) -> None:
    i, k = own_rows(x, TILE)
    values = scores(x, (i, 0, k), TILE)
    ct.store(out, (i, 0, k), normalised(values, *peak_and_total(values), LOG).astype(out.dtype))


def store_range(results: Index, x: ct.Array, tile: Shape, pieces: int, measure: Any) -> None:
    """Axis 1 of the grid numbers the ranges, each of so many pieces.

    `measure(index)` gives what `join_totals` takes, for one piece.
    """
    ct.grid_dependency_control_launch_dependents()
    (i, k), (first, count) = own_rows(x, tile), own_pieces(x.shape[1], tile[1], pieces)
    found = fold_pieces(lambda j: measure((i, first + j, k)), count, join_totals)
    for n in ct.static_iter(range(len(found))):
        ct.store(results[n], (i, ct.bid(1), k), found[n])


@ct.kernel
def range_totals(
    x: ct.Array, peaks: ct.Array, totals: ct.Array, TILE: Shape, PIECES: Int, LOG: Flag
) -> None:
    store_range((peaks, totals), x, TILE, PIECES, lambda at: peak_and_total(scores(x, at, TILE)))


@ct.kernel
def long_softmax(
    x: ct.Array,
    peaks: ct.Array,
    totals: ct.Array,
    out: ct.Array,
    TILE: Shape,
    RANGES: Int,
    LOG: Flag,
) -> None:
    ct.grid_dependency_control_wait()
    i, j, k = own_tile(x, TILE)
    values = scores(x, (i, j, k), TILE)
    peak, total = join_ranges(peaks, totals, (i, 0, k), (TILE[0], RANGES, TILE[2]))
    ct.store(out, (i, j, k), normalised(values, peak, total, LOG).astype(out.dtype))


def load_both(grad: ct.Array, y: ct.Array, index: Index, tile: tuple[int, ...]) -> tuple[Any, Any]:
    return widened(ct.load(grad, index, tile)), widened(ct.load(y, index, tile))


def delta_terms(d_out: ct.Tile, result: ct.Tile, log: bool) -> ct.Tile:
    return d_out if log else d_out * result


def gradient(d_out: ct.Tile, result: ct.Tile, delta: ct.Tile, log: bool) -> Any:
    return d_out - exp2(result * LOG2_E) * delta if log else result * (d_out - delta)


@ct.kernel
def softmax_backward(grad: ct.Array, y: ct.Array, out: ct.Array, TILE: Shape, LOG: Flag) -> None:
    i, k = own_rows(y, TILE)
    d_out, result = load_both(grad, y, (i, 0, k), TILE)
    delta = sum_rows(lambda j: delta_terms(d_out, result, LOG), 1)
    ct.store(out, (i, 0, k), gradient(d_out, result, delta, LOG).astype(out.dtype))


@ct.kernel
def range_dots(
    grad: ct.Array, y: ct.Array, dots: ct.Array, TILE: Shape, PIECES: Int, LOG: Flag
) -> None:
    ct.grid_dependency_control_launch_dependents()
    (i, k), (first, count) = own_rows(y, TILE), own_pieces(y.shape[1], TILE[1], PIECES)
    total = sum_rows(
        lambda j: delta_terms(*load_both(grad, y, (i, first + j, k), TILE), LOG), count
    )
    ct.store(dots, (i, ct.bid(1), k), total)


@ct.kernel
def long_softmax_backward(
    grad: ct.Array, y: ct.Array, dots: ct.Array, out: ct.Array, TILE: Shape, RANGES: Int, LOG: Flag
) -> None:
    ct.grid_dependency_control_wait()
    i, j, k = own_tile(y, TILE)
    d_out, result = load_both(grad, y, (i, j, k), TILE)
    delta = ct.sum(ct.load(dots, (i, 0, k), (TILE[0], RANGES, TILE[2])), axis=1, keepdims=True)
    ct.store(out, (i, j, k), gradient(d_out, result, delta, LOG).astype(out.dtype))
