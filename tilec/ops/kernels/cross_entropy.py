"""Cross entropy of (outer, classes, inner) logits, which each direction reads once.

With p for a row's softmax, t for its target, w for the classes' weights and s for the smoothing,

    loss = -(1 - s) * w[t] * log(p[t]) - s * mean(w * log(p))

`saved` is (3, outer, 1, inner): a row's peak, the log of its total, and p's factor in its gradient.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import LOG2_E, Flag, Index, Int, Number, Shape, along, exp2, widened
from tilec.ops.kernels.rows import fold_pieces, reduce_rows
from tilec.ops.kernels.softmax import (
    join_ranges,
    own_rows,
    own_tile,
    peak_and_total,
    scores,
    store_range,
)

SUMMED = 1024  # Elements of a tile, in a sum over all rows or all classes.


@dataclass(frozen=True)
class Targets:
    ignored: ct.ScalarInt64[int]
    smoothing: Number
    is_smoothed: Flag


def weights_of(weight: ct.Array | None, classes: ct.Tile, dtype: ct.DType) -> Any:
    return 1 if weight is None else ct.gather(weight, classes).astype(dtype)


def read_targets(target: ct.Array, rules: Targets, index: Index, tile: tuple[int, ...]) -> Index:
    """Each row's class, and whether the row counts."""
    classes = ct.load(target, (index[0], 0, index[2]), (tile[0], 1, tile[2])).astype(ct.int64)
    outer, inner = along(0, index[0], tile), along(2, index[2], tile)
    exists = (outer < target.shape[0]) & (inner < target.shape[2])
    return classes, exists & (classes != rules.ignored)


@ct.kernel
def range_sums(
    x: ct.Array,
    weight: ct.Array | None,
    peaks: ct.Array,
    totals: ct.Array,
    sums: ct.Array | None,
    TILE: Shape,
    PIECES: Int,
) -> None:
    """`sums` gets those of the weighted logits, for smoothing."""

    def measure(index: Index) -> Index:
        values, classes = scores(x, index, TILE), along(1, index[1], TILE)
        if sums is None:
            return peak_and_total(values)
        terms = ct.where(classes < x.shape[1], values, 0) * weights_of(weight, classes, sums.dtype)
        return *peak_and_total(values), ct.sum(terms, axis=1, keepdims=True)

    store_range((peaks, totals, sums), x, TILE, PIECES, measure)


def total_weight(weight: ct.Array | None, classes: Any, dtype: ct.DType) -> Any:
    if weight is None:
        return ct.astype(classes, dtype)
    pieces = ct.cdiv(classes, SUMMED)
    return ct.sum(fold_pieces(lambda j: ct.load(weight, j, SUMMED).astype(dtype), pieces, ct.add))


@ct.kernel(num_worker_warps=4)
def row_losses(
    x: ct.Array,
    target: ct.Array,
    weight: ct.Array | None,
    peaks: ct.Array,
    totals: ct.Array,
    sums: ct.Array | None,
    saved: ct.Array,
    losses: ct.Array,
    counts: ct.Array | None,
    rules: Targets,
    TILE: Shape,
) -> None:
    """TILE covers the ranges. `counts` gets each row's share of a mean's divisor."""
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    (i, k), dtype, length = own_rows(x, TILE), saved.dtype, x.shape[1]
    index = i, 0, k
    classes, is_counted = read_targets(target, rules, index, TILE)
    peak, total = join_ranges(peaks, totals, index, TILE)
    log_total = ct.where(peak == math.inf, math.nan, ct.log(total))

    place = along(0, i, TILE).astype(ct.int64), classes, along(2, k, TILE).astype(ct.int64)
    chosen = widened(ct.gather(x, place))
    is_class = (classes >= 0) & (classes < length)
    ct.assert_(is_class | ~is_counted, "a target is neither a class nor ignore_index")
    count = ct.zeros(classes.shape, dtype) + weights_of(weight, classes, dtype)
    loss, factor = count * (peak - chosen + log_total), count
    if sums is not None:
        s, whole = rules.smoothing.of(dtype), total_weight(weight, length, dtype)
        spread = whole * (peak + log_total) - ct.sum(ct.load(sums, index, TILE), 1, keepdims=True)
        loss, factor = (1 - s) * loss + s * spread / length, (1 - s) * count + s * whole / length
    for n, value in ct.static_iter(enumerate((peak, log_total, factor))):
        ct.store(saved, (n, *index), value[None, :, :, :])
    ct.store(losses, index, ct.where(is_counted, loss, 0).astype(losses.dtype))
    if counts is not None:
        ct.store(counts, index, ct.where(is_counted, count, 0))


@ct.kernel
def total_loss(losses: ct.Array, counts: ct.Array | None, out: ct.Array, divisor: ct.Array) -> None:
    """One block adds up the rows, as (1, rows). With `counts`, it takes their mean."""
    ct.grid_dependency_control_wait()

    def terms(j: int) -> Index:
        loss = ct.load(losses, (0, j), (1, 4 * SUMMED))
        return loss, loss if counts is None else ct.load(counts, (0, j), (1, 4 * SUMMED))

    pieces = ct.cdiv(losses.shape[1], 4 * SUMMED)
    total, count = reduce_rows(terms, pieces, (ct.add, ct.add), (0, 0))
    count = ct.ones((1, 1), count.dtype) if counts is None else count
    ct.store(out, (0, 0), (total / count).astype(out.dtype))
    ct.store(divisor, (0, 0), count)


@ct.kernel
def cross_entropy_backward(
    grad: ct.Array,
    x: ct.Array,
    target: ct.Array,
    weight: ct.Array | None,
    saved: ct.Array,
    divisor: ct.Array | None,
    out: ct.Array,
    rules: Targets,
    TILE: Shape,
) -> None:
    """One block for each tile. With a `divisor`, `grad` is one number for all the rows."""
    index, dtype, column = own_tile(x, TILE), saved.dtype, (TILE[0], 1, TILE[2])
    i, _, k = index
    values, classes = widened(ct.load(x, index, TILE)), along(1, index[1], TILE)
    chosen, is_counted = read_targets(target, rules, index, TILE)
    peak, log_total, factor = tuple(
        ct.load(saved, (n, i, 0, k), (1, *column)).reshape(column) for n in ct.static_iter(range(3))
    )
    if divisor is None:
        d_out = widened(ct.load(grad, (i, 0, k), column))
    else:
        d_out = widened(ct.load(grad, (0, 0, 0), ())) / ct.load(divisor, (0, 0), ())

    own = weights_of(weight, chosen, dtype)
    d_in = exp2((values - peak - log_total) * LOG2_E) * factor
    if rules.is_smoothed:
        s = rules.smoothing.of(dtype)
        own, d_in = own * (1 - s), d_in - weights_of(weight, classes, dtype) * (s / x.shape[1])
    d_in = ct.where(classes == chosen.astype(classes.dtype), d_in - own, d_in) * d_out
    ct.store(out, index, ct.where(is_counted, d_in, 0).astype(out.dtype))
