"""Operands that do not fit shared memory together come in pieces, and never by a workspace."""

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import machine_kernel, run, run_matmul, whole_numbers

long = pytest.mark.long
TARGETS = [90, *(pytest.param(sm, marks=long) for sm in (75, 80, 86))]


@pytest.mark.parametrize("sm", TARGETS)
def test_an_operand_that_a_product_made_is_cut_with_the_loaded_one(sm):
    def two_layers(first, second, x, out):
        columns, acc = ct.load(x, (0, 0), (512, 16)), ct.zeros((512, 16), ct.float32)
        for j in range(first.shape[0] // 128):
            rows = ct.load(first, (j, 0), (128, 512))
            hidden = ct.maximum(ct.mma(rows, columns, ct.zeros((128, 16), ct.float32)), 0)
            acc = ct.mma(
                ct.load(second, (j, 0), (128, 512)).transpose(), hidden.astype(x.dtype), acc
            )
        ct.store(out, (0, 0), acc)

    first, second = (whole_numbers(256, 512, seed=seed) for seed in (1, 2))
    x, out = whole_numbers(512, 16), whole_numbers(512, 16, dtype=np.float32)
    compiled, counters = run(two_layers, first, second, x, out, sm=sm)
    np.testing.assert_array_equal(out, second.T @ np.maximum(first.astype(np.float32) @ x, 0))
    assert counters.sectors == sum(array.nbytes for array in (first, second, x, out)) // 32
    assert not compiled.program.workspace_bytes and compiled.assembly.stack_bytes <= 64


@pytest.mark.parametrize("depth", [128, pytest.param(1024, marks=long)])
def test_a_deep_step_along_k_still_gets_three_stages(depth):
    a, b = whole_numbers(128, 3 * depth - 48), whole_numbers(3 * depth - 48, 256)
    compiled, _ = run_matmul(a, b, (128, 256, depth), sm=90)
    (pipeline,) = machine_kernel(compiled).schedule.pipelines
    assert pipeline.stages >= 3 and not compiled.assembly.notes


def test_two_blocks_of_an_a100_each_get_three_stages():
    a, b = whole_numbers(384, 208), whole_numbers(208, 256)
    compiled, _ = run_matmul(a, b, (128, 128, 64), sm=80)
    schedule = machine_kernel(compiled).schedule
    assert schedule.blocks_per_sm == 2 and schedule.pipelines[0].stages >= 3
