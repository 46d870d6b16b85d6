"""The ten workloads: their values at every level, their instructions, and what ptxas says."""

import pytest

import tilec as ct
from tests.workloads import WORKLOADS

PRODUCTS = [name for name in WORKLOADS if name.startswith(("matmul", "attention", "conv"))]


def levels():
    """Quick are the default level, and a lower one that differs by workload and target.

    Attention by FMA simulates slowly, so level 0 is left to the other products.
    """
    for i, name in enumerate(WORKLOADS):
        for sm in (80, 90):
            lower = (i + (sm == 90)) % 3
            if name.startswith("attention"):
                lower = {("attention_128x64", 80): 1, ("attention_128x64", 90): 2}.get((name, sm))
            for level in range(4):
                marks = () if level in (lower, 3) else pytest.mark.long
                yield pytest.param(name, sm, level, marks=marks)


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_the_interpreter(name):
    work = WORKLOADS[name]()
    with ct.device("interpreter"):
        ct.launch(None, work.grid, work.kernel, work.args)
    work.check()


@pytest.mark.parametrize(("name", "sm", "level"), list(levels()))
def test_on_the_simulator(name, sm, level):
    work = WORKLOADS[name]()
    with ct.device(f"sim:sm_{sm}", seed=level):
        ct.launch(None, work.grid, work.kernel.replace_hints(opt_level=level), work.args)
    work.check()


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("name", WORKLOADS)
def test_ptxas_has_nothing_to_say(name, sm):
    work = WORKLOADS[name]()
    compiled = ct.compile(work.kernel, work.args, arch=f"sm_{sm}")
    assert not compiled.assembly.notes and "C75" not in compiled.ptxas_log
    assert compiled.assembly.spill_bytes == 0
    if compiled.program.entry_registers:
        assert compiled.assembly.registers == compiled.program.entry_registers


FORMS = {
    "mma.sync": 1,
    "ldmatrix": 1,
    "cp.async.cg": 2,
    "wgmma.mma_async": 3,
    "cp.async.bulk.tensor": 3,
    "setmaxnreg": 3,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_no_hints_give_the_tuned_instructions(name):
    work = WORKLOADS[name]()
    ampere, hopper = (ct.compile(work.kernel, work.args, arch=f"sm_{sm}").ptx for sm in (80, 90))
    assert {form for form in FORMS if form in ampere} == {"mma.sync", "ldmatrix", "cp.async.cg"}
    assert "wgmma.mma_async" in hopper and "cp.async.bulk.tensor" in hopper
    assert "mma.sync" not in hopper


@pytest.mark.parametrize("level", range(3))
def test_opt_level_masks_the_instructions(level):
    work = WORKLOADS["matmul_128x128"]()
    ptx = ct.compile(work.kernel.replace_hints(opt_level=level), work.args, arch="sm_90").ptx
    assert {form for form in FORMS if form in ptx} == {f for f, n in FORMS.items() if n <= level}
