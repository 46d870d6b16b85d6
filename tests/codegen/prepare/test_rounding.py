"""float32 operands that TMA rounds to tfloat32 on their way in."""

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import Int, run, whole_numbers

long = pytest.mark.long


@ct.kernel
def rounded_matmul(a, b, out, also, MODE: ct.Constant[ct.RoundingMode], KEEPS: Int):
    acc = ct.zeros((128, 128), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 32)):
        left = ct.load(a, (0, k), (128, 32), padding_mode=ct.PaddingMode.ZERO)
        right = ct.load(b, (k, 0), (32, 128), padding_mode=ct.PaddingMode.ZERO)
        x = ct.astype(left, ct.tfloat32, rounding_mode=MODE)
        acc = ct.mma(x, ct.astype(right, ct.tfloat32, rounding_mode=MODE), acc)
        if KEEPS:
            ct.store(also, (0, k), left)
    ct.store(out, (0, 0), acc)


def multiply(sm, *, mode=ct.RoundingMode.RN, keeps=0, columns=80):
    """Each result is one product of 1 with a number that is a tie, or just beside one."""
    a, b = (whole_numbers(*shape, dtype=np.float32) for shape in ((128, columns), (columns, 128)))
    steps = np.random.default_rng(0).integers(0, 64, (2, 40, 128)) / 8
    a[...], b[...] = 0, 0
    a[:64, :40], b[40:80, 64:] = 1024 + steps[0, :, :64].T, 1024 + steps[1, :, 64:]
    b[np.arange(64) % 40, np.arange(64)] = a[np.arange(64, 128), 40 + np.arange(64) % 40] = 1
    out, also = whole_numbers(128, 128, dtype=np.float32), np.zeros_like(a)
    compiled, _ = run(rounded_matmul, a, b, out, also, mode, keeps, sm=sm)
    whole = np.rint if mode is ct.RoundingMode.RN else np.trunc  # From 1024, 10 bits leave no more.
    np.testing.assert_array_equal(out, whole(a) @ whole(b))
    np.testing.assert_array_equal(also, a * keeps)
    return [recipe.rounds for recipe in compiled.program.tensor_maps if recipe.param < 2]


@pytest.mark.parametrize("sm", [100, *(pytest.param(sm, marks=long) for sm in (90, 120))])
def test_ties_go_to_even(sm):
    assert multiply(sm) == [True, True]


@long
@pytest.mark.parametrize("form", [{"mode": ct.RoundingMode.RZ}, {"columns": 81}])
def test_the_threads_round_what_tma_cannot(form):
    assert not any(multiply(90, **form))


@long
def test_a_tile_that_is_also_needed_whole_is_not_rounded():
    assert not all(multiply(90, keeps=1))
