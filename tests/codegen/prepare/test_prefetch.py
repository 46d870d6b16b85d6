"""Loads that run ahead of their iteration, in a pipeline or in registers, and those that must not.

The simulator faults on any access outside an array, and on a race.
"""

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import acquire, machine_kernel, run, whole_numbers
from tilec.ir import ops

WIDTH = 1024
TARGETS = [75, 80]  # Without `cp.async`, and with it.
MOSTLY_80 = [pytest.param(75, marks=pytest.mark.long), 80]


def fetches_ahead(compiled):
    """Whether the kernel has a pipeline, or carries a loaded tile from before its loop."""
    machine = machine_kernel(compiled)
    flow = machine.info.flow
    first = flow.sources(x for op in flow.ops if op.kind in (ops.for_, ops.while_) for x in op.rest)
    carried = (op for op in machine.info.accesses if op.results and op.result in first)
    return bool(machine.schedule.pipelines) or any(not flow.loops_around(op) for op in carried)


def row(x, i, **options):
    return ct.load(x, (i, 0), (1, WIDTH), **options)


def counted(x, table, out, n):
    acc = ct.zeros((1, WIDTH), ct.float32)
    for i in range(n):
        acc += row(x, i, check_bounds=False)
    ct.store(out, (0, 0), acc)


def until(x, table, out, n):
    acc, i = ct.zeros((1, WIDTH), ct.float32), ct.int32(0)
    while i < n:
        acc += row(x, i, check_bounds=False)
        i += ct.num_blocks(0)
    ct.store(out, (0, 0), acc)


def leaving(x, table, out, n):
    acc = ct.zeros((1, WIDTH), ct.float32)
    for i in range(1000):
        if i >= n:
            break
        acc += row(x, i, check_bounds=False)
    ct.store(out, (0, 0), acc)


def guarded(x, table, out, n):
    acc = ct.zeros((1, WIDTH), ct.float32)
    for i in range(n + 3):
        if i >= 3:
            acc += row(x, i - 3, check_bounds=False)
    ct.store(out, (0, 0), acc)


def indirect(x, table, out, n):
    acc = ct.zeros((1, WIDTH), ct.float32)
    for i in range(n):
        acc += row(x, ct.load(table, (i,), (), check_bounds=False), check_bounds=False)
    ct.store(out, (0, 0), acc)


@pytest.mark.parametrize("sm", MOSTLY_80)
@pytest.mark.parametrize("kernel", [counted, until, leaving, guarded, indirect])
def test_any_number_of_trips_reads_just_its_own_rows(sm, kernel):
    for trips in (0, 1, 2, 11):
        x, out = whole_numbers(max(trips, 2), WIDTH), whole_numbers(1, WIDTH, dtype=np.float32)
        table = np.arange(max(trips, 2), dtype=np.int32)
        table[:trips] = table[:trips][::-1].copy()
        compiled, _ = run(kernel, x, table, out, trips, sm=sm)
        np.testing.assert_array_equal(out[0], x[:trips].sum(0))
    assert fetches_ahead(compiled)


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize("length", [4112, 4111])
def test_padding_that_is_not_zero(sm, length):
    def kernel(x, out):
        top = ct.full((1, WIDTH), -np.inf, x.dtype)
        for j in range(ct.cdiv(x.shape[1], WIDTH)):
            piece = ct.load(x, (ct.bid(0), j), (1, WIDTH), padding_mode=ct.PaddingMode.NEG_INF)
            top = ct.maximum(top, piece)
        ct.store(out, (ct.bid(0),), ct.max(top, 1))

    x, out = whole_numbers(2, length), whole_numbers(2)
    x -= 5
    compiled, _ = run(kernel, x, out, sm=sm, grid=(2,))
    assert out.tolist() == [-3, -3] and fetches_ahead(compiled)
    assert ("cp.async" in compiled.ptx) == (sm == 80 and length == 4112)


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize(("shift", "is_aliased"), [(0, False), (1, False), (1, True)])
def test_a_load_passes_only_stores_that_it_cannot_see(sm, shift, is_aliased):
    def kernel(x, same, SHIFT: ct.Constant[int], ALIASED: ct.Constant[bool]):
        ct.store(x, (0, 0), ct.ones((2, WIDTH // 2), x.dtype))  # By other threads than read it.
        for i in range(x.shape[0] - 1):
            ct.store(same if ALIASED else x, (i + SHIFT, 0), row(x, i) + 1)

    x = whole_numbers(12, WIDTH)
    expected = x.copy()
    expected[:2, : WIDTH // 2] = 1
    for i in range(11):
        expected[i + shift] = expected[i] + 1
    compiled, _ = run(kernel, x, x, shift, is_aliased, sm=sm)
    np.testing.assert_array_equal(x, expected)
    assert fetches_ahead(compiled) == (shift == 0)


@pytest.mark.parametrize("sm", MOSTLY_80)
@pytest.mark.parametrize("obstacle", ["acquire", "assertion", "opt_level"])
def test_what_holds_loads_back(sm, obstacle):
    def kernel(x, out, ACQUIRES: ct.Constant[bool], ASSERTS: ct.Constant[bool]):
        acc = ct.zeros((1, WIDTH), ct.float32)
        for i in range(x.shape[0]):
            if ACQUIRES:
                acquire(x)
            if ASSERTS:
                ct.assert_(i < 100)
            acc += row(x, i)
        ct.store(out, (0, 0), acc)

    x, out = whole_numbers(5, WIDTH), whole_numbers(1, WIDTH, dtype=np.float32)
    hinted = ct.kernel(kernel, opt_level=1 if obstacle == "opt_level" else 3)
    compiled, _ = run(hinted, x, out, obstacle == "acquire", obstacle == "assertion", sm=sm)
    np.testing.assert_array_equal(out[0], x.sum(0))
    assert not fetches_ahead(compiled)
