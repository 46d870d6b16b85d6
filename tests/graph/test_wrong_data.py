"""Wrong masks, group sizes and shapes get a clear error, and no access outside an array.

The simulator stops at any such access, so an assertion that it reaches shows that there was none.
"""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex

import tilec
from tests.graph.helpers import noise, plan_for
from tilec import graph

long = pytest.mark.long


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (np.ones((5, 6), bool), "a bias of floats, not bool"),
        (noise(5, 4), r"a bias of shape \(5, 4\) to \(2, 5, 6\) scores"),
        (noise(3, 2, 5, 6), r"a bias of shape \(3, 2, 5, 6\)"),
    ],
)
def test_a_wrong_mask_in_a_trace(bias, message):
    with pytest.raises(tilec.TileTypeError, match=message):
        plan_for(lambda q, k: graph.attention(q, k, k, bias=bias), noise(2, 5, 8), noise(2, 6, 8))


@long
def test_a_mask_that_fitted_an_earlier_length(compile_strictly):
    compiled = compile_strictly(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask), True)
    compiled(torch.randn(1, 2, 6, 8), torch.ones(6, 6, dtype=torch.bool))
    with pytest.raises(RuntimeError, match=r"size|shape"):
        compiled(torch.randn(1, 2, 7, 8), torch.ones(6, 6, dtype=torch.bool))


@long
def test_fewer_values_than_keys(compile_strictly):
    compiled = compile_strictly(lambda *xs: F.scaled_dot_product_attention(*xs))
    with pytest.raises(RuntimeError, match="attention cannot match the shapes"):
        compiled(*(torch.randn(1, 2, n, 8) for n in (5, 6, 4)))


def block_mask(lengths, listed):
    tables = (torch.tensor([[x]], dtype=torch.int32) for x in (lengths, listed))
    return flex.BlockMask.from_kv_blocks(
        *tables, BLOCK_SIZE=16, seq_lengths=(32, 32), compute_q_blocks=False
    )


@long
def test_a_wrong_block_mask(compile_strictly):
    compiled = compile_strictly(
        lambda q, mask: flex.flex_attention(q, q, q, block_mask=mask), False
    )
    q = torch.randn(1, 1, 32, 16)
    wrong = [
        ([1, 3], [[0, 1], [0, 1]], "counts blocks that it does not list"),
        ([-1, 2], [[0, 1], [0, 1]], "counts blocks that it does not list"),
        ([1, 2], [[0, 1], [0, 2]], "lists a block outside the keys"),
        ([1, 2], [[-1, 1], [0, 1]], "lists a block outside the keys"),
    ]
    with tilec.device("sim:sm_80"):
        found = compiled(q, block_mask([1, 2], [[0, 99], [1, 0]]))  # The 99 is not counted.
        for lengths, listed, message in wrong:
            with pytest.raises(tilec.TileRuntimeError, match=message):
                compiled(q, block_mask(lengths, listed))
    blocks = torch.arange(32) // 16
    wanted = F.scaled_dot_product_attention(q, q, q, blocks <= blocks[:, None])
    torch.testing.assert_close(found, wanted)
    with pytest.raises(RuntimeError, match="rows of blocks number"):
        compiled(q, block_mask([1], [[0, 1]]))


@pytest.mark.parametrize(
    ("ragged", "device"),
    [
        ("rows", "interpreter"),
        pytest.param("rows", "sim:sm_90", marks=long),
        pytest.param("sum", "sim:sm_80", marks=long),
    ],
)
def test_wrong_ends_of_groups(compile_strictly, ragged, device):
    compiled = compile_strictly(lambda a, b, ends: torch._grouped_mm(a, b, ends))
    a, b = torch.ones(16, 16).bfloat16(), torch.ones(3, 16, 16).bfloat16()
    b = b if ragged == "rows" else b[0]
    with tilec.device(device):
        assert compiled(a, b, torch.tensor([0, 8, 16], dtype=torch.int32)).sum() == 16**3
        for ends in ([8, 4, 16], [-4, 8, 16], [4, 8, 17], [2**31 - 1] * 3, [4, -(2**31), 16]):
            with pytest.raises(tilec.TileRuntimeError, match="ends of the groups must not fall"):
                compiled(a, b, torch.tensor(ends, dtype=torch.int32))


@long
def test_the_wrong_end_of_a_single_group(compile_strictly):
    compiled = compile_strictly(lambda a, ends: torch._grouped_mm(a, a[None], ends[1:]))
    a = torch.ones(16, 16).bfloat16()
    assert (compiled(a, torch.tensor([99, 16], dtype=torch.int32)) == 16).all()
    with pytest.raises(tilec.TileRuntimeError, match="ends of the groups"):
        compiled(a, torch.tensor([0, 17], dtype=torch.int32))


@long
def test_a_histogram_cannot_take_its_range_from_nan(compile_strictly):
    with pytest.raises(tilec.TileRuntimeError, match="histc needs finite elements"):
        compile_strictly(lambda x: torch.histc(x, 3))(torch.tensor([1, math.nan, 2]))
