"""The routes by which `flip`, `take` and `scatter_add` move elements. The layouts decide them.

A table of 16 that lies along the lanes is looked up by one shuffle. One of 64, in two registers of
each lane, takes two shuffles and a select. One that is spread over warps goes to shared memory.
"""

import math
from collections.abc import Sequence

from tilec.codegen.layout.exchange import exchange_buffer
from tilec.codegen.layout.linear import LANE_BITS, Layout
from tilec.codegen.layout.shared import VECTOR_BYTES, Buffer
from tilec.ir import ops
from tilec.ir.bits import axis_bits
from tilec.ir.core import Op

MOST_CHOICES = 8  # The registers among which selects are cheaper than a read of shared memory.
BARRIER_COST = 8  # In shuffles.


class Lookup:
    """Where the elements that a thread takes may be, given the layouts of `x` and of the index."""

    def __init__(self, op: Op, source: Layout, target: Layout) -> None:
        table, shape, axis = op["x"].shape, op["index"].shape, op.attrs["axis"]
        self.source, self.target = source, target
        self.to_line, self.along = to_line(shape, table, axis), axis_bits(table, axis)
        self.lines = target.then(self.to_line)  # From a thread to the lines of its elements.
        # The register bits of `x` that are known only at run time.
        self.choices = source.register_mask(math.prod(table)) & (sum(self.along) | self.lines.mask)
        self._registers = len(source.registers(math.prod(table)))
        self._results = len(target.registers(math.prod(shape)))

    def _is_own(self, bits: slice) -> bool:
        """Whether what a thread takes is held by a thread that is like it in these bits."""
        pairs = zip(self.source.columns[bits], self.lines.columns[bits], strict=True)
        return all(held in (0, wanted) for held, wanted in pairs)

    @property
    def stays_in_lane(self) -> bool:
        return self._is_own(slice(LANE_BITS))

    @property
    def needs_shared_memory(self) -> bool:
        choices = 1 << self.choices.bit_count()
        if not self._is_own(slice(LANE_BITS, None)) or choices > MOST_CHOICES:
            return True
        accesses = self._registers + self._results + BARRIER_COST
        return not self.stays_in_lane and choices * self._results > accesses


def to_line(shape: Sequence[int], indexed: Sequence[int], axis: int) -> Layout:
    """From each element of an index, to the start of the line along `axis` that it points into."""
    columns: list[int] = []
    for i in reversed(range(len(shape))):
        is_kept = i != axis and indexed[i] > 1
        columns += axis_bits(indexed, i) if is_kept else [0] * len(axis_bits(shape, i))
    return Layout(tuple(columns))


def flipped_warp_bits(op: Op, layout: Layout) -> int:
    return sum(axis_bits(op["x"].shape, op.attrs["axis"])) & sum(layout.columns[LANE_BITS:])


def buffers(op: Op, layouts: Sequence[Layout | None]) -> tuple[Buffer, ...]:
    """What an op needs of shared memory, given the layouts of its operands."""
    source, target, itemsize = layouts[0], layouts[-1], op.result.dtype.itemsize
    assert source is not None and target is not None
    size = math.prod((op["x"] if op.kind is ops.take else op.result).shape)
    if op.kind is ops.flip:
        crosses = flipped_warp_bits(op, source)
        return (exchange_buffer(source, source, size, itemsize),) if crosses else ()
    if op.kind is ops.take and not Lookup(op, source, target).needs_shared_memory:
        return ()
    return (Buffer(size * itemsize, VECTOR_BYTES),)
