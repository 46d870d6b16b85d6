"""NumPy's `x[key]` and `x[key] = value`."""

from typing import Any

import numpy as np

from tilec.graph.model import indexing, maths, views
from tilec.graph.model.nodes import Node
from tilec.graph.tracing.promotion import as_node, node_in
from tilec.ir import dtypes


def _entries(x: Node, key: Any) -> list[Any]:
    """A subscript's entries, with one for each axis. An ellipsis stays, as it parts two arrays."""
    entries = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        x.owner.refuse(f"the subscript has too many entries for shape {x.shape}")
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[slice(None)] * missing, *entries[at:]]


def _is_integer(entry: Any) -> bool:
    return isinstance(entry, int | np.integer) and not isinstance(entry, bool)


def is_basic(entry: Any) -> bool:
    """A subscript with only such entries gives a view, and any other a copy."""
    return entry is None or entry is ... or isinstance(entry, slice) or _is_integer(entry)


def subscript(x: Node, key: Any) -> Node:
    entries = _entries(x, key)
    # Beside an array, an integer counts as one too.
    has_arrays = not all(map(is_basic, entries))
    basics = [is_basic(entry) and not (has_arrays and _is_integer(entry)) for entry in entries]
    chosen: list[Node | None] = []
    for entry, basic in zip(entries, basics, strict=True):
        axis = len(chosen)
        if isinstance(entry, slice):
            x = views.slice_(x, axis, entry)
        elif entry is None:
            x = views.expand_dims(x, [axis])
        elif entry is ...:
            continue
        elif basic:
            x = views.select(x, axis, int(entry))
            continue
        chosen.append(None if basic else _positions(x, axis, entry))
    if not any(chosen):
        return x
    places = [i for i, basic in enumerate(basics) if not basic]
    if places[-1] - places[0] >= len(places):  # Arrays that stand apart go first in the result.
        given = [axis for axis, entry in enumerate(chosen) if entry]
        x, chosen = views.move(x, given, range(len(given))), [chosen[axis] for axis in given]
    return indexing.lookup(x, indexing.positions_for(x, "a subscript", chosen))


def _positions(x: Node, axis: int, entry: Any) -> Node:
    node = as_node(x.owner, entry)
    return indexing.from_end(node, x.shape[axis]) if node.dtype.is_integer else node


def assign(x: Node, key: Any, value: Any) -> Node:
    """`x` after `x[key] = value`, for a mask and a scalar, or for integers and slices."""
    new = as_node(x.owner, value, x.dtype.numpy)
    if (node_in(key) or isinstance(key, np.ndarray)) and not new.ndim:
        mask = as_node(x.owner, key)
        if mask.dtype is dtypes.bool_ and mask.shape == x.shape:
            return maths.where(mask, new, x)
    entries = [entry for entry in _entries(x, key) if entry is not None and entry is not ...]
    if not all(isinstance(entry, slice) or _is_integer(entry) for entry in entries):
        x.owner.refuse("an assignment supports integers and slices, or a mask and a scalar")
    new = views.broadcast(new, subscript(x, key).shape)
    parts = [e if isinstance(e, slice) else slice(e, e + 1 or None) for e in entries]
    return indexing.overwrite(x, parts, new)
