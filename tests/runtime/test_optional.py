"""None for an array, defaults for the last arguments, packed floats and meta tensors."""

import io
from typing import Optional
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import tilec as ct
from tests.stand_in import libraries
from tilec import compilation as aot
from tilec.runtime import launching


@ct.kernel
def affine(x, out, bias: ct.Array | None = None, factor=2.0, TILE: ct.Constant[int] = 8):
    values = ct.load(x, 0, TILE) * factor
    if bias is not None:
        values += ct.load(bias, 0, TILE)
    ct.store(out, 0, values)


X, BIAS = np.arange(8, dtype=np.float32), np.full(8, 0.5, np.float32)
CALLS = [((), 2 * X), ((None,), 2 * X), ((BIAS,), 2 * X + BIAS), ((None, 3.0), 3 * X)]
CALLS += [((BIAS, 1.0, 4), (X + BIAS) * (X < 4))]


@pytest.mark.parametrize("device", ["interpreter", "sim:sm_80"])
def test_values(device):
    for rest, expected in CALLS:
        with ct.device(device):
            ct.launch(None, (1,), affine, (X, out := np.zeros_like(X), *rest))
        assert (out == expected).all()


def test_every_form_is_warm_in_any_order(stand_in):
    gpu = stand_in("80")
    x, out, bias = gpu.array(X), gpu.array(X), gpu.array(BIAS)
    with mock.patch.object(launching, "prepare", wraps=launching.prepare) as checked:
        for rest, expected in CALLS * 2:
            out.host[:] = 0
            ct.launch(None, (1,), affine, (x, out, *(bias if y is BIAS else y for y in rest)))
            assert (out.host == expected).all()
    assert checked.call_count == len(CALLS)


Wide = ct.IndexedWithInt64[ct.Array]


@pytest.mark.parametrize(
    "hint",
    [Wide | None, Optional[Wide], "None | Wide", ct.IndexedWithInt64[ct.Array | None], Wide],  # noqa: UP045
)
def test_an_annotation_holds_for_the_array_that_is_given(hint):
    @ct.kernel
    def width(x: hint, out):
        ct.store(out, 0, 0 if x is None else x.shape[0].dtype.bitwidth)

    for x, expected in (X, 64), (None, 0):
        with ct.device("interpreter"):
            ct.launch(None, (1,), width, (x, out := np.ones(1, np.int32)))
        assert out[0] == expected


def test_mistakes_are_named():
    with pytest.raises(ct.TileArgumentError, match=r"takes 2 to 5 arguments \(x, out, bias"):
        ct.launch(None, (1,), affine, (X,))
    with pytest.raises(ct.TileTypeError, match=r"(?s)not None.*ct.load\(x"):
        ct.launch(None, (1,), affine, (None, X))


def test_an_export_takes_none_and_keeps_the_defaults():
    convention, file = aot.CallingConvention.cutile_python_v3(), io.BytesIO()
    out = np.zeros_like(X)
    whole = [
        aot.KernelSignature.from_kernel_args(affine, (X, out, *rest), convention)
        for rest in [(BIAS, 1.0, 4), (BIAS,), ()]
    ]
    short = aot.KernelSignature(whole[2].parameters[:2], convention)
    options = {"gpu_code": "sm_80", "output_format": "ptx"}
    (entry,) = aot.export_kernel(affine, [short], io.BytesIO(), **options)
    assert entry.symbol == whole[2].symbol and len(entry.params) == 3 + 3 + 1

    aot.export_kernel(affine, whole, file, output_format="tileir_bytecode")
    loaded = aot.load_kernel(io.BytesIO(file.getvalue()))
    for rest, expected in CALLS:
        out[:] = 0
        with ct.device("interpreter"):
            ct.launch(None, (1,), loaded, (X, out, *rest))
        assert (out == expected).all()
    with pytest.raises(ct.TileArgumentError, match="no signature"):
        ct.launch(None, (1,), loaded, (X,))


@ct.kernel
def packed_product(a, a_scales, b, b_scales, out):
    def unpacked(array):
        pairs = ct.load(array, (0, 0), (16, 32)).reshape((-1,))
        return ct.unpack_from_bytes(pairs, ct.float4_e2m1fn).reshape((16, 64))

    left, right = ct.load(a_scales, (0, 0), (16, 2)), ct.load(b_scales, (0, 0), (16, 2))
    acc = ct.zeros((16, 16), ct.float32)
    total = ct.mma_scaled(unpacked(a), left, unpacked(b).transpose(), right.transpose(), acc)
    ct.store(out, (0, 0), total)


def packed_problem():
    """The operands of `packed_product`, and its result."""
    rng, args, values = np.random.default_rng(0), [], []
    for _ in range(2):
        codes, powers = rng.integers(0, 16, (16, 64), np.uint8), rng.integers(125, 129, (16, 2))
        pairs = torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4)
        scales = torch.from_numpy(powers.astype(np.uint8)).view(torch.float8_e8m0fnu)
        args += [pairs.view(torch.float4_e2m1fn_x2), scales]
        elements = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        values.append(elements * 2.0 ** (powers - 127).repeat(32, 1))
    return args, values[0] @ values[1].T


@pytest.mark.parametrize("device", ["interpreter", "sim:sm_120"])
def test_packed_floats_reach_a_scaled_product(device):
    args, expected = packed_problem()
    with ct.device(device):
        ct.launch(None, (1,), packed_product, (*args, out := torch.zeros(16, 16)))
        op = ct.torch.torch_kernel(
            packed_product, launch_dims=1, output_dims=(16, 16), output_dtypes=torch.float32
        )
        assert (out.numpy() == expected).all() and torch.equal(op(*args)[0], out)


def test_packed_floats_launch_warm_and_come_through_dlpack(stand_in):
    @ct.kernel
    def copy(x, out):
        ct.store(out, 0, ct.load(x, 0, 8))

    codes = torch.arange(8, dtype=torch.uint8) * 17
    packed, out = codes.view(torch.float4_e2m1fn_x2), np.zeros(8, np.uint8)
    exporter = mock.Mock(spec=[], __dlpack__=packed.__dlpack__, __dlpack_device__=lambda: (1, 0))
    with ct.device("interpreter"):
        ct.launch(None, (1,), copy, (exporter, out))
    assert out.tolist() == codes.tolist()
    spy = mock.patch.object(launching, "prepare", wraps=launching.prepare)
    with libraries.posing(stand_in("80"), lambda _: 0), spy as checked:
        result = torch.zeros(8, dtype=torch.uint8)
        for _ in range(2):
            ct.launch(None, (1,), copy, (packed, result.zero_()))
    assert torch.equal(result, codes) and checked.call_count == 1


@pytest.mark.parametrize(
    "views", [lambda x, y: (x, y), lambda x, y: (x[1:], y[::2]), lambda x, _: (x, x)]
)
def test_meta_tensors_compile_as_real_ones_do(views):
    real, meta = (
        ct.compile(affine, (*views(*(torch.empty(4096, device=d) for _ in "xy")), None, 1.0, 1024))
        for d in ("cpu", "meta")
    )
    assert meta.ptx == real.ptx


def test_a_meta_tensor_of_any_size_has_an_estimate():
    x, out = (torch.empty(2**30, device="meta") for _ in range(2))
    assert ct.compile(affine, (x, out), "sm_90", grid=(1,)).estimate.microseconds > 0
    assert "ld.global" in ct.compile_adjoint(affine, (x, out), wrt="x", grid=(1,)).ptx
