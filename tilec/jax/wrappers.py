"""The two ways to call a kernel from JAX. Both make a task, and both have gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.interop import trees
from tilec.interop.options import WrapperOptions, as_grid, check_kernel, takes_number
from tilec.interop.outputs import InputOutput, task_for
from tilec.interop.tuning import Configurations
from tilec.jax import ffi, gradients
from tilec.runtime import TileArgumentError
from tilec.runtime.arguments import check_tuple
from tilec.tune import TunedKernel


def jax_kernel(
    kernel: SourceKernel | TunedKernel, num_outputs: int | None = None, **options: Any
) -> Callable[..., tuple[Any, ...]]:
    """Wrap a kernel as a JAX function, which works under `jit`, `grad`, `vmap` and `shard_map`.

    Args:
        kernel: A plain kernel, or one under `autotune`. A call leaves out the tuned parameters, but
            the functions among the options still receive them, in their places.
        num_outputs: How many arrays are returned, in-out ones included. The new ones are the last
            array parameters. By default it is 1, or as many as are named.
        **options: `launch_dims` is required: the grid, or a function of the call's arguments that
            gives it. `output_dims` and `output_dtypes` are by default those of the first array.
            `output_argnames` names the outputs, and `in_out_argnames` the arrays that are both
            passed and returned. `zero_outputs=False` skips clearing the outputs, for a kernel that
            writes all of them. `enable_backward=False` refuses gradients. `backward` and
            `backward_launch_dims` give a kernel of your own in place of the derived adjoint.

    Returns:
        A function that takes the kernel's inputs, and returns a tuple of its outputs. Scalars and
        constants must be Python values.

    Example:
        ```python
        @ct.kernel
        def square(x, out):
            ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 4) ** 2)

        f = ct.jax.jax_kernel(square, launch_dims=lambda x: ct.cdiv(len(x), 4))
        (y,) = f(np.arange(3, dtype=np.float32))
        assert y.tolist() == [0, 1, 4]
        ```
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
    """Launch a kernel from JAX, with the outputs marked among its arguments. It has gradients.

    Args:
        grid: Up to three extents.
        kernel: A plain kernel.
        args: A tuple as for `launch`, in which each array that the kernel writes is an
            `OutputPlaceholder` or an `InputOutput`.

    Returns:
        An array for each of those: one bare, or several as a tuple.

    Example:
        ```python
        @ct.kernel
        def square(x, out):
            ct.store(out, 0, ct.load(x, 0, 4) ** 2)

        x = np.arange(3, dtype=np.float32)
        y = ct.jax.cutile_call((1,), square, (x, ct.jax.OutputPlaceholder(x.shape, x.dtype)))
        assert y.tolist() == [0, 1, 4]
        ```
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
