"""Runs torch code through the back end."""

import pytest
import torch

import tilec


@pytest.fixture
def compile_strictly():
    """`torch.compile` with no fallback, on the interpreter unless a test opens another device.

    Its `plans` are those made so far.
    """

    def compile_strictly(model, dynamic=None, **options):
        options = {"fallback": False, "on_plan": compile_strictly.plans.append} | options
        return torch.compile(
            model, backend="tilec", options=options, fullgraph=True, dynamic=dynamic
        )

    compile_strictly.plans = []
    torch.compiler.reset()
    torch.manual_seed(0)
    with tilec.device("interpreter"):
        yield compile_strictly
