"""The block-scaled products in Triton, which takes 8-bit scales of a power of two as uint8."""

import numpy as np
import triton
import triton.language as tl

from benchmarks.twins.calls import POINTERS, SPECIALISED, TMA, Call, Const, Descriptor, Forms
from benchmarks.twins.products import grouped_tile
from tests.workloads import Workload


@triton.jit
def by_rows(blocks, ROWS: Const, COLUMNS: Const):
    blocks = blocks.reshape(ROWS // 128, COLUMNS // 4, 32, 4, 4)
    return blocks.trans(0, 3, 2, 1, 4).reshape(ROWS, COLUMNS)


@triton.jit
def scale_pointers(x, i, blocks, ROWS: Const, COLUMNS: Const):
    bands = i * (ROWS // 128) + tl.arange(0, ROWS // 128)
    return x + bands[:, None] * blocks * 512 + tl.arange(0, 128 * COLUMNS)[None, :]


@triton.jit
def scaled(a, of_a, b, of_b, out, m, n, k, blocks, TILES: Const, KIND: Const):
    """`k` counts bytes, and `blocks` those of scales along K."""
    TM: Const = TILES[0]
    TN: Const = TILES[1]
    TK: Const = TILES[2]
    COLUMNS: Const = TILES[3]
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    rows, cols, depth = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN), tl.arange(0, TK)
    a += (rows % m)[:, None] * k + depth[None, :]
    b += (cols % n)[None, :] * k + depth[:, None]
    of_a = scale_pointers(of_a, i, blocks, TM, COLUMNS)
    of_b = scale_pointers(of_b, j, blocks, TN, COLUMNS)
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(k, TK)):
        live = depth < k - step * TK
        left, right = tl.load(a, live[None, :], 0.0), tl.load(b, live[:, None], 0.0)
        p, q = by_rows(tl.load(of_a), TM, COLUMNS), by_rows(tl.load(of_b), TN, COLUMNS)
        acc = tl.dot_scaled(left, p, KIND, right, q, KIND, acc)
        a += TK
        b += TK
        of_a += 128 * COLUMNS
        of_b += 128 * COLUMNS
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(out + rows[:, None] * n + cols[None, :], acc, inside)


@triton.jit
def scaled_tma(a, of_a, b, of_b, out, m, n, k, TILES: Const, KIND: Const, SPLIT: Const):
    TM: Const = TILES[0]
    TN: Const = TILES[1]
    TK: Const = TILES[2]
    COLUMNS: Const = TILES[3]
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    acc = tl.zeros((TM, TN), tl.float32)
    for step in tl.range(tl.cdiv(k, TK), warp_specialize=SPLIT):
        left, right = a.load([i * TM, step * TK]), b.load([j * TN, step * TK])
        p = by_rows(of_a.load([i * (TM // 128), step * (COLUMNS // 4), 0, 0]), TM, COLUMNS)
        q = by_rows(of_b.load([j * (TN // 128), step * (COLUMNS // 4), 0, 0]), TN, COLUMNS)
        acc = tl.dot_scaled(left, p, KIND, right.T, q, KIND, acc)
    out.store([i * TM, j * TN], acc.to(tl.float16))


def scaled_forms(work: Workload) -> Forms:
    arrays = [x.view(np.uint8) if "e8m0" in x.dtype.name else x for x in (*work.inputs, work.out)]
    (a, of_a, *_), (tm, tn, tk, block) = arrays, work.tiles
    kind, depth = ("e2m1", tk // 2) if a.dtype == np.uint8 else ("e4m3", tk)
    sizes, constants = (*work.out.shape, a.shape[1]), ((tm, tn, depth, tk // block), kind)
    boxes = [x for n in (tm, tn) for x in ((n, depth), (n // 128, tk // block // 4, 2, 256))]
    described = (*map(Descriptor, arrays, [*boxes, (tm, tn)]), *sizes, *constants)
    return {
        POINTERS: Call(scaled, *arrays, *sizes, of_a.shape[1], *constants),
        TMA: Call(scaled_tma, *described, False),
        SPECIALISED: Call(scaled_tma, *described, True),
    }
