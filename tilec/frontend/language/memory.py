"""Reading and writing arrays: by tile, by element, and atomically.

Every access tests its bounds unless told not to. What lies outside the array, a negative index
included, reads as padding and is not written.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilec.frontend.language import access, checks
from tilec.frontend.language.arrays import Array, checked_array
from tilec.frontend.language.creation import arange
from tilec.frontend.language.enums import MemoryOrder, MemoryScope, PaddingMode
from tilec.frontend.language.promotion import cast, cast_implicitly, common_shape
from tilec.frontend.language.shapes import permute, reshape, tile_index
from tilec.frontend.language.tile import Compound, Operand, Shape, Tile
from tilec.ir import ops

Order = str | tuple[int, ...]


def _axis_order(order: Any, rank: int) -> tuple[int, ...]:
    """The axis of the array that each axis of the tile runs along."""
    if not isinstance(order, str):
        return checks.permutation(order, rank, "order")
    if order not in ("C", "F"):
        checks.refuse("order", '"C", "F" or a permutation of the axes', order)
    return tuple(range(rank))[:: 1 if order == "C" else -1]


def _by_array_axis(values: Sequence[Any], axes: Sequence[int], what: str) -> tuple[Any, ...]:
    checks.one_per_axis(values, len(axes), what)
    return tuple(values[axes.index(axis)] for axis in range(len(axes)))


def _array_shape(shape: Any, axes: Sequence[int]) -> tuple[int, ...]:
    extents = checks.shape(shape)
    return extents and _by_array_axis(extents, axes, "the tile's shape")


def load(
    array: Array,
    /,
    index: Any,
    shape: Shape,
    *,
    order: Order = "C",
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
    eviction_policy: str | None = None,
) -> Tile:
    """Cut the array into tiles of `shape`, and read the one at `index`, which counts tiles.

    `order` permutes the array's axes first, and "F" reverses them. A `shape` of () reads one
    element. `latency`, from 1 to 10, asks for deeper prefetching. `eviction_policy` is a hint to
    the L2 cache: "evict_first" for data that is used once, and "evict_last" for data to keep there.
    """
    axes = _axis_order(order, checked_array(array).ndim)
    view = array.tiled_view(_array_shape(shape, axes), padding_mode=padding_mode)
    attrs = access.options(check_bounds, latency, allow_tma, eviction_policy)
    attrs |= access.ordering("a load", memory_order, memory_scope)
    tile = view._load(_by_array_axis(checks.items(index), axes, "index"), attrs)
    return permute(tile, axes) if tile.shape else tile


def store(
    array: Array,
    /,
    index: Any,
    tile: Operand,
    *,
    order: Order = "C",
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
    eviction_policy: str | None = None,
) -> None:
    """Write a tile where `load` would read one of its shape. A scalar is one element."""
    axes = _axis_order(order, checked_array(array).ndim)
    value = cast_implicitly(tile, array.dtype, "tile")
    view = array.tiled_view(_array_shape(value.shape, axes))
    if value.shape:
        value = permute(value, _by_array_axis(range(value.ndim), axes, "order"))
    attrs = access.options(check_bounds, latency, allow_tma, eviction_policy)
    attrs |= access.ordering("a store", memory_order, memory_scope)
    view._store(_by_array_axis(checks.items(index), axes, "index"), value, attrs)


def num_tiles(array: Array, /, axis: int, shape: Shape, order: Order = "C") -> Tile:
    """How many tiles of `shape` cover the array along `axis` of the tile, as int32."""
    axes = _axis_order(order, checked_array(array).ndim)
    view = array.tiled_view(_array_shape(shape, axes))
    return view.num_tiles(axes[checks.axis(axis, array.ndim)])


def gather(
    array: Array,
    indices: Any,
    /,
    *,
    mask: Tile | None = None,
    padding_value: Operand = 0,
    check_bounds: bool = True,
    latency: int | None = None,
    eviction_policy: str | None = None,
) -> Tile:
    """The elements at `indices`: an integer tile for each axis, which broadcast together.

    The result is `padding_value` where an index is outside the array or `mask` is false.
    """
    source, values = checked_array(array).ir, {"padding_value": padding_value}
    attrs = access.options(check_bounds, latency, eviction_policy=eviction_policy)
    return Tile(access.indexed(ops.gather, source, indices, mask, values, **attrs)[0])


def scatter(
    array: Array,
    indices: Any,
    value: Operand,
    /,
    *,
    mask: Tile | None = None,
    check_bounds: bool = True,
    latency: int | None = None,
    eviction_policy: str | None = None,
) -> None:
    """Write `value` to the elements that `gather` would read. Of repeated indices, any may win."""
    target, attrs = (
        checked_array(array).ir,
        access.options(check_bounds, latency, eviction_policy=eviction_policy),
    )
    access.indexed(ops.scatter, target, indices, mask, {"value": value}, **attrs)


@dataclass(frozen=True, init=False)
class Slice(Compound):
    """For advanced indexing: `length` elements, a positive constant, from element `start`."""

    varying = ("start",)

    start: Tile
    length: int

    def __init__(self, start: Operand, length: int, /) -> None:
        object.__setattr__(self, "start", checks.signed_scalar(start, "start"))
        object.__setattr__(self, "length", *checks.shape((length,), "length"))


def _outer_indices(array: Any, indices: Any) -> tuple[Tile, ...]:
    """Turn a vector of indices and some slices into the indices of a gather."""
    rank = checked_array(array).ndim
    if rank < 2:
        checks.refuse("array", "of rank 2 or more", array, "use gather or scatter")
    entries = checks.one_per_axis(checks.items(indices), rank, "indices")
    vectors = [entry for entry in entries if not isinstance(entry, Slice)]
    if len(vectors) != 1 or not isinstance(vectors[0], Tile) or vectors[0].ndim != 1:
        checks.refuse("indices", "one 1-D tile, with a Slice for every other axis", indices)
    lines = []
    for axis, entry in enumerate(entries):
        if isinstance(entry, Slice):
            (start,) = tile_index(entry.start, 1)
            entry = arange(entry.length, dtype=start.dtype, start=start)
        lines.append(reshape(entry, tuple(-1 if i == axis else 1 for i in range(rank))))
    return tuple(lines)


def load_advanced_indexing(
    array: Array,
    indices: tuple[Tile | Slice, ...],
    /,
    *,
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    latency: int | None = None,
    allow_tma: bool | None = None,
    eviction_policy: str | None = None,
) -> Tile:
    """Read chosen rows: one axis has a vector of indices, and each other axis has a `Slice`."""
    lines = _outer_indices(array, indices)
    access.options(allow_tma=allow_tma)
    padding = cast(access.padding(padding_mode, array.dtype), array.dtype)
    return gather(
        array, lines, padding_value=padding, latency=latency, eviction_policy=eviction_policy
    )


def store_advanced_indexing(
    array: Array,
    indices: tuple[Tile | Slice, ...],
    tile: Tile,
    /,
    *,
    latency: int | None = None,
    allow_tma: bool | None = None,
    eviction_policy: str | None = None,
) -> None:
    """Write the elements that `load_advanced_indexing` would read."""
    lines = _outer_indices(array, indices)
    access.options(allow_tma=allow_tma)
    shape = common_shape(*(line.shape for line in lines))
    if checks.tile(tile, "tile").shape != shape:
        checks.refuse("tile", f"of the indices' shape, {shape}", tile)
    scatter(array, lines, tile, latency=latency, eviction_policy=eviction_policy)


def atomic_cas(
    array: Array,
    indices: Any,
    expected: Operand,
    desired: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically write `desired` to each element that equals `expected`; give the old values."""
    attrs = access.options(check_bounds) | access.ordering("an atomic", memory_order, memory_scope)
    target = checked_array(array).ir
    return access.atomic("cas", target, indices, None, [expected, desired], **attrs)


class _Atomic(Protocol):
    def __call__(
        self,
        array: Array,
        indices: Any,
        update: Operand,
        /,
        *,
        check_bounds: bool = ...,
        memory_order: MemoryOrder = ...,
        memory_scope: MemoryScope = ...,
    ) -> Tile:
        """Atomically combine `update` into the elements at `indices`; give the old values."""


def _atomic(combine: str, new_value: str) -> _Atomic:
    def function(
        array: Array,
        indices: Any,
        update: Operand,
        /,
        *,
        check_bounds: bool = True,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        attrs = access.options(check_bounds)
        attrs |= access.ordering("an atomic", memory_order, memory_scope)
        return access.atomic(combine, checked_array(array).ir, indices, None, [update], **attrs)

    function.__name__ = function.__qualname__ = f"atomic_{combine}"
    function.__doc__ = (
        f"Atomically set each element `x` at `indices` to `{new_value}`, and give the old values.\n"
        "\nIndices are as for `gather`. Repeated ones all take effect, in any order."
    )
    return function


atomic_add = _atomic("add", "x + update")
atomic_min = _atomic("min", "minimum(x, update)")
atomic_max = _atomic("max", "maximum(x, update)")
atomic_and = _atomic("and", "x & update")
atomic_or = _atomic("or", "x | update")
atomic_xor = _atomic("xor", "x ^ update")
atomic_xchg = _atomic("xchg", "update")
