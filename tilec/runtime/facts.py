"""What a launch tells the compiler about its arrays.

Every fact is true of the arrays at hand, and coarse, so that few variants serve many launches:
a 4112 x 80 float16 matrix is known only to have aligned rows of a multiple of 16 elements.
"""

import itertools
import math
from collections.abc import Collection, Sequence

from tilec.ir.types import ArrayFacts
from tilec.runtime.arrays import View

VECTOR_BYTES = 16  # The widest access; more alignment than this buys nothing.


def facts_of(views: Sequence[View]) -> ArrayFacts:
    """The facts that hold for each of `views`, which have one dtype and rank.

    They lack `alias_groups`, which depend on the other arguments.
    """
    vector = VECTOR_BYTES // views[0].dtype.itemsize
    extents = list(zip(*(view.shape for view in views), strict=True))
    strides = list(zip(*(view.strides for view in views), strict=True))
    return ArrayFacts(
        extents=tuple(map(_one_or_unknown, extents)),
        extent_divisors=tuple(
            _extent_divisor(sizes, vector if _one_or_unknown(steps) else 1)
            for sizes, steps in zip(extents, strides, strict=True)
        ),
        strides=tuple(map(_one_or_unknown, strides)),
        stride_divisors=tuple(math.gcd(vector, *steps) for steps in strides),
        alignment=math.gcd(VECTOR_BYTES, *(view.address for view in views)),
        self_overlap=any(map(_may_overlap_itself, views))
        or (len(views) > 1 and _spans_meet(views)),
        small=all(view.span <= 2**31 for view in views),
        nonempty=all(0 not in values for values in extents + strides),
    )


def common(a: ArrayFacts, b: ArrayFacts) -> ArrayFacts:
    """What both say."""

    def agreed(x: int | None, y: int | None) -> int | None:
        return x if x == y else None

    return ArrayFacts(
        extents=tuple(map(agreed, a.extents, b.extents)),
        extent_divisors=tuple(map(math.gcd, a.extent_divisors, b.extent_divisors)),
        strides=tuple(map(agreed, a.strides, b.strides)),
        stride_divisors=tuple(map(math.gcd, a.stride_divisors, b.stride_divisors)),
        alignment=min(a.alignment, b.alignment),
        self_overlap=a.self_overlap or b.self_overlap,
        small=a.small and b.small,
        nonempty=a.nonempty and b.nonempty,
    )


def _one_or_unknown(values: Collection[int]) -> int | None:
    return 1 if set(values) == {1} else None


def _extent_divisor(sizes: Collection[int], vector: int) -> int:
    """16, or else as much as decides whether a vector access can straddle the array's edge."""
    return 16 if math.gcd(16, *sizes) == 16 else math.gcd(vector, *sizes)


def _may_overlap_itself(view: View) -> bool:
    """False if each stride steps over everything that the smaller strides reach."""
    reach = 0
    for step, extent in sorted(zip(view.strides, view.shape, strict=True)):
        if extent > 1 and step <= reach:
            return 0 not in view.shape
        reach += step * max(extent - 1, 0)
    return False


def _spans_meet(views: Sequence[View]) -> bool:
    spans = sorted((view.address, view.address + view.span) for view in views if view.address)
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def alias_groups(arguments: Sequence[Sequence[View]]) -> list[tuple[int, ...]]:
    """For each argument, its groups: one for each set of arguments that share a base address."""
    users: dict[int, set[int]] = {}
    for position, views in enumerate(arguments):
        for view in views:
            if view.address:
                users.setdefault(view.address, set()).add(position)
    groups = sorted({tuple(sorted(group)) for group in users.values() if len(group) > 1})
    return [
        tuple(number for number, group in enumerate(groups) if position in group)
        for position in range(len(arguments))
    ]


def broken_promise(facts: ArrayFacts, view: View) -> str | None:
    """How `view` differs from what a kernel that was built beforehand assumes of it."""
    for word, values, fixed, divisors in (
        ("extent", view.shape, facts.extents, facts.extent_divisors),
        ("stride", view.strides, facts.strides, facts.stride_divisors),
    ):
        for axis, value in enumerate(values):
            if fixed[axis] not in (None, value):
                return f"the {word} {fixed[axis]} on axis {axis}, not {value}"
            if value % divisors[axis]:
                return f"a multiple of {divisors[axis]} as the {word} of axis {axis}, not {value}"
    if view.address % facts.alignment:
        return f"an address that is a multiple of {facts.alignment}"
    return None
