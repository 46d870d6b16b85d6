"""The kernels that Triton and Gluon compile into reference PTX."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def eviction_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept = tl.load(x + i, i < n, eviction_policy="evict_last")
    total = kept + tl.load(y + i, i < n, eviction_policy="evict_first")
    tl.store(out + i, total, i < n, cache_modifier=".cs")


@triton.jit
def softmax_kernel(x, out, width, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + j
    row = tl.load(x + at, j < width, float("-inf"))
    e = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, e / tl.sum(e, 0), j < width)


@triton.jit
def cumsum_kernel(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.cumsum(tl.load(x + at), 0))


@triton.jit
def vector_atomics_kernel(x, singles, halves, before, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * BLOCK + i)
    tl.atomic_add(singles + i, row, sem="relaxed")
    own = tl.program_id(0) * BLOCK + i
    tl.store(before + own, tl.atomic_add(halves + own, row.to(tl.float16), sem="relaxed"))


@triton.jit
def atomics_kernel(keys, weights, counts, sums, peaks, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + i, i < n, 0)
    tl.atomic_add(counts + key, 1, i < n)
    tl.atomic_add(sums + key, tl.load(weights + i, i < n), i < n)
    tl.atomic_max(peaks + key, i, i < n)


@triton.jit
def scalars_kernel(x, y, i, j, out, N: tl.constexpr):
    """Operations whose results are exact; row r of `out` gets the r-th of them."""
    at = tl.arange(0, N)
    a, b, p, q = tl.load(x + at), tl.load(y + at), tl.load(i + at), tl.load(j + at)
    results = (
        p // q,
        p % q,
        p >> (q & 31),
        tl.umulhi(p.to(tl.uint32), q.to(tl.uint32)),
        tl.minimum(p, q),
        tl.abs(p),
        (p.to(tl.int64) * q) >> 9,
        p.to(tl.int8),
        (a * 64).to(tl.int32),
        tl.floor(a),
        p.to(tl.float32),
        a != b,
        tl.div_rn(a, b),
        tl.sqrt_rn(tl.abs(a)),
        a.to(tl.float16) * b.to(tl.float16),
        a.to(tl.bfloat16) + b.to(tl.bfloat16),
        a.to(tl.float8e4nv).to(tl.float16),
        a.to(tl.float8e5).to(tl.float16),
    )
    for r in tl.static_range(len(results)):
        tl.store(out + r * N + at, results[r].to(tl.float64))


@triton.jit
def transpose_kernel(x, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + at, tl.load(x + at).T)


@triton.jit
def window_kernel(source, out, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """TMA in, ordinary loads out: shows the swizzle and the out-of-bounds fill directly."""
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + at, source.load([row, column]))


@triton.jit
def matmul_kernel(
    a,
    b,
    c,
    M,
    N,
    K,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    A_K_MAJOR: tl.constexpr,
    B_K_MAJOR: tl.constexpr,
    ACC: tl.constexpr,
    PRECISION: tl.constexpr,
):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), ACC)
    for start in range(0, K, BK):
        ka = start + tl.arange(0, BK)[None, :]
        kb = start + tl.arange(0, BK)[:, None]
        x = tl.load(a + (m * K + ka if A_K_MAJOR else ka * M + m), (m < M) & (ka < K), 0.0)
        y = tl.load(b + (n * K + kb if B_K_MAJOR else kb * N + n), (n < N) & (kb < K), 0.0)
        acc = tl.dot(x, y, acc, PRECISION, out_dtype=acc.dtype)
    tl.store(c + m * N + n, acc.to(c.dtype.element_ty), (m < M) & (n < N))


@triton.jit
def tma_matmul_kernel(
    a,
    b,
    c,
    K,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    B_K_MAJOR: tl.constexpr,
    SPECIALISE: tl.constexpr,
):
    m = tl.program_id(0) * BM
    n = tl.program_id(1) * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for step in tl.range(tl.cdiv(K, BK), warp_specialize=SPECIALISE):
        x = a.load([m, step * BK])
        y = b.load([n, step * BK]).T if B_K_MAJOR else b.load([step * BK, n])
        acc = tl.dot(x, y, acc)
    c.store([m, n], acc.to(tl.float16))


@triton.jit
def transposed_store_kernel(a, b, c):
    c.store([0, 0], tl.dot(a.load([0, 0]), b.load([0, 0])).to(tl.float16).T)


@triton.jit
def attention_kernel(q, k, v, out, S, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    """Causal attention with a running softmax; one program per (query tile, head)."""
    head = tl.program_id(1) * S * D
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    d = tl.arange(0, D)
    queries = tl.load(q + head + rows[:, None] * D + d[None, :])
    peak = tl.full((BM,), float("-inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BM, BN):
        cols = start + tl.arange(0, BN)
        at = head + cols[:, None] * D + d[None, :]
        scores = tl.dot(queries, tl.load(k + at).T) * scale
        scores = tl.where(rows[:, None] >= cols[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(queries.dtype), tl.load(v + at), acc * decay[:, None])
        peak = new_peak
    tl.store(out + head + rows[:, None] * D + d[None, :], (acc / total[:, None]).to(queries.dtype))


@gluon.jit
def producer(a, b, a_tiles, b_tiles, full, empty, steps):
    STAGES: gl.constexpr = a_tiles.shape[0]
    BK: gl.constexpr = a_tiles.shape[2]
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(empty.index(slot), (step // STAGES + 1) % 2)
        mbarrier.expect(full.index(slot), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_load(
            a,
            [gl.program_id(0) * a_tiles.shape[1], step * BK],
            full.index(slot),
            a_tiles.index(slot),
        )
        tma.async_load(
            b,
            [step * BK, gl.program_id(1) * b_tiles.shape[2]],
            full.index(slot),
            b_tiles.index(slot),
        )


@gluon.jit
def consumer(c, a_tiles, b_tiles, full, empty, steps):
    STAGES: gl.constexpr = a_tiles.shape[0]
    BM: gl.constexpr = a_tiles.shape[1]
    BN: gl.constexpr = b_tiles.shape[2]
    acc = gl.zeros(
        (BM, BN), gl.float32, gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BN, 16])
    )
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(full.index(slot), step // STAGES % 2)
        acc = hopper.warpgroup_mma(a_tiles.index(slot), b_tiles.index(slot), acc)
        mbarrier.arrive(empty.index(slot))
    tile = gl.allocate_shared_memory(gl.float16, [BM, BN], c.layout, acc.to(gl.float16))
    hopper.fence_async_shared()
    tma.async_store(c, [gl.program_id(0) * BM, gl.program_id(1) * BN], tile)
    tma.store_wait(0)


@gluon.jit
def specialised_kernel(a, b, c, steps, STAGES: gl.constexpr):
    """One warp feeds a ring of tiles through TMA while the others multiply."""
    BM: gl.constexpr = a.block_type.shape[0]
    BK: gl.constexpr = a.block_type.shape[1]
    BN: gl.constexpr = b.block_type.shape[1]
    a_tiles = gl.allocate_shared_memory(gl.float16, [STAGES, BM, BK], a.layout)
    b_tiles = gl.allocate_shared_memory(gl.float16, [STAGES, BK, BN], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 1)
    gl.warp_specialize(
        [
            (consumer, (c, a_tiles, b_tiles, full, empty, steps)),
            (producer, (a, b, a_tiles, b_tiles, full, empty, steps)),
        ],
        [1],
        [40],
    )


@gluon.jit
def unswizzled_kernel(a, b, c):
    """One product whose operands sit in shared memory with no swizzle: A K-major, B N-major."""
    SIZE: gl.constexpr = 64
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    plain: gl.constexpr = gl.SharedLinearLayout(  # dense 8x8 blocks, themselves in row-major order
        [
            [0, 1],
            [0, 2],
            [0, 4],
            [1, 0],
            [2, 0],
            [4, 0],
            [0, 8],
            [0, 16],
            [0, 32],
            [8, 0],
            [16, 0],
            [32, 0],
        ]
    )
    rows = gl.arange(0, SIZE, gl.SliceLayout(1, blocked))[:, None]
    at = rows * SIZE + gl.arange(0, SIZE, gl.SliceLayout(0, blocked))[None, :]
    x = gl.allocate_shared_memory(gl.float16, [SIZE, SIZE], plain, gl.load(a + at))
    y = gl.allocate_shared_memory(gl.float16, [SIZE, SIZE], plain, gl.load(b + at))
    hopper.fence_async_shared()
    acc = gl.zeros(
        (SIZE, SIZE), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    )
    gl.store(c + at, gl.convert_layout(hopper.warpgroup_mma(x, y, acc), blocked))


@triton.jit
def batched_kernel(a, b, c):
    """TMA in and out through boxes whose leading axis has size 1."""
    i = tl.program_id(0)
    x, y = a.load([i, 0, 0]).reshape(64, 64), b.load([i, 0, 0]).reshape(64, 64)
    c.store([i, 0, 0], tl.dot(x, y).to(tl.float16).reshape(1, 64, 64))


@triton.jit
def box_kernel(source, target, plain, CORNER: tl.constexpr, SIZE: tl.constexpr):
    """One box of any rank, written both by TMA and by ordinary stores."""
    box = source.load(CORNER)
    target.store(CORNER, box + 1)
    tl.store(plain + tl.arange(0, SIZE), box.reshape(SIZE))


@gluon.jit
def fragment_kernel(x, out, COLUMNS: gl.constexpr, STORE: gl.constexpr, ORDER: gl.constexpr):
    """Between an accumulator's layout and a plain one, which takes one stmatrix or ldmatrix."""
    fragments: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8])
    blocked: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [1, 1], [1, 0])
    before: gl.constexpr = fragments if STORE else blocked
    after: gl.constexpr = blocked if STORE else fragments
    values = gl.load(x + positions(COLUMNS, before))
    tile = gl.allocate_shared_memory(
        gl.float16, [16, COLUMNS], gl.SwizzledSharedLayout(1, 1, 1, ORDER), values
    )
    gl.store(out + positions(COLUMNS, after), tile.load(after))


@gluon.jit
def positions(COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, 16, gl.SliceLayout(1, layout))[:, None]
    return rows * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]
