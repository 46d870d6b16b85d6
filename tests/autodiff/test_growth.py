"""Deriving and running an adjoint grow as n log n at worst. Steps are counted, not timed."""

import gc
import sys

import numpy as np
import pytest

import tilec as ct
from tests.autodiff.harness import Problem, normal
from tests.interop.kernels import chosen_updates


@ct.kernel
def in_place(x, n: ct.Constant[int]):
    for i in ct.static_iter(range(n)):
        ct.store(x, i, ct.load(x, i, 4) * 3)


@ct.kernel
def one_place(x, n: ct.Constant[int]):
    for _ in ct.static_iter(range(n)):
        ct.store(x, ct.bid(0), ct.sin(ct.load(x, ct.bid(0), 4)))


@ct.kernel
def shifting(x, n: ct.Constant[int]):
    for i in ct.static_iter(range(n)):
        ct.store(x, ct.bid(0) * n + i + 1, ct.sin(ct.load(x, ct.bid(0) * n + i, 4)))


@ct.kernel
def anywhere(x, n: ct.Constant[int]):
    for i in ct.static_iter(range(n)):
        ct.store(x, i * x.shape[0], ct.load(x, i * x.shape[0], 4) * 3)


@ct.kernel
def through_a_view(x, n: ct.Constant[int]):
    view = x.slice(0, 12 * ct.bid(0) + 1, 12 * ct.bid(0) + 12)
    for i in ct.static_iter(range(n)):
        at = i * x.shape[0] % 3
        ct.store(view, at, ct.sin(ct.load(view, at, 4)))


@ct.kernel
def read_in_a_loop(x, out, n: ct.Constant[int]):
    y = ct.load(out, ct.bid(0), 4)
    for i in ct.static_iter(range(n)):
        y = ct.sin(y) + 0.1
        ct.store(x, (ct.bid(0), i * x.shape[1] % 3), y[None])
    for j in range(4):
        y = ct.sin(y) * ct.load(x, (ct.bid(0), j), (1, 4))[0]
    ct.store(out, ct.bid(0), y)


def write_often(x, y, n, trip=None):
    """Any of these stores may meet any other. With a `trip`, each runs only in some trips."""
    for i in ct.static_iter(range(n)):
        y = y * 0.5 + 1
        if trip is None or (i + trip) % 3 != 0:
            ct.store(x, (ct.bid(0), (n + i) * x.shape[0] % 3), y)
    return y


@ct.kernel
def stores_in_the_loop(x, n: ct.Constant[int]):
    for j in range(x.shape[0]):
        write_often(x, ct.load(x, (ct.bid(0), j), (1, 4)), n)


@ct.kernel
def stores_in_some_trips(x, n: ct.Constant[int]):
    for j in range(x.shape[0]):
        write_often(x, ct.load(x, (ct.bid(0), j), (1, 4)), n, j)


@ct.kernel
def stores_to_a_view_in_the_loop(x, n: ct.Constant[int]):
    view = x.slice(1, 1, 12)
    for j in range(x.shape[0]):
        write_often(view, ct.load(view, (ct.bid(0), j), (1, 4)), n)


@ct.kernel
def stores_around_the_loop(x, n: ct.Constant[int]):
    y = write_often(x, ct.load(x, (ct.bid(0), 3), (1, 4)), n)
    for j in range(x.shape[0]):
        y += ct.load(x, (ct.bid(0), j), (1, 4))
    write_often(x, y, n)


@ct.kernel
def branches(x, n: ct.Constant[int]):
    y = ct.load(x, 0, 4)
    for i in ct.static_iter(range(n)):
        if x.shape[0] > i:
            y = ct.sin(y)
            ct.store(x, i + 1, y)


@ct.kernel
def loops(x, n: ct.Constant[int]):
    y = ct.load(x, 0, 4)
    for _ in ct.static_iter(range(n // 4)):
        for i in range(x.shape[0]):
            y += ct.load(x, i, 4)
    ct.store(x, 0, y)


def calls(function):
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += 1

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(before)
    return count


@pytest.mark.parametrize("kernel", [in_place, one_place, shifting, anywhere, branches, loops])
@pytest.mark.parametrize("steps", [4, pytest.param(8, marks=pytest.mark.long)])
def test_deriving(kernel, steps):
    problems = (Problem(kernel, (1,), (normal(9), n)) for n in (steps, 6 * steps))
    short, long = (calls(problem.adjoint) for problem in problems)
    assert long < 7.5 * short


@pytest.mark.long
@pytest.mark.parametrize("kernel", [through_a_view, read_in_a_loop])
def test_deriving_many_stores_that_may_meet(kernel):
    arrays = [normal(23)] if kernel is through_a_view else [normal(2, 14), normal(8)]
    short, long = (calls(Problem(kernel, (1,), (*arrays, n)).adjoint) for n in (10, 100))
    assert long < 11 * short


READ_BY_A_LOOP = [
    stores_in_the_loop,
    stores_in_some_trips,
    stores_to_a_view_in_the_loop,
    stores_around_the_loop,
]


@pytest.mark.parametrize("kernel", READ_BY_A_LOOP)
@pytest.mark.parametrize("steps", [4, pytest.param(10, marks=pytest.mark.long)])
def test_deriving_many_stores_in_or_after_the_loop_that_reads_them(kernel, steps):
    problems = (Problem(kernel, (1,), (normal(4, 14), n)) for n in (steps, 10 * steps))
    short, long = (calls(problem.adjoint) for problem in problems)
    assert long < 10.5 * short


@pytest.mark.parametrize("kernel", READ_BY_A_LOOP)
def test_many_stores_in_or_after_the_loop_that_reads_them(kernel):
    Problem(kernel, (2,), (normal(4, 14), 10)).check()


@pytest.mark.parametrize(
    ("grid", "device", "deterministic"),
    [
        (2, "interpreter", False),
        pytest.param(1, "interpreter", False, marks=pytest.mark.long),
        pytest.param(2, "sim:sm_80", True, marks=pytest.mark.long),
    ],
)
def test_many_stores_that_may_meet(grid, device, deterministic):
    problems = [Problem(through_a_view, (grid,), (normal(23), 11))]
    for wrt in [0, 1], [1]:
        problems.append(Problem(read_in_a_loop, (grid,), (normal(2, 14), normal(8), 11), wrt))
    for problem in problems:
        problem.check(device, deterministic=deterministic)


def test_compiling_seldom_collects_garbage_and_leaves_the_setting_as_it_was(monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", "off")
    before, counted = gc.get_threshold(), gc.get_stats()[1]["collections"]
    ct.compile_adjoint(in_place, (normal(9), 60), wrt=["x"], grid=(1,), arch="sm_80")
    assert gc.get_stats()[1]["collections"] - counted < 5 and gc.get_threshold() == before


@ct.kernel
def recurrence(x, out):
    state = ct.ones(32, x.dtype)
    for i in range(x.shape[0]):
        state = ct.sin(state) * 0.1 + state * ct.load(x, i, ())
    ct.store(out, 0, state)


def test_running_with_the_fewest_checkpoints():
    def instructions(trips):
        problem = Problem(recurrence, (1,), (np.ones(trips, "f"), np.ones(32, "f")))
        problem.gradients(device := ct.device("sim:sm_80", check=False), tape_bytes=0)
        return device.counters.instructions

    assert instructions(240) / instructions(24) < 10 * np.log(240) / np.log(24)


@pytest.mark.parametrize("trips", [8, 9, 10, 46])
def test_checkpoints_at_every_depth(trips):
    x = 1 + normal(trips) / 100
    Problem(recurrence, (1,), (x, normal(32))).check(tape_bytes=0)


@pytest.mark.parametrize(("grid", "deterministic"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("wrt", [[0, 2], [2]])
@pytest.mark.parametrize("steps", [5, pytest.param(12, marks=pytest.mark.long)])
def test_updates_at_indices_known_only_at_run_time(wrt, grid, deterministic, steps):
    index = np.random.default_rng(0).integers(0, 3, (2, steps), np.int32) + np.int32([[0], [3]])
    problem = Problem(chosen_updates, (grid,), (normal(22), index, normal(4), steps), wrt)
    problem.check("sim:sm_80" if wrt == [2] else "interpreter", deterministic=deterministic)
