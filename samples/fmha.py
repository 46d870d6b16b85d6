"""Fused multi-head attention, plain and causal.

The kernel is that of `tilec.ops.attention`. Each block takes a tile of queries through the keys,
and keeps a running maximum and sum for each row, so that the softmax needs only one pass.
"""

import math

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct
from tilec.ops.kernels.attention import Heads, attention


def attention_reference(q, k, v, causal):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores[..., ~np.tri(q.shape[-2], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def main():
    _, heads, length, d = shape = size(gpu=(1, 32, 2048, 128), cpu=(1, 2, 200, 64))
    tm, tn = 128, 64
    q, k, v = noise(*shape), noise(*shape), noise(*shape)

    for causal in (False, True):
        out, for_gradients = blank(*shape), [blank(*shape[:3], dtype=np.float32) for _ in range(2)]
        # A frozen dataclass can be a constant: the branches on `causal` are settled when compiling.
        constants = Heads(features=d, values=d, scale=d**-0.5, causal=causal)
        grid = (heads * ct.cdiv(length, tm),)
        args = (q, k, v, out, *for_gradients, constants, tm, tn, False)
        ct.launch(None, grid, attention, args)

        title = f"{'causal' if causal else 'full'} attention, {heads} heads of {length}x{d}"
        check(title, out, attention_reference(q, k, v, causal), tolerance=3e-3)
        print_rate(grid, attention, args, flops=(2 if causal else 4) * heads * length**2 * d)


if __name__ == "__main__":
    main()
