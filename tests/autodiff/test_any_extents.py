"""Gradients through tiles whose extents are no powers of two, against central differences."""

import numpy as np
import pytest

import tilec as ct
from tests.autodiff.harness import Problem, check, normal
from tests.workloads import attention

FUNCTIONS = {
    "softmax": lambda x: ct.exp(x - ct.max(x, 1, keepdims=True)) / ct.sum(ct.exp(x), 0),
    "product": lambda x: x * ct.prod(x, 1, keepdims=True),
    "scans": lambda x: (
        ct.cumprod(x, 1) + ct.cumprod(x, 0, reverse=True) + ct.cumsum(x, 1, reverse=True)
    ),
    "combiner": lambda x: (
        x + ct.reduce(x, 1, lambda a, b: ct.sqrt(a * a + b * b), 0, keepdims=True)
    ),
    "moves": lambda x: ct.cat((x[:, 4:], x[::-1, :1], x.reshape((6, 5)).transpose()[:, 1:4]), 1),
    "parts": lambda x: ct.insert(x, (ct.bid(0), 1), ct.extract(x, (1, ct.bid(0)), (3, 4)) * 2),
    "sort": lambda x: ct.sort(x, 1) + ct.sort(x, 0, descending=True),
    "mma": lambda x: ct.tanh(x @ x.transpose()) @ x,
}


@pytest.mark.parametrize(
    "device", ["interpreter", pytest.param("sim:sm_80", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(name, device):
    function = FUNCTIONS[name]

    @ct.kernel
    def kernel(x, out):
        ct.store(out, (ct.bid(0), 0), function(ct.load(x, (ct.bid(0), 1), (5, 6))))

    check(kernel, (2,), normal(10, 13), normal(10, 6), device=device)


@pytest.mark.long
@pytest.mark.parametrize("device", ["sim:sm_80", "sim:sm_90"])
def test_attention_with_heads_of_80(device):
    def problem(dtype):
        arrays = (normal(1, 128, 80, seed=i).astype(np.float16).astype(dtype) for i in range(4))
        return Problem(attention, (2, 1), (*arrays, 0.1, 64, 64, 80), wrt=[0, 1, 2])

    narrow, wide = problem(np.float16), problem(np.float32)
    for got, expected in zip(narrow.gradients(device), wide.gradients(), strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-2)
