"""Tuning results of format 1 are still found. The first release wrote `format_1` for `CALLS`."""

import shutil
from pathlib import Path

import pytest
import torch

import tilec as ct
from tests.ops.helpers import takes_its_stored_choice
from tilec import ops
from tilec.ops import tuner

LAYER = {"stride": (1, 2), "padding": [(1, 0), 1], "layout": "NHWC"}
X, W, Y = (2, 12, 12, 96), (96, 3, 3, 96), (2, 11, 6, 96)
CALLS = {
    "matmul": (lambda a, b: ops.matmul(a, b.T, tf32=True), [(144, 80), (112, 80)]),
    "attention": (lambda *x: ops.attention(*x, causal=True, scale=0.1), [(1, 1, 80, 16)] * 3),
    "conv": (lambda x, w: ops.conv(x, w, **LAYER), [X, W]),
    "data": (lambda y, w: ops.conv_backward_data(y, w, X, **LAYER), [Y, W]),
    "weight": (lambda x, y: ops.conv_backward_weight(x, y, W, **LAYER), [X, Y]),
}


def tune(name):
    """The operation and its gradient."""
    function, shapes = CALLS[name]
    tensors = [torch.zeros(shape, dtype=torch.float16, requires_grad=True) for shape in shapes]
    with ct.device("interpreter"), ops.tuning():
        out = function(*tensors)
        out.backward(torch.zeros_like(out))


@pytest.mark.parametrize("name", CALLS)
def test_a_stored_choice_is_not_measured_again(name, monkeypatch, tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "stored")
    measured = {"stored": 0, "empty": 0}
    for folder in measured:

        def microseconds(launch, folder=folder):
            measured[folder] += 1
            return 1

        monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / folder))
        monkeypatch.setattr(tuner, "_found", {})
        monkeypatch.setattr(tuner, "microseconds", microseconds)
        monkeypatch.setattr("tilec.runtime.launching.launch", lambda *_, **__: None)
        tune(name)
    assert measured["stored"] == 0 < measured["empty"]

    calls = list(tuner._found)
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "stored"))
    monkeypatch.setattr(tuner, "_found", {})
    for call in calls:
        assert takes_its_stored_choice(call)
