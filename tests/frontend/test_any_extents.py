"""Built-ins on tiles whose extents are no powers of two, against NumPy."""

import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import check, run, sample

pytestmark = pytest.mark.usefixtures("backend")
F4, I4 = np.dtype("f4"), np.dtype("i4")


def test_reductions_see_no_padding():
    x = -1 - np.abs(sample(I4, (5, 7))) % 9
    nans = np.where(np.arange(5)[:, None] == 2, np.nan, x).astype(F4)

    def reductions(x, nans):
        last = ct.reduce(x, 1, lambda a, b: ct.maximum(a, b) * 1, 12345)  # A wrong identity.
        return (ct.max(x, 0), ct.min(-x, 1), ct.prod(x, 0), ct.argmax(x), ct.max(nans, 1), last)

    expected = x.max(0), (-x).min(1), x.prod(0, I4), np.int32(x.argmax()), nans.max(1), x.max(1)
    check(reductions, [x, nans], expected)


def test_a_sum_of_negative_zeros_keeps_its_sign():
    check(lambda x: (1 / ct.sum(x),), [np.full(3, -0.0, F4)], [np.float32(-np.inf)])


def test_scans_and_sorts_see_no_padding():
    x = sample(I4, (3, 37)) % 50 - 25

    def scans(x):
        nearest = ct.scan(x, 1, lambda a, b: ct.where(b > 10, b, a), 0, reverse=True)
        ordered = ct.sort(x), ct.sort(x.astype(ct.float32), 0, descending=True)
        return ct.cumsum(x, 1), ct.cumsum(x, 0, reverse=True), nearest, *ordered

    nearest = x.copy()
    for i in reversed(range(36)):
        nearest[:, i] = np.where(x[:, i] > 10, x[:, i], nearest[:, i + 1])
    sums = x.cumsum(1, I4), x[::-1].cumsum(0, I4)[::-1]
    check(scans, [x], [*sums, nearest, np.sort(x), np.sort(x, 0)[::-1].astype(F4)])


def test_reshapes_slices_and_joins():
    x = sample(F4, (4, 6))

    def moved(x):
        joined = ct.cat((x[:, 4:], x, -x[:, :3]), 1)
        last = ct.extract(x, (0, 1), (3, 4))
        put = ct.insert(x, (1, 1), x[:3, :5])
        return x.reshape(24), x.reshape((3, 2, 4)), x[1:, ::-1], x[:, 1::3], joined, last, put

    put = x.copy()
    put[3, 5] = x[0, 0]
    joined, last = np.concatenate([x[:, 4:], x, -x[:, :3]], 1), np.pad(x[:3, 4:], [(0, 0), (0, 2)])
    check(
        moved, [x], [x.reshape(24), x.reshape(3, 2, 4), x[1:, ::-1], x[:, 1::3], joined, last, put]
    )


def test_atomics_asserts_and_prints_see_no_padding(capfd):
    def kernel(x, total):
        tile = ct.load(x, (0, 0), (2, 3))
        ct.assert_(tile > 0)
        ct.atomic_add(total, ct.zeros((2, 3), ct.int32), tile + 1)
        print(tile, tile[0, 0])

    x, total = np.zeros((4, 4), I4), np.zeros(1, I4)
    x[:2, :3] = [[1, 2, 3], [4, 5, 6]]
    run(kernel, x, total)
    assert total[0] == 27
    assert capfd.readouterr().out == "[[1, 2, 3], [4, 5, 6]] 1\n"


def test_a_sliding_window_of_three():
    def kernel(x, out):
        window = x.tiled_view((3, 7), traversal_steps=(1, 2)).load((ct.bid(0), 1))
        ct.store(out, ct.bid(0), ct.sum(window))

    x, out = sample(I4, (6, 12)) % 100, np.zeros(4, I4)
    run(kernel, x, out, grid=(4,))
    assert list(out) == [x[i : i + 3, 2:9].sum() for i in range(4)]


def test_a_tile_that_hangs_over_a_view_leaves_its_neighbours_alone():
    def kernel(x):
        tile = ct.load(x, (ct.bid(0), 1), (3, 5)) + 1
        ct.store(x, (ct.bid(0), 1), tile + ct.sum(tile))
        ct.atomic_add(x, (3 * ct.bid(0), ct.arange(11, dtype=ct.int32, start=-1)), 1)

    whole = sample(I4, (7, 12)) % 9
    expected = whole.copy()
    inside = expected[1:5, 1:9]
    for rows in inside[:3], inside[3:]:
        rows[:, 5:] += 1 + rows[:, 5:].sum() + 15
        rows[0] += 1
    run(kernel, whole[1:5, 1:9], grid=(2,))
    np.testing.assert_array_equal(whole, expected)


def test_padding_is_not_accessed_where_bounds_are_not_checked():
    def kernel(x, out):
        tile = ct.load(x, (0, 0), (7, 3), order="F", check_bounds=False)
        offsets = ct.arange(21, dtype=ct.int32)
        flipped = x.get_raw_memory().load_offset(20 - offsets).reshape((3, 7))
        ct.store(out, (0, 0), tile.transpose() + flipped, check_bounds=False)
        out.get_raw_memory().atomic_add_offset(offsets, 1)

    x, out = sample(I4, (3, 7)) % 99, np.zeros((3, 7), I4)
    run(kernel, x, out)
    np.testing.assert_array_equal(out, x + x[::-1, ::-1] + 1)
