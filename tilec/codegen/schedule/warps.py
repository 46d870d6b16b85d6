"""How many warps compute, and how a block's warps and registers are divided into partitions."""

from collections.abc import Collection

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.streams import has_many_blocks
from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.access import WINDOWS
from tilec.codegen.layout.atoms import FMA, WARPGROUP_ROWS, Family
from tilec.codegen.schedule.schedule import Job, Partition, Pipeline
from tilec.codegen.target import (
    REGISTER_UNIT,
    REGISTERS_PER_SM,
    REGISTERS_PER_THREAD,
    SCHEDULERS,
    WARP,
    WARPGROUP,
)
from tilec.ir import ops
from tilec.ir.core import Op
from tilec.ir.ops.elementwise import APPROXIMATE

# Registers for a producer that only issues TMA, and for one that computes addresses.
LEAN_PRODUCER, BUSY_PRODUCER = 40, 88
MOST_CONSUMER_WARPS = 8


def legal_warps(families: Collection[Family], *, has_producer: bool) -> range:
    most = min((family.most_warps for family in families), default=FMA.most_warps)
    least = max((family.least_warps for family in families), default=1)
    return range(least, min(most, MOST_CONSUMER_WARPS if has_producer else most) + 1)


def has_room(warps: int, live_words: int, spare: int = FMA.spare_registers) -> bool:
    return live_words <= WARP * warps * (REGISTERS_PER_THREAD - spare)


def usual_warps(info: KernelInfo, families: Collection[Family], words: int, legal: range) -> int:
    """Enough that the live tiles do not spill, and no more than have work."""
    spare = FMA.spare_registers
    if set(families) - {FMA}:
        warps = 4 if info.largest_tile > 512 else 1
        if {op.result.shape for op in info.products} <= info.needs_whole_rows:
            # Warps that share rows would have to exchange every row's maximum, sum and weights.
            rows = min(size_of(op.result) // op.result.shape[-1] for op in info.products)
            warps = max(min(warps, rows // 16), 1)
            if rows <= WARPGROUP_ROWS:  # To avoid that, it is worth filling every register.
                spare = min(family.spare_registers for family in families)
    else:
        warps = min(max(info.largest_tile // (WARP * _elements_per_thread(info, words)), 1), 16)
        warps = max(warps, _warps_for_streams(info))
    if hinted := info.options.num_worker_warps:
        # Too few would give each thread more code than can be compiled in reasonable time.
        warps = max(hinted, warps // 2)
    while warps < 8 and not has_room(warps, words, spare):
        warps *= 2
    return min(max(warps, legal[0]), legal[-1])


def _warps_for_streams(info: KernelInfo) -> int:
    """A block that loops may be alone on its SM, and then it needs all four schedulers."""
    found = 0
    for op, access in () if info.products else info.accesses.items():
        if op.results and (loops := info.flow.loops_around(op)):
            by_vectors, by_pairs = (access.size // (WARP * n) for n in (8, 16))
            alone = max(min(by_vectors, SCHEDULERS), min(by_pairs, 2 * SCHEDULERS))
            is_shared = has_many_blocks(info, loops[0])  # Each warp then adds to every reduction.
            found = max(found, min(by_pairs, SCHEDULERS) if is_shared else alone)
    return found


def _elements_per_thread(info: KernelInfo, words: int) -> int:
    """Without tensor cores. More elements spread a thread's fixed costs, but take registers."""
    largest = info.largest_tile
    if info.products:
        return 64 if largest > 8192 else 32
    for op, access in info.accesses.items():  # Such an element has an address of its own.
        if op.kind not in WINDOWS and not access.vector and access.size == largest:
            return 8
    # Every warp pays for every reduction, and 64 narrow elements are only eight accesses.
    reduces = any(op.kind is ops.reduce for op in info.flow.ops)
    narrow = all(access.itemsize <= 2 for access in info.accesses.values() if access.order)
    # Beside long arithmetic that saves little, and it doubles the time to compile.
    is_light = not any(_is_long(op) and size_of(op.result) == largest for op in info.flow.ops)
    return 64 if reduces and narrow and is_light and words < 2.5 * largest else 32


def _is_long(op: Op) -> bool:
    """Whether an op takes many instructions for each element."""
    is_exact = op.kind in (ops.div, ops.sqrt) or op.kind in APPROXIMATE - {ops.exp2, ops.rsqrt}
    return is_exact and op.attrs.get("rounding") not in ("approx", "full")


def _granted(registers: int) -> int:
    return min(registers, REGISTERS_PER_THREAD) // REGISTER_UNIT * REGISTER_UNIT


def divide_block(
    warps: int, pipelines: Collection[Pipeline], blocks: int, *, multiplies: bool = False
) -> tuple[tuple[Partition, ...], int | None]:
    """The partitions, and if there are several, the registers that each thread has at entry.

    The partitions' shares never add up to more than the block has, or `setmaxnreg` would hang. If a
    warp of its own `multiplies`, it shares the producer's warpgroup, unless that is all needed.
    """
    consumers = WARP * warps
    if all(pipeline.producer == "compute" for pipeline in pipelines):
        registers = min(REGISTERS_PER_SM // (consumers * blocks), REGISTERS_PER_THREAD)
        return (Partition("compute", 0, warps, registers),), None
    # Registers change hands between whole warpgroups. A smaller block has enough in any case.
    producers = WARPGROUP if consumers >= WARPGROUP else WARP
    by_threads = any("cp.async" in pipeline.methods for pipeline in pipelines)
    helpers = producers * (2 if multiplies and by_threads else 1)
    entry = given = taken = _granted(REGISTERS_PER_SM // ((consumers + helpers) * blocks))
    if producers == WARPGROUP:
        gathers = any(op.kind is ops.gather for pipeline in pipelines for op in pipeline.loads)
        given = min(BUSY_PRODUCER if gathers or by_threads else LEAN_PRODUCER, entry)
        taken = _granted(entry + (entry - given) * helpers // consumers)
    jobs: list[Job] = ["load", "mma"] if multiplies else ["load"]
    each = helpers // len(jobs) // WARP
    others = (
        Partition(job, warps + i * each, each, given, barrier=2 + i) for i, job in enumerate(jobs)
    )
    return (Partition("compute", 0, warps, taken, barrier=1), *others), entry
