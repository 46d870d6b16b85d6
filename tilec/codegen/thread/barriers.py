"""Puts a barrier between any two accesses that may conflict in different threads.

The walk carries the touches since the last barrier. Branches merge by union, and a loop is walked
until what reaches its head stops growing.
"""

from tilec.codegen.thread.allocate import overlap
from tilec.codegen.thread.code import (
    ALL_GLOBAL_MEMORY,
    Barrier,
    Branch,
    Buffer,
    Item,
    Loop,
    Reg,
    Scope,
    Touch,
)


def insert_barriers(root: Scope) -> None:
    _walk(root, frozenset())


def conflict(a: Touch, b: Touch) -> bool:
    """Whether `a` must wait for the earlier `b`."""
    if a.finishes or not (a.writes or b.writes) or (a.owner is not None and a.owner == b.owner):
        return False
    x, y = a.memory, b.memory
    if isinstance(x, Buffer) or isinstance(y, Buffer):
        return isinstance(x, Buffer) and isinstance(y, Buffer) and overlap(x, y)
    return ALL_GLOBAL_MEMORY in (x, y) or not x.isdisjoint(y)


def _walk(scope: Scope, pending: frozenset[Touch]) -> frozenset[Touch]:
    items: list[Item] = []
    for item in scope.items:
        if isinstance(item, Reg):
            pass
        elif isinstance(item, Touch):
            if any(conflict(item, earlier) for earlier in pending):
                items.append(Barrier(scope.team))
                pending = frozenset()
            pending |= {item}
        elif isinstance(item, Barrier):
            pending = frozenset()
        elif isinstance(item, Branch):
            pending = _walk(item.scopes[0], pending) | _walk(item.scopes[1], pending)
        else:
            if _conflicts_on_entry(item, pending):  # Once before the loop, not on every trip.
                items.append(Barrier(scope.team))
                pending = frozenset()
            head = pending
            while not (pending := _walk(item.scopes[0], head)) <= head:
                head |= pending
        items.append(item)
    scope.items = items
    return pending


def _conflicts_on_entry(loop: Loop, pending: frozenset[Touch]) -> bool:
    for item in loop.scopes[0].walk() if pending else ():
        if isinstance(item, Barrier):
            break
        if isinstance(item, Touch) and any(conflict(item, earlier) for earlier in pending):
            return True
    return False
