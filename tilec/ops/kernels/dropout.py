"""Which weights of attention are dropped. It depends on their positions, and on no tile size.

One call of Philox gives 16 bits to each of eight weights: queries q and q + 8, by keys k, k + 1,
k + 8 and k + 9. A thread holds just these in a tensor core's result, so it wastes none.
"""

from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import along

LEVELS = 2**16
ROUNDS = 7  # The fewest that pass BigCrush, as Salmon et al. report.
# The axes of a tile of weights: three that make up the query, and four that make up the key.
QUERY_AXES, KEY_AXES = (2, 8), (2, 4, 2)


@dataclass(frozen=True)
class Dropout:
    seed: ct.Array  # One integer of 64 bits, or two of 32.
    threshold: int  # Out of LEVELS.

    def key(self) -> tuple[Any, Any]:
        first, second = ct.load(self.seed, 0, ()), ct.load(self.seed, 1, ())
        high = first >> 32 if first.dtype.bitwidth == 64 else second
        return first.astype(ct.uint32), high.astype(ct.uint32)

    def kept(self, key: Any, head: tuple[Any, Any], index: Any, shape: tuple[int, int]) -> Any:
        """For the tile at `index` of a (sequence, head), with a row for each query."""
        axes = shape[0] // 16, *QUERY_AXES, shape[1] // 16, *KEY_AXES

        queries = (index[0] * axes[0] + along(0, 0, axes)) * 8 + along(2, 0, axes)
        keys = (index[1] * axes[3] + along(3, 0, axes)) * 4 + along(5, 0, axes)
        a, b, c, d = ct.philox((queries, keys, *head), key, rounds=ROUNDS)
        is_left = along(4, 0, axes) == 0
        word = ct.where(along(1, 0, axes) == 0, ct.where(is_left, a, b), ct.where(is_left, c, d))
        bits = ct.where(along(6, 0, axes) == 0, word & (LEVELS - 1), word >> 16)
        return (bits.astype(ct.int32) >= self.threshold).reshape(shape)
