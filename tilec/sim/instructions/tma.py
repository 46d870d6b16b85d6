"""TMA: `cp.async.bulk.tensor`, which copies boxes between global and shared memory.

The bytes move at issue. A load is recorded under the agent of its mbarrier and a store under its
warp's queue, so whoever uses the bytes without the right wait is reported.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from tilec.sim.checks.access_log import Pieces
from tilec.sim.checks.clocks import BULK_READ, BULK_WRITE
from tilec.sim.checks.shared_races import Access
from tilec.sim.counters import SECTOR_BYTES
from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import SHARED, Address, Instruction
from tilec.sim.instructions.mbarriers import mbarriers_at, receivers
from tilec.sim.instructions.memory import cache_hints
from tilec.sim.lanes import Array, Lanes
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.machine.host_memory import Region, check_alignment
from tilec.sim.machine.spaces import as_allocated
from tilec.sim.ptx.syntax import split
from tilec.sim.tensor_map import MAP_BYTES, UNIT, Tensor, decode_map, swizzled


class _Operands(NamedTuple):
    descriptor: Address
    coordinates: list[int]
    tile: Address


def tensor_copy(ins: Instruction) -> Step:
    ins.need("tensor")
    rank = int(ins.need("1d", "2d", "3d", "4d", "5d")[0])
    ins.flag("tile")
    target = ins.need("global", *SHARED)
    loading = target != "global"
    ins.need(*(["global"] if loading else SHARED))
    ins.need("mbarrier::complete_tx::bytes" if loading else "bulk_group")
    space = SHARED.get(target, "shared")
    multicast = space == "cluster" and ins.flag("multicast::cluster")
    ins.ends_block = True
    texts = ins.operands(2 + loading + multicast + cache_hints(ins))
    in_shared, in_global = texts[:2] if loading else (texts[1], texts[0])
    tensor_operand = split(in_global[1:-1])
    if len(tensor_operand) != 2:
        raise SimError("expected a tensor map and coordinates, as in `[map, {x, y}]`")
    operands = _Operands(
        ins.address(f"[{tensor_operand[0]}]", "generic"),
        ins.sources(tensor_operand[1], "s32", rank),
        ins.address(in_shared, space),
    )
    if not loading:
        return lambda batch: _store(batch, operands)
    signal = ins.address(texts[2], space)
    mask = ins.source(texts[3], "b16") if multicast else None
    return lambda batch: _load(batch, operands, signal, mask)


def _load(batch: Batch, operands: _Operands, signal: Address, mask: int | None) -> None:
    for boxes in _boxes(batch, operands):
        lanes, data = boxes.lanes, boxes.fetch()
        address = signal.of(batch)[batch.lanes.pick(lanes.mask)]
        signal_shift, place = batch.shared.resolve(lanes.warp, address, signal.space == "cluster")
        if mask is None:
            if np.any(signal_shift != boxes.shift):
                raise SimError("a TMA load and its mbarrier must be in the same block")
            targets = [(int(shift), boxes.shift == shift) for shift in np.unique(boxes.shift)]
        else:
            targets = list(receivers(batch, lanes, lanes.pick(batch.registers[mask])))
        unrecorded = np.ones(lanes.count, bool)
        for shift, rows in targets:
            for state, group, _ in mbarriers_at(batch, lanes.select(rows), place[rows], shift):
                mine = lanes.pick(group.mask)
                access = boxes.in_shared(mine, shift, state, shift)
                batch.shared.write(access, data[mine].reshape(-1, UNIT))
                boxes.record(mine & unrecorded, state, shift)
                unrecorded &= ~mine
                state.complete_copy(group, boxes.size, shift)


def _store(batch: Batch, operands: _Operands) -> None:
    """A ragged row's last unit is written whole, as the hardware is reported to do."""
    if batch.pick_all(operands.coordinates).view(np.int32).min() < 0:
        raise SimError("a TMA store takes no negative coordinates")
    for boxes in _boxes(batch, operands):
        everyone = np.ones(boxes.lanes.count, bool)
        data = batch.shared.read(boxes.in_shared(everyone, 0, BULK_READ))
        if clocks := batch.clocks:
            clocks.queue(BULK_READ).last_issue[boxes.lanes.warps] = clocks.now
        if len(boxes.inside):
            region, data = boxes.locate(writing=True), data[boxes.inside]
            boxes.record(everyone, BULK_WRITE, data=data)
            batch.launch.host.write(region, boxes.address - region.base, data)


class _Boxes:
    """The boxes that some threads copy through one map, as 16-byte units in row-major order."""

    def __init__(self, batch: Batch, lanes: Lanes, tensor: Tensor, corners: Array, start: Array):
        self.batch, self.lanes = batch, lanes
        shift, start = batch.shared.resolve(lanes.warp, start, remote=True)
        self.shift = np.broadcast_to(shift, lanes.count)
        self.size = tensor.box_bytes
        check_alignment(start, 128, "TMA shared")
        if self.size > batch.shared.size:
            raise SimError(f"the TMA box has {self.size} bytes, more than the shared memory")
        address, used = tensor.units(corners)
        self.units = address.shape[1]
        dense = start[:, None] + np.arange(self.units) * UNIT
        self.shared = swizzled(dense, tensor.swizzle or UNIT)
        self.inside = used.ravel().nonzero()[0]
        self.address, self.used = address.ravel()[self.inside], used.ravel()[self.inside]
        self.copy = self.inside // self.units  # the thread that each of those belongs to
        self._region: Region | None = None

    def in_shared(self, rows: Array, shift: int, kind: Hashable, signals: int = 0) -> Access:
        warp, lane = (x[rows].repeat(self.units) for x in (self.lanes.warp, self.lanes.lane))
        offset = self.batch.shared.offsets(warp, self.shared[rows].ravel(), UNIT, shift)
        return Access(self.batch.site, warp, lane, offset, UNIT, kind, True, signals)

    def fetch(self) -> Array:
        """The bytes, by thread and unit, with zeros outside the array."""
        data = np.zeros((self.shared.size, UNIT), np.uint8)
        if len(self.inside):
            region = self.locate(writing=False)
            data[self.inside] = region.read(self.address - region.base, UNIT)
            if self.used.min() < UNIT:
                data[self.inside] *= np.arange(UNIT) < self.used[:, None]
        return data.reshape(-1, self.units, UNIT)

    def locate(self, writing: bool) -> Region:
        """Check and count the units inside the array: once, however many blocks receive them."""
        size = UNIT if writing or self.used.min() == UNIT else self.used
        ((region, _),) = self.batch.launch.host.locate(self.address, size, writing)
        sectors, copy = as_allocated(region, self.address) // SECTOR_BYTES, self.copy
        moved = 1 + np.count_nonzero((sectors[1:] != sectors[:-1]) | (copy[1:] != copy[:-1]))
        least = -(-np.bincount(copy, self.used) // SECTOR_BYTES)
        self.batch.launch.meter.sectors(self.batch.site, int(moved), int(least.sum()))
        self._region = region
        return region

    def record(self, rows: Array, kind: Hashable, shift: int = 0, data: Array = None) -> None:
        """Log some threads' accesses to global memory for the race checks."""
        races, region, writing = self.batch.global_.races, self._region, data is not None
        if races and region and region.writable and rows.any():
            whole = rows[self.copy] & (writing | (self.used == UNIT))
            thread, offset = self.lanes.index[self.copy[whole]], self.address[whole] - region.base
            pieces = Pieces(self.batch.site, thread, offset, UNIT, writing, data)
            races.record(region.base, pieces, kind, shift)


def _boxes(batch: Batch, operands: _Operands) -> Iterator[_Boxes]:
    lanes, maps, starts = batch.lanes, operands.descriptor.of(batch), operands.tile.of(batch)
    corners = batch.pick_all(operands.coordinates).view(np.int32).astype(np.int64)
    check_alignment(maps, 64, "tensor map")
    if operands.tile.space == "shared":
        batch.shared.resolve(lanes.warp, starts, remote=False)
    if batch.launch.check:
        _check_acquired(batch, maps)
    for address in np.unique(maps):
        tensor = decode_map(batch.launch.host.read_bytes(int(address), MAP_BYTES))
        if len(tensor.extents) != len(corners):
            raise SimError(f"the tensor map has rank {len(tensor.extents)}, not {len(corners)}")
        rows = maps == address
        yield _Boxes(batch, lanes.select(rows), tensor, corners[:, rows], starts[rows])


def _check_acquired(batch: Batch, maps: Array) -> None:
    """TMA caches maps. The cache is right only for parameters and constants, or after a fence."""
    for block, address in sorted(batch.by_block(batch.lanes, maps) - batch.acquired_maps):
        if not any(0 <= address - x.ctypes.data < x.size for x in batch.launch.constants):
            number = np.ravel_multi_index(batch.block_position(block), batch.launch.grid, order="F")
            raise SimError(
                f"block {number} uses a tensor map in global memory that it "
                "has not acquired: `fence.proxy.tensormap::generic.acquire.sys` is missing"
            )
