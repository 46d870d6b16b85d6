"""`torch_kernel`, whose result picks the custom op that fits the form of each call."""

import functools
import re
import uuid
from dataclasses import replace
from typing import Any

import torch

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.interop.options import WrapperOptions, takes_number
from tilec.interop.trees import leaves_of
from tilec.interop.tuning import Configurations
from tilec.runtime.arrays import is_torch
from tilec.runtime.libraries import Torch, read_dtype, torch_dtype
from tilec.torch import operators
from tilec.torch.forms import NUMBER, TENSOR, Form
from tilec.tune import TunedKernel


def torch_kernel(
    kernel: SourceKernel | TunedKernel, num_outputs: int | None = None, **options: Any
) -> Any:
    """Wrap a kernel as a custom op that takes its inputs and returns a tuple of its outputs.

    The options are those of `tilec.jax.jax_kernel`. No argument is ever written: an in-out array
    is copied, and the copy is returned.
    """
    return _wrapper(WrapperOptions.read(kernel, num_outputs, **options))


@functools.cache  # torch keeps every op for good.
def _wrapper(options: WrapperOptions) -> Any:
    return KernelOp(options)


class KernelOp(operators.Operator):
    """As an op, it takes a number for each parameter annotated as one, and tensors otherwise."""

    def __init__(self, options: WrapperOptions) -> None:
        parameters = options.signature.parameters
        kinds = tuple(NUMBER if takes_number(options.kernel, x) else TENSOR for x in parameters)
        super().__init__(callee := _Callee(options), Form((tuple, *(None for _ in kinds)), kinds))
        self.options, self.name, self.parameters = options, callee.name, tuple(parameters)
        self.defaults = {x: p.default for x, p in parameters.items() if p.default is not p.empty}

    def __reduce__(self) -> tuple[Any, ...]:
        return self.options.reduce(torch_kernel)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`torch.compile` traces this."""
        rest, named = self.parameters[len(args) :], {**self.defaults, **kwargs}
        fits = all(x in named for x in rest) and all(x in rest for x in kwargs)
        if not fits or len(args) > len(self.parameters):
            raise TypeError(f"this op takes the arguments ({', '.join(self.parameters)})")
        return operators.call(self.name, (*args, *[named[x] for x in rest]), _bytes)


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
