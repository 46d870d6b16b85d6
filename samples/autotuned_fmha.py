"""Causal attention, with its tile sizes chosen by a search.

On a GPU each candidate is timed, and the result is kept on disk for the next run. Without one,
the candidates are ranked by an estimate.
"""

import numpy as np
from fmha import attention_reference
from harness import blank, check, noise, print_rate, size

import tilec as ct
from tilec.ops.kernels.attention import Heads, attention
from tilec.tune import exhaustive_search


def main():
    _, heads, length, d = shape = size(gpu=(1, 32, 2048, 128), cpu=(1, 1, 136, 64))
    q, k, v, out = noise(*shape), noise(*shape), noise(*shape), blank(*shape)
    for_gradients = [blank(*shape[:3], dtype=np.float32) for _ in range(2)]
    causal_heads = Heads(d, d, d**-0.5, True)

    def grid_for(tiles):
        return (heads * ct.cdiv(length, tiles["TM"]),)

    def args_for(tiles):
        return q, k, v, out, *for_gradients, causal_heads, tiles["TM"], tiles["TN"], False

    sides = size(gpu=(32, 64, 128), cpu=(32, 64))
    space = [{"TM": tm, "TN": tn} for tm in (64, 128) for tn in sides]
    best = exhaustive_search(space, None, grid_for, attention, args_for).best.config

    grid, args = grid_for(best), args_for(best)
    ct.launch(None, grid, attention, args)

    check(f"causal attention with {best}", out, attention_reference(q, k, v, True), tolerance=3e-3)
    print_rate(grid, attention, args, flops=2 * heads * length**2 * d)


if __name__ == "__main__":
    main()
