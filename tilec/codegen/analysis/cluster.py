"""The ops with which several launched blocks do the work of one block of the user's grid.

Those blocks are neighbours along x, and each has a *rank*. They form a cluster if they exchange
anything. `bid` and `num_blocks` still count the user's blocks.
"""

from dataclasses import dataclass

from tilec.ir import dtypes
from tilec.ir.core import Op, OpDef, Value
from tilec.ir.types import TileType

# An extent of the user's grid, when the launched blocks share it out.
user_grid = OpDef("user_grid(; axis)", lambda op: TileType(dtypes.int32))
# 1 if the rank has this `bit`, and otherwise 0.
rank_bit = OpDef("rank_bit(; bit)", lambda op: TileType(dtypes.int32))
# The tiles of each block whose rank differs from this one's only in the bits of `ranks`, in order.
all_gather = OpDef(
    "all_gather(*tiles; ranks)",
    lambda op: [x.type for x in op.rest] * (1 << op.attrs["ranks"].bit_count()),
    pinned=True,
)
# An index of a load, which if `same` reads the same tile as in the other block of the cluster.
alike_if = OpDef("alike_if(index, same)", lambda op: op["index"].type)


@dataclass(frozen=True)
class Split:
    blocks: int = 1
    obstacle: str | None = None  # Why there are fewer than `num_ctas` asks for.
    # If so, each block keeps whole tiles: the two stand for two blocks of the grid.
    are_neighbours: bool = False


def likeness(load: Op) -> Value | None:
    """Whether the neighbour loads the same tile, where that is known only at run time."""
    marks = (x.producer for x in load.rest if x.producer and x.producer.kind is alike_if)
    return next((op["same"] for op in marks), None)
