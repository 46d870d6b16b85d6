"""The marks that say which arguments of a call are outputs, and the task for such a call."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.interop import trees
from tilec.interop.tasks import Task
from tilec.runtime import TileArgumentError
from tilec.runtime.libraries import read_dtype
from tilec.runtime.refs import Ref

Shape = tuple[int, ...]


class OutputPlaceholder:
    """Among the arguments of `cutile_call`, a new array for the kernel to fill.

    It starts with no values, so the kernel must write every element that is used.

    Args:
        shape: Its extents.
        dtype: Its dtype.

    Example:
        ```python
        @ct.kernel
        def fill(out):
            ct.store(out, 0, ct.ones(2, out.dtype))

        out = ct.jax.cutile_call((1,), fill, (ct.jax.OutputPlaceholder((2,), np.float32),))
        assert out.tolist() == [1, 1]
        ```
    """

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype = as_shape(shape, "OutputPlaceholder"), dtype


class InputOutput:
    """Among the arguments of `cutile_call`, an array that the kernel updates.

    Args:
        array: Its first values. The array itself stays as it is, and the updated one is returned.

    Example:
        ```python
        @ct.kernel
        def mark(x):
            ct.store(x, 0, 7)

        out = ct.jax.cutile_call((1,), mark, (ct.jax.InputOutput(np.zeros(2, np.int32)),))
        assert out.tolist() == [7, 0]
        ```
    """

    def __init__(self, array: Any) -> None:
        self.array = array


def _is_extent(n: Any) -> bool:
    if isinstance(n, numbers.Integral):
        return int(n) >= 0
    # A symbolic extent has `__index__` too, and must not be asked for its value.
    return hasattr(n, "__index__") and not getattr(n, "ndim", 0)


def as_shape(given: Any, option: str) -> Shape:
    """One extent or several."""
    shape = tuple(given) if isinstance(given, Sequence) else (given,)
    if not all(map(_is_extent, shape)):
        raise TileArgumentError(f"{option} must give shapes, not {given!r}")
    return shape


def is_output(leaf: Any) -> bool:
    return isinstance(leaf, OutputPlaceholder | InputOutput)


def task_for(
    kernel: SourceKernel,
    grid: Shape,
    args: Sequence[Any],
    is_array: Callable[[Any], bool],
    *settings: Any,
) -> tuple[Task, list[Any]]:
    """The task for arguments among which the outputs are marked, and its input arrays."""
    leaves: list[Any] = []
    structure = trees.flatten(tuple(args), leaves)
    outputs = [i for i, x in enumerate(leaves) if is_output(x)]
    if not outputs:
        hint = "pass an OutputPlaceholder or an InputOutput"
        raise TileArgumentError(f"this call of {kernel.__name__} has no output", hint=hint)
    if any(isinstance(x, InputOutput) and not is_array(x.array) for x in leaves):
        raise TileArgumentError("InputOutput takes an array")
    leaves = [x.array if isinstance(x, InputOutput) else x for x in leaves]
    inputs = {i: x for i, x in enumerate(leaves) if is_array(x)}
    for number, i in enumerate([*inputs, *(i for i in outputs if i not in inputs)]):
        leaves[i] = Ref.dense(number, read_dtype(leaves[i].dtype), leaves[i].shape)
    results = tuple(leaves[i].buffer for i in outputs)
    task = Task(kernel, grid, structure, tuple(leaves), len(inputs), results, *settings)
    return task, list(inputs.values())
