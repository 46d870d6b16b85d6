"""The blocks of a cluster exchange tiles by writing into each other's shared memory.

    st.async to every block, this one too; wait until an mbarrier has counted the bytes of all

There are two slots, each with an mbarrier, which rounds use in turn. A block starts a round only
when it has read the one before. So once its tile of round r + 1 has arrived, the slot of round r is
free in it. And no block exits before the others' tiles have reached it.
"""

from collections.abc import Sequence
from functools import partial

from tilec.codegen.analysis.cluster import rank_bit
from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.linear import dense_layout
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.protocols.mbarrier import MBARRIER_BYTES, mbarrier_buffer
from tilec.codegen.machine.protocols.stages import in_one_thread
from tilec.codegen.machine.types import SharedType
from tilec.ir import build, dtypes, ops
from tilec.ir.bits import bits_of
from tilec.ir.core import Op, Value
from tilec.ir.dtypes import DType

WORD_BYTES = 4  # The least that `st.async` writes.


class Mailbox:
    """For the `all_gather` ops that have the same `ranks`."""

    def __init__(self, gathers: Sequence[Op]) -> None:
        self.ranks: int = gathers[0].attrs["ranks"]
        self.slot_bytes = max(sum(map(_room, op.results)) for op in gathers)
        self.buffer = Buffer(2 * self.slot_bytes, from_start=True, to_end=True)
        self.mbarriers = mbarrier_buffer(2)
        self.cursors: dict[str, Value] = {}

    def arrivals(self) -> tuple[int, ...]:
        return 1, 1

    def start(self) -> None:
        self.cursors["round"] = build.full(0)

    def gather(self, op: Op, tiles: list[Value]) -> list[Value]:
        count, words = self.cursors["round"], list(map(_as_words, tiles))
        slot, phase = count & 1, (count >> 1) & 1
        self.cursors["round"] = count + 1
        if count.constant != 0:
            machine.barrier.emit()
        mbarrier = machine.address(buffer=self.mbarriers) + slot * MBARRIER_BYTES
        blocks, each = 1 << self.ranks.bit_count(), sum(map(_room, tiles))
        sent = blocks * sum(size_of(x) * x.dtype.itemsize for x in words)
        in_one_thread(partial(machine.mbarrier_expect.emit, mbarrier, bytes=sent))
        own = machine.address(buffer=self.buffer) + slot * self.slot_bytes
        for i, bit in enumerate(bits_of(self.ranks)):
            own += rank_bit(bit=bit) * (each << i)
        for x in words:
            machine.send.emit(x, own, mbarrier, ranks=self.ranks)
            own += _room(x)
        machine.mbarrier_wait.emit(mbarrier, phase, across_blocks=True)
        found, offset = [], 0
        for result, x in zip(op.results, words * blocks, strict=True):
            dense = dense_layout(size_of(x), x.dtype.itemsize)
            type = SharedType(x.dtype, x.shape, layout=dense)
            where = {"buffer": self.buffer, "offset": offset, "unit": self.slot_bytes}
            shared = machine.stage(slot, owner=self.buffer, type=type, **where)
            found.append(_from_words(machine.from_shared(shared), result.dtype))
            offset += _room(x)
        return found


def _room(x: Value) -> int:
    size = size_of(x) * max(x.dtype.itemsize, WORD_BYTES)
    return size + -size % 16


def _as_words(x: Value) -> Value:
    if x.dtype is not dtypes.bool_:
        x = ops.bitcast(x, dtype=dtypes.UNSIGNED[8 * x.dtype.itemsize])
    return build.cast(x, dtypes.UNSIGNED[8 * max(x.dtype.itemsize, WORD_BYTES)])


def _from_words(x: Value, dtype: DType) -> Value:
    """Always by an op, so that the slot is read here and not where the tile is used."""
    if dtype is dtypes.bool_:
        return ops.cast(x, dtype=dtype)
    return ops.bitcast(build.cast(x, dtypes.UNSIGNED[8 * dtype.itemsize]), dtype=dtype)
