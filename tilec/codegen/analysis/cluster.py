"""The ops with which several launched blocks do the work of one block of the user's grid.

Those blocks are neighbours along x, and each has a *rank*. They form a cluster if they exchange
anything. `bid` and `num_blocks` still count the user's blocks.
"""

from dataclasses import dataclass

from tilec.ir import dtypes
from tilec.ir.core import OpDef
from tilec.ir.types import TileType

# 1 if the rank has this `bit`, and otherwise 0.
rank_bit = OpDef("rank_bit(; bit)", lambda op: TileType(dtypes.int32))
# The tiles of each block whose rank differs from this one's only in the bits of `ranks`, in order.
all_gather = OpDef(
    "all_gather(*tiles; ranks)",
    lambda op: [x.type for x in op.rest] * (1 << op.attrs["ranks"].bit_count()),
    pinned=True,
)


@dataclass(frozen=True)
class Split:
    blocks: int = 1
    obstacle: str | None = None  # Why there are fewer than `num_ctas` asks for.
