"""tcgen05: each check breaks a correct kernel in one way. The layouts are in `test_reference`."""

import numpy as np
import pytest

from tests.sim.kernels import run, words
from tilec.sim import SimError

ALLOC = "@%warp0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem+8200], 64;"
RELINQUISH = "@%warp0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
FREE = "@%warp0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %base, 64;"
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
BARRIER, PROXY = "bar.sync 0;", "fence.proxy.async;"
CLUSTER = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
STORE = "tcgen05.st.sync.aligned.32x32b.x8.b32 [%rows], {%r8, %r8, %r8, %r8, %r8, %r8, %r8, %r8};"
LOAD = "tcgen05.ld.sync.aligned.32x32b.x2.b32 {%r0, %r1}, [%rows];"
WAIT_ST, WAIT_LD = "tcgen05.wait::st.sync.aligned;", "tcgen05.wait::ld.sync.aligned;"
COPY = "@%issuer tcgen05.cp.cta_group::1.128x256b [%base+32], %matrix;"
COMMIT = "@%issuer tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%done];"
WAIT = "{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%done], 0; @!p bra W; }"
FILL = """mad.lo.u32 %r2, %t, 32, %s; st.shared.v4.b32 [%r2], {%r9, %r9, %r9, %r9};
    st.shared.v4.b32 [%r2+16], {%r9, %r9, %r9, %r9};"""
SYNC = BEFORE + BARRIER + AFTER
M128_N8, F32, F16_ONES = (8 << 24) | (1 << 17), 1 << 4, 0x3C003C00
MATRIX = (1 << 46) | (16 << 32) | (8 << 16)  # unswizzled, at address 0


def mma(fields=M128_N8 | F32, kind="f16", d="[%base]", a="%matrix", keep=1, scales=""):
    operands = f"{d}, {a}, %matrix, {fields}, {scales} {keep}"
    return f"@%issuer tcgen05.mma.cta_group::1.kind::{kind} {operands};"


def program(middle, elements=F16_ONES, initial=0):
    """Both operands are in shared memory, full of one word. %rows is the warp's own lanes."""
    return f""".reg .b32 %base, %rows, %done; .reg .b64 %matrix; .reg .pred %issuer;
        mov.b64 %matrix, {MATRIX}; mov.b32 %r9, {elements}; mov.b32 %r8, {initial};
        add.u32 %done, %s, 8192; and.b32 %r3, %cluster_ctarank, 1; or.b32 %r3, %r3, %t;
        setp.eq.u32 %issuer, %r3, 0; @%thread0 mbarrier.init.shared.b64 [%done], 1;
        {ALLOC} {FILL} {PROXY} {BARRIER} ld.shared.u32 %base, [smem+8200];
        and.b32 %rows, %t, 96; mad.lo.u32 %rows, %rows, 65536, %base;
        {middle} {SYNC} {FREE}"""


MMA, FIRST = mma(), mma(keep=0)
STORED, FINISH = STORE + WAIT_ST + SYNC, COMMIT + WAIT + AFTER
READ = LOAD + WAIT_LD + "st.global.u32 [%at0], %r1;"
CORRECT = program(STORED + MMA + FINISH + READ)
FROM_COPY = mma(a="[%base+32]", keep=0)


def launch(body, **options):
    out = words(128 * options.get("blocks", 1))
    run(body, out, threads=128, **options)
    return out


def changed(old, new, body=CORRECT):
    assert old in body
    return body.replace(old, new, 1)


# What comes before, the synchronisation that is needed, what follows, and the error without it.
HAZARDS = {
    "read before the product ends": (FIRST + COMMIT, WAIT, SYNC + READ + WAIT, "tcgen05.commit"),
    "no commit": (FIRST, COMMIT, WAIT + AFTER + READ, "deadlock"),
    "fence after a wait": (FIRST + COMMIT + WAIT, AFTER, READ, "after_thread_sync"),
    "fence after a barrier": (STORE + WAIT_ST + BEFORE + BARRIER, AFTER, MMA + FINISH, "::after"),
    "fence before a barrier": (STORE + WAIT_ST, BEFORE, BARRIER + AFTER + MMA + FINISH, "::before"),
    "store before a product": (STORE, WAIT_ST, SYNC + MMA + FINISH, "wait::st"),
    "store before a load": (STORE, WAIT_ST, READ + WAIT_ST, "wait::st between"),
    "barrier before a product": (
        STORE + WAIT_ST + BEFORE,
        BARRIER,
        AFTER + MMA + FINISH,
        "barrier|nothing has written",
    ),
    "accumulator in use": (STORED + LOAD, WAIT_LD, SYNC + FIRST + FINISH + WAIT_LD, "wait::ld"),
    "store over a load": (STORED + LOAD, WAIT_LD, STORED + WAIT_LD, "wait::ld between"),
    "operand in shared memory": (
        FIRST + COMMIT + BARRIER,
        WAIT,
        FILL + WAIT,
        "race in shared.*commit",
    ),
    "proxy fence": (FILL + BARRIER, PROXY, FIRST + FINISH, "fence.proxy.async"),
    "copy over an operand": (COPY + FROM_COPY, FINISH, COPY, "race in tensor memory.*commit"),
    "product of another's result": (
        mma(d="[%base+32]", keep=0),
        FINISH,
        FROM_COPY,
        "race in tensor memory: `tcgen05.mma",
    ),
    "product of another shape": (
        FIRST,
        FINISH,
        mma(M128_N8 + (1 << 17) + F32, keep=0),
        "race in tensor memory: `tcgen05.mma",
    ),
    "unwritten accumulator": ("", STORED, MMA + FINISH, "nothing has written"),
    "unwritten columns": ("", STORED, READ, "nothing has written"),
    "freed under a product": (FIRST + COMMIT, WAIT, "", "frees column.*commit"),
    "freed under a load": (STORED + LOAD, WAIT_LD, "", "frees column.*wait::ld"),
    "commit that outlives the block": (COMMIT, WAIT, "", "ends while `tcgen05.commit"),
}
# Those whose last instruction is left running need a second commit, on an mbarrier of its own.
AGAIN = (
    "add.u32 %done, %done, 16; @%thread0 mbarrier.init.shared.b64 [%done], 1;" + BARRIER + FINISH
)


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name):
    before, synchronisation, after, message = HAZARDS[name]
    after += AGAIN if synchronisation == FINISH else ""
    for seed in range(2):
        launch(program(before + synchronisation + after), seed=seed)
        with pytest.raises(SimError, match=message):
            launch(program(before + after), seed=seed)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%rows, %t, 96", "%rows, %t, 32", "warp 2 reaches only the lanes 64 to 95"),
        ("%rows, %t, 96", "%rows, %t, 97", "give different addresses"),
        (LOAD, LOAD.replace("%rows", "%rows+-1"), "not all allocated"),
        ("ld.shared.u32 %base, [smem+8200]", "mov.u32 %base, 0", "not all allocated"),
        (FREE, "", "ends without freeing the 64 columns"),
        (FREE, FREE + FREE, "has not allocated"),
        (FREE, FREE.replace("64", "32"), "has not allocated"),
        (FREE, FREE + BARRIER + LOAD, "not all allocated"),
        (SYNC + " " + FREE, BEFORE + AFTER + FREE, "frees column|not all allocated"),
        (ALLOC, ALLOC.replace("], 64", "], 48"), "power of two"),
        (ALLOC, ALLOC.replace("], 64", "], 32") + ALLOC, "more than an earlier one"),
        (ALLOC, ALLOC.replace("], 64", "], 512") + ALLOC, "too many columns"),
        (ALLOC, RELINQUISH + ALLOC, "follows the block's tcgen05.relinquish"),
        (ALLOC, ALLOC.replace("%warp0", "%thread0"), "only part of a warp"),
        (ALLOC, ALLOC.replace("::1", "::2"), "even number of blocks"),
        (MMA, MMA.replace("%issuer", "%warp0"), "several threads of a warp"),
        (COMMIT, "setp.eq.u32 %issuer, %t, 1;" + COMMIT, "race in tensor memory"),
        (str(MATRIX), str(MATRIX - (1 << 46)), "1 in bits 46 to 48"),
        (MMA, mma(M128_N8 | F32, "tf32"), "types do not suit"),
        (MMA, mma(M128_N8 | F32 | 4), "sparsity"),
        (MMA, mma(M128_N8 + (8 << 24) + F32), "must have 128 rows"),
        (MMA, mma(M128_N8 | F32 | (1 << 16), "f8f6f4"), "multiple of 16"),
    ],
)
def test_fault(old, new, message):
    with pytest.raises(SimError, match=message):
        launch(changed(old, new))


def test_a_kernel_with_no_fence_at_all_is_excused_them_and_nothing_else():
    body = program(COPY + FROM_COPY + COPY + FINISH + READ).replace(BEFORE, "").replace(AFTER, "")
    assert set(launch(body).view(np.float32)) == {16}
    with pytest.raises(SimError, match="race in tensor memory"):
        launch(changed(WAIT, BARRIER, body))


def bits(value, dtype):
    return int(np.array(value, dtype).view(f"u{np.dtype(dtype).itemsize}"))


S32, SATURATE, S8, NEGATE_A, NEGATE_B = 2 << 4, 1 << 3, 1 << 7, 1 << 13, 1 << 14


@pytest.mark.parametrize(
    ("kind", "fields", "elements", "initial", "want"),
    [
        ("f16", F32, F16_ONES, bits(3, "f4"), bits(19, "f4")),
        ("f16", F32 | NEGATE_A, F16_ONES, bits(3, "f4"), bits(-13, "f4")),
        ("f16", F32 | NEGATE_A | NEGATE_B, F16_ONES, 0, bits(16, "f4")),
        ("f16", 0, F16_ONES, bits(3, "f2"), bits(19, "f2")),
        ("i8", S32, 0xFFFFFFFF, 1, 32 * 255 * 255 + 1),
        ("i8", S32 | S8, 0xFFFFFFFF, 0, bits(-32 * 255, "i4")),
        ("i8", S32, 0x01010101, 2**31 - 2, 2**31 + 30),
        ("i8", S32 | SATURATE, 0x01010101, 2**31 - 2, 2**31 - 1),
    ],
)
def test_fields_of_the_instruction_descriptor(kind, fields, elements, initial, want):
    body = program(STORED + mma(M128_N8 | fields, kind) + FINISH + READ, elements, initial)
    assert set(launch(body).tolist()) == {want}


def test_scales_must_be_in_every_quarter():
    scales = mma(
        M128_N8 | (1 << 23), "mxf8f6f4.block_scale", "[%base+8]", "%matrix", 0, "[%base]," * 2
    )
    middle = STORED + scales + FINISH + READ.replace("%rows", "%rows+8")
    assert set(launch(program(middle, 0x38383838, 128)).view(np.float32)) == {32 * 2 * 2}
    with pytest.raises(SimError, match="four quarters"):
        launch(program("shr.u32 %r8, %t, 5;" + middle))


PAIR_MMA = mma((16 << 24) | (2 << 17) | F32, keep=0)
TO_BOTH = COMMIT.replace(".b64 [%done]", ".multicast::cluster.b64 [%done], 3")
PAIR = program(
    "mad.wide.u32 %at0, %b, 512, %at0;" + CLUSTER + PAIR_MMA + TO_BOTH + WAIT + AFTER + READ
)
PAIR = CLUSTER + PAIR.replace(SYNC, BEFORE + CLUSTER + AFTER)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (CLUSTER, "", "may not have started"),
        (CLUSTER + PAIR_MMA, PAIR_MMA, "race in shared memory.*of rank 1|nothing has written"),
        (BEFORE + CLUSTER, BEFORE + BARRIER, "frees column.*of rank|not all allocated"),
        ("[%done], 3", "[%done], 1", "deadlock"),
        ("%cluster_ctarank, 1;", "%cluster_ctarank, 0;", "block of even rank"),
        (ALLOC, "shl.b32 %r4, 32, %cluster_ctarank;" + ALLOC[:-3] + "%r4;", "32 and 64|64 and 32"),
        (FREE, FREE.replace("::1", "::01"), "only one of cta_group"),
    ],
)
def test_fault_of_a_pair(old, new, message):
    body = changed(old, new, PAIR).replace("cta_group::1", "cta_group::2").replace("::01", "::1")
    with pytest.raises(SimError, match=message):
        launch(body, blocks=4, cluster=(2,))


@pytest.mark.parametrize("seed", range(3))
def test_a_pair_multiplies(seed):
    body = PAIR.replace("cta_group::1", "cta_group::2")
    assert set(launch(body, blocks=4, cluster=(2,), seed=seed).view(np.float32)) == {16}


@pytest.mark.parametrize(("byte", "thread_a", "thread_b"), [(0, 0, 0), (1, 1, 2), (3, 0, 3)])
def test_selectors_of_sm_120_s_scaled_product(byte, thread_a, thread_b):
    scales, out = np.random.default_rng(0).integers(120, 135, (8, 4, 4), np.uint8), words(32)
    body = f"""ld.global.u32 %r0, [%at0]; mov.b32 %r1, 0x38383838;
        mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.e4m3.e4m3.f32.ue8m0
            {{%r4, %r5, %r6, %r7}}, {{%r1, %r1, %r1, %r1}}, {{%r1, %r1}}, {{0, 0, 0, 0}},
            %r0, {{{byte}, {thread_a}}}, %r0, {{{byte}, {thread_b}}};
        st.global.u32 [%at1], %r7;"""
    run(body, scales, out, threads=32)
    factors = 2.0 ** (scales[:, :, byte] - 127.0)
    lower_rows, odd_columns = factors[:, 2 * thread_a + 1], factors[1::2, thread_b]
    assert (out.view(np.float32).reshape(8, 4) == 32 * np.outer(lower_rows, odd_columns)).all()
