"""What the templates share: their settings, and how they share out tiles among blocks and loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.frontend.language.tile import Tile
from tilec.frontend.translate import inline
from tilec.graph.kernels.scope import Axis, Scope
from tilec.graph.kernels.writer import Writer
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import surely_equal, typical
from tilec.ir import build
from tilec.ir.core import Value
from tilec.ir.dtypes import DType
from tilec.ops import tiling
from tilec.ops.kernels import common
from tilec.ops.plan import GpuModel

Grid = int | tuple[int, int]


@dataclass(frozen=True)
class Settings:
    target: GpuModel
    tf32: frozenset[str]  # The labels of the products that may round float32 operands.
    # Picks one of several tiles, of which the likeliest comes first.
    choose: Callable[[Sequence[Any]], Any] = lambda tiles: tiles[0]

    def operand(self, node: Node) -> DType:
        allowed = node.label in self.tf32 and self.target.has("mma")
        return tiling.operand_dtype(node.operands[0].dtype, allowed, self.target)


def cover(n: int, least: int = 1, most: int = 2**62) -> int:
    """The side of a tile for an extent that may vary."""
    return tiling.cover(typical(n), least, most)


def block_numbers(writer: Writer, *counts: int) -> list[Value]:
    """This block's coordinates in a grid with these extents."""
    extents = tuple(Tile(writer.scalars(n)) for n in counts)
    return [x.ir for x in inline(common.unravel, ct.bid(0), extents)]


def share_out(writer: Writer, *axes: Axis) -> tuple[Scope, int]:
    """The scope of one block, where there is a block for each tile of these axes."""
    counts = [axis.count for axis in axes]
    numbers = block_numbers(writer, *counts)
    return Scope(writer.scalars).within(*zip(axes, numbers, strict=True)), math.prod(counts)


def loop(
    scope: Scope, axis: Axis, carried: list[Value], body: Callable[..., list[Value]]
) -> list[Value]:
    """`body` takes the number of a tile of `axis`, and the carried values."""
    if surely_equal(axis.count, 1):
        return body(build.full(0), *carried)
    return build.loop(build.full(0), scope.scalar(axis.count), carried, body)


def finish(writer: Writer, scope: Scope, result: Value) -> None:
    """The epilogue of a kernel with one anchor, whose variables are that node's coordinates."""
    scope.known[writer.group.anchors[0], writer.group.position] = result
    for node, at in reversed(writer.group.stores.items()):
        writer.store(scope, node, at)
