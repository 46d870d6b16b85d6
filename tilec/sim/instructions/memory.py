"""Loads, stores and fences."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilec.sim.checks.cluster_clocks import ClusterClocks
from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Instruction, apply, nothing, rule
from tilec.sim.instructions.names import Symbol
from tilec.sim.lanes import Array
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.types import BITS, INTEGERS, UNSIGNED, integer
from tilec.sim.tensor_map import MAP_BYTES

SCOPES = ("cta", "cluster", "gpu", "sys")
_TYPES = (*INTEGERS, "f32", "f64", "b128")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{policy}" for level in ("L1", "L2") for policy in _EVICTIONS),
)


def cache_hints(ins: Instruction) -> int:
    """Drop the cache hints, and return how many operands they add."""
    while ins.left and ins.take(*_CACHE_HINTS):
        pass
    return ins.flag("L2::cache_hint")


def vector_length(ins: Instruction) -> int:
    return int((ins.take("v2", "v4", "v8") or "v1")[1:])


def to_bytes(registers: Array) -> Array:
    """From a row per register to a row of bytes per thread."""
    return np.ascontiguousarray(registers.T).view(np.uint8)


class Ordering(NamedTuple):
    """The memory order of a strong access, which other threads may use as a flag."""

    acquire: bool
    release: bool

    @classmethod
    def take(cls, ins: Instruction, order: str) -> Ordering:
        ins.site.scope = ins.take(*SCOPES) or ("sys" if order == "volatile" else "gpu")
        ins.ends_block = True
        return cls(order in ("acquire", "acq_rel"), order in ("release", "acq_rel"))

    def before_write(self, batch: Batch) -> None:
        batch.fence(batch.site.scope, acquire=False, release=self.release)

    def wrote(self, batch: Batch, address: Array) -> None:
        if batch.clocks:
            batch.clocks.fence(batch.lanes.warps, False, self.release, batch.site.scope != "cta")
            batch.clocks.publish(batch.lanes, address)

    def read(self, batch: Batch, address: Array) -> None:
        batch.threads.polled = True
        if batch.clocks:
            batch.clocks.observe(batch.lanes, address)
        batch.fence(batch.site.scope, acquire=self.acquire, release=False)


def _ordering(ins: Instruction, strongest: str) -> Ordering | None:
    order = ins.take("weak", "volatile", "relaxed", strongest)
    return Ordering.take(ins, order) if order and order != "weak" else None


@rule("ld", "ldu")
def load(ins: Instruction) -> Step:
    t, count = ins.need(*_TYPES), vector_length(ins)
    space = ins.space("global", "local", "const", "param")
    ordering = _ordering(ins, "acquire")
    if space == "global":
        ins.flag("nc")
    target, source, *_ = ins.operands(2 + cache_hints(ins))
    dtype, size = UNSIGNED[BITS[t]], BITS[t] // 8 * count
    if size > 32:
        raise ins.unknown()
    if space == "param":
        name, offset = ins.base_and_offset(source)
        symbol = ins.scope.find(name)
        if isinstance(symbol, Symbol) and symbol.space == "param":
            return _load_parameter(symbol, offset, ins.targets(target, t, count), BITS[t])
    where, slots = ins.address(source, space), ins.targets(target, t, count)

    def step(batch: Batch) -> None:
        address = where.of(batch)
        data = batch.spaces[where.space].load(batch.site, batch.lanes, address, size)
        batch.put_all(slots, data.view(dtype).T)
        if ordering:
            ordering.read(batch, address)

    return step


def _load_parameter(symbol: Symbol, offset: int, slots: list[int], bits: int) -> Step:
    """All threads read the same bytes, so the result stays a single element."""
    start, size = (symbol.offset or 0) + offset, bits // 8 * len(slots)
    if not 0 <= offset <= symbol.variable.size - size or start % size:
        raise SimError(f"the load is misaligned or outside `{symbol.variable.name}`")

    def step(batch: Batch) -> None:
        values = batch.launch.parameters[start : start + size].view(UNSIGNED[bits])
        for i, slot in enumerate(slots):
            batch.registers[slot] = values[i : i + 1]

    return step


@rule("st")
def store(ins: Instruction) -> Step:
    t, count = ins.need(*_TYPES), vector_length(ins)
    space, ordering = ins.space("global", "local", "param"), _ordering(ins, "release")
    target, source, *_ = ins.operands(2 + cache_hints(ins))
    if BITS[t] * count > 256:
        raise ins.unknown()
    where, slots = ins.address(target, space), ins.sources(source, t, count)

    def step(batch: Batch) -> None:
        address, data = where.of(batch), to_bytes(batch.pick_all(slots))
        if ordering:
            ordering.before_write(batch)
        batch.spaces[where.space].store(batch.site, batch.lanes, address, data)
        if ordering:
            ordering.wrote(batch, address)

    return step


@rule("fence", "membar")
def fence(ins: Instruction) -> Step:
    proxy = ins.flag("proxy")
    if proxy and ins.flag("tensormap::generic"):
        return _acquire_map(ins)
    ins.operands(0)
    if proxy:
        ins.need("async")
        if ins.space("global") == "global":
            return nothing
        return lambda batch: batch.clocks.fence_proxy(batch.lanes.warps) if batch.clocks else None
    order = ins.take("sc", "acq_rel", "acquire", "release")
    scope = ins.need(*SCOPES, "gl").replace("gl", "gpu")
    if ins.flag("mbarrier_init"):
        return _fence_mbarrier_init

    def step(batch: Batch) -> None:
        batch.fence(scope, acquire=order != "release", release=order != "acquire")

    return step


def _fence_mbarrier_init(batch: Batch) -> None:
    if isinstance(batch.clocks, ClusterClocks):
        batch.clocks.fence_mbarrier_init(batch.lanes.warps)


def _acquire_map(ins: Instruction) -> Step:
    ins.need("acquire")
    scope, (address, size) = ins.need(*SCOPES), ins.operands(2)
    where = ins.address(address, "generic")
    if integer(size) != MAP_BYTES:
        raise SimError(f"a tensor map has {MAP_BYTES} bytes, not {size}")

    def step(batch: Batch) -> None:
        batch.acquired_maps |= batch.by_block(batch.lanes, where.of(batch))

    # Maps are never built on the device, and only `.sys` reaches the host that wrote them.
    return step if scope == "sys" else nothing


@rule("prefetch", "prefetchu")
def prefetch(ins: Instruction) -> Step:
    ins.need("tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal")
    ins.address(ins.operands(1)[0], ins.space("global", "local", "const", "param"))
    return nothing


@rule("createpolicy")
def create_cache_policy(ins: Instruction) -> Step:
    ins.need("fractional")
    cache_hints(ins)
    slot = ins.target(ins.operands(1, 2)[0], ins.need("b64"))
    return apply(np.copy, [slot], [ins.file.constant(0, 64)])
