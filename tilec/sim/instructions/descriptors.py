"""Matrix descriptors: where `wgmma` and `tcgen05` find an operand in shared memory.

Both have the manual's four canonical layouts. They differ in the bits that name the swizzle.
"""

from typing import NamedTuple

import numpy as np

from tilec.sim.checks.shared_races import Access
from tilec.sim.errors import SimError
from tilec.sim.lanes import Array
from tilec.sim.machine.batch import Batch
from tilec.sim.machine.host_memory import read_pieces
from tilec.sim.tensor_map import UNIT, swizzled

K_BYTES = 32  # of every product
_WIDTHS = np.array([UNIT, 128, 64, 32])  # of the swizzle, by the descriptor's top two bits


class Extent(NamedTuple):
    """An operand as memory holds it: `lines` along the strided axis, each of `width` bytes."""

    lines: int
    width: int
    mn_major: bool = False

    @classmethod
    def of_operand(cls, rows: int, itemsize: int, mn_major: bool) -> "Extent":
        return cls(K_BYTES // itemsize, rows * itemsize, True) if mn_major else cls(rows, K_BYTES)


def check_tcgen05_descriptors(descriptors: Array) -> None:
    if ((descriptors >> 46) & 7 != 1).any() or ((descriptors >> 52) & 0x1FF).any():
        raise SimError("a tcgen05 descriptor must have 1 in bits 46 to 48, and 0 in bits 52 to 60")
    if ((descriptors >> 61) & 1).any():
        raise SimError("only the swizzles 0, 2, 4 and 6 of a tcgen05 descriptor are supported")


def read_operand(
    batch: Batch, kind: str, readers: Array, descriptors: Array, extent: Extent, shift: int = 0
) -> Array:
    """The bytes by descriptor, line and position. `readers` has a row of warps for each."""
    address = _unit_addresses(descriptors.view(np.int64), extent)
    shared = batch.shared
    offset = shared.offsets(readers[:, :1, None], address, UNIT, shift)
    if shared.races:  # each warp may read the whole operand, until its own wait
        each = offset.reshape(len(readers), -1).repeat(readers.shape[1], axis=0)
        warp = readers.repeat(each.shape[1])
        lane = np.zeros_like(warp)
        shared.races.read(Access(batch.site, warp, lane, each.ravel(), UNIT, kind, True))
    data = read_pieces(shared.bytes, offset, UNIT).reshape(*address.shape[:2], -1)
    return data[:, :, : extent.width]


def _unit_addresses(descriptors: Array, extent: Extent) -> Array:
    fields = descriptors[:, None, None]
    start, leading, stride = (((fields >> shift) & 0x3FFF) * UNIT for shift in (0, 16, 32))
    width = _WIDTHS[(fields >> 62) & 3]
    plain = width == UNIT
    if ((fields >> 49) & 7)[~plain].any():
        raise SimError("a descriptor's base offset must be 0: align the tile to its swizzle")
    if extent.mn_major:
        stride, leading = np.where(plain, leading, stride), np.where(plain, stride, leading)
    line, byte = np.arange(extent.lines)[:, None], np.arange(0, extent.width, UNIT)
    down = start + line // 8 * stride + line % 8 * width
    return swizzled(down + (byte // width * leading + byte % width), width)
