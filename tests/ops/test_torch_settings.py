"""The operations obey torch's deterministic mode and its autocast, and never lose a gradient."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import tilec as ct
from tests.ops.extremes import outcome
from tests.ops.helpers import assert_close, long, noise
from tilec import ops
from tilec.ops.autocast import chosen_dtype

ROWS = torch.randint(3, (300,), generator=torch.Generator().manual_seed(0))
INDICES = ROWS[:, None]
REPEATS = {
    "add": lambda x, y: ops.scatter_nd(x, INDICES, y, "add"),
    "mul": lambda x, y: ops.scatter_nd(x, INDICES, y, "mul"),
    "gather": lambda x, y: ops.gather_nd(x, INDICES) * y,
    "assign": lambda x, y: ops.scatter_nd(x, INDICES, y),
    "max": lambda x, y: ops.scatter_nd(x, INDICES, y, "max"),
}


@pytest.mark.parametrize(
    "name", [x if x in ("add", "gather") else pytest.param(x, marks=long) for x in REPEATS]
)
def test_repeated_indices_give_the_same_bits_in_any_order_of_warps(name, deterministic):
    tensors = noise(4, 8, dtype=torch.float32), 1 + noise(300, 8, dtype=torch.float32) / 8
    with ct.device("interpreter"):
        usual = outcome(REPEATS[name], *tensors)
    deterministic()
    runs = []
    for seed in range(2):
        with ct.device("sim:sm_80", seed=seed):
            runs.append(outcome(REPEATS[name], *tensors))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    torch.testing.assert_close(runs[0], usual, rtol=1e-4, atol=1e-4)


def test_a_deterministic_sum_takes_the_entries_in_order_as_torch_does(deterministic):
    x, y = noise(2, 8, dtype=torch.float32), noise(300, 8, dtype=torch.float32)
    compiled = torch.compile(REPEATS["add"], backend="aot_eager", fullgraph=True)
    inside = ROWS < 2
    with ct.device("interpreter"):
        compiled(x, y)
        deterministic()
        assert torch.equal(compiled(x, y), x.index_add(0, ROWS[inside], y[inside]))


TWINS = {
    "matmul": (ops.matmul, torch.matmul, [(5, 16), (16, 8)]),
    "attention": (ops.attention, F.scaled_dot_product_attention, [(1, 2, 6, 16)] * 3),
    "conv": (ops.conv, F.conv2d, [(1, 4, 5, 5), (6, 4, 3, 3)]),
    "transposed": (
        partial(ops.conv_backward_data, input_shape=(1, 4, 5, 5)),
        F.conv_transpose2d,
        [(1, 6, 3, 3), (6, 4, 3, 3)],
    ),
    "softmax": (ops.softmax, partial(torch.softmax, dim=-1), [(3, 9)]),
    "layer_norm": (ops.layer_norm, lambda x, w: F.layer_norm(x, [9], w), [(3, 9), (9,)]),
}


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("first", [torch.bfloat16, torch.float64], ids=str)
def test_autocast_gives_the_dtypes_and_values_of_torchs_own_op(name, first):
    ours, twin, shapes = TWINS[name]
    rest = torch.promote_types(first, torch.float32)
    tensors = [noise(*x, dtype=rest if i else first, seed=i) for i, x in enumerate(shapes)]
    with ct.device("interpreter"), torch.autocast("cpu", torch.bfloat16):
        found, wanted = outcome(ours, *tensors), outcome(twin, *tensors)
    for x, y in zip(found, wanted, strict=True):
        assert x.dtype == y.dtype
        assert_close(x.to(first), y.double(), slack=3)


def test_autocast_under_torch_compile():
    a = noise(8, 8, dtype=torch.float32)
    compiled = torch.compile(lambda x: ops.matmul(x, x), backend="aot_eager", fullgraph=True)
    with ct.device("interpreter"):
        with torch.autocast("cpu", torch.float16):
            assert_close(compiled(a), a.half().double() @ a.half().double(), torch.float16)
        assert compiled(a).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("softmax", "softmax.int"),
        ("log_softmax", "log_softmax.int"),
        ("layer_norm", "layer_norm"),
        ("rms_norm", "rms_norm"),
        ("scatter_nd", "scatter_add"),
        ("gather_nd", "index.Tensor"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_autocast_casts_where_torch_has_a_rule_for_the_device(name, twin, device):
    key = f"Autocast{device.upper()}"
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{twin}", key)
    if (twin, device) == ("rms_norm", "cuda") and torch.__version__ < "2.11":
        pytest.skip("this torch has no rule for rms_norm yet; tilec follows the later ones")
    found = chosen_dtype(name, device, [torch.float16, torch.float32])
    assert found == (torch.float32 if has_rule else None)
