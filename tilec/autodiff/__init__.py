"""Reverse-mode differentiation: from a tile IR kernel to its adjoint, which is one too.

The adjoint replays the forward values that it needs, without the stores, and then applies each
op's rule in reverse. It is exact, or it is refused with the line.

    forwarding    makes every load read the array's first contents, so that replay needs no stores
    expansion     spells out custom reductions and scans in ops that have rules; `sorting` likewise
    activity      finds the values that have a gradient
    shadows       gives every view of an array a view of its gradient
    reverse       walks the kernel backwards, using `rules`, `memory` and `loops`
"""

from tilec.autodiff.driver import Adjoint, adjoint
from tilec.autodiff.errors import TileGradientError

__all__ = ["Adjoint", "TileGradientError", "adjoint"]
