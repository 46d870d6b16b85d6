"""Writes into a part of an array that the plan updates in place.

torch spells `cache[layer, :, at] = new` as a write into a copy of a view, which is then written
back into a copy of the cache. Here that becomes one scatter into the cache, through the view.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilec.graph.model import indexing, maths, views
from tilec.graph.model.index import Position, bind, coordinates
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import sliced


class _History(NamedTuple):
    """A node is `root[position]` after some scatters, each with its target in that node."""

    root: Node
    position: Position
    writes: list[tuple[Node, Position]]


def _at(outer: Position, inner: Position) -> Position:
    values = bind(inner)
    return tuple(index.substitute(values) for index in outer)


def _source(node: Node) -> Node:
    """Of a view, or of a scatter, which writes into a copy."""
    return node.operands[0] if node.kind == "view" else node.operands[0].operands[0]


def _lineage(node: Node) -> list[Node]:
    found = [node]
    while found[-1].kind in ("view", "scatter"):
        found.append(_source(found[-1]))
    return found[::-1]


def _history(last: Node) -> _History:
    root, *later = _lineage(last)
    position, writes = coordinates(root.shape), list[tuple[Node, Position]]()
    for node in later:
        mapping = node.attrs.get("mapping")
        if mapping is None:
            writes.append((node, node.attrs["target"]))
        elif mapping.guards or (writes and mapping.inverse is None):
            root, position, writes = node, coordinates(node.shape), []
        else:
            position = _at(position, mapping.position)
            writes = [(x, _at(mapping.inverse, target)) for x, target in writes]
    return _History(root, position, writes)


def is_in_place(node: Node) -> bool:
    return _lineage(node)[0] in node.owner.updated


def _replayed(x: Node, writes: Sequence[tuple[Node, Position]], place: Position) -> Node:
    for node, target in writes:
        operands, attrs = node.operands[1:], node.attrs | {"target": _at(place, target)}
        x = x.owner.add("scatter", "scatter", [maths.copy(x), *operands], x.shape, x.dtype, **attrs)
    return x


def overwrite(x: Node, parts: Sequence[slice], values: Node) -> Node:
    """As `indexing.overwrite`, but by scatters that touch only what changes."""
    ranges = [sliced(n, part) for n, part in zip(x.shape, parts, strict=True)]
    old, values = x, views.reshape(values, [length for _, _, length in ranges])
    for axis, part in enumerate(parts):
        old = views.slice_(old, axis, part)
    if not values.size or old is x:
        return values if values.size else x
    pairs = zip(coordinates(values.shape), ranges, strict=True)
    place = tuple(index * step + start for index, (start, step, _) in pairs)
    before, after = _history(old), _history(values)
    known = len(before.writes)
    if before == (*after[:2], after.writes[:known]):
        return _replayed(x, after.writes[known:], place)
    everywhere = [maths.iota(x.owner, values.shape, axis) for axis in range(x.ndim)]
    whole = indexing.scatter(old, everywhere, values, accumulate=False, unique=True)
    return _replayed(x, [(whole, whole.attrs["target"])], place)


def straightened(node: Node) -> Node:
    """Where views undo each other round scatters into an updated array, those scatters alone."""
    if node.kind != "view" or not is_in_place(node):
        return node
    (root, position, writes), whole = _history(node), coordinates(node.shape)
    if not writes or position != whole or root.shape != node.shape:
        return node
    # Those that are already straight must not be made again.
    done = [x for x in _lineage(node) if x.kind != "view"]
    count = next((i for i, x in enumerate(done[1:]) if _source(x) is not done[i]), len(writes))
    return _replayed(done[count], writes[count:], whole) if root is done[0] else node
