"""How an access to global memory runs through addresses, and the thread layouts that suit it.

Take a tile of 8 rows and 64 halves in a column-major array. Its row bits are 64, 128 and 256, and
they walk through adjacent elements, so its `Access` is

    order  = (64, 128, 256, 1, 2, 4, 8, 16, 32)
    run    = 3    the first three bits are contiguous
    vector = 3    and one 16-byte instruction can take them all, if the array is aligned

For one warp, `coalesced` leaves those three to the registers, and gives the lanes (1, 2, 4, 8, 16).
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from itertools import takewhile

from tilec.codegen.layout.linear import Layout, thread_layout
from tilec.codegen.layout.shared import VECTOR_BYTES
from tilec.codegen.layout.trim import Trim
from tilec.codegen.target import SECTOR, Target
from tilec.ir import dtypes, ops
from tilec.ir.analysis.aliasing import divisor_of
from tilec.ir.analysis.contiguity import Patterns
from tilec.ir.bits import axis_bits, bits_of, log2
from tilec.ir.core import Op, Value
from tilec.ir.types import ArrayFacts, ArrayType, TileType, Type

LINE_BYTES = 128
WINDOWS = (ops.load, ops.store)
ACCESSES = (*WINDOWS, ops.gather, ops.scatter, ops.atomic, ops.atomic_cas)
SUMMED_IN_VECTORS = (dtypes.float32, dtypes.float16, dtypes.bfloat16)


@dataclass(frozen=True)
class Access:
    shape: tuple[int, ...]
    order: tuple[int, ...]  # The tile's bits, those that move the address least first.
    run: int  # So many of them walk through adjacent elements.
    vector: int  # So many may share an instruction: aligned, and with one mask.
    itemsize: int
    # If the array's end along this axis may cut a vector, which then goes element by element.
    ragged_axis: int | None = None
    uncut: int = 0  # Then, so many of the vector's bits make a piece that is never cut.
    is_window: bool = False  # Of an atomic: its indices count through one aligned tile.
    extents: tuple[int, ...] | None = None  # Of a padded tile: the part that is accessed,
    needed: tuple[int, ...] | None = None  # and the part that its users need.

    @property
    def trim(self) -> Trim:
        return Trim.of(self.shape, self.extents)

    @property
    def steps(self) -> tuple[int, ...]:
        """The true shape, by which a window's index counts."""
        return self.extents or self.shape

    @property
    def bytes(self) -> int:
        return self.itemsize * math.prod(self.steps)

    @property
    def size(self) -> int:
        return 1 << len(self.order)

    def without_cuts(self) -> Access:
        """With only the vectors that are wholly inside the array or wholly outside."""
        if self.ragged_axis is None:
            return self
        return replace(self, vector=self.uncut, ragged_axis=None, uncut=0)

    def vector_bits(self, layout: Layout) -> tuple[int, ...]:
        return tuple(takewhile(lambda bit: not bit & layout.mask, self.order[: self.vector]))

    def suits(self, layout: Layout, *, is_atomic: bool = False) -> bool:
        """Whether `layout` does better than a change to the best one.

        It does if an instruction takes whole sectors at full width. Beside a wider dtype it may
        be narrower than that, and then it must take whole cache lines, unless it is an
        atomic: L2 does those sector by sector in any case.
        """
        vector, best = self.vector_bits(layout), self.coalesced(1 << len(layout.columns))
        unit = SECTOR if is_atomic or len(vector) >= len(self.vector_bits(best)) else LINE_BYTES
        return {*vector, *layout.lanes}.issuperset(
            self.order[: min(self.run, log2(unit // self.itemsize))]
        )

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def coalesced(self, threads: int, prefer: int | None = None) -> Layout:
        """The best layout. Bits in `prefer` become register bits where that costs nothing.

        By default a thread takes neighbouring rows, which share a bounds test and transpose well.
        """
        per_thread = max(len(self.order) - log2(threads), 0)
        rest = list(self.order[min(self.vector, per_thread) :])
        # The lanes must first complete a cache line, or a run that is shorter.
        line = self.order[: min(self.run, log2(LINE_BYTES // self.itemsize))]
        if prefer is None:
            prefer = sum(self.order[self.run :]) if (self.itemsize << self.run) >= 64 else 0
        for bit in [bit for bit in rest if bit & prefer and bit not in line]:
            if len(rest) > log2(threads):
                rest.remove(bit)
        return thread_layout(rest, threads)

    def in_vectors(self, vector: int, threads: int) -> Layout:
        """For `cp.async`: whole vectors even if threads are left over, and rows far apart.

        Such rows have the same swizzle, so one address in shared memory serves them all. A thread
        takes several cache lines of a row before a second row, as those differ by an immediate.
        """
        whole = len(list(takewhile(lambda bit: not bit & self.trim.cut, self.order)))
        line = max(min(self.run, whole, log2(LINE_BYTES // self.itemsize)), vector)
        rest = (*self.order[vector:line], *self.order[self.run :], *self.order[line : self.run])
        return thread_layout(rest, threads)


@functools.cache
def in_row_major(type: TileType) -> Access:
    """For a tile that no array constrains: as if it were stored densely."""
    order, itemsize = tuple(bits_of(type.size - 1)), type.dtype.itemsize
    vector = min(len(order), log2(VECTOR_BYTES // itemsize))
    return Access(type.shape, order, len(order), vector, itemsize)


def in_order_of(type: Type, places: Layout) -> Access:
    """For a tile whose elements lie at `places`, without the bits that make no difference.

    A swizzle adds only lower bits to a column, so it keeps their order.
    """
    assert isinstance(type, TileType)
    order = tuple(sorted(filter(places, bits_of(type.size - 1)), key=places))
    vector = min(len(order), log2(VECTOR_BYTES // type.dtype.itemsize))
    return Access(type.shape, order, len(order), vector, type.dtype.itemsize)


def accessed_tile(op: Op) -> TileType:
    tile = op.result if op.results else op["tile"]
    return TileType(tile.dtype, tile.shape)


def describe_access(op: Op, facts: ArrayFacts, patterns: Patterns, target: Target) -> Access:
    kind, tile = op.kind, accessed_tile(op)
    itemsize = tile.dtype.itemsize
    strides = list(map(divisor_of, facts.strides, facts.stride_divisors))
    # Every row starts at a multiple of this, in elements. An axis of one element moves nothing.
    aligned = [0 if n == 1 else s for n, s in zip(facts.extents, strides, strict=True)]
    if kind in WINDOWS:
        axis, order, run, width = _window(tile, facts)
    else:
        axis, order, run, width = _indexed(op.rest, facts, patterns, tile)
        mask = patterns[op["mask"]]
        same = takewhile(lambda bit: mask.steps[log2(bit)] == 0, order[:run])
        width = min(width, 1 << len(list(same)))
    is_window = kind is ops.atomic and _counts_through_a_tile(op, patterns)
    found = Access(
        tile.shape, order, run, 0, itemsize, is_window=is_window, extents=op.attrs["extents"]
    )
    if axis is None or not _has_vector_form(op, target):
        return found
    width = min(width, 1 << len(list(takewhile(lambda bit: not bit & found.trim.cut, order))))
    others = (stride for i, stride in enumerate(aligned) if i != axis)
    width = math.gcd(width, VECTOR_BYTES // itemsize, facts.alignment // itemsize, *others)
    extent = divisor_of(facts.extents[axis], facts.extent_divisors[axis])
    whole = math.gcd(width, extent) if op.attrs["check_bounds"] else width
    if whole < width and kind in WINDOWS:
        return replace(found, vector=log2(width), ragged_axis=axis, uncut=log2(whole))
    return replace(found, vector=log2(whole))


def _has_vector_form(op: Op, target: Target) -> bool:
    if op.kind is not ops.atomic:
        return bool(op.attrs["order"] == "weak")
    is_sum = op.attrs["combine"] == "add" and op.result.dtype in SUMMED_IN_VECTORS
    return is_sum and target.has("vector atomics")


def _counts_through_a_tile(op: Op, patterns: Patterns) -> bool:
    shape, array = op.result.shape, op["array"].type
    assert isinstance(array, ArrayType)
    if op.attrs["extents"] or len(op.rest) != len(shape) or set(patterns[op["mask"]].steps) != {0}:
        return False
    for axis, index in enumerate(op.rest):
        steps = Layout(axis_bits(shape, axis)).inverse(math.prod(shape)).columns
        is_aligned = patterns[index].steps == steps and not patterns[index].divisor % shape[axis]
        if not is_aligned or {index.dtype, array.index_dtype} != {dtypes.int32}:
            return False
    return True


Shape = tuple[int | None, tuple[int, ...], int, int]  # Contiguous axis, order, run, widest vector.


def _window(tile: TileType, facts: ArrayFacts) -> Shape:
    axes = sorted(range(len(tile.shape)), key=lambda axis: (facts.strides[axis] != 1, -axis))
    axes = [axis for axis in axes if tile.shape[axis] > 1]
    order = tuple(bit for axis in axes for bit in axis_bits(tile.shape, axis))
    if not axes or facts.strides[axes[0]] != 1:
        return None, order, 0, 1
    return axes[0], order, log2(tile.shape[axes[0]]), tile.shape[axes[0]]


def _indexed(indices: list[Value], facts: ArrayFacts, patterns: Patterns, tile: TileType) -> Shape:
    bits = bits_of(tile.size - 1)
    found: Shape = None, tuple(bits), 0, 1
    for axis, index in enumerate(indices):
        if facts.strides[axis] != 1:
            continue
        own, others = patterns[index], [patterns[x] for i, x in enumerate(indices) if i != axis]
        run: list[int] = []
        while (1 << len(run)) in own.steps:
            position = own.steps.index(1 << len(run))
            if any(other.steps[position] != 0 for other in others):
                break
            run.append(1 << position)
        if len(run) > found[2]:
            order = (*run, *(bit for bit in bits if bit not in run))
            found = axis, order, len(run), 1 << min(len(run), len(own.run()))
    return found
