"""The two ways to call a kernel from JAX. Both make a task, and both have gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.interop import trees
from tilec.interop.options import (
    InputOutput,
    WrapperOptions,
    as_grid,
    check_kernel,
    takes_number,
    task_for,
)
from tilec.interop.tuning import Configurations
from tilec.jax import ffi, gradients
from tilec.runtime import TileArgumentError
from tilec.runtime.arguments import check_tuple
from tilec.tune import TunedKernel


def jax_kernel(
    kernel: SourceKernel | TunedKernel, num_outputs: int | None = None, **options: Any
) -> Callable[..., tuple[Any, ...]]:
    """Wrap a kernel as a function that takes its inputs and returns a tuple of its outputs.

    The outputs are the last `num_outputs` array parameters, by default one. The options are:

    - `launch_dims`: the grid, or a function of the call's arguments that gives it. Required.
    - `output_dims`, `output_dtypes`: by default those of the first array.
    - `output_argnames`: the outputs by name. `in_out_argnames`: arrays both passed and returned.
    - `zero_outputs=False` skips clearing the outputs, for a kernel that writes all of them.
    - `enable_backward=False` refuses gradients.
    - `backward`, `backward_launch_dims`: a hand-written kernel in place of the derived adjoint.

    A call of a kernel under `autotune` leaves out the tuned parameters. The functions among the
    options still receive them, in their places.
    """
    return _wrapper(WrapperOptions.read(kernel, num_outputs, **options))


@functools.lru_cache(maxsize=1024)  # `jit` knows a function by its identity.
def _wrapper(options: WrapperOptions) -> Callable[..., tuple[Any, ...]]:
    return _Wrapper(options)


class _Wrapper:
    def __init__(self, options: WrapperOptions) -> None:
        self._options, self.__signature__ = options, options.signature
        self.__name__ = self.__qualname__ = options.kernel.__name__
        self.__doc__ = options.kernel.__doc__
        self._configurations = Configurations(options, _is_array, ffi.Jax)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._options.reduce(jax_kernel)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        _check_numbers(self._options.kernel, bound.arguments)
        options, given = self._configurations.chosen(_as_jax(tuple(bound.arguments.values())))
        task, inputs = options.task(given, _is_array)
        return gradients.apply(task, inputs)


def cutile_call(grid: Sequence[int], kernel: SourceKernel, args: Sequence[Any]) -> Any:
    """Launch a kernel, and return an array for each `OutputPlaceholder` and `InputOutput`.

    One array is returned bare, and several as a tuple. A new array starts with no values.
    """
    check_kernel(kernel)
    check_tuple(args)
    _check_numbers(kernel, {p.name: x for p, x in zip(kernel.parameters, args, strict=False)})
    task, inputs = task_for(kernel, as_grid(grid), _as_jax(args), _is_array, False)
    found = gradients.apply(task, inputs)
    return found[0] if len(found) == 1 else found


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array)


def _as_jax(args: Any) -> Any:
    leaves: list[Any] = []
    structure = trees.flatten(args, leaves)
    return trees.unflatten(structure, map(_converted, leaves))


def _converted(leaf: Any) -> Any:
    if isinstance(leaf, InputOutput):
        return InputOutput(_converted(leaf.array))
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def _check_numbers(kernel: SourceKernel, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if _is_array(value) and not value.ndim and takes_number(kernel, name):
            raise TileArgumentError(
                f"argument '{name}' must be a Python number, but is a JAX array",
                hint="under jit, list it in static_argnames",
            )
