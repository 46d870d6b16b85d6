"""One layer of a real model, against what its weights and its arithmetic allow."""

import pytest

pytestmark = pytest.mark.long


@pytest.mark.parametrize("kind", ["decoding", "training"])
def test_a_step_of_a_mixture_of_experts(kind):
    """Only with its real groups and masks can a training step take as long as its products do."""
    from benchmarks import graph_steps

    row = graph_steps.measure("Mixtral 8x7B", getattr(graph_steps, kind), "sm_90", layers=1)
    _, moved, least_moved, time, least_time, _ = map(float, row)
    assert least_time <= time <= 1.6 * least_time
    assert kind == "training" or moved <= 1.1 * least_moved
