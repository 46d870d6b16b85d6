"""Kernels in plain Triton for the published timings. They are never run."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, out, size):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    columns, depth = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :], tl.arange(0, 64)
    left, right = a + rows * size + depth[None, :], b + depth[:, None] * size + columns
    acc = tl.zeros((128, 256), tl.float32)
    for _ in range(size // 64):
        acc = tl.dot(tl.load(left), tl.load(right), acc)
        left, right = left + 64, right + 64 * size
    tl.store(out + rows * size + columns, acc.to(tl.float16))


@triton.jit
def matmul_by_tma(a, b, out, steps, ROLES: tl.constexpr):
    row, column = tl.program_id(0) * 128, tl.program_id(1) * out.block_shape[1]
    acc = tl.zeros(out.block_shape, tl.float32)
    for k in tl.range(steps, warp_specialize=ROLES):
        acc = tl.dot(a.load([row, 64 * k]), b.load([64 * k, column]), acc)
    out.store([row, column], acc.to(tl.float16))


@triton.jit
def attention(q, k, v, out, length, scale, TM: tl.constexpr):
    head, within = tl.program_id(1) * length * 128, tl.arange(0, 128)[None, :]
    mine = head + (tl.program_id(0) * TM + tl.arange(0, TM)[:, None]) * 128 + within
    theirs = head + tl.arange(0, 64)[:, None] * 128 + within
    query, acc = tl.load(q + mine), tl.zeros((TM, 128), tl.float32)
    peak, total = tl.full((TM,), -1e30, tl.float32), tl.zeros((TM,), tl.float32)
    for start in range(0, length, 64):
        scores = tl.dot(query, tl.load(k + start * 128 + theirs).T)
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        values = tl.load(v + start * 128 + theirs)
        acc = tl.dot(weights.to(tl.float16), values, acc * decay[:, None])
    tl.store(out + mine, (acc / total[:, None]).to(tl.float16))


@triton.jit
def softmax(x, out, length, WIDTH: tl.constexpr):
    at = tl.program_id(0) * length + tl.arange(0, WIDTH)
    row = tl.load(x + at)
    e = tl.exp(row - tl.max(row))
    tl.store(out + at, e * (1 / tl.sum(e)))


@triton.jit
def softmax_in_two_passes(x, out, length, WIDTH: tl.constexpr):
    at = tl.program_id(0) * length + tl.arange(0, WIDTH)
    peak, total = tl.full((WIDTH,), -1e30, tl.float32), tl.zeros((WIDTH,), tl.float32)
    for start in range(0, length, WIDTH):
        piece = tl.load(x + start + at)
        higher = tl.maximum(peak, piece)
        peak, total = higher, total * tl.exp(peak - higher) + tl.exp(piece - higher)
    top = tl.max(peak)
    inverse = 1 / tl.sum(total * tl.exp(peak - top))
    for start in range(0, length, WIDTH):
        tl.store(out + start + at, tl.exp(tl.load(x + start + at) - top) * inverse)


@triton.jit
def triad(a, b, c, out):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(out + at, tl.load(a + at) * tl.load(b + at) + tl.load(c + at))
