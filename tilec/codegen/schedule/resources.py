"""What a schedule needs at the least. This takes no machine IR, so it can sift many candidates."""

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import through_views
from tilec.codegen.layout.atoms import FMA, WARPGROUP_COLUMNS, Product
from tilec.codegen.schedule.pipelines import pipeline_bytes
from tilec.codegen.schedule.schedule import Schedule
from tilec.codegen.target import WARP


def may_fit(info: KernelInfo, schedule: Schedule) -> bool:
    """A lone block may spill. It is never worth spilling to make room for another."""
    chip, blocks = info.target.chip, schedule.blocks_per_sm
    has_warps = blocks * schedule.threads <= WARP * chip.resident_warps
    if blocks > 1 and not (has_warps and has_registers(schedule)):
        return False
    return least_shared_bytes(info, schedule) <= chip.shared_bytes(blocks)


def has_registers(schedule: Schedule) -> bool:
    compute = schedule.partition("compute")
    spare = min((x.spare_registers for x in schedule.families), default=FMA.spare_registers)
    if schedule.live_words // compute.threads + spare > compute.registers:
        return False
    # ptxas refuses an instruction that does not fit the registers at entry, whatever comes later.
    columns = max(
        (Product(op).covered(x.atom)["n"] for op, x in schedule.products.items()), default=0
    )
    entry = schedule.entry_registers
    return entry is None or entry >= min(columns, WARPGROUP_COLUMNS) // 2 + 32


def least_shared_bytes(info: KernelInfo, schedule: Schedule) -> int:
    """The pipelines or a product's operands, beside the stores that keep a buffer throughout."""
    operands = (
        sum(
            map(
                info.demand.bytes,
                {through_views(op[name])[0] for name in choice.family.from_shared},
            )
        )
        for op, choice in schedule.products.items()
    )
    kept = (op["tile"] for op in schedule.tma_stores if info.flow.loops_around(op))
    return max([pipeline_bytes(info, schedule.pipelines), *operands]) + sum(
        map(info.demand.bytes, kept)
    )
