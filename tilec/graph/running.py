"""The warm path of a plan on a GPU, where its sizes vary or it is replayed as a CUDA graph.

Each launch passes every check once. Its code assumes only what holds at all sizes, so a new size
just writes other numbers into its block of parameters.
"""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from tilec.graph.model.sizes import Size
from tilec.graph.varying import VaryingSequence, varies
from tilec.runtime import devices, jit, launching
from tilec.runtime.cuda import streams, warm
from tilec.runtime.cuda.graphs import Replays
from tilec.runtime.cuda.launcher import Launcher
from tilec.runtime.cuda.native import GRID_BYTES
from tilec.runtime.facts import VECTOR_BYTES
from tilec.runtime.libraries import Torch
from tilec.runtime.sequence import Launch, refs_in

SIZES_KEPT = 64
_WRITERS = {4: struct.Struct("i").pack_into, 8: struct.Struct("q").pack_into}


def run(
    sequence: VaryingSequence, given: Sequence[Any], symbols: tuple[int, ...], replays: bool
) -> list[Any] | None:
    """The outputs, or None if the launches cannot be bound."""
    addresses, stream = [x.data_ptr() for x in given], streams.torch_stream(given[0].get_device())
    alignments = bytes([n % VECTOR_BYTES if n else VECTOR_BYTES for n in addresses])
    key = sequence, stream, devices.entered.get(), alignments
    if (bound := warm.sequences.get(key)) is None:
        checked = sequence.at(symbols)
        buffers = Torch(given[:1]).buffers(checked, given)
        launchers = [
            launching.launcher_for(stream, x.grid, x.kernel, x.args) for x in checked.on(buffers)
        ]
        if not launchers or None in launchers:
            return None
        empties = [x.new_empty(0) for x in buffers[len(given) :]]
        warm.keep(key, bound := _Bound(sequence, launchers, empties))  # type: ignore[arg-type]
    allocators, starts = bound.at(symbols)
    new = [allocate() for allocate in allocators]
    places = (*addresses, *[x.data_ptr() for x in new])

    def queue(on: int) -> None:
        for start, block, moves in starts:
            start(block, moves, on, places)

    if replays and bound.replays:
        bound.replays.run((symbols, places), stream, queue)
    else:
        queue(stream)
    return new[: len(sequence.template.outputs)]


class _Bound:
    def __init__(
        self, sequence: VaryingSequence, launchers: Sequence[Launcher], empties: Sequence[Any]
    ) -> None:
        self._sequence, self._empties = sequence, empties
        self._starts: list[Any] = []
        self._varying: list[tuple[int, list[tuple[Any, int, int]]]] = []
        for i, (launch, own) in enumerate(zip(sequence.template.launches, launchers, strict=True)):
            places = [(x.buffer, x.offset * x.dtype.itemsize) for x in refs_in(launch.args)]
            fixed = [(buffer, 0 if isinstance(n, Size) else n) for buffer, n in places]
            self._starts.append((own.starter, own.block, own.moves(fixed)))
            if varies(launch):
                fields = _fields(launch, own, [n for _, n in places])
                found = [
                    (_WRITERS[size], at, sequence.places[n.text])
                    for at, size, n in fields
                    if isinstance(n, Size)
                ]
                self._varying.append((i, found))
        # A graph could not keep the scratch memory that a launch takes for itself.
        self.replays = Replays(launchers[0].context) if all(x.is_alone for x in launchers) else None
        self.at = functools.lru_cache(maxsize=SIZES_KEPT)(self._at)

    def _at(self, symbols: tuple[int, ...]) -> tuple[list[Any], list[Any]]:
        numbers, starts = self._sequence.numbers(*symbols), list(self._starts)
        for i, fields in self._varying:
            start, block, moves = starts[i]
            both = bytearray(block + moves)
            for write, offset, place in fields:
                write(both, offset, numbers[place])
            starts[i] = start, bytes(both[: len(block)]), bytes(both[len(block) :])
        allocators = [
            functools.partial(empty.new_empty_strided, *layout)
            for empty, layout in zip(self._empties, self._sequence.layouts(*symbols), strict=True)
        ]
        return allocators, starts


def _fields(
    launch: Launch, own: Launcher, offsets: Sequence[int]
) -> Iterator[tuple[int, int, Any]]:
    """Where each number lies in the block, which its moves follow; its size; and the number."""
    for axis, extent in enumerate(launch.grid):
        yield axis * jit.WORD, jit.WORD, extent
    for param in own.program.params:
        if param.kind in ("scalar", "extent", "stride"):
            given = launch.args[param.source or 0]
            if param.kind != "scalar":
                given = (given.shape if param.kind == "extent" else given.strides)[param.index]
            yield GRID_BYTES + param.offset, param.size, given
    for i, offset in enumerate(offsets):  # A move is three words, of which this is the last.
        yield len(own.block) + (3 * i + 2) * jit.WORD, jit.WORD, offset
