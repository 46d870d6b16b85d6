import re

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import Int, run, whole_numbers


def copy(x, out, ROWS: Int, COLS: Int):
    at = ct.bid(0), ct.bid(1)
    ct.store(out, at, ct.load(x, at, (ROWS, COLS), padding_mode=ct.PaddingMode.ZERO) + 1)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("length", [1, 63, 1000, 1021])
def test_aligned_rows_of_any_length_move_128_bits_at_a_time(dtype, length):
    x, out = whole_numbers(3, 1024, dtype=dtype), whole_numbers(3, 1024, dtype=dtype, seed=1)
    expected = out.copy()
    expected[:, :length] = x[:, :length] + 1
    _, counters = run(copy, x[:, :length], out[:, :length], 2, 512, grid=(2, 2))
    assert (out == expected).all()
    wide = ".v2.b64" if dtype is np.float64 else ".v4.b32"
    assert counters.count("ld.global.nc" + wide) and counters.count("st.global" + wide)


@pytest.mark.parametrize("index", [-1, 2**22, 2**23, 2**31 - 1, -(2**31), 2**32, 2**40])
def test_a_far_tile_does_not_wrap_back_into_the_array(index):
    def narrow(x, out, i):
        ct.store(out, 0, ct.load(x, i, 1024))
        ct.store(x, i, ct.zeros(1024, x.dtype))

    def wide(x, out, i: ct.ScalarInt64):
        narrow(x, out, i)

    for dtype in (np.int8, np.float32):
        x, out = np.ones(2048, dtype), np.ones(1024, dtype)
        run(narrow if index < 2**31 else wide, x, out, index)
        assert x.all() and not out.any()


def test_a_gather_on_arange_is_as_wide_as_a_load():
    def k(x, out):
        i = ct.bid(0) * 1024 + ct.arange(1024, dtype=ct.int32)
        ct.scatter(out, i, ct.gather(x, i + 16, mask=i < x.shape[0]))

    x, out = whole_numbers(2064), whole_numbers(2064, seed=1)
    compiled, counters = run(k, x, out, grid=(3,))
    assert (out[:-16] == x[16:]).all() and not out[-16:].any()
    assert compiled.ptx.count("ld.global") == compiled.ptx.count("ld.global.nc.v4")
    assert counters.sectors == counters.least_sectors


def test_a_run_is_not_assumed_to_survive_a_negative_divisor():
    def k(x, out, n):
        i = ct.arange(256, dtype=ct.int32)
        ct.store(out, 0, ct.gather(x, i % (n * 16) + 64))

    x, out = np.arange(256, dtype=np.float32), np.zeros(256, np.float32)
    run(k, x, out, -2)
    assert (out == np.arange(256) % -32 + 64).all()


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("sm", [50, 80, 90])
def test_a_transpose_has_no_bank_conflicts_and_wastes_no_sector(sm, dtype):
    def k(x, out):
        ct.store(out, (0, 0), ct.transpose(ct.load(x, (0, 0), (64, 64))))

    x, out = whole_numbers(64, 64, dtype=dtype), whole_numbers(64, 64, dtype=dtype, seed=1)
    _, counters = run(k, x, out, sm=sm)
    assert (out == x.T).all()
    assert counters.bank_conflicts == 0 and counters.sectors == counters.least_sectors


def test_an_update_in_place_needs_no_barrier():
    def k(x, n):
        for i in range(n):
            ct.store(x, i % 2, ct.load(x, 0, 4096) + 1)

    x = np.zeros(8192, np.float32)
    compiled, _ = run(k, x, 4)
    assert (x[:4096] == 2).all() and (x[4096:] == 3).all() and "bar.sync" not in compiled.ptx


@pytest.mark.parametrize("sm", [50, 70, 90])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_float_atomics_on_every_target(sm, dtype):
    def k(x):
        ct.atomic_add(x, ct.arange(64, dtype=ct.int32) % 16, ct.ones(64, x.dtype))

    x = whole_numbers(16, dtype=dtype)
    expected = x + dtype(8)
    run(k, x, sm=sm, grid=(2,))
    assert (x == expected).all()


def test_a_half_word_atomic_that_could_touch_a_neighbour_is_refused():
    def k(x):
        ct.atomic_add(x, 0, ct.float16(1))

    with pytest.raises(ct.TileUnsupportedFeatureError, match=r"(?s)needs sm_70.*ct\.atomic_add"):
        run(k, np.zeros(3, np.float16), sm=61)


@pytest.mark.parametrize("narrow", [np.int8, np.float16])
def test_mixed_dtypes_share_a_layout_and_waste_no_sector(narrow):
    def k(x, out):
        ct.store(out, 0, ct.load(x, 0, 1024).astype(out.dtype) + ct.load(out, 0, 1024))

    x, out = whole_numbers(1024, dtype=narrow), whole_numbers(1024, dtype=np.float32)
    compiled, counters = run(k, x, out)
    assert (out == 2 * x).all()
    assert compiled.shared_bytes == 0 and counters.sectors == counters.least_sectors


@pytest.mark.parametrize(
    ("shape", "tile"), [((2, 2, 2, 2, 40, 64), (1, 2, 1, 1, 32, 64)), ((3, 600, 16), (2, 512, 16))]
)
def test_a_tile_that_no_tensor_map_describes_still_feeds_a_product(shape, tile):
    rows, origin = int(np.prod(tile)) // 64, (0,) * (len(tile) - 1)

    def kernel(a, b, out):
        acc = ct.zeros((rows, 64), ct.float32)
        for k in range(b.shape[0] // 64):
            left = ct.load(a, (k, *origin), tile, padding_mode=ct.PaddingMode.ZERO)
            acc = ct.mma(left.reshape((-1, 64)), ct.load(b, (k, 0), (64, 64)), acc)
        ct.store(out, (0, 0), acc)

    a, b = whole_numbers(*shape), whole_numbers(128, 64, seed=1)
    out = whole_numbers(rows, 64, dtype=np.float32)
    run(kernel, a, b, out)
    padded = np.pad(a, [(0, n) for n in tile]).astype(np.float32)
    both = padded[(slice(2 * tile[0]), *map(slice, tile[1:]))].reshape(2, -1, 64)
    np.testing.assert_array_equal(out, both[0] @ b[:64] + both[1] @ b[64:])


@pytest.mark.parametrize(("row", "column"), [(0, 0), (1, 2), (-1, 0), (2**27, 1), (2**28, 1)])
def test_an_atomic_that_counts_through_a_tile_stops_at_the_edges(row, column):
    @ct.kernel
    def add_ones(x, i, j):
        rows, columns = (
            i * 16 + ct.arange(16, dtype=ct.int32),
            j * 32 + ct.arange(32, dtype=ct.int32),
        )
        ct.atomic_add(x, (rows[:, None], columns[None, :]), 1.0)

    found, expected = np.zeros((21, 70), np.float32), np.zeros((21, 70), np.float32)
    with ct.device("sim:sm_80"):
        ct.launch(None, (1,), add_ones, (found, row, column))
    first = row * 16 % 2**32
    expected[first : first + 16, column * 32 : column * 32 + 32] = 1
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("length", [1024, 1001])
def test_float_atomics_add_whole_vectors_where_no_bound_cuts_one(dtype, length):
    def k(x, total, own, before):
        i, row = ct.arange(1024, dtype=ct.int32), ct.load(x, ct.bid(0), 1024)
        ct.atomic_add(total, i, row, memory_order=ct.MemoryOrder.RELAXED)
        ct.store(before, ct.bid(0), ct.atomic_add(own, ct.bid(0) * 1024 + i, row))

    x, total, own, before = (whole_numbers(3072, dtype=dtype, seed=n) for n in range(4))
    first, sums = own.copy(), total.astype(float)
    sums[:length] += x.astype(float).reshape(3, 1024).sum(0)[:length]
    compiled, _ = run(k, x, total[:length], own, before, grid=(3,))
    assert (total == sums).all() and (own == first + x).all() and (before == first).all()
    assert re.search(r"atom\S*\.v4\.", compiled.ptx) and compiled.cubin
    assert bool(re.search(r"red\.relaxed\S*\.v4\.", compiled.ptx)) == (length == 1024)
