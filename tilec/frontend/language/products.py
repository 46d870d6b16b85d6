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
    """`x @ y + acc`, on tensor cores where they apply.

    Nothing is promoted, and float32 is multiplied in full precision: convert it to tfloat32 to use
    tensor cores. Any extents work, down to 1x1, and multiples of 16 waste nothing. The order of the
    sum is not specified.

    | `x` and `y` | `acc` |
    |---|---|
    | float16 | float16 or float32 |
    | float8_e4m3fn and float8_e5m2, which may be mixed | float16 or float32 |
    | bfloat16, tfloat32 or float32 | float32 |
    | float64 | float64 |
    | int8 and uint8, which may be mixed | int32 |

    Args:
        x: A tile of (M, K), or a batch of (B, M, K).
        y: A tile of (K, N), or (B, K, N). The batch axis broadcasts.
        acc: What the product is added to, of exactly the result's shape.
        use_fast_acc: For 8-bit floats: allow a sum with less precision, which is quicker on sm_90.

    Returns:
        A tile with the shape and the dtype of `acc`.

    Example in a kernel:
        ```python
        x = ct.astile(((1, 2), (3, 4)), dtype=ct.float16)
        print(ct.mma(x, x, ct.full((2, 2), 0.5, ct.float32)))  # [[7.5, 10.5], [15.5, 22.5]]
        ```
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
    """`x @ y`, for vectors, matrices or batches of matrices.

    It sums in the first dtype that `mma` allows, so float16 is summed in float16, and converts the
    result back, so int8 wraps. In a loop, `mma` into float32 is more accurate, and faster than
    `acc + x @ y`.

    Args:
        x: A tile of (K,), (M, K) or (B, M, K).
        y: A tile of (K,), (K, N) or (B, K, N). The two come to a common dtype, which `mma` must
            take, and the batch axis broadcasts.

    Returns:
        The product, in the common dtype. As in NumPy, a vector adds no axis to it.

    Example in a kernel:
        ```python
        x = ct.astile(((1, 2), (3, 4)), dtype=ct.float32)
        print(ct.matmul(x, x[0]), x[0] @ x[0])  # [5, 11] 5
        ```
    """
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
    """`mma` of 8-bit or 4-bit floats, in which each block along K has a scale of its own.

    Blackwell has instructions for it, which are fastest on 4-bit floats that `unpack_from_bytes`
    gives along K. There, a float8_e4m3fn scale with its sign set stops the kernel. Other GPUs scale
    the operands to bfloat16 first.

    | Elements | Scales | Block |
    |---|---|---|
    | float8_e4m3fn or float8_e5m2 | float8_e8m0fnu | 32 |
    | float4_e2m1fn | float8_e8m0fnu | 16 or 32 |
    | float4_e2m1fn | float8_e4m3fn or float8_e5m3fnu | 16 |

    Args:
        x: A tile of (M, K), or a batch of (B, M, K).
        x_scale: The same shape, with K / block in place of K.
        y: A tile of (K, N) or (B, K, N), with the dtype of `x`.
        y_scale: The same shape, with K / block in place of K, and with the dtype of `x_scale`.
        acc: A float32 tile of the result's shape.

    Returns:
        `acc` plus the product of the scaled operands, as float32.

    Example in a kernel:
        ```python
        x = ct.ones((1, 64), ct.float8_e4m3fn)
        scale = ct.astile(((1, 0.5),), dtype=ct.float8_e8m0fnu)
        acc = ct.zeros((1, 1), ct.float32)
        print(ct.mma_scaled(x, scale, x.transpose(), scale.transpose(), acc))  # [[40]]
        ```
    """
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
