"""The softmax of rows of scores that arrive a tile at a time, for scores of any size.

Each row keeps its highest score so far, the *peak*, and the total of its weights. A weight is

    exp2((score - peak) * rate)

That is two instructions before the `exp2`, where `score * rate - shift` is one FMA. The *shift* is
`peak * rate` rounded, so then all of a row's weights are off by one factor, which the total
cancels. The factor stays within 2^8 while the shift is below 2^28. Past that, unequal scores have
weights at least 2^16 apart, which a 16-bit result cannot tell from more. So such a row may round
its rate up to a power of two, and then its shift is exact.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import LOG2_E, DType, Index, Int, Number, accumulator, as_number, exp2

HIGHEST_ROUNDED_SHIFT = 2.0**28
LONGEST_HEAD = 576


@dataclass(frozen=True)
class RunningSoftmax:
    """A state is (peak, shift, total), each with one column."""

    sign: Int  # Of the scale. The rate is positive, so it keeps the order of the scores.
    rate: Number
    floor: ct.Constant[float]  # The first peak. As it is finite, a score of -inf weighs 0, not NaN.
    narrow: DType  # That in which the weights meet the values.
    # Where the FMA is used: the next power of two, and the peak from which that is the rate.
    whole_rate: Any = None
    high_peak: Any = None

    def start(self, rows: int) -> Index:
        zeros = ct.zeros((rows, 1), accumulator(self.narrow))
        peak = zeros + self.floor
        return peak, zeros if self.whole_rate is None else peak * self.whole_rate, zeros

    def row_rates(self, peak: Any) -> Any:
        return ct.where(ct.abs(peak) < self.high_peak, self.rate.single, self.whole_rate)

    def step(self, state: Index, scores: ct.Tile) -> tuple[Index, Any, Any]:
        """The next state, the tile's weights, and the factor by which all earlier ones shrink."""
        old_peak, old_shift, total = state
        peak, shift = ct.maximum(old_peak, ct.max(scores, axis=1, keepdims=True)), old_shift
        if self.whole_rate is not None:
            rates = self.row_rates(peak)
            shift = ct.mul(peak, rates, rounding_mode=ct.RoundingMode.RN)
            weights, decay = exp2(scores * rates - shift), exp2(old_shift - shift)
        else:
            rate = self.rate.of(peak.dtype)
            weights, decay = exp2((scores - peak) * rate), exp2((old_peak - peak) * rate)
        return (peak, shift, total * decay + ct.sum(weights, axis=1, keepdims=True)), weights, decay

    def finish(self, state: Index) -> tuple[Any, Any]:
        """The factor that normalises what the weights have summed, and their total over the peak's.

        A row whose scores are all -inf gives zeros, as in PyTorch.
        """
        peak, shift, total = state
        divisor = total
        if self.whole_rate is not None:
            # Dividing by the peak's weight as it was narrowed gives a lone value back exactly.
            top = exp2(peak * self.row_rates(peak) - shift)
            total = total / top
            divisor = total * top.astype(self.narrow).astype(total.dtype)
        return ct.where(total == 0, 0, 1 / divisor), total

    def weights(self, scores: ct.Tile, peak: ct.Tile, log_total: ct.Tile) -> Any:
        """The softmax again, from a row's last peak. One number could not hold both parts."""
        return exp2((scores - peak) * self.rate.of(peak.dtype) - log_total)


def log_of(total: ct.Tile) -> ct.Tile:
    """As `weights` takes it."""
    return ct.where(total == 0, 0, ct.log2(total))


def running_softmax(scale: float, dtype: ct.DType, biased: bool = False) -> RunningSoftmax:
    """For `softmax(scores * scale)`. The scores are products of `dtype`, unless `biased`."""
    limits = accumulator(dtype).finfo
    least, most = float(limits.smallest_subnormal), float(limits.max)
    sign = 0 if abs(scale) < least else int(math.copysign(1, scale))
    rate = min(abs(scale) * LOG2_E, most) if sign else 1.0
    if dtype.itemsize == 2 and rate > HIGHEST_ROUNDED_SHIFT / most:
        reach = most if biased else min(float(dtype.finfo.max) ** 2 * 2 * LONGEST_HEAD, most)
        whole_rate = 2.0 ** math.ceil(math.log2(rate))
        if reach * whole_rate <= most:  # No shift can overflow.
            high_peak = HIGHEST_ROUNDED_SHIFT / rate
            return RunningSoftmax(sign, as_number(rate), -reach, dtype, whole_rate, high_peak)
    return RunningSoftmax(sign, as_number(rate), -most, dtype)
