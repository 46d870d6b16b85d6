"""An array made from a pointer, against NumPy's `as_strided`."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilec as ct
from tests.autodiff.harness import Problem, normal

DEVICES = ["interpreter", "sim:sm_80", "sim:sm_90"]


@ct.kernel
def window(x, y, out, start, shape, strides):
    pointer = ct.where(
        ct.bid(0) == 0, x.slice(0, start, start + 1).foreign_pointer, y.foreign_pointer
    )
    view = ct.Array.from_foreign(pointer, shape, strides)
    ct.store(out, (ct.bid(0), 0), ct.sin(ct.load(view, (0, 0), (8, 8))))


@pytest.mark.parametrize("device", DEVICES)
def test_any_extents_and_strides(device):
    x, y = np.arange(256, dtype=np.float32).reshape(2, 128)
    for shape, strides in ((8, 8), (8, 1)), ((5, 7), (1, 9)), ((8, 3), (0, 2)), ((0, 4), (1, 1)):
        out, expected = np.ones((16, 8), np.float32), np.zeros((2, 8, 8))
        with ct.device(device):
            ct.launch(None, (2,), window, (x, y, out, 3, shape, strides))
        views = [as_strided(base, shape, np.multiply(strides, 4)) for base in (x[3:], y)]
        expected[:, : shape[0], : shape[1]] = np.sin(views)
        np.testing.assert_allclose(out, expected.reshape(16, 8), atol=1e-6)


@ct.kernel
def transposed_in_place(x):
    rows = ct.Array.from_foreign(x.foreign_pointer, (32, 32), (32, 1))
    columns = ct.Array.from_foreign(x.foreign_pointer, (32, 32), (1, 32))
    ct.store(columns, (0, 0), ct.load(rows, (0, 0), (32, 32)))
    ct.store(x, 0, ct.load(x, 0, 1024) + 1)


@pytest.mark.parametrize("device", DEVICES)
def test_accesses_through_several_views_keep_their_order(device):
    x = np.arange(1024, dtype=np.int32)
    with ct.device(device):
        ct.launch(None, (1,), transposed_in_place, (x,))
    assert (x.reshape(32, 32) == np.arange(1024).reshape(32, 32).T + 1).all()


def test_constant_strides_give_wide_accesses_and_an_estimate():
    compiled = ct.compile(transposed_in_place, (np.zeros(1024, np.int32),), "sm_80", grid=(1,))
    assert "ld.global.b32" not in compiled.ptx and "ld.global.v4" in compiled.ptx
    assert compiled.estimate.microseconds > 0


@pytest.mark.parametrize("device", DEVICES[:2])
def test_leaving_the_argument_is_an_error(device):
    x, out = np.zeros(4096, np.float32)[:60], np.zeros((16, 8), np.float32)
    with (
        ct.device(device),
        pytest.raises(ct.TileRuntimeError, match=r"within the 57|out of bounds"),
    ):
        ct.launch(None, (1,), window, (x, x, out, 3, (8, 8), (8, 1)))


@ct.kernel
def through_a_view(x, out, step: ct.Constant[int]):
    windows = ct.Array.from_foreign(x.foreign_pointer, (4, 4), (2, 1))
    rows = ct.Array.from_foreign(out.foreign_pointer, (4, 4), (step, 1))
    ct.store(rows, (0, 0), ct.load(windows, (0, 0), (4, 4)) ** 2)


def test_a_gradient_sums_over_windows_that_overlap_or_is_refused():
    Problem(through_a_view, (1,), (normal(10), normal(16), 4)).check()
    for step, deterministic in (3, False), (4, True):
        with pytest.raises(ct.TileGradientError, match="two of its elements in one place"):
            Problem(through_a_view, (1,), (normal(10), normal(16), step)).check(
                deterministic=deterministic
            )
