"""Runs the code generator's steps in order."""

import heapq
import os
import re
from collections.abc import Iterator
from itertools import repeat

from tilec.codegen import llvm
from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.lower import lower
from tilec.codegen.machine import text
from tilec.codegen.machine.build import MachineKernel, Watcher, build
from tilec.codegen.machine.verify import verify
from tilec.codegen.prepare import prepared_forms
from tilec.codegen.prepare.fusion import sums_of_products
from tilec.codegen.program import Options, Program, Remark
from tilec.codegen.schedule.candidates import priced_candidates
from tilec.codegen.schedule.explain import NO_SCALED_INSTRUCTION, explain, form, remark, summary
from tilec.codegen.schedule.schedule import Schedule
from tilec.codegen.target import CHIPS
from tilec.codegen.thread.barriers import insert_barriers
from tilec.codegen.thread.text import Writer
from tilec.ir.core import Kernel
from tilec.ir.errors import TileUnsupportedFeatureError
from tilec.ir.passes.scales import is_scaled


def generate(kernel: Kernel, options: Options) -> Program:
    """Compile an optimised kernel to PTX."""
    machine = choose(kernel, options, verify if os.environ.get("TILEC_VERIFY_IR") == "1" else None)
    module, schedule = lower(machine), machine.schedule
    insert_barriers(module.f.root)
    symbol, writer = options.symbol or _symbol(kernel.name), Writer(module.f)
    llvm_ir = writer.module(symbol, _launch_attributes(schedule))
    return Program(
        symbol=symbol,
        target=module.features.target_name,
        ptx=llvm.to_ptx(llvm_ir, module.features, module.f.libdevice, writer.files),
        llvm_ir=llvm_ir,
        threads=schedule.threads,
        shared_bytes=machine.shared_bytes,
        params=module.params,
        tensor_maps=module.recipes,
        workspace_bytes=module.workspace_bytes,
        entry_registers=schedule.entry_registers if schedule.trades_registers else None,
        remarks=tuple(dict.fromkeys(_remarks(kernel, machine))),
        split=machine.info.split.blocks,
        cluster=schedule.cluster,
        are_neighbours=machine.info.split.are_neighbours,
    )


def choose(kernel: Kernel, options: Options, watch: Watcher | None = None) -> MachineKernel:
    """The cheapest schedule that fits, counting from the one that `options` names."""
    for forms in prepared_forms(kernel, options):
        listed = _candidates(forms)
        if options.schedule and (ranked := list(listed)):
            first = options.schedule % len(ranked)
            listed = iter(ranked[first:] + ranked[:first])
        for info, schedule in listed:
            if (machine := build(info, schedule, watch)).fits:
                return machine
    raise TileUnsupportedFeatureError(
        f"kernel {kernel.name} needs more than the {CHIPS[options.sm].shared_bytes(1)} bytes of "
        f"shared memory that sm_{options.sm} has",
        hint="use smaller tiles",
    )


def _candidates(forms: list[KernelInfo]) -> Iterator[tuple[KernelInfo, Schedule]]:
    """Those of all the forms, cheapest first."""
    priced = (zip(priced_candidates(info), repeat(info)) for info in forms)
    merged = heapq.merge(*priced, key=lambda entry: entry[0][0])
    return ((info, schedule) for (_, schedule), info in merged)


def machine_ir(kernel: Kernel, options: Options) -> dict[str, str]:
    """The text of the machine IR after each pass, by the pass's name."""
    texts, chosen = {}, choose(kernel, options)

    def record(name: str, after: Kernel, schedule: Schedule) -> None:
        verify(name, after, schedule)
        texts[name] = text.to_text(after, schedule)

    build(chosen.info, chosen.schedule, record)
    return texts


def schedules(kernel: Kernel, options: Options) -> list[str]:
    """A line for each candidate, cheapest first."""
    listed = (list(_candidates(forms)) for forms in prepared_forms(kernel, options))
    chosen = next(group for group in listed if any(build(*x).fits for x in group))
    return [form(info) + summary(schedule) for info, schedule in chosen]


def _remarks(kernel: Kernel, machine: MachineKernel) -> Iterator[Remark]:
    yield from explain(machine.info, machine.schedule)
    native = {op.loc for op in machine.info.products if op.rest}
    for op in (op for op in kernel.body.walk() if is_scaled(op) and op.loc not in native):
        yield remark(f"scales applied in registers: {NO_SCALED_INSTRUCTION}", op, declined=True)
    for op in sums_of_products(kernel):
        reason = "the product is rounded and then added; mma(a, b, acc) would be faster"
        yield remark(f"not accumulated in place: {reason}", op, declined=True)


def _launch_attributes(schedule: Schedule) -> dict[str, int]:
    attributes = {"reqntid": schedule.threads}
    if schedule.cluster > 1:
        attributes["cluster_dim"] = schedule.cluster
    if schedule.entry_registers and schedule.trades_registers:
        attributes["maxnreg"] = schedule.entry_registers  # Without it, ptxas drops `setmaxnreg`.
    elif schedule.products or schedule.blocks_per_sm > 1:
        attributes["minctasm"] = schedule.blocks_per_sm
    return attributes


def _symbol(name: str) -> str:
    """Plain ASCII, with a suffix that keeps it apart from PTX's and libdevice's own names."""
    escaped = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_u{ord(match[0]):x}_", name)
    return f"_{escaped}_kernel" if escaped[:1].isdigit() else f"{escaped}_kernel"
