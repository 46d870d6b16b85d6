"""Every atom, with its operands lying either way round, on ragged arrays."""

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import Int, declined, matmul, run, run_matmul, whole_numbers

F16, BF16, E4M3, F64 = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float64
SUMS = {np.int8: np.int32, F64: F64}


@pytest.mark.parametrize("order", ["rr", "rc", "cr", "cc"])
@pytest.mark.parametrize(
    ("sm", "dtype", "instruction"),
    [
        (50, F16, "fma.rn.f32"),
        (70, F16, "m8n8k4.row.col.f32.f16"),
        (75, F16, "m16n8k8.row.col.f32.f16"),
        (80, BF16, "m16n8k16.row.col.f32.bf16"),
        (75, np.int8, "m8n8k16.row.col.s32.s8"),
        (80, np.int8, "m16n8k32.row.col.s32.s8"),
        (80, E4M3, "m16n8k16.row.col.f32.f16"),
        (80, F64, "m8n8k4.row.col.f64"),
        (89, E4M3, "m16n8k32.row.col.f32.e4m3"),
        (90, F16, "m64n64k16.f32.f16"),
        (90, E4M3, "m64n64k32.f32.e4m3"),
        (90, np.int8, "m64n64k32.s32.s8"),
        (120, F16, "m16n8k16.row.col.f32.f16"),
    ],
)
def test_atoms(sm, dtype, instruction, order):
    a, b = (
        whole_numbers(*shape, dtype=dtype)
        if way == "r"
        else whole_numbers(*shape[::-1], dtype=dtype).T
        for shape, way in zip([(80, 176), (176, 48)], order, strict=True)
    )
    options = {"sm": sm, "dtype": SUMS.get(dtype, np.float32)}
    compiled, _ = run_matmul(a, b, (64, 64, 32), **options)
    if sm == 90 and "wgmma" not in compiled.ptx:  # For so small a tile, mma.sync may be cheaper.
        kernel = matmul.replace_hints(
            schedule=["wgmma" in x for x in compiled.schedules].index(True)
        )
        compiled, _ = run_matmul(a, b, (64, 64, 32), kernel=kernel, **options)
    assert instruction in compiled.ptx
    turned = [text[18] for text in declined(compiled) if text.startswith("no direct read")]
    # Halves can be read either way round, and below sm_80 every operand passes through registers.
    free = "f16" in instruction or sm < 80
    assert turned == ([] if free else {"rr": ["B"], "rc": [], "cr": ["A", "B"], "cc": ["A"]}[order])
    if order == "rr":
        assert not compiled.assembly.notes


@pytest.mark.parametrize("sm", [70, 80, 90])
@pytest.mark.parametrize("tiles", [(1, 1, 1), (1, 64, 16), (64, 1, 16), (4, 4, 64), (64, 8, 2)])
def test_tiles_smaller_than_the_instruction(sm, tiles):
    run_matmul(whole_numbers(5, 64), whole_numbers(64, 3, seed=1), tiles, sm=sm)


@pytest.mark.parametrize("sm", [75, 80, 90, 120])
def test_bytes_at_half_depth_still_use_tensor_cores(sm):
    a, b = whole_numbers(70, 48, dtype=np.int8), abs(whole_numbers(48, 40, dtype=np.int8))
    compiled, _ = run_matmul(a, b.view(np.uint8), (64, 32, 16), sm=sm, dtype=np.int32)
    assert "m8n8k16.row.col.s32.s8.u8" in compiled.ptx and not compiled.assembly.notes


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("tiles", [(128, 128, 64), (64, 64, 32), (128, 32, 128), (16, 128, 64)])
def test_half_precision_products_read_with_no_bank_conflicts(sm, tiles):
    _, counters = run_matmul(whole_numbers(128, 256), whole_numbers(256, 128), tiles, sm=sm)
    *loop, _store = (counts for _, counts in sorted(counters.by_source_line.items()))
    assert loop and not any(counts.bank_conflicts for counts in loop)
    assert counters.sectors == counters.least_sectors


def test_mixed_bytes_need_no_newer_ptx():
    a, b = whole_numbers(64, 64, dtype=np.int8), abs(whole_numbers(64, 64, dtype=np.int8))
    compiled, _ = run_matmul(a, b.view(np.uint8), (64, 64, 32), sm=90, dtype=np.int32)
    assert "s32.s8.u8" in compiled.ptx and not compiled.assembly.notes


@pytest.mark.parametrize("names", ["e4m3.e5m2", "e5m2.e4m3"])
@pytest.mark.parametrize(
    ("sm", "instruction"),
    [(80, "f32.f16.f16"), (89, "row.col.f32.{}"), (90, "k32.f32.{}"), (100, "kind::f8f6f4")],
)
def test_the_two_8_bit_floats_mix(sm, instruction, names):
    first, second = (E4M3 if name == "e4m3" else ml_dtypes.float8_e5m2 for name in names.split("."))
    a, b = whole_numbers(128, 256, dtype=first), whole_numbers(64, 256, dtype=second, seed=1)
    compiled, _ = run_matmul(a, b.T, (128, 64, 128), sm=sm)
    assert instruction.format(names) in compiled.ptx and not compiled.assembly.notes


def test_float32_is_not_rounded_behind_the_authors_back():
    a = whole_numbers(32, 32, dtype=np.float32) + np.float32(2**-12)
    compiled, _ = run_matmul(a, whole_numbers(32, 32, dtype=np.float32), (32, 32, 32), sm=90)
    assert any("tfloat32" in text for text in declined(compiled))


@pytest.mark.parametrize("fast", [False, True])
def test_8_bit_sums_restart_unless_they_may_be_fast(fast):
    def k(a, out, FAST: Int):
        acc = ct.zeros((64, 64), ct.float32)
        for step in range(ct.cdiv(a.shape[1], 32)):
            x = ct.load(a, (0, step), (64, 32))
            acc = ct.mma(x, ct.transpose(x), acc, use_fast_acc=FAST)
        ct.store(out, (0, 0), acc)

    a, out = whole_numbers(64, 128, dtype=E4M3), whole_numbers(64, 64, dtype=np.float32)
    compiled, _ = run(k, a, out, fast)
    assert (out == a.astype(F64) @ a.astype(F64).T).all()
    assert ("add.rn.f32" in compiled.ptx) != fast


def test_the_check_of_a_step_leaves_wgmma_asynchronous():
    @ct.kernel
    def k(a, out, step):
        acc = ct.zeros((64, 64), ct.float32)
        for i in range(0, 4, step):
            if i == ct.bid(0) + 3:
                break
            acc = ct.mma(ct.load(a, (0, i), (64, 64)), ct.load(a, (i, 0), (64, 64)), acc)
        ct.store(out, (0, 0), acc)

    a, out = np.ones((256, 256), np.float16), np.zeros((64, 64), np.float32)
    with ct.device("sim:sm_90"):
        ct.launch(None, (1,), k, (a, out, 1))
        with pytest.raises(ct.TileRuntimeError, match="step of a loop is zero"):
            ct.launch(None, (1,), k, (a, out, 0))
        compiled = ct.compile(k, (a, out, 1))
    assert (out == 192).all() and "wgmma" in compiled.ptx and not compiled.assembly.notes


@pytest.mark.parametrize("sm", [89, 90, 100, 120])
def test_a_mixture_of_8_bit_floats(sm):
    @ct.kernel
    def k(a, b, out):
        left = ct.load(a, (0, 0), (64, 64)).astype(ct.float8_e4m3fn)
        right = ct.load(b, (0, 0), (64, 64)).astype(ct.float8_e5m2)
        ct.store(out, (0, 0), ct.mma(left, right, ct.zeros((64, 64), ct.float32)))

    a, b, out = np.random.default_rng(0).integers(-3, 4, (3, 64, 64)).astype(np.float32)
    with ct.device(f"sim:sm_{sm}"):
        ct.launch(None, (1,), k, (a, b, out))
    np.testing.assert_array_equal(out, a @ b)
