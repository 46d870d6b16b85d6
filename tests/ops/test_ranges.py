"""Keys and rows that several blocks share give what whole ones do, on extreme values too."""

import pytest
import torch

import tilec as ct
from tests.ops import test_attention, test_extremes, test_rowwise
from tests.ops.helpers import assert_close, long, noise
from tests.ops.test_extremes import FLOATS, cases, f16, f32
from tilec import ops

pytestmark = pytest.mark.usefixtures("in_ranges")
DEVICES = ["interpreter", pytest.param("sim:sm_80", marks=long), pytest.param("sim", marks=long)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("queries", "causal"), [(1, False), pytest.param(40, True, marks=long)])
def test_attention_and_its_gradient(device, queries, causal):
    """Under the mask, the first queries find no key in the later ranges."""
    with ct.device(device):
        test_attention.check(*test_attention.inputs((), 2, 1, queries, 70, 24, 8, f16), causal)


@pytest.mark.parametrize(
    ("dtype", "causal", "scale"),
    cases(
        [],
        [(x, *options) for x in FLOATS for options in [(False, None), (True, -1.5), (False, 0.0)]],
    ),
    ids=str,
)
def test_attention_of_extreme_values(dtype, causal, scale):
    test_extremes.test_attention(dtype, "interpreter", causal, scale)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shape", "axis"), [((3, 100), 1), ((300, 5), 0)])
def test_softmax(shape, axis, device):
    test_rowwise.test_softmax_and_its_gradient(shape, axis, f32, device)


@pytest.mark.parametrize("n", [100, 300])
def test_softmax_of_extreme_values(n):
    test_rowwise.test_softmax_of_extreme_values(n)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("length", "centre", "vectors"), [(300, True, "wb"), pytest.param(70, False, "w", marks=long)]
)
def test_norms(length, centre, vectors, device):
    test_rowwise.test_norms_and_their_gradients((5, length), f32, centre, vectors, device)


@pytest.mark.parametrize(
    ("dtype", "length"), cases([], [(x, n) for x in FLOATS for n in (100, 768)]), ids=str
)
def test_norms_of_extreme_values(dtype, length):
    test_extremes.test_norms(dtype, "interpreter", length)


@long
def test_without_eps_a_range_may_be_constant():
    x = noise(3, 100, dtype=f32)
    x[:, 32:64] = 2
    test_extremes.test_without_eps_a_norm_ignores_the_size_of_a_row(ops.layer_norm, f32)
    leaves, grad = (
        [x.clone().requires_grad_(), x.double().requires_grad_()],
        noise(3, 100, dtype=f32),
    )
    with ct.device("interpreter"):
        ops.layer_norm(leaves[0], eps=0).backward(grad)
    torch.nn.functional.layer_norm(leaves[1], (100,), eps=0).backward(grad.double())
    assert_close(leaves[0].grad, leaves[1].grad)
