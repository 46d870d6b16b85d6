"""Operations on tensors where autocast, autograd, a tracer or the profiler has a say."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from tilec.ops import execute
from tilec.ops.autocast import autocast
from tilec.ops.operation import RULES, Operation
from tilec.ops.plan import Keywords
from tilec.runtime.libraries import Torch, is_watched
from tilec.runtime.sequence import LaunchSequence
from tilec.torch import operators


def apply(name: str, arrays: Sequence[Any], options: Keywords) -> Sequence[Any]:
    arrays, options = autocast(name, arrays, options)
    if is_watched(arrays):
        return operators.call(name, (tuple(arrays), options))
    rule, is_profiled = RULES[name], torch.autograd.profiler._is_profiler_enabled
    with torch.profiler.record_function(f"tilec::{name}") if is_profiled else nullcontext():
        return execute.run(Torch(arrays), rule.planner, arrays, options, rule.returned == 1)


class _Fake(Torch):
    """Plans as for real tensors, and then only allocates the outputs."""

    def accept(self, array: Any) -> Any:
        return array

    def in_memory(self, arrays: Sequence[Any]) -> None:
        return None

    @staticmethod
    def repeat(purpose: Hashable, given: Sequence[Any]) -> None:
        return None

    def run(self, sequence: LaunchSequence, *_: Any, **__: Any) -> list[Any]:
        return list(map(self.empty, sequence.outputs))


class _Callee(operators.Callee):
    """Its arguments are the arrays and the options."""

    is_built_in = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.cotangents = slice(RULES[name].returned)

    def forward(self, args: Any, fake: bool) -> list[Any]:
        operation, inputs = Operation.of(self.name, *args)
        return operation.forward((_Fake if fake else Torch)(inputs), inputs)

    def keep(self, args: Any, results: list[Any]) -> tuple[list[Any], list[int]]:
        return results if RULES[self.name].keeps_results else [], []

    def backward(self, args: Any, fake: bool, saved: operators.Saved) -> list[Any]:
        operation, inputs = Operation.of(self.name, *args)
        library = (_Fake if fake else Torch)(inputs)
        return operation.backward(library, inputs, saved.results, saved.cotangents, saved.wanted)


for _name in RULES:
    _Callee(_name)
