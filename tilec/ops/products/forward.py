"""Plans a product: batches, any strides, and split sums for tiles too few to fill the GPU."""

import math
from dataclasses import replace
from typing import Any

from tilec.ir.dtypes import DType
from tilec.ops import copies, lengths
from tilec.ops.kernels import grouped_matmul, segments
from tilec.ops.kernels import matmul as kernels
from tilec.ops.kernels.common import accumulator
from tilec.ops.kernels.lengths import Offsets
from tilec.ops.kernels.matmul import Extras
from tilec.ops.plan import Builder
from tilec.ops.products.batches import fewest_axes
from tilec.ops.products.operands import Inputs, Settings, operands_of, scaled_depths
from tilec.ops.tiles import products as tiles
from tilec.ops.tiling import (
    SUMMED_TILE,
    cdiv,
    count_tiles,
    fill,
    is_aligned,
    operand_dtype,
    parts_in_flight,
)
from tilec.runtime.refs import Ref

PLAIN = Extras()


def plan_matmul(
    builder: Builder,
    a: Ref,
    b: Ref,
    bias: Ref | None = None,
    scale_a: Ref | None = None,
    scale_b: Ref | None = None,
    zero_point: Ref | None = None,
    offs: Ref | None = None,
    **keywords: Any,
) -> tuple[Ref]:
    settings = Settings(**keywords)
    found = operands_of(Inputs(a, b, bias, scale_a, scale_b, zero_point, offs), settings)
    result = builder.empty(found.shape, found.dtype)
    out = result.reshape(*found.matrices)
    if offs:
        of_rows = b.ndim == 3
        shared_out = a.shape[0] if of_rows else a.shape[1]
        ends = Offsets("offs", offs, shared_out, has_zero=False)
        lengths.launch(builder, lengths.require(builder, offs.size, ends))
        multiply_groups(builder, found.a, found.b, out, settings.tf32, found.extras, offs, of_rows)
    elif out.size:
        left, right, out, extras = fewest_axes(found.a, found.b, out, found.extras)
        multiply(builder, left, right, out, settings.tf32, extras)
    return (result,)


def _describe(
    builder: Builder, a: Ref, b: Ref, tf32: bool, extras: Extras, sizes: tuple[int, int, int, int]
) -> tiles.Product:
    return tiles.Product(
        *sizes,
        operand=operand_dtype(a.dtype, tf32, builder.target),
        aligned=is_aligned(a) and is_aligned(b),
        weight_bits=extras.b.bits or (8 if b.dtype.itemsize < a.dtype.itemsize else 0),
        scaled_depth=math.gcd(*scaled_depths(extras)) if a.dtype.itemsize == 1 else 0,
    )


def multiply(
    builder: Builder, a: Ref, b: Ref, out: Ref, tf32: bool, extras: Extras = PLAIN
) -> None:
    """`out = a @ b`, for arrays of one rank."""
    *batch, m, n = out.shape
    sizes = m, n, a.shape[-1], math.prod(batch)
    may_trim = not (extras.a.scales or extras.b.scales or extras.b.bits or extras.b.zeros)
    product = _describe(builder, a, b, tf32, extras, sizes)
    product = replace(product, splits="last", shares=True, may_trim=may_trim)
    launch_products(builder, a, b, out, product.operand, tiles.choose(builder, product), extras)


def launch_products(
    builder: Builder,
    a: Ref,
    b: Ref,
    out: Ref,
    operand: DType,
    tiling: tiles.Tiling,
    extras: Extras = PLAIN,
) -> None:
    tile, last = tiling.whole_tile, tiling.split_tiles
    constants = tile, operand, tiling.persistent
    if not last:
        builder.launch(tiling.hinted(kernels.matmul), tiling.blocks, a, b, out, *constants, extras)
        return
    height, width = min(tile[0], out.shape[-2]), tile[1]
    wide = out.dtype if out.dtype.is_integer else accumulator(a.dtype)
    parts = builder.empty((tiling.ranges, last, height, width), wide)
    is_all = last == math.prod(out.shape[:-2]) * count_tiles(out.shape[-2:], tile[:2])
    kernel = tiling.hinted(kernels.split_matmul)
    builder.launch(kernel, tiling.blocks, a, b, out, parts, *constants, is_all, extras)
    depth, at_once = parts_in_flight(tiling.ranges)
    strip = fill(
        [min(n, side & -side) for n, side in zip((height, width), tile, strict=False)],
        (1, 0),
        SUMMED_TILE // depth,
    )
    blocks = last * count_tiles((height, width), strip)
    builder.follow(kernels.add_parts, blocks, parts, out, tile, (depth, *strip), at_once)


def multiply_groups(
    builder: Builder, a: Ref, b: Ref, out: Ref, tf32: bool, extras: Extras, ends: Ref, of_rows: bool
) -> None:
    """For arrays of rank 3. Tiles are chosen as if the groups were all alike."""
    (_, m, k), n, groups = a.shape, out.shape[2], ends.size
    if not (out.size and groups):
        copies.clear(builder, out)
        return
    sizes = (cdiv(m, groups), n, k, min(groups, m)) if of_rows else (m, n, cdiv(k, groups), groups)
    product = _describe(builder, a, b, tf32, extras, sizes)
    tiling = tiles.choose(builder, product)
    tm, tn, _ = tile = tiling.tile
    down = segments.count_tiles(groups, m, tm) if of_rows else groups * cdiv(m, tm)
    kernel = tiling.hinted(grouped_matmul.grouped_rows if of_rows else grouped_matmul.grouped_sums)
    builder.launch(kernel, down * cdiv(n, tn), a, b, out, tile, product.operand, extras, ends)
