"""Block-scaled matrix products, with the scales in the order that cuBLAS takes them in.

It has blocks of 128 rows by 4 scales, in which (r, k) is byte r % 32 * 16 + r // 32 * 4 + k.
An array of scales has the shape (rows / 128, scales in a row / 4, 2, 256).
"""

import ml_dtypes
import numpy as np

from tests.workloads import ZERO, Int, Workload, cdiv, ct, empty, grouped_tile

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
# The types of elements and of scales, and the elements to a scale. A uint8 holds two 4-bit floats.
FORMATS = {"mxfp8": (E4M3, E8M0, 32), "mxfp4": (np.uint8, E8M0, 32), "nvfp4": (np.uint8, E4M3, 16)}


def elements(x, i, k, ROWS: Int, TK: Int):
    if x.dtype == ct.uint8:
        pairs = ct.load(x, (i, k), (ROWS, TK // 2), padding_mode=ZERO)
        return ct.unpack_from_bytes(pairs.reshape((-1,)), ct.float4_e2m1fn).reshape((ROWS, TK))
    return ct.load(x, (i, k), (ROWS, TK), padding_mode=ZERO)


def scales(x, i, k, ROWS: Int, COLUMNS: Int):
    blocks = ct.load(x, (i, k, 0, 0), (ROWS // 128, COLUMNS // 4, 2, 256))
    blocks = blocks.reshape((ROWS // 128, COLUMNS // 4, 32, 4, 4))
    return ct.permute(blocks, (0, 3, 2, 1, 4)).reshape((ROWS, COLUMNS))


@ct.kernel
def scaled_matmul(a, of_a, b, of_b, out, TM: Int, TN: Int, TK: Int, BLOCK: Int) -> None:
    """out = a @ b.T. The scales are padded to whole tiles."""
    i, j = grouped_tile(ct.bid(0), ct.cdiv(a.shape[0], TM), ct.cdiv(b.shape[0], TN))
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(of_a.shape[1] * 4 * BLOCK, TK)):
        left, right = elements(a, i, k, TM, TK), elements(b, j, k, TN, TK)
        p, q = scales(of_a, i, k, TM, TK // BLOCK), scales(of_b, j, k, TN, TK // BLOCK)
        acc = ct.mma_scaled(left, p, ct.transpose(right), ct.transpose(q), acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def draw_operands(a: np.ndarray, of_a: np.ndarray, b: np.ndarray, of_b: np.ndarray) -> None:
    rng = np.random.default_rng(1)
    for x, of_x in ((a, of_a), (b, of_b)):
        of_x[...] = 2.0 ** rng.integers(-3, 1, of_x.shape)
        if x.dtype == np.uint8:
            x[...] = rng.integers(0, 256, x.shape)


def scaled_workload(name: str, m: int = 272, n: int = 304, k: int = 1024) -> Workload:
    dtype, scale_dtype, block = FORMATS[name]
    packing = 2 if dtype is np.uint8 else 1

    def values(x: np.ndarray, of_x: np.ndarray) -> np.ndarray:
        if packing == 2:
            pairs = x.astype(np.uint8)
            x = np.stack([pairs & 15, pairs >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn)
        by_rows = of_x.reshape(len(of_x), -1, 32, 4, 4).transpose(0, 3, 2, 1, 4)
        factors = by_rows.reshape(-1, k // block)[: len(x)].repeat(block, axis=1)
        return x.astype(np.float64).reshape(len(x), k) * factors

    def reference(a, of_a, b, of_b):
        return values(a, of_a) @ values(b, of_b).T

    def operand(rows: int) -> tuple[np.ndarray, ...]:
        of_x = empty(cdiv(rows, 128), k // block // 4, 2, 256, dtype=scale_dtype)
        return empty(rows, k // packing, dtype=dtype), of_x

    inputs, tiles = (*operand(m), *operand(n)), (128, 128, 128 * packing, block)
    grid, rest = (cdiv(m, 128) * cdiv(n, 128),), {"flops": 2 * m * n * k, "adjust": draw_operands}
    return Workload(scaled_matmul, inputs, empty(m, n), tiles, grid, reference, **rest)
