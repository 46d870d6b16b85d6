"""What the tests of graphs share. The oracle is always NumPy or eager torch."""

import numpy as np

import tilec
from tilec.graph import CudaKernelGenerator, trace


def noise(*shape, dtype=np.float32):
    return np.random.default_rng([7, *shape]).standard_normal(shape).astype(dtype)


def plan_for(function, *arrays, capability=(8, 0)):
    return CudaKernelGenerator(capability).compile(trace(function, *arrays))


def assert_same(found, wanted, tolerance=1e-5):
    """Equal in structure, shape and dtype. Floats may be off by a part of the largest value."""
    if isinstance(wanted, tuple | list):
        assert type(found) is type(wanted)
        for x, y in zip(found, wanted, strict=True):
            assert_same(x, y, tolerance)
        return
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(found, wanted)
    else:
        found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale)


def check(function, *arrays, device="interpreter", capability=(8, 0), tolerance=1e-5):
    """Run the function as a plan and in NumPy, and return the plan."""
    plan = plan_for(function, *arrays, capability=capability)
    with tilec.device(device), np.errstate(all="ignore"):
        assert_same(plan(*arrays), function(*arrays), tolerance)
    return plan


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def layer_norm(x, weight, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) * weight + bias
