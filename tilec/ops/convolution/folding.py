"""Turns a convolution of very few channels, such as a first layer, into one of many.

With the channels last, a row of the filter meets one contiguous run of the image. So that run can
stand for the channels of a filter that is one tap wide. The runs of neighbouring outputs overlap:

    pixels    0 . 1 . 2 . 3 . 4 .        3 channels each, padded to 4
    output 0  -----------
    output 1          -----------        with 3 taps and a stride of 2

One launch first copies both operands, to add the padding and to start each run at 16 bytes.
"""

import math
from dataclasses import replace

from tilec.ops.convolution.problem import Axis, Problem
from tilec.ops.kernels import copy as kernels
from tilec.ops.plan import Builder
from tilec.ops.tiling import cdiv, cover, round_up
from tilec.runtime.facts import VECTOR_BYTES
from tilec.runtime.refs import Ref

MOST_PIXELS = 512  # In a tile of the copy.


def is_foldable(problem: Problem, x: Ref, max_bytes: int) -> bool:
    """Not if the copy would be large, or mostly padding."""
    axis, pixel = problem.axes[-1], problem.channels * x.dtype.itemsize
    is_narrow = problem.groups == 1 and problem.channels > 1 and pixel < VECTOR_BYTES
    is_small = (
        x.nbytes * VECTOR_BYTES <= max_bytes * pixel and axis.before + axis.after <= axis.size
    )
    return is_narrow and is_small and axis.taps > 1 and axis.dilation == 1


def fold(builder: Builder, problem: Problem, x: Ref, w: Ref) -> tuple[Problem, Ref, Ref]:
    """An equal problem, with its image and its weights."""
    axis, vector = problem.axes[-1], VECTOR_BYTES // x.dtype.itemsize
    channels = cover(problem.channels, vector // math.gcd(vector, axis.stride))
    x, w, run = x.move(-2, 0)[0], w[0], axis.taps * channels
    widths = len(axis.inputs_of(range(axis.outputs))), axis.taps
    image, weights = (
        builder.empty((*y.shape[:-2], round_up(n, vector // channels), channels), y.dtype)
        for y, n in zip((x, w), widths, strict=True)
    )
    tile = cover(image.shape[-2], most=MOST_PIXELS), channels
    first, rest = (math.prod(y.shape[:-2]) * cdiv(y.shape[-2], tile[0]) for y in (image, weights))
    builder.launch(kernels.pad_both, first + rest, x, w, image, weights, first, axis.before, tile)

    shape, strides = (axis.outputs, 1, run), (axis.stride * channels, 0, 1)
    runs = replace(image, shape=image.shape[:-2] + shape, strides=image.strides[:-2] + strides)
    rows = replace(
        weights, shape=(*weights.shape[:-2], 1, run), strides=(*weights.strides[:-2], 0, 1)
    )
    axes = *problem.axes[:-1], Axis(axis.outputs, 1)
    return replace(problem, channels=run, axes=axes), runs, rows[None]
