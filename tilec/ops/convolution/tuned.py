"""Plans the fast kernels of each direction, on the views that `Problem` describes.

Forward and backward-data are both *correlations*, and use the same kernels. A group with many
filters is a matrix product. One with few would leave most of each tile empty, so its sums are
done directly, with several groups side by side.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilec.codegen.target import IM2COL_BITS, IM2COL_STRIDE
from tilec.ops import copies
from tilec.ops.convolution import folding
from tilec.ops.convolution.pieces import split
from tilec.ops.convolution.problem import Axis, Problem
from tilec.ops.convolution.settings import Settings
from tilec.ops.kernels import convolution as gemm
from tilec.ops.kernels import depthwise
from tilec.ops.kernels.common import accumulator
from tilec.ops.kernels.convolution import FixedWindow, Window
from tilec.ops.kernels.matmul import Extras
from tilec.ops.kernels.quantised import Blocks
from tilec.ops.plan import Builder
from tilec.ops.products.forward import multiply
from tilec.ops.tiles import products as tiles
from tilec.ops.tiling import cdiv, count_splits, count_tiles, cover, is_aligned, operand_dtype
from tilec.runtime.refs import Ref

FEW_FILTERS = 4  # At most so many in a group are summed directly.
MOST_UNROLLED_TAPS = 9


def forward(
    builder: Builder,
    problem: Problem,
    settings: Settings,
    x: Ref,
    w: Ref,
    y: Ref,
    bias: Ref | None = None,
) -> None:
    """The bias is (groups, filters)."""
    if problem.filters > FEW_FILTERS and folding.is_foldable(problem, x, settings.max_bytes):
        problem, x, w = folding.fold(builder, problem, x, w)
    if problem.filters > FEW_FILTERS:
        x, w = _packed(builder, x, settings), _packed(builder, w, settings)
    for piece in split(problem, x.dtype.itemsize, settings.max_bytes):
        source, target = piece.of(x, y)
        window = _window(problem, piece.padding(problem), target)
        _correlate(builder, source, w, target, window, settings.tf32, bias)


def backward_data(
    builder: Builder, problem: Problem, settings: Settings, dx: Ref, w: Ref, dy: Ref
) -> None:
    """Inputs that are a stride apart meet the same taps, so each such phase is a correlation."""
    swapped = w.permute(0, w.ndim - 1, *range(2, w.ndim - 1), 1)
    if problem.channels > FEW_FILTERS:
        dy = _packed(builder, dy, settings)
        if not (w.dtype.itemsize == 2 and _streams(w)):  # Tensor cores transpose only 16-bit tiles.
            swapped = _packed(builder, swapped, settings)
    for piece in split(problem, dx.dtype.itemsize, settings.max_bytes, own_input=True):
        target, source = piece.of(dx, dy)
        sizes, pads = target.shape[1:-2], piece.padding(problem)
        phases = [list(_phases(*each)) for each in zip(problem.axes, pads, sizes, strict=True)]
        if any(
            len(p) < min(a.stride, n) for p, a, n in zip(phases, problem.axes, sizes, strict=True)
        ):
            copies.clear(builder, target)  # Some inputs meet no tap.
        for phase in itertools.product(*phases):
            inputs, taps, dilation, padding = zip(*phase, strict=True)
            part, weights = target[(slice(None), *inputs)], swapped[(*[slice(None)] * 2, *taps)]
            ones = (1,) * len(phase)
            window = Window(weights.shape[2:-1], ones, dilation, padding, part.shape[1:-2])
            _correlate(builder, source, weights, part, window, settings.tf32)


def _phases(axis: Axis, padding: int, size: int) -> Iterator[tuple[slice, slice, int, int]]:
    """For each phase that meets a tap: its inputs, its taps, and a dilation and a padding.

    Its j-th input and t-th tap meet the output `j + t * dilation - padding`.
    """
    common = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // common
    for tap in range(min(period, axis.taps)):
        output, first = divmod(tap * axis.dilation - padding, axis.stride)
        if first < size:
            inputs, taps = slice(first, None, axis.stride), slice(tap, None, period)
            yield inputs, taps, -axis.dilation // common, output


def backward_weight(
    builder: Builder, problem: Problem, settings: Settings, x: Ref, dw: Ref, dy: Ref
) -> None:
    """Every piece, and every share of a piece's positions, gives a part of the sum."""
    direct = problem.filters <= FEW_FILTERS
    if not direct:
        x, dy = _packed(builder, x, settings), _packed(builder, dy, settings)
    plan_sum = _sum_over_positions if direct else _product_over_positions
    jobs = []
    for piece in split(problem, x.dtype.itemsize, settings.max_bytes):
        image, grad = piece.of(x, dy)
        if image.size:
            kernel, grid, constants = plan_sum(builder, dw, image, grad, settings.tf32)
            window = _window(problem, piece.padding(problem), grad)
            jobs.append((kernel, grid, image, grad, (window, grad.shape[1:-2], *constants)))
    count = sum(grid[1] for _, grid, *_ in jobs)
    parts = dw[None] if count == 1 else builder.empty((count, *dw.shape), accumulator(dw.dtype))
    done = 0
    for kernel, grid, image, grad, rest in jobs:
        builder.launch(kernel, grid, image, grad, parts[done : done + grid[1]], *rest)
        done += grid[1]
    if count != 1:
        copies.add_up(builder, parts, dw)


def _window(problem: Problem, padding: tuple[int, ...], y: Ref) -> Window:
    strides, dilations = zip(*((axis.stride, axis.dilation) for axis in problem.axes), strict=True)
    return Window(problem.taps, strides, dilations, padding, y.shape[1:-2])


def _streams(ref: Ref) -> bool:
    """Whether the last axis can be copied in the whole, aligned words that a pipeline needs."""
    counts = (ref.shape[-1], *ref.strides[:-1])
    return ref.strides[-1] == 1 and all(n * ref.dtype.itemsize % 4 == 0 for n in counts)


def _packed(builder: Builder, ref: Ref, settings: Settings) -> Ref:
    """A product reads each element many times, so one copy with the channels last pays for itself.

    The copy pads the channels with zeros. An array that is large enough to be cut is not copied.
    """
    channels = ref.shape[-1]
    if _streams(ref) or channels == 1 or ref.nbytes > settings.max_bytes:
        return ref
    unit = cover(channels, 4 // ref.dtype.itemsize, 16 // ref.dtype.itemsize)
    packed = builder.empty((*ref.shape[:-1], cdiv(channels, unit) * unit), ref.dtype)
    copies.copy(builder, ref, packed)
    return packed


def _joined(y: Ref) -> Ref:
    """With the batch and the image as few axes as can be, which lets the stores widen."""
    batch, positions = y.shape[0], math.prod(y.shape[1:-2])
    flat = y.try_reshape(batch * positions, *y.shape[-2:])
    return flat or y.try_reshape(batch, positions, *y.shape[-2:]) or y


def _correlate(
    builder: Builder, x: Ref, w: Ref, y: Ref, window: Window, tf32: bool, bias: Ref | None = None
) -> None:
    *pixels, groups, filters = y.shape
    positions, taps = math.prod(pixels), math.prod(window.taps)
    if not x.size and bias:  # The window lies wholly in the padding.
        copies.copy(builder, copies.broadcast(bias, y.shape), y)
    elif not x.size:
        copies.clear(builder, y)
    elif filters <= FEW_FILTERS:
        tile = _direct_tile(x, filters, positions, size=1024)
        blocks = count_tiles((filters, positions, groups), tile[:3])
        builder.launch(
            depthwise.correlate, blocks, x, w, bias, _joined(y), window, tile, _unrolled(taps)
        )
    elif matrices := _as_matrices(x, w, y, window):
        added = Blocks(bias[:, None], (0, 1)) if bias else None
        multiply(builder, *matrices, tf32, Extras(bias=added))
    else:
        _correlate_by_products(builder, x, w, bias, y, window, tf32)


def _correlate_by_products(
    builder: Builder, x: Ref, w: Ref, bias: Ref | None, y: Ref, window: Window, tf32: bool
) -> None:
    *pixels, groups, filters = y.shape
    positions, taps = math.prod(pixels), math.prod(window.taps)
    fixed = _for_im2col(x, w, window) if builder.target.has("tma") else None
    product = tiles.Product(
        positions,
        filters,
        taps * x.shape[-1],
        groups,
        operand_dtype(x.dtype, tf32, builder.target),
        aligned=is_aligned(x) and is_aligned(w),
        gathers="a",
        run=x.shape[-1] if fixed else 0,
        repeats=positions * taps * groups * x.shape[-1] / x.size,
        splits="all",
        shares=True,
        may_trim=True,
    )
    tiling = tiles.choose(builder, product)
    (tm, tn, tk), ranges = tiling.whole_tile, tiling.ranges
    lanes = _lanes(taps, x, tk)
    if fixed and tiles.takes_im2col(product, tk):
        x, window = fixed
    kernel = tiling.hinted(gemm.correlate)
    constants = window, lanes, tm, tn, product.operand, tiling.persistent
    if ranges == 1:
        builder.launch(kernel, tiling.blocks, x, w, bias, _joined(y), *constants, False)
        return
    parts = builder.empty((ranges, positions, groups, filters), accumulator(x.dtype))
    builder.launch(kernel, (tiling.split_tiles, ranges), x, w, bias, parts, *constants, True)
    copies.add_up(builder, parts.reshape(ranges, *y.shape), y)


def _for_im2col(x: Ref, w: Ref, window: Window) -> tuple[Ref, FixedWindow] | None:
    """The image and the window in the form that TMA can serve, if they are within its limits."""
    joined = x.try_reshape(*x.shape[:-2], math.prod(x.shape[-2:]))
    if not (
        joined and joined.strides[-1] == 1 and is_aligned(joined) and x.shape[-1] == w.shape[-1]
    ):
        return None
    # Several numbers may give the same outputs. The one nearest zero serves the most sizes.
    sizes = zip(x.shape[1:-2], window.outputs, window.stride, strict=True)
    extra = tuple(min(max((q - 1) * step + 1 - n, 0), q * step - n) for n, q, step in sizes)
    axes = zip(window.taps, window.dilation, window.padding, extra, strict=True)
    reach = max(abs((taps - 1) * gap) + abs(padding) + abs(e) for taps, gap, padding, e in axes)
    if 2 * reach >= 1 << IM2COL_BITS[joined.ndim] or max(window.stride) > IM2COL_STRIDE:
        return None
    return joined, FixedWindow(window.taps, window.stride, window.dilation, window.padding, extra)


def _as_matrices(x: Ref, w: Ref, y: Ref, window: Window) -> tuple[Ref, Ref, Ref] | None:
    """One tap that takes each input to the same place in the output is a plain product."""
    if {*window.taps, *window.stride} != {1} or any(window.padding) or x.shape[:-1] != y.shape[:-1]:
        return None
    positions, (groups, filters) = math.prod(y.shape[:-2]), y.shape[-2:]
    rows, out = (ref.try_reshape(positions, *ref.shape[-2:]) for ref in (x, y))
    columns = w[:, :filters].reshape(groups, filters, w.shape[-1]).permute(0, 2, 1)
    return (rows.move(1, 0), columns, out.move(1, 0)) if rows and out else None


def _lanes(taps: int, x: Ref, width: int) -> tuple[int, int]:
    """How many taps and channels lie side by side in `width` columns, leaving the fewest empty."""
    channels = x.shape[-1]
    least = min(cover(channels, most=32 // x.dtype.itemsize), width)  # A sector of memory.
    shapes = [(width >> i, 1 << i) for i in reversed(range(width.bit_length())) if 1 << i >= least]
    return min(shapes, key=lambda lanes: count_tiles((taps, channels), lanes))


def _box(pixels: Sequence[int], size: int) -> tuple[int, ...]:
    """The box of `size` positions that covers the batch and the image in the fewest steps."""
    sides = [size >> i for i in range(size.bit_length())]
    inner = [box[::-1] for box in itertools.product(sides, repeat=len(pixels) - 1)]
    boxes = [(size // math.prod(box), *box) for box in inner if math.prod(box) <= size]
    return min(boxes, key=lambda box: count_tiles(pixels, box))


# A kernel, its grid of tiles and ranges of the sum, and its last arguments.
Sum = tuple[Any, tuple[int, int], tuple[Any, ...]]


def _product_over_positions(builder: Builder, dw: Ref, x: Ref, dy: Ref, tf32: bool) -> Sum:
    groups, filters, *filter_shape, channels = dw.shape
    taps, pixels = math.prod(filter_shape), dy.shape[:-2]
    dtype = operand_dtype(x.dtype, tf32, builder.target)
    positions = math.prod(pixels)
    product = tiles.Product(
        filters,
        taps * x.shape[-1],
        positions,
        groups,
        dtype,
        aligned=is_aligned(x) and is_aligned(dy),
        gathers="b",
        repeats=positions * taps * groups * x.shape[-1] / x.size,
        splits="all",
    )
    tiling = tiles.choose(builder, product)
    tm, width, depth = tiling.tile
    lanes, box = _lanes(taps, x, width), _box(pixels, depth)
    blocks = groups * count_tiles((filters, taps, channels), (tm, *lanes))
    return tiling.hinted(gemm.weight_gradient), (blocks, tiling.ranges), (box, lanes, tm, dtype)


def _sum_over_positions(builder: Builder, dw: Ref, x: Ref, dy: Ref, tf32: bool) -> Sum:
    groups, filters, *filter_shape, channels = dw.shape
    taps, positions = math.prod(filter_shape), math.prod(dy.shape[:-2])
    tile = _direct_tile(x, filters, positions, size=512)
    blocks = count_tiles((groups, taps, channels), (tile[2], _unrolled(taps), tile[3]))
    ranges = count_splits(blocks, cdiv(positions, tile[1]), builder.target)
    return depthwise.weight_gradient, (blocks, ranges), (tile, _unrolled(taps))


def _direct_tile(x: Ref, filters: int, positions: int, size: int) -> tuple[int, int, int, int]:
    """(filters, positions, groups, channels). It is wide where neighbours are close in memory."""
    groups, channels = x.shape[-2:]
    tg = tc = 1
    if x.order[-1] >= x.ndim - 2:
        tc = cover(channels, most=32)
        tg = cover(groups, most=64 // tc) if x.strides[-2] == channels else 1
    else:
        size //= 2  # Each element has its own address and bounds, which take registers.
    return cover(filters), cover(positions, most=size // (cover(filters) * tg * tc)), tg, tc


def _unrolled(taps: int) -> int:
    return max(n for n in range(1, MOST_UNROLLED_TAPS + 1) if taps % n == 0)
