import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import tilec as ct
from tests.ops.convolution.oracle import check, torch_conv
from tests.ops.helpers import assert_close, long, noise
from tilec import ops, sim
from tilec.ops.convolution.directions import plan_conv, plan_conv_backward_data
from tilec.ops.convolution.pieces import count_cuts, split
from tilec.ops.convolution.problem import Axis, Problem
from tilec.ops.convolution.settings import Settings
from tilec.ops.execute import call_for
from tilec.ops.tiles import products


@pytest.mark.parametrize("own_input", [False, True])
def test_pieces_fit_and_hold_every_pair_once(own_input):
    sizes = itertools.product((1, 7, 10), (1, 3), (1, 2, 5), (1, 2), (0, 6), (4, 9), (30, 60, 200))
    for *values, limit in sizes:
        axis = Axis(*values)
        pairs = [
            (n, i, o)
            for n, o, f in itertools.product(range(3), range(axis.outputs), range(axis.taps))
            if 0 <= (i := o * axis.stride + f * axis.dilation - axis.before) < axis.size
        ]
        found, owned = [], []
        for piece in split(Problem(3, 2, 3, 2, (axis,)), 1, limit, own_input):
            (images, inputs), (_, outputs) = piece.inputs, piece.outputs
            assert len(images) * max(6 * len(inputs), 4 * len(outputs)) <= limit
            found += [x for x in pairs if x[0] in images and x[1] in inputs and x[2] in outputs]
            owned += itertools.product(images, inputs if own_input else outputs)
        assert sorted(found) == sorted(pairs)
        length = axis.size if own_input else axis.outputs
        assert owned == list(itertools.product(range(3), range(length)))


@pytest.mark.parametrize(
    ("max_bytes", "cuts"),
    [(2**31, (1, 1, 1)), (4000, (2, 1, 1)), (1000, (5, 2, 1)), (200, (5, 10, 4)), (8, (1, 1, 1))],
)
def test_the_batch_is_cut_first_and_then_the_image(max_bytes, cuts):
    problem = Problem(5, 1, 6, 6, (Axis(10, 3, before=1, after=1),) * 2)
    assert count_cuts(problem, 2, max_bytes, own_input=False) == cuts


@pytest.mark.parametrize("filters", [pytest.param(2, marks=long), 8], ids=["direct", "product"])
@pytest.mark.parametrize("device", ["interpreter", pytest.param("sim", marks=long)])
def test_both_splits_with_pieces_wholly_in_the_padding(filters, device):
    options = {"stride": (2, 1), "padding": [(9, 8), (1, 0)], "groups": 2}
    x_shape, w_shape = (2, 2 * filters, 7, 4), (2 * filters, filters, 3, 2)
    options["max_bytes"] = 2 * filters * 4 * 4 * 3  # Three rows.
    problem, _ = Settings(**options).problem(x_shape, w_shape)
    pieces = split(problem, 4, options["max_bytes"])
    assert len(pieces) > 2 and any(not piece.inputs[1] for piece in pieces)
    with ct.device(device):
        check(x_shape, w_shape, torch.float32, last=True, **options)


@pytest.fixture
def edge_blocks_only(monkeypatch):
    """The simulator runs only the first and last two blocks of each launch. Gives the grids."""
    grids, run_ptx = [], sim.run_ptx

    def run(ptx, *, grid, **launch):
        grids.append(grid)
        for first in (0, grid[0] - 2):
            moved, count = re.subn(
                r"mov.\w+\s+(%\w+), %ctaid.x;", rf"\g<0> add.s32 \1, \1, {first};", ptx
            )
            assert count
            counters = run_ptx(moved, grid=(2, 1, 1), **launch)
        return counters

    def a_block_for_each_tile(builder, product, choose=products.choose):
        return choose(builder, replace(product, shares=False))

    monkeypatch.setattr(products, "choose", a_block_for_each_tile)
    monkeypatch.setattr(sim, "run_ptx", run)
    return grids


# Untouched pages of these arrays take no memory, which is why the buffers are not poisoned.
@pytest.mark.parametrize("poisoned_buffers", [None])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "data"])
def test_an_image_past_two_gigabytes(edge_blocks_only, backward):
    rows, cols, channels, reach = 4200, 4096, 64, 128
    x, w = np.zeros((2, rows, cols, channels), np.float16), noise(channels, 3, 3, channels).numpy()
    assert x[0].nbytes > 2**31
    # Each image is cut once, so its blocks start at rows 0 and 2100, and end at 2099 and 4199.
    corners = [(n, r, 0) for n in (0, 1) for r in (0, 2100)]
    corners += [(n, r + 2099, cols - reach) for n, r, _ in corners]

    def around(n, row, col):
        return n, slice(max(row - 1, 0), row + 2), slice(max(col - 1, 0), col + reach + 1)

    for seed, corner in enumerate(corners):
        x[around(*corner)] = noise(*x[around(*corner)].shape, seed=seed).numpy()
    with ct.device("sim:sm_90", check=False):
        options = {"padding": 1, "layout": "NHWC"}
        y = (
            ops.conv_backward_data(x, w, x.shape, **options)
            if backward
            else ops.conv(x, w, **options)
        )
    assert len(edge_blocks_only) == 4

    weights = torch.from_numpy(w).double().movedim(-1, 1)
    weights = weights.transpose(0, 1).flip(2, 3) if backward else weights
    for n, row, col in corners:
        window = torch.from_numpy(x[around(n, row, col)]).double().movedim(-1, 0)
        expected = torch_conv(window[None], weights, padding=1)[0, :, min(row, 1), min(col, 1) :]
        assert_close(torch.from_numpy(y[n, row, col : col + reach]), expected[:, :reach].T)


@pytest.mark.parametrize("filters", [2, 8], ids=["direct", "product"])
@pytest.mark.parametrize("gap", [2**30, pytest.param(2**31 + 16, marks=long)])
def test_offsets_of_64_bits_where_no_cut_helps(filters, gap):
    """The channels of one position span over 2 GB. The larger gap does not even fit an int32."""
    memory = torch.from_numpy(np.zeros(2 * gap + 64, np.uint8)).view(torch.float8_e4m3fn)
    x = memory.as_strided((1, 3 - (gap > 2**30), 6, 6), (0, gap, 6, 1))
    x.copy_(noise(*x.shape, dtype=x.dtype))
    w, grad = (
        noise(filters, x.shape[1], 3, 3, dtype=x.dtype),
        noise(1, filters, 4, 4, dtype=x.dtype),
    )
    expected = torch_conv(x.double(), w.double())
    expected_dw = torch.nn.grad.conv2d_weight(x.double(), w.shape, grad.double())
    with ct.device("sim:sm_90", check=False):
        assert_close(ops.conv(x, w, max_bytes=1), expected)
        assert_close(ops.conv(x, w, reference=True), expected)
        assert_close(ops.conv_backward_weight(x, grad, w.shape, max_bytes=1), expected_dw)


def test_strided_backward_data_multiplies_no_inserted_zeros():
    grad, w, settings = noise(1, 32, 8, 8), noise(32, 32, 3, 3), Settings(stride=2, padding=1)
    call = call_for(
        plan_conv_backward_data, (grad, w), input_shape=(1, 32, 16, 16), settings=settings
    )
    launches = [x.args for x in call.plan().launches if x.kernel.__name__ == "correlate"]
    # As many products as the forward direction has: 9 taps for each of 64 outputs.
    assert (
        sum(math.prod(window.taps) * y.size // 32 for _, _, _, y, window, *_ in launches) == 9 * 64
    )


def test_no_buffer_holds_the_unfolded_input():
    x, w = noise(2, 9, 9, 32), noise(32, 3, 3, 32)
    plan = call_for(plan_conv, (x, w), settings=Settings(layout="NHWC")).plan()
    assert plan.allocations == plan.outputs and len(plan.launches) == 1
