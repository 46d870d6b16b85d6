"""The ops that pipelines are made of: stages, `cp.async`, mbarriers and fences."""

from dataclasses import dataclass, replace
from functools import partial

from tilec.codegen.layout.linear import span
from tilec.codegen.layout.trim import UNTRIMMED
from tilec.codegen.lower.addresses import Place, locate, promise_inside
from tilec.codegen.lower.casts import constant
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import addresses, apply, is_stored
from tilec.codegen.lower.values import SharedTile, register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.target import WARPGROUP
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg, Touch
from tilec.ir.bits import bits_of
from tilec.ir.core import Op

# The ops that are one instruction, of their operands ($0, $1) and their attributes.
INSTRUCTIONS = {
    machine.schedule_fence: "pmevent.mask 0;",  # That signals no event to a profiler.
    machine.warp_sync: "bar.warp.sync -1;",
    machine.proxy_fence: "fence.proxy.async.shared::cta;",
    machine.cp_async_commit: "cp.async.commit_group;",
    machine.cp_async_wait: "cp.async.wait_group {pending};",
    machine.cp_async_wait_all: "cp.async.wait_all;",
    machine.cp_async_arrive: "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];",
    machine.mbarrier_expect: "mbarrier.arrive.expect_tx.shared.b64 _, [$0], {bytes};",
    machine.tensor_fence_before: "tcgen05.fence::before_thread_sync;",
    machine.tensor_fence_after: "tcgen05.fence::after_thread_sync;",
    machine.tma_commit: "cp.async.bulk.commit_group;",
    machine.tma_wait_read: "cp.async.bulk.wait_group.read 0;",
    machine.tma_wait_written: "cp.async.bulk.wait_group 0;",
}
# A bounded wait traps once the high word of the nanosecond clock has advanced so far: after 4 to
# 9 seconds. The number of attempts is no measure, as PTX leaves the length of one to the system.
MOST_TICKS = 2
TURN_BARRIERS = 3  # The first of two. Those before them are the block's and the partitions'.


@lowers(*INSTRUCTIONS)
def _instruction(cx: Context, op: Op) -> None:
    cx.f.asm(INSTRUCTIONS[op.kind].format(**op.attrs), *map(cx.scalar, op.operands))


@lowers(machine.barrier)
def _barrier(cx: Context, op: Op) -> None:
    cx.f.barrier()


@lowers(machine.elect)
def _elect(cx: Context, op: Op) -> None:
    cx.as_one_thread(lambda: cx.run(op.blocks[0]), of_each_warp=op.attrs["of_each_warp"])


@lowers(machine.touch)
def _touch(cx: Context, op: Op) -> None:
    fields = (op.attrs[name] for name in ("buffer", "writes", "owner", "finishes"))
    cx.f.scope.items.append(Touch(*fields))


@lowers(machine.address)
def _address(cx: Context, op: Op) -> Reg:
    return cx.f.address_of(op.attrs["buffer"])


@lowers(machine.warp_number)
def _warp_number(cx: Context, op: Op) -> Reg:
    return cx.warp


@lowers(machine.map_bits)
def _map_bits(cx: Context, op: Op) -> Reg:
    return apply(op.attrs["layout"], cx.scalar(op["x"]))


@lowers(machine.first_turn, machine.await_turn, machine.pass_turn, machine.last_turn)
def _turn(cx: Context, op: Op) -> None:
    """The second warpgroup gives the first its first turn, and the first takes up its last one."""
    f, group, threads = cx.f, cx.warp >> 2, 2 * WARPGROUP
    for buffer, owner in op.attrs.get("reads", ()):
        f.touch(buffer, writes=False, owner=owner)
    own, other = group + TURN_BARRIERS, (group ^ 1) + TURN_BARRIERS
    sync = partial(f.asm, f"bar.sync $0, {threads};", own)
    arrive = partial(f.asm, f"bar.arrive $0, {threads};", other)
    if op.kind is machine.first_turn:
        f.branch(f.compare("ne", group, 0), arrive)
    elif op.kind is machine.last_turn:
        f.branch(f.compare("eq", group, 0), sync)
    else:
        (sync if op.kind is machine.await_turn else arrive)()


@lowers(machine.stage)
def _stage(cx: Context, op: Op) -> SharedTile:
    attrs, type = op.attrs, register_type(op.result.dtype)
    place = attrs["offset"], cx.scalar(op["index"]), attrs["unit"], attrs["owner"]
    return SharedTile(attrs["buffer"], attrs["type"].layout, type, *place, trim=attrs["type"].trim)


@dataclass(frozen=True)
class Copies:
    """A thread's `cp.async` instructions for one tile, each of `size` bytes."""

    sources: list[Place]
    targets: list[tuple[Reg, int]]
    enabled: list[Reg]
    size: int
    padding: list[Reg]  # The words that stand for a copy outside the array.


@lowers(machine.locate_window, machine.locate_gather)
def _locate(cx: Context, op: Op) -> Copies:
    layout, vector, access = op.attrs["layout"], op.attrs["vector"], op.attrs["access"]
    keys = span(tuple(bits_of(layout.register_mask(access.size) & ~sum(vector))))
    enabled, tile = cx.scalar(op["enabled"]), cx.shared(op["target"])
    keys = tuple(key for key in keys if tile.trim.keeps(tile.layout(key)))
    promise_inside(cx, op, layout, enabled, keys, sum(vector))
    sources = locate(cx, op, cx.f.true, layout, keys, sum(vector))
    enabled = cx.is_first_copy(layout) & enabled
    stored = [enabled & is_stored(cx, tile, layout, key) for key in keys]
    targets = addresses(cx, replace(tile, trim=UNTRIMMED), layout, keys)
    padding = [constant(cx.f, op.result.dtype, op.attrs["padding"])] * (1 << len(vector))
    words = [packing.as_integer(x) for x in packing.pack(padding)]
    return Copies(sources, targets, stored, access.itemsize << len(vector), words)


@lowers(machine.cp_async)
def _cp_async(cx: Context, op: Op) -> None:
    f, copies = cx.f, cx.held(op["addresses"], Copies)
    cx.features.use("cp.async")
    name = f"cp.async.{'cg' if copies.size == 16 else 'ca'}.shared.global"
    for source, (address, offset), enabled in zip(
        copies.sources, copies.targets, copies.enabled, strict=True
    ):
        code = f"{name} [$0+{offset}], [$1+{source.offset}], {copies.size}"
        if source.inside is f.true:
            f.asm(f"{code};", address, source.pointer, when=enabled)
        elif any(word.value != 0 for word in copies.padding):
            f.asm(f"{code};", address, source.pointer, when=enabled & source.inside)
            words = copies.padding
            store = f"st.shared{packing.access_suffix(words[0].type, len(words))} [$0+{offset}]"
            code = f"{store}, {packing.operand_list(1, len(words))};"
            f.asm(code, address, *words, when=enabled & ~source.inside)
        else:  # Outside the array nothing is read, and zeros are written.
            f.asm(f"{code}, $2;", address, source.pointer, ~source.inside, when=enabled)


@lowers(machine.mbarrier_init)
def _initialise(cx: Context, op: Op) -> None:
    f = cx.f

    def set_counts() -> None:
        for buffer, counts in zip(op.attrs["buffers"], op.attrs["counts"], strict=True):
            for i, count in enumerate(counts):
                f.asm(f"mbarrier.init.shared.b64 [$0+{8 * i}], {count};", f.address_of(buffer))
        f.asm("fence.mbarrier_init.release.cluster;")

    f.branch(f.compare("eq", cx.thread, 0), set_counts)


@lowers(machine.mbarrier_arrive)
def _arrive(cx: Context, op: Op) -> None:
    when = cx.is_first_lane() & cx.scalar(op["enabled"])
    cx.f.asm("mbarrier.arrive.shared.b64 _, [$0];", cx.scalar(op["mbarrier"]), when=when)


@lowers(machine.mbarrier_wait)
def _wait(cx: Context, op: Op) -> None:
    scope = ".acquire.cluster" if op.attrs["across_blocks"] else ""
    test = f"mbarrier.try_wait.parity{scope}.shared.b64 done, [$0], $1;"
    code = f"{{\n.reg .pred done;\nagain:\n{test}\n@!done bra again;\n}}"
    if cx.module.options.bounded_waits:
        code = (
            "{\n.reg .pred done, late;\n.reg .b32 start, ticks;\n"
            f"{test}\n@done bra end;\nmov.u32 start, %globaltimer_hi;\n"
            "again:\nmov.u32 ticks, %globaltimer_hi;\nsub.u32 ticks, ticks, start;\n"
            f"setp.ge.u32 late, ticks, {MOST_TICKS};\n{test}\n@done bra end;\n@late trap;\n"
            "bra again;\nend:\n}"
        )
    cx.f.asm(code, cx.scalar(op["mbarrier"]), cx.scalar(op["phase"]))
