"""Launches whose arguments hold sizes that vary: what their code may assume, and their values."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tilec.graph.model.sizes import Size, Sizes, known_divisor, typical
from tilec.ir.types import ArrayFacts
from tilec.runtime.facts import VECTOR_BYTES
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import Launch, LaunchSequence, refs_in

Evaluate = Callable[[Any], int]  # It gives an int back unchanged.


def sizes_in(*things: Any) -> Iterator[Size]:
    for x in things:
        if isinstance(x, Launch):
            yield from sizes_in(*x.grid, *x.args)
        elif isinstance(x, Ref):
            yield from sizes_in(*x.shape, *x.strides, x.offset)
        elif isinstance(x, Size):
            yield x


def varies(thing: Any) -> bool:
    return next(sizes_in(thing), None) is not None


def evaluated(x: Any, evaluate: Evaluate) -> Any:
    """A launch, a `Ref` or a number, with ints for its sizes."""
    if isinstance(x, Launch):
        args = tuple(evaluated(arg, evaluate) for arg in x.args)
        return Launch(x.kernel, tuple(map(evaluate, x.grid)), args)
    if not isinstance(x, Ref):
        return evaluate(x)
    shape, strides = (tuple(map(evaluate, numbers)) for numbers in (x.shape, x.strides))
    return replace(x, shape=shape, strides=strides, offset=evaluate(x.offset))


def steadied(ref: Ref) -> Ref:
    """A launch would make up the stride of an axis of one element from the sizes that vary."""
    pairs = zip(ref.shape, ref.strides, strict=True)
    strides = tuple(VECTOR_BYTES if _is_one(n) and not step else step for n, step in pairs)
    return replace(ref, strides=strides) if varies(ref) else ref


def lasting_facts(ref: Ref) -> ArrayFacts:
    """Those that hold at every size, so that no new size needs new code."""
    vector, size = VECTOR_BYTES // ref.dtype.itemsize, ref.dtype.itemsize
    axes = [axis for axis in zip(ref.shape, ref.strides, strict=True) if not _is_one(axis[0])]
    reach, overlaps = 0, False
    for extent, stride in sorted(axes, key=lambda axis: typical(axis[1])):
        overlaps, reach = overlaps or stride <= reach, reach + stride * (extent - 1)
    return ArrayFacts(
        extents=tuple(1 if _is_one(n) else None for n in ref.shape),
        extent_divisors=tuple(math.gcd(16, known_divisor(n)) for n in ref.shape),
        strides=tuple(1 if _is_one(n) else None for n in ref.strides),
        stride_divisors=tuple(math.gcd(vector, known_divisor(n)) for n in ref.strides),
        alignment=math.gcd(VECTOR_BYTES, known_divisor(ref.offset) * size),
        self_overlap=overlaps,
        small=(reach + 1) * size <= 2**31,
        nonempty=all(stride > 0 for _, stride in axes),
    )


def _is_one(n: int) -> bool:
    return not isinstance(n, Size) and n == 1


class VaryingSequence:
    """Gives a sequence of launches for any values of a graph's symbols."""

    def __init__(self, template: LaunchSequence, sizes: Sizes) -> None:
        self.template = template
        starts = (x.offset * x.dtype.itemsize for y in template.launches for x in refs_in(y.args))
        found = {x.text: x for x in sizes_in(*template.launches, *template.allocations, *starts)}
        self.layouts: Any = sizes.values((x.shape, x.strides) for x in template.allocations)
        self.places = {text: i for i, text in enumerate(found)}
        self.numbers = sizes.values(found.values())  # Each size's value, at its place.
        self.at = functools.lru_cache(maxsize=16)(self._at)

    def _at(self, symbols: Sequence[int]) -> LaunchSequence:
        if not self.places:
            return self.template
        numbers, sequence = self.numbers(*symbols), copy.copy(self.template)

        def evaluate(n: Any) -> Any:
            return numbers[self.places[n.text]] if isinstance(n, Size) else n

        for name in ("launches", "outputs", "allocations"):
            setattr(sequence, name, [evaluated(x, evaluate) for x in getattr(sequence, name)])
        return sequence
