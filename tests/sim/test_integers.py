"""Integer instructions against Python's unbounded integers."""

import numpy as np
import pytest

from tests.sim.kernels import evaluate, run, words

TYPES = ["u16", "s16", "u32", "s32", "u64", "s64"]


def dtype(t):
    return np.dtype(f"{'i' if t[0] == 's' else 'u'}{int(t[1:]) // 8}")


def samples(t, seed):
    rng, info = np.random.default_rng(seed), np.iinfo(dtype(t))
    edges = np.array([0, 1, 2, info.min, info.max, info.max - 1, info.min + 1], dtype(t))
    wide = rng.integers(info.min, info.max, 150, dtype(t), endpoint=True)
    narrow = wide >> rng.integers(0, info.bits, 150).astype(dtype(t))
    return np.concatenate(
        [rng.choice(edges, 100), rng.choice(np.append(edges, ~edges), 50), wide, narrow]
    )


def amounts(seed, limit=70):
    return np.random.default_rng(seed).integers(0, limit, 450).astype(np.uint32)


def check(opcode, result, oracle, *operands):
    size = dtype(result).itemsize
    got = evaluate(opcode, f"u{size}", *operands).tolist()
    rows = zip(*(x.tolist() for x in operands), strict=True)
    assert got == [oracle(*row) % 256**size for row in rows]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("t", TYPES)
def test_arithmetic(t):
    a, b, c, bits = samples(t, 0), samples(t, 1), samples(t, 2), int(t[1:])
    check(f"add.{t}", t, lambda a, b: a + b, a, b)
    check(f"sub.{t}", t, lambda a, b: a - b, a, b)
    check(f"min.{t}", t, min, a, b)
    check(f"max.{t}", t, max, a, b)
    check(f"mul.hi.{t}", t, lambda a, b: a * b >> bits, a, b)
    check(f"mad.lo.{t}", t, lambda a, b, c: a * b + c, a, b, c)
    check(f"sad.{t}", t, lambda a, b, c: abs(a - b) + c, a, b, c)
    if bits < 64:
        check(f"mul.wide.{t}", f"u{2 * bits}", lambda a, b: a * b, a, b)
    if t[0] == "s":
        check(f"abs.{t}", t, abs, a)
        check(f"neg.{t}", t, lambda a: -a, a)
    b[b == 0] = 3
    check(f"div.{t}", t, quotient, a, b)
    check(f"rem.{t}", t, lambda a, b: a - b * quotient(a, b), a, b)


@pytest.mark.parametrize("t", TYPES)
def test_shifts_clamp_their_amount(t):
    a, n = samples(t, 0), np.append(amounts(1)[:-2], np.uint32([65536, 2**32 - 1]))
    check(f"shr.{t}", t, lambda a, n: a >> n, a, n)
    check(f"shl.b{t[1:]}", t, lambda a, n: a << min(n, 64), a, n)


@pytest.mark.parametrize("t", TYPES)
def test_comparisons(t):
    a, b = samples(t, 0), samples(t, 1)
    for name, want in {"eq": a == b, "ne": a != b, "lt": a < b, "ge": a >= b}.items():
        assert (evaluate(f"setp.{name}.{t}", bool, a, b) == want).all()
        assert (evaluate(f"set.{name}.u32.{t}", np.int32, a, b) == -want.astype(int)).all()


@pytest.mark.parametrize("t", TYPES[2:])
def test_bit_fields(t):
    bits, a, start, length = int(t[1:]), samples(t, 0), amounts(1), amounts(2)

    def extract(a, start, length):
        sign = t[0] == "s" and length and a >> min(start + length - 1, bits - 1) & 1
        inside = [i < length and start + i < bits for i in range(bits)]
        return sum((a >> start + i & 1 if inside[i] else sign) << i for i in range(bits))

    def insert(field, base, start, length):
        mask = 2**length - 1 << start
        return base & ~mask | field << start & mask

    check(f"bfe.{t}", t, extract, a, start, length)
    check(f"bfi.b{bits}", t, insert, a, samples(t, 3), start, length)
    check(f"bfind.{t}", "u32", lambda a: (~a if a < 0 else a).bit_length() - 1, a)
    a = a.view(f"u{bits // 8}")
    check(f"popc.b{bits}", "u32", int.bit_count, a)
    check(f"clz.b{bits}", "u32", lambda a: bits - a.bit_length(), a)
    check(f"brev.b{bits}", t, lambda a: int(f"{a:0{bits}b}"[::-1], 2), a)


def test_word_instructions():
    a, b, c = (samples("u32", seed) for seed in range(3))

    def permute(a, b, c):
        source = (a | b << 32).to_bytes(8, "little")
        picks = [(source[c >> 4 * i & 7], c >> 4 * i & 8) for i in range(4)]
        return int.from_bytes([255 * (x >> 7) if sign else x for x, sign in picks], "little")

    check("prmt.b32", "u32", permute, a, b, c)
    check("shf.l.wrap.b32", "u32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32, a, b, amounts(0))
    check("shf.r.clamp.b32", "u32", lambda a, b, n: (b << 32 | a) >> min(n, 32), a, b, amounts(0))
    check("lop3.b32", "u32", lambda a, b, c, _: a & b ^ ~c, a, b, c, c * 0 + (0xF0 & 0xCC ^ 0x55))
    check("mul24.lo.u32", "u32", lambda a, b: a % 2**24 * (b % 2**24), a, b)
    check("bmsk.clamp.b32", "u32", lambda a, b: 2**b - 1 << a, amounts(0), amounts(1))
    check("szext.clamp.u32", "u32", lambda a, n: a % 2**n, a, amounts(1))
    a, b = a.view(np.int32), b.view(np.int32)
    check("add.sat.s32", "s32", lambda a, b: max(min(a + b, 2**31 - 1), -(2**31)), a, b)
    dot = (a.view("i1").astype(int) * b.view("u1")).reshape(-1, 4).sum(1)
    assert (evaluate("dp4a.s32.u32", np.int32, a, b, a * 0) == dot).all()


@pytest.mark.parametrize("source", ["s8", "u8", *TYPES])
@pytest.mark.parametrize("result", ["s8", "u16", "s32", "u64"])
def test_conversions(source, result):
    a, limits = samples(source, 0), np.iinfo(dtype(result))
    check(f"cvt.{result}.{source}", result, lambda a: a, a)
    check(f"cvt.sat.{result}.{source}", result, lambda a: max(min(a, limits.max), limits.min), a)


@pytest.mark.parametrize(("name", "oracle"), [("add", np.add), ("sub", np.subtract)])
def test_carry_chains(name, oracle):
    a, b = samples("u64", 0), samples("u64", 1)
    want = oracle(a, b)
    body = f"""mad.wide.u32 %at0, %t, 8, %arg0; mad.wide.u32 %at1, %t, 8, %arg1;
        ld.global.v2.u32 {{%r0, %r1}}, [%at0]; ld.global.u64 %d0, [%at1]; mov.b64 {{%r2, %r3}}, %d0;
        {name}.cc.u32 %r0, %r0, %r2; {name}c.u32 %r1, %r1, %r3;
        mov.b64 %d0, {{%r0, %r1}}; st.global.u64 [%at0], %d0;"""
    run(body, a, b, threads=len(a))
    assert (a == want).all()


def test_narrow_loads_extend_to_the_register():
    out = words(2)
    body = """ld.global.s8 %r0, [%arg0]; ld.global.u8 %r1, [%arg0];
        st.global.v2.b32 [%arg1], {%r0, %r1};"""
    run(body, np.int8([-3]), out, threads=1)
    assert out.view(np.int32).tolist() == [-3, 253]
