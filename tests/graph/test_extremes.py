"""Plans follow NumPy, and the back end follows torch, on inputs at the edges."""

import math
from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tilec
from tests.graph.helpers import check, noise, plan_for, softmax
from tests.ops import extremes
from tests.ops.extremes import assert_follows, outcome
from tests.ops.helpers import TRACERS, long
from tests.ops.helpers import noise as tensor_noise
from tests.ops.test_torch_settings import ROWS

INTEGERS = np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64


@pytest.mark.parametrize(
    "dtype", [x if x in (np.int32, np.uint8) else pytest.param(x, marks=long) for x in INTEGERS]
)
def test_integer_division_and_shifts_follow_numpy(dtype):
    limits = np.iinfo(dtype)
    values = limits.min, -7, -1, 0, 1, 7, limits.bits, limits.max
    y = np.array([n for n in values if n >= limits.min], dtype)

    def function(a, b):
        return a // b, a % b, np.fmod(a, b), a << b, a >> b, a // 0, a % 0, -a, abs(a)

    check(function, y[:, None], y, device="sim")


@pytest.mark.parametrize("device", ["interpreter", pytest.param("sim", marks=long)])
def test_floats_at_the_edges_follow_numpy_with_the_signs_of_their_zeros(device):
    y = np.array([-np.inf, -7, -1e-30, -0.0, 0, 1e-45, 0.1, 3, np.inf, np.nan], np.float32)

    def function(a, b):
        return a // b, a % b, np.fmod(a, b), np.sign(b), np.log10(b), b**0.5

    with tilec.device(device), np.errstate(all="ignore"):
        found = plan_for(function, y[:, None], y)(y[:, None], y)
        for ours, theirs in zip(found, function(y[:, None], y), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6)
            assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()


def test_a_float_that_does_not_fit_an_integer_keeps_its_low_bits():
    x = np.array([-1.5, -300.7, 300.7, 70000.2, 0.9], np.float32)
    check(lambda x: [x.astype(dtype) for dtype in INTEGERS], x, device="sim")
    beyond = np.array([np.nan, np.inf, -np.inf, 3e30], np.float32)
    with tilec.device("sim"):
        assert set(plan_for(lambda x: x.astype(np.int32), beyond)(beyond).tolist()) == {-(2**31)}


def test_a_product_rounds_alike_in_each_pass_over_a_long_row():
    check(lambda x: softmax(x * np.float32(0.3)), noise(1, 9000) * 1e12, device="sim")


@pytest.mark.parametrize(
    "divide",
    [torch.floor_divide, torch.remainder, torch.fmod, partial(torch.div, rounding_mode="trunc")],
)
def test_torchs_integer_division_by_zero_is_an_error(divide, compile_strictly):
    compiled, x = compile_strictly(lambda a, b: divide(a, b)), torch.tensor([7, -7, 5])
    assert torch.equal(compiled(x, x.flip(0)), divide(x, x.flip(0)))  # Padding is not divided.
    with pytest.raises(tilec.TileRuntimeError, match="divided by zero"):
        compiled(x, x - 5)


@pytest.mark.parametrize(
    ("dtype", "device", "causal", "scale"),
    [
        (torch.float32, "interpreter", False, None),
        *(
            pytest.param(dtype, "sim:sm_80", *options, marks=long)
            for dtype in extremes.FLOATS
            for options in [(False, None), (True, 1.5), (False, -0.3)]
        ),
    ],
    ids=str,
)
def test_attention(dtype, device, causal, scale, compile_strictly):
    ours = compile_strictly(partial(F.scaled_dot_product_attention, is_causal=causal, scale=scale))
    oracle = partial(extremes.attention_oracle, causal=causal, scale=scale)
    with tilec.device(device):
        for name, tensors in extremes.attention_inputs(dtype, scale, 20, 80).items():
            assert_follows(name, ours, oracle, tensors)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=long)], ids=str)
def test_attention_with_hidden_rows_and_other_head_counts(dtype, compile_strictly):
    tensors = [tensor_noise(1, n, 6, 16, dtype=dtype, seed=n) for n in (4, 2, 1)]
    mask = torch.zeros(6, 6, dtype=dtype)
    mask[0], mask[1, :5], mask[2, 1:] = -math.inf, -math.inf, torch.finfo(dtype).min

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask.to(q.dtype), enable_gqa=True)

    assert_follows("masked", compile_strictly(attend), attend, tensors)


@pytest.mark.parametrize(
    ("dtype", "length", "device"),
    [
        (torch.float32, 100, "interpreter"),
        (torch.float16, 9001, "interpreter"),
        *(pytest.param(x, n, "sim", marks=long) for x in extremes.FLOATS for n in (768, 9001)),
    ],
    ids=str,
)
def test_layer_norm(dtype, length, device, compile_strictly):
    x, vectors = extremes.norm_rows(dtype, length), tensor_noise(2, length, dtype=dtype)
    # Like torch's, its mean is one rounded number.
    x = x[[0, 1, 2, 3, 4, 5, 6, 7, 11]]
    ours = compile_strictly(lambda x, w, b: F.layer_norm(x, [length], w, b))
    with tilec.device(device):
        assert_follows("layer", ours, extremes.layer_norm_oracle, (x, *vectors), least=0)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.batch_norm(x, None, None, training=True),
        pytest.param(lambda x: F.group_norm(x, 2), marks=long),
        pytest.param(F.instance_norm, marks=long),
        pytest.param(lambda x: x.std(-1), marks=long),
    ],
)
def test_other_norms_of_a_constant(norm, compile_strictly):
    with tilec.device("sim"):
        assert compile_strictly(norm)(torch.full((3, 4, 77), 12345.678)).abs().max() < 1e-3


def batch_norm(x):
    running = [x.new_ones(x.shape[1]) for _ in range(2)]
    return F.batch_norm(x, *running, running[0] * 3, running[0] / 2, training=True)


@pytest.mark.parametrize(
    ("function", "dtype", "length"),
    [
        (lambda x: x.std(-1), torch.float32, 50),
        (lambda x: x.var(-1), torch.float32, 9001),
        (batch_norm, torch.float32, 50),
        (lambda x: F.layer_norm(x, [50]), torch.float32, 50),
        pytest.param(
            lambda x: F.group_norm(x, 1, x.new_full([3], 2)), torch.float32, 50, marks=long
        ),
        pytest.param(
            lambda x: torch.stack(torch.std_mean(x, -1), -1), torch.float32, 50, marks=long
        ),
        pytest.param(lambda x: x.std(-1), torch.bfloat16, 50, marks=long),
        pytest.param(lambda x: x.std(), torch.float32, 50_000, marks=long),
        pytest.param(batch_norm, torch.bfloat16, 9001, marks=long),
        pytest.param(F.instance_norm, torch.float32, 50, marks=long),
    ],
)
def test_moments_whose_squares_leave_float32(function, dtype, length, compile_strictly):
    compiled, x = compile_strictly(lambda x: function(x)), tensor_noise(2, 3, length, dtype=dtype)
    for size in (1e-33, 1e-25, 1e-18, 1, 1e10, 1e19, 1e25, 1e33):
        assert_follows(f"size {size}", compiled, function, [x * size], least=0)


def test_bools_round_and_square_to_numpys_dtypes():
    check(lambda x: [x.round(), x**2, x[0] ** 2, np.power(x, 2), x**3], np.array([True, False]))


SCATTERS = {
    "index_add": lambda x, y: x.index_add(0, ROWS, y),
    "embedding": lambda x, y: F.embedding(ROWS, x) * y,
    "index_put": lambda x, y: x.index_put([ROWS], y),
    "accumulate": lambda x, y: x.index_put([ROWS], y, accumulate=True),
    "scatter_add": lambda x, y: x.scatter_add(0, ROWS[:, None].expand(y.shape), y),
    "upsample": lambda x, y: F.interpolate(x[None, None], y.shape, mode="bilinear")[0, 0] * y,
}


@pytest.mark.parametrize(
    "name", [x if x == "index_add" else pytest.param(x, marks=long) for x in SCATTERS]
)
def test_deterministic_mode_holds_even_if_set_after_compiling(
    name, compile_strictly, deterministic
):
    tensors = [tensor_noise(n, 8, dtype=torch.float32) for n in (4, 300)]
    compiled, runs = compile_strictly(SCATTERS[name]), []
    outcome(compiled, *tensors)
    deterministic()
    for seed in range(2):
        with tilec.device("sim:sm_80", seed=seed):
            runs.append(outcome(compiled, *tensors))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    torch.testing.assert_close(runs[0], outcome(SCATTERS[name], *tensors), rtol=1e-4, atol=1e-4)


def test_torchs_modes_are_accepted_and_no_others(compile_strictly):
    for mode in ("reduce-overhead", "max-autotune"):
        assert torch.compile(lambda x: x + 1, backend="tilec", mode=mode)(torch.ones(1)) == 2
    with pytest.raises(Exception, match="no mode 'fastest'"):
        torch.compile(lambda x: x + 2, backend="tilec", mode="fastest")(torch.ones(1))


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: torch.add(x, 1, out=x)])
def test_autograd_notices_a_compiled_write(write, compile_strictly):
    x = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()
    compile_strictly(write)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_plan_refuses_every_kind_of_derivative():
    plan = plan_for(lambda a: {"twice": 2 * a, "at": a.argmax()}, np.ones(4, np.float32))
    w = torch.ones(4, requires_grad=True)

    def loss(x):
        return (plan(x)["twice"] + x).sum()

    with tilec.device("interpreter"):
        assert loss(w) == 12
        for derive in (
            lambda: loss(w).backward(),
            lambda: torch.func.grad(loss)(w.detach()),
            lambda: torch.func.jvp(loss, (w.detach(),), (w.detach(),)),
            lambda: jax.grad(loss)(jax.numpy.ones(4)),
        ):
            with pytest.raises(tilec.TileError, match="no gradient"):
                derive()
        (plan(w.detach())["twice"] * w).sum().backward()
    assert w.grad.tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("record", TRACERS)
def test_a_plan_refuses_a_tracer_that_would_replay_only_its_allocations(record):
    plan = plan_for(lambda a: 2 * a, np.ones(4, np.float32))
    with pytest.raises(tilec.TileArgumentError, match="torch cannot trace it"):
        record(lambda x: plan(x), torch.ones(4))
