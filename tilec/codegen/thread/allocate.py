"""Gives each buffer an offset in shared memory. Buffers that never live together share bytes."""

import math
from collections.abc import Iterator
from itertools import count

from tilec.codegen.thread.code import Branch, Buffer, Loop, Scope, Touch

# Sharing bytes costs a barrier, which is not worth it for the first few tiny buffers.
TINY, TINY_TOTAL = 256, 1024
Span = tuple[float, float]


def allocate(root: Scope) -> int:
    """Place the buffers, largest first, and return the bytes that they need."""
    spans: dict[Buffer, Span] = {}
    loops: list[Span] = []
    _measure(root, count(), spans, loops)
    tiny_bytes = 0
    for buffer, (first, last) in spans.items():
        tiny_bytes += buffer.size if buffer.size <= TINY else 0
        apart = buffer.size <= TINY and tiny_bytes <= TINY_TOTAL
        first = -math.inf if buffer.from_start or apart else first
        last = math.inf if buffer.to_end or apart else last
        for start, end in loops:  # What lives both in a loop and outside it lives on every trip.
            if first < start < last or first < end < last:
                first, last = min(first, start), max(last, end)
        spans[buffer] = first, last

    placed: list[Buffer] = []
    for buffer in sorted(spans, key=lambda b: -b.size):
        first, last = spans[buffer]
        rivals = [b for b in placed if spans[b][0] <= last and first <= spans[b][1]]
        buffer.offset = 0
        for rival in sorted(rivals, key=lambda b: b.offset):
            if overlap(buffer, rival):
                end = rival.offset + rival.size
                buffer.offset = end + -end % buffer.alignment
        placed.append(buffer)
    return max((b.offset + b.size for b in placed), default=0)


def overlap(a: Buffer, b: Buffer) -> bool:
    return a.offset < b.offset + b.size and b.offset < a.offset + a.size


def _measure(
    scope: Scope, clock: Iterator[int], spans: dict[Buffer, Span], loops: list[Span]
) -> None:
    for item in scope.items:
        if isinstance(item, Touch) and isinstance(item.memory, Buffer):
            now = next(clock)
            spans[item.memory] = spans.get(item.memory, (now, now))[0], now
        elif isinstance(item, Branch | Loop):
            start = next(clock)
            for inner in item.scopes:
                _measure(inner, clock, spans, loops)
            if isinstance(item, Loop):
                loops.append((start, next(clock)))
