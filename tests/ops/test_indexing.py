"""`gather_nd` and `scatter_nd`, against a loop over the indices and against PyTorch and JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tilec as ct
from tests.ops.helpers import assert_close, exact, long
from tilec.ops import gather_nd, scatter_nd

COMBINE = {
    "assign": lambda old, new: new,
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
MODES = pytest.mark.parametrize("mode", COMBINE)
# The data's shape, the batch of indices, and the length of an index.
SHAPES = [
    ((5, 3), (12,), 1),
    ((3, 4), (2, 9), 2),
    ((4, 3), (0,), 1),
    pytest.param((3, 2, 1100), (7,), 2, marks=long),
    pytest.param((40,), (1500,), 1, marks=long),
    pytest.param((2, 3), (3,), 0, marks=long),
    pytest.param((4, 2), (), 1, marks=long),
    pytest.param((0, 2), (3,), 1, marks=long),
    pytest.param((3, 0), (3,), 1, marks=long),
]


def example(shape, batch, depth, dtype=np.float32, stray=True):
    """Small whole numbers, so that there are ties and zeros, and any order gives one result."""
    rng, reach = np.random.default_rng(0), np.array(shape[:depth], int) + stray
    indices = rng.integers(-reach, reach, (*batch, depth))
    data, values = (rng.integers(-1, 3, s).astype(dtype) for s in (shape, batch + shape[depth:]))
    return data, indices, values


def places(data, indices):
    for entry in np.ndindex(indices.shape[:-1]):
        if all(-n <= i < n for i, n in zip(indices[entry], data.shape, strict=False)):
            yield entry, tuple(indices[entry])


def looped(data, indices, values, mode):
    out = data.copy()
    for entry, place in places(data, indices):
        out[place] = COMBINE[mode](out[place], values[entry])
    return out


@pytest.mark.parametrize(("shape", "batch", "depth"), SHAPES)
def test_values(shape, batch, depth):
    data, indices, values = example(shape, batch, depth)
    expected = np.zeros_like(values)
    for entry, place in places(data, indices):
        expected[entry] = data[place]
    np.testing.assert_array_equal(gather_nd(data, indices), expected, strict=True)
    for mode in COMBINE:
        found = scatter_nd(np.asfortranarray(data), indices, values, mode)
        np.testing.assert_array_equal(found, looped(data, indices, values, mode), strict=True)


@pytest.mark.parametrize(
    ("dtype", "sm"),
    [
        (np.float16, 80),
        (np.int8, 50),
        pytest.param(np.float64, 50, marks=long),
        *(pytest.param(x, 90, marks=long) for x in (np.bool_, np.uint16, np.uint32, np.int64)),
    ],
)
def test_dtypes(dtype, sm):
    data, indices, values = example((5, 3), (12,), 1, dtype)
    with ct.device(f"sim:sm_{sm}"):
        for mode in COMBINE:
            found = scatter_nd(data, indices.astype(np.int16), values, mode)
            np.testing.assert_array_equal(found, looped(data, indices, values, mode), strict=True)


@MODES
def test_unique_indices_need_no_atomics(mode, monkeypatch):
    data, _, values = example((5, 3), (3,), 1)
    indices, texts, launch = np.array([[3], [-1], [0]]), [], ct.launch
    values[0, 0] = np.nan

    def spy(stream, grid, kernel, args, **_):
        texts.append(ct.compile(kernel, args, arch="sm_90").ptx)
        launch(stream, grid, kernel, args)

    monkeypatch.setattr("tilec.runtime.launching.launch", spy)
    found = scatter_nd(data, indices, values, mode, unique_indices=True)
    np.testing.assert_array_equal(found, looped(data, indices, values, mode))
    assert texts and not any(word in text for text in texts for word in ("atom.", "\tred."))


def with_jax(data, indices, values, mode):
    place = data.at[tuple(jnp.moveaxis(indices, -1, 0))]
    return getattr(place, mode.replace("assign", "set"))(values, mode="drop")


@pytest.mark.parametrize("mode", ["assign", "add", "min", "max"])
@pytest.mark.parametrize(("shape", "batch", "depth"), SHAPES[:5])
def test_gradients_agree_with_jax(shape, batch, depth, mode):
    data, indices, values = map(jnp.asarray, example(shape, batch, depth))
    weights = (jnp.arange(data.size) % 7 + 1.0).reshape(shape)

    def run(scatter):
        out, pull_back = jax.vjp(lambda d, v: scatter(d, indices, v, mode), data, values)
        return out, *pull_back(weights)

    pairs = zip(jax.jit(lambda: run(scatter_nd))(), jax.jit(lambda: run(with_jax))(), strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=long)])
@pytest.mark.parametrize(("shape", "batch", "depth"), SHAPES[:5])
def test_gradients_of_gather_and_mul_agree_with_torch(shape, batch, depth, dtype):
    data, indices, values = map(torch.from_numpy, example(shape, batch, depth, stray=False))
    data, values = (x.to(dtype).requires_grad_() for x in (data, values))
    wide_data, wide_values = exact(data, values)
    place, width = tuple(indices.movedim(-1, 0)), math.prod(shape[depth:])
    rows = torch.arange(math.prod(shape[:depth])).view(shape[:depth])[place].reshape(-1, 1)
    product = wide_data.view(-1, width).scatter_reduce(
        0, rows.expand(-1, width), wide_values.view(-1, width), "prod"
    )
    for found, expected, count in [
        (gather_nd(data, indices), wide_data[place], 1),
        (scatter_nd(data, indices, values, "mul"), product.view(shape), 2),
    ]:
        weights = (torch.arange(found.numel()) % 5 + 1).view(found.shape)
        ours = torch.autograd.grad(found, (data, values)[:count], weights.to(dtype))
        theirs = torch.autograd.grad(expected, (wide_data, wide_values)[:count], weights.double())
        for a, b in zip((found, *ours), (expected, *theirs), strict=True):
            assert_close(a, b, dtype)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_nan_wins_and_gives_no_gradient(mode):
    data = torch.tensor([math.nan, 1, math.nan, 4], requires_grad=True)
    values = torch.tensor([5, math.nan, 7, 4, 4], requires_grad=True)
    out = scatter_nd(data, torch.tensor([[0], [1], [1], [3], [3]]), values, mode)
    out.backward(torch.full((4,), 3.0))
    assert out.isnan().tolist() == [True, True, True, False]
    assert (data.grad.tolist(), values.grad.tolist()) == ([0, 0, 3, 1], [0, 0, 0, 1, 1])


def test_a_product_that_overflows_still_has_finite_gradients():
    data, values = torch.ones(1), torch.full((2,), 2.0**100, requires_grad=True)
    scatter_nd(data, torch.zeros(2, 1, dtype=torch.int32), values, "mul").backward()
    assert values.grad.tolist() == [2.0**100] * 2


def test_checked_indices():
    data, inside, outside = np.arange(3.0), np.array([[-3], [2]]), np.array([[1], [3]])
    assert gather_nd(data, inside, checked=True).tolist() == [0, 2]
    with pytest.raises(ct.TileRuntimeError, match="out of range"):
        gather_nd(data, outside, checked=True)
    with pytest.raises(ct.TileRuntimeError, match="out of range"):
        scatter_nd(data, outside, data[:2], checked=True)


@pytest.mark.parametrize(
    ("indices", "values", "mode", "message"),
    [
        (np.zeros((2, 3), int), np.zeros(2), "add", "at most one entry for each axis"),
        (np.zeros((2, 1)), np.zeros((2, 4)), "add", "indices is float64"),
        (np.zeros((2, 1), int), np.zeros((2, 3)), "add", r"values of shape \(2, 4\)"),
        (np.zeros((2, 1), int), np.zeros((2, 4), np.float32), "add", "one dtype"),
        (np.zeros((2, 1), int), np.zeros((2, 4)), "mean", "reduce must be one of"),
    ],
)
def test_bad_arguments(indices, values, mode, message):
    with pytest.raises(ct.TileArgumentError, match=message):
        scatter_nd(np.zeros((3, 4)), indices, values, mode)
