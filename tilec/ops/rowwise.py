"""`softmax`, its logarithm, the norms, and their gradients, for rows of any length."""

import math
from typing import Any

from tilec.ops import checks, copies
from tilec.ops.kernels import long_norm
from tilec.ops.kernels import norm as norm_kernels
from tilec.ops.kernels import softmax as softmax_kernels
from tilec.ops.kernels.common import accumulator
from tilec.ops.kernels.moments import epsilon
from tilec.ops.operation import apply
from tilec.ops.plan import Builder
from tilec.ops.tiles import rows as tiles
from tilec.ops.tiles.rows import Kind, Tiling
from tilec.ops.tiling import cdiv, count_splits, count_tiles, cover, fill
from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref

COLUMN_TILE, COLUMNS = 2048, 512  # Of the gradient of a norm whose rows are cut into ranges.


def softmax(x: Any, axis: int = -1, *, dim: int | None = None) -> Any:
    """`exp(x) / exp(x).sum(axis)`, without overflow.

    An element of `-inf` gives 0. A row with nothing else, or with `inf` or NaN, gives NaN.

    Args:
        x: Floats, with any strides. A row may have any length.
        axis: That of the rows.
        dim: torch's name for `axis`.

    Returns:
        An array like `x`.

    Example:
        ```python
        from tilec import ops

        assert ops.softmax(np.float32([1000, 1000, -np.inf])).tolist() == [0.5, 0.5, 0]
        ```
    """
    return apply("softmax", (x,), axis=checks.integer("axis", axis if dim is None else dim))


def log_softmax(x: Any, axis: int = -1, *, dim: int | None = None) -> Any:
    """`x - log(exp(x).sum(axis))`, which stays exact where `softmax` would round to zero.

    Args:
        x: Floats, with any strides. A row may have any length.
        axis: That of the rows.
        dim: torch's name for `axis`.

    Returns:
        An array like `x`.

    Example:
        ```python
        from tilec import ops

        assert ops.log_softmax(np.float32([0, -500])).tolist() == [0, -500]
        ```
    """
    axis = checks.integer("axis", axis if dim is None else dim)
    return apply("log_softmax", (x,), axis=axis, log=True)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis.

    Args:
        x: Floats, with any strides. A row may have any length.
        weight: A vector of any float dtype.
        bias: The same.
        eps: It may be 0. A new value needs no new compilation.

    Returns:
        An array like `x`.

    Example:
        ```python
        from tilec import ops

        assert np.allclose(ops.layer_norm(np.float32([1, 3]), eps=0), [-1, 1])
        ```
    """
    return apply("layer_norm", (x, weight, bias), eps=checks.number("eps", eps), centre=True)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-5) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis.

    Args:
        x: Floats, with any strides. A row may have any length.
        weight: A vector of any float dtype.
        eps: It may be 0. A new value needs no new compilation.

    Returns:
        An array like `x`.

    Example:
        ```python
        from tilec import ops

        assert np.allclose(ops.rms_norm(np.float32([1, -7]), eps=0), [0.2, -1.4])
        ```
    """
    return apply("rms_norm", (x, weight, None), eps=checks.number("eps", eps), centre=False)


def _around(x: Ref, axis: int) -> tuple[int, int, int]:
    """The shape with the axes before `axis` joined, and those after it."""
    shape = x.shape or (1,)
    if not -len(shape) <= axis < len(shape):
        raise TileArgumentError(f"softmax has no axis {axis} in an array of shape {x.shape}")
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _launch_softmax(
    builder: Builder, kernels: tuple[Any, ...], kind: Kind, axis: int, log: bool, *inputs: Ref
) -> tuple[Ref]:
    """`kernels` has that for whole rows, and the two for rows in ranges."""
    shape, out = _around(inputs[0], axis), builder.empty(inputs[0].shape, inputs[0].dtype)
    if not out.size:
        return (out,)
    views, result = [copies.reshaped(builder, x, *shape) for x in inputs], out.reshape(*shape)
    tiling = tiles.choose(views[0], kind, builder.target)
    tile, ranges = tiling.tile, tiling.ranges
    if ranges == 1:
        builder.launch(tiling.hinted(kernels[0]), tiling.blocks, *views, result, tile, log)
        return (out,)
    each = (shape[0], ranges, shape[2]), accumulator(out.dtype)
    arrays = *views, *(builder.empty(*each) for _ in range(kind.reductions))
    builder.launch(kernels[1], (tiling.blocks, ranges), *arrays, tile, tiling.pieces, log)
    builder.follow(kernels[2], count_tiles(shape, tile), *arrays, result, tile, cover(ranges), log)
    return (out,)


def plan_softmax(builder: Builder, x: Ref, *, axis: int, log: bool = False) -> tuple[Ref]:
    checks.one_dtype("log_softmax" if log else "softmax", checks.FLOATS, x=x)
    kernels = softmax_kernels.softmax, softmax_kernels.range_totals, softmax_kernels.long_softmax
    return _launch_softmax(builder, kernels, Kind(1, 1.2, 8, reductions=2), axis, log, x)


def plan_softmax_backward(
    builder: Builder, grad: Ref, out: Ref, *, axis: int, log: bool = False
) -> tuple[Ref]:
    """The gradient of x, from that of the softmax and the softmax itself."""
    checks.one_dtype("softmax's gradient", checks.FLOATS, grad=grad, out=out)
    checks.same_shape("softmax's gradient", "grad", grad, out.shape)
    kernels = (
        softmax_kernels.softmax_backward,
        softmax_kernels.range_dots,
        softmax_kernels.long_softmax_backward,
    )
    words = 1.6 if out.dtype.itemsize == 2 else 2.2  # Narrow elements stay packed until their use.
    return _launch_softmax(builder, kernels, Kind(2, words, 8, reductions=1), axis, log, grad, out)


def _norm_rows(x: Ref, centre: bool, **vectors: Ref | None) -> tuple[int, int]:
    """Check a norm's arguments, and give the number of rows and their length."""
    name = "layer_norm" if centre else "rms_norm"
    checks.one_dtype(name, checks.FLOATS, x=x)
    if not x.ndim:
        raise TileArgumentError(f"{name} needs at least one axis, but x has the shape ()")
    for label, vector in vectors.items():
        if vector:
            checks.one_dtype(name, checks.FLOATS, **{label: vector})
            checks.same_shape(f"{name} of {x.shape}", label, vector, x.shape[-1:])
    return math.prod(x.shape[:-1]), x.shape[-1]


def _measure_ranges(
    builder: Builder, x: Ref, tiling: Tiling, constants: tuple[Any, ...], *gradient: Ref | None
) -> tuple[Ref, int, int]:
    """The moments, and the span and number of the ranges. `gradient` has grad and the weight."""
    shape = 5 if gradient else 3, x.shape[0], tiling.ranges
    moments, grid = builder.empty(shape, accumulator(x.dtype)), (tiling.blocks, tiling.ranges)
    arrays = x, *(gradient or (None, None)), moments
    rest = *constants, tiling.tile, tiling.pieces
    builder.launch(long_norm.range_moments, grid, *arrays, *rest)
    return moments, tiling.tile[1] * tiling.pieces, cover(tiling.ranges)


def plan_norm(
    builder: Builder, x: Ref, weight: Ref | None, bias: Ref | None, *, eps: float, centre: bool
) -> tuple[Ref]:
    """`layer_norm` if `centre`, and otherwise `rms_norm`."""
    shape, out = _norm_rows(x, centre, weight=weight, bias=bias), builder.empty(x.shape, x.dtype)
    if not out.size:
        return (out,)
    rows, result = copies.reshaped(builder, x, *shape), out.reshape(*shape)
    kind = Kind(1, 1.6, 13 + 6 * centre, 1 + centre, vectors=bool(weight) + bool(bias))
    tiling = tiles.choose(rows, kind, builder.target)
    inputs = rows, weight, bias
    constants = epsilon(eps, x.dtype), centre, tiling.tile
    if tiling.ranges == 1:
        builder.launch(tiling.hinted(norm_kernels.norm), tiling.blocks, *inputs, result, *constants)
    else:
        moments, *ranges = _measure_ranges(builder, rows, tiling, constants[:2])
        blocks = count_tiles(shape, tiling.tile)
        builder.follow(long_norm.long_norm, blocks, *inputs, moments, result, *constants, *ranges)
    return (out,)


def plan_norm_backward(
    builder: Builder,
    grad: Ref,
    x: Ref,
    weight: Ref | None,
    bias: Ref | None,
    *,
    eps: float,
    centre: bool,
) -> tuple[Ref, ...]:
    """The gradient of x, then those of the weight and the bias, where they are not None."""
    shape = _norm_rows(x, centre, weight=weight, bias=bias)
    checks.same_shape("a norm's gradient", "grad", grad, x.shape)
    dx, wanted = builder.empty(x.shape, x.dtype), (bool(weight), bool(bias))
    totals = [builder.empty(vector.shape, vector.dtype) for vector in (weight, bias) if vector]
    if not dx.size:
        for total in totals:
            copies.clear(builder, total)
        return dx, *totals
    grad, rows = copies.reshaped(builder, grad, *shape), copies.reshaped(builder, x, *shape)
    inputs, result = (grad, rows, weight), dx.reshape(*shape)
    kind = Kind(2, 3.2 + len(totals), 18 + 8 * centre, 2 + centre, bool(weight), len(totals))
    tiling = tiles.choose(rows, kind, builder.target)
    kernel, arrays = tiling.hinted(norm_kernels.norm_backward), [*inputs, result]
    grid: list[int] = [tiling.blocks]
    sizes: list[Any] = [tiling.tile]
    constants, launch = (epsilon(eps, x.dtype), centre), builder.launch
    if tiling.ranges > 1:
        moments, *ranges = _measure_ranges(builder, rows, tiling, constants, grad, weight)
        tile = fill((shape[0], min(shape[1], COLUMNS)), (1, 0), COLUMN_TILE)
        blocks = cdiv(shape[1], tile[1])
        grid = [blocks, count_splits(blocks, cdiv(shape[0], tile[0]), builder.target)]
        kernel, arrays = long_norm.long_norm_backward, [*inputs, moments, result]
        sizes, launch = [tile, *ranges], builder.follow

    # The blocks along the last axis of the grid each have a share of the vectors' gradients.
    shares = [total[None] for total in totals]
    if grid[-1] > 1:
        shares = [builder.empty((grid[-1], shape[1]), accumulator(x.dtype)) for _ in totals]
    given = iter(shares)
    both = [next(given) if flag else None for flag in wanted]
    launch(kernel, tuple(grid), *arrays, *both, *constants, *sizes)
    if grid[-1] > 1 and totals:
        copies.add_up_vectors(builder, shares, totals)
    return dx, *totals
