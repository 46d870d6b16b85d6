"""The scratch arrays in which `large_tiles` keeps what is too large for registers."""

from collections.abc import Callable

from tilec.ir import ops
from tilec.ir.bits import log2
from tilec.ir.core import Block, Builder, Op, Value
from tilec.ir.passes.pieces import (
    Index,
    Shape,
    Source,
    counts,
    for_each,
    piece_shape,
    put,
    stored,
)
from tilec.ir.types import TileType


class Scratch:
    """Hands out arrays, and moves tiles into them in pieces of a quarter of `limit_bytes`."""

    def __init__(self, limit_bytes: int) -> None:
        self.elements = 1 << log2(max(limit_bytes // 32, 1))  # Of a piece, at 8 bytes each.
        self.side = 1 << (log2(self.elements) // 2)
        self._allocations = Block()

    def allocate(self, found: TileType) -> Value:
        with Builder(self._allocations):
            return ops.scratch(dtype=found.dtype, shape=found.shape)

    def each_piece(self, shape: Shape, action: Callable[[Index, Shape], object]) -> None:
        piece = piece_shape(shape, self.elements, side=self.side)
        for_each(counts(shape, piece), lambda index: action(index, piece))

    def fill(self, array: Value, source: Source) -> Source:
        self.each_piece(source.type.shape, lambda i, shape: put(array, i, source.piece(i, shape)))
        return stored(array, source.type)

    def save(self, source: Source) -> Source:
        return self.fill(self.allocate(source.type), source)

    def declare_in(self, body: Block) -> None:
        body.ops[:0] = _reused(self._allocations.ops, body)


def _reused(allocations: list[Op], body: Block) -> list[Op]:
    """Let a scratch array stand for later ones of its type, and return those that remain.

    An array is in use from the first top-level op that mentions it to the last.
    """
    users: dict[Value, list[tuple[int, Op]]] = {op.result: [] for op in allocations}
    for time, outer in enumerate(body.ops):
        for op in Block(ops=[outer]).walk():
            if op.operands and op.operands[0] in users:
                users[op.operands[0]].append((time, op))
    busy_until: dict[Op, int] = {}
    for wanted in sorted(allocations, key=lambda op: users[op.result][0][0]):
        uses = users[wanted.result]
        idle = (op for op, end in busy_until.items() if end < uses[0][0])
        chosen = next((op for op in idle if op.attrs == wanted.attrs), wanted)
        busy_until[chosen] = uses[-1][0]
        for _, op in uses:
            op.operands[0] = chosen.result
    return list(busy_until)
