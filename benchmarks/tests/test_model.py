"""The model of time keeps its bars."""

import pytest

from benchmarks import planner
from benchmarks.calibration import results
from tests.peers import import_peer


def test_the_halves_take_turns():
    assert [x.is_held_out for x in results.published()[:4]] == [False, True, False, True]
    assert (len(results.half(held_out=False)), len(results.half(held_out=True))) == (43, 42)


@pytest.mark.long
def test_the_results_that_were_held_out():
    import_peer("triton")
    error, in_order = results.figures()
    assert error <= 0.15 and in_order >= 0.9


@pytest.mark.long
def test_the_planner_picks_well():
    assert planner.figure() >= 0.9
