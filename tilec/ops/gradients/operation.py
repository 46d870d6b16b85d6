"""A call of an operation, apart from its arrays, in a form that a framework can keep."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilec.ops.plan import Builder, Planner
from tilec.ops.refs import Ref


@dataclass(frozen=True)
class Rule:
    """`backward(builder, wanted, grad, *inputs, *results, **options)` gives an entry for each
    input, which may be None unless `wanted` is true there. `grad` is that of the first result."""

    planner: Planner
    backward: Callable[..., Sequence[Ref | None]]
    keeps_results: bool  # If not, `backward` is given none.


RULES: dict[str, Rule] = {}  # By the planner's name. The module `rules` fills it.


@dataclass(frozen=True)
class Operation:
    """Frameworks see only the inputs that are present, and number them among themselves."""

    name: str
    present: tuple[bool, ...]
    options: tuple[tuple[str, Any], ...]

    @property
    def keeps_results(self) -> bool:
        return RULES[self.name].keeps_results

    @property
    def planner(self) -> Planner:
        return RULES[self.name].planner

    def with_gaps(self, given: Iterator[Any]) -> list[Any]:
        return [next(given) if present else None for present in self.present]


def plan_gradients(
    builder: Builder, grad: Ref, *saved: Ref, operation: Operation, wanted: tuple[int, ...]
) -> tuple[Ref, ...]:
    """`saved` has the inputs that are present, and then any results that the rule keeps."""
    given = iter(saved)
    numbers = operation.with_gaps(iter(range(len(saved))))
    flags, arrays = [i in wanted for i in numbers], [*operation.with_gaps(given), *given]
    found = RULES[operation.name].backward(builder, flags, grad, *arrays, **dict(operation.options))
    gradients = [x for x, flag in zip(found, flags, strict=True) if flag]
    assert None not in gradients
    return tuple(filter(None, gradients))
