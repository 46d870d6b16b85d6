"""`matmul`: batches, any strides, and split sums for tiles too few to fill the GPU."""

import math
from typing import Any

import numpy as np

from tilec.ir.dtypes import DType
from tilec.ops import checks
from tilec.ops.kernels import matmul as kernels
from tilec.ops.kernels.common import accumulator
from tilec.ops.operation import apply
from tilec.ops.plan import Builder
from tilec.ops.tiles import products as tiles
from tilec.ops.tiling import (
    SUMMED_TILE,
    count_tiles,
    fill,
    is_aligned,
    operand_dtype,
    parts_in_flight,
)
from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref


def matmul(a: Any, b: Any, *, tf32: bool = False) -> Any:
    """`a @ b`, with NumPy's rules for vectors and batches, summed in at least float32.

    `tf32` lets float32 inputs be rounded to 10 bits of fraction, to use tensor cores.
    """
    return apply("matmul", (a, b), tf32=bool(tf32))


def plan_matmul(builder: Builder, a: Ref, b: Ref, *, tf32: bool = False) -> tuple[Ref]:
    dtype = checks.one_dtype("matmul", checks.FLOATS + checks.FLOAT8, a=a, b=b)
    given = f"a is {a.shape} and b is {b.shape}"
    if not a.ndim or not b.ndim:
        raise TileArgumentError(f"matmul needs at least one axis on each side, but {given}")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    (m, k), n = left.shape[-2:], right.shape[-1]
    if k != right.shape[-2]:
        raise TileArgumentError(f"matmul needs equal inner extents, but {given}")
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise TileArgumentError(f"matmul cannot broadcast the batches: {given}") from None

    out = builder.empty((*batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1)), dtype)
    left, right = (x[(None,) * (len(batch) + 2 - x.ndim)] for x in (left, right))
    if out.size:
        multiply(builder, *_fewest_axes(left, right, out.reshape(*batch, m, n)), tf32)
    return (out,)


def _fewest_axes(a: Ref, b: Ref, out: Ref) -> tuple[Ref, Ref, Ref]:
    """Fold the batch into the rows if all of it shares one `b`, or else into one axis."""
    count, (m, k), n = math.prod(out.shape[:-2]), a.shape[-2:], b.shape[-1]
    if math.prod(b.shape[:-2]) == 1 and (rows := a.try_reshape(count * m, k)):
        return rows, b.reshape(k, n), out.reshape(count * m, n)
    left, right = (x.try_reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (a, b))
    if left and right and {left.shape[0], right.shape[0]} <= {1, count}:
        return left, right, out.reshape(count, m, n)
    return a, b, out


def multiply(builder: Builder, a: Ref, b: Ref, out: Ref, tf32: bool) -> None:
    """`out = a @ b`, for arrays of one rank."""
    *batch, m, n = out.shape
    k, operand = a.shape[-1], operand_dtype(a.dtype, tf32, builder.target)
    aligned = is_aligned(a) and is_aligned(b)
    product = tiles.Product(m, n, k, math.prod(batch), operand, aligned, splits="last", shares=True)
    launch_products(builder, a, b, out, operand, tiles.choose(builder, product))


def launch_products(
    builder: Builder, a: Ref, b: Ref, out: Ref, operand: DType, tiling: tiles.Tiling
) -> None:
    tile, last = tiling.whole_tile, tiling.split_tiles
    constants = tile, operand, tiling.persistent
    if not last:
        builder.launch(tiling.hinted(kernels.matmul), tiling.blocks, a, b, out, *constants)
        return
    height, width = min(tile[0], out.shape[-2]), tile[1]
    parts = builder.empty((tiling.ranges, last, height, width), accumulator(a.dtype))
    is_all = last == math.prod(out.shape[:-2]) * count_tiles(out.shape[-2:], tile[:2])
    kernel = tiling.hinted(kernels.split_matmul)
    builder.launch(kernel, tiling.blocks, a, b, out, parts, *constants, is_all)
    depth, at_once = parts_in_flight(tiling.ranges)
    strip = fill((height, width), (1, 0), SUMMED_TILE // depth)
    blocks = last * count_tiles((height, width), strip)
    builder.launch(kernels.add_parts, blocks, parts, out, tile, (depth, *strip), at_once)
