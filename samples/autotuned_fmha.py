"""Causal attention, with its tile sizes chosen by a search.

On a GPU each candidate is timed, and the result is kept on disk for the next run. Without one,
the candidates are ranked by an estimate.
"""

from fmha import attention, attention_reference
from harness import blank, check, noise, print_rate, size

import tilec as ct
from tilec.tune import exhaustive_search


def main():
    heads, length, d = shape = size(gpu=(32, 2048, 128), cpu=(1, 136, 64))
    q, k, v, out = noise(*shape), noise(*shape), noise(*shape), blank(*shape)

    def grid_for(tiles):
        return ct.cdiv(length, tiles["TM"]), heads

    def args_for(tiles):
        return q, k, v, out, d**-0.5, True, tiles["TM"], tiles["TN"], d

    sides = size(gpu=(32, 64, 128), cpu=(32, 64))
    space = [{"TM": tm, "TN": tn} for tm in (64, 128) for tn in sides]
    best = exhaustive_search(space, None, grid_for, attention, args_for).best.config

    grid, args = grid_for(best), args_for(best)
    ct.launch(None, grid, attention, args)

    check(f"causal attention with {best}", out, attention_reference(q, k, v, True), tolerance=3e-3)
    print_rate(grid, attention, args, flops=2 * heads * length**2 * d)


if __name__ == "__main__":
    main()
