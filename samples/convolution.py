"""Two-dimensional convolution, as a matrix product whose left operand is gathered on the fly.

Rows are output pixels, columns are filters, and the sum runs over the filter's taps and the input
channels. The unfolded input, which is many times the size of the image, never exists in memory.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct

TM, TN, TK = 128, 128, 64


@ct.kernel
def convolution(
    x,
    w,
    out,
    height,
    width,
    SIDE: ct.Constant[int],
    STRIDE: ct.Constant[int],
    PAD: ct.Constant[int],
):
    """x is (images, rows, columns, channels), and w is (SIDE * SIDE, channels, filters).

    out is (images * height * width, filters).
    """
    i, j = ct.bid(0), ct.bid(1)
    pixel = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    image = pixel // (height * width)
    top = pixel // width % height * STRIDE - PAD
    left = pixel % width * STRIDE - PAD

    acc = ct.zeros((TM, TN), ct.float32)
    for step in range(SIDE * SIDE * ct.cdiv(x.shape[3], TK)):
        k, tap = step // (SIDE * SIDE), step % (SIDE * SIDE)
        channel = k * TK + ct.arange(TK, dtype=ct.int32)[None, :]
        # An index outside the array gathers a zero, which is just the padding that is needed.
        patch = ct.gather(x, (image, top + tap // SIDE, left + tap % SIDE, channel))
        weights = ct.load(w, (tap, k, j), (1, TK, TN)).reshape((TK, TN))
        acc = ct.mma(patch, weights, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def convolution_reference(x, w, side, stride, pad):
    padded = np.pad(x.astype(np.float32), ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), axis=(1, 2))
    unfolded = windows[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3)
    weights = w.astype(np.float32).reshape(-1, w.shape[2])
    return unfolded.reshape(-1, len(weights)) @ weights


def main():
    images, extent, channels, filters = size(gpu=(32, 56, 256, 256), cpu=(2, 10, 64, 96))
    side, stride, pad = 3, 1, 1
    height = width = (extent + 2 * pad - side) // stride + 1
    x, w = noise(images, extent, extent, channels), noise(side * side, channels, filters)
    out = blank(images * height * width, filters)

    grid = (ct.cdiv(len(out), TM), ct.cdiv(filters, TN))
    args = (x, w, out, height, width, side, stride, pad)
    ct.launch(None, grid, convolution, args)

    title = f"{side}x{side} convolution of {images} images of {extent}x{extent}x{channels}"
    check(title, out, convolution_reference(x, w, side, stride, pad), tolerance=1e-2)
    print_rate(grid, convolution, args, flops=2 * out.size * side * side * channels)


if __name__ == "__main__":
    main()
