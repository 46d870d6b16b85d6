"""What shares a kernel and what shares memory. Every plan is also checked against NumPy."""

import functools
import sys

import numpy as np
import pytest

from tests.graph.helpers import check, layer_norm, noise, plan_for, softmax
from tilec import graph

X, W, B = noise(2, 24, 40), noise(40, 40), noise(40)


def group_norm(x, w, b):
    groups = x.reshape(2, 4, -1)
    normal = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)
    return normal.reshape(x.shape) * b


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.8 * (x + 0.04 * x**3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: softmax(x * 0.1 + b),
        lambda x, w, b: softmax(x, 1),
        lambda x, w, b: layer_norm(x + x[::-1], b, b),
        lambda x, w, b: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * b,
        lambda x, w, b: (x * x).mean(-1) - x.mean(-1) ** 2,
        group_norm,
        lambda x, w, b: gelu(x @ w + b) + x,
        lambda x, w, b: (y := x @ w.T, np.maximum(y, 0).reshape(2, 24, 5, 8).swapaxes(1, 2)),
        lambda x, w, b: (y := gelu(x), y * b, y - 1),
        lambda x, w, b: np.concatenate([x[..., 20:] * -1, x[..., :20]], -1) * b + x,
        lambda x, w, b: np.pad(x, 1).T[::2].reshape(21, -1)[:, :40] @ w,
    ],
)
def test_it_is_one_kernel(function):
    plan = check(function, X, W, B, device="sim", tolerance=2e-5)
    assert len(plan.kernels) == 1 and plan.temporary_bytes == 0


def test_a_convolution_takes_its_epilogue():
    x, w, b = noise(1, 8, 6, 6), noise(8, 8, 3, 3), noise(8, 1, 1)
    plan = plan_for(lambda x, w, b: np.maximum(graph.conv(x, w, padding=1) * b + x, 0), x, w, b)
    assert [kernel.ops for kernel in plan.kernels] == [("conv", "mul", "add", "maximum")]


@pytest.mark.parametrize(
    ("shape", "function", "kernels"),
    [
        ((3, 20000), softmax, 1),
        ((700, 40), lambda x: softmax(x, 0), 1),
        ((40, 9, 33), lambda x: x.max(1), 1),
        ((2, 9000), lambda x: x.cumsum(1), 1),
        ((300_001,), lambda x: x.max(), 2),
        ((3, 20000), lambda x: x @ x.T, 2),
    ],
)
def test_long_and_strided_rows(shape, function, kernels):
    assert len(check(function, noise(*shape), device="sim").kernels) == kernels


def layers(count, x, w, b):
    for _ in range(count):
        x = layer_norm(x + gelu(x @ w), b, b)
    return x


def test_layers_share_their_kernels_and_their_memory():
    short, long = (check(functools.partial(layers, n), X, W / 6, B, tolerance=1e-3) for n in (3, 9))
    assert len(long.kernels) == 18
    assert {k.name for k in long.kernels} == {k.name for k in short.kernels}
    assert long.temporary_bytes == short.temporary_bytes == 2 * X.nbytes


def test_half_precision_is_not_stored_widened():
    def block(x, w):
        y = x @ w
        return y + softmax(y.astype(np.float32) * 2).astype(np.float16)

    x, w = X.astype(np.float16), W.astype(np.float16)
    assert check(block, x, w, tolerance=2e-3).temporary_bytes == x.nbytes


def chain(count, x, w, b):
    return functools.reduce(lambda y, i: np.tanh(y) * y + b * i, range(count), x)


def stencil(count, x, w, b):
    return functools.reduce(lambda y, _: (np.roll(y, 1, 1) + y[::-1]) / 2, range(count), x)


def shuffles(count, x, w, b):
    return functools.reduce(lambda y, _: y.reshape(-1, 30).T.reshape(12, -1).T, range(count), x)


def many_parts(count, x, w, b):
    return sum(x.ravel()[i : i + 40] for i in range(count * 10))


@pytest.mark.parametrize("function", [layers, chain, stencil, shuffles, many_parts])
@pytest.mark.parametrize("steps", [3, pytest.param(6, marks=pytest.mark.long)])
def test_the_work_of_compiling_is_linear(function, steps):
    """Calls are counted, as time depends on what else the machine is doing."""

    def calls(count):
        found = 0

        def tally(frame, event, argument):
            nonlocal found
            found += event == "call"

        sys.setprofile(tally)
        try:
            plan_for(functools.partial(function, count), X, W, B)
        finally:
            sys.setprofile(None)
        return found

    check(functools.partial(function, 3 * steps + 2), X, W / 6, B, tolerance=1e-2)
    assert calls(10 * steps) < 12 * calls(steps)
