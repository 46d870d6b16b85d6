"""Every value of each packed format, in every place of its word, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import Int, run
from tests.codegen.lower.test_casts import assert_same

LONG = pytest.mark.long
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32]
TARGETS = [80, *(pytest.param(sm, marks=LONG) for sm in (50, 75, 90))]
# Each byte in each place, beside neighbours that have all their bits clear, set and mixed.
VALUES = np.arange(256, dtype=np.uint8)
BYTES = np.concatenate(
    [
        np.roll(np.stack([VALUES, *[other] * 3], 1), place, 1).ravel()
        for other in (VALUES & 0, VALUES | 255, ~VALUES, VALUES * 37)
        for place in range(4)
    ]
)


def check(formula, *inputs, sm):
    """`formula(cast, dtype, x, y)` works alike on tiles and on arrays, for each float dtype."""

    def kernel(xs, ys, half, brain, single):
        x, y = ct.load(xs, ct.bid(0), 2048), ct.load(ys, ct.bid(0), 2048)
        for out in ct.static_iter((half, brain, single)):
            ct.store(out, ct.bid(0), formula(ct.astype, out.dtype, x, y))

    def cast(x, dtype):
        return x.astype(np.float64 if x.dtype.kind in "iu" else x.dtype).astype(dtype)

    x, y = (np.array(z) for z in (inputs * 2)[:2])
    outs = [np.zeros(x.size, dtype) for dtype in FLOATS]
    compiled, _ = run(kernel, x, y, *outs, sm=sm, grid=(x.size // 2048,))
    for out in outs:
        with np.errstate(over="ignore", invalid="ignore"):
            assert_same(out, formula(cast, out.dtype, x, y))
    return compiled.ptx


def plain(cast, to, x, y):
    return cast(x, to)


def low(cast, to, x, y):
    return cast(x & 15, to)


def high(cast, to, x, y):
    return cast(x >> 4, to)


def low_with_its_sign(cast, to, x, y):
    return cast((x << 4) >> 4, to)


def flipped(cast, to, x, y):
    return cast(((x & 15) ^ 8) - 8, to)


def less_an_integer(cast, to, x, y):
    return cast(((x >> 4) & 15) - 8, to)


def less_a_float(cast, to, x, y):
    return cast(x & 15, to) - 8


def plus_too_much(cast, to, x, y):
    return cast(x & 15, to) + 2040


def wrapping(cast, to, x, y):
    return cast(x + 100, to)


def across_bytes(cast, to, x, y):
    return cast((x >> 5) & 63, to) + cast((x >> 21) & 7, to)


def top_of_a_word(cast, to, x, y):
    return cast(x >> 22, to)


def integer_zero_point(cast, to, x, y):
    return cast((x & 15) - ((y >> 4) & 15) - 1, to)


def float_zero_point(cast, to, x, y):
    return cast(x, to) - cast(y, to)


def by_any_count(cast, to, x, y):
    return cast((x >> ((y & 1) * 4)) & 15, to)


OF_BYTES = [plain, low, high, low_with_its_sign, flipped, less_an_integer, less_a_float]
OF_BYTES += [plus_too_much, wrapping]


def mostly_long(cases, every):
    return [pytest.param(*x, marks=[LONG] if i % every else []) for i, x in enumerate(cases)]


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize(
    ("formula", "dtype"), mostly_long([(f, t) for f in OF_BYTES for t in (np.int8, np.uint8)], 5)
)
def test_bytes_and_nibbles(sm, formula, dtype):
    ptx = check(formula, BYTES.view(dtype), sm=sm)
    may_wrap = formula is wrapping or dtype is np.uint8
    assert sm < 80 or may_wrap or "cvt.rn.f32.s32" not in ptx


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize(
    "formula",
    [across_bytes, *(pytest.param(f, marks=LONG) for f in (top_of_a_word, plain, by_any_count))],
)
@pytest.mark.parametrize(
    "dtype", [np.int32, *(pytest.param(t, marks=LONG) for t in (np.uint32, np.int64, np.uint64))]
)
def test_fields_of_words(sm, formula, dtype):
    words = BYTES.view(np.int32).astype(dtype)
    check(formula, words, words[::-1], sm=sm)


@LONG
@pytest.mark.parametrize("sm", [50, 80, 90])
@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_every_short(sm, dtype):
    check(plain, np.arange(2**16).astype(dtype), sm=sm)


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize(
    "formula", [integer_zero_point, pytest.param(float_zero_point, marks=LONG)]
)
@pytest.mark.parametrize("dtype", [np.int8, pytest.param(np.uint8, marks=LONG)])
def test_every_byte_with_every_zero_point(sm, formula, dtype):
    check(formula, VALUES.repeat(256).view(dtype), np.tile(VALUES, 256).view(dtype), sm=sm)


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8(sm, dtype):
    check(plain, BYTES.view(dtype), sm=sm)


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize("dtype", [FLOATS[1], *(pytest.param(t, marks=LONG) for t in FLOATS[::2])])
def test_float4_in_bytes(sm, dtype):
    def kernel(x, out):
        weights = ct.unpack_from_bytes(ct.load(x, ct.bid(0), 1024), ct.float4_e2m1fn)
        ct.store(out, ct.bid(0), weights.astype(out.dtype))

    run(kernel, BYTES.copy(), out := np.zeros(2 * BYTES.size, dtype), sm=sm, grid=(16,))
    codes = np.stack([BYTES & 15, BYTES >> 4], 1).ravel()
    assert_same(out, codes.view(ml_dtypes.float4_e2m1fn))


def int4_matmul(a, packed, scales, out, TM: Int, TN: Int, VIA: ct.Constant):
    """Eight weights along K in each int32, and a scale for each 128."""
    shifts = 4 * ct.arange(8, dtype=ct.int32)[None, :, None]
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 128)):
        nibbles = (ct.load(packed, (k, 0), (16, TN))[:, None, :] >> shifts) & 15
        w = nibbles.reshape((128, TN)).astype(VIA).astype(a.dtype)
        w = (w - 8) * ct.load(scales, (k, 0), (1, TN))
        acc = ct.mma(ct.load(a, (0, k), (TM, 128)), w, acc)
    ct.store(out, (0, 0), acc)


def multiply_by_nibbles(rows, columns, sm, via=ct.float16, dtype=np.float16, depth=512):
    """Gives the compiled kernel and the counters of one block, whose result is exact."""
    rng = np.random.default_rng(0)
    a, w = rng.integers(-2, 3, (rows, depth)), rng.integers(0, 16, (depth, columns))
    scales = 2.0 ** rng.integers(-2, 3, (depth // 128, columns))
    packed = (w.reshape(-1, 8, columns) << 4 * np.arange(8)[:, None]).sum(1).astype(np.int32)
    out = np.zeros((rows, columns), np.float32)
    args = a.astype(dtype), packed, scales.astype(dtype), out
    found = run(int4_matmul, *args, rows, columns, via, sm=sm)
    np.testing.assert_array_equal(out, a @ ((w - 8) * scales.repeat(128, 0)))
    return found


@LONG
def test_nibbles_convert_to_float16_as_cheaply_as_through_float32():
    direct, detour = (multiply_by_nibbles(16, 128, 90, via)[1] for via in (ct.float16, ct.float32))
    assert direct.instructions == detour.instructions


def test_more_rows_do_not_convert_the_weights_again():
    assert multiply_by_nibbles(128, 128, 80)[1].instructions <= 20_000


@pytest.mark.parametrize(
    ("rows", "columns", "sm", "dtype"),
    mostly_long(
        [
            (*tile, sm, dtype)
            for tile in ((16, 128), (64, 128), (256, 64), (128, 32), (128, 128))
            for sm in (80, 90)
            for dtype in FLOATS[:2]
        ],
        19,
    ),
)
def test_each_weight_is_converted_once_and_comes_through_the_pipeline(rows, columns, sm, dtype):
    compiled, counters = multiply_by_nibbles(rows, columns, sm, ct.float32, dtype, depth=256)
    assert counters.count("lop3") == 256 * columns // 2 // 32  # One for two weights in each lane.
    assert "ld.global" not in compiled.ptx
