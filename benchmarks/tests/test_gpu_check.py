"""The GPU check's control flow, at small sizes over the stand-in driver."""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import tilec as ct
from benchmarks import gpu_cases, gpu_check, gpu_problems
from benchmarks.tests.machines import StandInMachine
from benchmarks.workloads import MAKERS
from tests.random_kernels.check import _with_output
from tests.workloads import arrays_in
from tilec.runtime.cuda import driver


@pytest.fixture
def run(stand_in, tmp_path):
    def run(arguments, troubles=()):
        file = tmp_path / "results.json"
        argv = f"--small --runs 2 --no-peers --random 0 --jobs 1 {arguments} --json".split()
        status = gpu_check.main([*argv, str(file)], StandInMachine(dict(troubles)))
        cases = json.loads(file.read_text())["cases"][1:]
        return status, {(c["step"], c["workload"], c["compiler"], c["opt_level"]): c for c in cases}

    return run


def test_it_checks_then_times_beside_the_library(run, capsys):
    status, cases = run("--only matmul_128x128 --levels 3")
    assert status == 0
    assert [(step, by, level) for step, _, by, level in cases] == [
        ("check", "tilec", 3),
        ("time", "tilec", 3),
        ("time", "library", None),
    ]
    timed = cases["time", "matmul_128x128", "tilec", 3]
    assert len(timed["runs"]) == 2
    assert timed["rate"] == pytest.approx(2 * 272 * 304 * 336 / 1e12 / timed["seconds"])
    assert 2 < timed["estimated_us"] < 50 and timed["bound"] == "idle SMs"
    assert "cuBLAS" in capsys.readouterr().out


@pytest.mark.long
def test_a_hang_or_a_fault_costs_one_case_and_is_named(run, capsys):
    troubles = {("add", 0): "hang", ("add", 2): "fault", ("add", 3): "wrong"}
    status, cases = run("--only add --limit 10", troubles)
    assert status == 1
    statuses = [cases["check", "add", "tilec", level]["status"] for level in range(4)]
    assert statuses == ["hang", "ok", "fault", "wrong"]
    assert "ILLEGAL_ADDRESS" in cases["check", "add", "tilec", 2]["detail"]
    assert cases["time", "add", "tilec", 1]["status"] == "ok"  # The highest level that passed.
    assert "check add with tilec at opt_level 0: hang" in capsys.readouterr().err


def test_a_workload_whose_process_dies_is_not_timed(run):
    status, cases = run("--only add --levels 3", {("add", 3): "crash"})
    assert status == 1 and [case["status"] for case in cases.values()] == ["crash"]


@pytest.mark.long
def test_random_kernels_are_checked_and_a_wrong_one_is_named(run, capsys):
    status, cases = run("--only add --levels 3 --random 12 --jobs 2", {("10:12", None): "wrong"})
    right, wrong = (cases["random", seeds, "tilec", None] for seeds in ("0:10", "10:12"))
    assert (status, right["status"], wrong["status"]) == (1, "ok", "wrong")
    assert "--seeds 10 " in wrong["detail"]
    assert "10 random kernels gave the right values" in capsys.readouterr().out


@pytest.mark.long
def test_the_run_ends_within_its_budget_though_a_case_hangs(run):
    started, budget = time.monotonic(), gpu_check.SECONDS_TO_STOP + 10
    status, cases = run(f"--only add --levels 2 3 --budget {budget}", {("add", 2): "hang"})
    assert status == 1 and [case["status"] for case in cases.values()] == ["not run"] * 2
    assert time.monotonic() - started < budget


@pytest.mark.long
def test_every_check_passes_over_late_streams(run):
    status, cases = run("--random 300 --jobs 2 --limit 600 --budget 7200")
    assert status == 0 and sum(case.get("kernels", 0) for case in cases.values()) == 300


def test_each_timed_run_follows_a_flush_and_lies_between_events(stand_in):
    stand_in("90")
    with (
        driver.context_for([], 0).current(),
        mock.patch.object(driver, "call", wraps=driver.call) as spy,
    ):
        times = gpu_cases.event_times(lambda: spy("cuStreamGetCtx", 0), 4, 1024)
    calls = " ".join(call.args[0] for call in spy.call_args_list)
    run = "cuMemsetD8Async cuEventRecord cuStreamGetCtx cuEventRecord "
    assert run * (gpu_cases.WARM_UP + 4) + "cuStreamSynchronize" in calls and len(times) == 4


QUICK = ["layer_norm", "grouped_matmul", "latent_decode"]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.long) for x in MAKERS]
)
def test_each_problem_agrees_with_torch_and_a_wrong_value_does_not(name):
    problem = gpu_problems.problem(name, MAKERS[name](), "cpu")
    work, expected = problem.work, problem.baseline()
    with ct.device("interpreter"):
        ct.launch(None, work.grid, work.kernel, work.args)
    gpu_problems.check(work, expected)
    last = arrays_in(*work.outputs)[-1]
    last.view(-1)[-1] += torch.amax(last.abs()) / 20
    with pytest.raises(AssertionError, match=r"^1 of"):
        gpu_problems.check(work, expected)


def test_it_starts_from_a_plain_checkout(tmp_path):
    """Neither tilec, its optional company nor a cache folder is there, and two names are taken."""
    for name in ("tests", "benchmarks"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    for name in ("platformdirs", "pytest", "hypothesis", "triton"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    root, options = Path(__file__).parents[2], {"cwd": tmp_path, "text": True}
    options |= {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "capture_output": True}
    usage = subprocess.run([sys.executable, root / "benchmarks/gpu_check.py", "-h"], **options)
    assert "--budget" in usage.stdout, usage.stderr
    code = f"import sys; sys.path.insert(0, {str(root)!r}); from benchmarks import gpu_cases"
    imported = subprocess.run([sys.executable, "-c", code], **options)
    assert imported.returncode == 0, imported.stderr


def test_what_the_c_library_prints_is_compared_too():
    def both():
        print("a from Python", flush=True)
        ctypes.CDLL(None).puts(b"b from C")

    assert _with_output(both)[1] == ["a from Python", "b from C"]
