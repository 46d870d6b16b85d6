"""Runs the stages in order, and settles the adjoint's parameters."""

from collections.abc import Collection
from dataclasses import dataclass

from tilec.autodiff.activity import Activity
from tilec.autodiff.chained_products import expand_row_sums
from tilec.autodiff.chains import Chains
from tilec.autodiff.claims import CLAIM, Claims, claiming_kernel, contested_arrays
from tilec.autodiff.errors import TileGradientError
from tilec.autodiff.expansion import expand_combiners, in_fixed_order
from tilec.autodiff.forwarding import forward_stores, move_writes_out_of_tests
from tilec.autodiff.halving import halve_loops
from tilec.autodiff.memory import Memory
from tilec.autodiff.products import narrow_products
from tilec.autodiff.reverse import Reverser
from tilec.autodiff.shadows import add_shadows, with_companions
from tilec.autodiff.sorting import expose_sorts
from tilec.autodiff.tapes import Tapes
from tilec.autodiff.telescoping import telescope
from tilec.autodiff.turns import in_turns
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.core import Kernel
from tilec.ir.dtypes import DType
from tilec.ir.passes import tidy
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.fold import fold
from tilec.ir.passes.scales import apply_scales
from tilec.ir.types import ArrayType, ListType, TileType

TAPE_BYTES = 512 * 1024


@dataclass(frozen=True)
class Adjoint:
    """`kernel` runs on the forward grid. It takes the forward arguments, which hold what they held
    before the forward launch, then a buffer for each entry of `buffers`, and then an array of
    claims for each of `contested`. A forward array that it writes for `recording` must be a copy.

    A buffer has its array's shape and strides. It starts as the gradient of the array's final
    contents, and for an array in `wrt` it ends as the gradient of its first contents.

    Claims have the same shape and strides, and start as zeros. `claiming` fills them first, on the
    forward grid. It takes the forward arguments, the claims, and those arrays' final contents.
    """

    kernel: Kernel
    buffers: dict[int, DType]  # By the position of the forward parameter, in rising order.
    contested: list[int]
    claiming: Kernel | None
    # If not None, `kernel` runs `in_turns`, with copies of the buffers at these positions. With no
    # positions, there must be only one worker.
    copied: list[int] | None


def adjoint(
    kernel: Kernel,
    wrt: Collection[int],
    grid_axes: Collection[int] = (0, 1, 2),
    tape_bytes: int = TAPE_BYTES,
    deterministic: bool = False,
) -> Adjoint:
    """Differentiate every float array that `kernel` writes, by the parameters at positions `wrt`.

    The grid may be longer than 1 only on `grid_axes`. A block keeps about `tape_bytes` of the
    values that one loop carries, and recomputes the rest. A `deterministic` adjoint gives the same
    bits for every order of warps and blocks.
    """
    _check_parameters(kernel, wrt)
    kernel = _prepare(kernel)
    contested = contested_arrays(kernel, grid_axes)
    kernel, recorded = forward_stores(kernel)
    kernel = tidy(kernel)
    outputs = Activity(kernel, wrt, recorded).outputs
    claimed = sorted(with_companions(kernel, contested & outputs))
    claiming = tidy(claiming_kernel(kernel, claimed, recorded)) if claimed else None

    if not recorded:  # A stand-in would repeat loads, and the record has each of those once.
        kernel = _with_stand_ins(kernel, wrt)
    kernel = expand_combiners(kernel, Activity(kernel, wrt, recorded))
    positions = sorted(with_companions(kernel, {*wrt, *outputs}))
    memory = Memory(kernel, wrt, grid_axes, deterministic)
    buffers = {i: memory.buffer_dtype(kernel.body.args[i]) for i in positions}
    added_to = with_companions(kernel, {*wrt, *outputs.intersection(recorded)})
    shared = [i for i in added_to if kernel.body.args[i] in memory.shared]
    copied = _copied(kernel, shared) if deterministic and shared else None

    count, groups = len(kernel.params), {"grad": buffers, "claims": dict.fromkeys(claimed, CLAIM)}
    kernel, (shadows, claims) = add_shadows(kernel, groups)
    memory = Memory(kernel, wrt, grid_axes, deterministic)
    activity, tapes = Activity(kernel, wrt, recorded), Tapes(tape_bytes)
    kernel = Reverser(activity, memory, shadows, Claims(kernel, claims), tapes).run(kernel)
    kernel = narrow_products(fold(eliminate_dead_code(kernel)))
    if deterministic:
        kernel = in_fixed_order(kernel)
    if copied is not None:
        kernel = in_turns(kernel, [count + positions.index(i) for i in copied])
    return Adjoint(expand_row_sums(tidy(kernel)), buffers, claimed, claiming, copied)


def reads_results(kernel: Kernel, grid_axes: Collection[int]) -> bool:
    """Whether an adjoint may have `claiming`, for which the forward results must be kept."""
    return bool(contested_arrays(_prepare(kernel), grid_axes))


def _prepare(kernel: Kernel) -> Kernel:
    return tidy(move_writes_out_of_tests(expose_sorts(apply_scales(kernel))))


def _copied(kernel: Kernel, shared: list[int]) -> list[int]:
    """All of `shared` if copies of each can be stacked and summed, and otherwise none."""
    arrays, values = Arrays(kernel), [kernel.body.args[i] for i in shared]
    stack = all(isinstance(x.type, ArrayType) and x.type.ndim for x in values)
    return sorted(shared) if stack and not any(map(arrays.is_written, values)) else []


def _with_stand_ins(kernel: Kernel, wrt: Collection[int]) -> Kernel:
    if (found := telescope(kernel, Activity(kernel, wrt, ()))) is not kernel:
        kernel = tidy(fold(found))
    found = halve_loops(kernel, lambda kernel: Chains(Activity(kernel, wrt, ())))
    return kernel if found is kernel else tidy(found)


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
