"""The bridge to torch: a wrapped kernel or an operation as a functional custom op with a gradient.

An op's schema is fixed, but arguments may nest, and a constant may be any object. So a callee has
one pair of ops, forward and backward, for each `Form` of its arguments.
"""

import abc
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from tilec.autodiff import TileGradientError
from tilec.interop import trees
from tilec.runtime import cache
from tilec.runtime.arrays import is_torch
from tilec.torch.forms import Form, fixed, split

NAMESPACE = "tilec"
_SAVED = "Tensor[] results", "int[] notes", "Tensor[] cotangents", "int[] wanted"


class Saved(NamedTuple):
    """The last operands of a backward op. The first two are from `Callee.keep`."""

    results: list[Any]
    notes: list[int]
    cotangents: list[Any]
    wanted: list[int]  # The numbers, among the tensors, of those whose gradients it gives.


class Callee(abc.ABC):
    """What ops compute. With `fake` tensors, its methods only allocate their results."""

    cotangents = slice(None)  # Those that `backward` needs.
    # Whether it is built in. Then its numbers are fixed in a graph, and its ops have the same names
    # in every process. torch.compile keeps graphs on disk under those names, and no text could
    # stand for a user's functions, so any other name is never used twice.
    is_built_in = False

    def __init__(self, name: str) -> None:
        self.name, self.ops = name, dict[Any, str]()  # By the key of their form.
        callees[name] = self

    def writes(self, form: Form) -> tuple[list[int], int]:
        """The leaves that it changes in place. If there are any, the number of its results."""
        return [], 0

    @abc.abstractmethod
    def forward(self, args: Any, fake: bool) -> list[Any]: ...

    @abc.abstractmethod
    def keep(self, args: Any, results: list[Any]) -> tuple[list[Any], list[int]]:
        """The results and the numbers that `backward` will need."""

    @abc.abstractmethod
    def backward(self, args: Any, fake: bool, saved: Saved) -> list[Any]: ...


callees: dict[str, Callee] = {}


def call(
    callee: str, args: tuple[Any, ...], convert: Callable[[Any], Any] = lambda leaf: leaf
) -> tuple[Any, ...]:
    """`torch.compile` traces this, and runs `_op_name` once, as a constant."""
    leaves: list[Any] = []
    structure = trees.flatten(args, leaves)
    kinds, operands = split([x.item() if isinstance(x, np.generic) else convert(x) for x in leaves])
    for x in operands:  # torch would silently give a custom op's results a tangent of zero.
        if is_torch(x) and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise TileGradientError("kernels have gradients in reverse mode, but not forward mode")
    found = getattr(torch.ops.tilec, _op_name(callee, structure, kinds)).default(*operands)
    return () if found is None else (found,) if isinstance(found, torch.Tensor) else tuple(found)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _op_name(name: str, structure: trees.Structure, kinds: tuple[Any, ...]) -> str:
    callee, form = callees[name], Form(structure, kinds)
    return callee.ops.get(form.key) or Operator(callee, form)._name


class Operator(torch.library.CustomOpDef):  # type: ignore[misc]
    """The forward op for one form, which torch keeps for good."""

    def __init__(self, callee: Callee, form: Form) -> None:
        self._callee, self._form = callee, form
        self._written, self._count = callee.writes(form)
        suffix = cache.digest(form) if callee.is_built_in else uuid.uuid4().hex
        name, forward = f"{callee.name}_{suffix[:12]}", functools.partial(self._forward, False)
        super().__init__(NAMESPACE, name, self._signature(), forward)
        self.register_kernel(None, forward)
        self.register_fake(functools.partial(self._forward, True))
        callee.ops[form.key] = name
        if self._written:
            return
        self.register_autograd(self._differentiate, setup_context=self._save)
        self._gradient = torch.library.custom_op(
            f"{NAMESPACE}::{name}_backward",
            functools.partial(self._backward, False),
            mutates_args=(),
            schema=self._signature(*_SAVED),
        )
        self._gradient.register_fake(functools.partial(self._backward, True))
        self._gradient.register_autograd(_refuse_second_derivative)

    def _signature(self, *extra: str) -> str:
        kinds = enumerate(self._form.kinds)
        marks = {i: f"(a{i}!)" for i in self._written}
        operands = [
            f"{kind}{marks.get(i, '')} arg{i}" for i, kind in kinds if isinstance(kind, str)
        ]
        # torch.compile takes no list from an op that writes.
        results = f"({', '.join(['Tensor'] * self._count)})" if marks else "Tensor[]"
        return f"({', '.join([*operands, *extra])}) -> {results}"

    def _args(self, operands: Sequence[Any]) -> Any:
        return self._form.args(list(map(fixed, operands)) if self._callee.is_built_in else operands)

    def _forward(self, fake: bool, *operands: Any) -> Any:
        found = self._callee.forward(self._args(operands), fake)
        if not self._written:
            return found
        return tuple(found) if len(found) > 1 else next(iter(found), None)

    def _backward(self, fake: bool, *operands: Any) -> list[Any]:
        saved = Saved(*operands[-len(_SAVED) :])
        return self._callee.backward(self._args(operands[: -len(_SAVED)]), fake, saved)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: list[Any]) -> None:
        ctx.numbers = [None if is_torch(x) else x for x in inputs]
        results, ctx.notes = self._callee.keep(self._args(inputs), output)
        ctx.save_for_backward(*filter(is_torch, inputs), *results)

    def _differentiate(self, ctx: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        tensors = iter(ctx.saved_tensors)
        operands = [next(tensors) if x is None else x for x in ctx.numbers]
        places = [place for place, x in enumerate(ctx.numbers) if x is None]
        wanted = [i for i, place in enumerate(places) if ctx.needs_input_grad[place]]
        saved = Saved(list(tensors), ctx.notes, cotangents[self._callee.cotangents], wanted)
        gradients = self._gradient(*operands, *saved)
        found = {places[i]: gradient for i, gradient in zip(wanted, gradients, strict=True)}
        return tuple(found.get(place) for place in range(len(operands)))


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise TileGradientError("kernels have gradients, but no second derivatives")
