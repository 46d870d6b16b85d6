"""`mma_scaled` on the block-scaled instructions, and emulated where there are none."""

import re

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import run, run_matmul, whole_numbers

Int = ct.Constant[int]
long = pytest.mark.long
E8M0, E4M3, FP4 = ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
FORMATS = {"mxfp8": (E4M3, E8M0, 32), "mxfp4": (FP4, E8M0, 32), "nvfp4": (FP4, E4M3, 16)}


@ct.kernel
def scaled_matmul(a, of_a, b, of_b, out, TM: Int, TN: Int, TK: Int, BLOCK: Int):
    """Both operands are contiguous along K. As uint8 they hold two 4-bit floats to a byte."""

    def operand(x, k, rows):
        if x.dtype != ct.uint8:
            return ct.load(x, (0, k), (rows, TK))
        packed = ct.load(x, (0, k), (rows, TK // 2)).reshape((-1,))
        return ct.unpack_from_bytes(packed, ct.float4_e2m1fn).reshape((rows, TK))

    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(of_a.shape[1] * BLOCK, TK)):
        p, q = ct.load(of_a, (0, k), (TM, TK // BLOCK)), ct.load(of_b, (0, k), (TN, TK // BLOCK))
        acc = ct.mma_scaled(operand(a, k, TM), p, operand(b, k, TN).transpose(), q.transpose(), acc)
    ct.store(out, (0, 0), acc)


def multiply(name, sm, tiles=(128, 128, 128), *, packs=True, sign=1, steps=4, blocks=None):
    (dtype, scale_dtype, block), depth = FORMATS[name], int(steps * tiles[2])
    args, exact = [], []
    for seed, rows in enumerate(tiles[:2]):
        x = whole_numbers(rows, depth, dtype=dtype, seed=seed)
        scales = whole_numbers(rows, depth // block, dtype=scale_dtype)
        scales[...] = sign * 2.0 ** np.random.default_rng(seed).integers(-2, 3, scales.shape)
        exact.append(x.astype(np.float64) * scales.astype(np.float64).repeat(block, 1))
        if dtype is FP4 and packs:
            bits, x = x.view(np.uint8), whole_numbers(rows, depth // 2, dtype=np.uint8)
            x[...] = bits[:, ::2] | bits[:, 1::2] << 4
        args += [x, scales]
    out = whole_numbers(*tiles[:2], dtype=np.float32)
    compiled, _ = run(
        scaled_matmul.replace_hints(num_ctas=blocks), *args, out, *tiles, block, sm=sm, seed=1
    )
    np.testing.assert_array_equal(out, exact[0] @ exact[1].T)
    return compiled


@pytest.mark.parametrize("sm", [100, 120, *(pytest.param(sm, marks=long) for sm in (103, 121))])
@pytest.mark.parametrize(
    "name", ["nvfp4", *(pytest.param(x, marks=long) for x in ("mxfp4", "mxfp8"))]
)
def test_packed_operands_go_straight_to_the_instruction(name, sm):
    compiled = multiply(name, sm)
    assert ".block_scale" in compiled.ptx and "shfl.sync.bfly" not in compiled.ptx
    assert not compiled.assembly.notes and not compiled.assembly.spill_bytes


@long
@pytest.mark.parametrize("sm", [100, 120])
@pytest.mark.parametrize("tiles", [(128, 256, 256), (256, 128, 64)])
@pytest.mark.parametrize(("name", "packs"), [("mxfp8", True), ("mxfp4", True), ("nvfp4", False)])
def test_other_tiles(name, packs, tiles, sm):
    assert ".block_scale" in multiply(name, sm, tiles, packs=packs).ptx


@long
@pytest.mark.parametrize("sm", [80, 100, 120])
def test_scales_past_the_end_of_k_are_numbers_and_come_through_the_pipeline(sm):
    compiled = multiply("mxfp4", sm, (128, 128, 256), steps=2.5)
    assert "padding is not zero" not in compiled.report()


@long
@pytest.mark.parametrize("name", FORMATS)
def test_a_pair_of_blocks_shares_a_scaled_product(name):
    compiled = multiply(name, 100, (256, 128, 256), blocks=2)
    assert re.search(r"mma.cta_group::2\S*block_scale", compiled.ptx)
    assert not compiled.assembly.notes and not compiled.assembly.spill_bytes


def test_an_older_target_emulates_it():
    assert "applied in registers" in multiply("nvfp4", 80, (32, 32, 64), sign=-1).report()


def test_a_negative_scale_stops_the_instructions_that_have_no_sign():
    with pytest.raises(ct.TileRuntimeError, match="scale of mma_scaled is negative"):
        multiply("nvfp4", 120, (32, 32, 64), sign=-1)


def test_plain_8_bit_floats_take_the_faster_instruction():
    a, b = whole_numbers(64, 128, dtype=E4M3), whole_numbers(64, 128, dtype=E4M3).T
    assert ".block_scale" in run_matmul(a, b, (64, 64, 64), sm=120)[0].ptx
