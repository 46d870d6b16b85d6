"""How the blocks of a batch form clusters.

A batch holds whole clusters, and numbers their blocks consecutively by rank. Another block of the
cluster is named by its *shift*: its rank less one's own, modulo the cluster's size. Threads that
use one shift reach different blocks from different blocks, so they can be served together.
"""

from typing import NamedTuple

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

    def rank(self, warp: Array) -> Array:
        return warp // self.warps % self.per_cluster

    def of(self, warp: Array, shift: int | Array = 0) -> Array:
        """Each warp's own block, or the one at a shift from it."""
        block = warp // self.warps
        if self.per_cluster == 1:
            return block
        return block - block % self.per_cluster + (block + shift) % self.per_cluster

    def name(self, warp: int) -> str:
        """A warp, for a message."""
        where = f" of rank {self.rank(warp)}" if self.per_cluster > 1 else ""
        return f"warp {warp % self.warps}{where}"
