"""TMA serves slices and regular gathers, and still reads and writes nothing outside them."""

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import declined, machine_kernel, run, whole_numbers

Int = ct.Constant[int]
long = pytest.mark.long


def times_b(tile_at, b, out, index=(0, 0)):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(b.shape[0] // 64):
        acc = ct.mma(tile_at(k), ct.load(b, (k, 0), (64, 64)), acc)
    ct.store(out, index, acc)


def only_tma(compiled):
    return "cp.async.c" not in compiled.ptx and "cp.async.bulk" in compiled.ptx


def test_a_slice_ends_where_it_says():
    def segments(a, b, bounds, out, whole):
        first, end = ct.load(bounds, (ct.bid(1), 0), ()), ct.load(bounds, (ct.bid(1), 1), ())
        rows, i = a.slice(0, first, end), ct.bid(0) - 1
        times_b(lambda k: ct.load(rows, (i, k), (64, 64)), b, out.slice(0, first, end), (i, 0))
        times_b(lambda k: ct.load(rows, (i, k), (64, 64)), b, whole, (ct.bid(1) * 4 + i + 1, 0))

    bounds = np.array(
        [(-5, 3), (10, 107), (120, 120), (130, 125), (190, 999), (300, 400)], np.int32
    )
    a, b = whole_numbers(200, 128), whole_numbers(128, 64)
    out, whole = (whole_numbers(n, 64, dtype=np.float32) for n in (200, 6 * 256))
    expected, padded = out.copy(), np.zeros((6, 256, 64))
    for (first, end), tiles in zip(bounds.clip(0), padded, strict=True):
        expected[first:end] = product = a[first:end].astype(np.float32) @ b
        tiles[64 : 64 + len(product)] = product
    compiled, _ = run(segments, a, b, bounds, out, whole, grid=(4, 6))
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(whole, padded.reshape(-1, 64))
    assert only_tma(compiled) and "st.global" not in compiled.ptx


def test_slices_that_cut_no_box_need_no_further_axes():
    def one_head(a, b, out, page, head):
        part = a.slice(0, page, page + 1).slice(3, head * 128, head * 128 + 128)
        times_b(lambda k: ct.load(part, (0, 1, 0, k), (1, 1, 64, 64)).reshape((64, 64)), b, out)

    a, b = whole_numbers(3, 2, 64, 352), whole_numbers(192, 64)
    out = whole_numbers(64, 64, dtype=np.float32)
    for page, head in [(1, 1), (2, 2), (3, 0)]:
        compiled, _ = run(one_head, a, b, out, page, head)
        part = a[page : page + 1, 1, :, head * 128 : head * 128 + 128].sum(0, np.float32)
        np.testing.assert_array_equal(out, part @ b[: part.shape[1]])
    assert only_tma(compiled)


@pytest.mark.parametrize("dtype", [np.int32, pytest.param(np.int64, marks=long)])
def test_pages_smaller_than_the_tile(dtype):
    def paged(cache, table, b, out):
        row, column = ct.arange(64, dtype=ct.int32)[:, None], ct.arange(64, dtype=ct.int32)[None, :]

        def keys(k):
            page = ct.gather(table, (k, row // 16))
            return ct.gather(cache, (page, row % 16, column), mask=page != 3)

        times_b(keys, b, out)

    cache, b = whole_numbers(6, 16, 64), whole_numbers(128, 64)
    table = np.array([[4, 0, -1, 5], [3, np.iinfo(dtype).min + 1, 2, 6]], dtype)
    out = whole_numbers(64, 64, dtype=np.float32)
    compiled, _ = run(paged, cache, table, b, out)
    wanted = np.isin(table, [0, 2, 4, 5])[..., None, None]
    keys = (cache[table.clip(0, 5)] * wanted).reshape(2, 64, 64).astype(np.float32)
    np.testing.assert_array_equal(out, keys[0] @ b[:64] + keys[1] @ b[64:])
    assert only_tma(compiled)


@pytest.mark.parametrize("sm", [90, pytest.param(80, marks=long)])
def test_pages_that_are_joined_by_cat(sm):
    def paged(cache, table, b, out):
        def page(k, i):
            number = ct.load(table, (k, i), ())
            return ct.load(cache, (number, 0, 1), (1, 16, 64)).reshape((16, 64))

        def keys(k):
            halves = ct.cat((page(k, 0), page(k, 1)), 0), ct.cat((page(k, 2), page(k, 3)), 0)
            return ct.cat(halves, 0)

        times_b(keys, b, out)

    cache, b = whole_numbers(6, 16, 128), whole_numbers(128, 64)
    table = np.array([[4, 0, -1, 5], [3, 3, 2, 6]], np.int32)
    out = whole_numbers(64, 64, dtype=np.float32)
    compiled, _ = run(paged, cache, table, b, out, sm=sm)
    pages = cache[table.clip(0, 5), :, 64:] * np.isin(table, range(6))[..., None, None]
    keys = pages.reshape(2, 64, 64).astype(np.float32)
    np.testing.assert_array_equal(out, keys[0] @ b[:64] + keys[1] @ b[64:])
    assert not any(
        op.kind.name == "to_shared" and op["x"].dtype is ct.float16
        for op in machine_kernel(compiled).kernel.body.walk()
    )
    assert only_tma(compiled) == (sm == 90)


def test_a_gather_from_any_row_on():
    def shifted(a, b, out, first):
        row, column = ct.arange(64, dtype=ct.int32)[:, None], ct.arange(64, dtype=ct.int32)[None, :]
        times_b(lambda k: ct.gather(a, (first + row, 64 * k + column)), b, out)

    a, b = whole_numbers(70, 128), whole_numbers(128, 64)
    out, padded = whole_numbers(64, 64, dtype=np.float32), np.pad(a, ((64, 64), (0, 0)))
    for first in (-7, 3, 41):
        compiled, _ = run(shifted, a, b, out, first)
        np.testing.assert_array_equal(out, padded[64 + first :][:64].astype(np.float32) @ b)
    assert only_tma(compiled)


def by_a_branch(a, b, out, n):
    chosen = a if n else b
    times_b(lambda k: ct.load(chosen, (0, k), (64, 64)), b, out)


def within_a_row(a, b, out, n):
    times_b(lambda k: ct.load(a.slice(1, 0, 8 * n), (0, k), (64, 64)), b, out)


def scattered_rows(a, b, out, n):
    row, column = ct.arange(64, dtype=ct.int32)[:, None], ct.arange(64, dtype=ct.int32)[None, :]
    times_b(lambda k: ct.gather(a, (row * n, 64 * k + column)), b, out)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (by_a_branch, "the array is chosen by a branch or a loop"),
        (within_a_row, "its slice may end within a row of the tile"),
        (scattered_rows, "its indices or its mask are regular over only 128 bytes at a time"),
    ],
)
def test_a_remark_gives_the_one_cause(kernel, cause):
    args = whole_numbers(128, 64), whole_numbers(128, 64), whole_numbers(64, 64, dtype=np.float32)
    assert declined(ct.compile(ct.kernel(kernel), (*args, 3), "sm_90")) == [f"no TMA: {cause}"]
