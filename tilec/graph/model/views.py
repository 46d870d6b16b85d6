"""Ops that rearrange elements. All are index arithmetic: none is a copy."""

import math
from collections.abc import Sequence
from typing import TypeVar

from tilec.graph.model.index import Index, Position, coordinates, reshaped
from tilec.graph.model.nodes import Guard, Mapping, Node, Shape
from tilec.graph.model.sizes import broadcast_shapes, pinned, sliced

T = TypeVar("T")


def view(
    x: Node,
    label: str,
    shape: Sequence[int],
    position: Sequence[Index],
    *,
    fill: float = 0,
    guards: Sequence[Guard] = (),
    inverse: Position | None = None,
) -> Node:
    """`x[position]` for the `coordinates` of `shape`, and `fill` where that is outside `x`."""
    if any(n < 0 for n in shape):
        x.owner.refuse(f"{label} cannot give an array of shape {x.shape} the shape {tuple(shape)}")
    tests = [*zip(position, x.shape, strict=True), *guards]
    kept = tuple((index, limit) for index, limit in tests if not index.stays_within(limit))
    if 0 in shape or not x.size:
        return x.owner.full(fill, shape, x.dtype)
    if x.kind == "full" and not kept:
        return x.owner.full(x.attrs["value"], shape, x.dtype)
    if tuple(shape) == x.shape and tuple(position) == coordinates(shape) and not kept:
        return x
    exact = x.owner.full(pinned(fill), (), x.dtype).attrs["value"]
    mapping = Mapping(tuple(position), kept, exact, inverse)
    return x.owner.add("view", label, [x], shape, x.dtype, mapping=mapping)


def axis_of(x: Node, op: str, axis: int, ndim: int | None = None) -> int:
    ndim = x.ndim if ndim is None else ndim
    if not -ndim <= axis < ndim:
        x.owner.refuse(f"{op} has no axis {axis} in an array of shape {x.shape}")
    return axis % ndim


def axes_of(x: Node, op: str, axes: Sequence[int], ndim: int | None = None) -> Shape:
    found = tuple(axis_of(x, op, axis, ndim) for axis in axes)
    if len(set(found)) < len(found):
        x.owner.refuse(f"{op} got the same axis twice in {tuple(axes)}")
    return found


def reshape(x: Node, shape: Sequence[int]) -> Node:
    known = math.prod(n for n in shape if n != -1)
    target = tuple(x.size // known if n == -1 and known else n for n in shape)
    if math.prod(target) != x.size or any(n < 0 for n in target) or list(shape).count(-1) > 1:
        x.owner.refuse(f"reshape cannot give an array of shape {x.shape} the shape {tuple(shape)}")
    if x.label == "reshape":
        x = x.operands[0]
    position = reshaped(coordinates(target), target, x.shape)
    inverse = reshaped(coordinates(x.shape), x.shape, target)
    return view(x, "reshape", target, position, inverse=inverse)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    axes = axes_of(x, "transpose", axes)
    if len(axes) != x.ndim:
        x.owner.refuse(f"transpose needs {x.ndim} axes for shape {x.shape}, but got {axes}")
    shape = [x.shape[axis] for axis in axes]
    new, old = coordinates(shape), coordinates(x.shape)
    position = [new[axes.index(axis)] for axis in range(x.ndim)]
    return view(x, "transpose", shape, position, inverse=tuple(old[axis] for axis in axes))


def regroup(x: Node, *groups: Sequence[int]) -> Node:
    """With one axis for each group of axes, which are joined in the order given."""
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return reshape(transpose(x, [axis for group in groups for axis in group]), shape)


def swap(x: Node, first: int = -1, second: int = -2) -> Node:
    axes = list(range(x.ndim))
    first, second = axis_of(x, "transpose", first), axis_of(x, "transpose", second)
    axes[first], axes[second] = second, first
    return transpose(x, axes)


def move(x: Node, sources: Sequence[int], targets: Sequence[int]) -> Node:
    sources, targets = axes_of(x, "moveaxis", sources), axes_of(x, "moveaxis", targets)
    if len(sources) != len(targets):
        x.owner.refuse(f"moveaxis needs a target for each of the axes {sources}, not {targets}")
    axes = [axis for axis in range(x.ndim) if axis not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        axes.insert(target, source)
    return transpose(x, axes)


def expand_dims(x: Node, axes: Sequence[int]) -> Node:
    ndim, rest = x.ndim + len(axes), iter(x.shape)
    added = axes_of(x, "expand_dims", axes, ndim)
    return reshape(x, [1 if axis in added else next(rest) for axis in range(ndim)])


def squeeze(x: Node, axes: Sequence[int]) -> Node:
    dropped = axes_of(x, "squeeze", axes)
    if any(x.shape[axis] != 1 for axis in dropped):
        x.owner.refuse(f"squeeze cannot drop the axes {tuple(axes)} of shape {x.shape}")
    return reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    added = len(shape) - x.ndim
    if added < 0 or any(n != 1 and n != m for n, m in zip(x.shape, shape[added:], strict=True)):
        x.owner.refuse(f"an array of shape {x.shape} cannot be broadcast to {tuple(shape)}")
    if all(m == 1 or n != 1 for n, m in zip((1,) * added + x.shape, shape, strict=True)):
        return reshape(x, shape)
    pairs = zip(coordinates(shape)[added:], x.shape, strict=True)
    return view(x, "broadcast", shape, [index if n > 1 else Index() for index, n in pairs])


def broadcast_together(op: str, xs: Sequence[Node]) -> list[Node]:
    if (shape := broadcast_shapes([x.shape for x in xs])) is None:
        shapes = " and ".join(str(x.shape) for x in xs)
        xs[0].owner.refuse(f"{op} cannot broadcast the shapes {shapes} together")
    return [broadcast(x, shape) for x in xs]


def _replaced(items: Sequence[T], axis: int, new: T) -> list[T]:
    return [new if i == axis else item for i, item in enumerate(items)]


def slice_(x: Node, axis: int, part: slice) -> Node:
    if part.step == 0:
        x.owner.refuse("a slice cannot have a step of 0")
    start, step, length = sliced(x.shape[axis], part)
    shape = _replaced(x.shape, axis, length)
    at = coordinates(shape)
    return view(x, "slice", shape, _replaced(at, axis, at[axis] * step + start))


def flip(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes_of(x, "flip", axes):
        x = slice_(x, axis, slice(None, None, -1))
    return x


def select(x: Node, axis: int, index: int) -> Node:
    if not -x.shape[axis] <= index < x.shape[axis]:
        x.owner.refuse(f"the index {index} is outside axis {axis} of shape {x.shape}")
    return squeeze(slice_(x, axis, slice(index, index + 1 or None)), [axis])


def place(x: Node, axis: int, extent: int, start: int, step: int = 1, fill: float = 0) -> Node:
    """The opposite of a slice: an array with `x` at `start::step` of an axis, and `fill` around."""
    shape = _replaced(x.shape, axis, extent)
    at = coordinates(shape)
    moved = at[axis] - start
    position = _replaced(at, axis, moved // step)
    return view(x, "pad", shape, position, fill=fill, guards=[(moved % step, 1)])


def pad(x: Node, widths: Sequence[Sequence[int]], fill: float = 0) -> Node:
    """`widths` gives what goes before and after each axis. A negative width cuts."""
    shape = [n + before + after for n, (before, after) in zip(x.shape, widths, strict=True)]
    position = [index - width[0] for index, width in zip(coordinates(shape), widths, strict=True)]
    return view(x, "pad", shape, position, fill=fill)


def tile(x: Node, counts: Sequence[int]) -> Node:
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    counts = (1,) * (x.ndim - len(counts)) + tuple(counts)
    shape = [n * count for n, count in zip(x.shape, counts, strict=True)]
    pairs = zip(coordinates(shape), x.shape, strict=True)
    return view(x, "tile", shape, [index % max(n, 1) for index, n in pairs])


def repeat(x: Node, axis: int, count: int) -> Node:
    """Each element `count` times in a row."""
    shape = _replaced(x.shape, axis, x.shape[axis] * count)
    at = coordinates(shape)
    return view(x, "repeat", shape, _replaced(at, axis, at[axis] // max(count, 1)))


def windows(x: Node, axis: int, size: int, step: int = 1) -> Node:
    """With `axis` counting the windows that slide along it, and a new last axis within each."""
    shape = [*_replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size]
    *at, tap = coordinates(shape)
    return view(x, "windows", shape, _replaced(at, axis, at[axis] * step + tap))


def diagonal(x: Node, first: int, second: int, above: int = 0) -> Node:
    """The diagonal of two axes, as a new last axis."""
    first, second = axes_of(x, "diagonal", [first, second])
    down, right = max(-above, 0), max(above, 0)
    length = max(min(x.shape[first] - down, x.shape[second] - right), 0)
    shape = [*(n for axis, n in enumerate(x.shape) if axis not in (first, second)), length]
    *rest, along = coordinates(shape)
    moved = {first: along + down, second: along + right}
    return view(x, "diagonal", shape, [moved.get(a) or rest.pop(0) for a in range(x.ndim)])
