"""Kernels as a model library would write them: right on tilec, and accepted by cuTile."""

import importlib.util
import io
from pathlib import Path

import numpy as np
import pytest

import tilec
from tests import model_kernels
from tests.peers import import_peer

CASES = model_kernels.CASES


@pytest.mark.parametrize("device", ["interpreter", "sim:sm_75", "sim:sm_80", "sim:sm_90"])
@pytest.mark.parametrize("name", CASES)
def test_values(name, device):
    kernel, grid, args, expected = CASES[name](np.random.default_rng(0))
    with tilec.device(device):
        tilec.launch(None, grid, kernel, args)
    for got, wanted in expected:
        tolerance = 4e-3 if got.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
    if device == "sim:sm_90":
        assembly = tilec.compile(kernel, args, arch="sm_90").assembly
        assert not assembly.notes and not assembly.spill_bytes


@pytest.fixture(scope="module")
def in_cutile(tmp_path_factory):
    """The same source, with only its import changed."""
    import_peer("cuda.tile")
    path = tmp_path_factory.mktemp("cutile") / "kernels.py"
    source = Path(model_kernels.__file__).read_text()
    path.write_text(source.replace("import tilec as ct", "import cuda.tile as ct"))
    spec = importlib.util.spec_from_file_location("kernels", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("name", CASES)
def test_cutile_accepts(in_cutile, name):
    ct, peer = in_cutile.ct, in_cutile.ct.compilation
    kernel, _, args, _ = in_cutile.CASES[name](np.random.default_rng(0))

    def constraint(arg, parameter):
        if isinstance(arg, np.ndarray):
            facts = {
                "stride_lower_bound_incl": 0,
                "alias_groups": (),
                "may_alias_internally": False,
            }
            return peer.ArrayConstraint(
                getattr(ct, arg.dtype.name), arg.ndim, index_dtype=ct.int32, **facts
            )
        dtype = ct.float32 if isinstance(arg, float) else ct.int32
        return arg if parameter.isupper() else peer.ScalarConstraint(dtype)

    constraints = list(map(constraint, args, kernel._pyfunc.__code__.co_varnames))
    signature = peer.KernelSignature(constraints, peer.CallingConvention.cutile_python_v1())
    peer.export_kernel(
        kernel, [signature], out := io.BytesIO(), gpu_code="sm_90", output_format="cubin"
    )
    assert out.getvalue().startswith(b"\x7fELF")
