import math

import pytest
import torch

import tilec as ct
from tests.ops.helpers import apply, assert_close, exact, long, noise
from tilec import ops
from tilec.ops.attention import plan_attention, plan_attention_backward
from tilec.ops.execute import call_for
from tilec.ops.tiles import attention as tiles


def oracle(q, k, v, causal, scale):
    if q.ndim > 2:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=bool).tril(), -math.inf)
    return scores.softmax(-1) @ v


def check(q, k, v, causal=False, scale=None):
    out, *kept = apply(plan_attention, (q, k, v), causal=causal, scale=scale)
    leaves, grad = exact(q, k, v), noise(*out.shape, dtype=q.dtype, seed=3)
    expected = oracle(*leaves, causal, scale)
    assert_close(out, expected, q.dtype, slack=2)
    arrays = grad, q, k, v, out, *kept
    grads = apply(plan_attention_backward, arrays, causal=causal, scale=scale)
    for ours, theirs in zip(
        grads, torch.autograd.grad(expected, leaves, grad.double()), strict=True
    ):
        assert_close(ours, theirs, q.dtype, slack=6)


def inputs(batch, heads, key_heads, queries, keys, d, dv, dtype):
    q = noise(*batch, heads, queries, d, dtype=dtype)
    k = noise(*batch, key_heads, keys, d, dtype=dtype, seed=1)
    return q, k, noise(*batch, key_heads, keys, dv, dtype=dtype, seed=2)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        ((2,), 4, 2, 70, 150, 24, 40),
        ((), 3, 1, 150, 70, 16, 16),
        ((2, 2), 4, 2, 1, 33, 5, 3),
        ((1,), 2, 2, 5, 0, 8, 8),
        ((1,), 2, 2, 0, 5, 8, 8),
    ],
)
def test_lengths_and_grouped_heads(sizes, causal):
    with ct.device("interpreter"):
        check(*inputs(*sizes, torch.float64), causal)


@pytest.mark.parametrize("scale", [0.0, -0.4, 1.5])
def test_any_scale(scale):
    q, k, v = (x[0] for x in inputs((), 1, 1, 20, 20, 8, 8, torch.float64))
    with ct.device("interpreter"):
        check(q, k, v, True, scale)


@pytest.mark.parametrize(
    ("sm", "dtype", "d", "causal"),
    [
        (90, torch.float16, 64, True),
        pytest.param(80, torch.bfloat16, 64, False, marks=long),
        pytest.param(80, torch.float16, 128, True, marks=long),
        pytest.param(90, torch.bfloat16, 128, False, marks=long),
        pytest.param(90, torch.float16, 256, True, marks=long),
        pytest.param(80, torch.float16, 96, True, marks=long),
        pytest.param(90, torch.bfloat16, 80, False, marks=long),
        pytest.param(90, torch.float16, 192, True, marks=long),
        pytest.param(86, torch.float16, 512, True, marks=long),
        pytest.param(90, torch.float32, 40, True, marks=long),
        pytest.param(75, torch.float16, 80, True, marks=long),
        pytest.param(50, torch.float64, 16, False, marks=long),
    ],
    ids=str,
)
def test_on_the_simulator(sm, dtype, d, causal):
    # Heads lie between positions in memory, as they do after a projection.
    arrays = inputs((1,), 2, 1, 140, 150, d, d, dtype)
    with ct.device(f"sim:sm_{sm}"):
        check(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in arrays), causal)


@pytest.mark.parametrize("device", ["interpreter", pytest.param("sim:sm_90", marks=long)])
@pytest.mark.parametrize(("keys", "causal"), [(150, True), pytest.param(40, False, marks=long)])
def test_persistent_blocks(monkeypatch, device, keys, causal):
    monkeypatch.setattr(tiles, "choose", lambda *_: tiles.Tiling((128, 64), True, blocks=3))
    q, k, v = inputs((), 4, 4, 152, keys, 64, 64, torch.float16)
    with ct.device(device):
        assert_close(
            ops.attention(q, k, v, causal=causal), oracle(*exact(q, k, v), causal, None), slack=2
        )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 1), (1, 6), (2, 3)])
def test_keys_and_values_with_their_own_head_counts(key_heads, value_heads, causal):
    q, k, _ = inputs((2,), 6, key_heads, 5, 7, 8, 8, torch.float64)
    with ct.device("interpreter"):
        check(q, k, noise(2, value_heads, 7, 4, dtype=torch.float64), causal)


def test_it_agrees_with_torchs_own():
    q, k, v = inputs((2,), 4, 2, 9, 13, 8, 8, torch.float64)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    with ct.device("interpreter"):
        assert_close(ops.attention(q, k, v, causal=True), expected)


def test_no_buffer_grows_with_the_square_of_the_length():
    x, sums = torch.empty(1, 2, 4096, 64, dtype=torch.float16), torch.empty(1, 2, 4096)
    call = call_for(plan_attention_backward, (*[x] * 5, sums, sums), causal=True, scale=None)
    assert sum(ref.nbytes for ref in call.plan().allocations) == 5 * x.nbytes + sums.nbytes


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((3, 4, 8), (2, 4, 8), (2, 4, 8)), r"multiple.*\(3, 4, 8\).*\(2, 4, 8\)"),
        (((2, 4, 8), (0, 4, 8), (0, 4, 8)), "multiple"),
        (((2, 4, 8), (2, 4, 9), (2, 4, 8)), "same features"),
        (((2, 4, 8), (2, 4, 8), (2, 5, 8)), "length in k and v"),
        (((2, 1, 4, 8), (3, 1, 4, 8), (3, 1, 4, 8)), "same batch"),
        (((8,), (8,), (8,)), "one rank"),
        (((4, 600), (4, 600), (4, 8)), "at most 576"),
    ],
)
def test_errors_give_the_values(shapes, message):
    with pytest.raises(ct.TileArgumentError, match=message):
        ops.attention(*(noise(*shape) for shape in shapes))
