"""A warm call of an operation or a plan gives what a cold one gives, whatever has changed."""

import contextlib
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tilec as ct
from tests.ops.helpers import assert_close, long, noise
from tests.stand_in.libraries import posing
from tilec import ops
from tilec.graph import CudaKernelGenerator, trace
from tilec.ops import execute, tuner
from tilec.runtime import launching
from tilec.runtime.cuda import warm
from tilec.runtime.libraries import Torch
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import Launch, LaunchSequence


@pytest.fixture
def gpu(stand_in):
    gpu = stand_in("80,80")
    gpu.current = gpu.stream()
    with posing(gpu, lambda _: gpu.current):
        yield gpu


def outcome(gpu, function, *args):
    """The result or the error, and all that the driver was asked to launch but the addresses."""
    gpu.events.clear()
    try:
        result = function(*args)
        found = result.dtype, result.requires_grad, result.tolist()
    except ct.TileError as error:
        found = type(error), str(error)
    launches = gpu.seen("launch")
    return found, [(gpu._modules[x["module"]], x["grid"], x["stream"]) for x in launches]


def shifted(x, elements):
    return torch.cat([x.new_zeros(elements), x.ravel()])[elements:].view(x.shape)


def shrunk(x, size):
    (x := x.clone()).untyped_storage().resize_(size)
    return x


TENSORS = {
    "values": lambda a, b: (a + 1, b * 2),
    "shape": lambda a, b: (a[:5], b),
    "stride": lambda a, b: (a.T, b),
    "dtype": lambda a, b: (a.bfloat16(), b.bfloat16()),
    "one dtype": lambda a, b: (a, b.bfloat16()),
    "alignment": lambda a, b: (a, shifted(b, 1)),
    "aliasing": lambda a, b: (a, a),
    "negation": lambda a, b: (a, torch._neg_view(b)),
    "gradient": lambda a, b: (a, b.requires_grad_()),
    "device": lambda a, b: (a, b.to("meta")),
    "library": lambda a, b: (a, np.ones((16, 16), np.float16)),
    "missing": lambda a, b: (None, b),
    "sparse": lambda a, b: (a, b.to_sparse()),
    "freed": lambda a, b: (a, shrunk(b, 0)),
    "shrunk": lambda a, b: (a, shrunk(b, 64)),
}
SETTINGS = {
    "stream": lambda gpu: mock.patch.object(gpu, "current", gpu.stream()),
    "stream of another GPU": lambda gpu: mock.patch.object(gpu, "current", gpu.stream(1)),
    "simulator": lambda gpu: ct.device("sim:sm_75"),
    "opt level": lambda gpu: ct.device("cuda", max_opt_level=0),
    "autocast": lambda gpu: torch.autocast("cpu", torch.bfloat16),
    "inference": lambda gpu: torch.inference_mode(),
}
OWN_TO_PLANS = "shape", "stride", "gradient", "missing"  # The other checks are shared.
GENERATOR = CudaKernelGenerator((8, 0))


def plan():
    """It has a constant and a temporary."""
    bias, x = np.arange(16, dtype=np.float16), np.empty((16, 16), np.float16)
    return GENERATOR.compile(trace(lambda a, b: (a @ b + bias) @ b, x, x))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        pytest.param(kind, x, marks=[long] if kind == "plan" and x not in OWN_TO_PLANS else [])
        for kind in ("matmul", "plan")
        for x in (*TENSORS, *SETTINGS)
    ],
)
def test_a_change_is_noticed(gpu, kind, change):
    function = plan() if kind == "plan" else ops.matmul
    a, b = noise(16, 16), noise(16, 16, seed=1)
    first = outcome(gpu, function, a, b)
    with mock.patch.object(launching, "prepare", side_effect=AssertionError):
        assert outcome(gpu, function, a, b) == first and first[1]
    args = TENSORS[change](a, b) if change in TENSORS else (a, b)
    with SETTINGS[change](gpu) if change in SETTINGS else contextlib.nullcontext():
        found = [outcome(gpu, function, *args) for _ in range(2)]
        warm.forget()
        assert found == [outcome(gpu, function, *args)] * 2


def test_warm_values_options_and_missing_arrays(gpu):
    for seed in range(2):
        q, k, v = (noise(1, 2, 8, 16, seed=seed + 2 * i) for i in range(3))
        for causal in (False, True):
            right = torch.nn.functional.scaled_dot_product_attention(
                q.double(), k.double(), v.double(), is_causal=causal
            )
            assert_close(ops.attention(q, k, v, causal=causal), right, slack=2)
        for vectors in ((k[0, 0, 0], None), (None, k[0, 0, 0])):
            wide = (x if x is None else x.double() for x in vectors)
            assert_close(ops.layer_norm(q, *vectors), torch.layer_norm(q.double(), [16], *wide))


@long
def test_a_warm_call_takes_new_arrays_for_its_options(gpu):
    q, k, v = noise(3, 2, 1, 8, 16)
    for used in ([8, 3], [2, 5]):
        mask = (torch.arange(8) < torch.tensor(used)[:, None])[:, None, None]
        right = torch.nn.functional.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), mask
        )
        assert_close(ops.attention(q, k, v, seqused_k=torch.tensor(used)), right, slack=2)


def test_the_driver_lets_a_second_launch_start_early(stand_in):
    with posing(gpu := stand_in("90", simulate=False), lambda _: 0):
        ops.matmul(noise(3, 40000), noise(40000, 24))
    assert [bool(x["overlap"]) for x in gpu.seen("launch")] == [False, True]


def test_inputs_that_were_one_tensor_may_become_two(gpu):
    a, b = noise(16, 16), noise(16, 16, seed=1)
    ops.matmul(a, a)
    assert_close(ops.matmul(a, b), a.double() @ b.double())


def test_autograd_and_tracers_see_a_call_that_was_warm(gpu):
    a, b = noise(16, 16), noise(16, 16, seed=1).requires_grad_()
    with torch.no_grad():
        weight = torch.nn.Parameter(b)
        assert not ops.matmul(a, b).requires_grad
        with mock.patch.object(execute, "call_for", side_effect=AssertionError):
            assert not ops.matmul(a, weight).requires_grad
        with torch.autograd.forward_ad.dual_level(), pytest.raises(ct.TileGradientError):
            ops.matmul(torch.autograd.forward_ad.make_dual(a, a.clone()), b)
        assert "tilec" in make_fx(lambda a, b: ops.matmul(a, b))(a, b).code
    assert ops.matmul(a, b).requires_grad


def test_deterministic_mode_changes_a_warm_call(gpu, deterministic):
    args = noise(2, 8, dtype=torch.float32), torch.zeros(4, 1).int(), torch.ones(4, 8), "add"

    def kernels():
        outcome(gpu, ops.scatter_nd, *args)
        return " ".join(event["kernel"] for event in gpu.seen("launch"))

    assert "atomically" in kernels() == kernels()
    deterministic()
    assert "atomically" not in kernels()


def test_tuning_changes_a_warm_call(gpu, monkeypatch):
    a, b = noise(80, 16), noise(16, 16)
    unlikeliest = execute.call_for(ops.products.plan_matmul, (a, b), tf32=False).choices()[-1]
    monkeypatch.setattr(tuner, "microseconds", lambda x: repr(x.args[3]) != unlikeliest)
    _, before = outcome(gpu, ops.matmul, a, b)
    with ops.tuning():
        ops.matmul(shifted(a, 1), b)  # It has the same choice, and another warm call.
    assert outcome(gpu, ops.matmul, a, b)[1] != before


def test_a_kernel_that_may_go_stale_is_never_bound(gpu):
    factor = 2

    @ct.kernel
    def scale(x, out):
        ct.store(out, 0, ct.load(x, 0, 1) * factor)

    x, out = (Ref.dense(i, ct.float32, (1,)) for i in range(2))
    sequence, given = LaunchSequence([Launch(scale, (1,), (x, out))], 1, [out]), [torch.ones(1)]
    for value in (2, 2, 3):
        factor = value
        assert Torch(given).run(sequence, given)[0].item() == value


def test_a_warm_call_keeps_no_memory(stand_in):
    with posing(stand_in("80", simulate=False), lambda _: 0):
        a = noise(16, 16)
        storages = [weakref.ref(x.untyped_storage()) for x in (a, *map(ops.softmax, [a, a]))]
        del a
    gc.collect()
    assert warm.sequences and not any(storage() is not None for storage in storages)


def test_a_ref_can_be_compiled_for_but_not_launched_on():
    (launch,) = execute.call_for(ops.products.plan_matmul, [noise(16, 16)] * 2).plan().launches
    real = [noise(16, 16) if isinstance(x, Ref) else x for x in launch.args]
    assert ct.compile(launch.kernel, launch.args).ptx == ct.compile(launch.kernel, real).ptx
    with pytest.raises(ct.TileArgumentError, match="has no memory"):
        ct.launch(None, launch.grid, launch.kernel, launch.args)
