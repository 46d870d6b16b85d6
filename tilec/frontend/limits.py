"""The largest programs that the front end accepts. `docs/language.md` lists the same figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tilec.ir.errors import TileValueError

MAX_TILE_SIZE = 2**24  # Elements.
MAX_RANK = 24
MAX_STATIC_ITEMS = 1000  # Of one `static_iter`.
MAX_CALL_DEPTH = 1000
# Run-time branches and loops inside each other, inlined calls included. Later stages recurse
# over them; see `stack_room`.
MAX_NESTING = 100
MAX_LENGTH = 2**16  # Of a tuple, with its nested tuples, and of a string.
MAX_STEPS = 500_000  # Syntax nodes evaluated plus ops emitted, after unrolling and inlining.
# What compile-time Python can reach, which each launch checks for changes.
MAX_WATCHED_OBJECTS = 200_000
MAX_WATCHED_BYTES = 2**28  # Of arrays.
# The limits above multiply, so every walk over a tuple or a text costs steps too.
STEPS_PER_ITEM = 0.25
STEPS_PER_CHARACTER = 1 / 64  # Of a text that is copied into the kernel's code.

T = TypeVar("T")
# One number: the steps of this translation so far. Outside a translation, nothing is counted.
STEPS: ContextVar[list[float]] = ContextVar("steps")


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """`ContextVar.set` works in a `with` only from Python 3.14."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def spend(steps: float) -> None:
    if spent := STEPS.get(None):
        spent[0] += steps
        if spent[0] > MAX_STEPS:
            raise TileValueError(
                f"the kernel takes more than {MAX_STEPS} steps to unroll and inline",
                hint="use a range loop in place of static_iter or recursion",
            )
