"""Products on Blackwell: sums in tensor memory, operands handed to the warp that multiplies."""

import re

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import grids_as, machine_kernel, matmul, run, run_matmul, whole_numbers
from tests.workloads import WORKLOADS, attention_workload
from tilec.codegen.program import GridSize
from tilec.codegen.schedule import candidates

long = pytest.mark.long


def uses_tensor_memory(compiled):
    # The simulator holds a kernel to the rules for fences only if it has one.
    forms = ("tcgen05.mma", "tcgen05.fence::before", "tcgen05.fence::after")
    return all(x in compiled.ptx for x in forms) and not compiled.assembly.notes


@pytest.mark.parametrize(
    ("tiles", "dtype", "total"),
    [
        ((128, 256, 64), np.float16, np.float32),
        pytest.param((64, 16, 16), ml_dtypes.bfloat16, np.float32, marks=long),
        pytest.param((256, 64, 32), np.float16, np.float32, marks=long),
        pytest.param((64, 512, 32), np.float16, np.float32, marks=long),
        pytest.param((128, 128, 128), ml_dtypes.float8_e4m3fn, np.float32, marks=long),
        pytest.param((128, 64, 64), ml_dtypes.float8_e5m2, np.float32, marks=long),
        pytest.param((128, 64, 64), np.int8, np.int32, marks=long),
    ],
)
@pytest.mark.parametrize("turned", [False, pytest.param(True, marks=long)])
def test_matmul(tiles, dtype, total, turned):
    a, b = whole_numbers(144, 592, dtype=dtype), whole_numbers(592, 272, dtype=dtype)
    if turned:
        a, b = whole_numbers(592, 144, dtype=dtype).T, whole_numbers(272, 592, dtype=dtype).T
    assert uses_tensor_memory(run_matmul(a, b, tiles, sm=100, dtype=total)[0])


@pytest.mark.parametrize("trips", [0, pytest.param(3, marks=long)])
@pytest.mark.parametrize("blocks", [pytest.param(1, marks=long), 2])
def test_one_sum_is_written_out_while_the_next_grows(blocks, trips):
    @ct.kernel(num_ctas=blocks)
    def with_bias(a, b, bias, out, trips):
        for i in range(a.shape[0] // 256):
            acc = ct.broadcast_to(ct.load(bias, (0, 0), (1, 64)), (256, 64))
            for k in range((trips + i) % 4):
                acc = ct.mma(ct.load(a, (i, k), (256, 64)), ct.load(b, (k, 0), (64, 64)), acc)
            ct.store(out, (i, 0), acc)

    a, b = whole_numbers(1024, 192), whole_numbers(192, 64)
    bias, out = whole_numbers(1, 64, dtype=np.float32), whole_numbers(1024, 64, dtype=np.float32)
    compiled, _ = run(with_bias, a, b, bias, out, trips, sm=100, seed=1)
    for i, rows in enumerate(np.split(np.arange(1024), 4)):
        depth = (trips + i) % 4 * 64
        np.testing.assert_array_equal(out[rows], a[rows, :depth].astype("f4") @ b[:depth] + bias)
    assert uses_tensor_memory(compiled) and f"mma.cta_group::{blocks}" in compiled.ptx


def test_a_tile_too_large_for_one_block_goes_to_a_pair():
    a, b = whole_numbers(272, 400), whole_numbers(400, 256)
    compiled, counters = run_matmul(a, b, (256, 256, 64), sm=100, may_split=True)
    assert "mma.cta_group::2" in compiled.ptx and not compiled.assembly.spill_bytes
    assert counters.sectors == (a.nbytes + 2 * b.nbytes + 272 * 256 * 4) // 32


def test_the_weights_of_attention_stay_in_tensor_memory():
    workload = WORKLOADS["attention_128x128"]()
    compiled, _ = run(workload.kernel, *workload.args, sm=100, grid=workload.grid, seed=1)
    workload.check()
    assert uses_tensor_memory(compiled) and not compiled.assembly.spill_bytes
    # So do the queries, after the eight instructions of the first product.
    assert set(re.findall(r"tcgen05.mma\S* \[%r\d+\], (.)", compiled.ptx)[8:]) == {"["}
    assert "take turns at the special functions" in compiled.report()


@pytest.mark.parametrize("d", [128, pytest.param(112, marks=long)])
def test_attention_that_is_short_of_registers_rescales_in_tensor_memory(d):
    workload = attention_workload(64, heads=1, d=d).filled()
    kernel = workload.kernel.replace_hints(occupancy=2)
    compiled, _ = run(kernel, *workload.args, sm=100, grid=workload.grid, seed=1)
    workload.check()
    assert "rescaled in tensor memory" in compiled.report() and not compiled.assembly.spill_bytes
    assert machine_kernel(compiled).schedule.blocks_per_sm == 2


@ct.kernel
def gated(a, b, start, gates, out, trips, SPIES: ct.Constant[bool]):
    for i in range(2):
        acc = ct.load(start, (i, 0), (128, 256))
        for k in range(trips + i):
            acc *= ct.load(gates, (0, k), (128, 1))
            if SPIES:
                ct.store(out, (2, 0), acc)
            if k != 1:
                acc = ct.mma(ct.load(a, (0, k), (128, 32)), ct.load(b, (k, 0), (32, 256)), acc)
        ct.store(out, (i, 0), acc)


@long
@pytest.mark.parametrize(("trips", "spies"), [(0, False), (3, False), (3, True)])
def test_a_rescaled_sum_keeps_its_start_and_its_nans(monkeypatch, trips, spies):
    monkeypatch.setattr(candidates, "has_registers", lambda schedule: False)
    a, b = whole_numbers(128, 128), whole_numbers(128, 256)
    start, gates, out = (whole_numbers(*x, dtype="f4") for x in [(256, 256), (128, 4), (384, 256)])
    start[5], gates[5, 0] = 0, np.inf
    compiled, _ = run(gated, a, b, start, gates, out, trips, spies, sm=100, seed=1)
    for i, acc in enumerate(np.split(start, 2)):
        for k, part in enumerate(np.split(np.arange(128), 4)[: trips + i]):
            with np.errstate(invalid="ignore"):
                acc = acc * gates[:, [k]] + (k != 1) * (a[:, part].astype("f4") @ b[part])
        np.testing.assert_array_equal(out[128 * i :][:128], acc)
    assert ("rescaled in tensor memory" in compiled.report()) != spies


@long
@pytest.mark.parametrize("rows", [384, 512])
def test_neighbours_share_a_tile_and_release_it_in_both(rows):
    a, b = whole_numbers(rows, 592), whole_numbers(592, 384)
    with grids_as(GridSize.LARGE):
        compiled, _ = run_matmul(a, b, (128, 128, 64), sm=100, may_split=True, seed=1)
    assert uses_tensor_memory(compiled) and compiled.program.are_neighbours
    assert re.search(r"commit.cta_group::1\S*multicast", compiled.ptx)


def test_a_lower_opt_level_keeps_to_the_older_instructions():
    a, b, kernel = whole_numbers(128, 64), whole_numbers(64, 128), matmul.replace_hints(opt_level=2)
    compiled, _ = run_matmul(a, b, (128, 128, 64), sm=100, kernel=kernel)
    assert compiled.program.target == "sm_100" and "mma.sync" in compiled.ptx


def test_sm_120_has_a_producer_beside_mma_sync():
    compiled, _ = run_matmul(
        whole_numbers(144, 336), whole_numbers(336, 144), (128, 128, 64), sm=120
    )
    assert "tensor.2d.shared::cta" in compiled.ptx and "mma.sync" in compiled.ptx
    assert not compiled.assembly.notes and not compiled.assembly.spill_bytes
