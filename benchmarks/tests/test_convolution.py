"""The convolution meets its bars, and the Triton kernels beside it compute the right values."""

import math

import numpy as np
import pytest
import torch

from benchmarks.tests.test_peers import parameters
from tests.ops.convolution.oracle import example
from tests.ops.helpers import assert_close, long
from tests.peers import import_peer
from tilec.sim import run_ptx

import_peer("triton")

from benchmarks import convolution  # noqa: E402
from benchmarks.twins.calls import compile_call  # noqa: E402


@long
@pytest.mark.parametrize("sm", convolution.TARGETS)
@pytest.mark.parametrize("direction", convolution.DIRECTIONS)
def test_the_bars_are_met(direction, sm):
    assert not convolution.misses(*convolution.compare(direction, sm, *convolution.STAGES[2]))


@long
@pytest.mark.parametrize("direction", convolution.DIRECTIONS)
def test_every_triton_form_is_right(direction):
    arrays, expected = example((3, 64, 4, 4), (64, 64, 3, 3), torch.float16, True, padding=1)
    x, w, grad = (array.movedim(1, -1).numpy() for array in arrays)
    image, other, out, grid, right = {
        "forward": (x, w, np.empty_like(x), (1,), "forward"),
        "backward_data": (grad, w, np.empty_like(x), (1,), "data"),
        "backward_weight": (x, grad, np.empty(w.shape, np.float32), (1, 5), "weight"),
    }[direction]
    matrix = other.reshape(-1, 64) if right == "weight" else other.reshape(64, -1)
    tile = (64, 128, 32) if right == "weight" else (64, 64, 32)
    for _, call in convolution.triton_forms(direction, 90, image, matrix, out, tile):
        compiled = compile_call(call, 90, settings := {"num_warps": 4, "num_stages": 3})
        out.fill(math.nan)
        args, shared = parameters(call, settings, compiled.metadata), compiled.metadata.shared
        run_ptx(
            compiled.asm["ptx"],
            grid=grid,
            block=(128,),
            args=args,
            shared_bytes=shared,
            check=False,
        )
        assert_close(torch.from_numpy(out).half(), expected[right].movedim(1, -1))
