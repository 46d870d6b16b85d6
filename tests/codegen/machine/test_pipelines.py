"""Pipelines: what runs ahead, what is declined and why, and that results never depend on it."""

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import (
    Int,
    acquire,
    declined,
    machine_kernel,
    matmul,
    run,
    run_matmul,
    whole_numbers,
)

F32 = np.float32


def stages(compiled):
    return max(pipeline.stages for pipeline in machine_kernel(compiled).schedule.pipelines)


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("trips", [0, 1, 2, 3, 4, 5, 9])
def test_any_number_of_trips_with_a_carried_offset(sm, trips):
    def k(a, b, out, n):
        acc, position = ct.zeros((64, 64), F32), 8
        for _ in range(n):
            acc = ct.mma(
                ct.load(a, (0, position), (64, 32)), ct.load(b, (position, 0), (32, 64)), acc
            )
            position -= 1
        ct.store(out, (0, 0), acc)

    a, b, out = whole_numbers(64, 288), whole_numbers(288, 64), whole_numbers(64, 64, dtype=F32)
    compiled, _ = run(k, a, b, out, trips, sm=sm)
    first = 288 - 32 * trips
    assert (out == a[:, first:].astype(F32) @ b[first:].astype(F32)).all()
    assert stages(compiled) >= 3


@pytest.mark.parametrize("sm", [80, 90])
def test_a_page_table_is_not_read_past_the_last_trip(sm):
    def k(pages, a, b, out):
        acc = ct.zeros((64, 64), F32)
        for i in range(pages.shape[0]):
            page = ct.gather(pages, i, check_bounds=False)
            acc = ct.mma(ct.load(a, (0, page), (64, 32)), ct.load(b, (i, 0), (32, 64)), acc)
        ct.store(out, (0, 0), acc)

    pages = np.array([3, 0, 4, 1, 2], np.int32)
    a, b, out = whole_numbers(64, 160), whole_numbers(160, 64), whole_numbers(64, 64, dtype=F32)
    compiled, _ = run(k, pages, a, b, out, sm=sm)
    assert (out == a.reshape(64, 5, 32)[:, pages].reshape(64, 160).astype(F32) @ b).all()
    assert stages(compiled) >= 3


@pytest.mark.parametrize("sm", [80, 90])
def test_a_load_does_not_run_ahead_of_the_store_that_feeds_it(sm):
    def k(x, identity):
        for i in range(3):
            square = ct.load(x, (i, 0), (64, 64)) @ ct.load(identity, (0, 0), (64, 64))
            ct.store(x, (i + 1, 0), square + 1)

    x = whole_numbers(256, 64)
    compiled, _ = run(k, x, np.eye(64, dtype=np.float16), sm=sm)
    assert (x[192:] == x[:64] + 3).all()
    assert any("may write this array" in text for text in declined(compiled))


def test_tiles_from_an_atomic_counter_are_copied_by_the_same_warps():
    def k(counter, a, b, out):
        i = ct.atomic_add(counter, 0, 1)
        while i < 3:
            acc = ct.zeros((64, 64), F32)
            for step in range(4):
                acc = ct.mma(ct.load(a, (i, step), (64, 32)), ct.load(b, (step, 0), (32, 64)), acc)
            ct.store(out, (i, 0), acc)
            i = ct.atomic_add(counter, 0, 1)

    a, b, out = whole_numbers(192, 128), whole_numbers(128, 64), whole_numbers(192, 64, dtype=F32)
    compiled, _ = run(k, np.zeros(1, np.int32), a, b, out, grid=(2,))
    assert (out == a.astype(F32) @ b).all()
    assert "wgmma" in compiled.ptx and "mbarrier" not in compiled.ptx and stages(compiled) >= 3


def grouped(lefts, rights, outs):
    for i in range(len(lefts)):
        a, b, acc = lefts[i], rights[i], ct.zeros((64, 64), F32)
        for step in range(ct.cdiv(a.shape[1], 32)):
            acc = ct.mma(ct.load(a, (0, step), (64, 32)), ct.load(b, (step, 0), (32, 64)), acc)
        ct.store(outs[i], (0, 0), acc)


@pytest.mark.parametrize("through_the_driver", [False, True])
def test_the_arrays_of_a_list_move_by_tma(request, through_the_driver):
    shapes = [(64, 96, 48), (16, 32, 64), (48, 208, 16)]
    lefts, rights = (
        [whole_numbers(m, k) for m, k, _ in shapes],
        [whole_numbers(k, n) for _, k, n in shapes],
    )
    args = lefts, rights, [whole_numbers(m, n, dtype=F32) for m, _, n in shapes]
    if through_the_driver:
        request.getfixturevalue("stand_in")("90")
        ct.launch(None, (1,), ct.kernel(grouped), args)
    else:
        compiled, _ = run(grouped, *args)
        assert len(compiled.program.tensor_maps) == 3 and not compiled.assembly.notes
    assert all((out == a.astype(F32) @ b).all() for a, b, out in zip(*args, strict=True))


def test_a_stride_that_tma_cannot_take_is_named_and_still_pipelined():
    compiled, _ = run_matmul(whole_numbers(64, 100), whole_numbers(100, 64), (64, 64, 32), sm=90)
    assert "no TMA: the row stride is not a multiple of 16 bytes" in declined(compiled)
    assert "cp.async.ca" in compiled.ptx and "cp.async.bulk.tensor" in compiled.ptx


@pytest.mark.parametrize(("sm", "most_kb"), [(50, 48), (75, 64), (86, 99), (90, 227)])
def test_stages_bend_to_the_shared_memory(sm, most_kb):
    compiled, _ = run_matmul(
        whole_numbers(128, 256), whole_numbers(256, 128), (128, 128, 128), sm=sm
    )
    assert compiled.shared_bytes <= most_kb * 1024


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize(
    "hints",
    [{"occupancy": 4}, {"occupancy": 32}, {"num_worker_warps": 1}, {"num_worker_warps": 32}],
)
def test_hints_change_no_result_and_always_assemble(sm, hints):
    a, b, kernel = whole_numbers(64, 160), whole_numbers(160, 256), matmul.replace_hints(**hints)
    compiled, _ = run_matmul(a, b, (64, 256, 32), sm=sm, kernel=kernel)
    assert not compiled.assembly.notes


def test_bounded_waits_give_the_same_result(monkeypatch):
    monkeypatch.setenv("TILEC_BOUNDED_WAITS", "1")
    compiled, _ = run_matmul(whole_numbers(64, 256), whole_numbers(256, 64), (64, 64, 32), sm=90)
    assert "trap" in compiled.ptx and not compiled.assembly.notes


@pytest.mark.parametrize("multistage", [False, True])
@pytest.mark.parametrize("trips", [0, 1, 2, 5])
def test_chained_products_overlap_with_no_change_in_value(trips, multistage):
    def k(q, keys, values, out, n):
        if multistage:
            acquire(q)
        query, acc = ct.load(q, (0, 0), (64, 32)), ct.ones((64, 32), F32)
        for j in range(n):
            scores = ct.mma(query, ct.load(keys, (0, j), (32, 64)), ct.zeros((64, 64), F32))
            sign = ct.where(ct.sum(scores, 1, keepdims=True) > 0, 1.0, -1.0)
            acc = ct.mma(scores.astype(q.dtype), ct.load(values, (j, 0), (64, 32)), acc * sign)
        ct.store(out, (0, 0), acc)

    q, keys, values = (
        whole_numbers(64, 32),
        whole_numbers(32, 320, seed=1),
        whole_numbers(320, 32, seed=2),
    )
    out, expected = whole_numbers(64, 32, dtype=F32), np.ones((64, 32))
    compiled, _ = run(k, q, keys, values, out, trips)
    for part in (slice(64 * j, 64 * j + 64) for j in range(trips)):
        scores = q.astype(F32) @ keys[:, part]
        expected = scores @ values[part] + np.where(
            scores.sum(1, keepdims=True) > 0, expected, -expected
        )
    assert (out == expected).all()
    assert "wgmma.wait_group.sync.aligned 1" in compiled.ptx and not compiled.assembly.notes


def test_unrolled_products_share_one_pipeline():
    def k(a, b, out):
        acc = ct.zeros((64, 64), F32)
        for step in ct.static_iter(range(12)):
            acc = ct.mma(ct.load(a, (0, step), (64, 32)), ct.load(b, (step, 0), (32, 64)), acc)
        ct.store(out, (0, 0), acc)

    a, b = whole_numbers(64, 384), whole_numbers(384, 64)
    for sm, level in [(80, 3), (90, 2), (90, 3)]:
        out = whole_numbers(64, 64, dtype=F32)
        compiled, _ = run(ct.kernel(k, opt_level=level), a, b, out, sm=sm)
        assert (out == a.astype(F32) @ b).all()
        (pipeline,) = machine_kernel(compiled).schedule.pipelines
        assert 1 < pipeline.stages < 12 and compiled.shared_bytes < a.nbytes + b.nbytes


@pytest.mark.parametrize("depth", [0, 32, 160])
@pytest.mark.parametrize("tiles", [0, 1, 5])
def test_a_multistage_pipeline_runs_on_across_tiles(tiles, depth):
    def k(a, b, out, n, trips):
        for i in range(ct.bid(0), n, 2):
            acc = ct.zeros((64, 64), F32)
            for step in range(trips - i % 2):
                acc = ct.mma(ct.load(a, (i, step), (64, 32)), ct.load(b, (step, 0), (32, 64)), acc)
            ct.store(out, (i, 0), acc)

    a, b, out = whole_numbers(320, 160), whole_numbers(160, 64), whole_numbers(320, 64, dtype=F32)
    run(k, a, b, out, tiles, depth // 32, sm=80, grid=(2,), seed=tiles)
    for i in range(tiles):
        rows, used = slice(64 * i, 64 * i + 64), max(depth - 32 * (i % 2), 0)
        assert (out[rows] == a[rows, :used].astype(F32) @ b[:used]).all()


@pytest.mark.parametrize("trips", [0, 1, 5])
def test_waiting_for_a_fixed_operand_leaves_the_prologue_in_flight(trips):
    def k(a, b, out, n):
        fixed, acc = ct.load(a, (0, 0), (64, 32)), ct.zeros((64, 64), F32)
        for j in range(n):
            acc = ct.mma(fixed, ct.load(b, (j, 0), (32, 64)), acc)
        ct.store(out, (0, 0), acc)

    a, b, out = whole_numbers(64, 32), whole_numbers(160, 64), whole_numbers(64, 64, dtype=F32)
    compiled, _ = run(k, a, b, out, trips, sm=80)
    assert (out == a.astype(F32) @ b.reshape(5, 32, 64)[:trips].sum(0)).all()
    assert "cp.async.wait_all" not in compiled.ptx


def test_a_producer_waits_for_earlier_grids_itself():
    @ct.kernel
    def dependent(a, b, out, TM: Int, TN: Int, TK: Int):
        ct.grid_dependency_control_wait()
        acc = ct.zeros((TM, TN), F32)
        for k in range(ct.cdiv(a.shape[1], TK)):
            acc = ct.mma(ct.load(a, (0, k), (TM, TK)), ct.load(b, (k, 0), (TK, TN)), acc)
        ct.store(out, (0, 0), acc)

    a, b = whole_numbers(64, 256), whole_numbers(256, 64)
    ptx = run_matmul(a, b, (64, 64, 32), sm=90, kernel=dependent)[0].ptx
    (producer,) = (part for part in ptx.split("setmaxnreg") if "complete_tx" in part)
    assert producer.index("griddepcontrol.wait") < producer.index("complete_tx")


@pytest.mark.parametrize("sm", [80, 90])
def test_no_copy_is_still_running_at_a_release(sm):
    """The flag lets another grid overwrite `a`."""

    def k(a, flag, out):
        acc = ct.zeros((64, 64), F32)
        for j in range(a.shape[0] // 64):
            x = ct.load(a, (j, 0), (64, 64))
            ct.atomic_add(flag, 0, 1, memory_order=ct.MemoryOrder.RELEASE)
            acc = ct.mma(x, x, acc)
        ct.store(out, (0, 0), acc)

    a, out = whole_numbers(128, 64), whole_numbers(64, 64, dtype=F32)
    compiled, _ = run(k, a, np.zeros(1, np.int32), out, sm=sm)
    assert (out == sum(x @ x for x in a.astype(F32).reshape(2, 64, 64))).all()
    assert "cp.async" not in compiled.ptx and any("release" in x for x in declined(compiled))


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("seed", range(3))
def test_an_assertion_guards_the_loads_after_it(sm, seed):
    def k(a, out, n):
        acc = ct.zeros((64, 64), F32)
        for j in range(n):
            assert j < a.shape[0] // 64, "too many trips"
            x = ct.load(a, (j, 0), (64, 64), check_bounds=False)
            acc = ct.mma(x, x, acc)
        ct.store(out, (0, 0), acc)

    with pytest.raises(ct.TileRuntimeError, match="too many trips"):
        run(k, whole_numbers(128, 64), whole_numbers(64, 64, dtype=F32), 9, sm=sm, seed=seed)


@pytest.mark.parametrize("sm", [80, 90])
def test_a_product_in_a_loops_condition(sm):
    def k(a, out, n):
        def multiply_then_test(i):
            x = ct.load(a, (i, 0), (64, 64))
            ct.store(out, (i, 0), ct.mma(x, x, ct.zeros((64, 64), F32)))
            return i < n

        i = 0
        while multiply_then_test(i):
            i += 1

    a, out = whole_numbers(384, 64), whole_numbers(384, 64, dtype=F32)
    compiled, _ = run(k, a, out, 5, sm=sm)
    squares = [x @ x for x in a.astype(F32).reshape(6, 64, 64)]
    assert (out == np.concatenate(squares)).all() and "cp.async" in compiled.ptx
