"""The kernel as a whole: its parameters, and its partitions."""

from functools import partial

from tilec.codegen.lower.arrays import from_fields, never_negative, scratch_bytes
from tilec.codegen.lower.context import Context, Module, lowers
from tilec.codegen.lower.convert import shuffle
from tilec.codegen.lower.values import register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.build import MachineKernel
from tilec.codegen.machine.protocols.tma import tensor_maps
from tilec.codegen.program import lay_out
from tilec.codegen.schedule.schedule import Partition
from tilec.codegen.target import GRID_LIMITS, WARP, WARPGROUP, UsedFeatures
from tilec.codegen.thread.code import Barrier, Reg
from tilec.codegen.thread.integers import Emitter, within
from tilec.ir import ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import Flow
from tilec.ir.bits import log2
from tilec.ir.core import Block, Op, Value


def lower(source: MachineKernel) -> Module:
    kernel, threads, info = source.kernel, source.schedule.threads, source.info
    f, features, flow = Emitter(threads), UsedFeatures(info.target), Flow(kernel.body)
    arrays, recipes = Arrays(kernel), tensor_maps(kernel)
    module = Module(kernel, f, features, info.options, arrays, flow, recipes, info.split.blocks)
    _declare_parameters(
        module, info.is_persistent or any(op.kind is ops.scratch for op in flow.ops)
    )
    thread = f.special("tid.x", threads)
    # Through a shuffle, so that ptxas knows the lanes agree and uses uniform registers.
    warp = thread >> log2(WARP)
    warp = within(shuffle(warp, "idx", thread & 0), 0, warp.high)
    Context(module, thread, warp, threads).run(kernel.body)
    return module


def _declare_parameters(module: Module, is_persistent: bool) -> None:
    f, args = module.f, module.kernel.body.args
    scratch = [op for op in module.flow.ops if op.kind is ops.scratch]
    for op in scratch:
        module.workspace_offsets[op] = module.workspace_bytes
        module.workspace_bytes += scratch_bytes(op)
    module.params = lay_out([x.type for x in args], module.recipes, bool(scratch), is_persistent)
    fields: dict[Value, list[Reg]] = {}  # Of each array and list.
    for param in module.params:
        type = f"i{8 * param.size}"
        if param.kind == "workspace":
            block = f.special("ctaid.x", GRID_LIMITS[0])
            module.workspace = f.wide_mad(block, module.workspace_bytes, f.param(type))
        elif param.source is None:
            module.grid.append(within(f.param(type), 1, GRID_LIMITS[0]))
        elif param.kind == "tensor map":
            # Without `grid_constant` it would be copied to local memory, where TMA cannot see it.
            attributes = f'byval([{param.size} x i8]) align 64 "nvvm.grid_constant"'
            module.tensor_maps[module.recipes[param.index]] = f.param("ptr", attributes)
        elif param.kind != "scalar":
            fields.setdefault(args[param.source], []).append(f.param(type))
        elif (held := register_type(args[param.source].dtype)) == "i1":
            module.values[args[param.source]] = f.compare("ne", f.param(type), 0)
        else:
            module.values[args[param.source]] = f.param(held)
    for value, registers in fields.items():
        module.values[value] = from_fields(module, value, never_negative(registers))


@lowers(machine.specialise)
def _specialise(cx: Context, op: Op) -> None:
    f, entry = cx.f, op.attrs["entry_registers"]
    cx.features.use("warp specialisation")

    def take_registers(partition: Partition) -> None:
        if entry is not None:
            change = "inc" if partition.registers > entry else "dec"
            f.asm(f"setmaxnreg.{change}.sync.aligned.u32 {partition.registers};")

    def run(partition: Partition, block: Block) -> None:
        if partition.threads >= WARPGROUP:
            take_registers(partition)
        thread, warp = cx.thread & (partition.threads - 1), cx.warp & (partition.warps - 1)
        Context(cx.module, thread, warp, partition.threads).run(block)

    def choose(pairs: list[tuple[Partition, Block]]) -> None:
        (first, block), *others = pairs
        if first.threads < WARPGROUP and WARP * first.first_warp % WARPGROUP == 0:
            take_registers(first)  # For all the partitions of its warpgroup, in one instruction.
        if not others:
            run(first, block)
            return
        is_first = f.compare("slt", cx.warp, first.first_warp + first.warps)
        barriers = [Barrier(x.threads, x.barrier) for x in (first, others[0][0])]
        f.branch(is_first, partial(run, first, block), partial(choose, others), barriers)

    choose(list(zip(op.attrs["partitions"], op.blocks, strict=True)))
