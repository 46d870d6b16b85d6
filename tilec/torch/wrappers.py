"""`torch_kernel`, whose result picks the custom op that fits the form of each call."""

import functools
import re
import uuid
from dataclasses import replace
from typing import Any

import torch

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.interop.options import WrapperOptions, takes_number
from tilec.interop.outputs import InputOutput, OutputPlaceholder
from tilec.interop.trees import leaves_of, unflatten
from tilec.interop.tuning import Configurations
from tilec.runtime import TileArgumentError, launching
from tilec.runtime.arrays import is_torch
from tilec.runtime.libraries import Torch, read_dtype, torch_dtype
from tilec.torch import operators
from tilec.torch.forms import NUMBER, TENSOR, Form
from tilec.tune import TunedKernel


def torch_kernel(
    kernel: SourceKernel | TunedKernel,
    num_outputs: int | None = None,
    *,
    in_place: bool = False,
    **options: Any,
) -> Any:
    """Wrap a kernel as a custom op of PyTorch, which has autograd and works under `torch.compile`.

    Args:
        kernel: A plain kernel, or one under `autotune`.
        num_outputs: How many tensors are returned, in-out ones included. The new ones are the last
            array parameters. By default it is 1, or as many as are named.
        in_place: Write each in-out tensor itself, and return it. The op then has no gradient. By
            default it is copied, and the copy is returned.
        **options: Those of `tilec.jax.jax_kernel`, of which `launch_dims` is required.

    Returns:
        An op that takes the kernel's inputs, and returns a tuple of its outputs.

    Example:
        ```python
        import torch

        @ct.kernel
        def square(x, out):
            ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 4) ** 2)

        f = ct.torch.torch_kernel(square, launch_dims=lambda x: ct.cdiv(len(x), 4))
        x = torch.arange(3.0, requires_grad=True)
        f(x)[0].sum().backward()
        assert x.grad.tolist() == [0, 2, 4]
        ```
    """
    read = WrapperOptions.read(kernel, num_outputs, **options)
    if in_place and (not read.in_outs or read.backward):
        raise TileArgumentError("in_place needs in_out_argnames, and has no backward kernel")
    return _wrapper(read, bool(in_place))


@functools.cache  # torch keeps every op for good.
def _wrapper(options: WrapperOptions, in_place: bool) -> Any:
    return KernelOp(options, in_place)


class KernelOp(operators.Operator):
    """As an op, it takes a number for each parameter annotated as one, and tensors otherwise."""

    def __init__(self, options: WrapperOptions, in_place: bool) -> None:
        parameters = options.signature.parameters
        kinds = tuple(NUMBER if takes_number(options.kernel, x) else TENSOR for x in parameters)
        callee = (_InPlace if in_place else _Callee)(options)
        super().__init__(callee, Form((tuple, *(None for _ in kinds)), kinds))
        self.options, self.name, self.parameters = options, callee.name, tuple(parameters)
        names = (p.name for p in options.kernel.parameters)
        returned = [x for x in names if x in options.outputs + options.in_outs]
        # Where each argument that is written in place stands among the results, and in a call.
        self.updated = tuple(
            (i, self.parameters.index(x))
            for i, x in enumerate(returned)
            if in_place and x in options.in_outs
        )
        self.defaults = {x: p.default for x, p in parameters.items() if p.default is not p.empty}

    def __reduce__(self) -> tuple[Any, ...]:
        return self.options.reduce(functools.partial(torch_kernel, in_place=bool(self.updated)))

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`torch.compile` traces this."""
        rest, named = self.parameters[len(args) :], {**self.defaults, **kwargs}
        fits = all(x in named for x in rest) and all(x in rest for x in kwargs)
        if not fits or len(args) > len(self.parameters):
            raise TypeError(f"this op takes the arguments ({', '.join(self.parameters)})")
        args = (*args, *[named[x] for x in rest])
        found = list(operators.call(self.name, args, _bytes))
        for place, source in self.updated:
            found.insert(place, args[source])
        return tuple(found)


def _bytes(leaf: Any) -> Any:
    """torch cannot copy or convert packed floats, and a kernel takes them as bytes anyway."""
    is_packed = isinstance(leaf, torch.Tensor) and leaf.dtype is torch.float4_e2m1fn_x2
    return leaf.view(torch.uint8) if is_packed else leaf


class _Callee(operators.Callee):
    """Its notes are the kernel's revision and both grids, as the forward call had them.

    A compiled graph has none, and works them out on every run.
    """

    def __init__(self, options: WrapperOptions) -> None:
        plain = re.sub("[^0-9A-Za-z]", "_", options.kernel.__name__)
        super().__init__(f"{plain}_{uuid.uuid4().hex[:8]}")
        self.configurations = Configurations(options, is_torch, Torch)

    def forward(self, args: Any, fake: bool) -> list[Any]:
        if fake:
            device = Torch(leaves_of(args, is_torch)).device
            options, args = self.configurations.first(args)
            return [
                torch.empty(x.shape, dtype=torch_dtype(read_dtype(x.dtype)), device=device)
                for x in options.results(args, is_torch)
            ]
        options, args = self.configurations.chosen(args)
        task, inputs = options.task(args, is_torch)
        return task.forward(Torch(inputs), inputs)

    def keep(self, args: Any, results: list[Any]) -> tuple[list[Any], list[int]]:
        # torch 2.10 does not call it compiling while it traces the gradient.
        if torch.compiler.is_compiling() or torch._guards.TracingContext.try_get():
            return results, []
        options, args = self.configurations.latest(args)
        grids = [n for grid in options.grids(args) for n in grid]
        notes = [options.kernel.watch.revision(), *grids]
        if options.backward or type(results[0]) is not torch.Tensor:
            return results, notes
        task, _ = options.settled(results, grids).task(args, is_torch)
        # Copies, as the caller is free to change the results in place.
        return [x.detach().clone() for x in results] if task.keeps_results else [], notes

    def backward(self, args: Any, fake: bool, saved: operators.Saved) -> list[Any]:
        if fake:
            inputs = leaves_of(args, is_torch)
            return [inputs[i].new_empty(inputs[i].shape) for i in saved.wanted]
        options, args = self.configurations.chosen(args)
        task, inputs = options.settled(saved.cotangents, saved.notes[1:]).task(args, is_torch)
        library, revision = Torch(inputs), saved.notes[0] if saved.notes else None
        task = replace(task, revision=revision, deterministic=library.is_deterministic())
        return task.backward(library, inputs, saved.results, saved.cotangents, saved.wanted)


class _InPlace(_Callee):
    """It writes its in-out tensors, whatever their strides, and gives only the new outputs."""

    def writes(self, form: Form) -> tuple[list[int], int]:
        options = self.configurations.options
        places = unflatten(form.structure, iter(range(len(form.kinds))))
        named = dict(zip(options.signature.parameters, places, strict=True))
        for name in options.in_outs:
            if not isinstance(named[name], int) or form.kinds[named[name]] != TENSOR:
                raise TileArgumentError(f"argument '{name}' is in-out, so it must be an array")
        return [named[name] for name in options.in_outs], len(options.outputs)

    def forward(self, args: Any, fake: bool) -> list[Any]:
        device = Torch(leaves_of(args, is_torch)).device
        options, args = (self.configurations.first if fake else self.configurations.chosen)(args)
        given, new = options.marked(args, is_torch), []
        make = torch.zeros if options.zero_outputs else torch.empty
        for i, x in enumerate(given):
            if isinstance(x, OutputPlaceholder):
                new.append(make(x.shape, dtype=torch_dtype(read_dtype(x.dtype)), device=device))
                given[i] = new[-1]
            elif isinstance(x, InputOutput):
                given[i] = x.array
        if not fake:
            step = options.task(args, is_torch)[0].step  # This refuses a write to any other input.
            launching.launch(None, step.grid, options.kernel, tuple(given))
        return new
