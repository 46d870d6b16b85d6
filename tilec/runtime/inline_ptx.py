"""Tries each piece of a kernel's inline PTX by itself, so that a fault in it has the kernel's line.

`ptxas` also tells which PTX version a piece needs, and whether it needs this very chip. Without
`ptxas`, the simulator reads the piece instead.
"""

import dataclasses
import re

from tilec.codegen.program import Program
from tilec.ir import ops
from tilec.ir.core import Kernel, Op
from tilec.ir.errors import (
    TileCompilerExecutionError,
    TileCompilerTimeoutError,
    TileSyntaxError,
    TileUnsupportedFeatureError,
)
from tilec.ir.ops.inline import code_of
from tilec.ir.ptx_text import OPERAND
from tilec.runtime import ptxas

_HEADER = re.compile(r"^\.version (\S+)\n\.target \w+", re.MULTILINE)
_FIRST_WITH_EXACT_CHIPS = 8.0  # The PTX version that has targets such as sm_90a.


def with_inline_ptx_checked(kernel: Kernel, program: Program) -> Program:
    """The program of `kernel`, with a header that covers its inline PTX."""
    if not (pieces := _pieces(kernel)):
        return program
    tool = ptxas.assembler_for(program.target)
    if tool is None or program.target not in tool.targets:
        check_for_simulator(kernel, "install ptxas, which knows every instruction")
        return program
    header = _HEADER.search(program.ptx)
    assert header is not None
    version, target = float(header[1]), program.target
    for op in pieces:
        version, target = _header_for(op, version, target, tool)
    ptx = program.ptx.replace(header[0], f".version {version}\n.target {target}", 1)
    return dataclasses.replace(program, ptx=ptx, target=target)


def check_for_simulator(kernel: Kernel, hint: str | None = None) -> None:
    from tilec.sim import SimError
    from tilec.sim.program import load_program

    for op in _pieces(kernel):
        try:
            load_program(_alone(op, _FIRST_WITH_EXACT_CHIPS, "sm_90"), None)
        except SimError as error:
            message = f"the simulator cannot read the inline PTX: {_as_written(error.message)}"
            raise TileUnsupportedFeatureError(message, op.loc, hint=hint) from None


def _pieces(kernel: Kernel) -> list[Op]:
    found = (op for op in kernel.body.walk() if op.kind is ops.inline_ptx)
    return list({code_of(op)[0]: op for op in reversed(list(found))}.values())


def _alone(op: Op, version: float, target: str) -> str:
    code, types = code_of(op)
    declared = "".join(f".reg .{type} %outer{i};\n" for i, type in enumerate(types))
    code = re.sub(r"\$(\$|\d+)", lambda x: "$" if x[1] == "$" else f"%outer{x[1]}", code)
    header = f".version {version}\n.target {target}\n.address_size 64\n"
    return f"{header}.visible .entry piece()\n{{\n{declared}{code}\nret;\n}}\n"


def _header_for(op: Op, version: float, target: str, tool: ptxas.Assembler) -> tuple[float, str]:
    """The least version and the most general target, from these up, for which a piece assembles."""
    attempts = [(version, target)]
    if f"{target}a" in tool.targets:
        attempts.append((max(version, _FIRST_WITH_EXACT_CHIPS), f"{target}a"))
    logs = []
    while attempts:
        try:
            ptxas.assemble(_alone(op, *attempts[0]), attempts[0][1], flags=())
            return attempts[0]
        except TileCompilerTimeoutError:
            raise
        except TileCompilerExecutionError as error:
            if not (problems := re.findall(r"line \d+; (?:error|fatal) *: (.*)", error.message)):
                raise
        tried, chip = attempts.pop(0)
        needed = re.findall(r"requires PTX ISA \.version (\d+\.\d)", "\n".join(problems))
        if (later := max(map(float, needed), default=0)) > tried:
            attempts.insert(0, (later, chip))
        else:
            logs.append("; ".join(list(dict.fromkeys(problems))[:3]))
    kind = TileUnsupportedFeatureError if ".target" in logs[0] else TileSyntaxError
    raise kind(f"the inline PTX does not assemble for {target}: {_as_written(logs[0])}", op.loc)


def _as_written(message: str) -> str:
    return message.replace(OPERAND, "%")
