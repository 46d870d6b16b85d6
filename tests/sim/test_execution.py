"""Control flow, scheduling, atomics and the instructions that span a warp."""

import ml_dtypes
import numpy as np
import pytest

from tests.sim.kernels import kernel, run, words
from tilec.sim import SimError

LANE, THREAD = np.arange(64) % 32, np.arange(64)


def result(body, **options):
    out = words(options.get("threads", 64))
    run(body + "st.global.u32 [%at0], %r0;", out, **options)
    return out


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", THREAD ^ 5),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1;", np.where(LANE >= 3, THREAD - 3, THREAD)),
        ("shfl.sync.down.b32 %r0, %t, 3, 0x181F, -1;", np.where(LANE % 8 < 5, THREAD + 3, THREAD)),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x1C1F, -1;", THREAD // 4 * 4 + 2),
        ("shfl.sync.up.b32 %r1|%p0, %t, 3, 0, -1; selp.u32 %r0, 1, 0, %p0;", LANE >= 3),
        ("vote.sync.any.pred %p0, %thread0, -1; selp.u32 %r0, 1, 0, %p0;", THREAD < 32),
        ("vote.sync.all.pred %p0, !%thread0, -1; selp.u32 %r0, 1, 0, %p0;", THREAD >= 32),
        ("elect.sync _|%p0, -1; selp.u32 %r0, 1, 0, %p0;", LANE == 0),
        (
            "and.b32 %r1, %t, 16; shl.b32 %r1, 0xFFFF, %r1; redux.sync.max.u32 %r0, %t, %r1;",
            THREAD | 15,
        ),
        ("bar.red.or.pred %p0, 0, %thread0; selp.u32 %r0, 1, 0, %p0;", 1),
        (
            "and.b32 %r0, %t, 1; T: .branchtargets A, B; brx.idx %r0, T; A: mov.u32 %r0, 7; B:",
            np.where(THREAD % 2, 1, 7),
        ),
        ("mov.u32 %r0, %lanemask_lt;", 2**LANE - 1),
    ],
)
def test_warp_instructions(body, want):
    assert (result(body) == want).all()


@pytest.mark.parametrize(
    ("form", "want"),
    [("max", 11), ("min", -20), ("max.abs", 20), ("min.abs", 0), ("min.NaN", np.nan)],
)
def test_a_reduction_of_floats(form, want):
    """The lanes have -20 to 11, and the fourth has NaN."""
    body = f"""and.b32 %r1, %t, 31; setp.eq.u32 %p0, %r1, 3; sub.s32 %r1, %r1, 20;
        cvt.rn.f32.s32 %r1, %r1; @%p0 mov.b32 %r1, 0xFFC00001;
        redux.sync.{form}.f32 %r0, %r1, -1;"""
    np.testing.assert_array_equal(result(body).view(np.float32), want)


def test_lanes_meet_again_when_a_branch_jumps_back_to_the_join():
    body = """mov.u32 %r1, %t; @%thread0 bra COLD;
        JOIN: shfl.sync.idx.b32 %r0, %r1, 0, 31, -1; bar.sync 0; bra END;
        COLD: mov.u32 %r1, 99; bra JOIN;
        END:"""
    assert (result(body) == np.where(THREAD < 32, 99, 32)).all()


def test_a_partial_warp_and_exited_warps_pass_a_barrier():
    body = "mov.u32 %r0, 5; @%warp0 ret; bar.sync 0;"
    assert (result(body, threads=70) == 5 * (np.arange(70) >= 32)).all()


@pytest.mark.parametrize("seed", range(3))
def test_arrive_hands_data_to_a_waiting_warp(seed):
    body = """@!%warp0 bra READ; st.shared.u32 [%mine], %t; bar.arrive 1, 64; ret;
        READ: bar.sync 1, 64; ld.shared.u32 %r0, [%mine+-128];"""
    assert (result(body, seed=seed)[32:] == LANE[:32]).all()


def test_the_seed_changes_the_order_of_warps():
    body = "atom.global.add.u32 %r0, [%arg1], 1; st.global.u32 [%at0], %r0;"
    orders = set()
    for seed in range(4):
        tickets = words(128)
        run(body, tickets, words(1), threads=128, seed=seed)
        assert sorted(tickets) == list(range(128))
        orders.add(tuple(tickets[::32] // 32))
    assert len(orders) > 1


@pytest.mark.parametrize(("threads", "blocks"), [(64, 1), (4, 12)])
def test_a_spin_lock_makes_progress(threads, blocks):
    body = """L: atom.acquire.gpu.global.cas.b32 %r0, [%arg0], 0, 1;
        setp.ne.u32 %p0, %r0, 0; @%p0 bra L;
        ld.global.u32 %r1, [%arg0+4]; add.u32 %r1, %r1, 1; st.global.u32 [%arg0+4], %r1;
        st.release.gpu.global.u32 [%arg0], 0;"""
    state = words(2)
    run(body, state, threads=threads, blocks=blocks)
    assert state.tolist() == [0, threads * blocks]


def test_blocks_may_wait_for_later_batches():
    body = """@!%thread0 bra MEET; sub.u32 %r1, 19, %b;
        L: ld.acquire.gpu.global.u32 %r0, [%arg0]; setp.ne.u32 %p0, %r0, %r1; @%p0 bra L;
        red.release.gpu.global.add.u32 [%arg0], 1;
        MEET: bar.sync 0;"""
    turn = words(1)
    run(body, turn, threads=1024, blocks=20, shared=0)
    assert turn == 20


@pytest.mark.parametrize("stuck", ["A: bra A;", "@%warp0 bar.sync 1, 64; bar.sync 2, 64;"])
def test_a_stuck_block_is_not_blamed_on_its_busy_neighbour(stuck):
    body = f"""setp.eq.u32 %p0, %b, 1; @%p0 bra BUSY;
        {stuck}
        BUSY: mov.u32 %r0, 0; L: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 900; @%p0 bra L;"""
    with pytest.raises(SimError, match="deadlock") as caught:
        run(body, blocks=2)
    assert kernel(body).splitlines()[caught.value.ptx_line - 1].strip() == stuck


def test_a_long_loop_is_not_a_deadlock():
    body = "mov.u32 %r0, 0; L: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 5000; @%p0 bra L;"
    assert (result(body) == 5000).all()


@pytest.mark.parametrize("cells", [1, 40])
@pytest.mark.parametrize(
    ("opcode", "dtype", "oracle"),
    [
        ("add.u64", np.uint64, np.add),
        ("min.s32", np.int32, np.minimum),
        ("xor.b32", np.uint32, np.bitwise_xor),
        ("add.f64", np.float64, np.add),
        ("add.noftz.f16", np.float16, np.add),
        ("add.noftz.bf16", ml_dtypes.bfloat16, np.add),
        ("exch.b32", np.uint32, lambda old, new: new),
        ("inc.u32", np.uint32, lambda old, limit: 0 if old >= limit else old + 1),
    ],
)
def test_atomics_take_turns(opcode, dtype, oracle, cells):
    values = np.random.default_rng(0).integers(-9, 9, 64).astype(dtype)
    memory, want, seen = np.ones(cells, dtype), np.ones(cells, dtype), []
    with np.errstate(over="ignore"):
        for thread, value in enumerate(values):
            seen.append(want[thread % cells])
            want[thread % cells] = oracle(want[thread % cells], value)
    size = values.itemsize
    body = f""".reg .b{8 * size} %x; rem.u32 %r0, %t, {cells}; mad.wide.u32 %d0, %r0, {size}, %arg0;
        mad.wide.u32 %d1, %t, {size}, %arg1; ld.b{8 * size} %x, [%d1];
        atom.{opcode} %x, [%d0], %x; st.b{8 * size} [%d1], %x;"""
    run(body, memory, values)
    assert (memory == want).all()
    assert values.tolist() == seen


def test_a_float32_atomic_flushes_each_subnormal_in_global_memory():
    least = np.finfo(np.float32).tiny
    x = np.float32([least / 2, 1.5 * least])
    run("red.global.add.f32 [%arg0], 0f00800000;", x, threads=1)
    run("red.global.add.f32 [%arg0+4], 0f80800000;", x, threads=2)
    assert x.tolist() == [least, -least]


def test_packed_vector_and_shared_atomics():
    halves, floats = np.zeros(2, np.float16), np.zeros(2, np.float32)
    body = """red.global.add.noftz.f16x2 [%arg0], 0x40003C00;
        red.global.add.v2.f32 [%arg1], {0f3F800000, 0f40000000};
        st.shared.u32 [smem], 0; bar.sync 0; red.shared.add.u32 [smem], %t; bar.sync 0;
        ld.shared.u32 %r0, [smem]; st.global.u32 [%at2], %r0;"""
    run(body, halves, floats, sums := words())
    assert halves.tolist() == floats.tolist() == [64, 128]
    assert (sums == THREAD.sum()).all()


def test_generic_addresses_reach_every_space():
    body = """.local .align 4 .b8 stack[4]; mov.u64 %d0, stack; cvta.local.u64 %d0, %d0;
        cvt.u64.u32 %d1, %mine; cvta.shared.u64 %d1, %d1;
        selp.b64 %d2, %d0, %d1, %warp0; selp.b64 %d2, %at0, %d2, %thread0; st.u32 [%d2], %t;
        @%warp0 ld.local.u32 %r0, [stack]; @!%warp0 ld.shared.u32 %r0, [%mine];
        @%thread0 ld.global.u32 %r0, [%at0];"""
    assert (result(body) == THREAD).all()


def test_cp_async_fills_with_zeros_past_its_source_size():
    body = """cp.async.ca.shared.global [smem], [%arg0], 16, 6; cp.async.wait_all;
        ld.shared.v2.b64 {%d0, %d1}, [smem]; st.global.v2.b64 [%arg1], {%d0, %d1};"""
    run(body, np.uint16([1, 2, 3]), out := np.ones(8, np.uint16), threads=1)
    assert out.tolist() == [1, 2, 3, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("opcode", "a_type", "b_type", "d_type", "depth"),
    [
        ("m16n8k8.row.col.f32.f16.f16.f32", np.float16, np.float16, np.float32, 8),
        ("m16n8k16.row.col.s32.u8.s8.s32", np.uint8, np.int8, np.int32, 16),
    ],
)
def test_half_depth_products_follow_the_manual(opcode, a_type, b_type, d_type, depth):
    rng, (g, t) = np.random.default_rng(0), np.divmod(np.arange(32), 4)
    a, b = (
        rng.integers(0, 200, (16, depth)).astype(a_type),
        rng.integers(-9, 9, (8, depth)).astype(b_type),
    )
    a_words, b_words = a.view(np.uint32), b.view(np.uint32)
    data = np.stack([a_words[g, t], a_words[g + 8, t], b_words[g, t], b_words[g, t]], 1)
    body = f"""mad.wide.u32 %d0, %t, 16, %arg0; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0];
        mma.sync.aligned.{opcode} {{%r4, %r5, %r6, %r7}}, {{%r0, %r1}}, {{%r2}}, {{0, 0, 0, 0}};
        st.global.v4.b32 [%d0], {{%r4, %r5, %r6, %r7}};"""
    run(body, data, threads=32)
    product = a.astype(int) @ b.astype(int).T
    want = np.stack([product[g + 8 * (r // 2), 2 * t + r % 2] for r in range(4)], 1)
    assert (data.view(d_type) == want).all()
