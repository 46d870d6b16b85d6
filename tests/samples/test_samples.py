"""Each sample checks its own result. Here it does so on every target, and `ptxas` takes its PTX."""

import ast
import re
from unittest import mock

import pytest

import tilec as ct
from tilec.cli import main
from tilec.cli.sample import samples
from tilec.cli.scripts import executed
from tilec.runtime import ptxas
from tilec.runtime.variants import Variant
from tilec.sim import run_ptx

TARGETS = (50, 61, 70, 75, 80, 86, 89, 90, 100, 120)
# The targets that every run covers. The rest are long.
QUICK = {
    "autotuned_fmha": (90,),
    "batched_matmul": (86, 90),
    "convolution": (89, 90),
    "fmha": (90,),
    "int4_matmul": (80,),
    "layer_norm": (90, 100),
    "matmul": (90, 120),
    "paged_decoding": (90,),
    "persistent_matmul": (50, 90),
    "scaled_matmul": (100,),
    "short_attention": (80,),
    "transpose": (61, 90),
    "vector_add": (70, 90),
}


def cases():
    for name in samples():
        for sm in TARGETS:
            yield pytest.param(name, sm, marks=() if sm in QUICK[name] else pytest.mark.long)


@pytest.mark.parametrize("name", samples())
def test_a_sample_is_one_kernel_that_needs_only_public_names(name):
    text = samples()[name].read_text()
    nodes = ast.walk(ast.parse(text))
    imports = {ast.unparse(x) for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)}
    assert imports <= {f"import {x}" for x in ("math", "ml_dtypes", "numpy as np", "tilec as ct")}
    assert set(re.findall(r"\bct\.(\w+)", text)) <= set(ct.__all__)
    assert text.count("@ct.kernel") == 1


@pytest.mark.parametrize(("name", "sm"), list(cases()))
def test_sample(capsys, name, sm):
    spy = mock.patch.object(Variant, "program", autospec=True, side_effect=Variant.program)
    with ct.device(f"sim:sm_{sm}") as device, spy as requests:
        assert main(["sample", name]) == 0
    printed = capsys.readouterr().out
    assert f"matches NumPy, on sim:sm_{sm}" in printed and "failed:" not in printed
    for program in {Variant.program(*call.args) for call in requests.call_args_list}:
        assert not ptxas.assemble(program.ptx, program.target).notes
    if sm == 90 and re.search("^(batched_|persistent_)?matmul|^fmha|convolution", name):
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
    monkeypatch.setattr("tilec.runtime.timing.MIN_RUNS", 1)
    with executed(samples()[name], name) as sample:
        sample.main(*sample.ON_CPU)  # The stand-in is no GPU.
    assert re.search(rf"on cuda\n +[\d.]+ us, [\d.]+ {unit}", capsys.readouterr().out)
