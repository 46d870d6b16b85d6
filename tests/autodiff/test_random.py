"""Gradients of random kernels against central differences, in float64."""

import pytest

import tilec
from tests.autodiff import programs
from tests.autodiff.harness import Problem
from tests.random_kernels.check import define
from tilec.autodiff import TileGradientError

# No tape, one that holds two trips of a tile, and one that holds every trip.
TAPES = 0, 256, 2**16


def check(seed, device="interpreter", rereads=False):
    program = programs.generate(seed, rereads)
    wrt = [None, None, [0], [1, 5]][seed % 4]
    try:
        problem = Problem(define(program, ct=tilec), programs.GRID, program.arguments, wrt)
        problem.check(device, tape_bytes=TAPES[seed % 3], deterministic=seed % 5 == 0)
    except Exception as error:
        error.add_note(f"Seed {seed}:\n{program.source}")
        raise


def share_accepted(seeds):
    """Only kernels that read back their own writes may be refused."""
    accepted = 0
    for seed in seeds:
        try:
            check(seed, rereads=True)
            accepted += 1
        except TileGradientError as error:
            assert "has written before" in error.message
    return accepted / len(seeds)


@pytest.mark.parametrize("seed", range(24))
def test_on_the_interpreter(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(100, 108))
def test_on_the_simulator(seed):
    check(seed, ["sim:sm_80", "sim:sm_90"][seed % 2])


def test_reading_back_is_right_or_refused():
    assert share_accepted(range(20)) > 0.6


@pytest.mark.long
def test_many_more():
    for seed in (*range(24, 60), *range(1000, 1600)):
        check(seed)
    assert share_accepted(range(1000, 2000)) > 0.6


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2000, 2060))
def test_many_more_on_the_simulator(seed):
    check(seed, ["sim:sm_60", "sim:sm_80", "sim:sm_90", "sim:sm_50"][seed // 3 % 4])
