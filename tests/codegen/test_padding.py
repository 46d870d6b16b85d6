"""Tiles whose extents are no powers of two: the padding is never seen, and is not paid for."""

import math
import re

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import Int, declined, matmul, run, run_matmul, whole_numbers
from tests.workloads import attention, attention_reference, blank

long = pytest.mark.long


def multiply_adds(counters):
    """Those that the tensor cores did. Each of its four warps counts a `wgmma`."""
    shapes = (
        (re.search(r"mma.*\.m(\d+)n(\d+)k(\d+)", op), n) for op, n in counters.by_opcode.items()
    )
    sizes = ((math.prod(map(int, x.groups())), n, "wgmma" in x.string) for x, n in shapes if x)
    return sum(size * n // (4 if is_shared else 1) for size, n, is_shared in sizes)


def widths(counters):
    """Of the accesses to global memory that threads make themselves."""
    found = (op for op in counters.by_opcode if re.match(r"(ld|st)\.global|cp\.async\.c[ag]", op))
    return {128 if re.search(r"\.v4\.[bf]32|\.cg\.", op) else op for op in found}


@pytest.mark.parametrize(
    ("sm", "tiles"),
    [
        (90, (128, 192, 64)),
        (90, (96, 128, 48)),
        (90, (48, 80, 96)),
        (80, (80, 80, 80)),
        *(
            pytest.param(sm, tiles, marks=long)
            for sm in (75, 80, 90, 120)
            for tiles in [
                (192, 128, 32),
                (96, 96, 96),
                (64, 272, 64),
                (16, 48, 192),
                (160, 160, 32),
            ]
        ),
    ],
    ids=str,
)
def test_products_of_multiples_of_16_do_no_more_work_than_they_must(sm, tiles):
    m, n, k = tiles
    a, b = whole_numbers(m, 2 * k), whole_numbers(2 * k, 2 * n, seed=1)
    _, counters = run_matmul(a, b, tiles, sm=sm, may_split=True)
    assert multiply_adds(counters) == m * 2 * n * 2 * k
    assert widths(counters) <= {128}


def test_128_by_192_is_one_instruction_fed_by_tma():
    a, b = blank(4096, 4096), blank(4096, 3840)
    for right in (b, blank(3840, 4096).T):
        args = a, right, blank(4096, 3840, dtype=np.float32), 128, 192, 64
        compiled = ct.compile(matmul, args, "sm_90")
        assert set(re.findall(r"wgmma\S*\.(m\d+n\d+)", compiled.ptx)) == {"m64n192"}
        assert f"[%r0], {(128 + 192) * 64 * 2};" in re.sub(r"%r\d+", "%r0", compiled.ptx)
        assert not [text for text in declined(compiled) if "TMA store" not in text]
    assert not compiled.assembly.notes and not compiled.assembly.spill_bytes


@pytest.mark.parametrize("sm", [50, 90, *(pytest.param(sm, marks=long) for sm in (75, 80, 100))])
@pytest.mark.parametrize("tiles", [(64, 24, 40), pytest.param((5, 7, 3), marks=long)], ids=str)
@pytest.mark.parametrize("computed", [False, True])
def test_nan_beside_an_operand_stays_out_of_a_product(sm, tiles, computed):
    def kernel(a, b, out, M: Int, N: Int, K: Int):
        x, y = ct.load(a, (0, 0), (M, K)), ct.load(b, (0, 0), (K, N))
        if computed:  # These are NaN where zeros were loaded.
            x, y = x * x / x, y * y / y
        ct.store(out, (0, 0), ct.mma(x, y, ct.zeros((M, N), ct.float32)))

    m, n, k = tiles
    a, b, out = whole_numbers(64, 64), whole_numbers(64, 64), whole_numbers(64, 64, dtype="f4")
    a[:], b[:], out[:] = np.nan, np.nan, 7
    a[:m, :k], b[:k, :n] = abs(whole_numbers(m, k)) + 1, abs(whole_numbers(k, n, seed=1)) + 1
    run(kernel, a, b, out, *tiles, sm=sm)
    expected = np.full_like(out, 7)
    expected[:m, :n] = a[:m, :k].astype(float) @ b[:k, :n]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("sm", "head"),
    [
        (90, 80),
        *(pytest.param(sm, d, marks=long) for sm in (80, 90, 100, 120) for d in (72, 96, 192)),
    ],
)
def test_attention_with_an_uneven_head(sm, head):
    q, k, v, out = (blank(1, 192, head) for _ in range(4))
    for seed, x in enumerate((q, k, v)):
        x[...] = np.random.default_rng(seed).standard_normal(x.shape)
    compiled, _ = run(attention, q, k, v, out, head**-0.5, 64, 64, head, sm=sm, grid=(3, 1))
    expected = attention_reference(*(x.astype(float) for x in (q, k, v)), head**-0.5)
    np.testing.assert_allclose(out, expected, atol=3e-3)
    assert not compiled.assembly.notes


def test_a_row_of_768_takes_three_quarters_of_the_work_of_1024():
    def kernel(x, out, N: Int):
        row = ct.load(x, (ct.bid(0), 0), (1, N)).astype(ct.float32)
        ct.store(out, (ct.bid(0), 0), (row * ct.rsqrt(ct.sum(row * row))).astype(out.dtype))

    counts = {}
    for n in (768, 1024):
        x, out = whole_numbers(2, n), whole_numbers(2, n)
        _, counters = run(kernel, x, out, n, sm=80, grid=(2,))
        np.testing.assert_allclose(out, x / np.linalg.norm(x.astype(float), axis=1)[:, None], 1e-3)
        assert widths(counters) == {128}
        counts[n] = counters.instructions
    assert counts[768] <= 0.85 * counts[1024]


@pytest.mark.parametrize(("start", "opcode"), [(48, "ld.shared.v4"), (46, "ld.shared.v2")])
def test_a_slice_moves_in_vectors(start, opcode):
    def kernel(x, out, START: Int):
        ct.store(out, (0, 0), ct.load(x, (0, 0), (24, 96))[:, START : START + 48])

    x, out = whole_numbers(24, 96, dtype="f4"), whole_numbers(24, 48, dtype="f4")
    _, counters = run(kernel, x, out, start)
    np.testing.assert_array_equal(out, x[:, start : start + 48])
    assert counters.count(opcode) == counters.count("ld.shared") > 0


def test_unchecked_accesses_stay_inside_an_array_that_the_tiles_just_cover():
    def kernel(x, out):
        tile = ct.load(x, (ct.bid(0), 1), (3, 12), check_bounds=False)
        at = 3 * ct.bid(0) + ct.arange(3, dtype=ct.int32)[:, None], ct.arange(12, dtype=ct.int32)
        tile += ct.gather(x, at, check_bounds=False)
        ct.store(out, (ct.bid(0), 0), tile, check_bounds=False)

    x, out = whole_numbers(6, 24, dtype="f4"), whole_numbers(6, 12, dtype="f4")
    run(kernel, x, out, grid=(2,))
    np.testing.assert_array_equal(out, x[:, :12] + x[:, 12:])


def test_a_far_index_does_not_come_back_into_a_huge_array():
    def kernel(x, out, index):
        ct.store(out, 0, ct.load(x, index, 6, padding_mode=ct.PaddingMode.ZERO))

    x = np.broadcast_to(np.int8(1), (2**31 - 1,))
    for index, inside in ((2**31 // 6, 1), (2**31 // 6 + 1, 0), (2**31 - 1, 0), (-1, 0)):
        run(kernel, x, out := np.full(6, 9, np.int8), index)
        assert list(out) == [1] * inside + [0] * (6 - inside)
