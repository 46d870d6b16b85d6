"""What does not depend on a reduction need not wait for it."""

import re

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import run, whole_numbers


def order_of(compiled, pattern):
    found = re.findall(pattern, compiled.ptx)
    return [x for i, x in enumerate(found) if x not in found[i - 1 : i]]


def test_two_reductions_meet_at_one_barrier():
    def moments(x, out):
        row = ct.load(x, 0, 4096)
        mean = ct.sum(row) / x.shape[0]
        ct.store(out, 0, (row - mean) * (ct.sum(row * row) / x.shape[0]))

    x, out = whole_numbers(4096, dtype=np.float32), np.zeros(4096, np.float32)
    compiled, _ = run(moments, x, out)
    np.testing.assert_allclose(out, (x - x.mean()) * (x * x).mean(), rtol=1e-6)
    assert order_of(compiled, r"shfl\.sync\.bfly|div\.rn") == ["shfl.sync.bfly", "div.rn"]
    assert compiled.threads > 32 and compiled.ptx.count("bar.sync") == 1


@pytest.mark.parametrize("waits_between", [False, True])
def test_a_load_passes_a_reduction_but_no_wait_for_another_grid(waits_between):
    def scale(x, gain, out):
        ct.grid_dependency_control_wait()
        total = ct.sum(ct.load(x, 0, 1024))
        if waits_between:
            ct.grid_dependency_control_wait()
        ct.store(out, 0, ct.load(gain, 0, 1024) * total)

    x, gain, out = (whole_numbers(1024, dtype=np.float32, seed=n) for n in range(3))
    compiled, _ = run(scale, x, gain, out)
    assert (out == gain * x.sum()).all()
    order = order_of(compiled, r"ld\.global|shfl\.sync\.bfly")
    assert order == ["ld.global", "shfl.sync.bfly", "ld.global"][: 2 + waits_between]
