"""Two-dimensional convolution, as a matrix product whose left operand is gathered on the fly.

Rows are output pixels, columns are filters, and the sum runs over the filter's taps and the input
channels. The unfolded input, which is many times the size of the image, never exists in memory.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct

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
    for step in range(SIDE * SIDE * ct.cdiv(x.shape[3], TK)):
        tap, k = step % (SIDE * SIDE), step // (SIDE * SIDE)
        down, across = tap // SIDE, tap % SIDE
        channels = k * TK + ct.arange(TK, dtype=ct.int32)[None, :]
        # Outside the image a gather gives zeros, which is just the padding.
        patches = ct.gather(x, (image, top + down, left + across, channels))
        weights = ct.load(w, (j, down, across, k), (TN, 1, 1, TK), padding_mode=ct.PaddingMode.ZERO)
        acc = ct.mma(patches, ct.transpose(weights.reshape((TN, TK))), acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def convolution_reference(x, w, side, stride, pad):
    padded = np.pad(x.astype(np.float32), ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), axis=(1, 2))
    unfolded = windows[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3)
    weights = w.astype(np.float32).reshape(len(w), -1).T
    return unfolded.reshape(-1, len(weights)) @ weights


def main():
    images, extent, channels, filters = size(gpu=(32, 56, 256, 256), cpu=(2, 10, 64, 96))
    side, stride, pad = 3, 1, 1
    height = width = (extent + 2 * pad - side) // stride + 1
    x, w = noise(images, extent, extent, channels), noise(filters, side, side, channels)
    out = blank(images * height * width, filters)

    tm, tn, tk = 128, 128, 64  # A step of the sum takes one tap and 64 channels.
    grid = ct.cdiv(len(out), tm), ct.cdiv(filters, tn)
    args = x, w, out, side, stride, pad, tm, tn, tk
    ct.launch(None, grid, correlate, args)

    title = f"{side}x{side} convolution of {images} images of {extent}x{extent}x{channels}"
    check(title, out, convolution_reference(x, w, side, stride, pad), tolerance=1e-2)
    print_rate(grid, correlate, args, flops=2 * out.size * side * side * channels)


if __name__ == "__main__":
    main()
