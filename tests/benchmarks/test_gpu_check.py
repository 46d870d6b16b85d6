"""The GPU check's control flow, at small sizes over the stand-in driver."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import tilec as ct
from benchmarks import gpu_cases, gpu_check, gpu_problems
from benchmarks.workloads import ALL
from tests.benchmarks.machines import StandInMachine
from tilec.runtime.cuda import driver


@pytest.fixture
def run(stand_in, tmp_path):
    def run(arguments, troubles=()):
        file = tmp_path / "results.json"
        argv = f"--size 128 --runs 2 --no-peers {arguments} --json".split()
        status = gpu_check.main([*argv, str(file)], StandInMachine(dict(troubles)))
        cases = json.loads(file.read_text())["cases"][1:]
        return status, {(c["step"], c["workload"], c["compiler"], c["opt_level"]): c for c in cases}

    return run


def test_it_checks_then_times_beside_the_library(run, capsys):
    status, cases = run("--only matmul_128x128 --levels 2 3")
    assert status == 0
    assert [(step, by, level) for step, _, by, level in cases] == [
        ("check", "tilec", 2),
        ("check", "tilec", 3),
        ("time", "tilec", 3),
        ("time", "library", None),
    ]
    timed = cases["time", "matmul_128x128", "tilec", 3]
    assert len(timed["runs"]) == 2
    assert timed["rate"] == pytest.approx(2 * 128**3 / 1e12 / timed["seconds"])
    assert "cuBLAS" in capsys.readouterr().out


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


def test_no_case_starts_once_the_budget_is_spent(run):
    status, cases = run("--only add --levels 3 --budget 0.05")
    assert status == 1 and [case["status"] for case in cases.values()] == ["not run"]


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


@pytest.mark.parametrize("name", ALL)
def test_each_problem_agrees_with_torch_and_a_wrong_value_does_not(name):
    problem = gpu_problems.Maker(name, 128 if "conv" in name else 256, "cpu", 3).problem()
    work = problem.work
    with ct.device("interpreter"):
        ct.launch(None, work.grid, work.kernel, work.args)
    gpu_problems.check(work.out, problem.baseline())
    last = work.out[-1] if isinstance(work.out, list) else work.out
    last.view(-1)[-1] += torch.amax(last.abs()) / 20
    with pytest.raises(AssertionError, match=r"^1 of"):
        gpu_problems.check(work.out, problem.baseline())


def test_it_imports_neither_the_peers_nor_pytest():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['pytest', 'triton', 'cuda.tile']));"
        "from benchmarks import gpu_cases, gpu_check; assert not gpu_check.installed('triton-ws')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
