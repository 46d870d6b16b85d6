"""Runs a launch on the CPU, in place: the IR on the interpreter, or the PTX on the simulator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilec.codegen.program import TensorMapRecipe
from tilec.frontend.stack import stack_room
from tilec.ir.core import Kernel
from tilec.ir.errors import Loc, TileRuntimeError
from tilec.runtime import parameters
from tilec.runtime.arrays import View
from tilec.runtime.devices import device
from tilec.runtime.inline_ptx import check_for_simulator
from tilec.runtime.parameters import POINTER, Grid, Leaf, map_views, views_in
from tilec.runtime.variants import Variant


@stack_room()
def run(where: device, variant: Variant, grid: Grid, leaves: Sequence[Leaf]) -> None:
    if where.kind == "sim":
        _simulate(where, variant, grid, leaves)
    else:
        from tilec.ir import interpreter

        # The IR as the front end made it, so that this device is an oracle for the passes too.
        ir = replace(variant.ir, body=variant.ir.debugged or variant.ir.body)
        interpreter.run(ir, grid, map_views(leaves, View.numpy))


def _simulate(where: device, variant: Variant, grid: Grid, leaves: Sequence[Leaf]) -> None:
    from tilec import sim

    def tensor_map(recipe: TensorMapRecipe, view: View) -> bytes:
        dimensions = recipe.dimensions(view.shape, view.strides, view.dtype.itemsize)
        shape, strides, box = zip(*dimensions, strict=True)
        form: dict[str, Any] = {"shape": shape, "strides": strides, "rounds": recipe.rounds}
        if recipe.windows:
            columns = zip(*recipe.windows, strict=True)
            form["im2col"] = dict(zip(("lower", "upper", "steps"), columns, strict=True))
            box = box[-2:]
        return bytes(sim.TensorMap(view.numpy(), box, recipe.swizzle, **form))

    program = variant.program(variant.options(where.sm, grid, where.multiprocessors))
    memory = [view.numpy() for leaf in leaves for view in views_in(leaf)]
    launched = parameters.launched_grid(program, grid, where.multiprocessors)
    args: list[Any] = parameters.split(program.params, parameters.pack(program, leaves, grid))
    for i, param in enumerate(program.params):
        if param.kind == "tensor map":
            recipe = program.tensor_maps[param.index]
            args[i] = tensor_map(recipe, *views_in(leaves[recipe.param]))
        elif param.kind == "table":
            memory.append(parameters.list_table(program, param, leaves, tensor_map))
            args[i] = POINTER.pack(memory[-1].ctypes.data)
        elif param.kind == "workspace":
            memory.append(parameters.host_buffer(launched[0] * program.workspace_bytes))
            memory[-1].fill(0xFF)  # A GPU's workspace holds anything; this reads as NaN.
            args[i] = POINTER.pack(memory[-1].ctypes.data)
    try:
        where.counters = sim.run_ptx(
            program.ptx,
            grid=launched,
            block=(program.threads, 1, 1),
            args=args,
            shared_bytes=program.shared_bytes,
            check=where.check,
            seed=where.seed,
            entry=program.symbol,
            memory=memory,
        )
    except sim.SimError as error:
        check_for_simulator(variant.ir)  # The line table does not cover inline PTX.
        raise TileRuntimeError(error.message, _locate(variant.ir, error.source)) from error


def _locate(kernel: Kernel, source: tuple[str, int, int] | None) -> Loc | None:
    """The IR's location for a position in the PTX's line table, which knows no spans or calls."""
    if source is None:
        return None
    filename, line, column = source
    on_line = [op.loc for op in kernel.body.walk() if op.loc and op.loc.line == line]
    return min(
        on_line,
        key=lambda loc: (loc.filename != filename, abs(loc.col + 1 - column)),
        default=Loc(filename, line, function=kernel.name),
    )
