"""Rounding, limits, signs and bits of elements, and Python's own functions of numbers."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import (
    BOOL,
    FLOATS,
    INTEGERS,
    check,
    compute,
    define,
    kernel_text,
    run,
    sample,
)

EDGES = [0.5, 1.5, 2.5, -0.5, -1.5, 0.49999997, 126.5, -0.0, 0.0, -0.3, np.inf, -np.inf, np.nan]


def edges(dtype, seed):
    info, values = ml_dtypes.finfo(dtype), sample(dtype, 64, seed)
    values[:15] = np.array([*EDGES, info.max, info.smallest_subnormal], dtype)
    return np.random.default_rng(seed).permutation(values)


def assert_same(got, wanted):
    """Signs of zeros count."""
    got, wanted = (np.asarray(x).astype(float) for x in (got, wanted))
    np.testing.assert_array_equal(got, wanted)
    assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_of_floats(backend, dtype):
    def function(x, y):
        limited = ct.clip(x, -1, 2.5), ct.clip(x, max=y + 0.125), ct.clip(x, 2, 1)
        whole = ct.round(x), round(x), ct.trunc(x)
        return *whole, ct.copysign(x, y), *limited, ct.isinf(x), ct.isfinite(x)

    x, y = edges(dtype, 0), edges(dtype, 1)
    a, b, bound = (v.astype(float) for v in (x, y, y + dtype.type(0.125)))
    limited = np.clip(a, -1, 2.5), np.clip(a, None, bound), np.clip(a, 2, 1)
    floats = np.rint(a), np.rint(a), np.trunc(a), np.copysign(a, b), *limited
    expected = [*(v.astype(dtype) for v in floats), np.isinf(a), np.isfinite(a)]
    for got, wanted in zip(compute(function, [x, y], expected), expected, strict=True):
        assert_same(got, wanted)


def test_decimals(backend):
    x = np.array([1.2345, -0.005, 25, 35, 3e38, np.nan, 1e-9, 1234.5], np.float32)
    with np.errstate(over="ignore"):
        expected = [np.where(x > 1e38, x, np.round(x, 2)), np.round(x, -1)]
    check(lambda x: (ct.round(x, decimals=2), round(x, -1)), [x], expected)


@pytest.mark.parametrize("dtype", [*INTEGERS, BOOL], ids=str)
def test_functions_of_integers(backend, dtype):
    x = sample(dtype, 64)
    x[:2] = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    expected = [np.bitwise_count(x).astype(np.int32), x, x, np.isinf(x), np.isfinite(x)]
    check(
        lambda x: (ct.bitwise_count(x), ct.round(x), ct.trunc(x), ct.isinf(x), ct.isfinite(x)),
        [x],
        expected,
    )


def nearest(exact, dtype):
    guess = np.array(float(exact)).astype(dtype)
    options = [guess, *(np.nextafter(guess, dtype.type(end)) for end in (-np.inf, np.inf))]
    odd = f"u{dtype.itemsize}"
    return min(options, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(odd) & 1))


@pytest.mark.parametrize("device", ["interpreter", "sim:sm_50", "sim:sm_75", "sim:sm_80"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fma_rounds_once(dtype, device):
    """The last products lie just between two floats, so only a tiny addend can break the tie."""
    info, (x, y) = ml_dtypes.finfo(dtype), (sample(dtype, 64, seed) for seed in range(2))
    z = -(x * y)
    x[32:], y[32:] = 1 + (2 * np.arange(32) + 1) * float(info.eps), 1536
    z[32:] = np.resize([1, 1, -1], 32) * float(info.smallest_normal) / 4
    exact = (
        Fraction(a) * Fraction(b) + Fraction(c)
        for a, b, c in zip(*(v.astype(float) for v in (x, y, z)), strict=True)
    )
    expected = np.array([nearest(v, dtype) for v in exact], dtype)
    assert (expected != x * y + z)[:32].any() and (expected != x * y + z)[32:].any()
    with ct.device(device):
        check(lambda x, y, z: (ct.fma(x, y, z),), [x, y, z], [expected])


def test_fma_promotes_and_keeps_special_values(backend):
    x, n = np.array([np.inf, 0, -0.0, 3e38], np.float32), np.arange(4, dtype=np.int8)
    expected = [np.array(v, np.float32) for v in ([np.nan, 0, -0.0, 0], [np.inf, 1, 2, np.inf])]
    expected.append(n * 100 + n)
    results = compute(
        lambda x, n: (ct.fma(x, 0, -0.0), ct.fma(2, x, n), ct.fma(n, 100, n)), [x, n], expected
    )
    for got, wanted in zip(results, expected, strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize("dtype", [BOOL, FLOATS[0], INTEGERS[3]], ids=str)
def test_any_and_all(backend, dtype):
    x = np.zeros((4, 64), dtype)
    x[1], x[2, 37] = 1, {"f": np.nan, "i": 2**40}.get(dtype.kind, 1)

    def function(x):
        either = 1 if any(x[0]) else 2 if all(x[1]) and not all(x) else 3
        rows = ct.astype(any(ct.all(x[i]) for i in ct.static_iter(range(4))), ct.bool_)
        return ct.any(x, 1), ct.all(x, -1, keepdims=True), ct.int32(either)[None], rows[None]

    check(function, [x], [x.any(1), x.all(1, keepdims=True), np.int32(2), np.True_])


@pytest.mark.parametrize(
    "expression",
    [
        "math.log2(64) + math.sqrt(2) * math.gcd(12, 18, 8)",
        "math.prod((2, 3), start=5) + math.frexp(24.0)[1] + math.comb(70, 69)",
        "math.ceil(math.log(1000, 10)) + math.isclose(1, 1.05, rel_tol=0.1)",
        "(1 << (96 - 1).bit_length()) + (-7).bit_count() + (2.0).is_integer()",
        "round(2.5) + round(3.5) + round(2.675, 2) + round(1250, -2)",
        "any((0, 0.0, None)) + 2 * all((1, 'a')) + 4 * all(())",
    ],
)
def test_python_computes_functions_of_constants(expression):
    body = f"value = ct.ensure_constant({expression})\n"
    text = kernel_text(body + "ct.store(out, 0, ct.float64(value))", "out")
    with ct.device("interpreter"):
        run(define(text, {"ct": ct, "math": math})["k"], out := np.zeros(1))
    assert out[0] == eval(expression)


@pytest.mark.parametrize(
    ("expression", "error", "words"),
    [
        ("math.log2(n)", ct.TileTypeError, "use tilec.log2"),
        ("n.bit_length()", ct.TileTypeError, "bit_length"),
        ("math.sqrt(-1)", ct.TileValueError, "has no value"),
        ("math.gcd(1.5, 2)", ct.TileTypeError, "in the call of gcd"),
        ("math.factorial(25)", ct.TileValueError, "64 bits"),
        ("math.factorial(10**9)", ct.TileValueError, "64 bits"),
        ("math.comb(10**12, 10**9)", ct.TileValueError, "64 bits"),
        ("ct.round(n, -1)", ct.TileTypeError, "a float"),
        ("ct.round(n * 0.5, 99)", ct.TileValueError, "decimals"),
        ("ct.bitwise_count(n * 0.5)", ct.TileTypeError, "an integer"),
        ("any(out)", ct.TileTypeError, "a tile or a tuple"),
    ],
)
def test_refusals(expression, error, words):
    with pytest.raises(error, match=words) as caught:
        run(define(kernel_text(expression), {"ct": ct, "math": math})["k"], np.zeros(1), 3)
    assert caught.value.loc.line == 2
