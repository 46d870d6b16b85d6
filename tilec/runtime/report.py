"""Explains a compiled kernel to its author: what it uses, and why."""

import re

from tilec.codegen.program import Options, Program, Remark, counted
from tilec.codegen.target import CARDS, CHIPS
from tilec.codegen.timing import Estimate
from tilec.runtime.ptxas import Assembly
from tilec.speed.problem import Problem


def time_lines(
    estimate: Estimate, problem: Problem, options: Options, *, has_grid: bool
) -> dict[str, str]:
    blocks = counted(problem.blocks, "block")
    basis = f"the {CARDS[options.sm].name} and {blocks}"
    if not has_grid:
        basis += " like the first; pass compile() the grid for a true count"
    if problem.guessed:
        basis += "; some loop's trips depend on data, and are guessed"
    return {"time": str(estimate), "estimated for": basis}


def describe(
    name: str, program: Program, options: Options, assembly: Assembly, time: dict[str, str]
) -> str:
    chip = CHIPS[options.sm]
    blocks, limit = chip.occupancy(program.threads, assembly.registers, program.shared_bytes)
    warps = f"{blocks * program.threads // 32} of {chip.resident_warps} warps"
    when = " at entry" if program.entry_registers else ""
    figures = time | {
        "threads": f"{program.threads} per block",
        "registers": f"{assembly.registers} per thread{when}",
        "spills": f"{assembly.spill_bytes} bytes, in a stack of {assembly.stack_bytes}",
        "shared memory": f"{program.shared_bytes} bytes",
        "occupancy": f"{counted(blocks, 'block')} per SM ({warps}), limited by {limit}",
    }
    if assembly.spill_bytes:
        figures["spills"] += "; use smaller tiles, more num_worker_warps or less occupancy"
    if program.workspace_bytes:
        figures["workspace"] = f"{program.workspace_bytes} bytes of global memory per block"
    lines = [f"{name} for {program.target}, at opt_level {options.opt_level}"]
    lines += [f"  {label:15}{text}" for label, text in figures.items()]
    sections = {
        "Schedule": [_located(remark) for remark in program.remarks if not remark.declined],
        "Declined": [_located(remark) for remark in program.remarks if remark.declined],
        "Narrow accesses": _narrow_accesses(program.ptx),
        "From ptxas": assembly.notes,
    }
    for title, entries in sections.items():
        if entries:
            lines += [title, *(f"  {entry}" for entry in entries)]
    return "\n".join(lines)


def _located(remark: Remark) -> str:
    return f"{remark.filename}:{remark.line}: {remark.text}" if remark.filename else remark.text


def access_widths(ptx: str) -> dict[tuple[str, int], int]:
    """The widest load, store or copy of global memory that each source line makes, in bits."""
    from tilec.sim.ptx.syntax import Operation, parse

    widths: dict[tuple[str, int], int] = {}
    for function in parse(ptx).functions.values():
        for op in function.body:
            if isinstance(op, Operation) and op.site.source:
                line, bits = op.site.source[:2], _access_bits(op.site.opcode, op.operands)
                if bits > widths.get(line, 0):
                    widths[line] = bits
    return widths


def _access_bits(opcode: str, operands: list[str]) -> int:
    if found := re.fullmatch(r"(?:ld|st)\.global.*?(?:\.v(\d))?\.[busf](\d+)", opcode):
        return int(found[1] or 1) * int(found[2])
    return 8 * int(operands[2], 0) if opcode.startswith(("cp.async.ca", "cp.async.cg")) else 0


def _narrow_accesses(ptx: str) -> list[str]:
    entries = [
        f"{filename}:{line}: {bits} bits at a time"
        for (filename, line), bits in sorted(access_widths(ptx).items())
        if bits < 128
    ]
    remedy = (
        "For 128 bits, a tile needs 16 contiguous bytes for each thread, and its array an address, "
        "row strides and a row length that are multiples of 16 bytes."
    )
    return [*entries, remedy] if entries else []
