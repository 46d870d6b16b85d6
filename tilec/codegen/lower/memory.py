"""Loads, stores, gathers and scatters between global memory and registers."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from tilec.codegen.analysis.order import ACQUIRES, RELEASES
from tilec.codegen.layout.access import WINDOWS, Access
from tilec.codegen.layout.linear import Layout, span
from tilec.codegen.lower.addresses import Place, locate, origin, promise_inside
from tilec.codegen.lower.casts import constant
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.eviction import with_policy
from tilec.codegen.lower.shared import apply
from tilec.codegen.lower.values import Fragment, register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import ALL_GLOBAL_MEMORY, Reg
from tilec.codegen.thread.integers import within
from tilec.ir import ops
from tilec.ir.bits import axis_bits
from tilec.ir.core import Effect, Op

ORDERED = frozenset(["accesses with a memory order"])  # They keep their order among themselves.


def pieces(
    cx: Context, op: Op, layout: Layout, access: Access, *, once: bool
) -> Iterator[tuple[list[int], Place]]:
    """The keys that each instruction covers, and where. With `once`, copies stay idle."""
    vector = access.vector_bits(layout)
    keys = access.trim.kept(layout.register_mask(access.size) & ~sum(vector))
    enabled = cx.is_first_copy(layout) if once else cx.f.true
    promise_inside(cx, op, layout, cx.f.true, keys, sum(vector))
    for key, place in zip(keys, locate(cx, op, enabled, layout, keys, sum(vector)), strict=True):
        yield [key | inner for inner in span(vector)], place


def _has_cut_vector(cx: Context, op: Op, layout: Layout) -> Reg:
    """Whether the array may end inside one of this thread's vectors. Few threads have one."""
    f, access, shape = cx.f, op.attrs["access"], op.attrs["access"].shape
    axis, width = access.ragged_axis, 1 << len(access.vector_bits(layout))
    if axis is None or width <= (1 << access.uncut):
        return ~f.true
    extent, index, size = cx.array(op["array"]).extents[axis], op.rest[axis], access.size
    to_axis = Layout(axis_bits(shape, axis)).inverse(size)
    first = f.resize(apply(layout.then(to_axis), cx.thread), extent.type, signed=False)
    left = extent - origin(cx, index, access.steps[axis], extent)
    is_mine = f.compare("eq", left & ~to_axis(layout.register_mask(size)), first)
    return is_mine & f.compare("ne", extent & (width - 1), 0)


def scope_name(cx: Context, op: Op) -> str:
    scope = op.attrs["scope"]
    if scope == "cluster" and cx.features.use("cluster scope"):
        return "cluster"
    return {"block": "cta", "sys": "sys"}.get(scope, "gpu")


@contextmanager
def in_order(cx: Context, op: Op, layout: Layout) -> Iterator[None]:
    """A release is a barrier, a fence, then relaxed accesses. An acquire is the reverse."""
    f, module, order, array = cx.f, cx.module, op.attrs["order"], op["array"]
    scope = scope_name(cx, op) if order != "weak" else ""
    modern = cx.features.has("memory orders")
    fence = f"fence.acq_rel.{scope};" if modern else f"membar.{scope.replace('gpu', 'gl')};"
    if order != "weak":
        f.touch(ORDERED, writes=True, owner=_owner(cx, op, layout))
    if not op.attrs["read_only"]:
        writes = bool(op.kind.effect & Effect.WRITE)
        regions = ALL_GLOBAL_MEMORY if order in RELEASES else module.arrays.regions(array)
        f.touch(regions, writes=writes, owner=None if order in RELEASES else _owner(cx, op, layout))
    if order in RELEASES:
        f.asm(fence, when=cx.is_first_copy(layout))
    yield
    if order in ACQUIRES:
        f.asm(fence, when=cx.is_first_copy(layout))
        # If threads hold copies of the result, their exchange comes next and has the barrier.
        users = cx.flow.users[op.result]
        if not (layout.copies and [x.kind for x in users] == [machine.exchange]):
            f.barrier()


def _owner(cx: Context, op: Op, layout: Layout) -> Hashable:
    """Equal for two accesses that cannot conflict in different threads."""
    array = op["array"]
    if op.kind is machine.atomic:  # Updates that commute, and that no one watches.
        unwatched = not cx.flow.users[op.result] and op.attrs["combine"] != "xchg"
        return (op.attrs["combine"], array.dtype) if unwatched else None
    varies = array not in cx.module.kernel.body.args and not (
        array.producer and array.producer.kind is ops.scratch
    )
    if op.kind.base not in WINDOWS or varies or cx.array(array).facts.self_overlap:
        return None
    # Whole tiles of one shape are the same or disjoint, whatever their indices.
    is_shared_out = op.kind is machine.store or not layout.copies
    return (array, op.attrs["access"].steps, layout) if is_shared_out else None


def _qualifiers(cx: Context, op: Op) -> str:
    if op.attrs["order"] != "weak":
        relaxed = cx.features.has("memory orders")
        return f".relaxed.{scope_name(cx, op)}.global" if relaxed else ".volatile.global"
    return ".global.nc" if op.attrs["read_only"] else ".global"


@lowers(machine.load, machine.gather)
def _load(cx: Context, op: Op) -> Fragment:
    layout, access, dtype = cx.layout_of(op.result), op.attrs["access"], op.result.dtype
    type, once = register_type(dtype), op.attrs["order"] != "weak"
    keys = layout.registers(access.size)
    if op.kind is machine.gather:
        padding = cx.tile(op["padding"]).regs
    else:
        padding = dict.fromkeys(keys, constant(cx.f, dtype, op.attrs["padding"]))

    def read(access: Access) -> list[Reg]:
        regs = dict(padding)
        for covered, place in pieces(cx, op, layout, access, once=once):
            words = packing.pack([padding[key] for key in covered])
            is_short = words[0].type == "i16"  # In half a register, it would have to be merged.
            words = [cx.f.resize(words[0], "i32", signed=False)] if is_short else words
            suffix = packing.access_suffix(type, len(covered)).replace(".b16", ".u16")
            hint, last, policy = with_policy(cx, op, len(words) + 1)
            name, inputs = f"ld{_qualifiers(cx, op)}{hint}{suffix}", (place.pointer, *policy)
            source = f"[${len(words)}+{place.offset}]"
            code = f"{name} {packing.operand_list(0, len(words))}, {source}{last};"
            kind = "effect" if once else "read"
            if place.inside is cx.f.true:
                words = cx.f.asm(code, *inputs, gives=[x.type for x in words], kind=kind)
            else:
                words = cx.f.asm(code, *inputs, updates=words, kind=kind, when=place.inside)
            if is_short:
                most = 255 if suffix == ".u8" else 65535
                words = [cx.f.resize(within(words[0], 0, most), "i16", signed=False)]
            regs.update(zip(covered, packing.unpack(words, type, len(covered)), strict=True))
        return [regs[key] for key in keys]

    with in_order(cx, op, layout):
        found, cut = read(access), _has_cut_vector(cx, op, layout)
        if not cut.is_constant or cut.value:
            wide, narrow = packing.to_carry(found), access.without_cuts()
            words = cx.f.branch(cut, lambda: packing.to_carry(read(narrow)), lambda: wide)
            found = packing.from_carried(iter(words), type, len(keys))
    return Fragment(layout, access.size, dict(zip(keys, found, strict=True)))


@lowers(machine.store, machine.scatter)
def _store(cx: Context, op: Op) -> None:
    x, access = cx.tile(op["tile"]), op.attrs["access"]
    layout = x.layout

    def write(access: Access) -> None:
        for keys, place in pieces(cx, op, layout, access, once=True):
            words = packing.pack([x.regs[key] for key in keys])
            hint, last, policy = with_policy(cx, op, len(words) + 1)
            name = f"st{_qualifiers(cx, op)}{hint}{packing.access_suffix(x.type, len(keys))}"
            code = f"{name} [$0+{place.offset}], {packing.operand_list(1, len(words))}{last};"
            cx.f.asm(code, place.pointer, *words, *policy, when=place.inside)

    with in_order(cx, op, layout):
        write(access)
        cx.f.branch(_has_cut_vector(cx, op, layout), lambda: write(access.without_cuts()))
