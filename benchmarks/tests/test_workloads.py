"""Each workload gives NumPy's values at its small size, and its real size is the same kernel."""

import numpy as np
import pytest

import tilec as ct
from benchmarks.workloads import EVERY, real
from tests.workloads import WORKLOADS, arrays_in

OWN = [name for name in EVERY if name not in WORKLOADS]


@pytest.mark.long
@pytest.mark.parametrize("device", ["interpreter", "sim:sm_80", "sim:sm_90"])
@pytest.mark.parametrize("name", OWN)
def test_the_values_are_right_and_the_check_sees_each_output(name, device):
    if (name, device) == ("fp8_matmul", "sim:sm_80"):
        pytest.skip("sm_80 has no fp8 tensor cores")
    work = EVERY[name]().filled()
    with ct.device(device):
        ct.launch(None, work.grid, work.kernel, work.args)
    work.check()
    for out in arrays_in(*work.outputs):
        right = out.copy()
        np.copyto(out, 0)
        with pytest.raises(AssertionError):
            work.check()
        np.copyto(out, right)


@pytest.mark.parametrize("name", EVERY)
def test_the_real_size_keeps_the_kernel_and_its_tiles(name):
    small, large = EVERY[name]().filled(), real(name, 90)
    assert (large.kernel, large.tiles) == (small.kernel, small.tiles)
    assert large.bytes_moved > 16 * small.bytes_moved
