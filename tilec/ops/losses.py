"""`cross_entropy` and its gradient. Neither stores the probabilities."""

import functools
import math
from typing import Any

import numpy as np

from tilec.ops import checks, copies
from tilec.ops.kernels import cross_entropy as kernels
from tilec.ops.kernels.common import accumulator, as_number
from tilec.ops.operation import apply
from tilec.ops.plan import Builder
from tilec.ops.tiles import rows as tiles
from tilec.ops.tiling import count_tiles, cover, fill
from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref

REDUCTIONS = "mean", "sum", "none"
JOINED_TILE = 512


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """`-log_softmax(input, 1)` at each target, as `torch.nn.functional.cross_entropy` defines it.

    Args:
        input: The logits, as (classes,) or (batch, classes, ...).
        target: An integer class for each row. One out of range is an error on the host. On a GPU
            it fails an assertion, as in torch.
        weight: A factor for each class. It has no gradient.
        ignore_index: A row with this target has no loss and no gradient, and is in no mean.
        reduction: "mean" divides by the targets' total weight, "sum" does not, and "none" gives
            each row's loss.
        label_smoothing: The share of each target, from 0 to 1, that is spread over all classes.

    Returns:
        The loss, in the dtype of the logits, or under `torch.autocast` in at least float32.

    Example:
        ```python
        from tilec import ops

        loss = ops.cross_entropy(np.zeros((2, 4), np.float32), np.array([3, -100]))
        assert np.isclose(loss, np.log(4))
        ```
    """
    if reduction not in REDUCTIONS:
        raise TileArgumentError(
            f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}"
        )
    return apply(
        "cross_entropy",
        (input, target, weight),
        ignored=checks.integer("ignore_index", ignore_index, least=-(2**63), most=2**63 - 1),
        reduction=reduction,
        smoothing=checks.fraction("label_smoothing", label_smoothing),
    )


def _check(x: Ref, target: Ref, weight: Ref | None) -> None:
    checks.one_dtype("cross_entropy", checks.FLOATS, input=x)
    checks.one_dtype("cross_entropy", checks.INTEGERS, target=target)
    if not x.ndim or not x.shape[min(x.ndim - 1, 1)]:
        raise TileArgumentError(f"cross_entropy needs at least one class, but input is {x.shape}")
    name, shape = f"cross_entropy of {x.shape}", (1, *x.shape) if x.ndim == 1 else x.shape
    checks.same_shape(name, "target", target, x.shape[:-1][:1] + shape[2:])
    if weight:
        checks.one_dtype(name, checks.FLOATS, weight=weight)
        checks.same_shape(name, "weight", weight, shape[1:2])


def _check_classes(count: int, ignored: int, target: np.ndarray) -> None:
    classes = target.astype(np.int64)
    if len(bad := classes[((classes < 0) | (classes >= count)) & (classes != ignored)]):
        raise TileArgumentError(
            f"cross_entropy has {count} classes, and ignores {ignored}, but a target is {bad[0]}"
        )


def _by_row(builder: Builder, x: Ref, *others: Ref) -> list[Ref]:
    """The logits as (outer, classes, inner), and arrays with a number for each row likewise."""
    outer, classes, *inner = (1, *x.shape) if x.ndim == 1 else x.shape
    rows = [copies.reshaped(builder, y, outer, 1, math.prod(inner)) for y in others]
    return [copies.reshaped(builder, x, outer, classes, math.prod(inner)), *rows]


def plan_cross_entropy(
    builder: Builder,
    input: Ref,
    target: Ref,
    weight: Ref | None,
    *,
    ignored: int,
    reduction: str,
    smoothing: float,
    wide: bool = False,
) -> tuple[Ref, ...]:
    """The loss, which is in at least float32 if `wide`; and what its gradient needs."""
    _check(input, target, weight)
    x, classes = _by_row(builder, input, target)
    dtype = accumulator(input.dtype)
    builder.require(functools.partial(_check_classes, x.shape[1], ignored), target)
    out = builder.empty(target.shape if reduction == "none" else (), dtype if wide else x.dtype)
    saved = builder.empty((3, *classes.shape), dtype)
    if reduction == "none":
        losses = out.reshape(*classes.shape)
    else:
        losses = builder.empty(classes.shape, dtype)
    counts = builder.empty(classes.shape, dtype) if reduction == "mean" else None
    if x.size:
        tiling = tiles.in_ranges(x, builder.target)
        shape = x.shape[0], tiling.ranges, x.shape[2]
        peaks, totals = (builder.empty(shape, dtype) for _ in range(2))
        ranges = weight, peaks, totals, builder.empty(shape, dtype) if smoothing else None
        grid = tiling.blocks, tiling.ranges
        builder.launch(kernels.range_sums, grid, x, *ranges, tiling.tile, tiling.pieces)
        tile = fill(shape, (1, 2, 0), max(JOINED_TILE, cover(tiling.ranges)))
        arrays = x, classes, *ranges, saved, losses, counts
        rules = _targets(ignored, smoothing)
        builder.follow(kernels.row_losses, count_tiles(shape, tile), *arrays, rules, tile)
    if reduction == "none":
        return out, saved
    divisor = builder.empty((1, 1), dtype)
    rows = [y and y.reshape(1, y.size) for y in (losses, counts)]
    builder.follow(kernels.total_loss, 1, *rows, out.reshape(1, 1), divisor)
    return out, saved, divisor


def _targets(ignored: int, smoothing: float) -> kernels.Targets:
    return kernels.Targets(ignored, as_number(smoothing), smoothing > 0)


def plan_cross_entropy_backward(
    builder: Builder,
    grad: Ref,
    input: Ref,
    target: Ref,
    weight: Ref | None,
    out: Ref,
    saved: Ref,
    divisor: Ref | None = None,
    *,
    ignored: int,
    smoothing: float,
    **_: Any,
) -> Ref:
    result = builder.empty(input.shape, input.dtype)
    if result.size:
        x, classes = _by_row(builder, input, target)
        grad = copies.reshaped(builder, grad, *((1, 1, 1) if divisor else classes.shape))
        tile, rules = tiles.in_ranges(x, builder.target).tile, _targets(ignored, smoothing)
        arrays = grad, x, classes, weight, saved, divisor, result.reshape(*x.shape)
        builder.launch(
            kernels.cross_entropy_backward, count_tiles(x.shape, tile), *arrays, rules, tile
        )
    return result
