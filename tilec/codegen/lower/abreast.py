"""Emits several pieces of code step by step, so that each one's waits overlap the others'.

A piece is a generator, which yields wherever it would have to wait: after a shuffle, or between
writing shared memory and reading it. One barrier then serves all the pieces.
"""

from collections.abc import Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]


def abreast(pieces: Sequence[Steps[T]]) -> list[T]:
    results: dict[int, T] = {}
    while pending := [i for i in range(len(pieces)) if i not in results]:
        for i in pending:
            try:
                next(pieces[i])
            except StopIteration as end:
                results[i] = end.value
    return [results[i] for i in range(len(pieces))]


def to_the_end(piece: Steps[T]) -> T:
    return abreast([piece])[0]
