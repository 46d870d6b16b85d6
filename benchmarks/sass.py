"""Counts in a one-kernel cubin's machine code (SASS), which tell why an estimate is what it is.

    python -m benchmarks.sass KERNEL.cubin

Nothing here knows which compiler made the cubin.
"""

import json
import math
import sys
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tilec.runtime import estimates, ptxas
from tilec.speed import sass
from tilec.speed.sass import Instruction

FEATURES = ("UTMALDG", "UTMASTG", "LDGSTS", "LDSM", "STSM", "USETMAXREG")


@dataclass(frozen=True)
class Loop:
    """One trip through the hot loop, as one warp sees it."""

    instructions: int
    mma: int
    flops: int
    other_per_mflop: float  # Both terms scale with the warps, so this holds per block too.
    barriers: int
    mbarrier_waits: int
    mma_waits: int  # As many as `mma` means that every HGMMA is serialised.
    spill_accesses: int


@dataclass(frozen=True)
class Report:
    threads: int
    registers: int
    stack_bytes: int
    static_shared_bytes: int
    shared_bytes: int  # Static and dynamic.
    blocks_per_sm: int
    instructions: int
    loop: Loop | None
    producer_loop: int  # Instructions in a separate copy loop.
    producer_gathers: bool
    loads_in_flight: int  # The most bytes that a thread has asked for and not yet used.
    warp_instructions: int | None  # Estimate per block, for loop-free kernels.
    global_bits: dict[str, list[int]]
    features: list[str]


class Program(sass.Program):
    """With every loop, and not only those on the usual path."""

    def loops(self) -> list[set[int]]:
        """Bodies of backward branches, without spin waits and their jumps back."""
        found = []
        for end, start in self.jumps.items():
            body = self.reach([start], range(start, end + 1))
            if end in body and not self.spins(body):
                found.append(body)
        return found

    def tensor_loops(self) -> list[list[Instruction]]:
        """The innermost loops that use tensor cores, each in program order."""
        tensor = [body for body in self.loops() if any(self.code[i].flops for i in body)]
        inner = [body for body in tensor if not any(other < body for other in tensor)]
        return [[self.code[i] for i in sorted(body)] for body in inner]

    def hot_loop(self) -> list[Instruction]:
        """Of several loops the leanest is the steady state, such as attention's unmasked one."""
        return min(self.tensor_loops(), key=lambda b: describe(b).other_per_mflop, default=[])

    def copy_loops(self, *names: str) -> list[int]:
        """The lengths of the loops that have one of these instructions and no tensor work."""
        bodies = ([self.code[i] for i in body] for body in self.loops())
        return [
            len(body)
            for body in bodies
            if any(x.name in names for x in body) and not any(x.flops for x in body)
        ]

    def usual_path(self) -> set[int]:
        """Reachable code, less the blocks that call slow-path subroutines or retry a wait."""
        everything = range(len(self.code))
        leaders = sorted({0, len(self.code), *self.jumps.values(), *(i + 1 for i in self.jumps)})
        usual = set(everything)
        for block in map(range, leaders, leaders[1:]):
            calls = any(self.code[i].name == "CALL" and i not in self.jumps for i in block)
            retries = self.jumps.get(block[-1]) == block[0]
            if (calls or retries) and self.avoidable(block, usual):
                usual -= set(block)
        return self.reach([0], usual)

    def avoidable(self, block: range, within: set[int]) -> bool:
        """Whether removing a block leaves all memory accesses and exits reachable."""
        lost = self.reach([0], within) - self.reach([0], within - set(block))
        return not any(self.code[i].name.startswith(("LD", "ST", "UTMA", "EXIT")) for i in lost)


def disassemble(cubin: bytes) -> Program:
    return Program(ptxas.disassemble(cubin))


def describe(body: list[Instruction]) -> Loop:
    names = Counter(x.name for x in body)
    mma, flops = sum(x.flops > 0 for x in body), sum(x.flops for x in body)
    return Loop(
        instructions=len(body),
        mma=mma,
        flops=flops,
        other_per_mflop=(len(body) - mma) * 1e6 / flops,
        barriers=names["BAR"],
        mbarrier_waits=sum("TRYWAIT" in x.op for x in body),
        mma_waits=sum(x.op.startswith("WARPGROUP.DEPBAR") for x in body),
        spill_accesses=names["LDL"] + names["STL"],
    )


def warp_instructions(program: Program, warps: int) -> int:
    """Estimate what a loop-free block issues, taking both sides of ordinary branches.

    Code after a register release belongs to a copy warp group, in which one warp does each job.
    """
    path = program.usual_path()
    releases = [i for i in path if program.code[i].op.startswith("USETMAXREG.DEALLOC")]
    copying = program.reach(releases, path)
    return len(path - copying) * (warps - 4 if copying else warps) + len(copying)


def loads_in_flight(program: Program) -> int:
    """The most bytes that a thread has loaded from global memory before it uses any of them."""
    pending: list[tuple[range, int]] = []  # The registers and bytes of each load, oldest first.
    most = 0
    for x in (program.code[i] for i in sorted(program.usual_path())):
        if x.name == "LDG":
            first = x.registers[0]
            pending.append((range(first, first + math.ceil(x.bits / 32)), x.bits // 8))
            most = max(most, sum(size for _, size in pending))
        else:  # To use a load is to wait for it, by when the older ones have arrived too.
            used = [i for i, (held, _) in enumerate(pending) if set(held) & set(x.registers)]
            del pending[: max(used, default=-1) + 1]
    return most


def global_bits(code: list[Instruction]) -> dict[str, list[int]]:
    widths: dict[str, set[int]] = {}
    for x in code:
        if x.name in ("LDG", "STG", "LDGSTS"):
            widths.setdefault(x.name, set()).add(x.bits)
    return {name: sorted(bits) for name, bits in sorted(widths.items())}


def analyse(cubin: Path, threads: int | None = None, dynamic_shared: int = 0) -> Report:
    """Measure a cubin; `threads` defaults to the block size that the cubin requires."""
    binary = estimates.read_cubin(cubin.read_bytes(), threads, dynamic_shared)
    program, warps = disassemble(cubin.read_bytes()), math.ceil(binary.threads / 32)
    code, hot = program.code, program.hot_loop()
    loop, gathers = describe(hot) if hot else None, program.copy_loops("LDGSTS")
    if loop and gathers and warps > 4:  # Four producer warps do this work for the others.
        extra = min(gathers) * 4 / (warps - 4) * 1e6 / loop.flops
        loop = replace(loop, other_per_mflop=loop.other_per_mflop + extra)
    return Report(
        threads=binary.threads,
        registers=binary.registers,
        stack_bytes=binary.stack_bytes,
        static_shared_bytes=binary.static_shared_bytes,
        shared_bytes=binary.shared_bytes,
        blocks_per_sm=binary.blocks_per_sm,
        instructions=sum(x.name != "NOP" for x in code),
        loop=loop,
        producer_loop=min(program.copy_loops("UTMALDG", "LDGSTS"), default=0),
        producer_gathers=bool(gathers),
        loads_in_flight=loads_in_flight(program),
        warp_instructions=None if program.loops() else warp_instructions(program, warps),
        global_bits=global_bits(code),
        features=[name for name in FEATURES if any(x.name == name for x in code)],
    )


if __name__ == "__main__":
    print(json.dumps(asdict(analyse(Path(sys.argv[1]))), indent=2))
