"""A block-scaled matrix product in MXFP8: 8-bit floats, with a power of two for every 32.

Blackwell's tensor cores apply the scales themselves. On earlier GPUs the compiler scales the
operands to bfloat16, so the same kernel runs there, more slowly than a plain product.
"""

import ml_dtypes
import numpy as np

import tilec as ct

# The sizes are m, n and k. A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (4096, 4096, 4096), (72, 48, 256)
BLOCK = 32  # The elements along k that share a scale.
Int = ct.Constant[int]


@ct.kernel
def scaled_matmul(a, a_scales, b, b_scales, out, TM: Int, TN: Int, TK: Int):
    """`out = a @ b.T`. `a` is (m, k) and its scales (m, k / BLOCK), and `b` likewise with n."""
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        left, of_left = ct.load(a, (i, k), (TM, TK)), ct.load(a_scales, (i, k), (TM, TK // BLOCK))
        # Tensor cores read 8-bit operands along k. The order "F" loads a tile transposed.
        right = ct.load(b, (k, j), (TK, TN), order="F")
        of_right = ct.load(b_scales, (k, j), (TK // BLOCK, TN), order="F")
        acc = ct.mma_scaled(left, of_left, right, of_right, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def quantise(x):
    """8-bit floats and their scales, which bring each block's largest magnitude to 256 at most."""
    blocks = x.reshape(len(x), -1, BLOCK)
    scales = np.exp2(np.ceil(np.log2(abs(blocks).max(axis=2))) - 8)
    elements = (blocks / scales[..., None]).reshape(x.shape)
    return elements.astype(ml_dtypes.float8_e4m3fn), scales.astype(ml_dtypes.float8_e8m0fnu)


def restore(elements, scales):
    return elements.astype(np.float32) * scales.astype(np.float32).repeat(BLOCK, axis=1)


def configure(a, a_scales, b, b_scales, out, tm=128, tn=128, tk=128):
    """The grid and the arguments of a launch."""
    grid = ct.cdiv(len(a), tm), ct.cdiv(len(b), tn)
    return grid, (a, a_scales, b, b_scales, out, tm, tn, tk)


def main(m, n, k):
    rng = np.random.default_rng(0)
    a, a_scales = quantise(rng.standard_normal((m, k), np.float32))
    b, b_scales = quantise(rng.standard_normal((n, k), np.float32))
    out = np.full((m, n), np.nan, np.float16)

    grid, args = configure(a, a_scales, b, b_scales, out)
    ct.launch(None, grid, scaled_matmul, args)

    expected = restore(a, a_scales) @ restore(b, b_scales).T
    np.testing.assert_allclose(out, expected, rtol=1e-2, atol=1e-2)
    print(f"MXFP8 matmul {m}x{n}x{k}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, scaled_matmul, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * m * n * k / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
