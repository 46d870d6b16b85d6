"""Runs each direction of a convolution, and compares it with PyTorch's autograd in float64."""

import torch
import torch.nn.functional as F

from tests.ops.helpers import assert_close, exact, noise
from tilec import ops

DIRECTIONS = ("forward", "data", "weight")


def torch_conv(x, w, stride=1, padding=0, dilation=1, groups=1, **_):
    rank = x.ndim - 2
    pads = [(padding, padding)] * rank if isinstance(padding, int) else padding
    padded = F.pad(x, [end for pair in reversed(pads) for end in pair])
    return getattr(F, f"conv{rank}d")(padded, w, None, stride, 0, dilation, groups)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def run(direction, x, w, grad, **options):
    if direction == "forward":
        return ops.conv(x, w, **options)
    if direction == "data":
        return ops.conv_backward_data(grad, w, x.shape, **options)
    return ops.conv_backward_weight(x, grad, w.shape, **options)


def example(x_shape, w_shape, dtype, last=False, **options):
    """The three arrays, and the right result of each direction."""
    x, w = noise(*x_shape, dtype=dtype), noise(*w_shape, dtype=dtype, seed=1)
    y = torch_conv(*(leaves := exact(x, w)), **options)
    grad = noise(*y.shape, dtype=dtype, seed=2)
    results = y, *torch.autograd.grad(y, leaves, grad.double())
    arrays = [channels_last(array) if last else array for array in (x, w, grad)]
    return arrays, dict(zip(DIRECTIONS, results, strict=True))


def check(x_shape, w_shape, dtype=torch.float16, last=False, directions=DIRECTIONS, **options):
    arrays, expected = example(x_shape, w_shape, dtype, last, **options)
    slack = 200 if options.get("tf32") else 1
    for direction in directions:
        assert_close(run(direction, *arrays, **options), expected[direction], dtype, slack)
