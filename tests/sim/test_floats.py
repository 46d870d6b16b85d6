"""Floating-point instructions against exact rational arithmetic, bit for bit."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.sim.kernels import evaluate

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = ["rn", "rz", "rm", "rp"]
TO_INTEGER = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
NAN, INF = math.nan, math.inf


def samples(t, seed, count=100):
    """Nonzero finite values: any bits, ordinary sizes, and few digits, which make ties."""
    rng, size = np.random.default_rng(seed), np.dtype(TYPES[t]).itemsize
    anything = np.frombuffer(rng.bytes(count * size), TYPES[t])
    digits = ml_dtypes.finfo(TYPES[t]).nmant
    short = rng.choice([-1, 1], count) * (1 + 2.0 ** -rng.integers(0, digits + 1, count))
    short *= 2.0 ** -rng.integers(0, digits + 3, count)
    tiny = np.frombuffer(rng.integers(1, 99, 10).astype(f"u{size}"), TYPES[t])
    parts = anything, rng.standard_normal(count).astype(TYPES[t]), short.astype(TYPES[t]), tiny
    values = np.concatenate(parts)
    with np.errstate(invalid="ignore"):
        values[~np.isfinite(values) | (values == 0)] = 1
    return values


def rounded(exact, t, mode):
    info = ml_dtypes.finfo(TYPES[t])
    if exact == 0:
        return -0.0 if mode == "rm" else 0.0
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    size = abs(TO_INTEGER[mode](exact / unit) * unit)
    if size > Fraction(float(info.max)):
        size = float(info.max) if mode in ("rz", "rm" if exact > 0 else "rp") else INF
    return float(size) if exact > 0 else -float(size)


def same(got, want):
    got, want = np.asarray(got).astype(np.float64), np.asarray(want, np.float64)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(want)[got == 0])


def check(opcode, t, mode, oracle, *operands):
    rows = zip(*(map(Fraction, x.tolist()) for x in operands), strict=True)
    same(evaluate(opcode, TYPES[t], *operands), [rounded(oracle(*row), t, mode) for row in rows])


def square_root(x):
    root = math.isqrt(int(x * 4**1200))
    return Fraction(root, 2**1200) + Fraction(root**2 != x * 4**1200, 2**1300)


@pytest.mark.parametrize(
    ("t", "mode"), [("f16", "rn"), ("bf16", "rn"), *((t, m) for t in ("f32", "f64") for m in MODES)]
)
def test_arithmetic_rounds_once(t, mode):
    a, b, c = (samples(t, seed) for seed in range(3))
    check(f"add.{mode}.{t}", t, mode, lambda a, b: a + b, a, b)
    check(f"sub.{mode}.{t}", t, mode, lambda a, b: a - b, a, b)
    check(f"mul.{mode}.{t}", t, mode, lambda a, b: a * b, a, b)
    check(f"fma.{mode}.{t}", t, mode, lambda a, b, c: a * b + c, a, b, c)
    x, y = a[100:300], b[100:300]
    check(f"fma.{mode}.{t}", t, mode, lambda a, b, c: a * b + c, x, y, -x * y)
    if t in ("f32", "f64"):
        check(f"div.{mode}.{t}", t, mode, lambda a, b: a / b, a, b)
        check(f"rcp.{mode}.{t}", t, mode, lambda a: 1 / a, a)
        check(f"sqrt.{mode}.{t}", t, mode, square_root, abs(a))


def test_fma_does_not_round_twice_through_float64():
    a, b, c = np.float32([[1 + 2**-12], [1 + 2**-12], [2**-80]])
    same(evaluate("fma.rn.f32", np.float32, a, b, c), [1 + 2**-11 + 2**-23])


@pytest.mark.parametrize("t", ["f32", "f64"])
@pytest.mark.parametrize("mode", ["rn", "rz"])
def test_fma_of_special_values(t, mode):
    big = float(np.finfo(TYPES[t]).max)
    rows = [(INF, 0, 1, NAN), (big, big, -INF, -INF), (big, 2, -big, big), (-0.0, 1, -0.0, -0.0)]
    rows += [(0, -1, 0, 0), (INF, 1, -INF, NAN), (0, big, 3, 3), (1, 1, NAN, NAN), (1, INF, 1, INF)]
    *operands, want = np.array(rows, TYPES[t]).T.copy()
    same(evaluate(f"fma.{mode}.{t}", TYPES[t], *operands), want)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("t", TYPES)
def test_conversions_to_float(t, mode):
    check(f"cvt.{mode}.{t}.f64", t, mode, lambda a: a, samples("f64", 0))
    check(f"cvt.{mode}.{t}.f32", t, mode, lambda a: a, samples("f32", 0))
    rng = np.random.default_rng(0)
    ties = [2**62 + 2**k + d for k in (9, 38, 54) for d in (-1, 0, 1)]
    whole = np.append(rng.integers(-(2**63), 2**63, 200) >> rng.integers(0, 50, 200), ties)
    for name, dtype in {"s64": np.int64, "u64": np.uint64, "s32": np.int32}.items():
        values = whole.astype(dtype)
        check(f"cvt.{mode}.{t}.{name}", t, mode, lambda a: a, values[values != 0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("t", TYPES)
def test_conversions_to_integer_saturate(t, mode):
    x = np.append(samples(t, 0), np.array([0.5, 1.5, 2.5, -0.5], TYPES[t]))
    whole = [TO_INTEGER[mode](value) for value in x.tolist()]
    assert evaluate(f"cvt.{mode}i.{t}.{t}", TYPES[t], x).tolist() == whole
    for name, dtype in {
        "s32": np.int32,
        "u16": np.uint16,
        "s64": np.int64,
        "u64": np.uint64,
    }.items():
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        got = evaluate(f"cvt.{mode}i.{name}.{t}", dtype, x)
        assert got.tolist() == [max(min(value, high), low) for value in whole]


@pytest.mark.parametrize(
    ("opcode", "operands", "want"),
    [
        ("min.f32", [[NAN, 1, 0, -0.0, 0], [2, NAN, -0.0, 0, 5]], [2, 1, -0.0, -0.0, 0]),
        ("max.f32", [[NAN, 0, -0.0, -0.0, -3], [2, -0.0, 0, -1, -0.0]], [2, 0, 0, -0.0, -0.0]),
        ("max.NaN.f32", [[NAN, 1], [2, 3]], [NAN, 3]),
        ("add.ftz.f32", [[1e-40, 2e-38], [0, -1.9e-38]], [0, 0]),
        ("add.sat.f32", [[0.5, 3, -1, NAN], [0.25, 0, 0, 0]], [0.75, 1, 0, 0]),
        ("copysign.f32", [[-1, 0], [2, -3]], [-2, 3]),
        ("abs.f32", [[-0.0, -2]], [0, 2]),
        ("neg.ftz.f32", [[1e-40, -2]], [-0.0, 2]),
        ("ex2.approx.ftz.f32", [[3, -INF, -140]], [8, 0, 0]),
        ("lg2.approx.f32", [[8, 0, -1]], [3, -INF, NAN]),
        ("rsqrt.approx.f32", [[4, 0]], [0.5, INF]),
        ("div.approx.f32", [[6, 2.0**127], [3, 2.0**127]], [2, 0]),
        ("cvt.rna.tf32.f32", [[1 + 2**-11, -1 - 2**-12, INF]], [1 + 2**-10, -1, INF]),
        ("cvt.rn.tf32.f32", [[1 + 2**-11]], [1]),
    ],
)
def test_edges_of_float32(opcode, operands, want):
    same(evaluate(opcode, np.float32, *np.float32(operands)), want)


def test_comparisons_with_nan():
    a, b = np.float32([1, 2, 3, NAN]), np.float32([2, 2, 2, 2])
    truths = {"lt": "1000", "ltu": "1001", "ne": "1010", "neu": "1011", "equ": "0101"}
    for name, want in (truths | {"geu": "0111", "num": "1110", "nan": "0001"}).items():
        assert evaluate(f"setp.{name}.f32", bool, a, b).tolist() == [x == "1" for x in want]
    x = np.float32([0, 1e-40, 1, INF, NAN])
    assert evaluate("testp.subnormal.f32", bool, x).tolist() == [False, True, False, False, False]
    assert evaluate("cvt.rzi.s32.f32", np.int32, x).tolist() == [0, 0, 1, 2**31 - 1, 0]


@pytest.mark.parametrize("t", ["f16", "bf16"])
@pytest.mark.parametrize(("name", "arity"), [("add", 2), ("fma.rn", 3), ("max", 2), ("neg", 1)])
def test_pairs_agree_with_single_values(t, name, arity):
    operands = [samples(t, seed) for seed in range(arity)]
    pairs = evaluate(f"{name}.{t}x2", np.uint32, *(x.view(np.uint32) for x in operands))
    same(pairs.view(TYPES[t]), evaluate(f"{name}.{t}", TYPES[t], *operands))


@pytest.mark.parametrize(
    ("name", "dtype", "largest"),
    [("e4m3x2", ml_dtypes.float8_e4m3fn, 448), ("e5m2x2", ml_dtypes.float8_e5m2, 57344)],
)
def test_fp8_saturates_and_puts_the_first_operand_on_top(name, dtype, largest):
    high, low = np.float32([[1e9, -INF, NAN], [1, 2.01, -0.0]])
    packed = evaluate(f"cvt.rn.satfinite.{name}.f32", np.uint16, high, low)
    want = [1, largest, 2, -largest, -0.0, NAN]
    same(packed.view(dtype), want)
    same(evaluate(f"cvt.rn.f16x2.{name}", np.uint32, packed).view(np.float16), want)
