"""Every operation under torch's autograd and under JAX, against PyTorch in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilec as ct
from tests.ops.helpers import assert_close, exact, long, noise
from tilec import ops
from tilec.runtime import launching

CONV = {"stride": 2, "padding": 1, "groups": 2}
X, W, Y = (2, 4, 7), (6, 2, 3), (2, 6, 4)
CLASSES, STARTS = torch.tensor([0, 5, -100, 2]), torch.tensor([0, 2, 5])


def like(x, integers):
    return integers if isinstance(x, torch.Tensor) else jnp.asarray(integers.int().numpy())


# For each case: the operation, PyTorch's own, and the shapes of the inputs.
CASES = {
    "matmul": (ops.matmul, torch.matmul, [(2, 5, 7), (7, 3)]),
    "grouped_matmul": (
        lambda a, b: ops.grouped_matmul(a, b, like(a, STARTS[1:])),
        lambda a, b: torch.cat([a[:2] @ b[0], a[2:] @ b[1]]),
        [(5, 7), (2, 7, 3)],
    ),
    "attention": (
        functools.partial(ops.attention, causal=True),
        functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        [(1, 2, 9, 8), (1, 1, 9, 8), (1, 1, 9, 8)],
    ),
    "varlen_attention": (
        lambda *x: ops.varlen_attention(*x, like(x[0], STARTS)),
        lambda *x: F.scaled_dot_product_attention(
            *(y.transpose(0, 1) for y in x),
            torch.block_diag(*map(torch.ones, [(2, 2), (3, 3)])) > 0,
        ).transpose(0, 1),
        [(5, 2, 8)] * 3,
    ),
    "softmax": (lambda x: ops.softmax(x, 0), lambda x: x.softmax(0), [(5, 3)]),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(-1), [(5, 3)]),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, like(x, CLASSES)),
        lambda x: F.cross_entropy(x, CLASSES),
        [(4, 6)],
    ),
    "layer_norm": (
        lambda x, bias: ops.layer_norm(x, None, bias),
        lambda x, bias: F.layer_norm(x, (6,), None, bias),
        [(3, 6), (6,)],
    ),
    "rms_norm": (ops.rms_norm, lambda x, w: F.rms_norm(x, (6,), w, 1e-5), [(3, 6), (6,)]),
    "conv": (
        functools.partial(ops.conv, **CONV),
        functools.partial(F.conv1d, **CONV),
        [X, W, (6,)],
    ),
    "conv_backward_data": (
        lambda y, w: ops.conv_backward_data(y, w, X, **CONV),
        lambda y, w: torch.nn.grad.conv1d_input(X, w, y, **CONV),
        [Y, W],
    ),
    "conv_backward_weight": (
        lambda x, y: ops.conv_backward_weight(x, y, W, **CONV),
        lambda x, y: torch.nn.grad.conv1d_weight(x, W, y, **CONV),
        [X, Y],
    ),
}
ALIKE = "grouped_matmul", "varlen_attention", "log_softmax"  # They share a rule with another.


def differentiated(f, inputs):
    out = f(*inputs)
    weights = noise(*out.shape, dtype=torch.float32, seed=9).to(out.dtype)
    return out, *torch.autograd.grad(out, inputs, weights)


def inputs_for(shapes):
    return [noise(*s, dtype=torch.float32, seed=i).requires_grad_() for i, s in enumerate(shapes)]


def assert_all_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, torch.float32)


def test_every_operation_is_covered():
    assert {*CASES, "gather_nd", "scatter_nd", "tuning"} >= set(ops.__all__)


@pytest.mark.parametrize("name", CASES)
def test_under_torch_and_jax(name):
    f, reference, shapes = CASES[name]
    inputs = inputs_for(shapes)
    expected = differentiated(reference, exact(*inputs))
    assert_all_close(differentiated(f, inputs), expected)

    @jax.jit
    def with_jax(weights, *arrays):
        out, pull_back = jax.vjp(f, *arrays)
        return out, *pull_back(weights)

    weights = noise(*expected[0].shape, dtype=torch.float32, seed=9)
    found = with_jax(*(x.detach().numpy() for x in (weights, *inputs)))
    assert_all_close([torch.from_numpy(np.array(x)) for x in found], expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=long)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[long] if x in ALIKE else []) for x in CASES]
)
def test_under_torch_compile(name, backend):
    f, reference, shapes = CASES[name]
    torch.compiler.reset()
    compiled, inputs = torch.compile(f, fullgraph=True, backend=backend), inputs_for(shapes)
    with ct.device("interpreter"):
        found = differentiated(compiled, inputs)
    assert_all_close(found, differentiated(reference, exact(*inputs)))


@pytest.mark.parametrize(
    "shapes",
    [
        [(4,), (4,)],
        [(4,), (2, 4, 3)],
        [(2, 3, 4), (4,)],
        [(3, 4), (2, 4, 5)],
        [(2, 3, 4), (2, 4, 5)],
        [(2, 1, 3, 4), (5, 4, 2)],
        [(1, 1, 3, 4), (1, 4, 2)],
        [(0, 3, 4), (4, 2)],
        [(0, 1, 3, 4), (2, 4, 2)],
        [(3, 0), (0, 2)],
    ],
    ids=str,
)
def test_matmul_sums_over_what_it_broadcasts(shapes):
    inputs = inputs_for(shapes)
    with ct.device("interpreter"):
        found = differentiated(ops.matmul, inputs)
    assert_all_close(found, differentiated(torch.matmul, exact(*inputs)))


def test_only_what_is_asked_for_is_computed_or_kept(monkeypatch):
    x, w = inputs_for([X, W])
    with ct.device("interpreter"):
        y, launch, launched = ops.conv(x.detach(), w, **CONV).relu_(), launching.launch, []
        monkeypatch.setattr(
            launching, "launch", lambda *a, **_: launched.append(a[2].__name__) or launch(*a)
        )
        y.sum().backward()
    assert any("weight" in name for name in launched)
    assert not any("data" in name for name in launched)
    assert_close(w.grad, torch.autograd.grad(F.conv1d(x, w, **CONV).relu().sum(), w)[0].double())


def test_attention_never_holds_the_scores():
    q = jax.ShapeDtypeStruct((1, 1, 4096, 64), jnp.float16)
    gradient = jax.grad(lambda *arrays: ops.attention(*arrays).sum(), (0, 1, 2))
    memory = jax.jit(gradient).lower(q, q, q).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 4096 * 4096 // 4


def test_vmap_of_a_gradient():
    x = jnp.arange(24.0).reshape(2, 3, 4) / 7

    def gradients(softmax):
        return jax.vmap(jax.grad(lambda x: (softmax(x) * x).sum()))(x)

    np.testing.assert_allclose(gradients(ops.softmax), gradients(jax.nn.softmax), atol=1e-6)


def test_options_may_be_symbolic_under_torch_compile():
    def f(x, w, eps):
        return ops.rms_norm(ops.conv_backward_data(x, w, (len(x), *X[1:]), **CONV), eps=eps)

    torch.compiler.reset()
    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")
    with ct.device("interpreter"):
        for batch, eps in ((2, 0.5), (3, 0.25)):
            inputs = inputs_for([(batch, *Y[1:]), W])
            assert torch.equal(compiled(*inputs, eps), f(*inputs, eps))


@pytest.mark.parametrize("name", CASES)
def test_the_profiler_names_each_operation(name, monkeypatch):
    f, _, shapes = CASES[name]
    monkeypatch.setattr(launching, "launch", lambda *_, **__: None)
    with torch.profiler.profile() as profile:
        f(*(x.detach() for x in inputs_for(shapes)))
        differentiated(f, inputs_for(shapes))
    names = {event.key for event in profile.key_averages() if event.key.startswith("tilec::")}
    assert len(names) == 3 and all(x.startswith(f"tilec::{name}") for x in names)
    assert any(x.endswith("_backward") for x in names)


@long
def test_options_under_torch_compile_and_jax():
    def f(q, k, bias, w):
        options = {"window_size": (3, None), "softcap": 5.0, "v_scale": 0.5, "return_lse": True}
        out, lse = ops.attention(q, k, k, bias, 0.25, seed=3, causal="lower_right", **options)
        return ops.matmul(out, w, bias=lse[..., None], scale_a=2.0, out_dtype=q.dtype)

    inputs = inputs_for([(2, 5, 8), (1, 9, 8), (5, 9), (8, 3)])
    torch.compiler.reset()
    with ct.device("interpreter"):
        expected = [x.double() for x in differentiated(f, inputs)]
        compiled = torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_all_close(differentiated(compiled, inputs), expected)

        out, pull_back = jax.vjp(jax.jit(f), *(x.detach().numpy() for x in inputs))
        found = out, *pull_back(noise(*out.shape, dtype=torch.float32, seed=9).numpy())
        assert_all_close([torch.from_numpy(np.array(x)) for x in found], expected)

        drawn = torch.compile(
            lambda q: ops.attention(q, q, q, None, 0.5), fullgraph=True, backend="aot_eager"
        )
        assert not torch.equal(drawn(inputs[0]), drawn(inputs[0]))
