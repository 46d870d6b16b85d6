"""A wrapper's options as one frozen, normalised record, which turns arguments into a task."""

import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.interop import trees
from tilec.interop.outputs import (
    InputOutput,
    OutputPlaceholder,
    Shape,
    as_shape,
    is_output,
    task_for,
)
from tilec.interop.tasks import Task
from tilec.ir.dtypes import DType
from tilec.runtime import TileArgumentError
from tilec.runtime.arguments import refuse_tuned
from tilec.runtime.libraries import read_dtype
from tilec.runtime.parameters import read_grid
from tilec.tune import TunedKernel


def as_grid(given: Any) -> Shape:
    return read_grid((given,) if isinstance(given, numbers.Integral) else given)


def check_kernel(kernel: Any) -> None:
    refuse_tuned(kernel)
    if not isinstance(kernel, SourceKernel):
        hint = "decorate the function with @tilec.kernel"
        raise TileArgumentError(f"{kernel!r} is not a kernel", hint=hint)


def takes_number(kernel: SourceKernel, name: str) -> bool:
    """Whether a parameter's annotation or default says that it is no array."""
    return any(p.is_number for p in kernel.parameters if p.name == name)


def as_names(given: Any) -> list[Any]:
    """One name or several, as a list. The caller refuses whatever names nothing."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _names(kernel: SourceKernel, given: str | Sequence[str] | None, option: str) -> list[str]:
    names = [] if given is None else as_names(given)
    for name in names:
        if name not in (p.name for p in kernel.parameters) or takes_number(kernel, name):
            problem = f"is not an array parameter of kernel {kernel.__name__}"
            raise TileArgumentError(f"{option} has {name!r}, which {problem}")
    return names


def _new_outputs(
    kernel: SourceKernel,
    count: int | None,
    named: list[str] | None,
    in_outs: list[str],
    tuned: Sequence[str],
) -> list[str]:
    arrays = [p for p in kernel.parameters if not (p.is_number or p.name in (*in_outs, *tuned))]
    free = [p.name for p in arrays if named or not p.is_optional]
    if named is not None:
        new = [name for name in free if name in named]
        low = high = len(new) + len(in_outs)
    else:
        low, high = max(len(in_outs), 1), len(in_outs) + len(free)
    total = low if count is None else count
    if type(total) is not int or not max(low, 1) <= total <= high:
        raise TileArgumentError(
            f"num_outputs is {total!r}, but kernel {kernel.__name__} can have from "
            f"{max(low, 1)} to {high} outputs with these options, in-out arrays included"
        )
    return new if named is not None else free[len(free) + len(in_outs) - total :]


def _by_output(given: Any, names: Sequence[str], option: str, several: bool) -> tuple[Any, ...]:
    """One entry for each new output, from one for all, a sequence, or a mapping by name."""
    if isinstance(given, Mapping):
        if unknown := set(given) - set(names):
            raise TileArgumentError(f"{option} names {min(unknown)!r}, but the outputs are {names}")
        return tuple(given.get(name) for name in names)
    if several and len(given) != len(names):
        raise TileArgumentError(f"{option} has {len(given)} entries for the outputs {names}")
    return tuple(given) if several else (given,) * len(names)


def _shapes(given: Any, names: Sequence[str]) -> tuple[Shape | None, ...]:
    several = isinstance(given, Sequence) and any(isinstance(x, Sequence) for x in given)
    entries = _by_output(given, names, "output_dims", several)
    return tuple(None if x is None else as_shape(x, "output_dims") for x in entries)


@dataclass(frozen=True)
class WrapperOptions:
    kernel: SourceKernel
    outputs: tuple[str, ...]  # The parameters that a call leaves out.
    in_outs: tuple[str, ...]
    grid: Shape | Callable[..., Any]
    shapes: tuple[Shape | None, ...] | Callable[..., Any]
    dtypes: tuple[DType | None, ...]
    zero_outputs: bool
    enable_backward: bool
    backward: SourceKernel | None
    backward_grid: Shape | Callable[..., Any] | None
    tuned: TunedKernel | None  # Then see `tuning`, which makes the options of each call.

    @classmethod
    def read(
        cls,
        kernel: SourceKernel | TunedKernel,
        num_outputs: int | None = None,
        *,
        launch_dims: Any,
        output_dims: Any = None,
        output_dtypes: Any = None,
        output_argnames: str | Sequence[str] | None = None,
        in_out_argnames: str | Sequence[str] | None = None,
        zero_outputs: bool = True,
        enable_backward: bool = True,
        backward: SourceKernel | None = None,
        backward_launch_dims: Any = None,
    ) -> Self:
        tuned = None
        if isinstance(kernel, TunedKernel):
            tuned, kernel = kernel, kernel.kernel
        check_kernel(kernel)
        if backward is not None:
            check_kernel(backward)
        elif backward_launch_dims is not None:
            raise TileArgumentError("backward_launch_dims is only for a backward= kernel")
        in_outs = sorted(set(_names(kernel, in_out_argnames, "in_out_argnames")))
        named = _names(kernel, output_argnames, "output_argnames") or None
        chosen = tuned.tuned_names if tuned else ()
        outputs = tuple(_new_outputs(kernel, num_outputs, named, in_outs, chosen))
        several = isinstance(output_dtypes, tuple | list)
        types = _by_output(output_dtypes, outputs, "output_dtypes", several)

        def grid(given: Any) -> Any:
            return given if callable(given) else as_grid(given)

        return cls(
            kernel,
            outputs,
            tuple(in_outs),
            grid(launch_dims),
            output_dims if callable(output_dims) else _shapes(output_dims, outputs),
            tuple(None if dtype is None else read_dtype(dtype) for dtype in types),
            bool(zero_outputs),
            bool(enable_backward),
            backward,
            None if backward_launch_dims is None else grid(backward_launch_dims),
            tuned,
        )

    def reduce(self, wrap: Callable[..., Any]) -> tuple[Any, ...]:
        """How to copy or pickle a wrapper: as a public call, which later releases will accept."""

        def by_name(values: Any) -> Any:
            return values if callable(values) else dict(zip(self.outputs, values, strict=True))

        options = {
            "launch_dims": self.grid,
            "output_dims": by_name(self.shapes),
            "output_dtypes": by_name([dtype and dtype.numpy for dtype in self.dtypes]),
            "output_argnames": self.outputs,
            "in_out_argnames": self.in_outs,
            "zero_outputs": self.zero_outputs,
            "enable_backward": self.enable_backward,
            "backward": self.backward,
            "backward_launch_dims": self.backward_grid,
        }
        # As an argument, the call is copied deeply, so a module's method follows the module.
        return operator.call, (functools.partial(wrap, self.tuned or self.kernel, **options),)

    @property
    def signature(self) -> inspect.Signature:
        """The kernel's, without the new outputs and the tuned parameters."""
        parameters = inspect.signature(self.kernel._pyfunc).parameters.values()
        left_out = *self.outputs, *(self.tuned.tuned_names if self.tuned else ())
        return inspect.Signature([p for p in parameters if p.name not in left_out])

    def marked(self, args: Sequence[Any], is_array: Callable[[Any], bool]) -> list[Any]:
        """All the kernel's arguments, with the outputs marked as for `task_for`."""
        arrays = trees.leaves_of(args, is_array)
        shapes = _shapes(self.shapes(*args), self.outputs) if callable(self.shapes) else self.shapes
        if not arrays and any(x is None for x in (*shapes, *self.dtypes)):
            types = map(type, trees.leaves_of(args))
            kinds = ", ".join(f"{kind.__module__}.{kind.__name__}" for kind in types)
            raise TileArgumentError(
                "with no input array, give output_dims and output_dtypes",
                hint=f"none of these is an array of this framework: {kinds}" if kinds else None,
            )
        new = {
            name: OutputPlaceholder(
                arrays[0].shape if shape is None else shape, dtype or arrays[0].dtype
            )
            for name, shape, dtype in zip(self.outputs, shapes, self.dtypes, strict=True)
        }
        given = iter(args)
        named = {p.name: new.get(p.name) or next(given) for p in self.kernel.parameters}
        for name in self.in_outs:
            if not is_array(named[name]):
                raise TileArgumentError(f"argument '{name}' is in-out, so it must be an array")
            named[name] = InputOutput(named[name])
        return list(named.values())

    def grids(self, args: Sequence[Any]) -> tuple[Shape, Shape]:
        """The forward grid, and that of a hand-written backward kernel."""

        def grid(option: Any) -> Any:
            return as_grid(option(*args)) if callable(option) else option

        forward = grid(self.grid)
        return forward, grid(self.backward_grid or forward)

    def settled(self, results: Sequence[Any], grids: Sequence[int]) -> Self:
        """With the values that functions gave for one call, as they may not give them again.

        `results` have the shapes of that call's. `grids` has both grids' extents, or none.
        """
        names = [p.name for p in self.kernel.parameters if p.name in self.outputs + self.in_outs]
        shapes = tuple(tuple(results[names.index(name)].shape) for name in self.outputs)
        if not grids:
            return replace(self, shapes=shapes)
        return replace(self, shapes=shapes, grid=tuple(grids[:3]), backward_grid=tuple(grids[3:]))

    def results(self, args: Sequence[Any], is_array: Callable[[Any], bool]) -> list[Any]:
        """For each result, something with its shape and dtype. Extents may be symbolic."""
        marked = filter(is_output, self.marked(args, is_array))
        return [x.array if isinstance(x, InputOutput) else x for x in marked]

    def task(self, args: Sequence[Any], is_array: Callable[[Any], bool]) -> tuple[Task, list[Any]]:
        """The task for one argument for each parameter of `signature`, and its input arrays."""
        marked, (forward, backward) = self.marked(args, is_array), self.grids(args)
        by_hand = (self.backward, backward) if self.backward else None
        settings = self.zero_outputs, self.enable_backward, by_hand
        return task_for(self.kernel, forward, marked, is_array, *settings)
