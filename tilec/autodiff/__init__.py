"""Reverse-mode differentiation: from a tile IR kernel to its adjoint, which is one too.

The adjoint replays the forward values that it needs, without the stores, and then applies each
op's rule in reverse. It is exact, or it is refused with the line.

    forwarding    makes every load read the array's first contents, so that replay needs no stores
    recording     takes over where that would need too many choices; `tapes` holds what it keeps
    telescoping   gives a loop with a running maximum a stand-in that only sums; `shifts` proves it
    halving       gives a loop of chained products a stand-in with smaller tiles
    expansion     spells out custom reductions and scans in ops that have rules; `sorting` likewise
    activity      finds the values that have a gradient
    shadows       gives every view of an array a view of its gradient
    claims        finds which of several stores to one element won
    ranges        chooses how wide each gradient is; `numbers` computes in those widths
    chains        finds the products that feed one another; `chained_products` has their rule
    reverse       walks the kernel backwards, using `rules`, `twins`, `memory` and `loops`
    turns         fixes the order in which blocks add to a gradient, if that is asked for
"""

from tilec.autodiff.claims import CLAIM
from tilec.autodiff.driver import Adjoint, adjoint, reads_results
from tilec.autodiff.errors import TileGradientError

__all__ = ["CLAIM", "Adjoint", "TileGradientError", "adjoint", "reads_results"]
