"""Kernels that only move memory: a gated activation, and the gradient of a layer norm."""

import numpy as np

from tests.workloads import LOG2_E, ZERO, Int, Workload, cdiv, ct, empties, empty


@ct.kernel
def silu_and_multiply(x, out, TILE: Int) -> None:
    """Each row of x holds the gates, then as many values. The arithmetic is the fast kind."""
    row, col = ct.bid(0), ct.bid(1) * TILE + ct.arange(TILE, dtype=ct.int32)
    gate = ct.gather(x, (row, col)).astype(ct.float32)
    up = ct.gather(x, (row, col + out.shape[1])).astype(ct.float32)
    e = ct.exp2(gate * -LOG2_E, flush_to_zero=True)
    silu = ct.truediv(gate, 1.0 + e, rounding_mode=ct.RoundingMode.APPROX, flush_to_zero=True)
    ct.scatter(out, (row, col), (silu * up).astype(out.dtype))


def silu_reference(x: np.ndarray) -> np.ndarray:
    gate, up = np.split(x, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * up


def silu_workload(rows: int = 16, n: int = 2816) -> Workload:
    (x, out), grid = empties((rows, 2 * n), (rows, n)), (rows, cdiv(n, 1024))
    traffic = {"block_bytes": 3 * 2048, "read_bytes": 2 * 2048}
    return Workload(silu_and_multiply, (x,), out, (1024,), grid, silu_reference, **traffic)


@ct.kernel
def norm_backward(x, dy, gain, means, rstds, dx, dgain, dbias, WIDTH: Int) -> None:
    """Each block walks its share of the rows, and stores one row of partial sums."""
    block, n = ct.bid(0), x.shape[1]
    g = ct.load(gain, (0,), (WIDTH,), padding_mode=ZERO).astype(ct.float32)
    gain_sum, bias_sum = ct.zeros((1, WIDTH), ct.float32), ct.zeros((1, WIDTH), ct.float32)
    for row in range(block, x.shape[0], ct.num_blocks(0)):
        v = ct.load(x, (row, 0), (1, WIDTH), padding_mode=ZERO).astype(ct.float32)
        d = ct.load(dy, (row, 0), (1, WIDTH), padding_mode=ZERO).astype(ct.float32)
        mean, rstd = ct.load(means, (row,), ()), ct.load(rstds, (row,), ())
        normed, scaled = (v - mean) * rstd, d * g
        slope = ct.sum(normed * scaled, axis=1, keepdims=True) / n
        shift = ct.sum(scaled, axis=1, keepdims=True) / n
        ct.store(dx, (row, 0), ((scaled - normed * slope - shift) * rstd).astype(dx.dtype))
        gain_sum += d * normed
        bias_sum += d
    ct.store(dgain, (block, 0), gain_sum)
    ct.store(dbias, (block, 0), bias_sum)


def save_moments(x, dy, gain, means, rstds) -> None:
    means[...], rstds[...] = x.mean(axis=1, dtype=float), 1 / x.std(axis=1, dtype=float)


def norm_backward_workload(rows: int = 11, n: int = 4000, blocks: int = 3) -> Workload:
    def reference(x, dy, gain, means, rstds):
        normed, scaled = (x - means[:, None]) * rstds[:, None], dy * gain
        slope, shift = (t.mean(axis=1, keepdims=True) for t in (normed * scaled, scaled))
        sums = (np.array([t[i::blocks].sum(0) for i in range(blocks)]) for t in (dy * normed, dy))
        return (scaled - normed * slope - shift) * rstds[:, None], *sums

    inputs = *empties((rows, n), (rows, n), (n,)), *empties((rows,), (rows,), dtype=np.float32)
    out = empty(rows, n), *empties((blocks, n), (blocks, n), dtype=np.float32)
    return Workload(norm_backward, inputs, out, (4096,), (blocks,), reference, adjust=save_moments)
