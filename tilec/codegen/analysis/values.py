"""Tiles that hold no registers of their own.

- A *view* (reshape, permute, broadcast) is another numbering of its operand.
- A *rematerialised* tile is made from constants, scalars and `iota`. It is computed anew in each
  layout that asks for it.
"""

from collections.abc import Iterable

from tilec.codegen.layout.linear import Layout, dense_layout
from tilec.ir import ops
from tilec.ir.analysis.contiguity import source_bits
from tilec.ir.core import Op, Value
from tilec.ir.types import TileType

VIEWS = (ops.reshape, ops.permute, ops.broadcast)
SOURCES = (ops.constant, ops.iota, ops.undefined)


def size_of(value: Value) -> int:
    """The number of elements of a tile; an array or a list counts as one."""
    return value.type.size if isinstance(value.type, TileType) else 1


def bytes_of(value: Value) -> int:
    return size_of(value) * value.dtype.itemsize


def is_float8(value: Value) -> bool:
    return value.dtype.is_float and value.dtype.itemsize == 1


def to_operand(view: Op) -> Layout:
    """From the element numbers of a view to those of its operand."""
    return view.attrs.get("bits") or Layout(source_bits(view))


def through_views(value: Value) -> tuple[Value, list[Op]]:
    """The tile behind `value`, and the views that lead from it to `value`."""
    views: list[Op] = []
    while value.producer is not None and value.producer.kind.base in VIEWS:
        views.append(value.producer)
        value = value.producer["x"]
    return value, views[::-1]


def viewed(layout: Layout, views: list[Op]) -> Layout:
    """A shared layout, as seen through `views`."""
    for view in views:
        layout = to_operand(view).then(layout)
    return layout


def to_root(value: Value) -> Layout:
    """From the element numbers of `value` to those of the tile behind its views."""
    root, views = through_views(value)
    return viewed(dense_layout(size_of(root)), views)


def rematerialised_tiles(everything: Iterable[Op]) -> set[Value]:
    """Scalars are left out: they have only one layout, so they are computed where they stand."""
    found: set[Value] = set()
    for op in everything:
        cheap = op.kind.elementwise or op.kind in VIEWS or op.kind in SOURCES
        is_tile = cheap and size_of(op.result) > 1
        if is_tile and all(x in found or size_of(x) == 1 for x in op.operands):
            found.add(op.result)
    return found
