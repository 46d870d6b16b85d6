"""Each sample checks its own result. Here it does so on every target, and `ptxas` takes its PTX."""

import re
from unittest import mock

import pytest

import tilec as ct
from tilec.cli import main
from tilec.cli.sample import folder, samples
from tilec.runtime import ptxas
from tilec.runtime.variants import Variant
from tilec.sim import run_ptx

TARGETS = (50, 61, 70, 75, 80, 86, 89, 90, 100, 120)


def cases():
    """Always sm_90 and one more target, which differs between samples; the rest are long."""
    for i, name in enumerate(samples()):
        # A search compiles every configuration, and the plain FMHA has the second target.
        quick = {90} if "tuned" in name else {90, TARGETS[(i + 4) % len(TARGETS)]}
        for sm in TARGETS:
            yield pytest.param(name, sm, marks=() if sm in quick else pytest.mark.long)


@pytest.mark.parametrize(("name", "sm"), list(cases()))
def test_sample(capsys, name, sm):
    spy = mock.patch.object(Variant, "program", autospec=True, side_effect=Variant.program)
    with ct.device(f"sim:sm_{sm}") as device, spy as requests:
        assert main(["sample", name]) == 0
    printed = capsys.readouterr().out
    assert f"matches NumPy, on sim:sm_{sm}" in printed and "failed:" not in printed
    for program in {Variant.program(*call.args) for call in requests.call_args_list}:
        assert not ptxas.assemble(program.ptx, program.target).notes
    if sm == 90 and re.search("matmul|^fmha|convolution", name):
        count = device.counters.count
        assert count("wgmma.mma_async") and count("cp.async.bulk.tensor") and not count("ld.global")


@pytest.mark.parametrize("sm", [75, 80, 90])
@pytest.mark.parametrize(
    "name", ["transpose", "matmul", pytest.param("fmha", marks=pytest.mark.long)]
)
def test_shared_memory_need_not_start_at_zero(name, sm):
    """The simulator starts it there, and a GPU only at the alignment that the PTX declares."""

    def displaced(ptx, **launch):
        body = ptx.index("{", ptx.index(".entry")) + 1
        padding = ".shared .b8 pad[1]; .reg .b32 %pad; mov.u32 %pad, pad;"
        return run_ptx(ptx[:body] + padding + ptx[body:], **launch)

    with ct.device(f"sim:sm_{sm}"), mock.patch("tilec.sim.run_ptx", side_effect=displaced) as spy:
        assert main(["sample", name]) == 0 and spy.called


@pytest.mark.parametrize(("name", "unit"), [("vector_add", "GB/s"), ("convolution", "TFLOP/s")])
def test_a_rate_is_printed_on_a_gpu(stand_in, monkeypatch, capsys, name, unit):
    stand_in("80")
    monkeypatch.syspath_prepend(folder())
    monkeypatch.setattr("harness.size", lambda gpu, cpu: cpu)  # The stand-in is no GPU.
    monkeypatch.setattr("tilec.runtime.timing.MIN_RUNS", 1)
    assert main(["sample", name]) == 0
    assert re.search(rf"on cuda\n +[\d.]+ us, [\d.]+ {unit}", capsys.readouterr().out)
