"""Reads a one-kernel cubin: its resources, and its machine code as `nvdisasm -c -hex` lists it.

Nothing here knows which compiler made the cubin.
"""

import math
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tilec.codegen.target import CHIPS, LEAST_COLUMNS, TENSOR_COLUMNS

_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);")
_SECOND_WORD = re.compile(r"\s*/\* (0x\w{16}) \*/")
_NUMBER = re.compile(r"0x[0-9a-f]+")
NO_SCOREBOARD = 7
# The shapes that `mma.sync` spells without a separator.
_SHAPES = re.compile(r"[HIQOD]MMA\.(?:SF\.)?(16|8)x?(8)x?(\d+)")


@dataclass
class Instruction:
    op: str  # With modifiers, such as LDG.E.128.
    operands: str
    predicated: bool = False
    control: int = NO_SCOREBOARD << 5 | NO_SCOREBOARD << 8  # Its scheduling bits.
    # If known: the bytes that it `expects`, the instruction descriptor of a `tcgen05.mma`, or the
    # units of tensor memory that it `allocates`.
    constant: int = 0

    @cached_property
    def name(self) -> str:
        return self.op.partition(".")[0]

    @property
    def stall(self) -> int:
        """Cycles until the warp may issue again."""
        return self.control & 15

    @property
    def result_scoreboard(self) -> int:
        return self.control >> 5 & 7

    @property
    def operand_scoreboard(self) -> int:
        """Set until its operands have been read."""
        return self.control >> 8 & 7

    @property
    def awaited(self) -> list[int]:
        return [board for board in range(6) if self.control >> (11 + board) & 1]

    @property
    def expects(self) -> bool:
        """Whether it tells an mbarrier how many bytes TMA will bring."""
        return self.op.startswith("SYNCS.ARRIVE") and not self.operands.endswith("RZ")

    @property
    def allocates(self) -> bool:
        return "FIND_AND_SET" in self.op

    @property
    def labels(self) -> list[str]:
        """The local labels that it may jump to; far branches are encoded as calls."""
        jumps = self.name in ("BRA", "CALL", "BRX", "BRXU")
        return re.findall(r"\.L_\w+", self.operands) if jumps else []

    @property
    def falls_through(self) -> bool:
        conditional = self.predicated or ("," in self.operands and self.name == "BRA")
        return conditional or not (self.labels or self.name in ("EXIT", "RET", "BPT"))

    @cached_property
    def bits(self) -> int:
        """The width of a memory access, for each thread."""
        if self.name in ("LDSM", "STSM"):
            return 32 * (int(self.op[-1]) if self.op[-2:] in (".2", ".4") else 1)
        if self.name in ("LDTM", "STTM"):
            shape, count = re.search(r"dp(128|256)bit", self.op), re.search(r"\.x(\d+)", self.op)
            each = int(shape[1]) // 2 if shape else 16 if "_t" in self.op else 32  # Half a warp's.
            return each * (int(count[1]) if count else 1)
        match = re.search(r"\.[USF]?(8|16|64|128|256)\b", self.op)
        return int(match[1]) if match else 32

    @property
    def registers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]

    @property
    def is_issued(self) -> bool:
        """Whether it is a `tcgen05.mma`, which one thread starts for the whole block."""
        return self.name.startswith("UTC") and self.name.endswith("MMA")

    @property
    def is_paired(self) -> bool:
        return ".2CTA" in self.op

    @property
    def is_tfloat32(self) -> bool:
        return ".TF32" in self.op or (self.name == "UTCHMMA" and self.constant >> 7 & 7 == 2)

    @cached_property
    def product(self) -> tuple[int, int, int] | None:
        """M, N and K for one warp, or if it `is_issued`, for the block. Four share a `wgmma`."""
        if match := re.match(r"[HIQ]GMMA\.64x(\d+)x(\d+)", self.op):
            return 16, int(match[1]), int(match[2])
        if self.is_issued:
            rows, columns = (self.constant >> 24 & 31) << 4, (self.constant >> 17 & 63) << 3
            depth = {"H": 8 if self.is_tfloat32 else 16, "O": 64}.get(self.name[3], 32)
            return rows // (1 + self.is_paired) or 128, columns or 128, depth
        match = _SHAPES.match(self.op)
        return (int(match[1]), int(match[2]), int(match[3])) if match else None

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.product) if self.product else 0


class Program:
    """The instructions of a kernel and their control-flow graph, by index."""

    def __init__(self, listing: str) -> None:
        self.code: list[Instruction] = []
        labels: dict[str, int] = {}
        for line in listing.splitlines():
            if line.startswith(".L") and line.endswith(":"):
                labels[line[:-1]] = len(self.code)
            elif match := _INSTRUCTION.match(line):
                self.code.append(Instruction(match[2], match[3].strip(), bool(match[1])))
            elif match := _SECOND_WORD.match(line):
                self.code[-1].control = int(match[1], 16) >> 41
        self.successors = [
            [j for j in (*map(labels.__getitem__, x.labels), *self._next(i)) if j < len(self.code)]
            for i, x in enumerate(self.code)
        ]
        self.jumps = {i: labels[x.labels[0]] for i, x in enumerate(self.code) if x.labels}
        self._find_constants()

    def _find_constants(self) -> None:
        """By the last write of each register in the listing's order, which serves for these."""
        held: dict[str, int] = {}
        for x in self.code:
            target, _, sources = x.operands.partition(", ")
            if x.expects or x.allocates:
                x.constant = held.get(x.operands.rpartition(" ")[2], 0)
            elif x.is_issued:
                x.constant = held.get(re.findall(r"idesc\[(\w+)", x.operands)[0], 0)
            elif x.name in ("MOV", "UMOV", "R2UR") or x.op.startswith(("IMAD.MOV", "IMAD.U32")):
                source = sources.removeprefix("RZ, RZ, ").removesuffix(".reuse")
                held[target] = int(source, 16) if _NUMBER.fullmatch(source) else held.get(source, 0)
            else:
                held.pop(target, None)

    def _next(self, i: int) -> list[int]:
        return [i + 1] if self.code[i].falls_through else []

    def reach(self, starts: Iterable[int], within: range | set[int]) -> set[int]:
        seen: set[int] = set()
        todo = list(starts)
        while todo:
            i = todo.pop()
            if i in within and i not in seen:
                seen.add(i)
                todo += self.successors[i]
        return seen

    def spins(self, body: Iterable[int]) -> bool:
        """Whether a loop does nothing but wait."""
        code = [self.code[i] for i in body]
        waiting = ("SYNCS", "USETMAXREG", "BRA", "NANOSLEEP", "YIELD", "NOP")
        polls = any("PHASECHK" in x.op or "TRY_ALLOC" in x.op for x in code)
        if any(x.allocates for x in code):
            return len(code) < 12
        if any(x.product or x.name.startswith(("UTMA", "LD", "ST")) for x in code):
            return False
        return sum(x.name not in waiting for x in code) <= (3 if polls else 0)


@dataclass(frozen=True)
class Binary:
    """A kernel as it is launched."""

    program: Program
    sm: int
    threads: int
    registers: int
    stack_bytes: int
    static_shared_bytes: int
    shared_bytes: int  # Static and dynamic.
    cluster: int  # Blocks in each.

    @property
    def blocks_per_sm(self) -> int:
        """Those that find no room in tensor memory only wait, and do not count."""
        blocks, _ = CHIPS[self.sm].occupancy(self.threads, self.registers, self.shared_bytes)
        units = max((x.constant for x in self.program.code if x.allocates), default=0)
        return min(blocks, TENSOR_COLUMNS // LEAST_COLUMNS // units) if units else blocks


# The attributes of a `.nv.info` section.
_REQUIRED_THREADS, _STACK, _REGISTERS, _CLUSTER = 0x10, 0x12, 0x2F, 0x3D


def read(cubin: bytes, listing: str, threads: int | None = None, dynamic_shared: int = 0) -> Binary:
    """`threads` defaults to the block size that the cubin requires."""
    sections = dict(_sections(cubin))
    kernels = [name.removeprefix(".text.") for name in sections if name.startswith(".text.")]
    if len(kernels) != 1:
        raise ValueError(f"expected one kernel in the cubin, found {len(kernels)}")
    info = {
        attribute: words
        for name in (".nv.info", f".nv.info.{kernels[0]}")
        for attribute, words in _attributes(cubin[sections[name]])
    }
    if not threads and _REQUIRED_THREADS not in info:
        raise ValueError("the cubin does not record its block size; pass `threads`")
    sm = int(re.findall(r"(?i)sm_?(\d+)", listing)[0])
    shared = sections.get(f".nv.shared.{kernels[0]}", slice(0, 0))
    static = shared.stop - shared.start
    if sm >= 90:  # The driver's own share is counted in.
        static = max(static - 1024 * CHIPS[sm].reserved_kb, 0)
    return Binary(
        Program(listing),
        sm,
        threads or math.prod(info[_REQUIRED_THREADS]),
        registers=info[_REGISTERS][1],
        stack_bytes=info.get(_STACK, (0, 0))[1],
        static_shared_bytes=static,
        shared_bytes=static + dynamic_shared,
        cluster=math.prod(info.get(_CLUSTER, ())),
    )


def _sections(elf: bytes) -> Iterator[tuple[str, slice]]:
    table, each, count, names = struct.unpack_from("<40xQ10xHHH", elf)
    headers = [struct.unpack_from("<I20xQQ", elf, table + each * i) for i in range(count)]
    for name, offset, size in headers:
        start = headers[names][1] + name
        yield elf[start : elf.index(0, start)].decode(), slice(offset, offset + size)


def _attributes(section: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """A record of form 4 has its size and then words. The others hold one short number."""
    at = 0
    while at < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, at)
        size = size if form == 4 else 0
        yield attribute, struct.unpack_from(f"<{size // 4}I", section, at + 4)
        at += 4 + size
