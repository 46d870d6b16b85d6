"""Rounding, against a search among a dtype's own values in exact fractions."""

import bisect
import math
import operator
import warnings
from fractions import Fraction

import numpy as np
import pytest

from tilec.ir import dtypes, ops
from tilec.ir.core import OPS, Op
from tilec.ir.numerics import convert

MODES = ["rn", "rz", "rm", "rp", "ra"]
NARROW = [dtypes.float16, dtypes.bfloat16, dtypes.float8_e4m3fn, dtypes.float8_e5m2]
NARROW.append(dtypes.float4_e2m1fn)


def evaluate(kind, *operands, **attrs):
    return Op(kind, [], kind.defaults | attrs, [], None).evaluate(*operands)


def magnitudes(dtype):
    """The finite values that are not negative, in order; an even position is an even value."""
    codes = np.arange(1 << dtype.bitwidth - 1, dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype.numpy).astype(np.float64)
    return values[np.isfinite(values)].tolist()


def choose(exact, below, above, mode, below_is_even):
    """Round a number whose magnitude lies between two neighbours."""
    lean = (abs(exact) - Fraction(below)) - (Fraction(above) - abs(exact))
    up = {
        "rn": lean > 0 or (lean == 0 and not below_is_even),
        "ra": lean >= 0,
        "rz": False,
        "rm": exact < 0,
        "rp": exact > 0,
    }[mode]
    return math.copysign(above if up and abs(exact) != below else below, exact)


def rounded(exact, table, mode):
    i = bisect.bisect_right(table, abs(exact)) - 1
    return choose(Fraction(exact), table[i], table[i + 1], mode, i % 2 == 0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", NARROW)
def test_doubles_near_a_tie_round_once(dtype, mode):
    table = np.array(magnitudes(dtype))
    ties = ((table[:-1] + table[1:]) / 2)[:: 1 + len(table) // 150]
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), table[1:-1:997]])
    x, table = np.concatenate([x, -x]), table.tolist()
    got = convert(x, dtype, mode).astype(np.float64)
    assert got.tobytes() == np.array([rounded(v, table, mode) for v in x.tolist()]).tobytes()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("dtype", "digits"), [(dtypes.bfloat16, 8), (dtypes.float32, 24), (dtypes.float64, 53)]
)
def test_long_integers_round_once(dtype, digits, mode):
    unit = 1 << 63 - digits
    values = [2**62 + k * unit // 2 + d for k in range(5) for d in (-1, 0, 1)][1:]
    values += [-v for v in values]
    expected = [
        choose(v, (k := abs(v) // unit) * unit, (k + 1) * unit, mode, k % 2 == 0) for v in values
    ]
    assert convert(np.array(values), dtype, mode).astype(np.float64).tolist() == expected


def test_overflow():
    x = np.array([1e30, -np.inf, 65520, -65520])
    assert convert(x, dtypes.float16).tolist() == [np.inf, -np.inf, np.inf, -np.inf]
    assert convert(x, dtypes.float16, "rm").tolist() == [65504, -np.inf, 65504, -np.inf]
    assert convert(x, dtypes.float8_e4m3fn).tolist() == [448, -448, 448, -448]
    assert convert(x, dtypes.float8_e5m2).tolist() == [57344, -57344, 57344, -57344]
    assert convert(x, dtypes.float4_e2m1fn).tolist() == [6, -6, 6, -6]


def test_tf32_ties_go_to_even_unless_asked():
    x = np.array([1 + 2**-11, -1 - 2**-11, 1 + 2**-12], np.float32)
    assert convert(x, dtypes.tfloat32).tolist() == [1, -1, 1]
    assert convert(x, dtypes.tfloat32, "ra").tolist() == [1 + 2**-10, -1 - 2**-10, 1]


def test_floats_truncate_to_integers():
    x = np.array([-1.9, 2.9, 2.0**63 + 2048])
    assert convert(x[:2], dtypes.int8).tolist() == [-1, 2]
    assert convert(x[1:], dtypes.uint64).tolist() == [2, 2**63 + 2048]


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_directed_arithmetic_brackets_the_true_value(dtype, name):
    rng = np.random.default_rng(0)
    x, y = (rng.uniform(0.1, 9, (2, 64)) * rng.choice([-1, 1], (2, 64))).astype(dtype.numpy)
    down, up, inwards = (evaluate(OPS[name], x, y, rounding=m) for m in ("rm", "rp", "rz"))
    function = getattr(operator, "truediv" if name == "div" else name)
    for a, b, low, high, near in zip(*(v.tolist() for v in (x, y, down, up, inwards)), strict=True):
        exact = function(Fraction(a), Fraction(b))
        assert low < exact < high or low == exact == high
        assert near == (low if exact > 0 else high)
    assert ((down == up) | (np.nextafter(down, up) == up)).all()


def test_zeros_nans_and_subnormals():
    def signs(kind, x, y, **attrs):
        return repr(evaluate(kind, np.float32(x), np.float32(y), **attrs).tolist())

    assert signs(ops.minimum, [0, -0.0, np.nan], [-0.0, 0, 1]) == "[-0.0, -0.0, 1.0]"
    assert signs(ops.maximum, [0, -0.0, 1], [-0.0, 0, np.nan]) == "[0.0, 0.0, 1.0]"
    assert signs(ops.maximum, [1, np.nan], [np.nan, 1], propagate_nan=True) == "[nan, nan]"
    assert signs(ops.sub, [1, 0], [1, -0.0], rounding="rm") == "[-0.0, 0.0]"
    assert signs(ops.mod, [-4, 4], [2, -2]) == "[0.0, -0.0]"
    assert signs(ops.mul, [-(2.0**-140), 2.0**-100], [2.0**99, 2.0**-30], ftz=True) == "[-0.0, 0.0]"


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_what_is_undefined_neither_raises_nor_warns(dtype):
    edges = [0, -1, 200, np.inf, -np.inf, np.nan] if dtype.is_float else [0, -1, 200, -(2**63)]
    line = convert(np.array(edges), dtype)
    x, y = np.meshgrid(line, line)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for target in dtypes.ALL:
            assert evaluate(ops.cast, x, dtype=target).dtype == target.numpy
        if dtype.is_integer:
            for kind in (ops.floordiv, ops.cdiv, ops.mod, ops.shl, ops.shr, ops.mul):
                assert evaluate(kind, x, y).dtype == dtype.numpy
        elif dtype.is_float and not dtype.restricted:
            for kind in (ops.div, ops.mod, ops.pow_, ops.atan2, ops.minimum):
                assert evaluate(kind, x, y).dtype == dtype.numpy
            for kind in (ops.log, ops.rsqrt, ops.sin, ops.erf, ops.exp):
                assert evaluate(kind, x).dtype == dtype.numpy
            assert evaluate(ops.div, x, y, rounding="rz").dtype == dtype.numpy
            assert evaluate(ops.sqrt, x, rounding="rp").dtype == dtype.numpy
