"""Addresses and bounds tests for the accesses of one thread to global memory.

An address is the thread's first element, plus strides times constants, plus an immediate. Offsets
are summed in 32 bits when the launch has shown that the array is small: the sum may wrap on the
way, but is exact for an element that is inside.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilec.codegen.layout.linear import Layout
from tilec.codegen.lower import promises
from tilec.codegen.lower.context import Context
from tilec.codegen.lower.shared import apply, is_kept
from tilec.codegen.lower.values import ArrayRef
from tilec.codegen.thread.code import INTEGER_BITS, Reg
from tilec.codegen.thread.integers import split_constant
from tilec.ir.analysis.aliasing import divisor_of
from tilec.ir.bits import axis_bits
from tilec.ir.core import Op, Value

LARGEST_IMMEDIATE = 1 << 23  # What fits in the instruction itself.


@dataclass(frozen=True)
class Place:
    pointer: Reg
    offset: int
    inside: Reg


def locate(
    cx: Context, op: Op, enabled: Reg, layout: Layout, keys: Sequence[int], vector: int
) -> list[Place]:
    """Where an access finds the vector at each key. `vector` is the mask of its bits."""
    places, trim = _places(cx, op, enabled, layout, keys, vector), op.attrs["access"].trim
    return [
        replace(place, inside=place.inside & is_kept(trim, layout, cx.thread, key))
        for key, place in zip(keys, places, strict=True)
    ]


def _places(
    cx: Context, op: Op, enabled: Reg, layout: Layout, keys: Sequence[int], vector: int
) -> list[Place]:
    array, indices, check_bounds = cx.array(op["array"]), op.rest, op.attrs["check_bounds"]
    if "mask" not in op.kind.operands:
        return _window(cx, op, enabled, layout, keys, vector)
    mask, tiles = cx.tile(op["mask"]), list(map(cx.tile, indices))
    if op.attrs["access"].is_window:
        first = [x.regs[0] for x in tiles]
        return _from_first(op, array, first, first, enabled & mask.regs[0], keys, vector)
    signs = [x.dtype.is_signed for x in indices]
    rows = [[x.regs[key] for x in tiles] for key in keys]
    tests = [_index_tests(array, row, signs) if check_bounds else [] for row in rows]
    shared = set.intersection(*map(set, tests))
    return [
        Place(*_element(array, row, signs), _conjunction(own, shared, enabled & mask.regs[key]))
        for key, row, own in zip(keys, rows, tests, strict=True)
    ]


def promise_inside(
    cx: Context, op: Op, layout: Layout, enabled: Reg, keys: Sequence[int], vector: int
) -> None:
    """Let the simulator check an access that tests no bounds."""
    array, access = cx.array(op["array"]), op.attrs["access"]
    if op.attrs["check_bounds"]:
        return
    if "mask" not in op.kind.operands:
        for index, size, extent in zip(op.rest, access.steps, array.extents, strict=True):
            promises.inside(origin(cx, index, size, extent) + (size - 1), extent, enabled)
        return
    masks = cx.tile(op["mask"]).regs
    mask = {key: masks[key] & is_kept(access.trim, layout, cx.thread, key) for key in keys}
    for index, extent in zip(op.rest, array.extents, strict=True):
        regs = cx.tile(index).regs
        ends = ((regs[key | end], mask[key]) for key in keys for end in (0, vector))
        for x, chosen in dict.fromkeys(ends):
            promises.inside(x, extent, enabled & chosen, signed=index.dtype.is_signed)


def origin(cx: Context, index: Value, size: int, extent: Reg) -> Reg:
    """A tile's first coordinate, unsigned. A far tile must not wrap back into the array."""
    f, x, bits = cx.f, cx.scalar(index), INTEGER_BITS[extent.type]
    if INTEGER_BITS[x.type] < bits:
        x = f.resize(x, extent.type, signed=index.dtype.is_signed)
    fits = x.low >= 0 and (x.high + 1) * size <= 2**bits
    if not fits and (size > 1 or x.type != extent.type):
        # Where the extent allows, coordinates stay positive, which makes their tests cheaper.
        far = 2**30 if 0 <= extent.low <= extent.high <= 2**30 else 2 ** (bits - 1)
        x = f.extreme("umin", x, -(-far // size))
    return f.resize(x, extent.type, signed=False) * size


def _window(
    cx: Context, op: Op, enabled: Reg, layout: Layout, keys: Sequence[int], vector: int
) -> list[Place]:
    array, shape = cx.array(op["array"]), op.attrs["access"].shape
    axes = zip(op.rest, op.attrs["access"].steps, array.extents, strict=True)
    origins = [origin(cx, *axis) for axis in axes]
    first = [
        start + cx.f.resize(apply(layout.then(to_axis), cx.thread), start.type, signed=False)
        for start, to_axis in zip(origins, _coordinates(shape), strict=True)
    ]
    return _from_first(op, array, origins, first, enabled, keys, vector)


def _coordinates(shape: tuple[int, ...]) -> list[Layout]:
    return [Layout(axis_bits(shape, axis)).inverse(math.prod(shape)) for axis in range(len(shape))]


def _from_first(
    op: Op,
    array: ArrayRef,
    origins: list[Reg],
    first: list[Reg],
    enabled: Reg,
    keys: Sequence[int],
    vector: int,
) -> list[Place]:
    """For a window, given the coordinates of its first element and of the thread's."""
    f, facts, shape = array.base.scope.emitter, array.facts, op.attrs["access"].shape
    along = _coordinates(shape)
    # One test serves all the coordinates within a multiple of what divides the extent.
    tests = []
    for axis in range(len(shape) if op.attrs["check_bounds"] else 0):
        divisor = divisor_of(facts.extents[axis], facts.extent_divisors[axis])
        unit = math.gcd(shape[axis], op.attrs["access"].steps[axis], divisor)
        start = origins[axis] if unit == shape[axis] else first[axis]
        lasts = [along[axis](key | vector) & -unit for key in keys]  # A vector's last element.
        tests.append((start, array.extents[axis], lasts))
    inside = _all_inside(tests, enabled, len(keys))

    base, places = _pointer(array, first, [True] * len(first)), []
    for key, ok in zip(keys, inside, strict=True):
        pointer, offset = base, 0
        for stride, to_axis in zip(array.strides, along, strict=True):
            step = to_axis(key) * array.type.dtype.itemsize
            if stride.is_constant and offset + step * stride.value < LARGEST_IMMEDIATE:
                offset += step * stride.value
            elif step:
                pointer = f.wide_mad(stride, step, pointer)
        places.append(Place(pointer, offset, ok))
    return places


def _all_inside(tests: list[tuple[Reg, Reg, list[int]]], enabled: Reg, count: int) -> list[Reg]:
    """Each test is (first coordinate, extent, offset of each key) for one axis.

    The axes on which all keys agree are folded into the room that is left on another, so that a
    key costs one comparison with a constant and holds no predicate from iteration to iteration.
    """
    f = enabled.scope.emitter
    common = f.all_of(
        [enabled, *(f.compare("ult", x, n) for x, n, offsets in tests if not any(offsets))]
    )
    varying = [test for test in tests if any(test[2])]
    found = [f.true if varying else common] * count
    for i, (x, extent, offsets) in enumerate(varying):
        room = extent - (x if x.low >= 0 else f.extreme("umin", x, extent))
        room = f.select(common, room, 0) if i == 0 else room
        found = [
            ok & f.compare("slt", f.like(room, n), room)
            for ok, n in zip(found, offsets, strict=True)
        ]
    return found


Test = tuple[Reg, Reg]  # An index, and the extent that it must be below as an unsigned number.


def _index_tests(array: ArrayRef, index: list[Reg], signs: list[bool]) -> list[Test]:
    f, tests = array.base.scope.emitter, []
    for x, signed, extent in zip(index, signs, array.extents, strict=True):
        wide = max(x.type, extent.type, key=INTEGER_BITS.__getitem__)
        x = f.resize(f.rejoin(_parts(x)), wide, signed=signed)
        tests.append((x, f.resize(extent, wide, signed=False)))
    return tests


def _conjunction(tests: list[Test], shared: set[Test], mask: Reg) -> Reg:
    """Predicates are few, so one that could be reused zeroes another test's extent instead."""
    f = mask.scope.emitter
    fixed = [test for test in tests if all(map(f.is_invariant, test))]
    own = [test for test in tests if test not in fixed and test not in shared]
    common = [test for test in tests if test not in fixed and test in shared]
    conditions = [mask]
    for group in filter(None, (fixed, common)):
        holds = f.all_of(f.compare("ult", *test) for test in group)
        if own and f.scope.outside_loops:
            x, extent = own.pop()
            holds = f.compare("ult", x, f.select(holds, extent, 0))
        conditions.append(holds)
    return f.all_of([*conditions, *(f.compare("ult", *test) for test in own)])


def _element(array: ArrayRef, index: list[Reg], signs: list[bool]) -> tuple[Reg, int]:
    f, itemsize = array.base.scope.emitter, array.type.dtype.itemsize
    offset, moved = 0, []
    for x, signed, stride in zip(index, signs, array.strides, strict=True):
        if array.facts.small:
            x = f.resize(x, "i32", signed=signed)
            base, constant = split_constant(x)
            step = constant * stride.value * itemsize if stride.is_constant else 0
            if 0 < step < LARGEST_IMMEDIATE - offset:
                x, offset = base or f.i32(0), offset + step
        moved.append(x)
    return _pointer(array, moved, signs), offset


def _pointer(array: ArrayRef, index: Sequence[Reg], signs: Sequence[bool]) -> Reg:
    f, itemsize = array.base.scope.emitter, array.type.dtype.itemsize
    type = "i32" if array.facts.small else "i64"
    terms = [
        part * f.resize(stride, type, signed=True)
        for x, signed, stride in zip(index, signs, array.strides, strict=True)
        for part in _parts(f.resize(x, type, signed=signed))
    ]
    return f.wide_mad(f.total(terms, type), itemsize, array.base)


def _parts(x: Reg) -> list[Reg]:
    """A sum's terms, if some change in the current loop and others do not."""
    f, (base, constant) = x.scope.emitter, split_constant(x)
    if base is None or base.op != "add":
        return [x]
    fixed, moving = sorted(base.args, key=lambda term: term.scope.depth)
    if not f.is_invariant(fixed) or f.is_invariant(moving):
        return [x]
    return [fixed + constant, f.opaque(moving) if moving.op in ("add", "sub") else moving]
