"""Convolution and pooling, on arrays shaped (batch, channels, *space), and their gradients.

Both start from a view with an axis for the place of a window and one for the tap within it. The
view never exists in memory: a product or a reduction gathers from the array behind it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilec.graph.model import maths, reductions, views
from tilec.graph.model.index import coordinates
from tilec.graph.model.nodes import Node, Shape
from tilec.graph.model.products import product
from tilec.ir import dtypes
from tilec.ops.tiling import cdiv

PerAxis = int | Sequence[int]


@dataclass(frozen=True)
class Window:
    """Along one axis, tap t of window w covers element `w * stride + t * dilation - padding`."""

    taps: int
    stride: int
    padding: int
    dilation: int
    extent: int  # Of the array.
    count: int  # Of windows.


def slide(
    x: Node,
    op: str,
    space: Shape,
    taps: PerAxis,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    overhang: bool = False,
) -> list[Window]:
    """The windows over `space`. With `overhang`, the last may reach past the padding."""
    options = []
    named = {"size": taps, "stride": stride, "padding": padding, "dilation": dilation}
    for name, given in named.items():
        values = [given] if isinstance(given, int) else list(given)
        if len(values) not in (1, len(space)) or min(values) < int(name != "padding"):
            x.owner.refuse(f"{op} over {len(space)} axes cannot have a {name} of {given}")
        options.append(values * (len(space) // len(values)))
    found = []
    for extent, size, step, pad, gap in zip(space, *options, strict=True):
        room = extent + 2 * pad - (size - 1) * gap - 1
        count = (cdiv(room, step) if overhang else room // step) + 1
        if overhang and (count - 1) * step >= extent + pad:  # No window starts in the padding.
            count -= 1
        if count < 1:
            x.owner.refuse(f"{op} cannot fit a window of {taps} in the extents {space}")
        found.append(Window(size, step, pad, gap, extent, count))
    return found


def unfold(x: Node, windows: Sequence[Window], fill: float = 0) -> Node:
    """From (..., *extents) to (..., *counts, *taps)."""
    lead = x.ndim - len(windows)
    shape = (*x.shape[:lead], *(w.count for w in windows), *(w.taps for w in windows))
    at = coordinates(shape)
    axes = zip(windows, at[lead : x.ndim], at[x.ndim :], strict=True)
    inner = [place * w.stride + tap * w.dilation - w.padding for w, place, tap in axes]
    return views.view(x, "windows", shape, [*at[:lead], *inner], fill=fill)


def spread(x: Node, windows: Sequence[Window], fill: float = 0) -> Node:
    """From (..., *counts) to (..., *extents, *taps): the window that covers an element by a tap."""
    lead = x.ndim - len(windows)
    shape = (*x.shape[:lead], *(w.extent for w in windows), *(w.taps for w in windows))
    at = coordinates(shape)
    axes = zip(windows, at[lead : x.ndim], at[x.ndim :], strict=True)
    starts = [(element + w.padding - tap * w.dilation, w.stride) for w, element, tap in axes]
    position = [*at[:lead], *(start // stride for start, stride in starts)]
    guards = [(start % stride, 1) for start, stride in starts]
    return views.view(x, "spread", shape, position, fill=fill, guards=guards)


def _grouped(x: Node, axis: int, groups: int) -> Node:
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return views.reshape(x, shape)


def _filter(patches: Node, w: Node, channels_last: bool) -> Node:
    """(batch, groups, channels, *space, *taps) by (groups, filters, channels, *taps)."""
    rank = w.ndim - 3
    space, taps = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    pixels, (groups, filters) = [patches.shape[axis] for axis in (0, *space)], w.shape[:2]
    # The sum runs in the weights' own order, and the result is dense along the same axis as the
    # input. Then loads are contiguous, in this layer and the next.
    if channels_last:
        left = views.regroup(patches, [1], [0, *space], [*taps, 2])
        right = views.regroup(w, [0], [*space, 2], [1])
        out = views.reshape(product(left, right, "conv"), (groups, *pixels, filters))
        out = views.move(out, [0, -1], [1, 2])
    else:
        left = views.regroup(w, [0], [1], [2, *space])
        right = views.regroup(patches, [1], [2, *taps], [0, *space])
        out = views.reshape(product(left, right, "conv"), (groups, filters, *pixels))
        out = views.move(out, [2], [0])
    return views.reshape(out, (pixels[0], groups * filters, *pixels[1:]))


def conv(x: Node, w: Node, windows: Sequence[Window], groups: int, channels_last: bool) -> Node:
    """`w` is (filters, channels per group, *taps). The result has the accumulator's dtype."""
    if groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        x.owner.refuse(f"conv with {groups} groups cannot match the shapes {x.shape} and {w.shape}")
    return _filter(_grouped(unfold(x, windows), 1, groups), _grouped(w, 0, groups), channels_last)


def conv_transposed(
    y: Node, w: Node, windows: Sequence[Window], groups: int, channels_last: bool
) -> Node:
    """The gradient of `conv`'s input, from that of its result."""
    patches = _grouped(spread(y, windows), 1, groups)
    return _filter(patches, views.swap(_grouped(w, 0, groups), 1, 2), channels_last)


def conv_weight_gradient(x: Node, y: Node, windows: Sequence[Window], groups: int) -> Node:
    rank = len(windows)
    space, taps = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    left = views.regroup(_grouped(y, 1, groups), [1], [2], [0, *space])
    right = views.regroup(_grouped(unfold(x, windows), 1, groups), [1], [0, *space], [2, *taps])
    shape = (y.shape[1], x.shape[1] // groups, *(w.taps for w in windows))
    return views.reshape(product(left, right, "conv"), shape)


def _taps(windows: Sequence[Window]) -> range:
    return range(-len(windows), 0)


def max_pool(x: Node, windows: Sequence[Window]) -> tuple[Node, Node]:
    """The greatest element of each window, and its number in row-major order within the space."""
    patches = unfold(x, windows, reductions.identity("maximum", x.dtype))
    peak = reductions.reduce(patches, "maximum", _taps(windows))
    numbers = unfold(_numbers(x, windows), windows, reductions.identity("minimum", dtypes.int32))
    chosen = maths.cast(
        reductions.first_match(patches, peak, numbers, _taps(windows)), dtypes.int64
    )
    return views.squeeze(peak, _taps(windows)), views.squeeze(chosen, _taps(windows))


def _numbers(x: Node, windows: Sequence[Window]) -> Node:
    space = [w.extent for w in windows]
    return views.reshape(maths.iota(x.owner, [math.prod(space)]), space)


def max_pool_gradient(y: Node, chosen: Node, windows: Sequence[Window]) -> Node:
    own = views.expand_dims(maths.cast(_numbers(y, windows), chosen.dtype), _taps(windows))
    won = maths.apply("eq", spread(chosen, windows, -1), own)
    return reductions.sum_out(maths.where(won, spread(y, windows), 0), _taps(windows))


def window_sizes(x: Node, windows: Sequence[Window], count_padding: bool) -> Node:
    """How many elements each window covers."""
    sizes = x.owner.full(1, (), dtypes.int32)
    for w in windows:
        if count_padding:
            w = replace(w, extent=w.extent + 2 * w.padding, padding=0)
        if w.padding == 0 and (w.count - 1) * w.stride + w.taps <= w.extent:
            own = x.owner.full(w.taps, (w.count,), dtypes.int32)
        else:
            start = maths.sub(maths.mul(maths.iota(x.owner, [w.count]), w.stride), w.padding)
            end = maths.apply("minimum", maths.add(start, w.taps), w.extent)
            own = maths.sub(end, maths.apply("maximum", start, 0))
        sizes = maths.mul(views.expand_dims(sizes, [-1]), own)
    return sizes


def avg_pool(x: Node, windows: Sequence[Window], sizes: Node) -> Node:
    sums = reductions.sum_out(maths.widen(unfold(x, windows)), _taps(windows))
    return maths.cast(maths.div(sums, maths.cast(sizes, sums.dtype)), x.dtype)


def avg_pool_gradient(y: Node, windows: Sequence[Window], sizes: Node) -> Node:
    shares = maths.div(maths.widen(y), maths.cast(sizes, maths.widen(y).dtype))
    return maths.cast(reductions.sum_out(spread(shares, windows), _taps(windows)), y.dtype)
