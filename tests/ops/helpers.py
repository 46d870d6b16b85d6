"""PyTorch in float64 is the oracle of every operation."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tilec.ops import execute, tuner
from tilec.ops.plan import Builder

long = pytest.mark.long
TRACERS = [lambda f, x: make_fx(f)(x)]
if hasattr(torch.jit, "trace"):  # The newest releases have dropped it.
    TRACERS.append(torch.jit.trace)
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
    torch.float8_e4m3fn: 0.07,
    torch.float8_e5m2: 0.13,
}


def noise(*shape, dtype=torch.float16, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def apply(planner, arrays, **options):
    """All of a planner's results."""
    return execute.run(execute.library_of(arrays), planner, arrays, tuple(options.items()))


def takes_its_stored_choice(call):
    taken = []

    class Watched(Builder):
        def choose(self, candidates):
            taken.append(super().choose(candidates))
            return taken[-1]

    stored = tuner.stored_choice(call)
    call.planner(Watched(call, stored), *call.inputs, **dict(call.options))
    return stored in map(repr, taken)


def exact(*tensors):
    """Leaves in float64 with the same values."""
    return [None if x is None else x.double().detach().requires_grad_() for x in tensors]


def assert_close(found, expected, dtype=None, slack=1):
    """Within a rounding of each element, or of a typical one where terms have cancelled."""
    assert found.shape == expected.shape and found.dtype == (dtype or found.dtype)
    tolerance, expected = TOLERANCES[found.dtype] * slack, expected.detach()
    typical = expected.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num().item()
    floor = min(tolerance, 2e-2) * typical + max(
        torch.finfo(found.dtype).smallest_normal * tolerance, 1e-14
    )
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=floor, equal_nan=True)
