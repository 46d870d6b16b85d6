"""Both frameworks pass None for an array, and differentiate with it and without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tilec as ct
from tilec.jax import OutputPlaceholder, cutile_call, jax_kernel
from tilec.torch import torch_kernel


@ct.kernel
def gated(x, gate: ct.Array | None, out, bias=None, factor=2.0):
    values = ct.load(x, 0, 4) * factor
    if gate is not None:
        values *= ct.load(gate, 0, 4)
    ct.store(out, 0, values if bias is None else values + ct.load(bias, 0, 4))


@ct.kernel
def gated_backward(x, gate, out, bias, factor, grad_out, grad_x, grad_gate, grad_bias):
    grad = ct.load(grad_out, 0, 4)
    ct.store(grad_x, 0, grad * factor * (1 if gate is None else ct.load(gate, 0, 4)))
    if gate is not None:
        ct.store(grad_gate, 0, grad * factor * ct.load(x, 0, 4))
    if bias is not None:
        ct.store(grad_bias, 0, grad)


def plain(x, gate, bias=None):
    return (x * 2 * (1 if gate is None else gate) + (0 if bias is None else bias),)


def in_torch(function, arrays):
    args = [x if x is None else torch.tensor(x, requires_grad=True) for x in arrays]
    (out,) = function(*args)
    gradients = torch.autograd.grad((out**2).sum(), [x for x in args if x is not None])
    return [out.detach(), *gradients]


def in_jax(function, arrays):
    gradients = jax.jit(jax.grad(lambda args: (function(*args)[0] ** 2).sum()))(arrays)
    return [function(*arrays)[0], *jax.tree.leaves(gradients)]


X, GATE, BIAS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("backward", [None, gated_backward])
@pytest.mark.parametrize(("wrap", "run"), [(torch_kernel, in_torch), (jax_kernel, in_jax)])
def test_values_and_gradients(wrap, run, backward):
    function = wrap(gated, launch_dims=1, backward=backward)
    for arrays in (X, None), (X, None, BIAS), (X, GATE, None):
        with ct.device("interpreter"):
            np.testing.assert_array_equal(run(function, arrays), in_torch(plain, arrays))


def test_cutile_call_applies_defaults():
    with ct.device("interpreter"):
        out = cutile_call((1,), gated, (jnp.asarray(X), None, OutputPlaceholder(4, X.dtype)))
    assert (out == 2 * X).all()


def test_both_stay_in_a_graph():
    op = torch_kernel(gated, launch_dims=1)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice(x):
        ct.launch(None, (1,), gated, (x, None, out := torch.empty_like(x)))
        return op(out, None, x)[0]

    with ct.device("interpreter"):
        assert twice(torch.from_numpy(X)).tolist() == (5 * X).tolist()
