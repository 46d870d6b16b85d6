"""The machine code leaves a `wgmma`'s registers alone while it runs, on every path.

`ptxas` before 13.3 can reuse them, and drivers of CUDA 12 must still use it. The simulator runs
PTX, so only the disassembly shows this.
"""

import re
from dataclasses import replace

import numpy as np
import pytest

import tilec as ct
from benchmarks import sass
from benchmarks.workloads import ALL
from tilec.ops.attention import plan_attention, plan_attention_backward
from tilec.ops.execute import call_for
from tilec.ops.plan import GpuModel
from tilec.runtime import ptxas

MOST_GROUPS = 8  # No wait leaves this many running.


def span(operand, count):
    first = re.search(r"\bR(\d+)", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def product_registers(x):
    """The accumulator's, and those of A unless it is in shared memory."""
    accumulator, a = x.operands.split(",")[:2]
    columns, kind = re.match(r"\w+\.64x(\d+)x\d+\.(\w+)", x.op).groups()
    return span(accumulator, int(columns) // (4 if kind == "F16" else 2)), span(a, 4)


def written_and_touched(x):
    if x.name.endswith("GMMA"):
        accumulator, a = product_registers(x)
        return accumulator, accumulator | a
    if x.name in ("LDSM", "STSM"):
        width = int(x.op[-1]) if x.op[-2:] in (".2", ".4") else 1
    else:
        width = 2 if x.op == "CS2R" or x.name[0] == "D" else max(x.bits // 32, 1)
    operands = [text for text in x.operands.split(",") if not re.fullmatch(r"\s*!?U?P\w\s*", text)]
    spans = [span(text, 1 + (".64" in text) if "[" in text else width) for text in operands]
    written = set()
    if operands and "[" not in operands[0]:
        written = span(operands[0], 2 if ".WIDE" in x.op else width)
    return written, written.union(*spans)


def hazards(program):
    """Each pair of a product and an instruction that meets its registers before it is retired."""
    code, found = program.code, set()
    uses = list(map(written_and_touched, code))
    after_calls = [i + 1 for i, x in enumerate(code) if x.name == "CALL"]
    for start in (i for i, x in enumerate(code) if x.name.endswith("GMMA")):
        accumulator, a = product_registers(code[start])
        pending, seen = [(start, 0)], set()  # With the groups closed so far, its own included.
        while pending:
            i, groups = state = pending.pop()
            if state in seen or i == len(code):
                continue
            seen.add(state)
            x, (written, touched) = code[i], uses[i]
            if x.name.endswith("GMMA"):
                groups = min(groups + ("gsb0" in x.operands), MOST_GROUPS)
                if written == accumulator:  # Products on one accumulator run in order.
                    touched = product_registers(x)[1]
            elif x.op.startswith("WARPGROUP.DEPBAR") and groups > int(x.operands.split()[-1], 16):
                continue
            if written & a or touched & accumulator:
                found.add((start, i))
            following = after_calls if x.name == "RET" else [i + 1] if x.falls_through else []
            pending += ((j, groups) for j in [*following, program.jumps.get(i)] if j is not None)
    return found


@pytest.mark.parametrize(
    ("instruction", "is_hazard"),
    [
        ("FADD R40, R4, R44", False),
        ("MOV R7, RZ", True),
        ("SHFL.BFLY PT, R5, R0, 0x1, 0x1f", True),
        ("LDS.128 R4, [R0]", True),
        ("STS.128 [R0], R4", False),
        ("FADD R0, R39, R0", True),
        ("HGMMA.64x32x16.F32 R40, R24, gdesc[UR4], R40", True),
    ],
)
@pytest.mark.parametrize("left_running", [0, 1])
def test_the_check_follows_a_product_round_its_loop(instruction, is_hazard, left_running):
    lines = [
        instruction,
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "HGMMA.64x32x16.F32 R24, R4, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, 0x{left_running}",
        "@P0 BRA `(.L_top)",
        "EXIT",
    ]
    program = sass.Program("\n".join([".L_top:", *(f"/*0000*/ {x} ;" for x in lines)]))
    assert ((2, 0) in hazards(program)) == (is_hazard and left_running == 1)


def launches(name):
    if name in ALL:
        return [ALL[name]()]
    heads, sums = np.empty((4, 16, 2048, 128), np.float16), np.empty((4, 16, 2048), np.float32)
    planner, arrays = {
        "ops.attention": (plan_attention, [heads] * 3),
        "its gradients": (plan_attention_backward, [heads] * 5 + [sums] * 2),
    }[name]
    call = call_for(planner, arrays, causal=True, scale=None)
    plan = replace(call, target=GpuModel("large", 90, 132)).plan()
    return plan.launches


QUICK = ["attention_128x64"]
OTHERS = [name for name in ALL if "matmul" in name and name != "int4_matmul_16"]
OTHERS += ["attention_128x128", "conv3x3", "ops.attention", "its gradients"]


@pytest.mark.parametrize("name", QUICK + [pytest.param(x, marks=pytest.mark.long) for x in OTHERS])
@pytest.mark.parametrize("oldest_target", ["sm_50", "sm_90"], ids=["CUDA 12", "newest"])
def test_nothing_meets_the_registers_of_a_running_product(name, oldest_target, monkeypatch):
    monkeypatch.setenv("TILEC_PTXAS", str(ptxas.assembler_for(oldest_target).path))
    products = 0
    for work in launches(name):
        program = sass.disassemble(ct.compile(work.kernel, work.args, "sm_90").cubin)
        products += sum(x.name.endswith("GMMA") for x in program.code)
        assert not [(program.code[i], program.code[j]) for i, j in hazards(program)]
    assert products
