"""From tile IR and a schedule to machine IR: the passes, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.layout.atoms import WGMMA
from tilec.codegen.machine.allocate import allocate
from tilec.codegen.machine.batches import start_together
from tilec.codegen.machine.implied import drop_repeats, mark_handovers, mark_releases
from tilec.codegen.machine.in_step import drop_releases
from tilec.codegen.machine.multistage import fetch_ahead
from tilec.codegen.machine.placing import place_tiles
from tilec.codegen.machine.protocols import expand_protocols
from tilec.codegen.machine.protocols.turns import take_turns
from tilec.codegen.machine.specialise import specialise
from tilec.codegen.machine.stage import Stager
from tilec.codegen.machine.stage_tensor import TensorStager
from tilec.codegen.machine.waits import place_waits
from tilec.codegen.schedule.pipelines import pipeline_bytes
from tilec.codegen.schedule.schedule import Schedule
from tilec.codegen.target import TENSOR_COLUMNS
from tilec.ir.core import Kernel
from tilec.ir.passes.dce import eliminate_dead_code

Watcher = Callable[[str, Kernel, Schedule], object]  # Sees the kernel after each pass.


@dataclass(frozen=True)
class MachineKernel:
    """All that the lowering needs. The block's resources are exactly these and the schedule's."""

    kernel: Kernel
    info: KernelInfo
    schedule: Schedule
    shared_bytes: int

    @property
    def fits(self) -> bool:
        return self.shared_bytes <= self.info.target.chip.shared_bytes(self.schedule.blocks_per_sm)


def build(info: KernelInfo, schedule: Schedule, watch: Watcher | None = None) -> MachineKernel:
    for name, kernel in _passes(info, schedule):
        if watch:
            watch(name, kernel, schedule)
    room = info.target.chip.shared_bytes(schedule.blocks_per_sm)
    shared_bytes = allocate(kernel, room, pipeline_bytes(info, schedule.pipelines))
    if schedule.tensor and schedule.cluster > 1:
        # More blocks than tensor memory holds would wait for it, and two clusters for each other.
        crowd = TENSOR_COLUMNS // schedule.tensor.columns + 1
        shared_bytes = max(shared_bytes, info.target.chip.shared_bytes(crowd) + 1024)
    if watch:
        watch("allocate", kernel, schedule)
    return MachineKernel(kernel, info, schedule, shared_bytes)


def _passes(info: KernelInfo, schedule: Schedule) -> Iterator[tuple[str, Kernel]]:
    stager = TensorStager if schedule.tensor else Stager
    yield "stage", (kernel := stager(info, schedule).run(info.kernel))
    if schedule.tensor:
        yield "handovers", drop_releases(mark_handovers(kernel, schedule), schedule.tensor)
    if len(schedule.partitions) > 1:
        yield "specialise", (kernel := eliminate_dead_code(specialise(kernel, schedule)))
    elif schedule.pipelines:
        yield "multistage", (kernel := eliminate_dead_code(fetch_ahead(kernel)))
    if WGMMA in schedule.families:
        yield "waits", (kernel := mark_releases(place_waits(kernel), schedule))
    if schedule.products or schedule.pipelines or info.gathers:
        yield "protocols", (kernel := expand_protocols(kernel, schedule))
    yield "placing", (kernel := place_tiles(kernel, schedule.threads))
    if schedule.tensor:
        yield "repeats", drop_repeats(kernel)
    if info.target.has("loads ahead") and not schedule.products:
        yield "batches", start_together(kernel, schedule.threads)
    if schedule.takes_turns:
        yield "turns", take_turns(kernel)
