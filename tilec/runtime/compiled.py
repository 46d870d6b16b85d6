"""Compiling without launching, to look at each stage of a kernel. None of it needs a GPU."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from tilec.codegen.program import Options
from tilec.codegen.timing import Estimate
from tilec.frontend.stack import stack_room
from tilec.ir.text import to_text
from tilec.runtime import devices, estimates, ptxas
from tilec.runtime.arguments import AnyKernel, Dispatcher, Tunable, read_arguments, resolve
from tilec.runtime.cuda import driver
from tilec.runtime.errors import TileArgumentError
from tilec.runtime.launching import GridOrFunction
from tilec.runtime.parameters import Grid, read_grid
from tilec.runtime.report import describe, time_lines
from tilec.runtime.variants import Variant, variant_for
from tilec.speed.problem import Problem


class CompiledKernel:
    """A kernel compiled for one target and one kind of arguments.

    `ptxas` runs only when `cubin`, `ptxas_log`, `assembly`, `estimate` or the report is asked for.
    """

    def __init__(
        self, variant: Variant, options: Options, grid: Grid | None, args: Sequence[Any]
    ) -> None:
        self._variant, self.options, self._grid, self._args = variant, options, grid, args
        self.program = variant.program(options)
        self.llvm_ir, self.ptx = self.program.llvm_ir, self.program.ptx
        self.threads, self.shared_bytes = self.program.threads, self.program.shared_bytes

    def __repr__(self) -> str:
        return f"<compiled kernel {self._variant.ir.name} for {self.program.target}>"

    @property
    @stack_room()
    def ir(self) -> str:
        """The tile IR that the code generator received, as text."""
        return to_text(self._variant.optimised)

    @property
    @stack_room()
    def machine_ir(self) -> dict[str, str]:
        """The machine IR after each pass, as text. The last is what was lowered."""
        from tilec.codegen.driver import machine_ir

        return machine_ir(self._variant.optimised, self.options)

    @property
    @stack_room()
    def schedules(self) -> list[str]:
        """The compiler's candidates, cheapest first. The hint `schedule` picks one by position."""
        from tilec.codegen.driver import schedules

        return schedules(self._variant.optimised, self.options)

    @functools.cached_property
    def assembly(self) -> ptxas.Assembly:
        """Has `registers`, `spill_bytes`, `stack_bytes` and `notes`."""
        return ptxas.assemble(self.ptx, self.program.target)

    @property
    def cubin(self) -> bytes:
        return self.assembly.cubin

    @property
    def ptxas_log(self) -> str:
        return self.assembly.log

    @functools.cached_property
    def _estimated(self) -> tuple[Estimate, Problem]:
        return estimates.estimate_variant(self._variant, self.options, self._grid, self._args)

    @property
    def estimate(self) -> Estimate:
        """Of the launch's time: has `microseconds`, its `bound`, and its `share` of a `peak`."""
        return self._estimated[0]

    def report(self) -> str:
        """The kernel's estimated time and resources, and what the compiler chose or declined."""
        time = time_lines(*self._estimated, self.options, has_grid=self._grid is not None)
        return describe(self._variant.ir.name, self.program, self.options, self.assembly, time)


def compile(
    kernel: AnyKernel | Dispatcher | Tunable,
    args: Sequence[Any],
    arch: str | None = None,
    *,
    grid: GridOrFunction | None = None,
) -> CompiledKernel:
    """Compile `kernel` as a launch with `args` would, without reading or writing their elements.

    `arch` is a target such as "sm_90"; by default it is the current device's. Without a `grid`, the
    code is that for a large one. With one, an estimate reads the host arrays that steer the kernel.
    A meta tensor of torch will do for any array, so a large problem needs no memory.

    A kernel under `autotune` needs a `grid`. It is compiled in the configuration that has been
    timed as the best, if there is no `arch`, or else in the one with the lowest estimate.
    """
    if isinstance(kernel, Tunable):
        if grid is None:
            raise TileArgumentError(f"{kernel!r} needs grid=, to choose a configuration")
        with contextlib.nullcontext() if arch is None else _simulated(arch):
            grid, kernel, args = kernel.configure_by_model(grid, args)
    extents = None if grid is None else read_grid(grid)
    sm, multiprocessors = _current_gpu() if arch is None else (devices.read_arch(arch), 0)
    return compile_for_gpu(kernel, args, extents, sm, multiprocessors)


def _simulated(arch: str) -> devices.device:
    name = f"sim:sm_{devices.read_arch(arch)}"
    return devices.device(name, max_opt_level=devices.max_opt_level())


def compile_for_gpu(
    kernel: AnyKernel | Dispatcher,
    args: Sequence[Any],
    extents: Grid | None,
    sm: int,
    multiprocessors: int,
) -> CompiledKernel:
    """With no `multiprocessors`, for the card that stands for the target."""
    kernel, args = resolve(kernel, args)
    call = read_arguments(kernel, args)
    variant = variant_for(kernel, call.specs)
    kept = estimates.arguments(variant, call.leaves, readable=extents is not None)
    return CompiledKernel(variant, variant.options(sm, extents, multiprocessors), extents, kept)


def _current_gpu() -> tuple[int, int]:
    """Its target, and its SMs."""
    device = devices.current_device()
    sm = devices.target_for(driver.default_gpu()) if device.kind == "cuda" else device.sm
    return sm, device.multiprocessors
