"""Any candidate can be forced, computes the same, and uses what was counted for it."""

import re

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import machine_kernel, matmul, run, run_matmul, whole_numbers
from tests.workloads import WORKLOADS
from tilec.codegen import driver
from tilec.codegen.machine.build import build
from tilec.codegen.schedule.candidates import candidates, priced_candidates
from tilec.codegen.schedule.explain import summary
from tilec.codegen.schedule.resources import least_shared_bytes
from tilec.codegen.target import CHIPS
from tilec.ir.text import to_text

long = pytest.mark.long


def compiled_workload(name, sm, **hints):
    workload = WORKLOADS[name]()
    return ct.compile(workload.kernel.replace_hints(**hints), workload.args, f"sm_{sm}")


@pytest.mark.parametrize(("name", "sm"), [("matmul_128x128", 90), ("attention_128x64", 80)])
def test_candidates_are_distinct_and_the_cheapest_is_first(name, sm):
    info = machine_kernel(compiled_workload(name, sm)).info
    before, listed = to_text(info.kernel), list(candidates(info))
    prices = [cost for cost, _ in priced_candidates(info)]
    assert 5 < len(listed) == len(set(map(summary, listed)))
    assert prices[0] == min(prices) and prices[-1].is_last_resort
    assert list(map(summary, candidates(info))) == list(map(summary, listed))
    for schedule in listed[::5]:
        assert least_shared_bytes(info, schedule) <= build(info, schedule).shared_bytes
    assert to_text(info.kernel) == before


@pytest.mark.parametrize("every", [157, pytest.param(3, marks=long)])
@pytest.mark.parametrize("sm", [75, 80, 90, 100])
def test_candidates_multiply_and_are_what_they_say(sm, every):
    a, b, tiles = whole_numbers(128, 288), whole_numbers(288, 64), (128, 64, 32)
    lines = run_matmul(a, b, tiles, sm=sm)[0].schedules
    for number in range(0, len(lines), every):
        kernel, line = matmul.replace_hints(schedule=number), lines[number]
        compiled, _ = run_matmul(a, b, tiles, sm=sm, kernel=kernel)
        if not line.endswith(summary((machine := machine_kernel(compiled)).schedule)):
            continue  # It did not fit, and gave way to the next.
        assert ("wgmma" in line) == ("wgmma" in compiled.ptx)
        assert ("TMA" in line) == ("cp.async.bulk" in compiled.ptx)
        assert 32 * sum(map(int, re.findall(r"(\d+) warps?", line))) == compiled.threads
        assert machine.shared_bytes == compiled.shared_bytes and not compiled.assembly.notes


@long
@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("name", ["attention_128x64", "conv3x3", "layer_norm"])
def test_candidates_of_the_workloads(name, sm):
    count = len(compiled_workload(name, sm).schedules)
    for number in range(0, count, max(count // 12, 1)):
        workload = WORKLOADS[name]()
        run(
            workload.kernel.replace_hints(schedule=number),
            *workload.args,
            sm=sm,
            grid=workload.grid,
        )
        workload.check()


@pytest.mark.parametrize("sm", [80, 86, 90])
@pytest.mark.parametrize("name", ["matmul_128x128", "attention_128x64"])
def test_the_blocks_that_a_schedule_counts_on_are_resident(name, sm):
    compiled = compiled_workload(name, sm)
    resources = compiled.threads, compiled.assembly.registers, compiled.shared_bytes
    assert CHIPS[sm].occupancy(*resources)[0] >= machine_kernel(compiled).schedule.blocks_per_sm


def test_a_kernel_that_overflows_at_first_is_lowered_once(monkeypatch):
    lowered, lower = [], driver.lower
    monkeypatch.setattr(driver, "lower", lambda kernel: lowered.append(kernel) or lower(kernel))
    monkeypatch.setenv("TILEC_CACHE_DIR", "off")
    a, out = whole_numbers(256, 256), whole_numbers(256, 256, dtype=np.float32)
    compiled = ct.compile(matmul, (a, a.copy(), out, 128, 256, 128), "sm_75")
    assert len(lowered) == 1 and compiled.shared_bytes <= CHIPS[75].shared_bytes(1)


def test_the_tuner_tells_candidates_apart():
    a, b, out = (
        whole_numbers(64, 256),
        whole_numbers(256, 64),
        whole_numbers(64, 64, dtype=np.float32),
    )
    args = a, b, out, 64, 64, 32
    last = len(ct.compile(matmul, args, "sm_80").schedules) - 1
    with ct.device("sim:sm_80"):
        result = ct.tune.exhaustive_search(
            [0, last], None, lambda _: (1,), matmul, lambda _: args, lambda n: {"schedule": n}
        )
    assert len({x.mean_us for x in result.successes}) == 2
