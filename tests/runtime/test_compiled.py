import re
from dataclasses import replace

import numpy as np
import pytest

import tilec as ct
from tests.workloads import WORKLOADS
from tilec.codegen.program import Options, Program, Remark
from tilec.ir.errors import TileCompilerExecutionError
from tilec.runtime import ptxas, report

PROGRAM = Program("k", "sm_80", "", "", threads=128, shared_bytes=0)
LOG = """ptxas info    : (C7510) Potential Performance Loss: wgmma is serialized
    24 bytes stack frame, 20 bytes spill stores, 16 bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers"""


def test_every_stage_is_there_and_the_arguments_are_untouched():
    work = WORKLOADS["add"]()
    compiled = ct.compile(work.kernel, work.args, arch="sm_75")
    assert "load" in compiled.ir and "define" in compiled.llvm_ir
    assert re.search(r"\.target sm_75\b", compiled.ptx) and compiled.threads % 32 == 0
    assert compiled.cubin.startswith(b"\x7fELF")
    (registers,) = re.findall(r"Used (\d+) registers", compiled.ptxas_log)
    assert re.search(f"registers +{registers} per thread", compiled.report())
    assert np.isnan(work.out).all()


def test_the_default_target_is_the_device_s():
    work = WORKLOADS["add"]()
    with ct.device("sim:sm_61"):
        assert ct.compile(work.kernel, work.args).program.target == "sm_61"


def test_the_report_tells_of_spills_remarks_and_notes():
    remarks = (Remark("3 stages"), Remark("no TMA: odd stride", "k.py", 7, declined=True))
    program = replace(PROGRAM, remarks=remarks)
    text = report.describe("k", program, Options(80), ptxas.Assembly(b"", LOG), {})
    assert "20 bytes, in a stack of 24" in text and "C7510" in text
    assert "Schedule\n  3 stages\nDeclined\n  k.py:7: no TMA: odd stride" in text


def test_a_ptxas_failure_carries_its_log():
    with pytest.raises(TileCompilerExecutionError, match=r"\.version"):
        ptxas.assemble("nonsense", "sm_80")


def test_ptxas_obeys_the_time_limit():
    with ct.compiler_timeout(1e-6), pytest.raises(ct.TileCompilerTimeoutError):
        ptxas.assemble(".version 8.0\n.target sm_80\n.entry slow() { ret; }", "sm_80")
