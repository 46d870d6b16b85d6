"""Kernels in Gluon with the schedules that the published timings have. They are never run."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@gluon.constexpr_function
def product_layout(rows, columns, warps):
    along_rows = min(warps, rows // 16)
    across = warps // along_rows
    return gl.NVMMADistributedLayout([3, 0], [along_rows, across], [16, columns // across, 16])


@gluon.jit
def stages_for(source, STAGES: gl.constexpr):
    shape: gl.constexpr = source.block_type.shape
    return gl.allocate_shared_memory(gl.float16, [STAGES, shape[0], shape[1]], source.layout)


@gluon.jit
def mbarriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    found = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(found.index(i), ARRIVALS)
    return found


@gluon.jit
def corner(tile, out, m):
    TM: gl.constexpr = out.block_type.shape[0]
    return tile % gl.cdiv(m, TM) * TM, tile // gl.cdiv(m, TM) * out.block_type.shape[1]


@gluon.jit
def fill(a, b, lefts, rights, full, count, row, column, step, wanted):
    stage, depth = count % lefts.shape[0], step * lefts.shape[2]
    mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes, wanted)
    tma.async_load(a, [row, depth], full.index(stage), lefts.index(stage), wanted)
    tma.async_load(b, [depth, column], full.index(stage), rights.index(stage), wanted)


@gluon.jit
def multiply(lefts, rights, full, count, acc, IN_FLIGHT: gl.constexpr):
    stage = count % lefts.shape[0]
    mbarrier.wait(full.index(stage), count // lefts.shape[0] & 1)
    acc = hopper.warpgroup_mma(lefts.index(stage), rights.index(stage), acc, is_async=True)
    return hopper.warpgroup_mma_wait(IN_FLIGHT, [acc])


@gluon.jit
def zero_sum(out):
    shape: gl.constexpr = out.block_type.shape
    return gl.zeros(shape, gl.float32, product_layout(shape[0], shape[1], gl.num_warps()))


@gluon.jit
def write(acc, out, pointer, n, row, column, TMA_STORE: gl.constexpr):
    if TMA_STORE:
        buffer = gl.allocate_shared_memory(gl.float16, out.block_type.shape, out.layout)
        tma.store_wait(0)
        buffer.store(acc.to(gl.float16))
        hopper.fence_async_shared()
        tma.async_store(out, [row, column], buffer)
    else:
        rows = row + gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
        columns = column + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
        gl.store(pointer + rows[:, None] * n + columns[None, :], acc.to(gl.float16))


@gluon.jit
def matmul(
    a, b, out, pointer, m, n, steps, tiles,
    STAGES: gl.constexpr, IN_FLIGHT: gl.constexpr,
    PERSISTENT: gl.constexpr, TMA_STORE: gl.constexpr,
):  # fmt: skip
    """The warps that multiply also load. If persistent, they start the next tile's loads early."""
    lefts, rights, full = stages_for(a, STAGES), stages_for(b, STAGES), mbarriers(STAGES, 1)
    AHEAD: gl.constexpr = STAGES - 1 - IN_FLIGHT
    row, column = corner(gl.program_id(0), out, m)
    for early in gl.static_range(AHEAD):
        fill(a, b, lefts, rights, full, early, row, column, early, True)
    count = 0
    gl.assume(steps > 0)
    for turn in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0)) if PERSISTENT else 1):
        acc = zero_sum(out)
        for step in range(steps):
            wanted = step + AHEAD < steps
            fill(a, b, lefts, rights, full, count + AHEAD, row, column, step + AHEAD, wanted)
            acc = multiply(lefts, rights, full, count, acc, IN_FLIGHT)
            count += 1
        result = hopper.warpgroup_mma_wait(0, [acc]) if IN_FLIGHT else acc
        done_row, done_column = row, column
        if PERSISTENT:
            tile = gl.program_id(0) + (turn + 1) * gl.num_programs(0)
            row, column = corner(tile, out, m)
            for first in gl.static_range(AHEAD):
                fill(a, b, lefts, rights, full, count + first, row, column, first, tile < tiles)
        write(result, out, pointer, n, done_row, done_column, TMA_STORE)
    tma.store_wait(0)


@gluon.jit
def _load_operands(a, b, out, lefts, rights, full, empty, m, steps, turns):
    count = 0
    for turn in range(turns):
        row, column = corner(gl.program_id(0) + turn * gl.num_programs(0), out, m)
        for step in range(steps):
            mbarrier.wait(empty.index(count % lefts.shape[0]), count // lefts.shape[0] & 1 ^ 1)
            fill(a, b, lefts, rights, full, count, row, column, step, True)
            count += 1


@gluon.jit
def _use_operands(
    out, pointer, lefts, rights, full, empty, m, n, steps, turns, TMA_STORE: gl.constexpr
):
    count = 0
    for turn in range(turns):
        row, column = corner(gl.program_id(0) + turn * gl.num_programs(0), out, m)
        acc = zero_sum(out)
        for _ in range(steps):
            acc = multiply(lefts, rights, full, count, acc, 0)
            mbarrier.arrive(empty.index(count % lefts.shape[0]))
            count += 1
        write(acc, out, pointer, n, row, column, TMA_STORE)
    tma.store_wait(0)


@gluon.jit
def matmul_with_producer(
    a, b, out, pointer, m, n, steps, tiles,
    STAGES: gl.constexpr, IN_FLIGHT: gl.constexpr,
    PERSISTENT: gl.constexpr, TMA_STORE: gl.constexpr,
):  # fmt: skip
    gl.static_assert(IN_FLIGHT == 0)
    lefts, rights = stages_for(a, STAGES), stages_for(b, STAGES)
    full, empty = mbarriers(STAGES, 1), mbarriers(STAGES, 1)
    turns = gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0)) if PERSISTENT else 1
    gl.warp_specialize(
        [
            (
                _use_operands,
                (out, pointer, lefts, rights, full, empty, m, n, steps, turns, TMA_STORE),
            ),
            (_load_operands, (a, b, out, lefts, rights, full, empty, m, steps, turns)),
        ],
        [1],
        [24],
    )


@gluon.jit
def load_tile(source, tiles, full, j, wanted):
    stage = j % tiles.shape[0]
    mbarrier.expect(full.index(stage), source.block_type.nbytes, wanted)
    tma.async_load(source, [j * tiles.shape[1], 0], full.index(stage), tiles.index(stage), wanted)


@gluon.jit
def named_barrier(TEXT: gl.constexpr):
    gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, False, 1)


@gluon.jit
def reweigh(scores, scale, peak, total):
    higher = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - higher[:, None]), gl.exp2(peak - higher)
    return weights, decay, higher, total * decay + gl.sum(weights, 1)


@gluon.jit
def _attend(
    k, v, out, query, keys, values, barriers, steps, scale,
    PART: gl.constexpr, OVERLAP: gl.constexpr, TURNS: gl.constexpr, PRODUCER: gl.constexpr,
):  # fmt: skip
    """With `OVERLAP`, a softmax runs beside the product of the last weights with their values."""
    has_query, has_keys, has_values = barriers[0], barriers[1], barriers[2]
    ROWS: gl.constexpr = query.shape[0]
    layout: gl.constexpr = product_layout(ROWS, 128, gl.num_warps())
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    zeros = gl.zeros([ROWS, 128], gl.float32, layout)
    acc = zeros
    peak = gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, layout))
    total = gl.zeros_like(peak)
    mbarrier.wait(has_query.index(0), 0)
    if OVERLAP:
        mbarrier.wait(has_keys.index(0), 0)
        scores = hopper.warpgroup_mma(query, keys.index(0).permute([1, 0]), zeros, use_acc=False)
        weights, decay, peak, total = reweigh(scores, scale, peak, total)
        last = gl.convert_layout(weights.to(gl.float16), operand)
    for j in range(OVERLAP, steps):
        i = j - OVERLAP
        if not PRODUCER:
            load_tile(k, keys, has_keys, j + 1, j + 1 < steps)
            load_tile(v, values, has_values, i + 1, i + 1 < steps)
        mbarrier.wait(has_keys.index(j % 2), j // 2 & 1)
        if TURNS:
            named_barrier("bar.sync 14, 256;" if PART else "bar.sync 15, 256;")
        transposed = keys.index(j % 2).permute([1, 0])
        first = hopper.warpgroup_mma(query, transposed, zeros, use_acc=False, is_async=True)
        if OVERLAP:
            mbarrier.wait(has_values.index(i % 2), i // 2 & 1)
            second = hopper.warpgroup_mma(last, values.index(i % 2), acc, is_async=True)
        if TURNS:
            named_barrier("bar.arrive 15, 256;" if PART else "bar.arrive 14, 256;")
        scores = hopper.warpgroup_mma_wait(OVERLAP, [first])
        if PRODUCER:
            mbarrier.arrive(barriers[3].index(j % 2))
        weights, decay, peak, total = reweigh(scores, scale, peak, total)
        if OVERLAP:
            acc, last = hopper.warpgroup_mma_wait(0, [second, last])
            last = gl.convert_layout(weights.to(gl.float16), operand)
            acc *= decay[:, None]
        else:
            mbarrier.wait(has_values.index(i % 2), i // 2 & 1)
            narrow = gl.convert_layout(weights.to(gl.float16), operand)
            acc = hopper.warpgroup_mma(narrow, values.index(i % 2), acc * decay[:, None])
        if PRODUCER:
            mbarrier.arrive(barriers[4].index(i % 2))
    if OVERLAP:
        mbarrier.wait(has_values.index((steps - 1) % 2), (steps - 1) // 2 & 1)
        acc = hopper.warpgroup_mma(last, values.index((steps - 1) % 2), acc)
    query.store((acc * (1 / total)[:, None]).to(gl.float16))
    hopper.fence_async_shared()
    tma.async_store(out, [gl.program_id(0) * 128 + PART * ROWS, 0], query)
    tma.store_wait(0)


@gluon.jit
def _load_keys(k, v, keys, values, barriers, steps):
    _, has_keys, has_values, keys_free, values_free = barriers
    for j in range(steps):
        mbarrier.wait(keys_free.index(j % 2), j // 2 & 1 ^ 1)
        load_tile(k, keys, has_keys, j, True)
        mbarrier.wait(values_free.index(j % 2), j // 2 & 1 ^ 1)
        load_tile(v, values, has_values, j, True)


@gluon.jit
def attention(
    q, k, v, out, steps, scale, OVERLAP: gl.constexpr, TURNS: gl.constexpr, PRODUCER: gl.constexpr
):
    """128 queries against tiles of 128 keys. With a producer, each warpgroup has half of them."""
    PARTS: gl.constexpr = 1 + PRODUCER
    queries, keys, values = stages_for(q, PARTS), stages_for(k, 2), stages_for(v, 2)
    barriers = mbarriers(1, 1), mbarriers(2, 1), mbarriers(2, 1)
    if PRODUCER:
        barriers = barriers + (mbarriers(2, 2), mbarriers(2, 2))  # noqa: RUF005
    mbarrier.expect(barriers[0].index(0), PARTS * q.block_type.nbytes)
    for part in gl.static_range(PARTS):
        row = gl.program_id(0) * 128 + part * 64
        tma.async_load(q, [row, 0], barriers[0].index(0), queries.index(part))
    if PRODUCER:
        gl.warp_specialize(
            [
                (_attend, (k, v, out, queries.index(0), keys, values, barriers, steps, scale, 0, OVERLAP, TURNS, 1)),  # noqa: E501
                (_attend, (k, v, out, queries.index(1), keys, values, barriers, steps, scale, 1, OVERLAP, TURNS, 1)),  # noqa: E501
                (_load_keys, (k, v, keys, values, barriers, steps)),
            ],
            [4, 1],
            [240, 24],
        )  # fmt: skip
    else:
        load_tile(k, keys, barriers[1], 0, True)
        load_tile(v, values, barriers[2], 0, True)
        _attend(k, v, out, queries.index(0), keys, values, barriers, steps, scale, 0, OVERLAP, 0, 0)
