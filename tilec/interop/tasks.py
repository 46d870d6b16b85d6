"""One call of a kernel, reduced to shapes, as a pure function with a gradient.

A task's arrays are numbered: first the inputs, in-out arrays among them, and then the new outputs.
No array of the caller's is ever written.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilec.autodiff import TileGradientError
from tilec.frontend.kernel import kernel as SourceKernel
from tilec.frontend.signature import constant_key
from tilec.interop import trees
from tilec.interop.adjoints import AdjointSteps, adjoint_steps
from tilec.interop.steps import Step, step_for
from tilec.ir import dtypes
from tilec.runtime import TileArgumentError
from tilec.runtime.libraries import ArrayLibrary
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import refs_in


@dataclass(frozen=True)
class Task:
    kernel: SourceKernel
    grid: tuple[int, ...]
    structure: trees.Structure  # Of all the kernel's arguments.
    leaves: tuple[Any, ...] = field(compare=False)  # With a `Ref` for each array.
    inputs: int
    results: tuple[int, ...]
    zero_outputs: bool = True
    enable_backward: bool = True
    by_hand: tuple[SourceKernel, tuple[int, ...]] | None = None  # A backward kernel and its grid.
    # Of what the kernel reads from outside itself. A gradient keeps that of its forward call.
    revision: int | None = None
    deterministic: bool = False  # Whether a derived gradient must have the same bits in every run.
    key: Any = field(init=False)  # Tells apart leaves that `==` does not, such as 1 and 1.0.

    def __post_init__(self) -> None:
        if self.revision is None:
            object.__setattr__(self, "revision", self.kernel.watch.revision())
        backward = self.by_hand and self.by_hand[0].watch.revision()
        leaves = tuple(x if isinstance(x, Ref) else constant_key(x) for x in self.leaves)
        object.__setattr__(self, "key", (leaves, backward))

    @functools.cached_property
    def refs(self) -> list[Ref]:
        return sorted(refs_in(self.leaves), key=lambda ref: ref.buffer)

    @property
    def keeps_results(self) -> bool:
        """Whether `backward` reads the forward results."""
        return self.by_hand is not None or _forward_step(self).has_rival_stores

    @property
    def step(self) -> Step:
        return _forward_step(self)

    def arrays(self, library: ArrayLibrary, inputs: Sequence[Any]) -> list[Any]:
        """The buffers of `step`."""
        new = library.zeros if self.zero_outputs else library.empty
        given = [
            library.convert(x, ref.dtype, copy=ref.buffer in self.results)
            for x, ref in zip(inputs, self.refs, strict=False)
        ]
        return [*given, *map(new, self.refs[self.inputs :])]

    def forward(self, library: ArrayLibrary, inputs: Sequence[Any]) -> list[Any]:
        return library.run(self.step.sequence, self.arrays(library, inputs), self.results)

    def backward(
        self,
        library: ArrayLibrary,
        inputs: Sequence[Any],
        results: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Sequence[int],
    ) -> list[Any]:
        """The gradients of the inputs with the numbers `wanted`. Only floats need a cotangent."""
        if not self.enable_backward:
            raise TileGradientError(
                f"kernel {self.kernel.__name__} was wrapped with enable_backward=False"
            )
        pairs = zip(inputs, self.refs, strict=False)
        arrays = [library.convert(x, ref.dtype) for x, ref in pairs]
        seeds = {
            i: library.convert(x, self.refs[i].dtype)
            for i, x in zip(self.results, cotangents, strict=True)
            if self.refs[i].dtype.is_float
        }
        if self.by_hand:
            arrays += [x for i, x in zip(self.results, results, strict=True) if i >= self.inputs]
            found = self._run_by_hand(library, [*arrays, *seeds.values()])
        else:
            finals = {
                i: library.convert(x, self.refs[i].dtype)
                for i, x in zip(self.results, results, strict=False)
            }
            found = self._run_adjoint(library, arrays, finals, seeds, tuple(wanted))
        return [library.convert(found[i], self.refs[i].dtype) for i in wanted]

    def _run_adjoint(
        self,
        library: ArrayLibrary,
        arrays: list[Any],
        results: dict[int, Any],
        seeds: dict[int, Any],
        wanted: tuple[int, ...],
    ) -> dict[int, Any]:
        plan = _adjoint_steps(self, wanted)
        step, buffers, claiming = plan.step, plan.buffers, plan.claiming
        touched = step.touched | (claiming.touched if claiming else set())
        for ref in self.refs[self.inputs :]:
            only_shape = ref.buffer in seeds and ref.buffer not in touched
            arrays.append(seeds[ref.buffer] if only_shape else library.zeros(ref))
        changed = {
            i: x.buffer for i, x in buffers.items() if x.buffer in step.written or i in wanted
        }
        for i, buffer in buffers.items():
            if i in seeds:
                arrays.append(library.convert(seeds[i], buffer.dtype, copy=i in changed))
            else:
                arrays.append(library.zeros(buffer))
        if claiming:
            # As bytes, since JAX has 64-bit dtypes only as an option.
            claims = [
                Ref.dense(x.buffer, dtypes.uint8, (*x.shape, x.dtype.itemsize))
                for x in plan.claims.values()
            ]
            finals = [results[i] if i in self.results else arrays[i] for i in plan.claims]
            given = [*arrays, *map(library.zeros, claims), *finals]
            arrays += self._launch(library, claiming, given, [ref.buffer for ref in claims])
        gradients = self._launch(library, step, arrays, list(changed.values()))
        found = dict(zip(changed, gradients, strict=True))
        for i in plan.copies.keys() & found.keys():
            found[i] = found[i].reshape((plan.copies[i], *self.refs[i].shape)).sum(0)
        return found

    def _launch(
        self, library: ArrayLibrary, step: Step, arrays: list[Any], results: list[int]
    ) -> list[Any]:
        """A step of a gradient may repeat forward stores, and gets copies of those arrays."""
        given, spoilt = list(arrays), sorted(i for i in step.written if i < len(self.refs))
        for i in spoilt:
            given[i] = library.convert(given[i], self.refs[i].dtype, copy=True)
        return library.run(step.sequence, given, [*results, *spoilt])[: len(results)]

    def _run_by_hand(self, library: ArrayLibrary, arrays: list[Any]) -> dict[int, Any]:
        step, buffers = _step_by_hand(self)
        arrays = [*arrays, *map(library.zeros, buffers.values())]
        found = library.run(step.sequence, arrays, [buffer.buffer for buffer in buffers.values()])
        return dict(zip(buffers, found, strict=True))


def _check_writes(step: Step, allowed: Sequence[int], problem: str, hint: str) -> Step:
    for param, arg in zip(step.kernel.params, step.args, strict=True):
        if any(x.buffer in step.written and x.buffer not in allowed for x in refs_in([arg])):
            message = f"kernel {step.kernel.name} writes to '{param.name}', which {problem}"
            raise TileArgumentError(message, hint=hint)
    return step


@functools.lru_cache(maxsize=1024)
def _forward_step(task: Task) -> Step:
    step = step_for(task.kernel, task.grid, task.structure, task.leaves, task.revision)
    hint = "declare it as an output, or as an in-out array"
    return _check_writes(step, task.results, "is an input", hint)


@functools.lru_cache(maxsize=1024)
def _adjoint_steps(task: Task, wanted: tuple[int, ...]) -> AdjointSteps:
    forward = _forward_step(task)
    wrt = [
        i for i, x in enumerate(forward.args) if any(ref.buffer in wanted for ref in refs_in([x]))
    ]
    return adjoint_steps(forward, wrt, task.deterministic)


def _with_gaps(task: Task, gradients: Sequence[Ref]) -> list[Ref | None]:
    """The gradients of the float inputs, and among them None for each array that is None."""
    found: list[Ref | None] = []
    remaining, places = iter(gradients), trees.unflatten(task.structure, itertools.count())
    for parameter, own in zip(task.kernel.parameters, places, strict=True):
        for x in (task.leaves[place] for place in trees.leaves_of(own)):
            if isinstance(x, Ref) and x.buffer < task.inputs and x.dtype.is_float:
                found.append(next(remaining))
            elif x is None and not parameter.is_number:
                found.append(None)
    return found


@functools.lru_cache(maxsize=1024)
def _step_by_hand(task: Task) -> tuple[Step, dict[int, Ref]]:
    assert task.by_hand is not None and task.structure is not None
    outputs = [task.refs[i] for i in task.results if task.refs[i].dtype.is_float]
    inputs = [ref for ref in task.refs[: task.inputs] if ref.dtype.is_float]
    extra = [replace(x, buffer=i) for i, x in enumerate(outputs + inputs, len(task.refs))]
    kernel, grid = task.by_hand
    room = len(kernel.parameters) - len(task.kernel.parameters) - len(outputs)
    gradients = _with_gaps(task, extra[len(outputs) :]) if room > len(inputs) else None
    if room != len(gradients or inputs):
        raise TileArgumentError(
            f"the backward kernel {kernel.__name__} has {len(kernel.parameters)} parameters, but "
            f"needs the {len(task.kernel.parameters)} of {task.kernel.__name__}, {len(outputs)} "
            f"for the gradients of its float outputs, and {len(inputs)} for those of its inputs"
        )
    added = [*extra[: len(outputs)], *gradients] if gradients else extra
    step = step_for(kernel, grid, (*task.structure, *(None for _ in added)), [*task.leaves, *added])
    buffers = {x.buffer: new for x, new in zip(inputs, extra[len(outputs) :], strict=True)}
    allowed = [x.buffer for x in buffers.values()]
    hint = f"write only the last {len(inputs)} arrays"
    return _check_writes(step, allowed, "is not the gradient of an input", hint), buffers
