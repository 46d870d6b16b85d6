"""The mean and the spread of rows, for values of any size.

A rounded mean would leave a constant row with a remainder, which a norm then blows up. So a row
is measured from a *pivot* among its own values, and its mean is kept as `pivot + offset`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import Flag, Number, Pieces, accumulator, as_number, widened
from tilec.ops.kernels.rows import held_if, reduce_rows, sum_rows

LONGEST_EXACT_SUM = 2**13  # So many equal 16-bit floats add up in float32 without rounding.


@dataclass(frozen=True)
class Epsilon:
    value: Number
    is_tiny: Flag  # Whether it is too small to hide squares that underflow.


def epsilon(value: float, dtype: ct.DType) -> Epsilon:
    return Epsilon(as_number(value), value < float(accumulator(dtype).finfo.smallest_normal))


@dataclass(frozen=True)
class Rows:
    """The i-th tile of rows of `x`, along so many `pieces` from the `first`.

    If there is `only_one`, the loops vanish and it is read once.
    """

    x: ct.Array
    i: Any
    tile: tuple[int, ...]
    first: Any = 0
    pieces: Any = 1
    only_one: bool = True

    def count(self) -> Any:
        """Of the elements in each row, as a float."""
        side = ct.astype(self.tile[1], self.x.shape[1].dtype)
        count = min(self.x.shape[1] - self.first * side, self.pieces * side)
        return ct.astype(count, accumulator(self.x.dtype))

    def columns(self, j: int) -> Any:
        return (self.first + j) * self.tile[1] + ct.arange(self.tile[1], dtype=ct.int32)

    def exist(self) -> Any:
        return (
            self.i * self.tile[0] + ct.arange(self.tile[0], dtype=ct.int32)[:, None]
            < self.x.shape[0]
        )

    def reader(self, array: ct.Array) -> Pieces:
        return held_if(
            self.only_one, lambda j: widened(ct.load(array, (self.i, self.first + j), self.tile))
        )

    def vector(self, array: ct.Array, j: int) -> ct.Tile:
        return ct.load(array, self.first + j, self.tile[1]).astype(accumulator(self.x.dtype))

    def gain(self, weight: ct.Array | None, j: int = 0) -> Any:
        return 1 if weight is None else self.vector(weight, j)

    def affine(self, normal: ct.Tile, weight: ct.Array | None, bias: ct.Array | None) -> Any:
        scaled = normal * self.gain(weight)
        return scaled if bias is None else scaled + self.vector(bias, 0)

    def mean(self, term: Pieces, shrink: float = 1) -> Any:
        """The terms are added up times `shrink`, a power of two."""
        return sum_rows(lambda j: term(j) * shrink, self.pieces) / (self.count() * shrink)

    def means(self, term: Pieces, other: Pieces) -> Any:
        sums = reduce_rows(lambda j: (term(j), other(j)), self.pieces, (ct.add, ct.add), (0, 0))
        return sums[0] / self.count(), sums[1] / self.count()

    def trimmed(self, term: Pieces) -> Pieces:
        """With zeros past the row's end again, for a sum."""
        return lambda j: ct.where(self.columns(j) < self.x.shape[1], term(j), 0)

    def pivot(self) -> Any:
        """The point nearest zero between both ends, so that an outlier at one costs no digits."""
        first = widened(ct.load(self.x, (self.i, 0), (self.tile[0], 1)))
        last = widened(ct.load(self.x, (self.i, self.x.shape[1] - 1), (self.tile[0], 1)))
        return ct.minimum(ct.maximum(ct.minimum(first, last), 0), ct.maximum(first, last))

    def centred(self, values: Pieces, pivot: Any = None) -> tuple[Pieces, Any]:
        """The values less their mean, with zeros past the end; and the offset."""
        longest = LONGEST_EXACT_SUM * (8 if self.x.dtype == ct.bfloat16 else 1)  # Three bits fewer.
        is_exact = self.x.dtype.bitwidth == 16 and self.tile[1] <= longest
        if pivot is None and is_exact:
            terms = values
        else:
            origin = self.pivot() if pivot is None else pivot
            terms = self.trimmed(lambda j: values(j) - origin)
        shrink = ct.static_eval(0.5 ** (self.tile[1] - 1).bit_length())
        offset = self.mean(terms, 1 if self.x.dtype == ct.float16 else shrink)
        return self.trimmed(lambda j: terms(j) - offset), offset

    def factor(self, values: Pieces, eps: Epsilon) -> Any:
        """`1 / sqrt(mean(values ** 2) + eps)`."""

        def mean_square(unit: float) -> Any:
            mean = self.mean(lambda j: (values(j) * unit) * (values(j) * unit))
            return mean + eps.value.of(mean.dtype, unit) * unit

        return inverse_root(mean_square, self.x.dtype, eps)


def inverse_root(square: Callable[[float], Any], dtype: ct.DType, eps: Epsilon) -> Any:
    """Even where squares overflow or underflow. `square(unit)` is that of values times `unit`."""
    plain = square(1.0)
    factor, tiny = ct.rsqrt(plain), ct.static_eval(float(plain.dtype.finfo.smallest_normal))
    for unit in ct.static_iter(other_units(dtype, eps.is_tiny)):
        is_lost = plain == math.inf if unit < 1 else plain < tiny
        if ct.max(is_lost.astype(ct.int32)) != 0:
            factor = ct.where(is_lost, ct.rsqrt(square(unit)) * unit, factor)
    return factor


def other_units(dtype: ct.DType, is_eps_tiny: bool) -> tuple[float, ...]:
    """Powers of two that bring the squares of a huge or a tiny row into the accumulator's range."""
    if dtype == ct.float16:
        return ()
    limits = accumulator(dtype).finfo
    large = 2.0 ** (int(limits.maxexp) * 5 // 8)
    return (1 / large, large) if is_eps_tiny else (1 / large,)
