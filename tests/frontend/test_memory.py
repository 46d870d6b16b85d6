"""Loads, stores, views and atomics against NumPy, on strided and misaligned arrays."""

import itertools

import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import BOOL, FLOATS, INTEGERS, awkward, run, sample

pytestmark = pytest.mark.usefixtures("backend")
i32, f32 = np.dtype(np.int32), np.dtype(np.float32)
WORDS = [dtype for dtype in INTEGERS if dtype.itemsize >= 4]


@pytest.mark.parametrize("order", [*itertools.permutations(range(3)), "F"], ids=str)
def test_axis_order(order):
    def kernel(x, permuted, copy, counts):
        index = ct.bid(0), ct.bid(1), ct.bid(2)
        tile = ct.load(x, index, (2, 4, 8), order=order)
        ct.store(permuted, index, tile)
        ct.store(copy, index, tile, order=order)
        if index == (0, 0, 0):
            for axis in ct.static_iter(range(3)):
                ct.store(counts, axis, ct.num_tiles(x, axis, (2, 4, 8), order))

    x = sample(f32, (3, 9, 5))
    expected = x.T if order == "F" else x.transpose(order)
    grid = tuple(map(ct.cdiv, expected.shape, (2, 4, 8)))
    outputs = awkward(0 * expected), awkward(0 * x), np.zeros(3, i32)
    run(kernel, awkward(x), *outputs, grid=grid)
    for got, wanted in zip(outputs, (expected, x, grid), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_padding_modes(dtype):
    def kernel(x, out):
        for row, mode in ct.static_iter(enumerate(ct.PaddingMode)):
            for column in range(2):  # The second tile is wholly outside.
                ct.store(out, (row, column), ct.load(x, column, 2, padding_mode=mode)[None])

    run(kernel, np.ones(1, dtype), out := np.zeros((6, 4), dtype))
    padding = [0.0, 0.0, -0.0, np.nan, np.inf, -np.inf]
    assert repr(out.astype(float).tolist()) == repr([[1.0, p, p, p] for p in padding])


@pytest.mark.parametrize("dtype", [BOOL, *INTEGERS, *FLOATS], ids=str)
def test_gather_and_scatter(dtype):
    def kernel(x, gathered, scattered):
        rows, columns = ct.arange(8, dtype=ct.int8) - 2, 7 - ct.arange(8, dtype=ct.uint64)
        index, mask = (rows[:, None], columns), columns != 3
        tile = ct.gather(x, index, mask=mask, padding_value=True)
        ct.store(gathered, (0, 0), tile)
        ct.scatter(scattered, index, tile, mask=mask)

    x = sample(dtype, (5, 6))
    gathered, scattered = awkward(np.zeros((8, 8), dtype)), awkward(np.zeros_like(x))
    run(kernel, awkward(x), gathered, scattered)
    padded = np.ones((8, 8), dtype)
    padded[2:7, :6], padded[:, 3], x[:, 3] = x, 1, 0
    assert (gathered == padded[:, ::-1]).all() and (scattered == x).all()


def test_single_elements_and_rank_zero():
    def kernel(x, cell):
        ct.store(cell, (), ct.load(x, (1, 2), ()) + ct.gather(cell, ()))
        ct.store(x, (0, 1), 9)

    run(kernel, x := np.arange(6, dtype=i32).reshape(2, 3), cell := np.array(10, i32))
    assert cell == 15 and x.tolist() == [[0, 9, 2], [3, 4, 5]]


def test_slices_bound_their_accesses():
    def kernel(x, out, start):
        window = x.slice(0, 1, 3).slice(-1, start, start + 3)
        ct.store(out, (0, 0), ct.load(window, (0, 0), (window.shape[0], 4)))
        ct.store(window, (0, 0), ct.full((4, 8), window.shape[1], ct.int32))

    x = awkward(sample(i32, (4, 7)))
    before = x.copy()
    run(kernel, x, out := np.ones((2, 4), i32), 2)
    assert (out == np.pad(before[1:3, 2:5], ((0, 0), (0, 1)))).all()
    before[1:3, 2:5] = 3
    assert (x == before).all()


def test_tiled_views_that_overlap_and_skip():
    def kernel(x, windows, spaced):
        source = x.tiled_view(4, traversal_steps=3, padding_mode=ct.PaddingMode.NEG_INF)
        for i in range(source.num_tiles(0)):
            ct.store(windows, (i, 0), source.load(i)[None])
            spaced.tiled_view(2, traversal_steps=5).store(i, i + 1)

    run(
        kernel, awkward(np.arange(8, dtype=f32)), w := np.zeros((4, 4), f32), s := np.zeros(11, i32)
    )
    assert w.tolist() == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, -np.inf, -np.inf], [0, 0, 0, 0]]
    assert s.tolist() == [1, 1, 0, 0, 0, 2, 2, 0, 0, 0, 3]


def test_a_stepped_view_takes_any_64_bit_index():
    def kernel(x, indices, windows, target):
        for k in range(indices.shape[0]):
            i = ct.load(indices, k, ())
            window = x.tiled_view(4, traversal_steps=6, padding_mode=ct.PaddingMode.ZERO).load(i)
            ct.store(windows, (k, 0), window[None])
            target.tiled_view(4, traversal_steps=6).store(i, k + 1)

    # Times the step, the far ones wrap to a small number in 32 or in 64 bits.
    far = [2**31, 2**32 + 1, 2**63, 2**63 + 1, 2**64 // 6 + 1, 2**64 - 1]
    indices = np.array([1, *far], np.uint64).view(np.int64)
    windows, target = np.ones((7, 4), i32), np.zeros(12, i32)
    run(kernel, np.arange(1, 13, dtype=i32), indices, windows, target)
    assert windows.tolist() == [[7, 8, 9, 10]] + 6 * [[0, 0, 0, 0]]
    assert target.tolist() == [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 0, 0]
    with pytest.raises(ct.TileTypeError, match=r"astype\(tilec.int64\)"):
        run(kernel, target, indices.view(np.uint64), windows, target.copy())


def test_an_array_or_a_list_that_is_chosen_at_run_time():
    def kernel(x, evens, odds, out):
        i = ct.bid(0)
        if i > 0:
            rest = x.slice(0, i, 8)
            arrays = odds if i % 2 else evens
        else:
            return
        ct.store(out, i, ct.load(rest, 0, 2) + ct.load(arrays[len(arrays) - 1], 0, 2))

    evens, odds = [np.full(2, 100, i32)], [np.full(2, n, i32) for n in (200, 300)]
    run(kernel, np.arange(8, dtype=i32), evens, odds, out := np.zeros(6, i32), grid=(3,))
    assert out.tolist() == [0, 0, 301, 302, 102, 103]


def test_advanced_indexing():
    def kernel(x, rows, out, start):
        index = ct.Slice(start, 4), ct.load(rows, 0, 4), ct.Slice(0, 2)
        tile = ct.load_advanced_indexing(x, index, padding_mode=ct.PaddingMode.POS_INF)
        ct.store(out, (0, 0, 0), tile)
        ct.store_advanced_indexing(x, index, -tile)

    x, rows = sample(f32, (5, 6, 3)), np.array([4, 0, 6, 1], i32)
    run(kernel, changed := awkward(x), rows, out := np.zeros((4, 4, 2), f32), 2)
    assert (out == np.pad(x, (0, 1), constant_values=np.inf)[2:6, rows, :2]).all()
    x[2:, [4, 0, 1], :2] *= -1
    assert (changed == x).all()


def test_raw_memory_follows_offsets_and_masks():
    def kernel(x, out):
        memory, i = x.get_raw_memory(), ct.arange(4, dtype=ct.int32)
        diagonal = i * (x.strides[0] + x.strides[1])
        ct.store(out, 0, memory.load_offset(diagonal, mask=i < 3, padding_value=-1))
        memory.store_offset(diagonal, 0, mask=i < 2)
        memory.atomic_add_offset(diagonal, 5, mask=i == 1)
        ct.store(out, 1, memory.atomic_cas_offset(diagonal, 5, 7, mask=i < 3))

    x = awkward(np.arange(1, 10, dtype=i32).reshape(3, 3))
    run(kernel, x, out := np.zeros(8, i32))
    assert out.tolist() == [1, 5, 9, -1, 0, 5, 9, 5]
    assert x.tolist() == [[0, 2, 3], [4, 7, 6], [7, 8, 9]]


def test_list_of_arrays():
    def kernel(arrays, out):
        total = ct.zeros(4, ct.float32)
        for i in range(len(arrays)):
            total += ct.load(arrays[i], 0, 4) * arrays[i].shape[0]
        ct.store(out, 0, total)

    run(kernel, [np.ones(n, f32) for n in (1, 3, 9)], out := np.zeros(4, f32))
    assert out.tolist() == [13, 12, 12, 9]


UFUNCS = {"add": np.add, "min": np.fmin, "max": np.fmax}
BIT_UFUNCS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@pytest.mark.parametrize("dtype", [*WORDS, *FLOATS], ids=str)
def test_atomics_apply_every_update(dtype):
    names = (
        [*UFUNCS, *BIT_UFUNCS] if dtype in WORDS else [*UFUNCS][: 1 if dtype.itemsize < 4 else 3]
    )
    functions = tuple(getattr(ct, f"atomic_{name}") for name in names)
    methods = tuple(getattr(ct.TiledView, f"atomic_store_{name}") for name in names)

    def kernel(by_index, by_tile, updates):
        update, index = ct.load(updates, ct.bid(0), 8), ct.arange(8, dtype=ct.int32) % 4
        for row, (function, method) in ct.static_iter(
            enumerate(zip(functions, methods, strict=True))
        ):
            function(by_index, (row, index), update)
            view = by_tile.tiled_view((1, 4))
            method(view, (row, 0), update[:4])
            method(view, (row, 0), update[4:])
            method(view, (row, 2**30), update[4:])  # Its first element would wrap to 0.

    def draw(shape, seed):
        return sample(dtype, shape, seed) if dtype in WORDS else sample(f32, shape, seed).round()

    start, updates = draw((len(names), 3), 1).astype(dtype), draw(24, 2).astype(dtype)
    if dtype.itemsize == 2 and ct.current_device().name == "sim:sm_50":
        with pytest.raises(ct.TileUnsupportedFeatureError, match="needs sm_70"):
            run(kernel, awkward(start), awkward(start), updates)
        return
    run(kernel, by_index := awkward(start), by_tile := awkward(start), updates, grid=(3,))
    for row, name in zip(start, names, strict=True):
        for update in updates.reshape(-1, 4):
            row[:] = (UFUNCS | BIT_UFUNCS)[name](row, update[:3])
    assert (by_index == start).all() and (by_tile == start).all()


@pytest.mark.parametrize("dtype", [*WORDS, *FLOATS[2:]], ids=str)
def test_exchanges_give_the_old_values(dtype):
    def kernel(x, out):
        i = ct.arange(4, dtype=ct.int32)
        ct.store(out, 0, ct.atomic_cas(x, i, 2, 7))
        ct.store(out, 1, ct.atomic_xchg(x, i, 5, memory_order=ct.MemoryOrder.RELAXED))

    run(kernel, x := awkward(np.array([1, 2, 3], dtype)), out := np.zeros(7, dtype))
    assert out.tolist() == [1, 2, 3, 2, 1, 7, 3] and x.tolist() == [5, 5, 5]


def test_a_flag_publishes_data_to_another_block():
    order, scope = ct.MemoryOrder, ct.MemoryScope.DEVICE

    def kernel(flag, data, out):
        ct.grid_dependency_control_wait()
        if ct.bid(0) == 0:
            ct.store(data, 0, ct.arange(64, dtype=ct.int32))
            ct.store(flag, 0, 1, memory_order=order.RELEASE, memory_scope=scope)
        else:
            while ct.load(flag, 0, (), memory_order=order.ACQUIRE, memory_scope=scope) == 0:
                pass
            start = ct.assume_divisible_by(ct.num_blocks(0) * 8, 16)
            ct.store(out, 0, ct.load(data.slice(0, start, 64), 0, 32))
        ct.grid_dependency_control_launch_dependents()

    run(kernel, np.zeros(1, i32), np.zeros(64, i32), out := np.zeros(32, i32), grid=(2,))
    assert out.tolist() == list(range(16, 48))


def test_printing(capfd):
    def kernel(x, n):
        tile = ct.load(x, (0, 0), (2, 2))
        print("n =", n, (n, "s", None), tile.dtype, True, 0.5, sep="|")
        text = f"{tile:.1f} 100% {n:<4}|{n:+05d} {ct.uint32(-1)} {n:#x} ü"
        ct.print(text, end="!\n")
        ct.printf("%3lld%% %.2e\n", n, tile[0])

    run(kernel, np.array([[1, 2], [3, 4.25]], f32), 12)
    assert capfd.readouterr().out.splitlines() == [
        "n =|12|(12, 's', None)|float32|1|0.500000",
        "[[1.0, 2.0], [3.0, 4.2]] 100% 12  |+0012 4294967295 0xc ü!",
        " 12% [1.00e+00, 2.00e+00]",
    ]


def test_assertions_fail_only_when_reached_and_false():
    def kernel(x, n):
        ct.assert_(ct.load(x, 0, 4) < 5, "too large")
        if n > 0:
            assert x.ndim == 2, "not a matrix"

    run(kernel, np.zeros(4, f32), 0)
    with pytest.raises(ct.TileRuntimeError, match="too large"):
        run(kernel, np.arange(3, 7, dtype=f32), 0)
    with pytest.raises(ct.TileRuntimeError, match="not a matrix"):
        run(kernel, np.zeros(4, f32), 1)


def test_compile_time_python_can_index_a_list_of_arrays_but_not_measure_it():
    def kernel(arrays, out):
        ct.static_assert(arrays[0].ndim == 1)
        for i, x in ct.static_iter(enumerate((arrays[1], arrays[ct.bid(0)]))):
            ct.store(out, i, ct.load(x, 0, 2))

    arrays, out = [np.float32([1, 2]), np.float32([3, 4])], np.zeros(4, np.float32)
    run(kernel, arrays, out)
    assert out.tolist() == [3, 4, 1, 2]
    for wrong in lambda x: ct.static_eval(len(x)), lambda x: ct.static_eval(tuple(x)):
        with pytest.raises(ct.TileTypeError, match="length of a list of arrays is not known"):
            run(wrong, arrays)
