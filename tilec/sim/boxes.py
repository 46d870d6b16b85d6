"""Which bytes of a tensor a TMA copy covers.

In every mode a box is some rows of one width, which lie one after another in shared memory. The
modes differ only in which rows those are. `coordinates` has a row per number of the instruction,
and a column per copy; each mode returns an index on every outer axis, by copy and row.
"""

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.lanes import Array
from tilec.sim.tensor_map import UNIT, WINDOW_BITS, Tensor


def piece_bytes(tensor: Tensor) -> int:
    """The bytes of global memory that go into one unit of shared memory."""
    return UNIT // 2 if tensor.padded_fp4 else UNIT


def pieces(tensor: Tensor, mode: str, coordinates: Array) -> tuple[Array, Array]:
    """By copy and unit: the global address, and how many bytes from there are in the array."""
    if (mode == "im2col") != bool(tensor.windows):
        raise SimError(f"the tensor map was not encoded for the mode .{mode}")
    size, row = piece_bytes(tensor), tensor.box[0] * tensor.itemsize
    first = coordinates[0] * tensor.itemsize
    if tensor.padded_fp4:
        if (first % 128).any():
            raise SimError("a box of padded fp4 must start at a multiple of 128 elements")
        first //= 2
    if (first % UNIT).any():
        raise SimError("a TMA box must start at a multiple of 16 bytes in its row")
    if row // size * UNIT < tensor.swizzle:
        raise SimError("a box narrower than its swizzle is not supported: no case fixes its layout")
    column = (first[:, None] + np.arange(0, row, size))[:, None]
    used = np.clip(tensor.extents[0] * tensor.itemsize - column, 0, size) * (column >= 0)
    start, inside = np.full((1, 1), tensor.address), np.ones((1, 1), bool)
    for axis, index in enumerate(MODES[mode](tensor, coordinates[1:]), 1):
        start = start + index * tensor.strides[axis]
        inside = inside & (index >= 0) & (index < tensor.extents[axis])
    address, used = start[:, :, None] + column, inside[:, :, None] * used
    return address.reshape(len(first), -1), used.reshape(len(first), -1)


def _tile(tensor: Tensor, corner: Array) -> list[Array]:
    within = np.indices(tensor.box[:0:-1])[::-1]
    return [start[:, None] + steps.ravel() for start, steps in zip(corner, within, strict=True)]


def _four_rows(tensor: Tensor, rows: Array) -> list[Array]:
    if tensor.box[1] != 1:
        raise SimError("gathering or scattering four rows needs a map whose box has one row")
    return [rows.T]


def _im2col(tensor: Tensor, coordinates: Array) -> list[Array]:
    """The filter walks through its windows like an odometer, and then on to the next image."""
    count, indices = len(tensor.windows), []
    starts, image, taps = coordinates[:count], coordinates[count], coordinates[count + 1 :]
    if taps.max() >> WINDOW_BITS[count + 2]:
        raise SimError(f"im2col's offsets must be below {1 << WINDOW_BITS[count + 2]} at this rank")
    moves = np.arange(tensor.box[1])
    for axis, (lower, upper, step) in enumerate(tensor.windows):
        start, last = starts[axis][:, None], tensor.extents[axis + 1] - 1 + upper
        if start.min() < lower or start.max() > last:
            raise SimError(f"im2col must start between the map's corners, here {lower} and {last}")
        past = moves - ((last - start) // step + 1)  # moves since the first wrap
        laps, place = np.divmod(past, (last - lower) // step + 1)
        position = np.where(past < 0, start + moves * step, lower + place * step)
        indices.append(position + taps[axis][:, None])
        moves = np.where(past < 0, 0, laps + 1)
    return [*indices, image[:, None] + moves]


MODES = {
    "tile": _tile,
    "tile::gather4": _four_rows,
    "tile::scatter4": _four_rows,
    "im2col": _im2col,
}
