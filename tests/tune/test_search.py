import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tilec as ct
from tilec import ops
from tilec.ops import tuner
from tilec.runtime import cache, variants
from tilec.tune import Measurement, TuningResult, exhaustive_search

SCRIPT = """
import numpy as np, tilec as ct
from tilec.tune import exhaustive_search, search as module

@ct.kernel
def fill(x, TILE: ct.Constant[int]):
    ct.store(x, (ct.bid(0),), ct.ones((TILE,), x.dtype))

runs, estimate = [], module._estimate_us
module._estimate_us = lambda *args: runs.append(1) or estimate(*args)
x = np.zeros(1024, np.float32)
grid, args = lambda tile: (1024 // tile,), lambda tile: (x, tile)
result = exhaustive_search([128, 256], None, grid, fill, args, quiet=True)
print(len(runs), result.best)
"""


@ct.kernel
def increment(x, TILE: ct.Constant[int], ORDER: ct.Constant[str]):
    """Each block takes one row, or in the order "F" one column, wasting most of each sector."""
    index = (ct.bid(0), 0)
    ct.store(x, index, ct.load(x, index, (1, TILE), order=ORDER) + 1, order=ORDER)


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tilec.runtime.timing.MAX_RUNS", 5)


def search(x, space, **options):
    return exhaustive_search(space, None, lambda _: (8,), increment, lambda c: (x, *c), **options)


def test_without_a_gpu_a_labelled_estimate_ranks_and_failures_are_listed(capsys):
    x = np.zeros((512, 512), np.float32)
    with ct.device("sim:sm_80"):
        result = search(x, [(512, "F"), (-100, "C"), (512, "C")])
    assert [m.config for m in result.successes] == [(512, "C"), (512, "F")] and not x.any()
    assert all(m.estimated and 0 < m.mean_us < math.inf for m in result.successes)
    ((config, kind, message),) = result.failures
    assert config == (-100, "C") and issubclass(kind, ct.TileError) and "100" in message
    printed = capsys.readouterr().out
    assert "2 succeeded, 1 failed" in printed and "not timings" in printed


def test_on_a_gpu_each_is_timed_once_and_an_estimate_never_stands_in(stand_in):
    gpu, space = stand_in("80"), [(64, "C"), (64, "F")]
    x = gpu.array(np.zeros((64, 64), np.float32))
    with ct.device("sim:sm_80"):
        assert search(x, space).best.estimated and not gpu.seen("launch")
    timed = search(x, space)
    assert [m.num_samples for m in timed.successes] == [5, 5] and not x.host.any()
    gpu.events.clear()
    assert search(x, space) == timed and not gpu.seen("launch")
    assert search(x[:32], space) and gpu.seen("launch")


def test_a_second_process_does_not_tune_again(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    command, env = [sys.executable, "main.py"], os.environ | {"TILEC_DEVICE": "sim"}
    first, second = (subprocess.check_output(command, cwd=tmp_path, env=env) for _ in range(2))
    assert (first[:2], second[:2]) == (b"2 ", b"0 ") and first[2:] == second[2:]


def test_a_slow_configuration_fails(stand_in):
    x = stand_in("80").array(np.zeros((64, 64), np.float32))
    with pytest.raises(ct.TileArgumentError, match=r"all 1 configurations failed.* TimeoutError"):
        search(x, [(64, "C")], single_run_timeout_sec=1e-9)


def test_hints_compile_once_however_often_they_are_replaced(monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", "off")
    kernel, args = ct.kernel(increment._pyfunc), (np.zeros((8, 64), np.float32), 64, "C")
    space = [{"opt_level": 0}, {"occupancy": 2}]
    spy = mock.patch.object(variants, "_generate", wraps=variants._generate)
    with ct.device("sim"), spy as generate:
        found = exhaustive_search(
            space, None, lambda _: (8,), lambda _: kernel, lambda _: args, dict
        )
        for _ in range(3):
            ct.launch(None, (8,), kernel.replace_hints(**found.best.config), args)
    options = [call.args[1] for call in generate.call_args_list]
    assert [(o.opt_level, o.occupancy) for o in options] == [(0, None), (3, 2)]
    assert (args[0] == 3).all()


def test_the_summary_shows_both_ends():
    times = [
        Measurement(config=f"[b]{n}", mean_us=n, num_samples=9, error_margin_us=0.5)
        for n in range(20)
    ]
    lines = TuningResult(best=times[0], successes=times, failures=[]).summary(top_k=2, bottom_k=1)
    assert [line.split()[-1] for line in lines.splitlines()[2:]] == ["[b]0", "[b]1", "...", "[b]19"]


def test_a_stored_timing_of_format_1_is_found_by_another_compiler(stand_in, monkeypatch, tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "cache")
    cache.prune(0)
    monkeypatch.setattr("tilec.runtime.cache.compiler_digest", lambda: "a later release")
    gpu = stand_in("80")
    result = search(gpu.array(np.zeros((8, 512), np.float32)), [(512, "C")], quiet=True)
    assert result.best.mean_us > 0 and not result.best.estimated and not gpu.seen("launch")


@pytest.mark.parametrize("failing", [1, math.inf])
def test_an_operation_s_search_passes_over_candidates_that_cannot_run(
    monkeypatch, recwarn, failing
):
    def search(space, *args, **options):
        tried.append(space)
        if len(tried) <= failing:
            raise ct.TileArgumentError("all 1 configurations failed")
        return mock.Mock(best=mock.Mock(mean_us=len(tried)))

    tried, a = [], np.ones((256, 64), np.float16)
    monkeypatch.setattr(tuner, "exhaustive_search", search)
    monkeypatch.setattr(tuner, "_found", {})
    with ops.tuning(), ct.device("interpreter"):
        assert (ops.matmul(a, a.T) == 64).all()
    assert len(tried) > 1 and len(cache.entries(["tuning"])) == (failing == 1)
    assert any("tuned nothing" in str(x.message) for x in recwarn) == (failing != 1)


def test_a_time_that_the_model_cannot_give_is_shown_as_unknown():
    guess = Measurement(config=64, mean_us=float("inf"), num_samples=0, error_margin_us=0.0)
    row = str(TuningResult(best=guess, successes=[guess], failures=[])).splitlines()[-1]
    assert row.split() == ["1", "unknown", "64"]
