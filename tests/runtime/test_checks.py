"""Overlaps, floats that do not fit, and tensors' versions: alike on every device and every path."""

import io
import math
import random
from dataclasses import dataclass
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch

import tilec as ct
from tests.stand_in.libraries import LIBRARIES, as_cuda_tensor, torch_allocating
from tilec import compilation as aot
from tilec.runtime import launching


@ct.kernel
def copy(x, out):
    ct.store(out, (0, 0), ct.load(x, (0, 0), (4, 4)))


@ct.kernel
def copy_first(xs, outs):
    ct.store(outs[0], (0, 0), ct.load(xs[0], (0, 0), (4, 4)))


@dataclass(frozen=True)
class Settings:
    value: float


@ct.kernel
def put(out, value):
    ct.store(out, 0, value)


@ct.kernel
def put_nested(out, nested):
    ct.store(out, 0, nested[0].value)


def bound(*launch):
    ct.bind(*launch)()


@pytest.fixture
def gpu(stand_in, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    return stand_in("80")


@pytest.mark.parametrize("library", LIBRARIES)
def test_views_on_a_gpu_are_refused_exactly_when_they_share_an_element(gpu, library):
    gpu.simulate, rng, wrap = False, random.Random(0), LIBRARIES[library]
    memory, verdicts = gpu.array(np.arange(256, dtype=np.int32)).host, []

    def view():
        """Its facts never vary, so one launcher would serve whatever the verdict."""
        strides = rng.choice([(12, 1), (20, 1), (28, 1)])
        start = 4 * rng.randrange(12)
        return np.ndarray((3, 4), np.int32, memory, 4 * start, [4 * n for n in strides])

    with mock.patch.object(launching, "prepare", wraps=launching.prepare) as prepare:
        for x, out in [(view(), view()) for _ in range(100)] * 2:  # An element holds its position.
            if len(verdicts) == 100:  # From here on, a launch that passed before is warm.
                prepare.reset_mock()
            verdicts.append(x[0, 0] != out[0, 0] and not set(x.flat).isdisjoint(out.flat))
            try:
                ct.launch(None, (1,), copy, (wrap(x), wrap(out)))
            except ct.TileArgumentError as error:
                assert verdicts[-1] and "'out' is written, and overlaps argument 'x'" in str(error)
            else:
                assert not verdicts[-1]
    assert sum(verdicts) > 10 and prepare.call_count == sum(verdicts[100:])
    assert len(gpu.seen("launch")) == verdicts.count(False)


@pytest.mark.parametrize("start", [ct.launch, bound, ct.benchmark])
def test_lists_on_a_gpu_are_refused_if_they_overlap(gpu, start):
    x, other = (gpu.array(np.zeros((8, 4), np.int32)) for _ in range(2))
    with pytest.raises(ct.TileArgumentError, match=r"'outs\[1\]' is written, and overlaps"):
        start(None, (1,), copy_first, ([x[:4]], [other, x[3:]]))
    assert not gpu.seen("launch")


def loaded_put():
    args, file = (np.zeros(1, np.float32), 1.0), io.BytesIO()
    convention = aot.CallingConvention.cutile_python_v1()
    signature = aot.KernelSignature.from_kernel_args(put, args, convention)
    aot.export_kernel(put, [signature], file, output_format="tileir_bytecode")
    return aot.load_kernel(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("kind", [float, np.float64, np.longdouble])
@pytest.mark.parametrize("form", ["plain", "nested", "loaded"])
def test_a_float_is_rounded_but_never_lost(gpu, kind, form):
    out = gpu.array(np.zeros(1, np.float32))
    kernel = {"plain": put, "nested": put_nested}.get(form) or loaded_put()

    def stored(value):
        argument = (Settings(kind(value)),) if form == "nested" else kind(value)
        ct.launch(None, (1,), kernel, (out, argument))
        return out.host[0]

    for value in (0.1, 0.0, 3.4028235e38, 1e-45, 8e-46, math.inf, -math.inf, math.nan):
        np.testing.assert_equal(stored(value), np.float32(value))
    for value in (1e300, -3.4028236e38, 7e-46, -1e-300):
        with pytest.raises(ct.TileArgumentError, match="does not fit in float32"):
            stored(value)


def test_a_number_beyond_float64_is_refused_too(gpu):
    out = gpu.array(np.zeros(1, np.float32))
    ct.launch(None, (1,), put, (out, Fraction(1, 2)))
    for value in (Fraction(1, 10**400), Fraction(10**400)):
        with pytest.raises(ct.TileArgumentError, match="float32"):
            ct.launch(None, (1,), put, (out, value))


@pytest.mark.parametrize("start", [ct.launch, bound])
@pytest.mark.parametrize("in_lists", [False, True])
@pytest.mark.parametrize(
    ("device", "on_gpu"), [("interpreter", False), ("cuda", False), ("cuda", True), ("sim", True)]
)
def test_each_launch_raises_the_version_of_what_it_writes(gpu, start, in_lists, device, on_gpu):
    wrap = as_cuda_tensor if on_gpu else torch.from_numpy
    x, out = (wrap(gpu.array(np.ones((4, 4), np.float32)).host) for _ in range(2))
    kernel, args = (copy_first, ([x], [out])) if in_lists else (copy, (x, out))
    with ct.device(device), torch_allocating(gpu):
        for count in (1, 2, 3):
            start(None, (1,), kernel, args)
            start(None, (0,), kernel, args)
            assert (x._version, out._version) == (0, count)


def test_a_bound_launch_raises_the_version_at_each_start_and_not_before(gpu):
    out = as_cuda_tensor(gpu.array(np.ones(1, np.float32)).host)
    start = ct.bind(None, (1,), put, (out, 2.0))
    for count in range(3):
        assert out._version == count
        start()


def test_what_is_written_may_depend_on_a_constant(gpu):
    @ct.kernel
    def either(a, b, first: ct.Constant[bool]):
        ct.store(a if first else b, 0, 1.0)

    a, b = (as_cuda_tensor(gpu.array(np.ones(1, np.float32)).host) for _ in range(2))
    for first in (True, False, True, False, True):
        ct.launch(None, (1,), either, (a, b, first))
    assert (a._version, b._version) == (3, 2)


def test_autograd_notices_a_write_through_a_view():
    w, x = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (w * x).sum()
    with ct.device("interpreter"):
        ct.launch(None, (1,), put, (x[2:], 5.0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_is_written():
    with ct.device("interpreter"):
        with torch.inference_mode():
            ct.launch(None, (1,), put, (out := torch.zeros(2), 1.0))
        ct.launch(None, (1,), put, (out[1:], 2.0))
    assert out.tolist() == [1, 2]


def test_a_grid_of_no_axes_is_one_block(gpu):
    out = gpu.array(np.zeros(1, np.float32))
    for grid in ((), (2,), (), []):
        ct.launch(None, grid, put, (out, 1.0))
    assert [launch["grid"][0] for launch in gpu.seen("launch")] == [1, 2, 1, 1]
