"""Plans the checks of arrays whose values steer a kernel: offsets, lengths and page tables.

Each has two forms. On the host, an array is read before any launch, and the error gives its value.
To read a GPU's memory would stall the stream, so a kernel of the plan asserts the same.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from tilec.ops import copies
from tilec.ops.kernels.lengths import Checks, Offsets, PageTable, UsedKeys, check_lengths
from tilec.ops.plan import Builder
from tilec.ops.tiling import cdiv, fill
from tilec.runtime import TileArgumentError

CHECKED_TILE = 1024


def require(
    builder: Builder,
    segments: int,
    rows: Offsets | None,
    keys: Offsets | None = None,
    used: UsedKeys | None = None,
    table: PageTable | None = None,
) -> Checks:
    """Adds the host's checks, and gives the device's. Each array describes so many `segments`."""
    for offsets in filter(None, (rows, keys)):
        builder.require(partial(_check_offsets, offsets), offsets.values)
    if used:
        builder.require(partial(_check_used, used.most), used.counts, keys.values if keys else None)
        if table:
            builder.require(partial(_check_pages, table), table.entries, used.counts)
        used = replace(used, counts=copies.reshaped(builder, used.counts, segments))
    shape = max(segments, 1), max(table.entries.shape[1], 1) if table else 1
    tile = fill(shape, (1, 0), CHECKED_TILE)
    return Checks(rows, keys, used, table, tile, *map(cdiv, shape, tile))


def launch(builder: Builder, checks: Checks) -> None:
    builder.launch(check_lengths, checks.down * checks.across, checks)


def _check_offsets(offsets: Offsets, ends: np.ndarray) -> None:
    name, rows = offsets.name, offsets.rows
    if offsets.has_zero and ends[0]:
        raise TileArgumentError(f"{name} must begin with 0, not {ends[0]}")
    starts = np.append(0, ends)[:-1]  # A difference could overflow.
    for i in np.flatnonzero((ends < starts) | (ends > rows)):
        raise TileArgumentError(
            f"{name} must rise from 0 to at most {rows}, the number of rows, but {name}[{i}] is "
            f"{ends[i]}" + (f" after {starts[i]}" if i else ""),
            hint="give the running sum of the lengths",
        )


def _check_used(most: int, used: np.ndarray, starts: np.ndarray | None) -> None:
    used, room = np.broadcast_arrays(used.ravel(), most if starts is None else np.diff(starts))
    for i in np.flatnonzero((used < 0) | (used > room)):
        raise TileArgumentError(
            f"seqused_k is {used[i]} for sequence {i}, which has room for {room[i]} keys"
        )


def _check_pages(table: PageTable, entries: np.ndarray, used: np.ndarray) -> None:
    """Entries past a sequence's last page may hold anything."""
    is_read = np.arange(entries.shape[1]) * table.size < used[:, None]
    for i, j in np.argwhere(is_read & ((entries < 0) | (entries >= table.pages))):
        raise TileArgumentError(
            f"block_table[{i}, {j}] is {entries[i, j]}, but the cache has {table.pages} pages"
        )
