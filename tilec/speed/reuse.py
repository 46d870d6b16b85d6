"""How many of a launch's bytes miss L2, from a trace of the tiles that its blocks touch.

Blocks start in order as places come free, and each goes through its tiles at one steady rate. The
cache keeps what was used last, so a tile stays for some fixed time after a use: the time at which
all that stays just fills the cache (Che's approximation).
"""

import heapq
from dataclasses import dataclass

import numpy as np

from tilec.ir.numerics import Array


@dataclass(frozen=True)
class Trace:
    """An entry for each access to a tile, by block and then in the block's own order."""

    block: Array  # Numbered among the sampled blocks.
    source: Array  # Which argument.
    address: Array
    bytes: Array
    durations: Array  # The bytes of the whole tile: one that is partly outside takes as long.
    stores: Array
    scale: float  # All blocks, over the sampled ones.
    sizes: Array  # The bytes of each argument.

    def least_bytes(self) -> float:
        """With an endless cache."""
        return self._missed(np.arange(len(self.block), dtype=float), np.inf)

    def dram_bytes(self, concurrent: int, capacity: float) -> float:
        if not len(self.block):
            return 0
        lengths = np.bincount(self.block, self.durations)
        ends, starts = [0.0] * concurrent, []
        for length in lengths.tolist():
            starts.append(heapq.heapreplace(ends, ends[0] + length))
        before = np.cumsum(lengths) - lengths
        times = (np.array(starts) - before)[self.block] + np.cumsum(self.durations)
        gaps = _gaps(self.address, times)
        low, high = 1.0, max(*ends, 1.0)
        room = capacity * high
        if np.minimum(gaps, high) @ self.bytes <= room:
            return self._missed(times, np.inf)
        while high > 1.05 * low:
            stay = (low * high) ** 0.5
            low, high = (stay, high) if np.minimum(gaps, stay) @ self.bytes < room else (low, stay)
        return self._missed(times, high)

    def _missed(self, times: Array, stay: float) -> float:
        """A load finds what was stored. A store must reach DRAM, unless another replaces it."""
        gaps, stores, total = _gaps(self.address, times), self.stores, 0.0
        gaps[stores] = _gaps(self.address[stores], times[stores])
        for chosen in (stores, ~stores):
            first = chosen & np.isinf(gaps)
            cold = np.bincount(self.source[first], self.bytes[first], len(self.sizes))
            # The blocks that were not sampled may share these tiles.
            total += np.minimum(cold * self.scale, self.sizes).sum()
        return float(total + self.scale * self.bytes[np.isfinite(gaps) & (gaps > stay)].sum())


def _gaps(addresses: Array, times: Array) -> Array:
    """For each access, the time since the last one to its tile."""
    order = np.lexsort((times, addresses))
    gaps = np.full(len(order), np.inf)
    again = np.diff(addresses[order]) == 0
    gaps[order[1:][again]] = np.diff(times[order])[again]
    return gaps
