"""Two-dimensional convolution, as a matrix product whose left operand is gathered on the fly.

Rows are output pixels, columns are filters, and the sum runs over the filter's taps and the input
channels. The unfolded input, which is many times the size of the image, never exists in memory.
"""

import numpy as np

import tilec as ct

# The sizes are images, their side, channels and filters.
# A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (32, 56, 256, 256), (2, 10, 64, 96)
Int = ct.Constant[int]


@ct.kernel
def correlate(x, w, out, SIDE: Int, STRIDE: Int, PAD: Int, TM: Int, TN: Int, TK: Int):
    """`x` is (images, height, width, channels), and `w` is (filters, SIDE, SIDE, channels)."""
    i, j = ct.bid(0), ct.bid(1)
    height = (x.shape[1] + 2 * PAD - SIDE) // STRIDE + 1
    width = (x.shape[2] + 2 * PAD - SIDE) // STRIDE + 1
    pixel = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    image = pixel // width // height
    top, left = pixel // width % height * STRIDE - PAD, pixel % width * STRIDE - PAD

    acc = ct.zeros((TM, TN), ct.float32)
    # A step of the sum takes one tap and TK channels.
    for step in range(SIDE * SIDE * ct.cdiv(x.shape[3], TK)):
        tap, k = step % (SIDE * SIDE), step // (SIDE * SIDE)
        down, across = tap // SIDE, tap % SIDE
        channels = k * TK + ct.arange(TK, dtype=ct.int32)[None, :]
        # Outside the image a gather gives zeros, which is just the padding.
        patches = ct.gather(x, (image, top + down, left + across, channels))
        weights = ct.load(w, (j, down, across, k), (TN, 1, 1, TK))
        acc = ct.mma(patches, ct.transpose(weights.reshape((TN, TK))), acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def reference(x, w, side, stride, pad):
    padded = np.pad(x.astype(np.float32), ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), axis=(1, 2))
    unfolded = windows[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3)
    weights = w.astype(np.float32).reshape(len(w), -1).T
    return unfolded.reshape(-1, len(weights)) @ weights


def configure(x, w, out, stride, pad, tm=128, tn=128, tk=64):
    """The grid and the arguments of a launch. `out` is (pixels, filters)."""
    grid = ct.cdiv(len(out), tm), ct.cdiv(len(w), tn)
    return grid, (x, w, out, w.shape[1], stride, pad, tm, tn, tk)


def main(images, extent, channels, filters, side=3, stride=1, pad=1):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((images, extent, extent, channels), np.float32).astype(np.float16)
    w = rng.standard_normal((filters, side, side, channels), np.float32).astype(np.float16)
    height = width = (extent + 2 * pad - side) // stride + 1
    out = np.full((images * height * width, filters), np.nan, np.float16)

    grid, args = configure(x, w, out, stride, pad)
    ct.launch(None, grid, correlate, args)

    np.testing.assert_allclose(out, reference(x, w, side, stride, pad), rtol=1e-2, atol=1e-2)
    title = f"{side}x{side} convolution of {images} images of {extent}x{extent}x{channels}"
    print(f"{title}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, correlate, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * len(out) * w.size / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
