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
    """A kernel compiled for one target and one kind of arguments, which `compile` gives.

    `ptxas` runs only when `cubin`, `ptxas_log`, `assembly`, `estimate` or the report is asked for.

    Attributes:
        llvm_ir: The program of one thread, as text.
        ptx: The PTX module.
        threads: How many each block has.
        shared_bytes: The dynamic shared memory of each block.

    Example:
        ```python
        @ct.kernel
        def clear(x):
            ct.store(x, 0, ct.zeros(256, x.dtype))

        compiled = ct.compile(clear, (np.ones(256, np.float32),), "sm_80")
        assert "store" in compiled.ir and "st.global" in compiled.ptx
        ```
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
        """What `ptxas` found: `registers`, `spill_bytes`, `stack_bytes` and `notes`."""
        return ptxas.assemble(self.ptx, self.program.target)

    @property
    def cubin(self) -> bytes:
        """The machine code that `ptxas` makes of the PTX."""
        return self.assembly.cubin

    @property
    def ptxas_log(self) -> str:
        """What `ptxas` printed."""
        return self.assembly.log

    @functools.cached_property
    def _estimated(self) -> tuple[Estimate, Problem]:
        return estimates.estimate_variant(self._variant, self.options, self._grid, self._args)

    @property
    def estimate(self) -> Estimate:
        """A model's time for the launch: `microseconds`, its `bound`, its `share` of a `peak`."""
        return self._estimated[0]

    def report(self) -> str:
        """Describe the kernel for someone who is tuning it.

        Returns:
            Text with the estimated time and its bound, registers, spills, shared memory and
            occupancy, and then the compiler's schedule and each optimisation that it declined.

        Example:
            ```python
            @ct.kernel
            def clear(x):
                ct.store(x, 0, ct.zeros(4, x.dtype))

            report = ct.compile(clear, (np.ones(4, np.float32),), "sm_80").report()
            assert "registers" in report.lower()
            ```
        """
        time = time_lines(*self._estimated, self.options, has_grid=self._grid is not None)
        return describe(self._variant.ir.name, self.program, self.options, self.assembly, time)


def compile(
    kernel: AnyKernel | Dispatcher | Tunable,
    args: Sequence[Any],
    arch: str | None = None,
    *,
    grid: GridOrFunction | None = None,
) -> CompiledKernel:
    """Compile a kernel as a launch would, for any target, and run nothing. It needs no GPU.

    Args:
        kernel: As for `launch`. One under `autotune` needs a `grid`. It is compiled in the
            configuration that has been timed as the best, if there is no `arch`, or else in the one
            with the lowest estimate.
        args: As for `launch`. No element is written. A meta tensor of torch will do for any array,
            so a large problem needs no memory.
        arch: A target such as "sm_90". By default it is the current device's.
        grid: That of the launch. Without one, the code is that for a large grid. With one, an
            estimate reads the host arrays that steer the kernel.

    Returns:
        The stages of the compilation, with an estimate and a report.

    Example:
        ```python
        @ct.kernel
        def clear(x):
            ct.store(x, 0, ct.zeros(256, x.dtype))

        assert ".target sm_80" in ct.compile(clear, (np.ones(256, np.float32),), "sm_80").ptx
        ```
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
