"""Two-dimensional convolution, as a matrix product whose left operand is gathered on the fly.

The kernel is that of `tilec.ops.conv`. Rows are output pixels, columns are filters, and the sum
runs over the filter's taps and the input channels. The unfolded input, which is many times the
size of the image, never exists in memory.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct
from tilec.ops.kernels.convolution import Window, correlate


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

    window = Window((side, side), (stride, stride), (1, 1), (pad, pad), (height, width))
    grouped = x[..., None, :], w[None], out[:, None]  # Each array gets an axis for its one group.
    tm, tn, lanes = 128, 128, (1, 64)  # A step of the sum takes 1 tap and 64 channels.
    grid = (ct.cdiv(len(out), tm) * ct.cdiv(filters, tn),)
    args = (*grouped, window, lanes, tm, tn, ct.float16, False, False)
    ct.launch(None, grid, correlate, args)

    title = f"{side}x{side} convolution of {images} images of {extent}x{extent}x{channels}"
    check(title, out, convolution_reference(x, w, side, stride, pad), tolerance=1e-2)
    print_rate(grid, correlate, args, flops=2 * out.size * side * side * channels)


if __name__ == "__main__":
    main()
