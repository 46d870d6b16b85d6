"""Operations and their gradients with `tcgen05` on sm_100, and with a producer on sm_120."""

import pytest
import torch
from torch.nn import functional

import tilec as ct
from tests.ops import test_attention_options, test_quantised
from tests.ops.helpers import assert_close, exact, long, noise
from tilec import ops
from tilec.ops.execute import plan_for
from tilec.ops.tiles import products

pytestmark = pytest.mark.parametrize("sm", [100, 120])


def check(sm, ours, theirs, *inputs, gradients=True):
    given, twins = [x.requires_grad_(gradients) for x in inputs], exact(*inputs)
    expected = theirs(*twins)
    with ct.device(f"sim:sm_{sm}"):
        found = ours(*given)
        assert_close(found.detach(), expected)
        if gradients:
            seed = noise(*found.shape, dtype=found.dtype, seed=9)
            found.backward(seed)
            expected.backward(seed.double())
            for x, twin in zip(given, twins, strict=True):
                assert_close(x.grad, twin.grad, slack=3)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (264, 520, 136),
        *(pytest.param(*x, marks=long) for x in [(3, 200, 2048), (1096, 776, 200), (130, 67, 93)]),
    ],
)
def test_matmul(sm, m, n, k):
    a, b = noise(m, k, dtype=torch.bfloat16), noise(n, k, dtype=torch.bfloat16).T
    check(sm, ops.matmul, torch.matmul, a, b, gradients=False)


@long
@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(264, 264, True), (136, 392, False), (1, 3000, False)]
)
def test_attention(sm, queries, keys, causal):
    q, k, v = noise(1, 4, queries, 64), noise(1, 2, keys, 64), noise(1, 2, keys, 64, seed=1)

    def theirs(*xs):
        return functional.scaled_dot_product_attention(*xs, is_causal=causal, enable_gqa=True)

    check(sm, lambda *xs: ops.attention(*xs, causal=causal), theirs, q, k, v)


@long
@pytest.mark.parametrize("stride", [1, 2])
def test_convolution(sm, stride):
    x, w = (
        noise(*shape).contiguous(memory_format=torch.channels_last)
        for shape in [(3, 64, 18, 14), (128, 64, 3, 3)]
    )
    ours, theirs = (
        lambda *xs, f=f: f(*xs, stride=stride, padding=1) for f in (ops.conv, functional.conv2d)
    )
    check(sm, ours, theirs, x, w)


@long
@pytest.mark.parametrize("shape", [(40, 1000), (2, 70000)])
def test_rows(sm, shape):
    check(sm, ops.softmax, lambda x: x.softmax(-1), noise(*shape, dtype=torch.float32))


@long
def test_persistent_pairs_with_a_split_last_wave(monkeypatch, sm):
    tiling = products.Tiling((128, 256, 64), (2, 1), True, split_tiles=1, ranges=2, blocks=2)
    monkeypatch.setattr(products, "choose", lambda builder, product: tiling)
    a, b = noise(712, 328, dtype=torch.bfloat16), noise(232, 328, dtype=torch.bfloat16).T
    plan_for.cache_clear()
    check(sm, ops.matmul, torch.matmul, a, b, gradients=False)
    plan_for.cache_clear()


@long
def test_the_options_of_attention(sm, monkeypatch):
    device = f"sim:sm_{sm}"
    test_attention_options.test_on_the_simulator("bias", device, monkeypatch)
    test_attention_options.test_packed_sequences_on_the_simulator(device)
    test_attention_options.test_a_paged_cache(16, device)


@long
def test_quantised_and_grouped_products(sm):
    device = f"sim:sm_{sm}"
    test_quantised.test_scales_and_their_gradients("blocks", torch.float8_e4m3fn, device)
    test_quantised.test_integers_are_exact(device, 96)
    test_quantised.test_weights_of_4_bits(torch.int32, 128, torch.float16, device)
    test_quantised.test_groups_of_rows(device)
