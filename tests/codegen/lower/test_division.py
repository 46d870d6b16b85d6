"""Division by a broadcast value, and `exp`, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import run
from tests.codegen.lower.test_casts import assert_same

WIDTH = 1024  # One warp, in which each thread has 32 elements of the row.


def divide_rows(x, y, out):
    row = ct.load(x, (ct.bid(0), 0), (1, WIDTH))
    ct.store(out, (ct.bid(0), 0), row / ct.load(y, (ct.bid(0), 0), (1, 1)))


def check(x, y, sm=90):
    """Gives the number of divisions that took the slow path."""
    x, y = np.array(np.broadcast_to(x, (y.size, WIDTH))), y.reshape(-1, 1).copy()
    compiled, counters = run(divide_rows, x, y, out := np.zeros_like(x), sm=sm, grid=(y.size,))
    assert "rcp.rn" in compiled.ptx
    with np.errstate(all="ignore"):
        assert_same(
            out, (x.astype(np.float64) / y.astype(np.float64)).astype(np.float32).astype(x.dtype)
        )
    return counters.count("div")


def floats(rng, shape, low, high):
    """With exponents from `low` to `high`, and either sign."""
    size = np.ldexp(1 + rng.random(shape), rng.integers(low, high, shape, endpoint=True))
    return (size * rng.choice([-1, 1], shape)).astype(np.float32)


@pytest.mark.parametrize("rows", [256, pytest.param(8192, marks=pytest.mark.long)])
def test_quotients_beside_a_tie_round_correctly_with_no_division(rows):
    """x / y is as near as it can be to half-way between two floats, where x * 2**24 = m * y + k."""
    rng = np.random.default_rng(0)
    y = rng.integers(2**23, 2**24, rows) | 1
    y[:8] = 2**24 - 1 - 2 * np.arange(8)
    inverses = np.array([pow(2**24, -1, int(n)) for n in y])
    x = (np.arange(WIDTH) - WIDTH // 2) * inverses[:, None] % y[:, None]
    scales = floats(rng, rows, -60, 60)
    powers = np.copysign(np.exp2(np.frexp(scales)[1]), scales)
    assert check(x.astype(np.float32), (y * powers).astype(np.float32)) == 0


def test_zeros_keep_their_signs_with_no_division():
    assert check(np.resize(np.float32([0, -0.0, 1]), WIDTH), np.float32([3, -3, 1, -1])) == 0


@pytest.mark.long
@pytest.mark.parametrize("sm", [50, 90])
def test_every_pair_of_exponents(sm):
    """Each thread has one exponent, so none is sent to the slow path by another's."""
    rng = np.random.default_rng(1)
    for first in range(-150, 128, 32):
        exponents = np.minimum(first + np.arange(WIDTH) // 4 % 32, 126)
        x = floats(rng, (278, WIDTH), exponents, exponents)
        check(x, floats(rng, 278, np.arange(-151, 127), np.arange(-151, 127)), sm)


def test_ties_among_subnormal_quotients():
    y = np.float32([6, 10, 14, 22, 26, 2**-1 * 3, 2**-4 * 7])
    check((y[:, None] * (np.arange(WIDTH) + 0.5) * 2.0**-149).astype(np.float32), y)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_special_values(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1, 3, info.max, np.inf, np.nan]
    values = np.array([*sizes, *(-x for x in sizes)], dtype)
    check(values[np.arange(WIDTH) // (16 // values.itemsize) % values.size], values)


def test_exp_is_within_two_units_in_the_last_place():
    def kernel(x, out):
        ct.store(out, ct.bid(0), ct.exp(ct.load(x, ct.bid(0), WIDTH)))

    special = [0, -0.0, 1e-30, np.inf, -np.inf, np.nan, 3e38, -3e38, 88.72283, 88.72284]
    x = np.float32([*special, *np.linspace(-110, 90, 64 * WIDTH - len(special))])
    run(kernel, x, out := np.zeros_like(x), grid=(64,))
    with np.errstate(over="ignore"):
        exact = np.exp(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    assert_same(out[~finite], rounded[~finite])
    assert (out[:3] == 1).all()
    assert (abs(out[finite] - exact[finite]) <= 2 * np.spacing(rounded[finite])).all()
