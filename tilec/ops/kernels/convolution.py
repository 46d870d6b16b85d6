"""Convolution as a matrix product, one of whose operands is gathered on the fly.

That operand has a row for each position of the output, and a column for each tap and channel. It
is many times the size of the image, and never exists in memory. The arrays may have any strides:

    x: (batch, *image, groups, channels), whose last two axes `correlate` also takes joined
    w: (groups, filters, *taps, channels)
    bias: (groups, filters)
    y: (batch, *outputs, groups, filters), whose leading axes may be joined
"""

import math
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    DType,
    Flag,
    Index,
    Int,
    Shape,
    split_k_range,
    sum_of_products,
    take_turns,
    tiles_along,
    unravel,
)


@dataclass(frozen=True)
class Window:
    """On each axis, output o and tap f meet the input `o * stride + f * dilation - padding`."""

    taps: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def size(self) -> Any:
        return ct.static_eval(math.prod(self.taps))

    def outputs_of(self, x: ct.Array) -> Index:
        return self.outputs

    def source(self, position: Index, tap: Index) -> Index:
        """The index into x's leading axes. Outside it gathers zeros, which is just the padding."""
        return position[0], *tuple(
            (position[d + 1] * self.stride[d] - self.padding[d]) + tap[d] * self.dilation[d]
            for d in ct.static_iter(range(len(tap)))
        )


@dataclass(frozen=True)
class FixedWindow(Window):
    """In this form the compiler can see that a gather is one that TMA's im2col does.

    The padding is a constant, and `outputs` says how many more there would be at a stride of 1
    than there are inputs.
    """

    padding: Shape
    outputs: Shape

    def outputs_of(self, x: ct.Array) -> Index:
        axes = ct.static_eval(tuple(range(len(self.taps))))
        return tuple(
            (x.shape[d + 1] + self.outputs[d] - 1) // self.stride[d] + 1
            for d in ct.static_iter(axes)
        )


def columns(window: Window, block: Index, lanes: tuple[int, ...]) -> tuple[Index, ct.Tile, Any]:
    """The tap and the channel of each column of a tile, and whether that tap exists.

    `lanes` says how many taps and channels lie side by side, and `block` which of them these are.
    """
    lane = ct.arange(lanes[0] * lanes[1], dtype=ct.int32)[None, :]
    if lanes[0] == 1:
        return unravel(block[0], window.taps), block[1] * lanes[1] + lane, None
    tap, channel = block[0] * lanes[0] + lane // lanes[1], block[1] * lanes[1] + lane % lanes[1]
    return unravel(tap, window.taps), channel, tap < window.size if window.size % lanes[0] else None


@ct.kernel
def correlate(
    x: ct.Array,
    w: ct.Array,
    bias: ct.Array | None,
    y: ct.Array,
    window: Window,
    LANES: Shape,
    TM: Int,
    TN: Int,
    DTYPE: DType,
    PERSISTENT: Flag,
    SPLIT: Flag,
) -> None:
    """A tile has TM positions and TN filters of a group. DTYPE is that of the operands.

    With SPLIT, axis 1 of the grid shares out the sum, and `y` has an axis for that in front.
    """
    if SPLIT:
        ct.grid_dependency_control_launch_dependents()
    outputs = window.outputs_of(x)
    tap_steps, channel_steps = tiles_along((window.size, w.shape[-1]), LANES)
    steps, across = tap_steps * channel_steps, ct.cdiv(y.shape[-1], TN)

    def one_tile(number: Any) -> None:
        i, group, j = unravel(number, (0, y.shape[-2], across))
        row = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
        position = unravel(row, (x.shape[0], *outputs))
        filters = j * TN + ct.arange(TN, dtype=ct.int32)

        def operands(step: int) -> Index:
            tap, channel, exists = columns(window, (step % tap_steps, step // tap_steps), LANES)
            lane = (group, channel) if x.ndim > w.ndim - 1 else (group * w.shape[-1] + channel,)
            patch = ct.gather(x, (*window.source(position, tap), *lane), mask=exists)
            if LANES[0] == 1:
                shape = ct.static_eval((1, TN, *[1] * len(tap), LANES[1]))
                weights = ct.load(w, (group, j, *tap, step // tap_steps), shape)
            else:
                weights = ct.gather(w, (group, filters[:, None], *tap, channel))
            return patch, ct.transpose(weights.reshape((TN, -1)))

        own = split_k_range(steps) if SPLIT else (0, steps)
        acc = sum_of_products(operands, own, (TM, TN), DTYPE)
        if bias is not None:  # Only one part of a split sum takes it.
            acc += ct.where(ct.bid(1) == 0, ct.load(bias, (group, j), (1, TN)).astype(acc.dtype), 0)
        acc = acc.astype(y.dtype)
        if SPLIT:
            ct.store(y, (ct.bid(1), i, group, j), acc[None, :, None, :])
        elif y.ndim == 3:
            ct.store(y, (i, group, j), acc[:, None, :])
        else:
            ct.scatter(y, (*unravel(row, y.shape[:-2]), group, filters[None, :]), acc)

    positions = x.shape[0]
    for n in ct.static_iter(outputs):
        positions *= n
    take_turns(ct.cdiv(positions, TM) * y.shape[-2] * across, PERSISTENT, one_tile)


@ct.kernel
def weight_gradient(
    x: ct.Array,
    dy: ct.Array,
    parts: ct.Array,
    window: Window,
    OUTPUTS: Shape,
    BOX: Shape,
    LANES: Shape,
    TM: Int,
    DTYPE: DType,
) -> None:
    """One block for each TM filters and tile of columns. Axis 1 of the grid splits the sum.

    The sum steps through the batch and the image a BOX at a time. So the positions within a step
    never change, and only the box's corner has to be worked out in the loop.
    """
    tap_blocks, channel_blocks = tiles_along((window.size, parts.shape[-1]), LANES)
    blocks = (0, ct.cdiv(parts.shape[2], TM), channel_blocks, tap_blocks)
    group, i, channel_block, tap_block = unravel(ct.bid(0), blocks)
    tap, channel, _ = columns(window, (tap_block, channel_block), LANES)
    depth, axes = ct.static_eval(math.prod(BOX)), ct.static_eval(tuple(range(len(BOX))))
    within = unravel(ct.arange(depth, dtype=ct.int32)[:, None], BOX)
    offset, strides = window.source(within, tap), (1, *window.stride)
    boxes = tiles_along((dy.shape[0], *OUTPUTS), BOX)
    steps = split_k_range(boxes[0] * ct.static_eval(math.prod(boxes[1:])))

    def operands(step: int) -> Index:
        box = unravel(step, boxes)
        # Where a box overhangs the output, dy is zero, but zero times an infinite input is not.
        inside = None
        for d in ct.static_iter(d for d in axes[1:] if OUTPUTS[d - 1] % BOX[d]):
            fits = within[d] < OUTPUTS[d - 1] - box[d] * BOX[d]
            inside = fits if inside is None else inside & fits
        source = tuple(offset[d] + box[d] * (BOX[d] * strides[d]) for d in ct.static_iter(axes))
        patch = ct.gather(x, (*source, group, channel), mask=inside)
        d_out = ct.load(dy, (*box, group, i), (*BOX, 1, TM)).reshape((depth, TM))
        return ct.transpose(d_out), patch

    acc = sum_of_products(operands, steps, (TM, LANES[0] * LANES[1]), DTYPE)
    filters = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    ct.scatter(parts, (ct.bid(1), group, filters, *tap, channel), acc.astype(parts.dtype))
