"""Times one warp through a list of instructions, and counts what it asks of each unit.

The assembler has written every fixed latency into the stall counts. The rest are waits: for a
scoreboard, for a group of `wgmma`s or of copies, at a barrier, or for a pipe that is still busy.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilec.codegen import timing
from tilec.codegen.target import SCHEDULERS, SHARED_RATE, WARP, Card
from tilec.speed.paths import COPIES, GLOBAL_STORES, TENSOR_MEMORY
from tilec.speed.sass import NO_SCOREBOARD, Instruction

# In cycles, as measured on Hopper.
SHARED_LATENCY, SPECIAL_LATENCY, BARRIER_LATENCY = 26, 18, 24
WGMMA_LATENCY = 64  # From the last cycle on the tensor cores until a wait for it ends.
OPERAND_LATENCY = 8
FAR = 10**7  # A latency of memory beside which all else is small, so that waits can be counted.

_FLOAT = ("FFMA", "FADD", "FMUL", "FFMA32I", "FADD32I", "FMUL32I")
_HALF_RATE_FLOAT = ("IMAD", "HFMA2", "HADD2", "HMUL2", "IDP", "FFMA2", "FADD2", "FMUL2")
_INTEGER = (
    *("IADD3", "IADD", "LOP3", "SHF", "LEA", "ISETP", "FSETP", "FMNMX", "IMNMX", "VIMNMX", "SEL"),
    *("FSEL", "PRMT", "F2FP", "I2FP", "IABS", "MOV", "PLOP3", "HSETP2", "HMNMX2", "SGXT", "FSET"),
    *("FMNMX3", "VIMNMX3"),
)
_SPECIAL = ("MUFU", "F2I", "I2F", "F2F", "FRND", "POPC", "FLO", "BREV")
_SHARED = ("LDS", "STS", "LDSM", "STSM", "ATOMS", "SHFL", "LDL", "STL", "MOVM", "STAS", "REDAS")
_GLOBAL_LOADS = ("LDG", "LD", "ATOMG", "ATOM")


def tensor_cycles(x: Instruction, card: Card) -> float:
    """A row of K takes as long for every type, if it has as many bytes."""
    assert x.product
    m, n, k = x.product
    if x.name == "DMMA":
        return m * n * k / WARP * card.float64_cycles / 2
    as_16_bits = k * (
        2 if x.is_tfloat32 else {"H": 1, "O": 1 / 4}.get(x.name.removeprefix("UTC")[0], 1 / 2)
    )
    if x.is_issued:  # Outside a pair, one of 64 rows takes as long as one of 128.
        return (m if x.is_paired else 128) * n * as_16_bits / card.tensor_fmas
    share = 1 if x.name.endswith("GMMA") else card.mma_sync_share
    share *= 2 if ".SF" in x.op else 1  # With block scales, float32 sums are not at half rate.
    return m * n * as_16_bits * SCHEDULERS / (card.tensor_fmas * share)


def _unit(x: Instruction, card: Card) -> tuple[str | None, float]:
    """What it occupies besides an issue slot, and for how many cycles."""
    if x.is_issued:
        return timing.ISSUED, tensor_cycles(x, card)
    if x.name in TENSOR_MEMORY:  # A register of each thread in a cycle.
        return "tensor memory", x.bits / 32
    if x.product:
        return timing.TENSOR, tensor_cycles(x, card)
    if x.name in _FLOAT:
        return timing.FLOAT, card.float32_cycles
    if x.name in _HALF_RATE_FLOAT:
        return timing.FLOAT, 2
    if x.name in _INTEGER:
        return timing.INTEGER, 2
    if x.name in _SPECIAL:
        return timing.SPECIAL, 8
    if x.name in ("DFMA", "DADD", "DMUL", "DSETP"):
        return timing.DOUBLE, card.float64_cycles
    if x.name in (*_SHARED, *_GLOBAL_LOADS, *GLOBAL_STORES, "LDGSTS"):  # L1 is the same memory.
        return timing.SHARED, max(x.bits, 32) / 8 * WARP / SHARED_RATE
    return None, 0


def _operand_cycles(x: Instruction) -> float:
    """A warp's quarter of the time that a `wgmma` reads shared memory: 32 bytes for each row."""
    assert x.product
    if x.is_issued:  # For the whole block. Each of a pair reads its half of B.
        rows = x.product[1] // (1 + x.is_paired) + x.product[0] * x.operands.startswith("gdesc")
        return rows * 32 / SHARED_RATE
    rows = x.product[1] + (64 if x.operands.split(",")[1].strip().startswith("gdesc") else 0)
    return rows * 32 / SHARED_RATE / SCHEDULERS


def demands(code: Sequence[Instruction], card: Card, warps: int) -> dict[str, float]:
    """The cycles of each unit that so many warps take. They spread over the schedulers."""
    busy: defaultdict[str, float] = defaultdict(float)  # For each warp.
    whole: defaultdict[str, float] = defaultdict(float)
    for x in code:
        unit, cycles = _unit(x, card)
        if x.is_issued:
            whole[timing.ISSUED] += cycles
            whole[timing.SHARED] += _operand_cycles(x)
            continue
        busy[timing.ISSUE] += 1
        if unit:
            busy[unit] += cycles
        if x.name.endswith("GMMA"):
            busy[timing.SHARED] += _operand_cycles(x)
    for unit, cycles in busy.items():
        whole[unit] += cycles * (warps if unit == timing.SHARED else warps / SCHEDULERS)
    return dict(whole)


class _Warp:
    def __init__(self, card: Card, memory_latency: float, abreast: int) -> None:
        self.card, self.memory_latency = card, memory_latency
        self.abreast = abreast  # Warps on other schedulers want shared memory at the same time.
        self.now = 0.0
        self.scoreboards = [0.0] * (NO_SCOREBOARD + 1)
        self.free: defaultdict[str | None, float] = defaultdict(float)
        self.products: list[float] = []  # When each group ends.
        self.copies: list[float] = []
        self.last_copy = 0.0

    def run(self, code: Sequence[Instruction]) -> float:
        start = self.now
        for x in code:
            self._issue(x)
        return self.now - start

    def _issue(self, x: Instruction) -> None:
        unit, cycles = _unit(x, self.card)
        now = max([self.now, *(self.scoreboards[board] for board in x.awaited)])
        if x.name == "LDTM":  # It has waited for its own products, if it has issued any.
            now = max(
                now, self.free[timing.ISSUED] + WGMMA_LATENCY * bool(self.free[timing.ISSUED])
            )
            self.free[timing.ISSUED] = 0
        begins = max(now, self.free[unit])
        if unit == timing.SHARED:  # These wait in a queue, and the warp goes on.
            cycles *= self.abreast
        elif x.is_issued:
            cycles = max(cycles, _operand_cycles(x))
        elif x.name.endswith("GMMA"):
            cycles = max(cycles, SCHEDULERS * _operand_cycles(x))
        elif unit != timing.SPECIAL:
            now = begins
        self.free[unit] = ends = begins + cycles
        ready = ends + (SHARED_LATENCY if unit == timing.SHARED else SPECIAL_LATENCY)
        if x.name in _GLOBAL_LOADS:
            ready += self.memory_latency
        elif x.name in COPIES:
            self.last_copy = ready + self.memory_latency
        elif x.name == "LDGDEPBAR":
            self.copies.append(self.last_copy)
        elif x.name.endswith("GMMA") and "gsb" in x.operands:
            self.products.append(ends + WGMMA_LATENCY)
        elif x.op.startswith(("WARPGROUP.DEPBAR", "DEPBAR")):
            groups = self.products if x.name == "WARPGROUP" else self.copies
            pending = int((re.findall(r"0x\w+", x.operands) or ["0"])[0], 16)
            now = max([now, *groups[: max(len(groups) - pending, 0)]])
        elif x.op.startswith(("BAR.SYNC", "BAR.RED", "UCGABAR_WAIT", "MEMBAR")):
            now = max(now, self.free[timing.SHARED]) + BARRIER_LATENCY
        boards = self.scoreboards
        boards[x.result_scoreboard] = max(boards[x.result_scoreboard], ready)
        boards[x.operand_scoreboard] = max(boards[x.operand_scoreboard], begins + OPERAND_LATENCY)
        self.now = now + max(x.stall, 1)


@dataclass(frozen=True)
class Timing:
    """As the fields of a `Stretch`."""

    latency: float
    waits: float
    apart: float


def time_once(code: Sequence[Instruction], card: Card, abreast: int) -> Timing:
    latency = _Warp(card, 0, abreast).run(code)
    loads = [i for i, x in enumerate(code) if x.name in (*_GLOBAL_LOADS, *COPIES)]
    if not loads:
        return Timing(latency, 0, 1)
    waits, rest = divmod(_Warp(card, FAR, abreast).run(code), FAR)
    if not waits:  # They are awaited just after this code, which runs on meanwhile.
        waits, rest = 1, _Warp(card, 0, abreast).run(code[: loads[0]])
    return Timing(latency, waits, min(rest / latency, 1))


def time_loop(code: Sequence[Instruction], card: Card, abreast: int) -> Timing:
    """One trip of many."""
    warp = _Warp(card, 0, abreast)
    latency = [warp.run(code) for _ in range(3)][-1]
    if not any(x.name in (*_GLOBAL_LOADS, "LDGSTS") for x in code):
        return Timing(latency, 0, 1)
    # With loads made n trips ahead, a slow memory holds up every nth trip.
    warp, held_up = _Warp(card, FAR, abreast), []
    for trip in range(32):
        if warp.run(code) >= FAR / 2:
            held_up.append((trip, warp.now))
        if len(held_up) == 3:
            trips, cycles = (b - a for a, b in zip(*held_up[1:], strict=True))
            waits = round(cycles / FAR)
            apart = (cycles - waits * FAR) / trips / latency
            return Timing(latency, waits / trips, min(max(apart, 0), 1))
    return Timing(latency, 0, 1)
