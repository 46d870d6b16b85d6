"""Fused multi-head attention, plain and causal.

Each block takes a tile of queries through the keys, and keeps a running maximum and sum for each
row, so that the softmax needs only one pass.
"""

import math

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct

Int = ct.Constant[int]
LOG2_E = math.log2(math.e)


def rows_of(x, head, i, ROWS: Int, D: Int):
    tile = ct.load(x, (head, i, 0), (1, ROWS, D), padding_mode=ct.PaddingMode.ZERO)
    return tile.reshape((ROWS, D))


@ct.kernel
def attention(q, k, v, out, scale, CAUSAL: ct.Constant[bool], TM: Int, TN: Int, D: Int):
    """The arrays are (heads, length, D), and the scale is positive."""
    i, head = ct.num_blocks(0) - 1 - ct.bid(0), ct.bid(1)  # The slowest tiles start first.
    query, rate, length = rows_of(q, head, i, TM, D), scale * LOG2_E, k.shape[1]
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]

    peak, total = ct.full((TM, 1), -math.inf, ct.float32), ct.zeros((TM, 1), ct.float32)
    acc = ct.zeros((TM, D), ct.float32)
    for j in range(ct.cdiv(min((i + 1) * TM, length) if CAUSAL else length, TN)):
        keys = ct.transpose(rows_of(k, head, j, TN, D))
        scores = ct.mma(query, keys, ct.zeros((TM, TN), ct.float32))
        # The compiler splits the loop where this starts to hide keys, so earlier trips skip it.
        cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
        visible = (cols < length) & (cols <= rows) if CAUSAL else cols < length
        scores = ct.where(visible, scores, -math.inf)

        # When a row's maximum rises, all that was summed so far shrinks by the same factor.
        higher = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * rate)
        weights = ct.exp2(scores * rate - higher, flush_to_zero=True)
        decay = ct.exp2(peak - higher, flush_to_zero=True)
        peak, total = higher, total * decay + ct.sum(weights, axis=1, keepdims=True)
        acc = ct.mma(weights.astype(v.dtype), rows_of(v, head, j, TN, D), acc * decay)
    ct.store(out, (head, i, 0), (acc * (1 / total)).astype(out.dtype).reshape((1, TM, D)))


def attention_reference(q, k, v, causal):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores[..., ~np.tri(q.shape[-2], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def main():
    heads, length, d = shape = size(gpu=(32, 2048, 128), cpu=(2, 200, 64))
    tm, tn = 128, 64
    q, k, v = noise(*shape), noise(*shape), noise(*shape)

    for causal in (False, True):
        out, grid = blank(*shape), (ct.cdiv(length, tm), heads)
        args = q, k, v, out, d**-0.5, causal, tm, tn, d
        ct.launch(None, grid, attention, args)

        title = f"{'causal' if causal else 'full'} attention, {heads} heads of {length}x{d}"
        check(title, out, attention_reference(q, k, v, causal), tolerance=3e-3)
        print_rate(grid, attention, args, flops=(2 if causal else 4) * heads * length**2 * d)


if __name__ == "__main__":
    main()
