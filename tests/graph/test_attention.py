"""Attention under `torch.compile` stores no scores, whatever changes them."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import tilec

long = pytest.mark.long
sdpa = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)


def inputs(m, n, heads=(4, 2), features=(16, 16), dtype=torch.float32, batch=2):
    shapes = (heads[0], m, features[0]), (heads[1], n, features[0]), (heads[1], n, features[1])
    return [torch.randn(batch, *shape, dtype=dtype, requires_grad=True) for shape in shapes]


def outcome(function, tensors):
    result = function(*tensors)
    pull = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).half()
    leaves = [x for x in tensors if x.requires_grad]
    return result, *(torch.autograd.grad(result, leaves, pull.to(result.dtype)) if leaves else ())


def check(compiled, oracle, tensors):
    wide = [x.double() if x.is_floating_point() else x for x in tensors]
    limit = 1e-4 if tensors[0].dtype is torch.float32 else 1e-2
    found, wanted = outcome(compiled, tensors), outcome(oracle, wide)
    torch.testing.assert_close(found, wanted, atol=limit, rtol=limit, check_dtype=False)


def largest_array(plans):
    arguments = (x for plan in plans for kernel in plan.kernels for x in kernel._launch.args)
    return max(getattr(x, "size", 0) for x in arguments)


@pytest.mark.parametrize(
    ("m", "n", "features", "dtype", "device"),
    [
        (70, 90, (16, 16), torch.float16, "interpreter"),
        pytest.param(150, 150, (40, 24), torch.float32, "interpreter", marks=long),
        pytest.param(200, 130, (32, 32), torch.float16, "sim:sm_80", marks=long),
        pytest.param(130, 200, (64, 64), torch.float16, "sim:sm_90", marks=long),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", [pytest.param("causal", marks=long), "masked"])
def test_gradients_with_grouped_heads(compile_strictly, form, m, n, features, dtype, device):
    function = functools.partial(sdpa, is_causal=form == "causal")
    mask = [torch.rand(2, 1, m, n) > 0.4] if form == "masked" else []
    with tilec.device(device):
        check(compile_strictly(function), function, inputs(m, n, (4, 2), features, dtype) + mask)
    assert largest_array(compile_strictly.plans) < 2 * 4 * m * n


@long
@pytest.mark.parametrize("shape", [(1, 4, 30, 50), (2, 4, 30, 1), (30, 50)])
def test_a_learned_bias(compile_strictly, shape):
    tensors = [*inputs(30, 50), torch.randn(shape, requires_grad=True)]
    check(compile_strictly(sdpa), sdpa, tensors)


@long
@pytest.mark.parametrize(("m", "n", "features"), [(1, 1, (1, 1)), (5, 1, (8, 1)), (1, 7, (1, 24))])
def test_extents_of_one(compile_strictly, m, n, features):
    tensors = [*inputs(m, n, features=features), torch.randn(2, 4, m, n, requires_grad=True)]
    check(compile_strictly(sdpa), sdpa, tensors)


def dropping(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, enable_gqa=True)


def checkpointed(q, k, v):
    return checkpoint(dropping, q, k, v, use_reentrant=False)


@long
@pytest.mark.parametrize(
    ("function", "device"),
    [(dropping, "interpreter"), (dropping, "sim:sm_90"), (checkpointed, "interpreter")],
)
def test_dropout_drops_the_same_weights_in_the_gradient(compile_strictly, function, device):
    compiled = compile_strictly(function)
    q, k, v = inputs(40, 32, features=(16, 32), dtype=torch.float16)

    def seeded(*tensors):
        torch.manual_seed(3)
        return compiled(*tensors)

    with tilec.device(device):  # With the identity for v, the result is the matrix of weights.
        kept = seeded(q, k, torch.eye(32).half().repeat(2, 2, 1, 1).requires_grad_()) != 0

        def oracle(q, k, v):
            k, v = (x.repeat_interleave(2, 1) for x in (k, v))
            return ((q @ k.mT / 4).softmax(-1) * kept / 0.75) @ v

        check(seeded, oracle, [q, k, v])
        assert not torch.equal(compiled(q, k, v), compiled(q, k, v))
    assert abs(kept.float().mean() - 0.75) < 0.02 and not torch.equal(kept[0, 0], kept[0, 1])
    assert all(any("attention" in x.ops for x in plan.kernels) for plan in compile_strictly.plans)


@long
def test_dropout_never_leaves_just_one_of_its_two_passes_to_torch(compile_strictly):
    def function(q, x):
        return dropping(q, q, q), x ** (len(x) * 2)

    compiled, q = compile_strictly(function, True, fallback=True), torch.randn(1, 1, 5, 6)
    compiled(q, torch.ones(8, dtype=torch.int64))
    with pytest.raises(tilec.TileUnsupportedFeatureError, match="would drop other weights"):
        compiled(q, torch.ones(48, dtype=torch.int64))


@long
@pytest.mark.parametrize(
    "shapes",
    [
        [(64, 8)] * 3 + [(64,)],
        [(3, 64, 8), (1, 64, 8), (3, 64, 8), (3, 1, 64)],
        [(2, 1, 2, 64, 8), (3, 2, 64, 8), (3, 1, 64, 8), (2, 1, 1, 1, 64)],
        [(2, 1, 64, 8), (2, 3, 64, 8), (2, 3, 64, 8), (1, 64)],
    ],
    ids=lambda shapes: str(shapes[0]),
)
def test_any_leading_axes_store_no_scores(compile_strictly, shapes):
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    tensors = [torch.randn(x, requires_grad=True) for x in shapes[:3]]
    tensors.append(torch.rand(shapes[3]) > 0.3)
    check(compile_strictly(function), function, tensors)
    assert largest_array(compile_strictly.plans) < function(*tensors).numel() * 4


def test_the_features_of_a_head_may_be_a_quotient_of_sizes_that_vary(compile_strictly):
    def function(x, heads):
        q = x.view(1, len(x), heads, -1).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q)

    x = torch.randn(5, 96)
    torch.testing.assert_close(compile_strictly(function, True)(x, 3), function(x, 3))


@pytest.mark.parametrize("device", ["interpreter", pytest.param("sim:sm_90", marks=long)])
def test_decoding_shares_out_the_keys_and_skips_the_hidden_ones(compile_strictly, device):
    def decode(q, k, v, mask):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)

    q, k, v = (x.detach() for x in inputs(1, 1100, dtype=torch.float16))
    places = torch.arange(1100)
    mask = torch.stack([places < 200, (places > 700) & (places % 3 > 0)])[:, None, None]
    wanted = decode(q.float(), k.float(), v.float(), mask)
    v[:, :, 256:640] = math.nan
    with tilec.device(device):
        found = compile_strictly(decode)(q, k, v, mask)
    torch.testing.assert_close(found.float(), wanted, atol=2e-3, rtol=2e-3)
    (kernel,) = (x for x in compile_strictly.plans[0].kernels if "attention" in x.ops)
    assert kernel.grid == (2 * 2, 4, 1)


@long
def test_gradients_under_a_mask_that_hides_blocks(compile_strictly):
    rows, columns = torch.arange(300)[:, None] * 4, torch.arange(1030)
    mask = (columns <= rows) & (columns > rows - 200)
    check(compile_strictly(sdpa), sdpa, [*inputs(300, 1030, (2, 1), batch=1), mask])


@long
def test_lengths_may_change_in_training(compile_strictly):
    function = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    compiled = compile_strictly(lambda q, k, v: function(q, k, v))
    for length in (20, 21, 64, 100):
        check(compiled, function, inputs(length, length, (2, 2), dtype=torch.float16))
    assert len(compile_strictly.plans) == 4


@pytest.mark.parametrize(
    ("with_gradients", "device"),
    [
        (False, "interpreter"),
        pytest.param(True, "interpreter", marks=long),
        pytest.param(True, "sim:sm_80", marks=long),
    ],
)
def test_flex_attention_is_fused(compile_strictly, with_gradients, device):
    slopes, documents = torch.rand(2, 4) / 20, torch.arange(100) // 40

    def score_mod(score, b, h, i, j):
        return 5 * torch.tanh(score / 5) + slopes[b][h] * (j - i)

    def mask_mod(b, h, i, j):
        return (j <= i) & (documents[i] == documents[j])

    blocks = flex.create_block_mask(mask_mod, None, None, 100, 100, "cpu", BLOCK_SIZE=32)

    def attend(q, k, v):
        asked = flex.AuxRequest(lse=True)
        out, aux = flex.flex_attention(
            q, k, v, score_mod, blocks, enable_gqa=True, return_aux=asked
        )
        return out + aux.lse[..., None]

    def oracle(q, k, v):
        k, v, at = *(x.repeat_interleave(2, 1) for x in (k, v)), torch.arange(100)
        scores = 5 * torch.tanh(q @ k.mT / 20) + slopes[..., None, None] * (at - at[:, None])
        scores = scores.where(mask_mod(0, 0, at[:, None], at), -math.inf)
        return scores.softmax(-1) @ v + scores.logsumexp(-1, True)

    tensors = [x.requires_grad_(with_gradients) for x in inputs(100, 100, dtype=torch.float16)]
    # torch has no gradient of its own for the CPU, and so refuses to trace one.
    with tilec.device(device), mock.patch.object(flex, "_validate_device", lambda *_: None):
        check(compile_strictly(attend), oracle, tensors)
    assert largest_array(compile_strictly.plans) < 100 * 100 * 2


@long
def test_a_captured_scalar_keeps_its_dtype(compile_strictly):
    window, q = torch.tensor(2**32 + 1), torch.randn(1, 1, 20, 16)

    def attend(q):
        return flex.flex_attention(
            q, q, q, lambda x, b, h, i, j: x.where(j - i < window, -math.inf)
        )

    torch.testing.assert_close(compile_strictly(attend)(q), sdpa(q, q, q))
