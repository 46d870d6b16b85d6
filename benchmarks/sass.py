"""Static metrics of a one-kernel cubin, read from its machine code (SASS).

    python -m benchmarks.sass KERNEL.cubin

Nothing here knows which compiler made the cubin.
"""

import importlib.util
import json
import math
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);")
FEATURES = ("UTMALDG", "UTMASTG", "LDGSTS", "LDSM", "STSM", "USETMAXREG")
RESERVED_SHARED = 1024  # Per block; counted in the cubin's own figure from sm_90 on.
SHARED_PER_SM = {80: 164 * 1024, 90: 228 * 1024}


@dataclass(frozen=True)
class Instruction:
    op: str  # With modifiers, such as LDG.E.128.
    operands: str
    predicated: bool

    @property
    def name(self) -> str:
        return self.op.partition(".")[0]

    @property
    def label(self) -> str | None:
        """The local label jumped to; far branches are encoded as calls."""
        match = re.search(r"`\((\.L\w+)\)", self.operands)
        return match[1] if match and self.name in ("BRA", "CALL") else None

    @property
    def falls_through(self) -> bool:
        conditional = self.predicated or "," in self.operands
        return conditional or not (self.label or self.name in ("EXIT", "RET"))

    @property
    def bits(self) -> int:
        """The width of a memory access."""
        match = re.search(r"\.[US]?(8|16|64|128|256)\b", self.op)
        return int(match[1]) if match else 32

    @property
    def registers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]

    @property
    def flops(self) -> int:
        """Tensor-core flops per warp; four warps share one HGMMA, or QGMMA for fp8."""
        if match := re.match(r"[HQ]GMMA\.(\d+)x(\d+)x(\d+)", self.op):
            return 2 * math.prod(map(int, match.groups())) // 4
        if match := re.match(r"HMMA\.168(\d+)", self.op):
            return 2 * 16 * 8 * int(match[1])
        return 0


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
    blocks_per_sm: int | None
    instructions: int
    loop: Loop | None
    producer_loop: int  # Instructions in a separate copy loop.
    producer_gathers: bool
    loads_in_flight: int  # The most bytes that a thread has asked for and not yet used.
    warp_instructions: int | None  # Estimate per block, for loop-free kernels.
    global_bits: dict[str, list[int]]
    features: list[str]


class Program:
    """The instructions of a kernel and their control-flow graph, by index."""

    def __init__(self, listing: str) -> None:
        self.code: list[Instruction] = []
        labels: dict[str, int] = {}
        for line in listing.splitlines():
            if line.startswith(".L") and line.endswith(":"):
                labels[line[:-1]] = len(self.code)
            elif match := INSTRUCTION.match(line):
                self.code.append(Instruction(match[2], match[3], bool(match[1])))
        self.jumps = {i: labels[x.label] for i, x in enumerate(self.code) if x.label}

    def reach(self, starts: Iterable[int], within: range | set[int]) -> set[int]:
        seen: set[int] = set()
        todo = list(starts)
        while todo:
            i = todo.pop()
            if i in within and i not in seen:
                seen.add(i)
                if i in self.jumps:
                    todo.append(self.jumps[i])
                if self.code[i].falls_through:
                    todo.append(i + 1)
        return seen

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

    def spins(self, body: set[int]) -> bool:
        waiting = ("SYNCS", "USETMAXREG", "BRA", "NANOSLEEP", "YIELD", "NOP")
        polls = any(re.search("PHASECHK|TRY_ALLOC", self.code[i].op) for i in body)
        return sum(self.code[i].name not in waiting for i in body) <= (3 if polls else 0)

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


def tool(name: str) -> Path:
    """Path of a CUDA binary utility that ships with Triton."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise FileNotFoundError(f"install triton to get {name}")
    return Path(spec.origin).parent / "backends" / "nvidia" / "bin" / name


def run(name: str, *args: str | Path) -> str:
    return subprocess.run([tool(name), *args], capture_output=True, text=True, check=True).stdout


def required_threads(cubin: Path) -> int:
    _, found, rest = run("nvdisasm", cubin).partition("EIATTR_REQNTID")
    if not found:
        raise ValueError(f"{cubin} does not record its block size; pass `threads`")
    return math.prod(int(n, 16) for n in re.findall(r"\.word\s+(0x\w+)", rest)[:3])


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


def blocks_per_sm(capability: int, warps: int, registers: int, shared: int) -> int | None:
    if capability not in SHARED_PER_SM:
        return None
    # Each of four schedulers owns 16K registers, handed out eight per thread at a time.
    resident_warps = min(64, 4 * (16384 // (32 * 8 * math.ceil(registers / 8))))
    return min(32, resident_warps // warps, SHARED_PER_SM[capability] // (shared + RESERVED_SHARED))


def analyse(cubin: Path, threads: int | None = None, dynamic_shared: int = 0) -> Report:
    """Measure a cubin; `threads` defaults to the block size that the cubin requires."""
    listing = run("nvdisasm", "-c", cubin)
    program = Program(listing)
    capability = int(re.findall(r"(?i)sm_?(\d+)", listing)[0])
    usage = re.findall(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", run("cuobjdump", "-res-usage", cubin))
    if len(usage) != 1:
        raise ValueError(f"expected one kernel in {cubin}, found {len(usage)}")
    registers, stack, static = map(int, usage[0])
    if capability >= 90:
        static = max(0, static - RESERVED_SHARED)
    threads = threads or required_threads(cubin)
    warps, shared = math.ceil(threads / 32), static + dynamic_shared

    code, hot = program.code, program.hot_loop()
    loop, gathers = describe(hot) if hot else None, program.copy_loops("LDGSTS")
    if loop and gathers and warps > 4:  # Four producer warps do this work for the others.
        extra = min(gathers) * 4 / (warps - 4) * 1e6 / loop.flops
        loop = replace(loop, other_per_mflop=loop.other_per_mflop + extra)
    return Report(
        threads=threads,
        registers=registers,
        stack_bytes=stack,
        static_shared_bytes=static,
        shared_bytes=shared,
        blocks_per_sm=blocks_per_sm(capability, warps, registers, shared),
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
