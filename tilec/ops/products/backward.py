"""Plans the gradients of a product. A quantised operand is first turned into plain floats."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops import copies
from tilec.ops.kernels import grouped_matmul, quantised
from tilec.ops.kernels.common import accumulator
from tilec.ops.kernels.matmul import Extras
from tilec.ops.kernels.quantised import Blocks, Quantised
from tilec.ops.plan import Builder
from tilec.ops.products.batches import fewest_axes
from tilec.ops.products.forward import multiply, multiply_groups
from tilec.ops.products.operands import Inputs, Settings, operands_of
from tilec.ops.tiling import cdiv, count_tiles, cover
from tilec.runtime.refs import Ref

CONVERTED_TILE, SUMMED_ROWS, SUMMED_COLUMNS = 2048, 32, 64


def plan_matmul_backward(
    builder: Builder, wanted: Sequence[bool], grad: Ref, *inputs: Any, **keywords: Any
) -> list[Ref | None]:
    given, settings = Inputs(*inputs), Settings(**keywords)
    found = operands_of(given, settings)
    pairs = zip(given[:5], wanted, strict=False)
    results = [builder.empty(x.shape, x.dtype) if x and flag else None for x, flag in pairs]
    grad, extras = grad.reshape(*found.matrices), found.extras
    if (to_bias := results[2]) and extras.bias:
        _sum_rows(builder, grad, to_bias.reshape(*extras.bias.values.shape), given.offs)

    dtype = _work_dtype(given, grad)
    operands, kinds = (found.a, found.b), (extras.a, extras.b)
    shapes = found.a.shape, (*found.b.shape[:-2], found.a.shape[-1], found.b.shape[-1])
    sides = [side for side in range(2) if results[side] or results[3 + side]]
    grad = _as_floats(builder, grad, Quantised(), grad.shape, dtype) if sides else grad
    for side in sides:
        other = _as_floats(builder, operands[1 - side], kinds[1 - side], shapes[1 - side], dtype)
        pair = (other.move(-1, -2), grad) if side else (grad, other.move(-1, -2))
        own, scales = results[side], kinds[side].scales
        if own and not scales:
            out = own.reshape(*shapes[side])
        else:
            out = builder.empty(shapes[side], accumulator(dtype))
        _product(builder, given, side, *pair, out, settings.tf32, Extras(factor=extras.factor))
        # Rows after the last group may hold NaN, which their zeros in `out` would not cancel.
        ends = given.offs if side == 0 else None
        if own and scales:
            _dequantise(builder, out, Quantised(scales), own.reshape(*out.shape), ends)
        if (to_scales := results[3 + side]) and scales:
            terms = replace(kinds[side], scales=Blocks(out, (1, 1)))
            sums = to_scales.reshape(*scales.values.shape)
            _sum_blocks(builder, operands[side], terms, out, scales.sides, sums, ends)
    return [*results, None, None]


def _work_dtype(given: Inputs, grad: Ref) -> DType:
    """That of the operands of the gradients' products."""
    is_plain = not (given.scale_a or given.scale_b)
    if given.a.dtype.itemsize > 1 or (is_plain and given.a.dtype is given.b.dtype is grad.dtype):
        return given.a.dtype
    return grad.dtype if grad.dtype.itemsize > 1 else dtypes.float32


def _as_floats(builder: Builder, x: Ref, kind: Quantised, shape: Any, dtype: DType) -> Ref:
    if x.dtype is dtype and kind == Quantised():
        return x
    _dequantise(builder, x, kind, out := builder.empty(shape, dtype, x.order))
    return out


def _dequantise(
    builder: Builder, x: Ref, kind: Quantised, out: Ref, ends: Ref | None = None
) -> None:
    rows = cover(out.shape[-2], 8, 64 if x.order[-1] == x.ndim - 2 else 16)
    tile = rows, cover(out.shape[-1], most=CONVERTED_TILE // rows)
    blocks = math.prod(out.shape[:-2]) * count_tiles(out.shape[-2:], tile)
    builder.launch(quantised.dequantise, blocks, x, out, kind, tile, ends)


def _product(
    builder: Builder, given: Inputs, side: int, x: Ref, y: Ref, out: Ref, tf32: bool, extras: Extras
) -> None:
    """`x @ y`, summed over the axes of the batch that `out` lacks."""
    if offs := given.offs:
        if given.b.ndim == 2 and side == 0:  # Its columns are in groups, so turn it round.
            x, y, out = (z.move(1, 2) for z in (y, x, out))
        multiply_groups(builder, x, y, out, tf32, extras, offs, given.b.ndim == 2 or side == 0)
        return
    if math.prod(out.shape[:-2]) == 1 and x.shape[:-2] == y.shape[:-2]:
        depth = math.prod(y.shape[:-1])  # The batch joins the sum inside the product.
        x = copies.reshaped(builder, x.move(-2, 0), x.shape[-2], depth)
        y, out = copies.reshaped(builder, y, depth, y.shape[-1]), out.reshape(*out.shape[-2:])
    batch = (p if q == 1 else q for p, q in zip(x.shape[:-2], y.shape[:-2], strict=True))
    shape = *batch, *out.shape[-2:]
    full = out if shape == out.shape else builder.empty(shape, accumulator(x.dtype))
    if full.size:
        x, y, view, _ = fewest_axes(x, y, full, extras)
        multiply(builder, x, y, view, tf32, extras)
    if full is not out:
        copies.sum_to(builder, full, out)


def _sum_rows(builder: Builder, grad: Ref, out: Ref, offs: Ref | None) -> None:
    if offs:
        sums = builder.empty((offs.size, 1, grad.shape[2]), accumulator(grad.dtype))
        blocks = offs.size * cdiv(grad.shape[2], SUMMED_COLUMNS)
        arrays = grad[0], offs, sums[:, 0]
        builder.launch(grouped_matmul.add_groups, blocks, *arrays, SUMMED_ROWS, SUMMED_COLUMNS)
    copies.sum_to(builder, sums if offs else grad, out)


def _sum_blocks(
    builder: Builder, x: Ref, kind: Quantised, like: Ref, sides: Any, out: Ref, ends: Ref | None
) -> None:
    """`out` gets the sum of each block of what `x` stands for, whose shape is `like` that."""
    (*batch, m, n), (down, across) = like.shape, out.shape[-2:]
    rows, columns = sides[0] or m, sides[1] or n
    terms = builder.empty((*batch, down * rows, across * columns), like.dtype)
    _dequantise(builder, x, kind, terms, ends)
    by_block = out.reshape(*out.shape[:-2], down, 1, across, 1)
    copies.sum_to(builder, terms.reshape(*batch, down, rows, across, columns), by_block)
