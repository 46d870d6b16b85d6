"""Machine IR as a stage: its text, and what its verifier finds."""

from dataclasses import replace

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import machine_kernel, matmul, whole_numbers
from tilec.codegen.layout.linear import Layout
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.verify import verify
from tilec.ir import ops
from tilec.ir.errors import TileInternalError
from tilec.ir.types import TileType


@ct.kernel
def product_and_more(a, b, out):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 32)):
        acc = ct.mma(ct.load(a, (0, k), (64, 32)), ct.load(b, (k, 0), (32, 64)), acc)
    ct.store(out, (0, 0), ct.exp(acc) + ct.transpose(acc))


def compiled(kernel, sm, *tiles):
    a = whole_numbers(256, 256)
    return ct.compile(kernel, (a, a.copy(), whole_numbers(256, 256, dtype=np.float32), *tiles), sm)


@pytest.mark.parametrize(
    ("arch", "passes"),
    [
        ("sm_50", "stage protocols placing allocate"),
        ("sm_80", "stage multistage protocols placing allocate"),
        ("sm_90", "stage specialise waits protocols placing allocate"),
    ],
)
def test_each_pass_prints_in_short_lines_that_define_their_names(arch, passes):
    texts = compiled(matmul, arch, 128, 128, 32).machine_ir
    assert list(texts) == passes.split()
    for text in texts.values():
        lines = text.splitlines()
        assert max(map(len, lines)) < 200 and " at 0x" not in text
        defined = {line.split()[0] for line in lines if line.startswith("#")}
        assert {
            word.strip("(){},:").split("=")[-1].lstrip("(") for word in text.split() if "#" in word
        } == defined
    assert "f32[128x128] in #layout" in texts["allocate"]
    assert "shared f16[128x32] in #layout" in texts["allocate"]


def first(kernel, kind):
    return next(op for op in kernel.body.walk() if op.kind is kind)


def change_a_layout(kernel):
    result = first(kernel, ops.exp).result
    result.type = replace(result.type, layout=Layout(result.type.layout.columns[::-1]))


def forget_a_layout(kernel):
    result = first(kernel, ops.exp).result
    result.type = TileType(result.dtype, result.shape)


def skip_a_conversion(kernel):
    conversion = first(kernel, machine.exchange)
    for op in kernel.body.walk():
        op.operands = [conversion["x"] if x is conversion.result else x for x in op.operands]


def add_an_attribute(kernel):
    first(kernel, machine.wgmma).attrs["overlaps"] = True


def drop_an_operand(kernel):
    first(kernel, machine.mbarrier_wait).operands.pop()


def wait_for_a_tile(kernel):
    first(kernel, machine.mbarrier_wait).operands[0] = first(kernel, machine.stage).result


def move_a_buffer(kernel):
    first(kernel, machine.mbarrier_init).attrs["buffers"][0].offset = 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (change_a_layout, "differ in layout"),
        (forget_a_layout, "no layout"),
        (skip_a_conversion, "would have to move data|differ in layout"),
        (add_an_attribute, r"attributes should be \(choice, extents\)"),
        (drop_an_operand, "operand is missing"),
        (wait_for_a_tile, "cannot read shared memory"),
        (move_a_buffer, "misplaced"),
    ],
)
def test_the_verifier_finds(damage, message):
    built = machine_kernel(compiled(product_and_more, "sm_90"))
    verify("allocate", built.kernel, built.schedule)
    damage(built.kernel)
    with pytest.raises(TileInternalError, match=message):
        verify("allocate", built.kernel, built.schedule)
