"""Making, rearranging, reducing and multiplying tiles, against NumPy."""

import operator

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import BOOL, FLOATS, INTEGERS, check, compute, run, sample

pytestmark = pytest.mark.usefixtures("backend")
every_dtype = pytest.mark.parametrize("dtype", [BOOL, *INTEGERS, *FLOATS], ids=str)
i32, f32 = np.dtype(np.int32), np.dtype(np.float32)


@every_dtype
def test_creation(dtype):
    def tiles(n):
        n = n.item()
        return (
            ct.zeros((2, 4), dtype),
            ct.ones(4, dtype),
            ct.full(4, n, dtype),
            ct.arange(8, dtype=dtype),
            ct.arange(8, dtype=dtype, start=n, step=3),
            ct.astile(((1, n), (0, 2.0)), dtype=dtype),
        )

    expected = [np.zeros((2, 4)), [1] * 4, [5] * 4, range(8), range(5, 29, 3), [[1, 5], [0, 2]]]
    check(tiles, [np.array([5], i32)], [np.array(x).astype(dtype) for x in expected])


def test_arange_rounds_a_narrow_float_once():
    expected = (1 + 0.25 * np.arange(1024)).astype(ml_dtypes.bfloat16)
    check(lambda: (ct.arange(1024, dtype=ct.bfloat16, start=1, step=0.25),), [], [expected])


@every_dtype
def test_rearranging(dtype):
    x, y = sample(dtype, (2, 4, 8)), sample(dtype, (1, 2, 4), 1)

    def tiles(x, y):
        return (
            x.reshape((-1, 4)),
            x.permute((2, 0, 1)),
            x.transpose(0, -1),
            ct.broadcast_to(y, (4, 2, 4)),
            ct.expand_dims(y, 2),
            ct.cat((x, x.reshape((2, 8, 4)).transpose(1, 2)), 1),
            x.extract((1, ct.bid(0) + 1, 0), (1, 2, 4)),
            x.insert((1, ct.bid(0), 1), y),
        )

    inserted = x.copy()
    inserted[1:, :2, 4:] = y
    joined = np.concatenate([x, x.reshape(2, 8, 4).swapaxes(1, 2)], 1)
    moved = [x.reshape(-1, 4), x.transpose(2, 0, 1), x.swapaxes(0, -1)]
    check(tiles, [x, y], [*moved, y.repeat(4, 0), y[:, :, None], joined, x[1:, 2:, :4], inserted])


def test_constant_slices():
    def parts(x):
        halves = x[:, :16], x[:, 16:], x[-2:], x[:, 8:24], x[1:3, 3:7]
        return *halves, x[:, ::2], x[::2, 5:21:4], x[2], x[..., -1], x[None, 1, :, None]

    x = sample(f32, (4, 32))
    check(parts, [x], parts(x))


@every_dtype
def test_reductions_and_scans(dtype):
    # Small powers of two, so that a float result does not depend on the order.
    x = (
        np.random.default_rng(0)
        .choice([1, 1, 1, 2, -1, 0.5], (4, 8))
        .astype(dtype if dtype in FLOATS else f32)
    )
    x = x if dtype in FLOATS else sample(dtype, (4, 8))

    def tiles(x):
        totals = ct.sum(x), ct.sum(x, 0), ct.prod(x, -1, keepdims=True), ct.sum(x, ())
        extremes = ct.min(x, 1), ct.max(x, (0, 1), keepdims=True)
        scans = ct.cumsum(x, 1), ct.cumprod(x, 0), ct.cumsum(x, 1, reverse=True)
        return *totals, *extremes, *scans, ct.argmin(x), ct.argmax(x, 0), ct.argmax(x, 1)

    y = x.astype(i32 if dtype == BOOL else float if dtype in FLOATS else dtype)
    totals = [y.sum(), y.sum(0), y.prod(-1, keepdims=True), y, y.min(1), y.max(keepdims=True)]
    scans = [y.cumsum(1), y.cumprod(0), y[:, ::-1].cumsum(1)[:, ::-1]]
    result = i32 if dtype == BOOL else dtype
    found = [np.array(i, i32) for i in (y.argmin(), y.argmax(0), y.argmax(1))]
    check(tiles, [x], [*(np.array(v).astype(result) for v in totals + scans), *found])


def test_nan_in_reductions():
    nan = np.nan
    x = np.array([[nan, 3, nan, 1], [nan, nan, nan, nan], [2, -np.inf, nan, 2], [0, 0, 0, 0]], f32)

    def tiles(x):
        values = ct.max(x, 1), ct.min(x, 1, propagate_nan=True)
        return *values, ct.argmax(x, 1), ct.argmin(x, 1), ct.argmax(x, 1, propagate_nan=True)

    values = np.array([[3, nan, 2, 0], [nan, nan, nan, 0]], f32)
    check(tiles, [x], [*values, *np.array([[1, 0, 0, 0], [3, 0, 1, 0], [0, 0, 2, 0]], i32)])


def test_custom_combiners():
    a, b = sample(i32, (2, 16)) % 5, sample(i32, (2, 16), 1) % 100

    def tiles(a, b, modulus):
        def compose(a1, b1, a2, b2):
            return a1 * a2 % modulus.item(), (b1 * a2 + b2) % modulus.item()

        total, peak = ct.reduce((a, b), 1, lambda p, q, r, s: (p + r, max(q, s)), (0, 0))
        _, forwards = ct.scan((a, b), 1, compose, (1, 0))
        _, backwards = ct.scan((a, b), 1, compose, (1, 0), reverse=True)
        return total, peak, ct.reduce(b, 0, operator.xor, 0, keepdims=True), forwards, backwards

    def recurrence(a, b):
        state, out = 0, np.zeros_like(b)
        for t in range(16):
            out[:, t] = state = (state * a[:, t] + b[:, t]) % 101
        return out

    scans = recurrence(a, b), recurrence(a[:, ::-1], b[:, ::-1])[:, ::-1]
    expected = [a.sum(1, i32), b.max(1), b[:1] ^ b[1:], *scans]
    check(tiles, [a, b, np.array([101], i32)], expected)


@every_dtype
def test_sort(dtype):
    x = sample(dtype, (4, 16))
    if dtype in FLOATS:
        x[0, :5] = [-np.nan, np.inf, -np.inf, 0, np.nan]
    wide = x.astype(float) if dtype in FLOATS else x
    expected = [np.sort(wide).astype(dtype), np.sort(wide, 0)[::-1].astype(dtype)]
    check(lambda x: (ct.sort(x), ct.sort(x, 0, descending=True)), [x], expected)


@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [
        (np.float16, np.float16),
        (np.float16, np.float32),
        (ml_dtypes.bfloat16, np.float32),
        (ml_dtypes.float8_e4m3fn, np.float16),
        (ml_dtypes.float8_e5m2, np.float32),
        (np.float32, np.float32),
        (np.float64, np.float64),
        (np.int8, np.int32),
        (np.uint8, np.int32),
    ],
)
def test_matrix_products(dtype, accumulator):
    a, b, c = (sample(i32, shape, k) % 3 for k, shape in enumerate([(2, 4, 4), (4, 8), (2, 4, 8)]))

    def tiles(a, b, c):
        single = ct.mma(a[0, :1, :1], b[:1, :1], c[0, :1, :1])
        return ct.mma(a, b, c), single, a[0] @ b, a[0, 0] @ b, a @ b[:, 0], a[0, 0] @ b[:, 0]

    sums = [a @ b + c, a[0, :1, :1] * b[:1, :1] + c[0, :1, :1]]
    products = [a[0] @ b, a[0, 0] @ b, a @ b[:, 0], a[0, 0] @ b[:, 0]]
    expected = [x.astype(accumulator) for x in sums] + [x.astype(dtype) for x in products]
    check(tiles, [a.astype(dtype), b.astype(dtype), c.astype(accumulator)], expected)


def test_tfloat32_product():
    a, b = sample(f32, (16, 16)), sample(f32, (16, 16), 1)

    def tiles(a, b):
        return (ct.mma(a.astype(ct.tfloat32), b.astype(ct.tfloat32), ct.zeros((16, 16), f32)),)

    (result,) = compute(tiles, [a, b], [a])
    assert 1e-4 < abs(result - a @ b).max() < 0.1


@pytest.mark.parametrize(
    ("element", "scale", "block"),
    [
        ("float8_e4m3fn", "float8_e8m0fnu", 32),
        ("float8_e5m2", "float8_e8m0fnu", 32),
        ("float4_e2m1fn", "float8_e8m0fnu", 16),
        ("float4_e2m1fn", "float8_e4m3fn", 16),
        ("float4_e2m1fn", "float8_e5m3fnu", 16),
    ],
)
def test_scaled_product(element, scale, block):
    x, y = (sample(f32, shape).astype(getattr(ml_dtypes, element)) for shape in [(4, 64), (64, 8)])
    p, q = (
        (abs(sample(f32, shape)) + 0.1).astype(getattr(ml_dtypes, scale))
        for shape in [(4, 64 // block), (64 // block, 8)]
    )
    left = x.astype(float) * p.astype(float).repeat(block, 1)
    expected = left @ (y.astype(float) * q.astype(float).repeat(block, 0)) + 1

    def tiles(x, p, y, q):
        return (ct.mma_scaled(x, p, y, q, ct.ones((4, 8), f32)),)

    (result,) = compute(tiles, [x, p, y, q], [expected.astype(f32)])
    np.testing.assert_allclose(result, expected, atol=1e-6 * abs(expected).max())


# From kat_vectors in Random123, the reference implementation: counter, key and result.
PHILOX_VECTORS = """
00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1
"""


def test_philox_gives_the_published_vectors():
    words = np.array([int(word, 16) for word in PHILOX_VECTORS.split()], np.uint32).reshape(3, 10).T
    check(lambda *w: ct.philox(w[:4], w[4:]), words[:6], words[6:], tile=4)


def test_random_bits_split_the_seed_and_the_offset_into_words():
    def tiles(offset):
        first, _, _, _ = ct.philox((5, 3, 0, 0), (2, 1))
        return (ct.random_bits((1 << 32) + 2, offset) == first,)

    check(tiles, [np.array([(3 << 32) + 5, 5])], [np.array([True, False])])


def test_random_floats_follow_their_distributions_whatever_the_tile():
    def draw(out, seed, size: ct.Constant):
        i = ct.bid(0) * size + ct.arange(size, dtype=ct.int32)
        ct.scatter(out, (0, i), ct.random_uniform(seed, i))
        ct.scatter(out, (1, i), ct.random_normal(seed, i))

    first, again, other = np.zeros((3, 2, 4096), f32)
    for out, seed, size in [(first, 7, 1024), (again, 7, 256), (other, 8, 1024)]:
        run(draw, out, seed, size, grid=(4096 // size,))
    (uniform, normal), quantiles = first, np.linspace(0.1, 0.9, 9)
    assert (first == again).all() and abs(np.corrcoef(uniform, other[0])[0, 1]) < 0.06
    assert uniform.min() >= 0 and uniform.max() < 1
    np.testing.assert_allclose(np.quantile(uniform, quantiles), quantiles, atol=0.03)
    for power, moment, variance in [(1, 0, 1), (2, 1, 2)]:  # Within four standard errors.
        assert abs(np.mean(normal**power) - moment) < 4 * (variance / normal.size) ** 0.5
    assert abs(np.mean(abs(normal) < 1) - 0.6827) < 0.03


def test_a_part_as_large_as_its_tile_is_outside_at_any_other_index():
    def parts(x):
        return x.extract((0, ct.bid(0)), x.shape), x.extract((0, ct.bid(0) + 1), x.shape)

    for shape in (2, 4), (2, 3):
        x = sample(np.dtype("i4"), shape)
        check(parts, [x], [x, np.zeros_like(x)])
