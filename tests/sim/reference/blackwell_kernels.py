"""The Triton and Gluon kernels for clusters, TMA's other modes, tensor memory and block scaling."""

# ruff: noqa: RUF005 (Gluon cannot unpack a shape into a list)

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.blackwell import (
    TensorMemoryLayout,
    clc,
    mbarrier,
    tma,
)
from triton.experimental.gluon.language.nvidia.hopper import cluster


@gluon.jit
def row_major(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    return rows * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def shared_tile(source):
    return gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)


@gluon.jit
def store_tile(c, m, n, values):
    tile = gl.allocate_shared_memory(c.dtype, c.block_shape, c.layout, values.to(c.dtype))
    hopper.fence_async_shared()
    tma.async_store(c, [m, n], tile)
    tma.store_wait(0)


@gluon.jit
def ring_producer(a, b, a_tiles, b_tiles, full, empty, both_empty, steps):
    STAGES: gl.constexpr = a_tiles.shape[0]
    BK: gl.constexpr = a_tiles.shape[2]
    m, n = gl.program_id(0) * a_tiles.shape[1], gl.program_id(1) * b_tiles.shape[2]
    for step in range(steps):
        slot, lap = step % STAGES, step // STAGES
        mbarrier.wait(empty.index(slot), (lap + 1) % 2)
        mbarrier.expect(full.index(slot), a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [m, step * BK], full.index(slot), a_tiles.index(slot))
        # Only the first block waits here and fetches B, which may land before the second expects
        # it.
        mbarrier.wait(both_empty.index(slot), (lap + 1) % 2)
        tma.async_load(b, [step * BK, n], full.index(slot), b_tiles.index(slot), multicast=True)


@gluon.jit
def ring_consumer(c, a_tiles, b_tiles, full, empty, both_empty, steps):
    STAGES: gl.constexpr = a_tiles.shape[0]
    BM: gl.constexpr = a_tiles.shape[1]
    BN: gl.constexpr = b_tiles.shape[2]
    acc = gl.zeros(
        (BM, BN),
        gl.float32,
        gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16], c.layout.cga_layout),
    )
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(full.index(slot), step // STAGES % 2)
        acc = hopper.warpgroup_mma(a_tiles.index(slot), b_tiles.index(slot), acc)
        mbarrier.arrive(empty.index(slot))
        mbarrier.arrive(both_empty.index(slot))
    store_tile(c, gl.program_id(0) * BM, gl.program_id(1) * BN, acc)


@gluon.jit
def multicast_kernel(a, b, c, steps, STAGES: gl.constexpr):
    """Each block of the cluster has its own rows of A.

    B is fetched once for both, and freed by both.
    """
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES] + a.block_shape, a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES] + b.block_shape, b.layout)
    full, empty = mbarrier.allocate_mbarrier(STAGES), mbarrier.allocate_mbarrier(STAGES)
    # in the first block; it counts both
    both_empty = mbarrier.allocate_mbarrier(STAGES, two_ctas=True)
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 1)
        mbarrier.init(both_empty.index(slot), 1)
    gl.warp_specialize(
        [
            (ring_consumer, (c, a_tiles, b_tiles, full, empty, both_empty, steps)),
            (ring_producer, (a, b, a_tiles, b_tiles, full, empty, both_empty, steps)),
        ],
        [1],
        [40],
    )


@triton.jit
def split_k_kernel(a, b, c, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n, k = tl.program_id(0) * BM, tl.program_id(1) * BN, tl.program_id(2) * BK
    c.atomic_add([m, n], tl.dot(a.load([m, k]), b.load([k, n])))


@gluon.jit
def im2col_kernel(x, out, height, width, STEPS: gl.constexpr, LOWER: gl.constexpr):
    """One tap's patch of a 3x3 convolution: TMA in, ordinary loads out.

    `height` and `width` are the output's.
    """
    PIXELS: gl.constexpr = x.block_shape[0]
    CHANNELS: gl.constexpr = x.block_shape[1]
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    first, tap = gl.program_id(0) * PIXELS, gl.program_id(1)
    image, row, column = first // (height * width), first // width % height, first % width
    corner = [image, row * STEPS[0] + LOWER[0], column * STEPS[1] + LOWER[1], 0]
    tile, full = (
        gl.allocate_shared_memory(x.dtype, x.block_shape, x.layout),
        mbarrier.allocate_mbarrier(),
    )
    mbarrier.init(full, 1)
    mbarrier.expect(full, x.block_type.nbytes)
    tma.async_load_im2col(x, corner, [(tap // 3).to(gl.int16), (tap % 3).to(gl.int16)], full, tile)
    mbarrier.wait(full, 0)
    start = (tap * gl.num_programs(0) * PIXELS + first) * CHANNELS
    gl.store(out + start + row_major(PIXELS, CHANNELS, blocked), tile.load(blocked))


@triton.jit
def gather_kernel(table, picks, out, ROWS: tl.constexpr):
    COLUMNS: tl.constexpr = table.block_shape[1]
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tl.store(
        out + rows[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :],
        table.gather(tl.load(picks + rows), 8),
    )


@gluon.jit
def through_tmem(
    x, out, ROWS: gl.constexpr, STRIDE: gl.constexpr, STORE: gl.constexpr, LOAD: gl.constexpr
):
    tile = blackwell.allocate_tensor_memory(
        x.dtype.element_ty, [ROWS, 32], TensorMemoryLayout((ROWS, 32), STRIDE)
    )
    before: gl.constexpr = tile.get_reg_layout(instr_variant=STORE)
    after: gl.constexpr = tile.get_reg_layout(instr_variant=LOAD)
    tile.store(gl.load(x + row_major(ROWS, 32, before)))
    gl.store(out + row_major(ROWS, 32, after), tile.load(after))


@gluon.jit
def shapes_kernel(x, halves, out, halves_out):
    """Store to tensor memory in one shape and load in another, so that errors cannot cancel."""
    through_tmem(x, out, 128, 1, "32x32b", "16x64b")
    through_tmem(x, out + 4096, 128, 1, "16x128b", "32x32b")
    through_tmem(x, out + 2 * 4096, 128, 1, "32x32b", "16x256b")
    # with 64 rows, Triton stores by 16x32bx2
    through_tmem(x, out + 3 * 4096, 64, 1, "32x32b", "16x256b")
    through_tmem(halves, halves_out, 128, 2, "32x32b", "16x256b")


@gluon.jit
def copied_operand_kernel(a, b, c):
    """A goes to tensor memory by `tcgen05.cp`, and the product follows with no wait."""
    x, y = shared_tile(a), shared_tile(b)
    left = blackwell.allocate_tensor_memory(
        a.dtype, a.block_shape, TensorMemoryLayout((128, a.block_shape[1]), 1)
    )
    acc = blackwell.allocate_tensor_memory(
        gl.float32, c.block_shape, TensorMemoryLayout((128, c.block_shape[1]), 1)
    )
    full, done = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.init(done, 1)
    mbarrier.expect(full, a.block_type.nbytes + b.block_type.nbytes)
    tma.async_load(a, [0, 0], full, x)
    tma.async_load(b, [0, 0], full, y)
    mbarrier.wait(full, 0, deps=[x, y])
    blackwell.tcgen05_copy(x, left)
    blackwell.tcgen05_mma(left, y.permute([1, 0]), acc, use_acc=False, mbarriers=[done])
    mbarrier.wait(done, 0, deps=[x, y])
    mbarrier.invalidate(full)
    mbarrier.invalidate(done)
    store_tile(c, 0, 0, acc.load())


@triton.jit
def persistent_kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    across = tl.cdiv(N, BN)
    for tile in tl.range(
        tl.program_id(0),
        tl.cdiv(M, BM) * across,
        tl.num_programs(0),
        flatten=True,
        warp_specialize=True,
    ):
        m, n = tile // across * BM, tile % across * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            acc = tl.dot(a.load([m, step * BK]), b.load([n, step * BK]).T, acc)
        c.store([m, n], acc.to(tl.float16))


@gluon.jit
def pair_kernel(a, b, c, steps, PAIRED: gl.constexpr):
    """Two blocks make one product.

    Each holds half the rows of A and of the result, and half the columns of B. If they are not
    PAIRED, each has all of B and multiplies by itself, but releases the stage in both.
    """
    BM: gl.constexpr = a.block_shape[0]
    BK: gl.constexpr = a.block_shape[1]
    BN: gl.constexpr = b.block_shape[1]
    m, n = gl.program_id(0) * BM, gl.program_id(1) * BN
    x, y = shared_tile(a), shared_tile(b)
    layout: gl.constexpr = TensorMemoryLayout(
        (128 if BM >= 256 else 64, BN), 1, c.layout.cga_layout, two_ctas=PAIRED
    )
    acc = blackwell.allocate_tensor_memory(gl.float32, [BM, BN], layout)
    full, empty = mbarrier.allocate_mbarrier(two_ctas=PAIRED), mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.init(empty, blackwell.tcgen05_mma_barrier_count([x, y], True, PAIRED))
    # ahead of the loop, where Triton puts its cluster barrier
    mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
    for step in range(steps):
        tma.async_load(a, [m, step * BK], full, x, multicast=True)
        tma.async_load(b, [step * BK, n], full, y, multicast=True)
        mbarrier.wait(full, step % 2, deps=[x, y])
        blackwell.tcgen05_mma(x, y, acc, use_acc=step > 0, multicast=True, mbarriers=[empty])
        mbarrier.wait(empty, step % 2, deps=[x, y])
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta, pred=step + 1 < steps)
    mbarrier.invalidate(full)
    mbarrier.invalidate(empty)
    store_tile(c, m, n, acc.load())


@gluon.jit
def pair_loader(a, b, a_tiles, b_tiles, full, empty, tiles, steps):
    STAGES: gl.constexpr = a_tiles.shape[0]
    for turn in range(tiles * steps):
        slot, k = turn % STAGES, turn % steps * a.block_shape[1]
        mbarrier.wait(empty.index(slot), (turn // STAGES + 1) % 2)
        mbarrier.expect(full.index(slot), a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(
            a, [gl.program_id(0) * a.block_shape[0], k], full.index(slot), a_tiles.index(slot)
        )
        tma.async_load(
            b, [k, turn // steps * b.block_shape[1]], full.index(slot), b_tiles.index(slot)
        )


@gluon.jit
def pair_multiplier(a_tiles, b_tiles, accs, full, empty, ready, drained, tiles, steps):
    STAGES: gl.constexpr = a_tiles.shape[0]
    for tile in range(tiles):
        mbarrier.wait(drained.index(tile % 2), (tile // 2 + 1) % 2)
        for step in range(steps):
            turn = tile * steps + step
            slot = turn % STAGES
            mbarrier.wait(full.index(slot), turn // STAGES % 2)
            x, y = a_tiles.index(slot), b_tiles.index(slot)
            blackwell.tcgen05_mma(
                x, y, accs.index(tile % 2), use_acc=step > 0, mbarriers=[empty.index(slot)]
            )
        blackwell.tcgen05_commit(ready.index(tile % 2))


@gluon.jit
def pair_writer(c, accs, ready, drained, tiles):
    for tile in range(tiles):
        mbarrier.wait(ready.index(tile % 2), tile // 2 % 2)
        values = accs.index(tile % 2).load()
        mbarrier.arrive(drained.index(tile % 2))
        store_tile(c, gl.program_id(0) * c.block_shape[0], tile * c.block_shape[1], values)


@gluon.jit
def pair_ring_kernel(a, b, c, tiles, steps, STAGES: gl.constexpr):
    """As in the fastest matmuls: a persistent pair of blocks, three roles and two accumulators."""
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES] + a.block_shape, a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES] + b.block_shape, b.layout)
    layout: gl.constexpr = TensorMemoryLayout(
        (128, c.block_shape[1]), 1, c.layout.cga_layout, two_ctas=True
    )
    accs = blackwell.allocate_tensor_memory(gl.float32, [2] + c.block_shape, layout)
    full, empty = (
        mbarrier.allocate_mbarrier(STAGES, two_ctas=True),
        mbarrier.allocate_mbarrier(STAGES),
    )
    ready, drained = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2, two_ctas=True)
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 1)
    for half in gl.static_range(2):
        mbarrier.init(ready.index(half), 1)
        mbarrier.init(drained.index(half), 1)
    gl.warp_specialize(
        [
            (pair_writer, (c, accs, ready, drained, tiles)),
            (pair_multiplier, (a_tiles, b_tiles, accs, full, empty, ready, drained, tiles, steps)),
            (pair_loader, (a, b, a_tiles, b_tiles, full, empty, tiles, steps)),
        ],
        [1, 1],
        [40, 40],
    )


@triton.jit
def tiled_scales(scales, row, step, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Undo `pack_scales`.

    The compiler recognises this permutation, and leaves it to `tcgen05.cp`.
    """
    tile = scales.load([row // 128, step * (COLUMNS // 4), 0, 0]).reshape(
        ROWS // 128, COLUMNS // 4, 32, 4, 4
    )
    return tile.trans(0, 3, 2, 1, 4).reshape(ROWS, COLUMNS)


@triton.jit
def scaled_kernel(
    a, b, a_scales, b_scales, c, N, steps, A: tl.constexpr, B: tl.constexpr, SCALES: tl.constexpr
):
    BM: tl.constexpr = a.block_shape[0]
    BN: tl.constexpr = b.block_shape[0]
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        x, y = a.load([m, step * a.block_shape[1]]), b.load([n, step * b.block_shape[1]])
        s, t = (
            tiled_scales(a_scales, m, step, BM, SCALES),
            tiled_scales(b_scales, n, step, BN, SCALES),
        )
        acc = tl.dot_scaled(x, s, A, y.T, t, B, acc)
    tl.store(c + (m + tl.arange(0, BM)[:, None]) * N + n + tl.arange(0, BN)[None, :], acc)


@gluon.jit
def copied_scales(source, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SPLIT: gl.constexpr):
    """From the order of `pack_scales` in shared memory to tensor memory."""
    scales = blackwell.allocate_tensor_memory(
        source.dtype, [ROWS, COLUMNS], blackwell.TensorMemoryScalesLayout(SPLIT)
    )
    tile = source.reshape([ROWS // 128, COLUMNS // 4, 32, 4, 4]).permute([0, 3, 2, 1, 4])
    blackwell.tcgen05_copy(tile.reshape([ROWS, COLUMNS]), scales)
    return scales


@gluon.jit
def scaled_pair_kernel(a, b, a_scales, b_scales, c):
    """One nvfp4 product by two blocks. Each holds half of B, but all of B's scales."""
    x, y, s, t = shared_tile(a), shared_tile(b), shared_tile(a_scales), shared_tile(b_scales)
    layout: gl.constexpr = TensorMemoryLayout((128, 256), 1, c.layout.cga_layout, two_ctas=True)
    acc = blackwell.allocate_tensor_memory(gl.float32, [256, 256], layout)
    full, done = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.init(done, 1)
    mbarrier.expect(
        full,
        a.nbytes_per_cta + b.nbytes_per_cta + a_scales.nbytes_per_cta + b_scales.nbytes_per_cta,
    )
    tma.async_load(a, [0, 0], full, x)
    tma.async_load(b, [0, 0], full, y)
    tma.async_load(a_scales, [0, 0, 0, 0], full, s)
    tma.async_load(b_scales, [0, 0, 0, 0], full, t, multicast=True)
    mbarrier.wait(full, 0, deps=[x, y, s, t])
    of_rows, of_columns = copied_scales(s, 256, 8, [[1, 0]]), copied_scales(t, 256, 8, [[0, 0]])
    blackwell.tcgen05_mma_scaled(
        x,
        y.permute([1, 0]),
        acc,
        of_rows,
        of_columns,
        "e2m1",
        "e2m1",
        use_acc=False,
        mbarriers=[done],
    )
    mbarrier.wait(done, 0, deps=[x, y, s, t])
    mbarrier.invalidate(full)
    mbarrier.invalidate(done)
    store_tile(c, 0, 0, acc.load())


@gluon.jit
def stealing_kernel(x, out, launches, layout: gl.constexpr):
    """Add one row to `out`, then take over the rows of all the programs that have not started."""
    WIDTH: gl.constexpr = 256
    answer = gl.allocate_shared_memory(
        gl.int64, [2], mbarrier.MBarrierLayout([[0]] * (gl.num_ctas() - 1))
    )
    answered = mbarrier.allocate_mbarrier()
    mbarrier.init(answered, 1)
    gl.atomic_add(launches, 1, sem="relaxed")
    i, j, phase, busy = gl.program_id(0), gl.program_id(1), gl.to_tensor(0), gl.to_tensor(True)
    while busy:
        mbarrier.expect(answered, 16)
        clc.try_cancel(answer, answered)
        at = (j * gl.num_programs(0) + i) * WIDTH + gl.arange(0, WIDTH, layout)
        gl.atomic_add(out + at, gl.load(x + at), sem="relaxed")
        mbarrier.wait(answered, phase)
        result = clc.load_result(answer)
        busy, phase = result.is_canceled(), phase ^ 1
        if busy:
            i, j = result.program_id(0), result.program_id(1)
        hopper.fence_async_shared()  # the next answer overwrites what every block has just read
        if gl.num_ctas() > 1:
            cluster.barrier()
        else:
            gl.barrier()
