"""The forms of one kernel that this process has needed: IR for each set of specs, and programs
for each target.

The front end runs once per process and set of specs, and again if anything that it read has
changed. Only its output is looked up on disk, so an edit can never bring back stale code.
"""

import dataclasses
import functools
import json
import math
import threading
from collections.abc import Sequence
from typing import Any

from tilec import frontend
from tilec.codegen.program import (
    MAP_BYTES,
    GridSize,
    Options,
    Parameter,
    Program,
    Remark,
    TensorMapRecipe,
)
from tilec.codegen.target import CARDS
from tilec.frontend.evaluator import breakpoints
from tilec.frontend.kernel import Hints
from tilec.frontend.signature import ArraySpec, Leaf, ListSpec, ScalarSpec, Spec, leaves
from tilec.frontend.stack import stack_room
from tilec.ir import ops, passes
from tilec.ir.analysis.aliasing import written_params
from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Kernel, Param
from tilec.ir.text import to_text
from tilec.ir.types import ListType, TileType, Type
from tilec.runtime import cache, devices, forking
from tilec.runtime.arguments import AnyKernel
from tilec.runtime.inline_ptx import with_inline_ptx_checked
from tilec.runtime.parameters import Grid, room_left

# Held while compiling or loading, so that racing threads do the work once.
lock = threading.RLock()


class Variant:
    """A kernel for one set of specs."""

    @stack_room()
    def __init__(self, ir: Kernel, hints: Hints, revision: int = 0) -> None:
        room_left(ir.name, (x.type for x in ir.body.args))
        self.ir, self.hints, self.revision = ir, hints, revision
        self.written = written_params(ir)
        self._programs: dict[Options, Program] = {}

    @functools.cached_property
    @stack_room()
    def optimised(self) -> Kernel:
        return passes.optimise(self.ir)

    @functools.cached_property
    def minds_the_grid(self) -> bool:
        """Whether its best code can depend on the grid's size. Small grids of others end soon."""
        return any(op.kind is ops.mma or is_loop(op) for op in self.ir.body.walk())

    def options(self, sm: int, grid: Grid | None = None, multiprocessors: int = 0) -> Options:
        """What a launch on this target asks of the code generator, under the current settings.

        The grid is taken to be large if none is given.
        """
        hints, size = self.hints.for_target(sm), GridSize.LARGE
        if grid and self.minds_the_grid:
            blocks = self.ir.usual_blocks or math.prod(grid)
            size = GridSize.of(blocks, multiprocessors or CARDS[sm].multiprocessors)
        return Options(
            sm,
            opt_level=min(hints["opt_level"], devices.max_opt_level()),
            occupancy=hints["occupancy"],
            num_worker_warps=hints["num_worker_warps"],
            num_ctas=hints["num_ctas"],
            schedule=hints["schedule"],
            grid_size=size,
            bounded_waits=devices.bounded_waits(),
        )

    def program(self, options: Options) -> Program:
        if options not in self._programs:
            with lock:
                if options not in self._programs:
                    program = self._with_remarks(self._find_or_generate(options))
                    self._programs[options] = with_inline_ptx_checked(self.ir, program)
        return self._programs[options]

    def _with_remarks(self, program: Program) -> Program:
        text = "breakpoint() is ignored: only the device 'interpreter' stops there"
        ignored = [Remark(text, x.filename, x.line, True) for x in breakpoints.places(self.ir)]
        return dataclasses.replace(program, remarks=(*program.remarks, *ignored))

    @stack_room()
    def digest(self, options: Options) -> str:
        """Identifies the program for `options`, in any process."""
        return cache.digest(to_text(self.ir, locations=True), options, cache.compiler_digest())

    @stack_room()
    def _find_or_generate(self, options: Options) -> Program:
        if cache.folder() is None:
            return _generate(self.optimised, options)
        key = self.digest(options)
        if (entry := cache.read("program", key)) is not None:
            return _read_program(json.loads(entry))
        program = _generate(self.optimised, options)
        cache.write("program", key, json.dumps(dataclasses.asdict(program)).encode())
        return program


def _generate(kernel: Kernel, options: Options) -> Program:
    room = room_left(kernel.name, (x.type for x in kernel.body.args))
    with forking.generating:
        from tilec.codegen.driver import generate  # This loads LLVM, which a cache hit never needs.

        program = generate(kernel, options)
        maps = len(program.tensor_maps)
        if maps and (maps + 1) * MAP_BYTES > room:  # One more to align them.
            return generate(kernel, dataclasses.replace(options, tensor_maps=False))
    return program


def _read_program(data: dict[str, Any]) -> Program:
    def as_tuples(value: Any) -> Any:
        return tuple(map(as_tuples, value)) if isinstance(value, list) else value

    def frozen(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: as_tuples(value) for name, value in fields.items()}

    data["params"] = [Parameter(**param) for param in data["params"]]
    data["tensor_maps"] = [TensorMapRecipe(**frozen(recipe)) for recipe in data["tensor_maps"]]
    data["remarks"] = [Remark(**frozen(remark)) for remark in data["remarks"]]
    return Program(**frozen(data))


def variant_for(kernel: AnyKernel, specs: tuple[Spec, ...]) -> Variant:
    known: dict[tuple[Spec, ...], Variant] = kernel.derived.variants
    if (variant := known.get(specs)) is None or variant.revision != revision_of(kernel):
        with lock:
            variant, revision = known.get(specs), revision_of(kernel)
            if variant is None or variant.revision != revision:
                hints = kernel.hints or Hints()
                variant = known[specs] = Variant(_build(kernel, specs), hints, revision)
    return variant


def revision_of(kernel: AnyKernel) -> int:
    """Grows when something that the kernel read at compile time has changed."""
    return 0 if isinstance(kernel, Kernel) else kernel.watch.revision()


def _build(kernel: AnyKernel, specs: Sequence[Spec]) -> Kernel:
    if not isinstance(kernel, Kernel):
        # Before the front end, which may take long over so many arguments.
        room_left(kernel.__name__, (_type(leaf) for spec in specs for _, leaf in leaves("", spec)))
        return frontend.build_ir(kernel, specs)
    elements = [spec.element if isinstance(spec, ListSpec) else spec for spec in specs]
    params = [
        Param(param.name, spec.facts if isinstance(spec, ArraySpec) else None)
        for param, spec in zip(kernel.params, elements, strict=True)
    ]
    built = Kernel(kernel.name, params, kernel.body, kernel.debugged)
    built.usual_blocks = kernel.usual_blocks
    return built


def _type(spec: Leaf) -> Type:
    if isinstance(spec, ScalarSpec):
        return TileType(spec.dtype, ())
    return ListType(spec.element.type) if isinstance(spec, ListSpec) else spec.type
