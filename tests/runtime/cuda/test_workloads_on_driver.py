"""The workloads give right values through the real bindings, on both load paths."""

import pytest

import tilec as ct
from tests.workloads import WORKLOADS
from tilec.runtime import ptxas


@pytest.mark.parametrize("image", ["cubin", "ptx"])
@pytest.mark.parametrize("capability", ["80", "90"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(stand_in, monkeypatch, name, capability, image):
    gpu, work = stand_in(capability), WORKLOADS[name]()
    if image == "cubin":  # With arrays that are on the GPU.
        arrays = [gpu.array(x) for x in (*work.inputs, work.out)]
        ct.launch(gpu.stream(), work.grid, work.kernel, (*arrays, *work.scalars, *work.tiles))
        work.out[...] = arrays[-1].host
    else:  # With no ptxas, and host arrays.
        monkeypatch.setattr(ptxas, "release", lambda: None)
        ct.launch(None, work.grid, work.kernel, work.args)
    work.check()
    assert [load["kind"] for load in gpu.seen("load")] == [image]
