"""`flip`, `take_along_axis`, `bincount`, `argsort` and `topk`."""

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import BOOL, FLOATS, INTEGERS, check, define, kernel_text, run, sample
from tilec.runtime import ptxas

I8, I16, I32, I64, U8, U16, U32, U64 = INTEGERS
F16, BF16, F32, F64 = FLOATS


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4, 8), BOOL), ((32, 128), F16), ((2, 1024), I64), ((7, 4), F32), long((256, 256), F32)],
)
def test_flip(backend, shape, dtype):
    x = sample(dtype, shape)
    expected = [x[::-1], x[:, ::-1], x[::-1, ::-1]]
    check(lambda x: (ct.flip(x, 0), ct.flip(x, (-1,)), ct.flip(x)), [x], expected)


def taken(x, index, axis):
    extent = x.shape[axis]
    inside = (index >= -extent) & (index < extent)
    found = np.take_along_axis(x, np.where(inside, index, 0).astype(int), axis)
    return np.where(inside, found, np.zeros((), x.dtype))


@pytest.mark.parametrize(
    ("shape", "chosen", "axis", "dtype", "index_dtype"),
    [
        ((16,), (512,), 0, F16, I8),
        ((64,), (4,), 0, F64, U64),
        ((32, 4), (32, 4), 1, BOOL, I32),
        ((8, 256), (8, 16), 1, np.dtype(ml_dtypes.float8_e4m3fn), I64),
        ((64, 32), (2, 1), 0, I32, I16),
        ((1, 8, 2), (16, 4, 2), 1, F32, U8),
        ((3, 7), (3, 10), 1, F32, I32),
        long((2, 65536), (2, 8), 1, F32, I32),
        long((16, 16), (4096, 16), 0, I64, I32),
    ],
)
def test_take_along_axis(backend, shape, chosen, axis, dtype, index_dtype):
    x, reach = sample(dtype, shape), shape[axis] + 2
    index = np.random.default_rng(0).integers(-reach, reach, chosen).astype(index_dtype)
    index.flat[0] = np.iinfo(index_dtype).max - (2**32 - 1) * (index_dtype.itemsize == 8)
    check(lambda x, i: (ct.take_along_axis(x, i, axis),), [x, index], [taken(x, index, axis)])


def test_a_small_table_is_looked_up_by_one_shuffle_for_each_element():
    @ct.kernel(num_worker_warps=4)
    def decode(table, codes, out):
        chosen = ct.load(codes, (0, 0), (16, 64))
        ct.store(out, (0, 0), ct.take_along_axis(ct.load(table, 0, 16), chosen, axis=None))

    args = sample(F32, 16), sample(U8, (16, 64)) % 16, np.zeros((16, 64), F32)
    with ct.device("sim:sm_80"):
        ct.launch(None, (1,), decode, args)
    np.testing.assert_array_equal(args[2], args[0][args[1]])
    ptx = ct.compile(decode, args, arch="sm_80").ptx
    assert ptx.count("shfl") == 16 * 64 // 128 and "st.shared" not in ptx


@pytest.mark.parametrize(
    ("shape", "bins", "dtype", "weights"),
    [
        ((8,), 1, U8, I64),
        ((16, 64), 16, I64, F16),
        ((2048,), 256, I16, F64),
        ((3, 50), 10, I32, F32),
        long((65536,), 64, I32, F32),
        long((512,), 65536, I32, I32),
    ],
)
def test_bincount(backend, shape, bins, dtype, weights):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-1, bins + 1, shape).astype(dtype), rng.integers(-3, 4, shape)
    x.flat[0] = np.iinfo(dtype).min
    kept = (x >= 0) & (x < bins)
    counts, sums = (np.bincount(x[kept], terms, bins) for terms in (None, w[kept]))
    check(
        lambda x, w: (ct.bincount(x, minlength=bins), ct.bincount(x, w, bins)),
        [x, w.astype(weights)],
        [counts.astype(I32), sums.astype(weights)],
    )


def with_ties(dtype, shape):
    x, rng = sample(dtype, shape), np.random.default_rng(1)
    if dtype in FLOATS:
        special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1], dtype)
    else:
        limits = [0, 1] if dtype == BOOL else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        special = np.array(limits, dtype)
    return np.where(rng.random(shape) < 0.4, rng.choice(special, shape), x)


def order(x, axis, descending):
    wide = x.astype(float) if x.dtype in FLOATS else x
    ranks = np.unique(wide, return_inverse=True)[1]  # It merges the zeros, and the NaNs.
    return np.argsort(-ranks if descending else ranks, axis, kind="stable").astype(I32)


QUICK = [BOOL, I8, U32, BF16, F32, F64]


@pytest.mark.parametrize("dtype", QUICK + [long(x) for x in INTEGERS + FLOATS if x not in QUICK])
def test_argsort(backend, dtype):
    x = with_ties(dtype, (4, 16))
    expected = [order(x, 1, False), order(x, 0, True)]
    check(lambda x: (ct.argsort(x), ct.argsort(x, 0, descending=True)), [x], expected)


@pytest.mark.parametrize("dtype", [U8, F32])
def test_sort_of_any_extents(backend, dtype):
    x = with_ties(dtype, (3, 11))
    expected = [np.sort(x), np.sort(x, 0)[::-1]]
    check(lambda x: (ct.sort(x), ct.sort(x, 0, descending=True)), [x], expected)


@pytest.mark.parametrize(
    ("shape", "axis", "k", "largest", "dtype"),
    [
        ((4, 64), 1, 8, True, F32),
        ((2048,), 0, 2, True, F16),
        ((1024,), 0, 8, True, BF16),
        ((4, 8), 1, 4, False, BOOL),
        ((2, 32), 1, 8, False, F64),
        ((16, 4), 0, 4, False, I64),
        ((8, 8), 1, 1, True, F64),
        ((1, 2), 0, 1, False, U8),
        ((5, 60), 1, 3, True, F32),
        ((3, 20, 3), 1, 6, False, I8),
        ((7,), 0, 7, True, F64),
        long((4096,), 0, 4096, True, F32),
        long((65536,), 0, 8, True, F32),
    ],
)
def test_topk(backend, shape, axis, k, largest, dtype):
    x = with_ties(dtype, shape)
    index = order(x, axis, largest).take(range(k), axis)
    expected = [np.take_along_axis(x, index, axis), index]
    check(lambda x: ct.topk(x, k, dim=axis, largest=largest), [x], expected)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("ct.topk(t, 9)", "from 1 to the axis's extent, 8"),
        ("ct.topk(t, n)", "k must be a constant"),
        ("ct.topk(t, 2, 0, dim=0)", "left out"),
        ("ct.argsort(t, 1)", "rank 1"),
        ("ct.take_along_axis(t, t * 0.5)", "integer dtype"),
        ("ct.take_along_axis(t, t[None])", "axis=None"),
        ("ct.bincount(t)", "number of bins"),
        ("ct.bincount(t, minlength=0)", "minlength"),
        ("ct.bincount(t, t[:4], 4)", "weights has shape"),
    ],
)
def test_refusals(expression, words):
    text = kernel_text(f"t = ct.load(out, 0, 8)\n{expression}")
    with pytest.raises(ct.TileError, match=words) as caught:
        run(define(text)["k"], np.zeros(8, I32), 3)
    assert caught.value.loc.line == 3


def compiled_for_a_row(function, length):
    def kernel(x):
        ct.store(x, 0, function(ct.load(x, 0, length)))

    return ct.compile(ct.kernel(kernel), (np.zeros(length, F32),), arch="sm_90")


def test_topk_of_few_is_shorter_than_a_sort():
    def length(function):
        return ptxas.disassemble(compiled_for_a_row(function, 2048).assembly.cubin).count(";")

    whole = length(lambda x: ct.sort(x))
    assert length(lambda x: ct.topk(x, 2)[0]) < whole / 5
    assert length(lambda x: ct.topk(x, 8)[0]) < whole / 2


@pytest.mark.long
def test_a_sort_of_16384_does_not_spill():
    assert compiled_for_a_row(lambda x: ct.sort(x), 16384).assembly.spill_bytes == 0
