"""Convolution written as its definition, to check the tuned kernels. It shares no code with them.

Each lane sums one element of the result, with 64-bit indices, and rounds once. The arrays are

    x: (batch, depth, height, width, groups, channels)
    w: (groups, filters, depth, height, width, channels)
    y: (batch, depth, height, width, groups, filters)
"""

from dataclasses import dataclass
from typing import Any

import tilec as ct

LANES = 256

Wide = ct.IndexedWithInt64[ct.Array]
Count = ct.ScalarInt64[int]


@dataclass(frozen=True)
class Rule:
    """How the outputs, the taps and the inputs of one axis meet."""

    stride: Count
    dilation: Count
    padding: Count

    def input(self, output: Any, tap: Any) -> Any:
        return output * self.stride + tap * self.dilation - self.padding

    def output(self, input: Any, tap: Any) -> Any:
        """-1, which is outside every array, if the input lies between two outputs."""
        distance = input + self.padding - tap * self.dilation
        return ct.where(distance % self.stride == 0, distance // self.stride, -1)


def read(array: ct.Array, *index: Any) -> ct.Tile:
    return ct.gather(array, index).astype(ct.float64 if array.dtype == ct.float64 else ct.float32)


def for_each_element(result: ct.Array, count: int, value_at: Any) -> None:
    block, blocks = ct.bid(0).astype(ct.int64), ct.num_blocks(0).astype(ct.int64)
    for first in range(block * LANES, count, blocks * LANES):
        number = first + ct.arange(LANES, dtype=ct.int64)
        rest, f = ct.divmod(number, result.shape[5])
        rest, e = ct.divmod(rest, result.shape[4])
        rest, d = ct.divmod(rest, result.shape[3])
        rest, c = ct.divmod(rest, result.shape[2])
        a, b = ct.divmod(rest, result.shape[1])
        zero = ct.zeros(LANES, ct.float64 if result.dtype == ct.float64 else ct.float32)
        value = value_at(zero, a, b, c, d, e, f)
        ct.scatter(result, (a, b, c, d, e, f), value.astype(result.dtype))


@ct.kernel
def forward(
    x: Wide,
    w: Wide,
    y: Wide,
    count: Count,
    down: Rule,
    tall: Rule,
    wide: Rule,
    bias: ct.Array | None = None,
) -> None:
    def element(total: Any, n: Any, od: Any, oh: Any, ow: Any, g: Any, k: Any) -> Any:
        for fd in range(w.shape[2]):
            for fh in range(w.shape[3]):
                for fw in range(w.shape[4]):
                    at = down.input(od, fd), tall.input(oh, fh), wide.input(ow, fw)
                    for c in range(w.shape[5]):
                        total += read(x, n, *at, g, c) * read(w, g, k, fd, fh, fw, c)
        return total if bias is None else total + read(bias, g, k).astype(total.dtype)

    for_each_element(y, count, element)


@ct.kernel
def backward_data(
    dx: Wide, w: Wide, dy: Wide, count: Count, down: Rule, tall: Rule, wide: Rule
) -> None:
    def element(total: Any, n: Any, id_: Any, ih: Any, iw: Any, g: Any, c: Any) -> Any:
        for fd in range(w.shape[2]):
            for fh in range(w.shape[3]):
                for fw in range(w.shape[4]):
                    at = down.output(id_, fd), tall.output(ih, fh), wide.output(iw, fw)
                    for k in range(w.shape[1]):
                        total += read(dy, n, *at, g, k) * read(w, g, k, fd, fh, fw, c)
        return total

    for_each_element(dx, count, element)


@ct.kernel
def backward_weight(
    x: Wide, dw: Wide, dy: Wide, count: Count, down: Rule, tall: Rule, wide: Rule
) -> None:
    def element(zero: Any, g: Any, k: Any, fd: Any, fh: Any, fw: Any, c: Any) -> Any:
        # One long sum would stop growing in float32, so each row and each image has its own.
        total = zero
        for n in range(dy.shape[0]):
            of_image = zero
            for od in range(dy.shape[1]):
                for oh in range(dy.shape[2]):
                    of_row = zero
                    for ow in range(dy.shape[3]):
                        at = down.input(od, fd), tall.input(oh, fh), wide.input(ow, fw)
                        of_row += read(x, n, *at, g, c) * read(dy, n, od, oh, ow, g, k)
                    of_image += of_row
            total += of_image
        return total

    for_each_element(dw, count, element)
