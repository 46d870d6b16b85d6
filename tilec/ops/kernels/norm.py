"""Layer and RMS normalisation of the rows of a matrix, and their gradients.

A block takes its rows in pieces of one tile. If a tile covers the WHOLE row, the loops vanish and
the row is read from memory only once.
"""

from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import Flag, Pieces, Shape, accumulator, held_if, share, widened


@dataclass(frozen=True)
class Rows:
    """This block's rows of `x`."""

    x: ct.Array
    tile: tuple[int, ...]
    whole: bool

    @property
    def pieces(self) -> Any:
        return 1 if self.whole else ct.cdiv(self.x.shape[1], self.tile[1])

    def columns(self, j: int) -> ct.Tile:
        return j * self.tile[1] + ct.arange(self.tile[1], dtype=ct.int32)

    def reader(self, array: ct.Array) -> Pieces:
        return held_if(self.whole, lambda j: widened(ct.load(array, (ct.bid(0), j), self.tile)))

    def vector(self, array: ct.Array, j: int, absent: int) -> ct.Tile:
        """An empty array stands for no weight or no bias: all of it reads as padding."""
        values = ct.gather(array, self.columns(j), padding_value=absent)
        return values.astype(accumulator(self.x.dtype))

    def mean(self, term: Pieces) -> ct.Tile:
        total = term(0)
        for j in range(1, self.pieces):
            total += term(j)
        return ct.sum(total, axis=1, keepdims=True) / self.x.shape[1]

    def moments(self, values: Pieces, eps: float, centre: bool) -> tuple[Any, Any]:
        """What to subtract from each row, and what to multiply it by."""
        mean = self.mean(values) if centre else 0

        def squares(j: int) -> ct.Tile:
            # The zeros past the row's end did not disturb the mean, but would disturb the variance.
            centred = ct.where(self.columns(j) < self.x.shape[1], values(j) - mean, 0)
            return centred * centred

        return mean, ct.rsqrt(self.mean(squares) + eps)


@ct.kernel
def norm(
    x: ct.Array,
    weight: ct.Array,
    bias: ct.Array,
    out: ct.Array,
    EPS: ct.Constant[float],
    CENTRE: Flag,
    TILE: Shape,
    WHOLE: Flag,
) -> None:
    rows = Rows(x, TILE, WHOLE)
    values = rows.reader(x)
    mean, factor = rows.moments(values, EPS, CENTRE)
    for j in range(rows.pieces):
        normal = (values(j) - mean) * factor
        result = normal * rows.vector(weight, j, 1) + rows.vector(bias, j, 0)
        ct.store(out, (ct.bid(0), j), result.astype(out.dtype))


@ct.kernel
def norm_backward(
    grad: ct.Array,
    x: ct.Array,
    weight: ct.Array,
    out: ct.Array,
    moments: ct.Array,
    EPS: ct.Constant[float],
    CENTRE: Flag,
    TILE: Shape,
    WHOLE: Flag,
) -> None:
    """The gradient of x. Each row's mean and factor go to `moments`, for `column_sums`."""
    rows = Rows(x, TILE, WHOLE)
    values = rows.reader(x)
    mean, factor = rows.moments(values, EPS, CENTRE)
    ct.store(moments, (0, ct.bid(0)), ct.transpose(mean + ct.zeros(factor.shape, factor.dtype)))
    ct.store(moments, (1, ct.bid(0)), ct.transpose(factor))

    def normal(j: int) -> Any:
        return (values(j) - mean) * factor

    grads = rows.reader(grad)
    pull = held_if(WHOLE, lambda j: grads(j) * rows.vector(weight, j, 1))
    shift = rows.mean(pull) if CENTRE else 0
    stretch = rows.mean(lambda j: pull(j) * normal(j))
    for j in range(rows.pieces):
        result = (pull(j) - shift - normal(j) * stretch) * factor
        ct.store(out, (ct.bid(0), j), result.astype(out.dtype))


@ct.kernel(num_worker_warps=4)
def column_sums(
    grad: ct.Array, x: ct.Array, moments: ct.Array, parts: ct.Array, TILE: Shape
) -> None:
    """This block's share of the gradients of the weight, `parts[0]`, and the bias, `parts[1]`."""
    j, (first, last) = ct.bid(0), share(ct.cdiv(x.shape[0], TILE[0]))
    to_weight = to_bias = ct.zeros(TILE, parts.dtype)
    for i in range(first, last):
        mean = ct.transpose(ct.load(moments, (0, i), (1, TILE[0])))
        factor = ct.transpose(ct.load(moments, (1, i), (1, TILE[0])))
        pull = ct.load(grad, (i, j), TILE).astype(parts.dtype)
        to_weight += pull * (widened(ct.load(x, (i, j), TILE)) - mean) * factor
        to_bias += pull
    ct.store(parts, (0, ct.bid(1), j), ct.sum(to_weight, axis=0)[None, None, :])
    ct.store(parts, (1, ct.bid(1), j), ct.sum(to_bias, axis=0)[None, None, :])
