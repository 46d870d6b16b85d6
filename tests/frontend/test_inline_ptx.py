import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.autodiff.harness import Problem
from tests.frontend.helpers import BOOL, check, define, ir_of, kernel_text, sample
from tilec.ir import serialise
from tilec.runtime import ptxas

U8, U32, F16, F32 = map(np.dtype, ("u1", "u4", "f2", "f4"))


@pytest.fixture(autouse=True)
def simulator():
    with ct.device("sim:sm_90"):
        yield


def apply(x, out, text: ct.Constant):
    ct.store(out, 0, ct.inline_ptx(text, out.dtype, ct.load(x, 0, 64)))


LINE = apply.__code__.co_firstlineno + 1


def launch(text, x, dtype=None):
    ct.launch(None, (1,), ct.kernel(apply), (x, out := np.zeros(64, dtype or x.dtype), text))
    return out


@pytest.mark.parametrize("sm", [50, 90])
def test_each_kind_of_register(sm):
    text = """
        mul.wide.u32 %0, %4, %5;
        setp.lt.xor.f64 %1, %7, 0d0000000000000000, %6;
        add.u16 %2, %8, 200;
        cvt.rn.f16.u32 %3, %9;
    """

    def function(x, y, flag, wide, byte):
        made = ct.uint64, ct.bool_, ct.uint8, ct.float16
        return ct.inline_ptx(text, made, x, y, flag, wide, byte, 7)

    x, y = sample(U32, (8, 32)), sample(U32, 32, 1)
    flag, wide, byte = (sample(np.dtype(dtype), (8, 32), 2) for dtype in (BOOL, "f8", U8))
    expected = [x.astype("u8") * y, (wide < 0) ^ flag, byte + 200, np.full((8, 32), 7, F16)]
    with ct.device(f"sim:sm_{sm}"):
        check(function, [x, y, flag, wide, byte], expected)


@pytest.mark.parametrize("shape", [(4,), (3, 12), (16, 128)])
def test_groups_are_neighbours_along_the_last_axis(shape):
    def function(byte, x):
        text = """prmt.b32 %0, %5, 0, 0x0123; dp4a.u32.u32 %1, %5, 0x01010101, 0;
            mov.b32 %2, %1; mov.b32 %3, %1; mov.b32 %4, %1;"""
        turned, sums = ct.inline_ptx(text, (ct.uint8, ct.int32), byte, pack=4)
        return turned, sums, ct.inline_ptx("cvt.rn.f16x2.f32 %0, %2, %1;", ct.float16, x, pack=2)

    byte, x = sample(U8, shape), sample(F32, shape)
    groups = byte.reshape(-1, 4)
    sums = groups.sum(1, dtype=np.int32).repeat(4)
    check(function, [byte, x], [groups[:, ::-1].reshape(shape), sums.reshape(shape), x.astype(F16)])


def test_packed_elements_stay_in_their_words_and_results_share_their_code():
    @ct.kernel(num_worker_warps=4)
    def kernel(x, y):
        text = "tanh.approx.f16x2 %0, %2; neg.f16x2 %1, %0;"
        a, b = ct.inline_ptx(text, (x.dtype, x.dtype), ct.load(x, 0, 1024), pack=2)
        ct.store(x, 0, a)
        ct.store(y, 0, b)

    ptx = ct.compile(kernel, (np.zeros(1024, F16), np.zeros(1024, F16)), arch="sm_80").ptx
    code = ptxas.disassemble(ptxas.assemble(ptx, "sm_80").cubin)
    assert ptx.count("tanh") == 4 and "shfl" not in ptx and "mov.b32 \t{" not in ptx
    assert "LDS" not in code and code.count("LDG") == 1


def test_4_bit_floats_there_and_back():
    def function(x):
        text = """.reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %3, %2;
            cvt.rn.f16x2.e2m1x2 %0, t; mov.b16 %1, {t, t};"""
        return ct.inline_ptx(text, (ct.float16, ct.uint8), x, pack=2)

    x = np.array([0.25, 0.75, -2.5, 5.1, np.inf, -9, np.nan, -0.0], F32)
    rounded = np.array([0, 1, -2, 6, 6, -6, 6, -0.0], F16)
    with ct.device("sim:sm_100"):
        check(function, [x], [rounded, np.array([0x20, 0x7C, 0xF7, 0x87], U8).repeat(2)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lop3.b32 %0, %1, ~(1 << 4), 010, (0xF0 & 0xCC) | 0xAA;", lambda x: x & ~16 | 8),
        ("dp2a.hi.s32.s32 %0, %1, 0x02FF0000, 5;", lambda x: 5 - x + 2 * (x >> 16)),
        ("cvt.pack.sat.u8.s32.b32 %0, %1, 999, 7;", lambda x: 0x700FF | x.clip(0, 255) << 8),
        ("cvt.pack.sat.s16.s32 %0, -99999, %1;", lambda x: -(2**31) | x & 0xFFFF),
    ],
)
def test_forms_that_only_people_write(text, expected):
    x = np.arange(-320, 320, 10, dtype=np.int32)
    np.testing.assert_array_equal(launch(text, x), expected(x))


EUCLID = """
    .reg .pred %p<2>; .reg .b32 %r1, $rest;  // "quoted" \\ $0 ${1} {} %9 ret; é
    mov.u32 %0, 360; /* a } and a \" */
$again:
    setp.eq.u32 %%p1, %1, 0;
    @%p1 bra done;
    { .reg .b32 %r2; rem.u32 %r2, %0, %1; mov.b32 $rest, %r2; }
    mov.b32 %0, %1; mov.b32 %1, $rest;
    bra $again;
done:
"""


def test_names_and_labels_belong_to_each_copy_and_inputs_survive():
    def function(x):
        total = x
        for _ in range(x.shape[0] // 64):
            total = ct.inline_ptx(EUCLID, ct.uint32, total) + total
        return total, ct.inline_ptx(EUCLID, ct.uint32, ct.uint32(48))[None]

    total = x = sample(U32, 128) % 1000
    for _ in range(2):
        total = total + np.gcd(total, 360)
    check(function, [x], [total, np.uint32(24)])


def test_it_may_combine_the_elements_of_a_reduction():
    def least(a, b):
        return ct.inline_ptx("min.u32 %0, %1, %2;", ct.uint32, a, b)

    x = sample(U32, (4, 64))
    check(lambda x: (ct.reduce(x, 1, least, 2**32 - 1),), [x], [x.min(1)])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ld.global.u32 %0, [%1];", "has ld"),
        ("mov.b32 %0, %1; bar.sync 0;", "has bar"),
        ("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;", "has shfl"),
        ("mov.b32 %0, %1; ret;", "has ret"),
        ("mov.b32 %0, %1 \n ret;", "uses ret"),
        ("mov.b32 %0, %1; bra $L__BB0_1;", r"uses \$L__BB0_1"),
        ("{ inner: mov.b32 %0, %1; } bra inner;", "uses inner"),
        ("mov.b32 %0, %%laneid;", "uses %laneid"),
        ("mov.b32 %0, %r1;", "uses %r1"),
        ("mov.b32 %0, %r1; .reg .b32 %r1;", "before it declares"),
        ("{ .reg .b32 t; } mov.b32 %0, t;", "uses t"),
        ("addc.u32 %0, %1, 0;", "carry"),
        ("mov.b32 %0, %1; } {", "never opened"),
        ("{ mov.b32 %0, %1;", "never closes"),
        ("mov.b32 %0, %1 } { ;", "unmatched"),
        (".shared .b32 s; mov.b32 %0, %1;", "directive"),
        ("mov.b32 %0, %1; /* ", "never ends"),
        ("mov.b32 %0, %1", "end each statement"),
        ("mov.b32 %0, %2;", "%0 to %1"),
        ("mov.b32 $0, $1;", r"uses \$0"),
        ("mov.b32 %1, %0;", "never writes"),
        ("", "never writes"),
        ('mov.b32 %0, "1";', "stray"),
        ("mov.b32 %0, \\0A;", "stray"),
        ("mov.b32 %0, é\0;", "stray"),
        (".reg .b32 r<999999999>;", "more than"),
        ("{" * 999, "deep"),
        ("mov.b32 %0, %1; mov.b32 %0, \ud800;", "stray"),
        ("mov.b32 %0, %1; @%0 mov.b32 %0, 1;", "inline PTX"),
        ("add.u32 %0, %1;", "add"),
        ("add.u64 %0, %1, %1;", "add|fit"),
        ("add.quickly.u32 %0, %1, %1;", "quickly"),
        ("mov.b32 %0, 1 2 +;", "inline PTX"),
    ],
    ids=lambda text: ascii(text[:30]),
)
@pytest.mark.parametrize("has_ptxas", [True, False])
def test_refusals_have_the_line(text, words, has_ptxas, monkeypatch):
    if not has_ptxas:
        monkeypatch.setattr(ptxas, "installed", list)
    with pytest.raises(ct.TileError, match=words) as caught:
        launch(text, np.zeros(64, U32))
    assert caught.value.loc.line == LINE and not isinstance(caught.value, ct.TileInternalError)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("3, t.dtype, t", "text must be of type str"),
        ("T, t.dtype", "at least one"),
        ("T, (), t", "at least one"),
        ("T, 'f32', t", "a dtype"),
        ("T, t.dtype, out", "a tile or a number"),
        ("T, t.dtype, t, t[:5]", "do not broadcast"),
        ("T, ct.float4_e2m1fn, t", "4-bit floats as bytes"),
        *((f"T, t.dtype, t, pack={pack}", "pack must be") for pack in (0, -2, 3, 4, 2.0, "n")),
        ("T, t.dtype, *ct.static_eval((t,) * 256)", "more than 256 registers"),
        ("T, ct.static_eval((t.dtype,) * 256), t", "more than 256 registers"),
    ],
)
def test_wrong_arguments_have_the_line(arguments, words):
    body = f"t, T = ct.load(out, 0, 6), 'mov.b32 %0, %1;'\nct.inline_ptx({arguments})"
    with pytest.raises(ct.TileError, match=words) as caught:
        ir_of(define(kernel_text(body))["k"], np.zeros(6, U32), 2)
    assert caught.value.loc.line == 3 and not isinstance(caught.value, ct.TileInternalError)


@pytest.mark.long
def test_the_most_operands_reach_llvm():
    text = "".join(f"add.u32 %{i}, %{128 + i}, {i};" for i in range(128))

    def function(x):
        dtypes, tiles = ct.static_eval(((x.dtype,) * 128, (x,) * 128))
        return ct.inline_ptx(text, dtypes, *tiles)[::127]

    x = sample(U32, 6)
    check(function, [x], [x, x + 127])


def test_it_runs_without_ptxas(monkeypatch):
    monkeypatch.setattr(ptxas, "installed", list)
    x = sample(U32, 64) % 99
    np.testing.assert_array_equal(launch(EUCLID, x), np.gcd(x, 360))


@pytest.mark.parametrize(
    ("text", "sm", "target"),
    [
        ("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;", 89, "sm_89"),
        (".reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %1, %1; mov.b16 %0, {t, t};", 100, "sm_100a"),
    ],
)
def test_the_header_rises_to_what_the_text_needs(text, sm, target):
    args = np.zeros(64, F32), np.zeros(64, ml_dtypes.float8_e4m3fn), text
    ptx = ct.compile(ct.kernel(apply), args, arch=f"sm_{sm}").ptx
    assert f".target {target}\n" in ptx and ptxas.assemble(ptx, target).cubin
    with pytest.raises(ct.TileUnsupportedFeatureError, match="sm_80") as caught:
        ct.compile(ct.kernel(apply), args, arch="sm_80").ptx  # noqa: B018
    assert caught.value.loc.line == LINE


def test_an_instruction_that_only_the_simulator_lacks():
    with pytest.raises(ct.TileUnsupportedFeatureError, match=r"simulator.*vadd4") as caught:
        launch("vadd4.u32.u32.u32 %0, %1, %1, %1;", np.zeros(64, U32))
    assert caught.value.loc.line == LINE


def test_the_interpreter_and_gradients_refuse_it():
    x, text = sample(F32, 64), "neg.f32 %0, %1;"
    with ct.device("interpreter"), pytest.raises(ct.TileError, match="interpreter") as caught:
        launch(text, x)
    assert caught.value.loc.line == LINE
    with pytest.raises(ct.TileGradientError, match="inline PTX"):
        Problem(ct.kernel(apply), (1,), (x, x.copy(), text)).adjoint()


def test_stored_text_is_checked_again():
    x = sample(F32, 64)
    kernel = ir_of(apply, x, x.copy(), "neg.f32 %0, %1;")
    ct.launch(None, (1,), serialise.loads(serialise.dumps(kernel)), (x, out := x.copy()))
    np.testing.assert_array_equal(out, -x)
    next(op for op in kernel.body.ops if "text" in op.attrs).attrs["text"] += "exit;"
    with pytest.raises(ct.TileValueError, match="has exit"):
        serialise.loads(serialise.dumps(kernel))
