"""Fused multi-head attention, plain and causal.

The matrix of scores never reaches memory. Each block takes a tile of queries through the keys,
and keeps a running maximum and sum for each row, so that the softmax needs only one pass.
"""

import math

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct

LOG2_E = math.log2(math.e)


@ct.kernel
def fmha(
    q,
    k,
    v,
    out,
    CAUSAL: ct.Constant[bool],
    D: ct.Constant[int],
    TM: ct.Constant[int],
    TN: ct.Constant[int],
):
    """Each array is (heads, sequence, D); fold a batch into the heads."""
    i, head, length = ct.bid(0), ct.bid(1), k.shape[1]
    query = ct.load(q, (head, i, 0), (1, TM, D)).reshape((TM, D))
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    scale = LOG2_E * D**-0.5  # exp2 is one instruction, and exp is not.

    # Every query of this tile sees the keys before `shared`, and none sees those from `end` on.
    shared = min(i * TM, length) if CAUSAL else length
    end = min((i + 1) * TM, length) if CAUSAL else length

    peak = ct.full((TM, 1), -math.inf, ct.float32)
    total = ct.zeros((TM, 1), ct.float32)
    acc = ct.zeros((TM, D), ct.float32)
    for j in range(ct.cdiv(end, TN)):
        keys = ct.load(k, (head, j, 0), (1, TN, D)).reshape((TN, D))
        scores = ct.mma(query, ct.transpose(keys), ct.zeros((TM, TN), ct.float32))
        if j >= shared // TN:
            cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
            last = ct.minimum(rows, length - 1) if CAUSAL else length - 1
            scores = ct.where(cols <= last, scores, -math.inf)

        # When a row's maximum rises, all that was summed so far shrinks by the same factor.
        new_peak = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * scale)
        weights = ct.exp2(scores * scale - new_peak, flush_to_zero=True)
        decay = ct.exp2(peak - new_peak, flush_to_zero=True)
        peak, total = new_peak, total * decay + ct.sum(weights, axis=1, keepdims=True)

        values = ct.load(v, (head, j, 0), (1, TN, D)).reshape((TN, D))
        acc = ct.mma(weights.astype(v.dtype), values, acc * decay)
    ct.store(out, (head, i, 0), (acc * (1.0 / total)).astype(out.dtype).reshape((1, TM, D)))


def attention_reference(q, k, v, causal):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = q @ k.transpose(0, 2, 1) / math.sqrt(q.shape[2])
    if causal:
        scores[:, ~np.tri(q.shape[1], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return weights @ v / weights.sum(axis=2, keepdims=True)


def main():
    heads, length, d = shape = size(gpu=(32, 2048, 128), cpu=(2, 200, 64))
    tm, tn = 128, 64
    q, k, v = noise(*shape), noise(*shape), noise(*shape)

    for causal in (False, True):
        out = blank(*shape)
        grid, args = (ct.cdiv(length, tm), heads), (q, k, v, out, causal, d, tm, tn)
        ct.launch(None, grid, fmha, args)

        title = f"{'causal' if causal else 'full'} attention, {heads} heads of {length}x{d}"
        check(title, out, attention_reference(q, k, v, causal), tolerance=3e-3)
        print_rate(grid, fmha, args, flops=(2 if causal else 4) * heads * length**2 * d)


if __name__ == "__main__":
    main()
