"""The ops that pipelines are made of: stages, barriers, mbarriers, waits and fences."""

from functools import partial

from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import apply
from tilec.codegen.lower.values import SharedTile, register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.target import WARPGROUP
from tilec.codegen.thread.code import Reg, Touch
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
    machine.tensor_wait_stores: "tcgen05.wait::st.sync.aligned;",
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


@lowers(machine.reserve)
def _reserve(cx: Context, op: Op) -> None:
    """It is only for the allocator."""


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
