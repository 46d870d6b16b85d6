"""Ops that choose elements by their positions: joining, looking up, scattering and overwriting."""

import math
from collections.abc import Sequence
from typing import Any

from tilec.graph.model import views
from tilec.graph.model.index import coordinates
from tilec.graph.model.maths import (
    add,
    apply,
    cast,
    copy,
    iota,
    where,
)
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import sliced
from tilec.ir import dtypes
from tilec.ops.kernels.common import accumulator


def concatenate(xs: Sequence[Node], axis: int) -> Node:
    axis = views.axis_of(xs[0], "concatenate", axis)
    others = [(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in xs]
    if any(own != others[0] for own in others):
        shapes = " and ".join(str(x.shape) for x in xs)
        xs[0].owner.refuse(f"concatenate cannot join the shapes {shapes} along axis {axis}")
    if len(xs) == 1:
        return xs[0]
    # Halving keeps the work for each element low, where many parts take several kernels.
    left, right = concatenate(xs[: len(xs) // 2], axis), concatenate(xs[len(xs) // 2 :], axis)
    cut, extent = left.shape[axis], left.shape[axis] + right.shape[axis]
    if not cut or not right.shape[axis]:
        return left if cut else right
    left, right = views.place(left, axis, extent, 0), views.place(right, axis, extent, cut)
    return where(apply("lt", iota(left.owner, left.shape, axis), cut), left, right)


def from_end(positions: Node, extent: int) -> Node:
    """With negative positions counted from the end, as Python has it."""
    is_narrow = positions.dtype.bitwidth < 32 or extent > positions.dtype.limits[1]
    wide = cast(positions, dtypes.int64) if is_narrow else positions
    return where(apply("lt", wide, 0), add(wide, extent), wide) if wide.dtype.is_signed else wide


def positions_for(x: Node, op: str, chosen: Sequence[Node | None], shape: Any = None) -> list[Node]:
    """For NumPy's `x[chosen]`, where None is a whole axis: the position along each axis of `x`.

    If `shape` is given, an axis with None follows the same axis of that shape instead.
    """
    given = [axis for axis, entry in enumerate(chosen) if entry is not None]
    choosers = views.broadcast_together(op, [entry for entry in chosen if entry is not None])
    if not all(entry.dtype.is_integer for entry in choosers):
        hint = "the shape of a masked selection depends on the data; use where"
        x.owner.refuse(f"{op} needs integers as positions", hint)
    whole = [axis for axis in range(x.ndim) if axis not in given]
    places = {axis: axis for axis in whole}
    if shape is None:
        inner, rest = choosers[0].shape, [x.shape[axis] for axis in whole]
        start = given[0] if given[-1] - given[0] < len(given) else 0
        shape = (*rest[:start], *inner, *rest[start:])
        places = {axis: i if i < start else i + len(inner) for i, axis in enumerate(whole)}
        units = (1,) * (len(rest) - start)
        choosers = [views.broadcast(views.reshape(c, (*inner, *units)), shape) for c in choosers]
    if any(len(shape) <= places[axis] or shape[places[axis]] > x.shape[axis] for axis in whole):
        x.owner.refuse(f"{op} cannot use positions of shape {shape} in shape {x.shape}")
    if math.prod(shape) and not x.size:
        x.owner.refuse(f"{op} has no element to choose in shape {x.shape}")
    # A lookup takes an iota to be in range, so one that the user made goes in disguise.
    found = {
        axis: add(c, 0) if c.kind == "iota" else c for axis, c in zip(given, choosers, strict=True)
    }
    return [found.get(axis) or iota(x.owner, shape, places[axis]) for axis in range(x.ndim)]


def lookup(x: Node, positions: Sequence[Node]) -> Node:
    """A position outside `x` fails an assertion when the plan runs."""
    return x.owner.add("lookup", "lookup", [x, *positions], positions[0].shape, x.dtype)


def scatter(
    x: Node, positions: Sequence[Node], values: Node, *, accumulate: bool, unique: bool = False
) -> Node:
    """`x`, with `values` written or added at the positions. Repeats come in any order."""
    values = views.broadcast(values, positions[0].shape)
    if not values.size:
        return x
    # Atomics need 32 bits on the oldest targets, and sums are more accurate with them anyway.
    wide = accumulator(x.dtype) if x.dtype.is_float else dtypes.int32
    dtype = wide if accumulate and x.dtype.bitwidth < 32 else x.dtype
    operands = [copy(cast(x, dtype)), cast(values, dtype), *positions]
    attrs: dict[str, Any] = {"accumulate": accumulate, "unique": unique}
    attrs |= {"extents": x.shape, "target": coordinates(x.shape)}
    result = x.owner.add("scatter", "scatter", operands, x.shape, dtype, **attrs)
    return cast(result, x.dtype)


def overwrite(x: Node, parts: Sequence[slice], values: Node) -> Node:
    """`x`, with `values` in place of `x[parts]`. There is a slice for each axis."""
    ranges = [sliced(n, part) for n, part in zip(x.shape, parts, strict=True)]
    values = views.reshape(values, [length for _, _, length in ranges])
    inside = x.owner.full(True, values.shape, dtypes.bool_)
    for axis, (start, step, length) in enumerate(ranges):
        if step < 0:
            start, step, values = start + (length - 1) * step, -step, views.flip(values, [axis])
        values, inside = (
            views.place(y, axis, x.shape[axis], start, step) for y in (values, inside)
        )
    return where(inside, values, x)
