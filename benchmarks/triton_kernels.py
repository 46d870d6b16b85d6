"""The workloads in Triton. `triton_calls` gives their arguments.

Like their twins in the tile language, these check bounds and take sizes and outer strides at run
time. A name that ends in _tma takes tensor descriptors, and one that ends in _ws builds them on the
device, so that it can ask for warp specialisation.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)
GROUP_ROWS = tl.constexpr(8)


@triton.jit
def add(x, y, out, n, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def transpose(x, out, m, n, ldx, ldo, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (i < m) & (j < n)
    tl.store(out + j * ldo + i, tl.load(x + i * ldx + j, inside), inside)


@triton.jit
def softmax(x, out, n, ldx, ldo, WIDTH: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, WIDTH)
    v = tl.load(x + row * ldx + j, j < n, -float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v))
    tl.store(out + row * ldo + j, e / tl.sum(e), j < n)


@triton.jit
def softmax_fast(x, out, n, ldx, ldo, WIDTH: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, WIDTH)
    v = tl.load(x + row * ldx + j, j < n, -float("inf")).to(tl.float32)
    e = tl.exp2((v - tl.max(v)) * LOG2_E)
    tl.store(out + row * ldo + j, e * (1.0 / tl.sum(e)), j < n)


@triton.jit
def layer_norm(x, gain, bias, out, n, ldx, ldo, eps, WIDTH: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, WIDTH)
    v = tl.load(x + row * ldx + j, j < n, 0.0).to(tl.float32)
    centred = tl.where(j < n, v - tl.sum(v) / n, 0.0)
    variance = tl.sum(centred * centred) / n
    g = tl.load(gain + j, j < n).to(tl.float32)
    b = tl.load(bias + j, j < n).to(tl.float32)
    tl.store(out + row * ldo + j, centred * tl.rsqrt(variance + eps) * g + b, j < n)


@triton.jit
def grouped_tile(block, rows, cols):
    top = block // (GROUP_ROWS * cols) * GROUP_ROWS
    height = tl.minimum(rows - top, GROUP_ROWS)
    within = block - top * cols
    return top + within % height, within // height


@triton.jit
def product_tile(
    a, b, out, i, j, m, n, k, lda, ldb, ldo, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    rows, cols, depth = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN), tl.arange(0, TK)
    # Wrapping the outer indices keeps their bounds checks out of the loop.
    a += (rows % m)[:, None] * lda + depth[None, :]
    b += depth[:, None] * ldb + (cols % n)[None, :]
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(k, TK)):
        live = depth < k - step * TK
        acc = tl.dot(tl.load(a, live[None, :], 0.0), tl.load(b, live[:, None], 0.0), acc)
        a += TK
        b += TK * ldb
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(out + rows[:, None] * ldo + cols[None, :], acc, inside)


@triton.jit
def product_tile_tma(a, b, out, i, j, k, SPLIT: tl.constexpr):
    TM: tl.constexpr = out.block_shape[0]
    TN: tl.constexpr = out.block_shape[1]
    TK: tl.constexpr = a.block_shape[1]
    acc = tl.zeros((TM, TN), tl.float32)
    for step in tl.range(tl.cdiv(k, TK), warp_specialize=SPLIT):
        acc = tl.dot(a.load([i * TM, step * TK]), b.load([step * TK, j * TN]), acc)
    out.store([i * TM, j * TN], acc.to(tl.float16))


@triton.jit
def described(
    a, b, out, m, n, k, lda, ldb, ldo, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    return (
        tl.make_tensor_descriptor(a, [m, k], [lda, 1], [TM, TK]),
        tl.make_tensor_descriptor(b, [k, n], [ldb, 1], [TK, TN]),
        tl.make_tensor_descriptor(out, [m, n], [ldo, 1], [TM, TN]),
    )


@triton.jit
def matmul(a, b, out, m, n, k, lda, ldb, ldo, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    product_tile(a, b, out, i, j, m, n, k, lda, ldb, ldo, TM, TN, TK)


@triton.jit
def matmul_tma(a, b, out, m, n, k, TM: tl.constexpr, TN: tl.constexpr):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    product_tile_tma(a, b, out, i, j, k, False)


@triton.jit
def matmul_ws(
    a, b, out, m, n, k, lda, ldb, ldo, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    # Triton 3.9 fails to warp-specialise this for sm_90 with descriptors built on the host.
    a, b, out = described(a, b, out, m, n, k, lda, ldb, ldo, TM, TN, TK)
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    product_tile_tma(a, b, out, i, j, k, True)


@triton.jit
def reweigh(scores, scale, peak, total, acc):
    """One online-softmax step; the caller adds weights @ values to the returned acc."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    return weights.to(tl.float16), new_peak, total, acc * decay[:, None]


@triton.jit
def attention(
    q, k, v, out, n, head_stride, ld, scale, TM: tl.constexpr, TN: tl.constexpr, D: tl.constexpr
):
    top, base = tl.program_id(0) * TM, tl.program_id(1).to(tl.int64) * head_stride
    rows, cols, d = top + tl.arange(0, TM)[:, None], tl.arange(0, TN), tl.arange(0, D)[None, :]
    query = tl.load(q + base + rows * ld + d, rows < n, 0.0)
    k += base
    v += base
    offsets = cols[:, None] * ld + d
    scale *= LOG2_E
    peak = tl.full((TM,), -float("inf"), tl.float32)
    total, acc = tl.zeros((TM,), tl.float32), tl.zeros((TM, D), tl.float32)
    for start in range(0, top, TN):
        scores = tl.dot(query, tl.load(k + start * ld + offsets).T)
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, tl.load(v + start * ld + offsets), acc)
    for start in range(top, tl.minimum(top + TM, n), TN):
        live = (start + cols < n)[:, None]
        scores = tl.dot(query, tl.load(k + start * ld + offsets, live, 0.0).T)
        scores = tl.where(start + cols[None, :] <= rows, scores, -float("inf"))
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, tl.load(v + start * ld + offsets, live, 0.0), acc)
    tl.store(out + base + rows * ld + d, acc * (1.0 / total)[:, None], rows < n)


@triton.jit
def attention_tma(q, k, v, out, n, scale, TM: tl.constexpr, TN: tl.constexpr, D: tl.constexpr):
    top, head = tl.program_id(0) * TM, tl.program_id(1)
    rows = top + tl.arange(0, TM)[:, None]
    query = q.load([head, top, 0]).reshape(TM, D)
    scale *= LOG2_E
    peak = tl.full((TM,), -float("inf"), tl.float32)
    total, acc = tl.zeros((TM,), tl.float32), tl.zeros((TM, D), tl.float32)
    for start in range(0, top, TN):
        scores = tl.dot(query, k.load([head, start, 0]).reshape(TN, D).T)
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, v.load([head, start, 0]).reshape(TN, D), acc)
    for start in range(top, tl.minimum(top + TM, n), TN):
        scores = tl.dot(query, k.load([head, start, 0]).reshape(TN, D).T)
        scores = tl.where(start + tl.arange(0, TN)[None, :] <= rows, scores, -float("inf"))
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, v.load([head, start, 0]).reshape(TN, D), acc)
    out.store([head, top, 0], (acc * (1.0 / total)[:, None]).to(tl.float16).reshape(1, TM, D))


@triton.jit
def attention_ws(
    q, k, v, out, n, head_stride, ld, scale, TM: tl.constexpr, TN: tl.constexpr, D: tl.constexpr
):
    top, base = tl.program_id(0) * TM, tl.program_id(1).to(tl.int64) * head_stride
    q = tl.make_tensor_descriptor(q + base, [n, D], [ld, 1], [TM, D])
    k = tl.make_tensor_descriptor(k + base, [n, D], [ld, 1], [TN, D])
    v = tl.make_tensor_descriptor(v + base, [n, D], [ld, 1], [TN, D])
    out = tl.make_tensor_descriptor(out + base, [n, D], [ld, 1], [TM, D])
    rows, query = top + tl.arange(0, TM)[:, None], q.load([top, 0])
    scale *= LOG2_E
    peak = tl.full((TM,), -float("inf"), tl.float32)
    total, acc = tl.zeros((TM,), tl.float32), tl.zeros((TM, D), tl.float32)
    # Every step is masked, as Triton 3.9 fails to warp-specialise the two-loop form.
    for start in tl.range(0, tl.minimum(top + TM, n), TN, warp_specialize=True):
        scores = tl.dot(query, k.load([start, 0]).T)
        scores = tl.where(start + tl.arange(0, TN)[None, :] <= rows, scores, -float("inf"))
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, v.load([start, 0]), acc)
    out.store([top, 0], (acc * (1.0 / total)[:, None]).to(tl.float16))


@triton.jit
def conv3x3(
    x, w, out, pixels, height, width, c, f, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    pixel = tl.program_id(0) * TM + tl.arange(0, TM)[:, None]
    filters, depth = tl.program_id(1) * TN + tl.arange(0, TN)[None, :], tl.arange(0, TK)
    row, col = pixel // width % height, pixel % width
    x += pixel * c + depth[None, :]
    w += depth[:, None] * f + filters
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(9 * tl.cdiv(c, TK)):
        first, tap = step // 9 * TK, step % 9
        dy, dx, live = tap // 3 - 1, tap % 3 - 1, depth < c - first
        # One unsigned comparison checks both ends of a range.
        inside = ((row + dy).to(tl.uint32) < height) & ((col + dx).to(tl.uint32) < width)
        inside &= (pixel < pixels) & live[None, :]
        patch = tl.load(x + ((dy * width + dx) * c + first), inside, 0.0)
        taps = tl.load(w + (tap * c + first) * f, live[:, None] & (filters < f), 0.0)
        acc = tl.dot(patch, taps, acc)
    tl.store(out + pixel * f + filters, acc, (pixel < pixels) & (filters < f))


@triton.jit
def silu_and_multiply(x, out, n, ldx, ldo, TILE: tl.constexpr):
    row, j = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + row * ldx + j, j < n).to(tl.float32)
    up = tl.load(x + row * ldx + n + j, j < n).to(tl.float32)
    silu = libdevice.fast_dividef(gate, 1.0 + tl.exp2(gate * -LOG2_E))
    tl.store(out + row * ldo + j, silu * up, j < n)


@triton.jit
def decode(
    q,
    k,
    v,
    out,
    m,
    n,
    q_stride,
    k_stride,
    ld,
    scale,
    TM: tl.constexpr,
    TN: tl.constexpr,
    D: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)
    rows, cols, d = tl.arange(0, TM)[:, None], tl.arange(0, TN), tl.arange(0, D)[None, :]
    query = tl.load(q + head * q_stride + rows * ld + d, rows < m, 0.0)
    k += head * k_stride
    v += head * k_stride
    offsets, whole = cols[:, None] * ld + d, n // TN * TN
    scale *= LOG2_E
    peak = tl.full((TM,), -float("inf"), tl.float32)
    total, acc = tl.zeros((TM,), tl.float32), tl.zeros((TM, D), tl.float32)
    for start in range(0, whole, TN):
        scores = tl.dot(query, tl.load(k + start * ld + offsets).T)
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, tl.load(v + start * ld + offsets), acc)
    if whole < n:
        live = whole + cols < n
        scores = tl.dot(query, tl.load(k + whole * ld + offsets, live[:, None], 0.0).T)
        scores = tl.where(live[None, :], scores, -float("inf"))
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, tl.load(v + whole * ld + offsets, live[:, None], 0.0), acc)
    tl.store(out + head * q_stride + rows * ld + d, acc * (1.0 / total)[:, None], rows < m)


@triton.jit
def decode_tma(q, k, v, out, n, scale, TM: tl.constexpr, TN: tl.constexpr, D: tl.constexpr):
    head, whole = tl.program_id(0), n // TN * TN
    query = q.load([head, 0, 0]).reshape(TM, D)
    scale *= LOG2_E
    peak = tl.full((TM,), -float("inf"), tl.float32)
    total, acc = tl.zeros((TM,), tl.float32), tl.zeros((TM, D), tl.float32)
    for start in range(0, whole, TN):
        scores = tl.dot(query, k.load([head, start, 0]).reshape(TN, D).T)
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, v.load([head, start, 0]).reshape(TN, D), acc)
    if whole < n:
        scores = tl.dot(query, k.load([head, whole, 0]).reshape(TN, D).T)
        scores = tl.where(whole + tl.arange(0, TN)[None, :] < n, scores, -float("inf"))
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, v.load([head, whole, 0]).reshape(TN, D), acc)
    out.store([head, 0, 0], (acc * (1.0 / total)[:, None]).to(tl.float16).reshape(1, TM, D))


@triton.jit
def persistent(
    a,
    b,
    out,
    m,
    n,
    k,
    lda,
    ldb,
    ldo,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    FLATTEN: tl.constexpr,
):
    rows, cols = tl.cdiv(m, TM), tl.cdiv(n, TN)
    for tile in tl.range(tl.program_id(0), rows * cols, tl.num_programs(0), flatten=FLATTEN):
        i, j = grouped_tile(tile, rows, cols)
        product_tile(a, b, out, i, j, m, n, k, lda, ldb, ldo, TM, TN, TK)


@triton.jit
def persistent_tma(a, b, out, m, n, k, TM: tl.constexpr, TN: tl.constexpr, FLATTEN: tl.constexpr):
    rows, cols = tl.cdiv(m, TM), tl.cdiv(n, TN)
    for tile in tl.range(tl.program_id(0), rows * cols, tl.num_programs(0), flatten=FLATTEN):
        i, j = grouped_tile(tile, rows, cols)
        product_tile_tma(a, b, out, i, j, k, False)


@triton.jit
def persistent_ws(
    a, b, out, m, n, k, lda, ldb, ldo, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    a, b, out = described(a, b, out, m, n, k, lda, ldb, ldo, TM, TN, TK)
    rows, cols = tl.cdiv(m, TM), tl.cdiv(n, TN)
    for tile in tl.range(tl.program_id(0), rows * cols, tl.num_programs(0), warp_specialize=True):
        i, j = grouped_tile(tile, rows, cols)
        product_tile_tma(a, b, out, i, j, k, False)


@triton.jit
def table_entry(table, index: tl.constexpr):
    """Triton specialises on no value that it loads, so its alignment is promised here."""
    return tl.multiple_of(tl.load(table + index).to(tl.int32), 16)


@triton.jit
def table_pointer(table, index: tl.constexpr):
    return tl.multiple_of(tl.load(table + index).to(tl.pointer_type(tl.float16)), 16)


@triton.jit
def grouped(table, groups, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr, TMA: tl.constexpr):
    """A row of `table` has three addresses, then m, n and k, then three row strides."""
    tile, first = tl.program_id(0), 0
    for group in range(groups):
        row = table + 9 * group
        a, b, out = table_pointer(row, 0), table_pointer(row, 1), table_pointer(row, 2)
        m, n, k = table_entry(row, 3), table_entry(row, 4), table_entry(row, 5)
        lda, ldb, ldo = table_entry(row, 6), table_entry(row, 7), table_entry(row, 8)
        cols = tl.cdiv(n, TN)
        end = first + tl.cdiv(m, TM) * cols
        if TMA:
            left, right, result = described(a, b, out, m, n, k, lda, ldb, ldo, TM, TN, TK)
        while tile < end:
            i, j = (tile - first) // cols, (tile - first) % cols
            if TMA:
                product_tile_tma(left, right, result, i, j, k, False)
            else:
                product_tile(a, b, out, i, j, m, n, k, lda, ldb, ldo, TM, TN, TK)
            tile += tl.num_programs(0)
        first = end


# For sm_90, Triton's fp8 `dot` keeps the whole sum in the tensor cores, as `use_fast_acc` does.
@triton.jit
def fp8(
    a, b, out, m, n, k, lda, ldb, ldo, scale, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    rows, cols, depth = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN), tl.arange(0, TK)
    a += (rows % m)[:, None] * lda + depth[None, :]
    b += (cols % n)[None, :] * ldb + depth[:, None]
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(k, TK)):
        live = depth < k - step * TK
        acc = tl.dot(tl.load(a, live[None, :], 0.0), tl.load(b, live[:, None], 0.0), acc)
        a += TK
        b += TK
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(out + rows[:, None] * ldo + cols[None, :], acc * scale, inside)


@triton.jit
def fp8_tma(
    a,
    b,
    out,
    m,
    n,
    k,
    scale,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    SPLIT: tl.constexpr,
):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    acc = tl.zeros((TM, TN), tl.float32)
    for step in tl.range(tl.cdiv(k, TK), warp_specialize=SPLIT):
        acc = tl.dot(a.load([i * TM, step * TK]), b.load([j * TN, step * TK]).T, acc)
    out.store([i * TM, j * TN], (acc * scale).to(tl.float16))


@triton.jit
def fp8_ws(
    a, b, out, m, n, k, lda, ldb, ldo, scale, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    a = tl.make_tensor_descriptor(a, [m, k], [lda, 1], [TM, TK])
    b = tl.make_tensor_descriptor(b, [n, k], [ldb, 1], [TN, TK])
    out = tl.make_tensor_descriptor(out, [m, n], [ldo, 1], [TM, TN])
    fp8_tma(a, b, out, m, n, k, scale, TM, TN, TK, True)
