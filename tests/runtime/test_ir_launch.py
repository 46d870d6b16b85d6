"""A kernel that was written straight in tile IR launches like a decorated function."""

from dataclasses import replace

import numpy as np
import pytest

import tilec
from tests.ir.helpers import load, store, trace
from tilec.ir import build, ops
from tilec.ir.core import Param


def scale(x, out, factor):
    block = ops.bid(axis=0)
    store(out, [block], load(x, [block], (8,)) * build.broadcast(factor, (8,)))


@pytest.fixture(autouse=True)
def interpreter():
    with tilec.device("interpreter"):
        yield


def test_one_kernel_serves_arrays_of_any_layout():
    x = np.arange(40, dtype=np.float32)
    kernel = trace(scale, x, x, 1.0)
    for source in (x, x[1:30:2], x[:1], x[:0]):
        out = np.zeros_like(source)
        tilec.launch(None, (5,), kernel, (source, out, 3))
        assert (out == source * 3).all()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.zeros(8), np.zeros(8, np.float32), 1.0), "'p0' has dtype float64"),
        ((np.zeros(8, np.float32), np.zeros((8, 1), np.float32), 1.0), "'p1' .* rank 2"),
        ((np.zeros(8, np.float32), 3, 1.0), "'p1' must be an array"),
        ((np.zeros(8, np.float32), np.zeros(8, np.float32), "2"), "'p2' must be a scalar"),
    ],
)
def test_arguments_must_have_the_kernel_s_types(args, message):
    x = np.zeros(8, np.float32)
    with pytest.raises(tilec.TileArgumentError, match=message):
        tilec.launch(None, (1,), trace(scale, x, x, 1.0), args)


def test_the_kernel_s_own_facts_are_checked():
    x = np.zeros(8, np.float32)
    kernel = trace(scale, x, x, 1.0)
    kernel.params[0] = Param("x", replace(kernel.params[0].facts, extents=(8,)))
    tilec.launch(None, (1,), kernel, (x, x, 1.0))
    with pytest.raises(
        tilec.TileArgumentError, match="'x' must have the extent 8 on axis 0, not 7"
    ):
        tilec.launch(None, (1,), kernel, (x[:7], x, 1.0))
