"""Loaders for the operands of a product whose elements stand for `(element - zero) * scale`.

Arrays are (*batch, rows, columns), and an extent of 1 in the batch is broadcast.
"""

from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels import segments
from tilec.ops.kernels.common import (
    Held,
    Index,
    Int,
    Shape,
    accumulator,
    along,
    broadcast_index,
    load_matrix,
    store_matrix,
    tiles_along,
    unravel,
)


@dataclass(frozen=True)
class Blocks:
    """A number for each block of a matrix. A side of 0 spans the whole axis."""

    values: Held
    sides: Shape

    def tile(self, index: Index, shape: tuple[int, ...]) -> ct.Tile:
        """For the matrix's tile at `index`. An axis that lies within one block has extent 1."""
        batch = broadcast_index(index[:-2], self.values)
        i, down, rows = blocks_along(index[-2], shape[0], self.sides[0])
        j, across, columns = blocks_along(index[-1], shape[1], self.sides[1])
        if not (rows and columns):
            lines = tuple(
                (index[d] * shape[d] + ct.arange(shape[d], dtype=ct.int32)) // self.sides[d]
                if self.sides[d]
                else ct.zeros((1,), ct.int32)
                for d in ct.static_iter((-2, -1))
            )
            return ct.gather(self.values, (*batch, lines[0][:, None], lines[1][None, :]))
        few = load_matrix(self.values, (*batch, i, j), down, across)[:, None, :, None]
        return ct.broadcast_to(few, (down, rows, across, columns)).reshape((down * rows, -1))


def blocks_along(i: Any, length: int, side: int) -> tuple[Any, int, int]:
    """The index and the length of the i-th tile's blocks on one axis, and how often each repeats.

    That is 0 if neither the tile nor a block divides the other.
    """
    if side % length == 0:
        return i // (side // length) if side else 0, 1, 1
    return i, length // side, 0 if length % side else side


@dataclass(frozen=True)
class Quantised:
    """The default one leaves an operand as it is."""

    scales: Blocks | None = None
    zeros: Blocks | None = None
    zero: Int = 0
    bits: Int = 0  # If any, each element packs unsigned weights of consecutive rows, lowest first.

    def varies_along(self, axis: int) -> bool:
        return self.scales is not None and self.scales.sides[axis] != 0

    def load(self, x: ct.Array, index: Index, shape: Any, dtype: ct.DType, scaled: bool) -> Any:
        """In `dtype`, if there is anything to work out. Unless `scaled`, it lacks the scales."""
        place = *broadcast_index(index[:-2], x), *index[-2:]
        if self.bits:
            count = x.dtype.bitwidth // self.bits
            words = load_matrix(x, place, shape[0] // count, shape[1])
            shifts = ct.arange(count, dtype=x.dtype)[None, :, None] * self.bits
            tile = ((words[:, None, :] >> shifts) & (2**self.bits - 1)).reshape(shape)
        else:
            tile = load_matrix(x, place, *shape)
        if self.zeros is not None:
            tile = tile.astype(dtype) - self.zeros.tile(index, shape).astype(dtype)
        elif self.zero:
            tile = tile.astype(dtype) - self.zero
        if not scaled or self.scales is None:
            return tile
        scales = self.scales.tile(index, shape)
        wide = dtype if scales.dtype == dtype else accumulator(dtype)  # A scale keeps its range.
        return (tile.astype(dtype).astype(wide) * scales.astype(wide)).astype(dtype)


@ct.kernel
def dequantise(
    x: ct.Array, out: ct.Array, quantised: Quantised, TILE: Shape, ends: ct.Array | None
) -> None:
    """For gradients. `out` may be larger than `x`. Rows after the last of `ends` give zeros."""
    index = unravel(ct.bid(0), (*out.shape[:-2], *tiles_along(out.shape[-2:], TILE)))
    wide = ct.float64 if x.dtype == ct.float64 else accumulator(out.dtype)
    tile = quantised.load(x, index, TILE, wide, True)
    if ends is not None:
        used = segments.read_count(ends, ends.shape[0] - 1, out.shape[-2])
        tile = ct.where(along(0, index[-2], TILE) < used, tile, 0)
    store_matrix(out, index, tile)
