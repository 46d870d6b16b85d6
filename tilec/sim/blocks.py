"""How the blocks of a batch form clusters.

A batch holds whole clusters, and numbers their blocks consecutively by rank. Another block of the
cluster is named by its *shift*: its rank less one's own, modulo the cluster's size. Threads that
use one shift reach different blocks from different blocks, so they can be served together.
"""

import functools
from typing import NamedTuple

import numpy as np

from tilec.sim.lanes import Array

RANK_SHIFT = 24  # a shared address holds the rank of its block from this bit up


class Blocks(NamedTuple):
    total: int
    warps: int  # of each block
    per_cluster: int

    @property
    def clusters(self) -> int:
        return self.total // self.per_cluster

    @property
    def cluster_warps(self) -> int:
        return self.warps * self.per_cluster

    def of(self, warp: Array, shift: int | Array = 0) -> Array:
        """Each warp's own block, or the one at a shift from it."""
        table = _tables(self)[0]
        return table[shift].take(warp) if isinstance(shift, int) else table[shift, warp]

    def rank(self, warp: Array, shift: int = 0) -> Array:
        """The rank of that block."""
        return _tables(self)[1][shift].take(warp)

    def name(self, warp: int) -> str:
        """A warp, for a message."""
        where = f" of rank {self.rank(warp)}" if self.per_cluster > 1 else ""
        return f"warp {warp % self.warps}{where}"


@functools.lru_cache(maxsize=64)
def _tables(blocks: Blocks) -> tuple[Array, Array]:
    """The block and its rank, by shift and warp. To look them up is faster than to divide."""
    own, shift = np.arange(blocks.total).repeat(blocks.warps), np.arange(blocks.per_cluster)
    rank = (own + shift[:, None]) % blocks.per_cluster
    return own - own % blocks.per_cluster + rank, rank
