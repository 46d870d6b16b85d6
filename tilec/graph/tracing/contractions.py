"""NumPy's sums of products over named axes. Each pair of operands is one matrix product."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilec.graph.model import maths, products, reductions, views
from tilec.graph.model.nodes import Node, Nodes
from tilec.graph.tracing.promotion import as_axes, promoted


def _contract(
    a: Node, left: Sequence[Any], b: Node, right: Sequence[Any], kept: Sequence[Any]
) -> tuple[Node, list[Any]]:
    """Multiply arrays whose axes have labels, and sum over the shared ones that are not kept."""
    extents = dict(zip(left, a.shape, strict=True))
    for label, n in zip(right, b.shape, strict=True):
        if extents.setdefault(label, n) != n:
            a.owner.refuse(f"the product cannot match the shapes {a.shape} and {b.shape}")
    batch = [x for x in left if x in right and x in kept]
    summed = [x for x in left if x in right and x not in kept]
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]
    a = views.regroup(a, *([left.index(x) for x in part] for part in (batch, rows, summed)))
    b = views.regroup(b, *([right.index(x) for x in part] for part in (batch, summed, columns)))
    found = products.product(a, b)
    labels = batch + rows + columns
    return maths.cast(views.reshape(found, [extents[x] for x in labels]), a.dtype), labels


def tensordot(owner: Nodes, a: Any, b: Any, axes: Any = 2) -> Node:
    x, y = promoted(owner, [a, b])
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = as_axes(x, "tensordot", first), as_axes(y, "tensordot", second)
    if len(first) != len(second):
        owner.refuse(f"tensordot needs as many axes on each side, but got {first} and {second}")
    right = [first[second.index(i)] if i in second else x.ndim + i for i in range(y.ndim)]
    return _contract(x, range(x.ndim), y, right, ())[0]


def dot(owner: Nodes, a: Any, b: Any) -> Node:
    x, y = promoted(owner, [a, b])
    if not x.ndim or not y.ndim:
        return maths.mul(x, y)
    return tensordot(owner, x, y, (-1, -min(y.ndim, 2)))


def outer(owner: Nodes, a: Any, b: Any) -> Node:
    x, y = promoted(owner, [a, b])
    return maths.mul(views.reshape(x, (-1, 1)), views.reshape(y, (1, -1)))


def einsum(owner: Nodes, subscripts: str, *operands: Any, optimize: Any = False) -> Node:
    """The operands are multiplied from left to right."""
    xs = promoted(owner, operands)
    given, arrow, wanted = str(subscripts).replace(" ", "").partition("->")
    parts, extra, longest = given.split(","), "0123456789", 0  # Labels for an ellipsis's axes.
    for i, (x, part) in enumerate(zip(xs, parts, strict=False)):
        count = x.ndim - len(part) + 3 if "..." in part else 0
        parts[i], longest = part.replace("...", extra[len(extra) - count :]), max(longest, count)
    joined = "".join(parts)
    if not arrow:
        once = sorted(x for x in joined if joined.count(x) == 1 and x not in extra)
        wanted = "..." + "".join(once)
    wanted = wanted.replace("...", extra[len(extra) - longest :])
    ranks_fit = [len(set(part)) for part in parts] == list(map(len, parts)) == [x.ndim for x in xs]
    if not ranks_fit or not set(wanted) <= set(joined):
        shapes = " and ".join(str(x.shape) for x in xs)
        owner.refuse(f"einsum cannot apply {subscripts!r} to the shapes {shapes}")
    result, labels = xs[0], list(parts[0])
    for i in range(1, len(xs)):
        kept = wanted + "".join(parts[i + 1 :])
        result, labels = _contract(result, labels, xs[i], parts[i], kept)
    summed = [axis for axis, label in enumerate(labels) if label not in wanted]
    result = reductions.sum_out(result, summed)
    labels = [label for label in labels if label in wanted]
    return views.transpose(result, [labels.index(label) for label in wanted])
