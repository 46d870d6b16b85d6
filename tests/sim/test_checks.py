"""Each check fires on a small faulty kernel, and stays quiet once the fault is mended."""

import numpy as np
import pytest

from tests.sim.kernels import kernel, map_in_memory, run, words
from tilec.sim import SimError, run_ptx

STORE = "st.shared.u32 [%mine], %t;"
LOAD_OTHER_WARP = "xor.b32 %r0, %mine, 128; ld.shared.u32 %r1, [%r0];"
LOAD_OTHER_LANE = "xor.b32 %r0, %mine, 4; ld.shared.u32 %r1, [%r0];"
OTHER_GLOBAL = "xor.b32 %r0, %t, 32; mad.wide.u32 %d0, %r0, 4, %arg0;"
COPY = "cp.async.ca.shared.global [%mine], [%at0], 4;"
BARRIER, PROXY = "bar.sync 0;", "fence.proxy.async;"
INIT = "@%thread0 mbarrier.init.shared.b64 [smem+8192], 128;"
INIT_ONE = INIT.replace("128", "1")
ARRIVE = "mbarrier.arrive.shared.b64 _, [smem+8192];"
WAIT = "{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [smem+8192], 0; @!p bra W; }"
FILL = "mad.lo.u32 %r0, %t, 16, %s; st.shared.v4.b32 [%r0], {0, 0, 0, 0};"
READY = f"{FILL} {PROXY} {BARRIER}"
FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
DRAIN = "wgmma.wait_group.sync.aligned 0;"
WGMMA = (
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
    "{%r8, %r9, %r10, %r11}, {%r12, %r13, %r14, %r15}, 0x80000, 1, 1, 1, 0;"
)
PRODUCT = f"{FENCE} {WGMMA} {COMMIT}"
TMA_STORE = (
    "@%thread0 cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%arg1, {0}], [smem];"
    "cp.async.bulk.commit_group;"
)
TMA_LOAD = (
    "@%thread0 mbarrier.expect_tx.shared.b64 [smem+8192], 512;"
    "@%thread0 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
    f" [smem], [%arg1, {{0}}], [smem+8192]; {ARRIVE}"
)
TMA_READ = "cp.async.bulk.wait_group.read 0;"
PUBLISH = "@%warp0 st.global.u32 [%at0], %t; @%warp0 bar.warp.sync -1; @%warp0 {};"
CONSUME = (
    "@%warp0 ret; POLL: {} %r0, [%arg0+1020]; setp.eq.u32 %p0, %r0, 0; @%p0 bra POLL; {}"
    "ld.global.u32 %r1, [%arg0];"
)

# What comes before, the synchronisation that is needed, what follows, and the error without it.
HAZARDS = {
    "read after write": (STORE, BARRIER, LOAD_OTHER_WARP, "race in shared|nothing has written"),
    "write after read": (STORE + BARRIER + LOAD_OTHER_WARP, BARRIER, STORE, "race in shared"),
    "write after write": (STORE, BARRIER, "xor.b32 %mine, %mine, 128;" + STORE, "race in shared"),
    "lanes, read after write": (STORE, "bar.warp.sync -1;", LOAD_OTHER_LANE, "bar.warp.sync"),
    "lanes, write after read": (
        STORE + BARRIER + LOAD_OTHER_LANE,
        "bar.warp.sync -1;",
        STORE,
        "lane",
    ),
    "named barrier": (STORE, "shr.u32 %r2, %t, 6; bar.sync %r2, 64;", LOAD_OTHER_WARP, "shared"),
    "unwritten": ("", STORE, "ld.shared.u8 %h0, [%mine+3];", "nothing has written"),
    "global read": (
        "st.global.u32 [%at0], %t;" + OTHER_GLOBAL,
        BARRIER,
        "ld.global.u8 %h0, [%d0+1];",
        "race in global",
    ),
    "global read by another lane": (
        "st.global.u32 [%at0], %t;" + OTHER_GLOBAL.replace("%t, 32", "%t, 1"),
        "bar.warp.sync -1;",
        "ld.global.u32 %r1, [%d0];",
        "race in global.*same warp",
    ),
    "global write": (
        OTHER_GLOBAL + "ld.global.u32 %r1, [%d0];",
        BARRIER,
        "st.global.u32 [%at0], 1;",
        "race in global",
    ),
    "global atomic": (
        "@%thread0 st.global.u32 [%arg0], 0;",
        BARRIER,
        "red.global.add.u32 [%arg0], 1;",
        "race in global",
    ),
    "release": (
        PUBLISH.format("st.global.u32 [%at0], %t"),
        "fence.acq_rel.gpu;",
        "@%thread0 st.relaxed.gpu.global.u32 [%arg0+1020], 1;"
        + CONSUME.format("ld.acquire.gpu.global.u32", ""),
        "race in global",
    ),
    "cp.async commit": (
        COPY,
        "cp.async.commit_group;",
        "cp.async.wait_group 0; ld.shared.u32 %r0, [%mine];",
        "cp.async.wait_group",
    ),
    "cp.async wait": (COPY, "cp.async.wait_all;", BARRIER + LOAD_OTHER_WARP, "cp.async.wait_group"),
    "cp.async barrier": (COPY + "cp.async.wait_all;", BARRIER, LOAD_OTHER_WARP, "shared"),
    "cp.async lanes": (COPY + "cp.async.wait_all;", "bar.warp.sync -1;", LOAD_OTHER_LANE, "lane"),
    "cp.async depth": (
        COPY + "cp.async.commit_group;",
        "cp.async.commit_group;",
        "cp.async.wait_group 1; ld.shared.u32 %r0, [%mine];",
        "race",
    ),
    "mbarrier init": (INIT, BARRIER, ARRIVE, "race on an mbarrier|not been initialised"),
    "mbarrier wait": (INIT + BARRIER + STORE + ARRIVE, WAIT, LOAD_OTHER_WARP, "shared"),
    "mbarrier arrive": (INIT + BARRIER, ARRIVE, WAIT, "deadlock.*mbarrier.try_wait"),
    "an arrival's phase": (INIT + BARRIER + ARRIVE, WAIT, ARRIVE, "phase before|more arrivals"),
    "a wait that skips a phase": (
        INIT_ONE + BARRIER + f"@%thread0 {ARRIVE}",
        BARRIER,
        f"@%thread0 {ARRIVE}" + WAIT.replace(", 0;", ", 1;"),
        "pass a phase too early|race on an mbarrier.*hangs",
    ),
    "a wait that may miss its phase": (
        INIT_ONE + BARRIER + f"@%thread0 {ARRIVE}" + WAIT,
        BARRIER,
        f"@%thread0 {ARRIVE}",
        "that wait hangs|pass a phase too early",
    ),
    "one lane arrives while the others may still wait": (
        INIT_ONE + BARRIER + f"@!%warp0 ret; @%thread0 {ARRIVE}" + WAIT,
        "shfl.sync.idx.b32 %r2, %t, 0, 31, -1;",
        f"@%thread0 {ARRIVE}",
        "that wait hangs",
    ),
    "proxy fence": (FILL + BARRIER, PROXY, PRODUCT, "needs fence.proxy.async"),
    "first wgmma fence": (READY, FENCE, WGMMA, "wgmma.fence"),
    "later wgmma fence": (
        READY + PRODUCT + DRAIN + "neg.f32 %r8, %r8;",
        FENCE,
        WGMMA,
        "wgmma.fence",
    ),
    "wgmma fence after a read": (
        READY + PRODUCT + DRAIN + "neg.f32 %r1, %r8;",
        FENCE,
        WGMMA,
        "wgmma.fence",
    ),
    "a shuffle orders no memory": (
        STORE + "shfl.sync.idx.b32 %r2, %t, 0, 31, -1;",
        "bar.warp.sync -1;",
        LOAD_OTHER_LANE,
        "bar.warp.sync",
    ),
    "one lane arrives for its warp": (
        INIT_ONE + BARRIER + "@!%warp0 bra READ;" + STORE,
        "bar.warp.sync -1;",
        f"@%thread0 {ARRIVE} ret; READ: {WAIT} ld.shared.u32 %r0, [smem+4];",
        "race in shared",
    ),
    "one lane arrives after other work": (
        INIT_ONE + BARRIER + "@!%warp0 bra READ;" + STORE + "ld.global.u32 %r0, [%at0];",
        "bar.warp.sync -1;",
        f"@%thread0 {ARRIVE} ret; READ: {WAIT} ld.shared.u32 %r0, [smem+4];",
        "race in shared",
    ),
    "one lane arrives for itself": (
        INIT_ONE + BARRIER + "@!%warp0 bra READ;" + STORE + f"@%thread0 {ARRIVE} ret; READ:",
        WAIT,
        "ld.shared.u32 %r0, [smem];",
        "race in shared|nothing has written",
    ),
    "ldmatrix orders no memory": (
        READY + "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}, [%r0];",
        "bar.warp.sync -1;",
        "xor.b32 %r0, %r0, 16; st.shared.u32 [%r0], 1;",
        "bar.warp.sync",
    ),
    "TMA store of other lanes' writes": (
        FILL + PROXY,
        "bar.warp.sync -1;",
        TMA_STORE + TMA_READ,
        "bar.warp.sync",
    ),
    "one lane awaits a TMA store": (
        READY + TMA_STORE + f"@%thread0 {TMA_READ}",
        "bar.warp.sync -1;",
        f"@%warp0 {STORE}",
        "race in shared",
    ),
    "TMA load over what was read": (
        INIT + READY + LOAD_OTHER_WARP,
        PROXY,
        BARRIER + TMA_LOAD + WAIT,
        "read by `ld.shared.*needs fence.proxy.async",
    ),
    "TMA load's exit": (INIT + BARRIER + TMA_LOAD, WAIT, "", "ends while"),
    "accumulator": (READY + PRODUCT, DRAIN, "st.global.u32 [%at0], %r9;", "uses an accumulator"),
    "copied accumulator": (
        READY + PRODUCT + "mov.b32 %r1, %r9;",
        DRAIN,
        "neg.f32 %r2, %r1;",
        "accumulator",
    ),
    "A register": (READY + PRODUCT, DRAIN, "not.b32 %r12, %t;", "overwrites an A register"),
    "wgmma buffer": (READY + PRODUCT, DRAIN, BARRIER + STORE, "wgmma.wait_group"),
    "wgmma buffer of other warps": (READY + PRODUCT + DRAIN, BARRIER, STORE, "race in shared"),
    "TMA store's buffer": (
        READY + TMA_STORE,
        TMA_READ,
        BARRIER + STORE + TMA_READ,
        "cp.async.bulk.wait_group",
    ),
    "TMA store's exit": (READY + TMA_STORE, TMA_READ, "", "exits while"),
    "TMA store's result": (
        READY + TMA_STORE + TMA_READ,
        "cp.async.bulk.wait_group 0;",
        BARRIER + "ld.global.u32 %r0, [%at0];",
        "without .read",
    ),
    "TMA load": (INIT + BARRIER + TMA_LOAD, WAIT, BARRIER + LOAD_OTHER_WARP, "copy's mbarrier"),
}


def run_hazard(body, seed):
    data = words(256)
    acquire = "fence.proxy.tensormap::generic.acquire.sys [%arg1], 128;"
    run(acquire + body, data, map_in_memory(data, (128,)), threads=128, blocks=1, seed=seed)


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name):
    before, synchronisation, after, message = HAZARDS[name]
    for seed in range(3):
        run_hazard(before + synchronisation + after, seed)
        with pytest.raises(SimError, match=message):
            run_hazard(before + after, seed)


def test_only_a_copy_of_an_a_register_may_be_overwritten_in_flight():
    """As when one zero pads A, and is also what a masked load starts from."""
    copied = READY + PRODUCT + "mov.b32 %r1, %r12;"
    run_hazard(copied + "not.b32 %r1, %t;" + DRAIN, 0)
    with pytest.raises(SimError, match="overwrites an A register"):
        run_hazard(copied + "not.b32 %r12, %t;" + DRAIN, 0)


def test_a_race_names_both_instructions_and_their_source():
    body = f".loc 1 7 3\n{STORE}\n.loc 1 9 5\n{LOAD_OTHER_WARP}"
    with pytest.raises(SimError) as caught:
        run(body, module=r'.file 1 "/k/caf\303\251.py"')
    error = caught.value
    assert error.source == ("/k/café.py", 9, 5)
    assert f"`ld.shared.u32` at PTX line {error.ptx_line} (/k/café.py:9)" in error.message
    assert f"`st.shared.u32` at PTX line {error.ptx_line - 2} (/k/café.py:7)" in error.message


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("store", ["st.shared.u32 [smem]", "st.global.u32 [%arg0]"])
def test_one_store_races_with_itself_only_if_values_differ(store, seed):
    run(f"{store}, 7;", words(), seed=seed)
    with pytest.raises(SimError, match="race"):
        run(f"shr.u32 %r0, %t, 5; {store}, %r0;", words(), seed=seed)


def test_neighbouring_bytes_do_not_race():
    body = """shr.u32 %r0, %t, 5; and.b32 %r1, %t, 31; mad.lo.u32 %r0, %r1, 2, %r0;
        st.shared.u8 [%r0], %t; cvt.u64.u32 %d0, %r0; add.u64 %d0, %d0, %arg0;
        st.global.u8 [%d0], %t; ld.global.u8 %h0, [%d0];"""
    out = np.zeros(64, np.uint8)
    run(body, out)
    assert (out == np.arange(64).reshape(2, 32).T.ravel()).all()


def test_checks_can_be_turned_off():
    run(STORE + LOAD_OTHER_WARP, check=False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 %r0, [%at0+4];", "out of bounds.*byte 256 from the start of argument 0"),
        ("st.global.u32 [%at0+-4], 0;", "store out of bounds"),
        ("ld.u32 %r0, [%p0];", "too narrow"),
        ("ld.u32 %r0, [0];", "out of bounds at 0x0"),
        ("ld.global.v2.u32 {%r0, %r1}, [%at0];", "misaligned global"),
        ("st.shared.u32 [%mine+2], 0;", "misaligned shared"),
        ("st.shared.u32 [%mine+16384], 0;", "shared access out of bounds"),
        (".local .b32 x[2]; st.local.u32 [x+8], 0;", "local access out of bounds"),
        ("setp.lt.u32 %p0, %t, 40; @%p0 bar.sync 0;", "only part of a warp"),
        ("@%thread0 bra END; bar.sync 0; END:", "only part of a warp"),
        ("@%warp0 bar.sync 1, 64; bar.sync 2, 64;", "deadlock.*bar.sync.*bar.sync"),
        ("@%warp0 " + FENCE, "only part of a warpgroup|whole warpgroups"),
        ("bar.sync 1, 32;", "more threads arrive"),
        ("shfl.sync.idx.b32 %r0, %t, 0, 31, 0xFFFF;", "not in its member mask"),
        ("st.global.u32 [%at0], 1; ld.global.nc.u32 %r0, [%at0];", "non-coherent"),
        ("L: bra L;", "deadlock.*repeats"),
        ("L: ld.volatile.global.u32 %r0, [%arg0]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;", "repeats"),
        (INIT + BARRIER + "@%thread0 st.shared.u32 [smem+8192], 0;" + ARRIVE, "overwritten"),
        ("@%thread0 mbarrier.init.shared.b64 [smem+8192], 2;" + BARRIER + ARRIVE, "more arrivals"),
        ("setmaxnreg.dec.sync.aligned.u32 40;", "needs a .maxnreg"),
        ("setp.eq.u32 %p0, %t, 37; @%p0 trap;", r"trap in block \(0, 0, 0\), thread 37"),
    ],
)
def test_fault(body, message):
    with pytest.raises(SimError, match=message) as caught:
        run(body, words())
    assert caught.value.ptx_line


def test_before_sm_80_ldmatrix_needs_an_address_from_every_lane():
    load = "shl.b32 %r0, %t, 6; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r0];"
    body = FILL + BARRIER + load
    launch = {"grid": (1,), "block": (32,), "args": [], "shared_bytes": 512}
    run_ptx(kernel(body), **launch)
    with pytest.raises(SimError, match="out of bounds"):
        run_ptx(kernel(body).replace("sm_90a", "sm_75"), **launch)


def test_register_pool():
    body = """setp.lt.u32 %p0, %t, 128;
        @!%p0 setmaxnreg.inc.sync.aligned.u32 232; @%p0 setmaxnreg.dec.sync.aligned.u32 40;"""
    run(body, threads=384, directives=".maxnreg 168")
    with pytest.raises(SimError, match="overdrawn"):
        run(body, threads=384, directives=".maxnreg 160")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("an arrival's phase", "phase before"),
        ("a wait that skips a phase", "too early"),
        ("a wait that may miss its phase", "hangs"),
    ],
)
def test_a_phase_that_is_right_only_by_luck_is_reported(name, message):
    """With the warps in step, these kernels run to their end."""
    before, _, after, _ = HAZARDS[name]
    run(before + after, threads=128, check=False)
    with pytest.raises(SimError, match=message):
        run(before + after, threads=128)


@pytest.mark.parametrize("seed", range(3))
def test_two_warpgroups_take_turns_at_named_barriers(seed):
    """Each waits at its own barrier, and then arrives at the other's."""
    body = """shr.u32 %r4, %t, 7; add.u32 %r5, %r4, 1; sub.u32 %r6, 2, %r4; mov.u32 %r7, 0;
        and.b32 %r8, %mine, 511; setp.eq.u32 %p1, %r4, 1;
        @%p1 st.shared.u32 [%r8], 0; @%p1 bar.arrive 1, 256;
        TURN: bar.sync %r5, 256; EARLY
        ld.shared.u32 %r0, [%r8]; mad.lo.u32 %r0, %r0, 3, %r5; st.shared.u32 [%r8], %r0; LATE
        add.u32 %r7, %r7, 1; setp.lt.u32 %p0, %r7, 2; @%p0 bra TURN; st.global.u32 [%at0], %r0;"""
    out, hand_over = words((2, 128)), "bar.arrive %r6, 256;"
    run(body.replace("EARLY", "").replace("LATE", hand_over), out, threads=256, seed=seed)
    assert out.tolist() == [[int(turns, 3)] * 128 for turns in ("121", "1212")]
    with pytest.raises(SimError, match="race in shared"):
        run(body.replace("EARLY", hand_over).replace("LATE", ""), out, threads=256, seed=seed)
