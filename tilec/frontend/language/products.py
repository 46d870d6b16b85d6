"""Matrix products. A tile of rank 3 is a batch of matrices, and the batch axis broadcasts."""

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import broadcast, cast, common_dtype, common_shape
from tilec.frontend.language.shapes import expand_dims, reshape
from tilec.frontend.language.tile import Tile, describe
from tilec.ir import dtypes, ops
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileTypeError
from tilec.ir.ops.tiles import MMA_ACCUMULATORS, MMA_MIXTURES, SCALE_BLOCKS
from tilec.ir.types import TileType

_FLOAT8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)
_SCALE_BLOCKS = {pair: n for pair, n in SCALE_BLOCKS.items() if pair[0].is_float}


def _product_shape(a: Tile, b: Tile) -> tuple[int, ...]:
    if a.ndim not in (2, 3) or b.ndim not in (2, 3):
        raise TileTypeError(f"a matrix product needs rank 2 or 3, not {a.shape} and {b.shape}")
    if a.shape[-1] != b.shape[-2]:
        raise TileTypeError(
            f"a matrix product needs equal inner extents, not {a.shape} and {b.shape}",
            hint="transpose the second operand" if a.shape[-1] == b.shape[-1] else None,
        )
    return (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def _accumulators(dtype: DType) -> tuple[DType, ...]:
    if dtype not in MMA_ACCUMULATORS:
        legal = ", ".join(map(str, MMA_ACCUMULATORS))
        raise TileTypeError(f"a matrix product takes {legal}, but not {dtype}")
    return MMA_ACCUMULATORS[dtype]


def mma(x: Tile, y: Tile, /, acc: Tile, *, use_fast_acc: bool = False) -> Tile:
    """`x @ y + acc` in the dtype of `acc`, on tensor cores where they apply.

    Nothing is promoted; convert float32 to tfloat32 to trade precision for speed. The two have one
    dtype, or are int8 and uint8, or float8_e4m3fn and float8_e5m2, in either order. `use_fast_acc`
    allows, for 8-bit floats, a sum with less precision.
    """
    a, b, total = checks.tile(x, "x"), checks.tile(y, "y"), checks.tile(acc, "acc")
    shape = _product_shape(a, b)
    if total.shape != shape:
        checks.refuse("acc", f"of the product's shape, {shape}", total)
    if a.dtype is not b.dtype and {a.dtype, b.dtype} not in MMA_MIXTURES:
        raise TileTypeError(
            f"mma needs x and y of one dtype, not {a.dtype} and {b.dtype}",
            hint="convert one with .astype()",
        )
    legal = _accumulators(a.dtype)
    if total.dtype not in legal:
        checks.refuse(f"acc, for {a.dtype} operands,", " or ".join(map(str, legal)), total)
    if checks.flag(use_fast_acc, "use_fast_acc") and a.dtype not in _FLOAT8:
        raise TileTypeError(f"use_fast_acc is for 8-bit floats, not {a.dtype}")
    a, b = (broadcast(t, shape[:-2] + t.shape[-2:]) for t in (a, b))
    return Tile(ops.mma(a.ir, b.ir, total.ir, fast=bool(use_fast_acc)))


def matmul(x: Tile, y: Tile, /) -> Tile:
    """`x @ y` for vectors, matrices or batches, with a result in their common dtype."""
    left, right = checks.tile(x, "x"), checks.tile(y, "y")
    dtype = common_dtype(left, right)
    a = cast(expand_dims(left, 0) if left.ndim == 1 else left, dtype)
    b = cast(expand_dims(right, 1) if right.ndim == 1 else right, dtype)
    *batch, m, n = shape = _product_shape(a, b)
    product = mma(a, b, Tile(TileType(_accumulators(dtype)[0], shape), 0))
    kept = [extent for extent, side in ((m, left), (n, right)) if side.ndim > 1]
    return cast(reshape(product, (*batch, *kept)), dtype)


def _check_scale(x: Tile, scale: Tile, axis: int, name: str) -> None:
    before, depth, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = _SCALE_BLOCKS.get((x.dtype, scale.dtype))
    if blocks is None:
        pairs = "; ".join(f"{a} with {b}" for a, b in _SCALE_BLOCKS)
        raise TileTypeError(f"mma_scaled takes {pairs}; but not {x.dtype} with {scale.dtype}")
    if scale.shape not in [(*before, depth / n, *after) for n in blocks]:
        wanted = f"one scale for every {' or '.join(map(str, blocks))} along axis {axis}"
        checks.refuse(f"{name}_scale, for {describe(x)},", wanted, scale)


def mma_scaled(x: Tile, x_scale: Tile, y: Tile, y_scale: Tile, /, acc: Tile) -> Tile:
    """`mma` of 8-bit or 4-bit floats, where each run of 16 or 32 along K has its own scale."""
    a, b = checks.tile(x, "x"), checks.tile(y, "y")
    p, q = checks.tile(x_scale, "x_scale"), checks.tile(y_scale, "y_scale")
    shape = _product_shape(a, b)
    _check_scale(a, p, a.ndim - 1, "x")
    _check_scale(b, q, b.ndim - 2, "y")
    if (a.dtype, p.dtype) != (b.dtype, q.dtype):
        checks.refuse("the two sides of mma_scaled", "alike in their dtypes", (a, p, b, q))
    if (total := checks.tile(acc, "acc")).shape != shape:
        checks.refuse("acc", f"of the product's shape, {shape}", total)
    if total.dtype is not dtypes.float32:
        checks.refuse("acc, for scaled operands,", "float32", total)
    a, b, p, q = (broadcast(t, shape[:-2] + t.shape[-2:]) for t in (a, b, p, q))
    return Tile(ops.mma(a.ir, b.ir, total.ir, p.ir, q.ir))
