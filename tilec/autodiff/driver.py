"""Runs the stages in order, and settles the adjoint's parameters."""

from collections.abc import Collection
from dataclasses import dataclass

from tilec.autodiff.activity import Activity
from tilec.autodiff.errors import TileGradientError
from tilec.autodiff.expansion import expand_combiners
from tilec.autodiff.forwarding import forward_stores, move_writes_out_of_tests
from tilec.autodiff.memory import Memory
from tilec.autodiff.reverse import reverse_kernel
from tilec.autodiff.shadows import add_shadows, with_companions
from tilec.autodiff.sorting import expose_sorts
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.core import Kernel
from tilec.ir.dtypes import DType
from tilec.ir.passes.cse import merge_common_ops
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.fold import fold
from tilec.ir.passes.hoist import hoist_invariants
from tilec.ir.types import ListType, TileType

TAPE_BYTES = 512 * 1024


@dataclass(frozen=True)
class Adjoint:
    """`kernel` runs on the forward grid. It takes the forward arguments, which hold what they held
    before the forward launch and are only read, and then a buffer for each entry of `buffers`.

    A buffer has its array's shape and strides. It starts as the gradient of the array's final
    contents, and for an array in `wrt` it ends as the gradient of its first contents.
    """

    kernel: Kernel
    buffers: dict[int, DType]  # By the position of the forward parameter, in rising order.


def adjoint(
    kernel: Kernel,
    wrt: Collection[int],
    grid_axes: Collection[int] = (0, 1, 2),
    tape_bytes: int = TAPE_BYTES,
) -> Adjoint:
    """Differentiate every float array that `kernel` writes, by the parameters at positions `wrt`.

    The grid may be longer than 1 only on `grid_axes`. A block keeps up to `tape_bytes` of the
    values that one loop carries, and recomputes the rest.
    """
    _check_parameters(kernel, wrt)
    kernel = _tidy(move_writes_out_of_tests(expose_sorts(kernel)))
    kernel = _tidy(forward_stores(kernel))
    kernel = expand_combiners(kernel, Activity(kernel, wrt))
    positions = with_companions(kernel, {*wrt, *Activity(kernel, wrt).outputs})
    memory = Memory(kernel, wrt, grid_axes)
    buffers = {i: memory.buffer_dtype(kernel.body.args[i]) for i in sorted(positions)}
    kernel, shadows = add_shadows(kernel, buffers)
    backward = reverse_kernel(
        kernel, Activity(kernel, wrt), Memory(kernel, wrt, grid_axes), shadows, tape_bytes
    )
    return Adjoint(_tidy(eliminate_dead_code(backward)), buffers)


def _tidy(kernel: Kernel) -> Kernel:
    return merge_common_ops(hoist_invariants(eliminate_dead_code(fold(kernel))))


def _check_parameters(kernel: Kernel, wrt: Collection[int]) -> None:
    arrays = Arrays(kernel)
    for i, (param, value) in enumerate(zip(kernel.params, kernel.body.args, strict=True)):
        type = value.type.element if isinstance(value.type, ListType) else value.type
        if i in wrt and (isinstance(type, TileType) or not type.dtype.is_float):
            raise TileGradientError(f"only float arrays have gradients, but {param.name} is {type}")
        shared = param.facts and (param.facts.alias_groups or param.facts.self_overlap)
        if shared and arrays.is_written(value):
            raise TileGradientError(
                f"cannot differentiate this launch: {param.name} is written, and shares memory",
                hint="pass a copy",
            )
