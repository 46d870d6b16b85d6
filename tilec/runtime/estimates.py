"""Estimates the time of a launch with no GPU. `docs/speed-model.md` says how, and how well."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilec.codegen import timing
from tilec.codegen.program import Options
from tilec.codegen.target import CARDS
from tilec.codegen.timing import Estimate
from tilec.frontend.stack import stack_room
from tilec.ir.numerics import Array
from tilec.runtime import devices, ptxas
from tilec.runtime.arguments import AnyKernel, Dispatcher, read_arguments, resolve
from tilec.runtime.arrays import View
from tilec.runtime.cuda import staging
from tilec.runtime.errors import TileArgumentError
from tilec.runtime.parameters import Grid, Leaf, launched_grid, map_views, read_grid, views_in
from tilec.runtime.refs import Ref
from tilec.runtime.variants import Variant, variant_for
from tilec.speed import problem as problems
from tilec.speed import sass, work
from tilec.speed.lanes import Argument
from tilec.speed.problem import Problem

OLDEST_READABLE = 75


def problem_of(kernel: AnyKernel | Dispatcher, grid: Sequence[int], args: Sequence[Any]) -> Problem:
    """The trips and the traffic of a launch, on any target. Nothing is compiled.

    Any array may be a `Ref`. Only those whose values steer the kernel are read, if on the host.
    """
    kernel, args = resolve(kernel, args)
    call = read_arguments(kernel, args)
    variant = variant_for(kernel, call.specs)
    return _problem(variant, read_grid(grid), arguments(variant, call.leaves))


def estimate_cubin(
    cubin: bytes,
    problem: Problem,
    threads: int | None = None,
    dynamic_shared: int = 0,
    num_ctas: int = 1,
) -> Estimate:
    """The time in which any compiler's cubin solves `problem`, on the card of its target."""
    binary = read_cubin(cubin, threads, dynamic_shared)
    return timing.estimate(work.describe(binary, problem, num_ctas), CARDS[binary.sm])


def estimate_launch(
    kernel: AnyKernel | Dispatcher, grid: Sequence[int], args: Sequence[Any], arch: str
) -> Estimate:
    """Compile `kernel` for a target such as "sm_90", and estimate this launch of it."""
    kernel, args = resolve(kernel, args)
    call = read_arguments(kernel, args)
    variant, extents = variant_for(kernel, call.specs), read_grid(grid)
    options = variant.options(devices.read_arch(arch), extents)
    return estimate_variant(variant, options, extents, arguments(variant, call.leaves))[0]


def estimate_variant(
    variant: Variant, options: Options, grid: Grid | None, args: Sequence[Any]
) -> tuple[Estimate, Problem]:
    """`args` are as `arguments` gives them. With no grid, the first block stands for all."""
    program, card = variant.program(options), CARDS[options.sm]
    # The disassembler has dropped older targets, whose PTX is also valid for its oldest.
    target = program.target if options.sm >= OLDEST_READABLE else f"sm_{OLDEST_READABLE}"
    cubin = ptxas.assemble(program.ptx, target).cubin
    binary = replace(read_cubin(cubin, program.threads, program.shared_bytes), sm=options.sm)
    launched = problem = _problem(variant, grid, args) if grid else _guessed(variant, args)
    split = 1 if program.are_neighbours else program.split
    if program.is_persistent:
        resident = max(binary.blocks_per_sm, 1) * card.multiprocessors
        workers = launched_grid(program, (problem.blocks, 1, 1), resident)[0] // split
        launched = problem.shared_among(min(workers, problem.blocks))
    return timing.estimate(work.describe(binary, launched, split), card), problem


def _guessed(variant: Variant, args: Sequence[Any]) -> Problem:
    return _problem(variant, (1, 1, 1), args).until_all_is_written()


def read_cubin(cubin: bytes, threads: int | None = None, dynamic_shared: int = 0) -> sass.Binary:
    """`threads` defaults to the block size that the cubin requires."""
    return sass.read(cubin, ptxas.disassemble(cubin), threads, dynamic_shared)


def arguments(
    variant: Variant, leaves: Sequence[Leaf], readable: bool = True, stream: int | None = None
) -> list[Any]:
    """The leaves as `speed` takes them. What the kernel writes may hold anything meanwhile.

    With a `stream`, an array on a GPU is copied to the host if its values turn out to steer.
    """

    def argument(view: View, readable: bool) -> Argument:
        in_reach = not view.on_gpu or (stream is not None and not isinstance(view.owner, Ref))
        contents = functools.partial(_memory, view, stream or 0) if readable and in_reach else None
        return Argument(view.address, view.shape, view.strides, contents)

    found = []
    for i, leaf in enumerate(leaves):
        is_read = readable and i not in variant.written
        found += map_views([leaf], functools.partial(argument, readable=is_read))
    return found


def _memory(given: View, stream: int) -> Array:
    with staging.on_host(stream, [given], ()) as (moved,):
        (view,) = views_in(moved)
    size = view.dtype.itemsize
    flat = np.lib.stride_tricks.as_strided(
        view.numpy().view(f"u{size}"), (view.span // size,), (size,)
    )
    return flat.view(view.dtype.numpy)


@stack_room()
def _problem(variant: Variant, grid: Grid, args: Sequence[Any]) -> Problem:
    if 0 in grid:
        raise TileArgumentError("the grid is empty")
    return problems.describe(variant.optimised, grid, args)
