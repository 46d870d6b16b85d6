"""The norms of rows that are cut into *ranges*, so that many blocks can work on each.

`range_moments` measures every range. The kernel after it joins the ranges of a row, as a mean of
means, and is otherwise elementwise. `moments` is (kinds, rows, ranges), with these kinds:

    the row's pivot, the offset, and half of sqrt(variance + eps), which cannot overflow; then for
    the gradient, the means of d_normal and of d_normal times the range's own normalised values
"""

from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    Flag,
    Int,
    Shape,
    accumulator,
    load_matrix,
    split_k_range,
    store_matrix,
)
from tilec.ops.kernels.moments import Epsilon, Rows, inverse_root
from tilec.ops.kernels.norm import slopes, store_shares
from tilec.ops.kernels.rows import own_pieces


@ct.kernel
def range_moments(
    x: ct.Array,
    grad: ct.Array | None,
    weight: ct.Array | None,
    moments: ct.Array,
    eps: Epsilon,
    CENTRE: Flag,
    TILE: Shape,
    PIECES: Int,
) -> None:
    """Axis 1 of the grid numbers the ranges, each of so many PIECES."""
    i, (first, count) = ct.bid(0), own_pieces(x.shape[1], TILE[1], PIECES)
    rows = Rows(x, i, TILE, first, count, PIECES == 1)
    values, pivot = rows.reader(x), rows.pivot() if CENTRE else 0
    d_out = rows.reader(x if grad is None else grad)
    centred, offset = rows.centred(values, pivot) if CENTRE else (values, 0)
    factor = rows.factor(centred, eps)
    found: Any = pivot, offset, 0.5 / factor
    if grad is not None:
        finite = ct.where(0.5 / factor == 0, 0, factor)  # A range may be constant.
        shift, stretch = slopes(
            rows,
            lambda j: d_out(j) * rows.gain(weight, j),
            lambda j: centred(j) * finite,
            CENTRE,
        )
        found = *found, shift, stretch
    for kind, moment in ct.static_iter(enumerate(found)):
        store_matrix(moments, (kind, i, ct.bid(1)), moment + ct.zeros(factor.shape, factor.dtype))


@dataclass(frozen=True)
class Joined:
    """The moments of a tile of rows. `count` is a power of two that covers their ranges."""

    rows: Rows
    moments: ct.Array
    span: int
    count: int

    def kind(self, number: int) -> ct.Tile:
        return load_matrix(self.moments, (number, self.rows.i, 0), self.rows.tile[0], self.count)

    def mean(self, values: Any) -> ct.Tile:
        """Of a number for each range."""
        length = ct.astype(self.rows.x.shape[1], ct.int64)
        left = length - ct.arange(self.count, dtype=ct.int64) * self.span
        sizes = ct.minimum(left, self.span).astype(values.dtype)
        terms = ct.where(left > 0, values * (sizes / ct.astype(length, values.dtype)), 0)
        return ct.sum(terms, axis=1, keepdims=True)

    def normalised(self, eps: Epsilon, centre: bool) -> Any:
        """The rows' one piece, their factors, and each range's mean less its row's."""
        values, halves = self.rows.reader(self.rows.x)(0), self.kind(2)
        apart = ct.zeros(halves.shape, halves.dtype)
        if centre:
            pivot = load_matrix(self.moments, (0, self.rows.i, 0), self.rows.tile[0], 1)
            offset = self.mean(self.kind(1))
            values, apart = values - pivot - offset, self.kind(1) - offset

        def square(unit: float) -> Any:
            within, between = halves * (2 * unit), apart * unit
            return self.mean(within * within + between * between)

        factor = ct.where(self.rows.exist(), inverse_root(square, self.rows.x.dtype, eps), 0)
        return values * factor, factor, apart


@ct.kernel
def long_norm(
    x: ct.Array,
    weight: ct.Array | None,
    bias: ct.Array | None,
    moments: ct.Array,
    out: ct.Array,
    eps: Epsilon,
    CENTRE: Flag,
    TILE: Shape,
    SPAN: Int,
    RANGES: Int,
) -> None:
    """One block for each tile, starting with the last, which L2 may still hold."""
    ct.grid_dependency_control_wait()
    across, number = ct.cdiv(x.shape[1], TILE[1]), ct.num_blocks(0) - 1 - ct.bid(0)
    rows = Rows(x, number // across, TILE, number % across)
    normal = Joined(rows, moments, SPAN, RANGES).normalised(eps, CENTRE)[0]
    result = rows.affine(normal, weight, bias)
    ct.store(out, (rows.i, rows.first), result.astype(out.dtype))


@ct.kernel(num_worker_warps=4)
def long_norm_backward(
    grad: ct.Array,
    x: ct.Array,
    weight: ct.Array | None,
    moments: ct.Array,
    out: ct.Array,
    weight_shares: ct.Array | None,
    bias_shares: ct.Array | None,
    eps: Epsilon,
    CENTRE: Flag,
    TILE: Shape,
    SPAN: Int,
    RANGES: Int,
) -> None:
    """A block takes one tile of columns down the rows, which axis 1 of the grid shares out."""
    ct.grid_dependency_control_wait()
    j, (first, last) = ct.bid(0), split_k_range(ct.cdiv(x.shape[0], TILE[0]))
    to_weight = to_bias = ct.zeros(TILE, accumulator(x.dtype))
    gain = Rows(x, 0, TILE, j).gain(weight)
    for i in range(first, last):
        joined = Joined(Rows(x, i, TILE, j), moments, SPAN, RANGES)
        d_out = joined.rows.reader(grad)(0)
        normal, factor, apart = joined.normalised(eps, CENTRE)
        shifts, stretches = joined.kind(3), joined.kind(4) * (joined.kind(2) * factor * 2)
        shift, stretch = joined.mean(shifts), joined.mean(stretches + shifts * (apart * factor))
        d_in = (d_out * gain - shift - normal * stretch) * factor
        ct.store(out, (i, j), d_in.astype(out.dtype))
        to_weight, to_bias = to_weight + d_out * normal, to_bias + d_out
    store_shares((weight_shares, bias_shares), (ct.bid(1), j), (to_weight, to_bias))
