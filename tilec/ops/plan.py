"""An operation as plain data: which buffers to allocate, and which kernels to launch on them.

A *planner* is a pure function `planner(builder, *inputs, **options)` that checks its inputs, which
are `Ref`s or None, and returns a tuple of new arrays from `builder.empty`. It sees no memory, so
it serves tracers and fake tensors as well as real arrays. Every plan keeps these promises:

- Inputs are only read. No other buffer is read before it is written, so none needs zeroing.
- Each output is a whole, gapless buffer, and is row-major if every input is.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, TypeVar

import tilec as ct
from tilec.codegen.target import CARDS, Card, Target
from tilec.ir.dtypes import DType
from tilec.runtime.refs import Ref, dense_strides
from tilec.runtime.sequence import Launch, LaunchSequence, refs_in

T = TypeVar("T")
Planner = Callable[..., tuple[Ref, ...]]
Keywords = tuple[tuple[str, Any], ...]  # A planner's keyword arguments, which must be hashable.
Check = tuple[Callable[..., None], tuple[int | None, ...]]  # With the buffers that it reads.
MOST_TUNED = 6  # The candidates of one choice that a search tries.


@dataclass(frozen=True)
class GpuModel:
    """What planners know of the device. Tuning results are kept under its name."""

    name: str
    sm: int
    multiprocessors: int
    opt_level: int = 3

    def has(self, feature: str) -> bool:
        return Target(self.sm, self.opt_level).has(feature)

    @functools.cached_property
    def card(self) -> Card:
        """The card that stands for its target, with this one's number of SMs."""
        return replace(CARDS[self.sm], multiprocessors=self.multiprocessors)


class Builder:
    """Collects a plan. `choice` names the tile sizes to prefer, out of those in `choices`."""

    def __init__(self, call: "OpCall", choice: str | None = None, only_first: bool = False) -> None:
        self.target, self.deterministic, self._choice = call.target, call.deterministic, choice
        self.only_first = only_first  # Whether a planner may leave out its other results.
        self.inputs = sum(x is not None for x in call.inputs)
        self.allocations: list[Ref] = []
        self.launches: list[Launch] = []
        self.choices: dict[str, None] = {}
        self.checks: list[Check] = []

    def empty(self, shape: Sequence[int], dtype: DType, order: Iterable[int] | None = None) -> Ref:
        """A new buffer. `order` lists its axes from the slowest in memory to the fastest."""
        number = self.inputs + len(self.allocations)
        self.allocations.append(Ref(number, dtype, tuple(shape), dense_strides(shape, order)))
        return self.allocations[-1]

    def launch(self, kernel: Any, blocks: int | tuple[int, ...], *args: Any) -> None:
        self._add(kernel, blocks, args, starts_early=False)

    def follow(self, kernel: Any, blocks: int | tuple[int, ...], *args: Any) -> None:
        """For a kernel that begins with `grid_dependency_control_wait`, and so may start early."""
        self._add(
            kernel, blocks, args, bool(self.launches) and self.target.has("grid dependencies")
        )

    def _add(self, kernel: Any, blocks: Any, args: tuple[Any, ...], starts_early: bool) -> None:
        grid = blocks if isinstance(blocks, tuple) else (blocks,)
        if not all(map(_fits_int32, refs_in(args))):
            kernel = with_wide_indices(kernel)
        if 0 not in grid:
            self.launches.append(Launch(kernel, grid, args, starts_early))

    def require(self, check: Callable[..., None], *inputs: Ref | None) -> None:
        """`check` gets the values of these inputs before each run, if they are on the host."""
        self.checks.append((check, tuple(x.buffer if x else None for x in inputs)))

    def choose(self, candidates: Sequence[T]) -> T:
        """The first of several tile sizes, unless tuning has found another to be faster.

        A stored choice is honoured only while it is a candidate, so none may ever be dropped.
        """
        named = {repr(candidate): candidate for candidate in candidates}
        self.choices |= dict.fromkeys(list(named)[:MOST_TUNED])
        return named.get(self._choice or "", candidates[0])


def _fits_int32(ref: Ref) -> bool:
    return all(
        max(axis) < 2**31 for axis in zip(ref.shape, ref.strides, strict=True) if axis[0] > 1
    )


@functools.cache
def with_wide_indices(kernel: ct.kernel) -> ct.kernel:
    """The same kernel, for arrays with an extent or a stride that needs 64 bits."""
    function = kernel._pyfunc
    twin = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    wide = ct.IndexedWithInt64[ct.Array]
    widened = {ct.Array: wide, ct.Array | None: wide | None}
    twin.__annotations__ = {name: widened.get(x, x) for name, x in function.__annotations__.items()}
    return ct.kernel(twin, **vars(kernel.hints))


class Plan(LaunchSequence):
    def __init__(self, builder: Builder, outputs: Sequence[Ref]) -> None:
        temporaries = [ref for ref in builder.allocations if ref not in outputs]
        super().__init__(builder.launches, builder.inputs, outputs, temporaries)
        self.checks = builder.checks


@dataclass(frozen=True)
class OpCall:
    """All that a plan depends on."""

    planner: Planner
    inputs: tuple[Ref | None, ...]
    options: Keywords
    target: GpuModel
    deterministic: bool = False  # Whether no bit may depend on the order of warps and blocks.

    def plan(self, choice: str | None = None, only_first: bool = False) -> Plan:
        """With `only_first`, any other result is a temporary, or is not made."""
        builder = Builder(self, choice, only_first)
        results = self.planner(builder, *self.inputs, **dict(self.options))
        assert all(result in builder.allocations for result in results)
        return Plan(builder, results[:1] if only_first else results)

    def choices(self) -> list[str]:
        """The tile sizes that a search may try."""
        self.planner(builder := Builder(self), *self.inputs, **dict(self.options))
        return list(builder.choices)
