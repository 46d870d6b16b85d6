import math

import pytest
import torch
import torch.nn.functional as F

import tilec as ct
from tests.ops.extremes import outcome
from tests.ops.helpers import apply, assert_close, exact, long, noise
from tilec import ops
from tilec.ops import execute
from tilec.ops.rowwise import plan_norm, plan_norm_backward, plan_softmax_backward
from tilec.ops.tiles import rows


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "device"),
    [
        ((37, 100), -1, torch.float16, "sim"),
        ((2, 20000), 1, torch.float32, "sim:sm_80"),
        ((3, 50, 5, 7), 1, torch.float32, "interpreter"),
        ((5000, 9), 0, torch.float64, "interpreter"),
        ((), 0, torch.float32, "interpreter"),
        ((4, 1), 1, torch.float32, "interpreter"),
        ((0, 4), 1, torch.float32, "interpreter"),
        ((4, 0), 1, torch.float32, "interpreter"),
        pytest.param((3, 50, 35), 1, torch.float16, "sim:sm_50", marks=long),
        pytest.param((3, 12000), 1, torch.float16, "sim:sm_90", marks=long),
        pytest.param((5000, 9), 0, torch.float64, "sim", marks=long),
    ],
)
def test_softmax_and_its_gradient(shape, axis, dtype, device):
    x, grad = noise(*shape, dtype=dtype) * 3, noise(*shape, dtype=dtype, seed=1)
    (leaf,) = exact(x)
    expected = leaf.softmax(axis)
    with ct.device(device):
        assert_close(out := ops.softmax(x, axis), expected, dtype)
        (dx,) = apply(plan_softmax_backward, (grad, out), axis=axis)
    assert_close(dx, *torch.autograd.grad(expected, leaf, grad.double()), dtype, slack=4)


@pytest.mark.parametrize("n", [8, 20000])
def test_softmax_of_extreme_values(n):
    x = noise(5, n, dtype=torch.float32)
    x[0, :-2], x[1], x[2, 3], x[3, 1] = -math.inf, -math.inf, math.inf, math.nan
    x[4] = x[4] * 1e30 - 1e32
    with ct.device("interpreter"):
        found, expected = ops.softmax(x), x.double().softmax(-1)
    assert_close(found, expected)


@pytest.mark.parametrize("n", [50, 40000])
@pytest.mark.parametrize(
    "device", ["interpreter", *(pytest.param(f"sim:sm_{sm}", marks=long) for sm in (80, 90))]
)
def test_log_softmax_and_its_gradient(n, device):
    x = noise(5, n, dtype=torch.float32)
    x[0], x[1, 2:], x[2], x[3, 1] = x[0] * 100, -math.inf, x[2] + 1e7, math.inf
    with ct.device(device):
        found = outcome(lambda x: ops.log_softmax(x, dim=1), x)
    for ours, theirs in zip(found, outcome(lambda x: x.log_softmax(1), x.double()), strict=True):
        assert_close(ours, theirs, x.dtype, slack=4)


def test_a_new_eps_needs_no_new_code():
    x, plans = noise(4, 64), []
    for eps in (1e-5, 0.3):
        call = execute.call_for(plan_norm, (x, None, None), eps=eps, centre=False)
        plans.append(call.plan().launches[0])
    assert len({ct.compile(x.kernel, x.args, "sm_80").ptx for x in plans}) == 1


def test_axes_that_cannot_be_joined():
    x = noise(4, 6, 5, 9).permute(2, 0, 1, 3)[:, :, ::2]
    assert_close(ops.softmax(x), x.double().softmax(-1))


@pytest.mark.parametrize(
    ("shape", "dtype", "centre", "vectors", "device"),
    [
        ((3, 70, 100), torch.float16, True, "wb", "sim"),
        ((2, 20001), torch.float32, False, "w", "sim:sm_80"),
        ((2, 20001), torch.float64, True, "wb", "interpreter"),
        ((300, 33), torch.bfloat16, True, "b", "interpreter"),
        ((7,), torch.float32, True, "", "interpreter"),
        ((5, 2), torch.float32, False, "", "interpreter"),
        ((0, 8), torch.float32, True, "wb", "interpreter"),
        ((3, 0), torch.float32, True, "wb", "interpreter"),
        pytest.param((5, 5120), torch.bfloat16, True, "wb", "sim:sm_80", marks=long),
        pytest.param((3, 12000), torch.float16, True, "wb", "sim:sm_90", marks=long),
        pytest.param((9, 20001), torch.float64, True, "wb", "sim", marks=long),
        pytest.param((300, 33), torch.bfloat16, True, "", "sim:sm_50", marks=long),
    ],
)
def test_norms_and_their_gradients(shape, dtype, centre, vectors, device):
    x, grad = noise(*shape, dtype=dtype) + 2, noise(*shape, dtype=dtype, seed=1)
    weight = noise(shape[-1], dtype=dtype, seed=2) if "w" in vectors else None
    bias = noise(shape[-1], dtype=torch.float64, seed=3) if "b" in vectors else None
    leaves = exact(x, weight, bias)
    with ct.device(device):
        if centre:
            found = ops.layer_norm(x, weight, bias, 0.1)
            expected = F.layer_norm(leaves[0], shape[-1:], *leaves[1:], 0.1)
        else:
            found = ops.rms_norm(x, weight, 0.1)
            expected = F.rms_norm(leaves[0], shape[-1:], leaves[1], 0.1)
        grads = apply(plan_norm_backward, (grad, x, weight, bias), eps=0.1, centre=centre)
    assert_close(found, expected, dtype)
    wanted = torch.autograd.grad(expected, [x for x in leaves if x is not None], grad.double())
    for ours, theirs in zip(grads, wanted, strict=True):
        assert_close(ours.to(dtype), theirs)


def test_a_large_mean_does_not_swamp_the_variance():
    x = noise(2, 1000, dtype=torch.float32) + 1e3
    with ct.device("interpreter"):
        assert_close(ops.layer_norm(x), F.layer_norm(x.double(), (1000,)), slack=20)


@pytest.mark.parametrize(
    "operation", [ops.softmax, ops.layer_norm, ops.rms_norm], ids=lambda f: f.__name__
)
def test_a_row_that_fits_a_tile_is_read_once(operation):
    x = noise(4, 4096)
    with ct.device("sim:sm_80") as simulator:
        operation(x)
    assert simulator.counters.sectors == 2 * x.nbytes // 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.softmax(noise(3, 4), 2), r"no axis 2.*\(3, 4\)"),
        (lambda: ops.softmax(noise(3, 4), 1.0), "axis must be an integer, not 1.0"),
        (lambda: ops.softmax(noise(3).long()), "x is int64"),
        (lambda: ops.layer_norm(noise(3, 4), noise(3)), r"weight of shape \(4,\), not \(3,\)"),
        (lambda: ops.layer_norm(noise(3, 4), None, noise(4).int()), "bias is int32"),
        (lambda: ops.rms_norm(noise()), "at least one axis"),
        (lambda: ops.rms_norm(noise(3), eps="small"), "eps must be a finite number, not 'small'"),
    ],
)
def test_errors_give_the_values(call, message):
    with pytest.raises(ct.TileArgumentError, match=message):
        call()


@long
@pytest.mark.parametrize(("num_ctas", "height"), [(2, 1), (8, 4)])
def test_rows_that_a_cluster_shares(monkeypatch, num_ctas, height):
    """Two clusters take the rows of a norm's gradient in turn. Some blocks hold only padding."""

    def choose(x, kind, target):
        blocks = 2 if kind.sums else -(-x.shape[0] // height)
        return rows.Tiling((height, 4096, 1)[: x.ndim], blocks, num_ctas, warps=2)

    monkeypatch.setattr(rows, "choose", choose)
    monkeypatch.setattr(execute, "plan_for", lambda call, only_first: call.plan(None, only_first))
    test_softmax_and_its_gradient((9, 2500), 1, torch.float16, "sim:sm_90")
    test_norms_and_their_gradients((9, 2504), torch.bfloat16, True, "wb", "sim:sm_90")

    x, vector = noise(9, 2504), noise(2504)
    call = execute.call_for(plan_norm_backward, (x, x, vector, vector), eps=0.1, centre=True)
    launch = call.plan().launches[0]
    assert ct.compile(launch.kernel, launch.args, "sm_90").program.split == num_ctas
