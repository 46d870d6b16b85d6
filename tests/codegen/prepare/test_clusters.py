"""`num_ctas` shares a block's tiles among several blocks, and never changes what is computed."""

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import declined, matmul, run, run_matmul, whole_numbers
from tests.workloads import WORKLOADS

Int = ct.Constant[int]
long = pytest.mark.long


def in_clusters(kernel, blocks):
    kernel = kernel if isinstance(kernel, ct.kernel) else ct.kernel(kernel)
    return kernel.replace_hints(num_ctas=blocks)


@pytest.mark.parametrize("blocks", [2, pytest.param(4, marks=long), pytest.param(16, marks=long)])
def test_a_shared_operand_is_read_once_for_the_cluster(blocks):
    a, b, tiles = whole_numbers(272, 400), whole_numbers(400, 304), (256, 256, 64)
    compiled, counters = run_matmul(a, b, tiles, sm=90, kernel=in_clusters(matmul, blocks))
    if blocks == 4:  # The model expects such clusters to leave SMs idle, and prefers lone blocks.
        number = ["multicast" in line for line in compiled.schedules].index(True)
        kernel = matmul.replace_hints(num_ctas=blocks, schedule=number)
        compiled, counters = run_matmul(a, b, tiles, sm=90, kernel=kernel)
    assert compiled.program.cluster == min(blocks, 8) and "multicast" in compiled.ptx
    assert not compiled.assembly.notes and not compiled.assembly.spill_bytes
    # Each operand once for each of the two tiles that need it, and the result.
    assert counters.sectors == (2 * a.nbytes + 2 * b.nbytes + 272 * 304 * 4) // 32


def test_blocks_count_as_before_in_a_persistent_loop():
    def products(a, b, out, seen):
        for i in range(ct.bid(0), ct.cdiv(a.shape[0], 128), ct.num_blocks(0)):
            acc = ct.zeros((128, 128), ct.float32)
            for k in range(ct.cdiv(a.shape[1], 64)):
                acc = ct.mma(ct.load(a, (i, k), (128, 64)), ct.load(b, (k, 0), (64, 128)), acc)
            ct.store(out, (i, 0), acc)
        ct.atomic_add(seen, (ct.bid(0),), ct.num_blocks(0), memory_order=ct.MemoryOrder.RELAXED)

    a, b = whole_numbers(640, 192), whole_numbers(192, 128)
    out, seen = whole_numbers(640, 128, dtype=np.float32), np.zeros(4, np.int32)
    compiled, _ = run(in_clusters(products, 2), a, b, out, seen, grid=(2,), seed=3)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b)
    assert seen.tolist() == [2, 2, 0, 0] and compiled.program.cluster == 2


@pytest.mark.parametrize(
    "name", ["layer_norm", *(pytest.param(x, marks=long) for x in WORKLOADS if x != "layer_norm")]
)
def test_the_workloads_in_clusters(name):
    workload = WORKLOADS[name]()
    compiled, _ = run(in_clusters(workload.kernel, 2), *workload.args, grid=workload.grid, seed=1)
    workload.check()
    assert compiled.program.split == 2 and not compiled.assembly.notes


@pytest.mark.parametrize(
    "dtype", [np.float16, *(pytest.param(x, marks=long) for x in (np.int8, np.float64))]
)
def test_reductions_in_a_loop_exchange_their_parts(dtype):
    def row_facts(x, where, sums):
        for i in range(x.shape[0]):
            row = ct.load(x, (i, 0), (1, 4096))
            ct.store(where, (i,), ct.argmax(row, 1))
            ct.store(sums, (i,), ct.sum(row.astype(ct.int32), 1))

    x, (where, sums) = whole_numbers(5, 4096, dtype=dtype), np.zeros((2, 5), np.int32)
    x[range(5), [4095, 0, 1024, 3000, 2047]] = 9
    compiled, _ = run(in_clusters(row_facts, 4), x, where, sums, seed=5)
    assert compiled.program.cluster == 4 and not compiled.assembly.notes
    np.testing.assert_array_equal([where, sums], [x.argmax(1), x.astype(int).sum(1)])


def test_a_row_that_is_too_long_for_one_block_is_read_once():
    def centre(x, out):
        row = ct.load(x, (ct.bid(0), 0), (1, 65536))
        ct.store(out, (ct.bid(0), 0), row - ct.max(row))

    x, out = (whole_numbers(1, 65536, dtype=np.float32, seed=seed) for seed in (0, 1))
    compiled, counters = run(centre, x, out, may_split=True)
    np.testing.assert_array_equal(out, x - 2)
    assert compiled.program.cluster == 2 and counters.sectors == 2 * x.nbytes // 32


def test_a_tile_is_updated_in_place():
    def double(x):
        ct.store(x, (0, 0), ct.load(x, (0, 0), (64, 64)) * 2)

    x = whole_numbers(64, 64)
    expected = x * 2
    assert run(in_clusters(double, 2), x)[0].program.split == 2
    np.testing.assert_array_equal(x, expected)


def turn_in_place(x):
    ct.store(x, (0, 0), ct.load(x, (0, 0), (64, 64)).transpose())


def scan_both_ways(x):
    ct.store(x, (0, 0), ct.cumsum(ct.cumsum(ct.load(x, (0, 0), (64, 64)), 0), 1))


def publish(x):
    ct.store(x, (0, 0), ct.load(x, (0, 0), (64, 64)) + 1)
    ct.atomic_add(x, (0, 0), 0)


@pytest.mark.parametrize(
    ("kernel", "expected", "cause"),
    [
        (turn_in_place, np.transpose, "might overwrite"),
        (scan_both_ways, lambda x: x.cumsum(0).cumsum(1), "no axis"),
        (publish, lambda x: x + 1, "an acquire or a release"),
    ],
)
def test_a_kernel_that_cannot_be_shared_stays_whole_and_says_why(kernel, expected, cause):
    x = whole_numbers(64, 64, dtype=np.int32)
    wanted = expected(x.copy())
    compiled, _ = run(in_clusters(kernel, 2), x)
    np.testing.assert_array_equal(x, wanted)
    assert compiled.program.split == 1 and cause in "".join(declined(compiled))


@pytest.mark.parametrize("grid", [(3, 5), pytest.param((4, 3), marks=long)])
def test_neighbours_fetch_once_what_both_need(grid):
    @ct.kernel
    def in_bands(a, b, out):
        i, j, acc = ct.bid(0), ct.bid(1), ct.zeros((128, 256), ct.float32)
        for k in range(a.shape[1] // 64):
            acc = ct.mma(ct.load(a, (i, k), (128, 64)), ct.load(b, (k, j), (64, 256)), acc)
        ct.store(out, (i, j), acc.astype(out.dtype))

    a, b = whole_numbers(128 * grid[0], 192), whole_numbers(192, 256 * grid[1])
    out = whole_numbers(128 * grid[0], 256 * grid[1])
    with ct.device("sim:sm_90", seed=2) as simulator:
        ct.launch(None, grid, in_bands, (a, b, out))
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b)
    blocks = [(i, j) for j in range(grid[1]) for i in range(grid[0])]
    pairs = [blocks[n : n + 2] for n in range(0, len(blocks), 2)]
    rows, columns = (sum(len({block[axis] for block in pair}) for pair in pairs) for axis in (0, 1))
    assert simulator.counters.sectors == ((rows + 2 * columns) * 128 * 192 * 2 + out.nbytes) // 32


def test_a_small_grid_is_spread_over_idle_multiprocessors():
    a, b = whole_numbers(128, 320), whole_numbers(320, 128)
    assert run_matmul(a, b, (128, 128, 64), sm=80, may_split=True)[0].program.split > 1


def test_a_lower_opt_level_has_no_cluster():
    a, b, kernel = whole_numbers(128, 64), whole_numbers(64, 128), in_clusters(matmul, 2)
    compiled, _ = run_matmul(a, b, (128, 128, 64), sm=90, kernel=kernel.replace_hints(opt_level=2))
    assert compiled.program.split == 1 and "cluster" not in compiled.ptx


@pytest.mark.parametrize(("sm", "blocks"), [(90, 2), pytest.param(100, 2, marks=long), (90, 4)])
def test_products_that_share_no_tile_are_each_cut(sm, blocks):
    def one_of(a, b, out):
        acc = ct.zeros((256, 256), ct.float32)
        for k in range(a.shape[1] // 64):
            acc = ct.mma(ct.load(a, (0, k), (256, 64)), ct.load(b, (k, 0), (64, 256)), acc)
        ct.store(out, (0, 0), acc)

    def both(a, b, first, second, runs):
        one_of(a, b, first)
        one_of(b.slice(1, 0, 128), a, second)
        ct.atomic_add(runs, (0,), 1, memory_order=ct.MemoryOrder.RELAXED)

    a, b, runs = whole_numbers(256, 256), whole_numbers(256, 256, seed=1), np.zeros(1, np.int32)
    first, second = (whole_numbers(256, 256, dtype=np.float32) for _ in range(2))
    compiled, _ = run(in_clusters(both, blocks), a, b, first, second, runs, sm=sm)
    np.testing.assert_array_equal(first, a.astype(np.float32) @ b)
    np.testing.assert_array_equal(second, b[:, :128].astype(np.float32) @ a[:128])
    assert (
        runs[0] == 1 and compiled.program.split == blocks and not compiled.program.workspace_bytes
    )
