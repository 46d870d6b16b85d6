"""The training sample, whose loss must follow plain PyTorch's at every step."""

import re
import runpy

import pytest

import tilec as ct
from tilec.cli.sample import folder


def test_the_losses_agree_and_fall(capsys):
    with ct.device("sim:sm_80"):
        runpy.run_path(str(folder() / "frameworks" / "train_with_torch.py"), run_name="__main__")
    losses = list(map(float, re.findall(r"\d\.\d+", capsys.readouterr().out)))
    assert losses[::2] == pytest.approx(losses[1::2], abs=2e-6)
    assert len(losses) == 24 and losses[-1] < losses[0] / 10
