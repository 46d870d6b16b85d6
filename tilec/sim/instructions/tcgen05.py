"""`tcgen05`, apart from its product: allocating tensor memory, moving data, and waiting.

As elsewhere the work is done at issue, and the checks treat it as unfinished until it is awaited.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tilec.sim.checks.clocks import ALLOCATOR, TCGEN05, Signal
from tilec.sim.checks.cluster_clocks import ClusterClocks
from tilec.sim.checks.shared_races import Access
from tilec.sim.checks.tensor_races import CELL_LANES, COPY, LOADS, STORES, TensorRaces
from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Address, Instruction, rule
from tilec.sim.instructions.descriptors import Extent, check_tcgen05_descriptors, read_operand
from tilec.sim.instructions.matrix import aligned
from tilec.sim.instructions.mbarriers import mbarriers, mbarriers_at, receivers, shared_address
from tilec.sim.lanes import WARP, Array, Lanes
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.machine.tensor_memory import ALL_LANES, Area
from tilec.sim.ptx.types import integer


class _Shape(NamedTuple):
    """The lane and column that register `r` of thread `t` moves, and the registers of `.x1`."""

    registers: int
    lane: Callable[[Array, Array], Array]
    column: Callable[[Array, Array], Array]


_SHAPES = {
    "32x32b": _Shape(1, lambda t, r: t, lambda t, r: r),
    "16x64b": _Shape(1, lambda t, r: t // 4 + 8 * (t % 2), lambda t, r: 2 * r + t // 2 % 2),
    "16x128b": _Shape(2, lambda t, r: t // 4 + 8 * (r % 2), lambda t, r: t % 4 + 4 * (r // 2)),
    "16x256b": _Shape(
        4, lambda t, r: t // 4 + 8 * (r // 2 % 2), lambda t, r: 8 * (r // 4) + 2 * (t % 4) + r % 2
    ),
    # Two accesses of 16 lanes, which this table stacks.
    "16x32bx2": _Shape(1, lambda t, r: t, lambda t, r: r),
}
_COPIES = {"128x256b": Extent(128, 32), "128x128b": Extent(128, 16), "32x128b": Extent(32, 16)}


def cta_group(ins: Instruction) -> int:
    group = int(ins.need("cta_group::1", "cta_group::2")[-1])
    ins.before.append(lambda batch: batch.tensor.use_group(group))
    return group


def tensor_address(ins: Instruction, text: str) -> Address:
    return ins.address(text, "shared")  # which also has 32 bits


def issuers(batch: Batch, group: int) -> Iterator[tuple[Array, Array]]:
    """The threads that each issue a product or a copy, at most one of a block at a time.

    Yields their warps, and which of the active threads they are.
    """
    lanes = batch.lanes
    if lanes.count > len(lanes.warps):
        raise SimError("several threads of a warp issue the instruction; elect one")
    if group == 2 and (batch.blocks.rank(lanes.warp) % 2).any():
        raise SimError("the block of even rank must issue the work of a pair")
    if batch.tensor.races:
        batch.tensor.races.issue(lanes)
    place = lanes.warp % batch.blocks.warps
    for each in np.unique(place):
        yield lanes.warp[place == each], place == each


def _per_warp(values: Array, what: str) -> Array:
    rows = values.reshape(-1, WARP)
    if (rows != rows[:, :1]).any():
        raise SimError(f"the threads of a warp give different {what}")
    return rows[:, 0].astype(np.int64)


def _check_partner_started(batch: Batch, group: int) -> None:
    if group == 2 and isinstance(batch.clocks, ClusterClocks):
        warps = batch.lanes.warps
        batch.clocks.check_started(batch.site, warps, batch.blocks.rank(warps) ^ 1)


@rule("tcgen05.alloc")
def allocate(ins: Instruction) -> Step:
    aligned(ins)
    ins.need("b32")
    group, (target, columns) = cta_group(ins), ins.operands(2)
    where, size = ins.address(target, ins.space()), ins.source(columns, "b32")

    def step(batch: Batch) -> None:
        site, warps, clocks = batch.site, batch.lanes.warps, batch.clocks
        _check_partner_started(batch, group)
        sizes = _per_warp(batch.pick(size), "column counts").tolist()
        blocks = batch.blocks.of(warps).tolist()
        starts = [batch.tensor.allocate(site, *each) for each in zip(blocks, sizes, strict=True)]
        address = _per_warp(shared_address(batch, where), "addresses")
        offset = batch.shared.offsets(warps, batch.shared.resolve(warps, address, False)[1], 4)
        access = Access(site, warps, np.zeros_like(warps), offset, 4, ALLOCATOR)
        batch.shared.write(access, np.array(starts, np.uint32)[:, None].view(np.uint8))
        if clocks:
            clocks.finish(ALLOCATOR, warps)

    return step


@rule("tcgen05.dealloc")
def free(ins: Instruction) -> Step:
    aligned(ins)
    ins.need("b32")
    cta_group(ins)
    slots = [ins.source(text, "b32") for text in ins.operands(2)]

    def step(batch: Batch) -> None:
        start, size = (_per_warp(batch.pick(slot), "operands").tolist() for slot in slots)
        for each in zip(batch.lanes.warps.tolist(), start, size, strict=True):
            batch.tensor.free(batch.site, *each)

    return step


@rule("tcgen05.relinquish_alloc_permit")
def relinquish(ins: Instruction) -> Step:
    aligned(ins)
    cta_group(ins)
    ins.operands(0)

    def step(batch: Batch) -> None:
        batch.tensor.relinquished[batch.blocks.of(batch.lanes.warps)] = True

    return step


@functools.cache
def _positions(shape: str, count: int) -> tuple[Array, int]:
    """By register and thread, the position in a rectangle of lanes by columns; and its width."""
    r, t = np.indices((count, WARP))
    lane, column = _SHAPES[shape].lane(t, r), _SHAPES[shape].column(t, r)
    width = int(column.max()) + 1
    return lane * width + column, width


@rule("tcgen05.ld")
def load(ins: Instruction) -> Step:
    return _move(ins, loading=True)


@rule("tcgen05.st")
def store(ins: Instruction) -> Step:
    return _move(ins, loading=False)


def _move(ins: Instruction, loading: bool) -> Step:
    aligned(ins)
    ins.need("b32")
    shape, packed = ins.need(*_SHAPES), ins.flag("pack::16b" if loading else "unpack::16b")
    each = _SHAPES[shape].registers
    count = each * int(ins.need(*(f"x{1 << n}" for n in range(8) if each << n <= 128))[1:])
    texts = ins.operands(3 if shape == "16x32bx2" else 2)
    registers, (address, *half) = (texts[0], texts[1:]) if loading else (texts[-1], texts[:-1])
    where, starts = tensor_address(ins, address), [0, *map(integer, half)]
    slots = (ins.targets if loading else ins.sources)(registers, "b32", count)
    (positions, width), lanes = _positions(shape, count), range(0, int(shape[:2]), CELL_LANES)
    width *= 2 if packed else 1

    def areas(batch: Batch) -> Iterator[tuple[Array, list[Area]]]:
        """By warpgroup, as those of one block have the same lanes."""
        warps, address = batch.lanes.warps, _per_warp(where.of(batch), "addresses")
        place, first = warps % batch.blocks.warps, address >> 16
        if (wrong := (first // WARP != place % 4) | (first % WARP + lanes.stop > WARP)).any():
            own = place[wrong][0] % 4 * WARP
            raise SimError(
                f"{batch.blocks.name(warps[wrong][0])} reaches only the lanes {own} to "
                f"{own + WARP - 1} of tensor memory, not {lanes.stop} from lane {first[wrong][0]}"
            )
        for warpgroup in np.unique(place // 4):
            rows = place // 4 == warpgroup
            yield rows, [Area(warps[rows], address[rows] + x, lanes, width) for x in starts]

    def load_step(batch: Batch) -> None:
        result = np.empty((len(batch.lanes.warps), count, WARP), np.uint32)
        for rows, parts in areas(batch):
            words = np.concatenate([batch.tensor.read(batch.site, LOADS, x) for x in parts], 1)
            if packed:  # the low halves of two columns
                words = words.astype(np.uint16).view(np.uint32)
            result[rows] = words.reshape(len(words), -1).take(positions, axis=1)
        batch.put_all(slots, result.transpose(1, 0, 2).reshape(count, -1))

    def store_step(batch: Batch) -> None:
        words = np.empty((len(batch.lanes.warps), count * WARP), np.uint32)
        words[:, positions] = batch.pick_all(slots).reshape(count, -1, WARP).transpose(1, 0, 2)
        if packed:
            words = words.view(np.uint16).astype(np.uint32)
        for rows, parts in areas(batch):
            for area, part in zip(parts, np.split(words[rows], len(parts), axis=1), strict=True):
                batch.tensor.write(batch.site, STORES, area, part)

    return load_step if loading else store_step


@rule("tcgen05.cp")
def copy(ins: Instruction) -> Step:
    """A line of shared memory goes to a lane. `warpx4` repeats 32 lines in every quarter."""
    group, extent = cta_group(ins), _COPIES[ins.need(*_COPIES)]
    if extent.lines == WARP:
        ins.need("warpx4")
    target, source = ins.operands(2)
    where, slot = tensor_address(ins, target), ins.source(source, "b64")

    def step(batch: Batch) -> None:
        address, descriptors = where.of(batch), batch.pick(slot)
        check_tcgen05_descriptors(descriptors)
        for warps, rows in issuers(batch, group):
            for shift in range(group):
                data = read_operand(
                    batch, TCGEN05, warps[:, None], descriptors[rows], extent, shift
                )
                words = np.tile(data.view(np.uint32), (1, 128 // extent.lines, 1))
                area = Area(warps, address[rows], ALL_LANES, extent.width // 4, shift)
                batch.tensor.write(batch.site, TCGEN05, area, words, COPY)

    return step


@rule("tcgen05.commit")
def commit(ins: Instruction) -> Step:
    """Arrive once the thread's products and copies are done. The mbarrier must last that long."""
    cta_group(ins)
    ins.need_all("mbarrier::arrive::one", "b64")
    space, multicast = ins.space(), ins.flag("multicast::cluster")
    address, *texts = ins.operands(1 + multicast)
    where, mask = ins.address(address, space), [ins.source(text, "b16") for text in texts]
    ins.ends_block = True

    def step(batch: Batch) -> None:
        lanes, races = batch.lanes, batch.tensor.races
        if races:
            races.fence_before(lanes.warps)
            races.clocks.mark(batch.site)
        if mask:
            _, place = batch.shared.resolve(lanes.warp, shared_address(batch, where), True)
            targets = receivers(batch, lanes, batch.pick(mask[0]))
            parts = [mbarriers_at(batch, lanes.select(x), place[x], shift) for shift, x in targets]
        else:
            parts = [mbarriers(batch, where)]
        for part in parts:
            for state, users, shift in part:
                if races and (covering := users.select(races.issued_by(users))):
                    _cover(races, state, covering, shift)
                state.arrive(batch.site, users, None, Signal(shift=shift))

    return step


def _cover(races: TensorRaces, mbarrier: object, lanes: Lanes, shift: int) -> None:
    clocks = races.clocks
    clocks.release_to(mbarrier, lanes.warps, Signal(shift=shift), also=TCGEN05)
    clocks.owe(clocks.blocks.of(lanes.warps, shift), clocks.agents(TCGEN05, lanes.warps))


def _ordering(name: str, action: Callable[[TensorRaces, Array], None]) -> None:
    @rule(f"tcgen05.{name}")
    def decode(ins: Instruction) -> Step:
        if name.startswith("wait"):
            aligned(ins)
        ins.operands(0)
        return lambda batch: action(x, batch.lanes.warps) if (x := batch.tensor.races) else None


_ordering("wait::ld", lambda races, warps: races.wait(LOADS, warps))
_ordering("wait::st", lambda races, warps: races.wait(STORES, warps))
_ordering("fence::before_thread_sync", TensorRaces.fence_before)
_ordering("fence::after_thread_sync", TensorRaces.fence_after)
