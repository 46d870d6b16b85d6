"""Kernels to launch in order on numbered buffers: what `ops`, `graph`, `jax` and `torch` all run.

A sequence holds no memory. An array library (`libraries`) supplies the buffers, in this order:

    given by the caller    outputs    scratch
    a, b                   out        the parts of a split sum, and any other temporaries
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tilec.ir import dtypes
from tilec.runtime import launching
from tilec.runtime.arguments import AnyKernel, is_record, members
from tilec.runtime.parameters import ALIGNMENT
from tilec.runtime.refs import Ref

Place = tuple[int, int]  # A buffer's number, and an offset in it in bytes.
Start = Callable[[int, tuple[int, ...]], None]  # Takes a stream, and each buffer's address.


def refs_in(args: Iterable[Any]) -> list[Ref]:
    """In the order of the kernel's parameters."""
    found: list[Ref] = []

    def note(ref: Ref) -> Ref:
        found.append(ref)
        return ref

    _with_refs(tuple(args), note)
    return found


def _with_refs(value: Any, change: Callable[[Ref], Ref]) -> Any:
    """A value that holds no `Ref` stays the same object."""
    if isinstance(value, Ref):
        return change(value)
    if not (isinstance(value, list | tuple) or is_record(value)):
        return value
    old = list(value) if isinstance(value, list) else [x for _, x in members(value)]
    new = [_with_refs(x, change) for x in old]
    if all(map(operator.is_, old, new)):
        return value
    if is_record(value):
        return replace(value, **{x.name: y for x, y in zip(fields(value), new, strict=True)})
    return new if isinstance(value, list) else tuple(new)


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: AnyKernel
    grid: tuple[int, ...]
    args: tuple[Any, ...]  # With a `Ref` in place of each array, also in lists, tuples and records.
    # Whether it may start before the launch ahead has ended. Its kernel must then wait for that.
    starts_early: bool = False

    def on(self, buffers: Sequence[Any]) -> Launch:
        """With arguments that `launch` takes."""
        args = _with_refs(self.args, lambda ref: replace(ref, memory=buffers[ref.buffer]))
        return replace(self, args=args)

    def moved(self, places: Mapping[int, Place]) -> Launch:
        """With each of these buffers at another place."""

        def move(ref: Ref) -> Ref:
            buffer, start = places.get(ref.buffer, (ref.buffer, 0))
            return replace(ref, buffer=buffer, offset=ref.offset + start // ref.dtype.itemsize)

        return replace(self, args=_with_refs(self.args, move))


def side_by_side(refs: Iterable[Ref], number: int) -> tuple[Ref, dict[int, Place]]:
    """One buffer of bytes with room for all of these, and the aligned place of each in it."""
    places, rows = {}, 0
    for ref in refs:
        places[ref.buffer] = number, rows * ALIGNMENT
        rows += -(-ref.nbytes // ALIGNMENT)
    return Ref.dense(number, dtypes.uint8, (rows, ALIGNMENT)), places


class LaunchSequence:
    """The first `given` buffers are the caller's. Each output and temporary is a whole buffer.

    An allocation costs the host more than a launch, so all the temporaries share one.
    """

    def __init__(
        self,
        launches: Iterable[Launch],
        given: int = 0,
        outputs: Sequence[Ref] = (),
        temporaries: Sequence[Ref] = (),
    ) -> None:
        scratch, places = side_by_side(temporaries, given + len(outputs))
        places |= {ref.buffer: (i, 0) for i, ref in enumerate(outputs, given)}
        self.launches = [launch.moved(places) for launch in launches]
        self.outputs = [replace(ref, buffer=i) for i, ref in enumerate(outputs, given)]
        self.allocations = [*self.outputs, scratch] if temporaries else self.outputs

    def on(self, buffers: Sequence[Any]) -> list[Launch]:
        return [launch.on(buffers) for launch in self.launches]

    def launch(self, stream: int | None, buffers: Sequence[Any]) -> None:
        for x in self.on(buffers):
            launching.launch(
                stream, x.grid, x.kernel, x.args, programmatic_dependent_launch=x.starts_early
            )

    def bind(self, stream: int, buffers: Sequence[Any]) -> list[Start] | None:
        """For each launch, a function that only starts it: see `bind_to_buffers`, and its terms.

        None if some launch has none, or if its kernel reads a name that may change.
        """
        starts = []
        for launch in self.on(buffers):
            places = [(x.buffer, x.offset * x.dtype.itemsize) for x in refs_in(launch.args)]
            kernel, args = launch.kernel, launch.args
            start = launching.bind_to_buffers(
                stream, launch.grid, kernel, args, places, launch.starts_early
            )
            if start is None or getattr(kernel, "watch", None):
                return None
            starts.append(start)
        return starts
