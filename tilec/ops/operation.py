"""A call of an operation, apart from its arrays, as a function that a framework can keep.

Its gradient is one more plan, of dedicated kernels.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from sys import modules
from typing import Any

from tilec.autodiff import TileGradientError
from tilec.ops import execute, tuner
from tilec.ops.plan import Builder, Keywords, Planner
from tilec.runtime.cuda.reruns import repeat
from tilec.runtime.libraries import ArrayLibrary, Torch, are_tensors, is_watched
from tilec.runtime.refs import Ref


@dataclass(frozen=True)
class Rule:
    """`backward(builder, wanted, *grads, *inputs, *results, **options)` gives a gradient for each
    input, which may be None unless `wanted` is true there, or if the input has none.
    """

    planner: Planner
    backward: Callable[..., Sequence[Ref | None]]
    keeps_results: bool = False  # If not, `backward` is given none.
    returned: int = 1  # So many of the planner's results are the user's, and have `grads`.

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the planner's arrays. A call may leave out the last ones."""
        code = self.planner.__code__
        return code.co_varnames[1 : code.co_argcount]


RULES: dict[str, Rule] = {}  # By the name that profilers show. The module `gradients` fills it.


@dataclass(frozen=True)
class Operation:
    """Frameworks see only the inputs that are present, and number them among themselves."""

    name: str
    present: tuple[bool, ...]
    options: Keywords

    @staticmethod
    def of(name: str, arrays: Sequence[Any], options: Keywords) -> tuple[Operation, list[Any]]:
        """The operation, and its inputs."""
        present = tuple(x is not None for x in arrays)
        return Operation(name, present, options), [x for x in arrays if x is not None]

    @property
    def planner_name(self) -> str:
        return RULES[self.name].planner.__name__

    @property
    def keeps_results(self) -> bool:
        return RULES[self.name].keeps_results

    def with_gaps(self, given: Iterator[Any]) -> list[Any]:
        return [next(given) if present else None for present in self.present]

    def forward(self, library: ArrayLibrary, inputs: Sequence[Any]) -> list[Any]:
        arrays = self.with_gaps(iter(inputs))
        return execute.run(library, RULES[self.name].planner, arrays, self.options)

    def backward(
        self,
        library: ArrayLibrary,
        inputs: Sequence[Any],
        results: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Sequence[int],
    ) -> list[Any]:
        options = ("operation", self), ("wanted", tuple(wanted))
        arrays = *cotangents[: RULES[self.name].returned], *inputs, *results
        return execute.run(library, plan_gradients, arrays, options)


def plan_gradients(
    builder: Builder, *arrays: Ref, operation: Operation, wanted: tuple[int, ...]
) -> tuple[Ref, ...]:
    """`arrays` has the grads, the inputs that are present, and any results that the rule keeps."""
    rule = RULES[operation.name]
    given = iter(arrays[rule.returned :])
    absent = [None] * len(rule.inputs[len(operation.present) :])
    flags = [i in wanted for i in operation.with_gaps(itertools.count()) + absent]
    saved = *arrays[: rule.returned], *operation.with_gaps(given), *absent, *given
    found = rule.backward(builder, flags, *saved, **dict(operation.options))
    for name, gradient, flag in zip(rule.inputs, found, flags, strict=True):
        if flag and gradient is None:
            hint = "detach it, or pass it through jax.lax.stop_gradient"
            raise TileGradientError(f"{operation.name} has no gradient for {name}", hint=hint)
    return tuple(x for x, flag in zip(found, flags, strict=True) if flag and x)


def apply(name: str, arrays: Sequence[Any], **given: Any) -> Any:
    """The operation's result, or a tuple of several, as arrays of the same library with gradients.

    The call goes through its framework if that must see it: to trace it, or to differentiate it.
    """
    rule, options = RULES[name], tuple(given.items())
    only_first = rule.returned == 1
    if are_tensors(arrays):
        torch = modules["torch"]
        is_seen = is_watched(arrays) or torch.autograd.profiler._is_profiler_enabled
        if is_seen or torch._C._is_any_autocast_enabled():
            from tilec.ops import in_torch

            found = in_torch.apply(name, arrays, options)
        # `run` would begin with the same test, after calls that a warm operation cannot spare.
        elif tuner.is_on() or not (
            found := repeat((rule.planner, options, only_first), arrays) or ()
        ):
            found = execute.run(Torch(arrays), rule.planner, arrays, options, only_first)
    elif (library := execute.library_of(arrays)).name == "JAX":
        from tilec.jax import gradients

        with modules["jax"].named_scope(f"tilec::{name}"):
            found = gradients.apply(*Operation.of(name, arrays, options))
    else:
        found = execute.run(library, rule.planner, arrays, options, only_first)
    return found[0] if only_first else tuple(found[: rule.returned])
