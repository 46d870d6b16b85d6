"""Kernels that add up partial results. With one part that is to copy, and with none to clear."""

from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    Int,
    Shape,
    split_k_range,
    store_matrix,
    tiles_along,
    unravel,
    widened,
)
from tilec.ops.kernels.rows import sum_of_parts


def add_tile(parts: ct.Array, out: ct.Array, tile: tuple[int, ...], at_once: int) -> None:
    """A tile spans `tile[0]` parts, and `at_once` tiles are in flight."""
    index = unravel(ct.bid(0), tiles_along(out.shape, tile[1:]))
    if at_once == 1:
        total = ct.load(parts, (0, *index), tile)
    else:
        count = ct.cdiv(parts.shape[0], tile[0])
        total = sum_of_parts(lambda n: widened(ct.load(parts, (n, *index), tile)), count, at_once)
        total = ct.sum(total, axis=0)
    ct.store(out, index, total.reshape(tile[1:]).astype(out.dtype))


@ct.kernel
def add_up(parts: ct.Array, out: ct.Array, TILE: Shape, AT_ONCE: Int) -> None:
    ct.grid_dependency_control_wait()
    add_tile(parts, out, TILE, AT_ONCE)


@ct.kernel(num_worker_warps=4)
def add_ranges(parts: ct.Array, sums: ct.Array, TILE: Shape, AT_ONCE: Int) -> None:
    """For very many parts. Axis 1 of the grid shares them out, and numbers the `sums`."""
    ct.grid_dependency_control_launch_dependents()
    index = unravel(ct.bid(0), tiles_along(sums.shape[1:], TILE[1:]))
    first, stop = split_k_range(ct.cdiv(parts.shape[0], TILE[0] * AT_ONCE))

    def part(n: int) -> ct.Tile:
        return widened(ct.load(parts, (first * AT_ONCE + n, *index), TILE))

    total = sum_of_parts(part, (stop - first) * AT_ONCE, AT_ONCE)
    ct.store(sums, (ct.bid(1), *index), ct.sum(total, axis=0, keepdims=True))


@ct.kernel(num_worker_warps=4)
def add_up_either(
    parts: ct.Array, others: ct.Array, out: ct.Array, other: ct.Array, TILE: Shape, AT_ONCE: Int
) -> None:
    ct.grid_dependency_control_wait()
    if ct.bid(1) == 0:
        add_tile(parts, out, TILE, AT_ONCE)
    else:
        add_tile(others, other, TILE, AT_ONCE)


def pad_tile(
    source: ct.Array, out: ct.Array, number: Any, before: Any, tile: tuple[int, ...]
) -> None:
    """Of the last two axes, pixels and channels. So many pixels of zeros come `before`."""
    index = unravel(number, (*out.shape[:-2], ct.cdiv(out.shape[-2], tile[0])))
    outer, j = index[:-1], index[-1]
    pixels = j * tile[0] - before + ct.arange(tile[0], dtype=ct.int32)[:, None]
    channels = ct.arange(tile[1], dtype=ct.int32)[None, :]
    store_matrix(out, (*outer, j, 0), ct.gather(source, (*outer, pixels, channels)))


@ct.kernel
def pad_both(
    x: ct.Array,
    w: ct.Array,
    image: ct.Array,
    weights: ct.Array,
    first: int,
    before: int,
    TILE: Shape,
) -> None:
    """So many `first` blocks copy an image into a larger array, and the others its weights."""
    if ct.bid(0) < first:
        pad_tile(x, image, ct.bid(0), before, TILE)
    else:
        pad_tile(w, weights, ct.bid(0) - first, 0, TILE)
