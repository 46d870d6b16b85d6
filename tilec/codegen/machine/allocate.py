"""Gives each buffer an offset in shared memory. Buffers that never live together share bytes."""

import math
from collections.abc import Iterator
from itertools import count

from tilec.codegen.analysis.values import through_views
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import shared_type
from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Block, Kernel, Op

# Sharing bytes costs a barrier, which is not worth it for the first few tiny buffers.
TINY, TINY_TOTAL = 256, 1024
# A change of layout goes in rounds of at most the first of these with which the kernel fits.
ROUND_BYTES = (32768, 16384, 8192, 4096)
Span = tuple[float, float]


def allocate(kernel: Kernel, room: int, idle_bytes: int) -> int:
    """Place the buffers, within `room` if that can be done, and return the bytes that they need.

    A round may be as large as `idle_bytes`, which pipelines hold at other times in any case.
    """
    spans = lifetimes(kernel)
    for limit in (max(ROUND_BYTES[0], idle_bytes), *ROUND_BYTES[1:]):
        for buffer in spans:
            while buffer.size > max(limit, buffer.least or buffer.size):
                buffer.size //= 2
        if (size := _place(spans)) <= room:
            break
    return size


def _place(spans: dict[Buffer, Span]) -> int:
    placed: list[Buffer] = []
    for buffer in sorted(spans, key=lambda b: -b.size):
        first, last = spans[buffer]
        rivals = [b for b in placed if spans[b][0] <= last and first <= spans[b][1]]
        buffer.offset = 0
        for rival in sorted(rivals, key=lambda b: b.offset):
            if buffer.overlaps(rival):
                end = rival.offset + rival.size
                buffer.offset = end + -end % buffer.alignment
        placed.append(buffer)
    return max((b.offset + b.size for b in placed), default=0)


def lifetimes(kernel: Kernel) -> dict[Buffer, Span]:
    """For each buffer, the first and the last time at which it holds anything."""
    spans: dict[Buffer, Span] = {}
    loops: list[Span] = []
    _measure(kernel.body, count(), spans, loops)
    tiny_bytes = 0
    for buffer, (first, last) in spans.items():
        tiny_bytes += buffer.size if buffer.size <= TINY else 0
        apart = buffer.size <= TINY and tiny_bytes <= TINY_TOTAL
        first = -math.inf if buffer.from_start or apart else first
        last = math.inf if buffer.to_end or apart else last
        for start, end in loops:  # What lives both in a loop and outside it lives all through it.
            if first < start < last or first < end < last:
                first, last = min(first, start), max(last, end)
        spans[buffer] = first, last
    return spans


def _measure(
    block: Block, clock: Iterator[int], spans: dict[Buffer, Span], loops: list[Span]
) -> None:
    for op in block.ops:
        for buffer in _touched(op):
            now = next(clock)
            spans[buffer] = spans.get(buffer, (now, now))[0], now
        start = next(clock)
        for number, inner in enumerate(op.blocks):
            known = len(spans)
            _measure(inner, clock, spans, loops)
            if op.kind is machine.specialise and number:  # The first partition cannot know when.
                spans |= dict.fromkeys(list(spans)[known:], (-math.inf, math.inf))
        if is_loop(op):
            loops.append((start, next(clock)))


def _touched(op: Op) -> Iterator[Buffer]:
    """A pipeline's protocol says by `touch` ops when its stages are being filled."""
    naming = (machine.address, machine.stage, machine.view)
    if op.kind in (*naming, machine.locate_window, machine.locate_gather, machine.tcgen05_mma):
        return
    for tile in filter(shared_type, op.operands):
        maker = through_views(tile)[0].producer
        assert maker is not None
        yield maker.attrs["buffer"]
    yield from op.attrs.get("buffers", ())
    if "buffer" in op.attrs:
        yield op.attrs["buffer"]
