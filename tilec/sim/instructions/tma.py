"""TMA: `cp.async.bulk.tensor` and its reducing form, which move boxes of a tensor.

The bytes move at issue. A load is recorded under the agent of its mbarrier and a store under its
warp's queue, so whoever uses the bytes without the right wait is reported.
"""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from tilec.sim.boxes import piece_bytes, pieces
from tilec.sim.checks.access_log import Pieces
from tilec.sim.checks.clocks import BULK_READ, BULK_WRITE
from tilec.sim.checks.shared_races import Access
from tilec.sim.counters import SECTOR_BYTES
from tilec.sim.errors import SimError
from tilec.sim.instructions.atomics import reduce_rows
from tilec.sim.instructions.decoding import SHARED, Address, Instruction, rule
from tilec.sim.instructions.mbarriers import mbarriers_at, receivers
from tilec.sim.instructions.memory import cache_hints
from tilec.sim.lanes import Array, Lanes
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.machine.host_memory import Region, check_alignment
from tilec.sim.machine.spaces import UNWRITTEN, as_allocated
from tilec.sim.ptx.floats import FORMATS
from tilec.sim.ptx.syntax import split
from tilec.sim.tensor_map import MAP_BYTES, UNIT, Tensor, decode_map, swizzled

_FLOATS, _WORDS = ("f16", "bf16"), ("u32", "s32", "u64", "s64")
_REDUCIBLE = {
    "add": (*_FLOATS, "f32", "u32", "s32", "u64"),
    **dict.fromkeys(("min", "max"), (*_FLOATS, *_WORDS)),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), _WORDS),
}


class _Operands(NamedTuple):
    descriptor: Address
    rank: int
    mode: str
    coordinates: list[int]
    offsets: list[int]  # of im2col's filter tap
    tile: Address


@rule("cp.reduce")
def tensor_reduction(ins: Instruction) -> Step:
    ins.need_all("async", "bulk")
    ins.site.scope = "gpu"  # each element is a relaxed atomic
    return tensor_copy(ins, ins.need(*_REDUCIBLE))


def tensor_copy(ins: Instruction, reduction: str | None = None) -> Step:
    ins.need("tensor")
    rank, target = int(ins.need("1d", "2d", "3d", "4d", "5d")[0]), ins.need("global", *SHARED)
    loading, space = target != "global", SHARED.get(target, "shared")
    ins.need(*(["global"] if loading else SHARED))
    ins.need("mbarrier::complete_tx::bytes" if loading else "bulk_group")
    mode = ins.take("tile", *(["tile::gather4", "im2col"] if loading else ["tile::scatter4"]))
    by_rows, im2col = mode in ("tile::gather4", "tile::scatter4"), mode == "im2col"
    if (by_rows and rank != 2) or (im2col and rank < 3) or (reduction and loading):
        raise ins.unknown()
    multicast = space == "cluster" and ins.flag("multicast::cluster")
    paired = loading and ins.take("cta_group::1", "cta_group::2") == "cta_group::2"
    ins.ends_block = True
    texts = ins.operands(2 + loading + im2col + multicast + cache_hints(ins))
    in_shared, in_global = texts[:2] if loading else (texts[1], texts[0])
    tensor_operand = split(in_global[1:-1])
    if len(tensor_operand) != 2:
        raise SimError("expected a tensor map and coordinates, as in `[map, {x, y}]`")
    operands = _Operands(
        ins.address(f"[{tensor_operand[0]}]", "generic"),
        rank,
        mode or "tile",
        ins.sources(tensor_operand[1], "s32", 5 if by_rows else rank),
        ins.sources(texts[3], "u16", rank - 2) if im2col else [],
        ins.address(in_shared, space),
    )
    if not loading:
        return lambda batch: _store(batch, operands, reduction)
    signal = ins.address(texts[2], "cluster" if paired else space)
    mask = ins.source(texts[3 + im2col], "b16") if multicast else None
    return lambda batch: _load(batch, operands, signal, mask, paired)


def _load(
    batch: Batch, operands: _Operands, signal: Address, mask: int | None, paired: bool
) -> None:
    """Each receiver's own mbarrier counts the bytes, or that of either block of its pair."""
    ranks = batch.blocks.per_cluster
    for boxes in _boxes(batch, operands):
        lanes, data = boxes.lanes, boxes.fetch()
        own, address = batch.blocks.rank(lanes.warp), signal.of(batch)[batch.lanes.pick(lanes.mask)]
        named, place = batch.shared.resolve(lanes.warp, address, signal.space == "cluster")
        if mask is None:
            targets = [(int(shift), boxes.shift == shift) for shift in np.unique(boxes.shift)]
        else:
            targets = list(receivers(batch, lanes, lanes.pick(batch.registers[mask])))
        unrecorded = np.ones(lanes.count, bool)
        for shift, rows in targets:
            rank = (own + shift) % ranks
            if paired:
                rank = (rank & ~1) | ((own + named) % ranks & 1)
            signalled = (rank - own) % ranks
            if mask is None and (signalled != named)[rows].any():
                team = "pair of blocks" if paired else "block"
                raise SimError(f"a TMA load and its mbarrier must be in the same {team}")
            for use in mbarriers_at(batch, lanes.select(rows), place[rows], signalled[rows]):
                mine = lanes.pick(use.lanes.mask)
                access = boxes.in_shared(mine, shift, use.state, use.shift)
                batch.shared.write(access, data[mine].reshape(-1, UNIT))
                boxes.record(mine & unrecorded, use.state, use.shift)
                unrecorded &= ~mine
                use.state.complete_copy(use.lanes, boxes.units * boxes.piece, use.shift, shift)


def _store(batch: Batch, operands: _Operands, reduction: str | None) -> None:
    """A ragged row's last unit is written whole, as the hardware is reported to do."""
    if batch.pick_all(operands.coordinates).view(np.int32).min() < 0:
        raise SimError("a TMA store takes no negative coordinates")
    for boxes in _boxes(batch, operands):
        element, everyone = boxes.tensor.type, np.ones(boxes.lanes.count, bool)
        if boxes.tensor.padded_fp4:
            raise SimError("a map of padded fp4 serves loads only")
        if reduction and element not in _REDUCIBLE[reduction]:
            raise SimError(f"TMA cannot reduce elements of type .{element} by .{reduction}")
        data = batch.shared.read(boxes.in_shared(everyone, 0, BULK_READ))
        if clocks := batch.clocks:
            clocks.queue(BULK_READ).last_issue[boxes.lanes.warps] = clocks.now
        if len(boxes.inside):
            region, data = boxes.locate(writing=True), data[boxes.inside]
            offset = boxes.address - region.base
            if reduction:
                data = reduce_rows(reduction, element, offset, region.read(offset, UNIT), data)
            boxes.record(everyone, BULK_WRITE, data=data)
            batch.launch.host.write(region, offset, data)


class _Boxes:
    """The boxes that some threads copy through one map, as 16-byte units in row-major order."""

    def __init__(
        self, batch: Batch, lanes: Lanes, tensor: Tensor, covered: tuple[Array, Array], start: Array
    ):
        self.batch, self.lanes, self.tensor = batch, lanes, tensor
        shift, start = batch.shared.resolve(lanes.warp, start, remote=True)
        self.shift = np.broadcast_to(shift, lanes.count)
        check_alignment(start, 128, "TMA shared")
        address, used = covered
        self.units, self.piece = address.shape[1], piece_bytes(tensor)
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
        data, piece = np.zeros((self.shared.size, UNIT), np.uint8), self.piece
        data[:, piece:] = UNWRITTEN
        if len(self.inside):
            region = self.locate(writing=False)
            found = region.read(self.address - region.base, piece)
            if self.used.min() < piece:
                found *= np.arange(piece) < self.used[:, None]
            if self.tensor.type == "tf32":
                found = FORMATS["tf32"].encode(found.view(np.float32)).view(np.uint8)
            data[self.inside, :piece] = found.reshape(-1, piece)
        return data.reshape(-1, self.units, UNIT)

    def locate(self, writing: bool) -> Region:
        """Check and count the units inside the array: once, however many blocks receive them."""
        size = self.piece if writing or self.used.min() == self.piece else self.used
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
            whole = rows[self.copy] & (writing | (self.used == self.piece))
            thread, offset = self.lanes.index[self.copy[whole]], self.address[whole] - region.base
            logged = Pieces(self.batch.site, thread, offset, self.piece, writing, data)
            races.record(region.base, logged, kind, shift)


def _boxes(batch: Batch, operands: _Operands) -> Iterator[_Boxes]:
    lanes, maps, starts = batch.lanes, operands.descriptor.of(batch), operands.tile.of(batch)
    corners = batch.pick_all(operands.coordinates).view(np.int32).astype(np.int64)
    if operands.offsets:
        corners = np.concatenate([corners, batch.pick_all(operands.offsets)])
    check_alignment(maps, 64, "tensor map")
    if operands.tile.space == "shared":
        batch.shared.resolve(lanes.warp, starts, remote=False)
    if batch.launch.check:
        _check_acquired(batch, maps)
    for address in np.unique(maps):
        tensor = decode_map(batch.launch.host.read_bytes(int(address), MAP_BYTES))
        if len(tensor.extents) != operands.rank:
            raise SimError(f"the tensor map has rank {len(tensor.extents)}, not {operands.rank}")
        if (size := math.prod(tensor.box) * tensor.itemsize) > batch.shared.size:
            raise SimError(f"the TMA box has {size} bytes, more than the shared memory")
        rows = maps == address
        covered = pieces(tensor, operands.mode, corners[:, rows])
        yield _Boxes(batch, lanes.select(rows), tensor, covered, starts[rows])


def _check_acquired(batch: Batch, maps: Array) -> None:
    """TMA caches maps. The cache is right only for parameters and constants, or after a fence."""
    for block, address in sorted(batch.by_block(batch.lanes, maps) - batch.acquired_maps):
        if not any(0 <= address - x.ctypes.data < x.size for x in batch.launch.constants):
            number = np.ravel_multi_index(batch.block_position(block), batch.launch.grid, order="F")
            raise SimError(
                f"block {number} uses a tensor map in global memory that it "
                "has not acquired: `fence.proxy.tensormap::generic.acquire.sys` is missing"
            )
