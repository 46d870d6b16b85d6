"""Reading and writing arrays: by tile and by element.

Every access tests its bounds unless told not to. What lies outside the array, a negative index
included, reads as padding and is not written.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
    """Cut an array into tiles of `shape`, and read the one at `index`.

    Elements outside the array read as padding, also where the whole tile is outside. A negative
    index is outside: it never counts from the end. The load sees the block's own earlier stores.

    Args:
        array: An array argument, or a view of one.
        index: A signed scalar for each axis, which counts tiles, not elements. For a vector it need
            not be in a tuple.
        shape: A positive constant for each axis. `()` reads one element, as a scalar.
        order: Permutes the array's axes first: axis `i` of the tile, and of `index`, runs along the
            array's axis `order[i]`. "C" keeps them, and "F" reverses them.
        padding_mode: What lies outside the array. By default it is zero.
        check_bounds: False promises that every element is inside the array, and saves the test.
        latency: A hint from 1 to 10. A higher one asks for deeper prefetching.
        allow_tma: A hint. False keeps this access from using TMA.
        memory_order: `WEAK`, or `RELAXED` or `ACQUIRE` to read what another block writes.
        memory_scope: Any but `NONE` if there is such an order, and otherwise `NONE`.
        eviction_policy: A hint to the L2 cache: "evict_first" for data that is used once, or
            "evict_last" for data that should stay.

    Returns:
        A tile of `shape`, with the array's dtype.

    Example in a kernel:
        ```python
        # Given a = np.arange(10, dtype=np.int32).reshape(2, 5)
        print(ct.load(a, (0, 1), (2, 2)))  # [[2, 3], [7, 8]]
        print(ct.load(a, (0, 2), (2, 2)))  # [[4, 0], [9, 0]]
        print(ct.load(a, (1, 0), (2, 2), order="F"))  # [[2, 7], [3, 8]]
        print(ct.load(a, (1, 3), ()))  # 8
        ```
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
    """Write a tile where `load` would read one of its shape.

    Elements outside the array are not written. Two blocks that write one element race, unless a
    memory order says otherwise; the simulator reports that.

    Args:
        array: An array argument, or a view of one.
        index: A signed scalar for each axis, which counts tiles, not elements.
        tile: A tile of the array's rank, or a scalar, which is one element. It is converted only if
            the array's dtype is the common dtype of the two: float32 needs `astype` to go into
            float16.
        order: Permutes the array's axes first, as for `load`.
        check_bounds: False promises that every element is inside the array, and saves the test.
        latency: A hint, as for `load`.
        allow_tma: A hint, as for `load`.
        eviction_policy: A hint, as for `load`.
        memory_order: `WEAK`, or `RELAXED` or `RELEASE` to write what another block reads.
        memory_scope: Any but `NONE` if there is such an order, and otherwise `NONE`.

    Example in a kernel:
        ```python
        # Given a = np.zeros(5, np.int32)
        ct.store(a, 1, ct.astile((7, 8, 9), dtype=ct.int32))
        print(ct.load(a, 0, 5))  # [0, 0, 0, 7, 8]
        ```
    """
    axes = _axis_order(order, checked_array(array).ndim)
    value = cast_implicitly(tile, array.dtype, "tile")
    view = array.tiled_view(_array_shape(value.shape, axes))
    if value.shape:
        value = permute(value, _by_array_axis(range(value.ndim), axes, "order"))
    attrs = access.options(check_bounds, latency, allow_tma, eviction_policy)
    attrs |= access.ordering("a store", memory_order, memory_scope)
    view._store(_by_array_axis(checks.items(index), axes, "index"), value, attrs)


def num_tiles(array: Array, /, axis: int, shape: Shape, order: Order = "C") -> Tile:
    """How many tiles cover an array along one axis, counting a last one that hangs over.

    Args:
        array: An array argument, or a view of one.
        axis: An axis of the tile.
        shape: The tile's, as for `load`.
        order: Permutes the array's axes first, as for `load`.

    Returns:
        An int32 scalar.

    Example in a kernel:
        ```python
        # Given a = np.zeros((4, 100), np.float32)
        print(ct.num_tiles(a, 1, (4, 32)))  # 4
        ```
    """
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
    """Read the elements at any indices.

    A negative index is outside the array: it never counts from the end. Indices that the compiler
    can see to be consecutive give wide accesses.

    Args:
        array: An array argument, or a view of one.
        indices: An integer tile or scalar for each axis, which count elements and broadcast
            together. For a vector it need not be in a tuple.
        mask: Bools that broadcast to the indices. Where it is false, nothing is read.
        padding_value: The result where `mask` is false or an index is outside. It broadcasts to the
            indices, and converts as in `store`.
        check_bounds: False promises that every index that `mask` leaves is inside the array.
        latency: A hint, as for `load`.
        eviction_policy: A hint, as for `load`.

    Returns:
        A tile in the shape of the indices, with the array's dtype.

    Example in a kernel:
        ```python
        # Given a = np.arange(6, dtype=np.int32).reshape(3, 2)
        rows, cols = ct.astile((2, 0, -1), dtype=ct.int32), ct.arange(2, dtype=ct.int32)
        print(ct.gather(a, (rows[:, None], cols), padding_value=9))  # [[4, 5], [0, 1], [9, 9]]
        ```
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
    """Write the elements that `gather` would read.

    Indices outside the array are skipped. Of repeated ones any may win: `atomic_add` sums them.

    Args:
        array: An array argument, or a view of one.
        indices: An integer tile or scalar for each axis, as for `gather`.
        value: A tile or a number that broadcasts to the indices, and converts as in `store`.
        mask: Bools that broadcast to the indices. Where it is false, nothing is written.
        check_bounds: False promises that every index that `mask` leaves is inside the array.
        latency: A hint, as for `load`.
        eviction_policy: A hint, as for `load`.

    Example in a kernel:
        ```python
        # Given a = np.zeros(5, np.int32)
        i = ct.arange(4, dtype=ct.int32)
        ct.scatter(a, 2 * i, i + 1, mask=i != 1)
        print(ct.load(a, 0, 5))  # [1, 0, 0, 0, 3]
        ```
    """
    target = checked_array(array).ir
    attrs = access.options(check_bounds, latency, eviction_policy=eviction_policy)
    access.indexed(ops.scatter, target, indices, mask, {"value": value}, **attrs)


@dataclass(frozen=True, init=False)
class Slice(Compound):
    """A run of elements along one axis, for `load_advanced_indexing` and its store.

    Args:
        start: The first element: a signed scalar, which may be a run-time value.
        length: How many there are: a positive constant.

    Example in a kernel:
        ```python
        columns = ct.Slice(ct.bid(0) + 3, 16)
        print(columns.start, columns.length)  # 3 16
        ```
    """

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
    """Read chosen rows: one axis has a vector of indices, and each other axis a `Slice`.

    Args:
        array: An array of rank 2 or more.
        indices: A tuple of one integer vector, in any place, and a `Slice` for each other axis.
            Both count elements.
        padding_mode: What lies outside the array. By default it is zero.
        latency: A hint, as for `load`.
        allow_tma: A hint, as for `load`.
        eviction_policy: A hint, as for `load`.

    Returns:
        A tile whose extents are the lengths of the vector and of the slices.

    Example in a kernel:
        ```python
        # Given a = np.arange(12, dtype=np.int32).reshape(3, 4)
        rows = ct.astile((2, 0), dtype=ct.int32)
        print(ct.load_advanced_indexing(a, (rows, ct.Slice(2, 3))))  # [[10, 11, 0], [2, 3, 0]]
        ```
    """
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
    """Write the elements that `load_advanced_indexing` would read.

    What lies outside the array is skipped, and of repeated indices any may win.

    Args:
        array: An array of rank 2 or more.
        indices: A tuple of one integer vector, in any place, and a `Slice` for each other axis.
        tile: The values, in exactly the shape that the indices give. It converts as in `store`.
        latency: A hint, as for `load`.
        allow_tma: A hint, as for `load`.
        eviction_policy: A hint, as for `load`.

    Example in a kernel:
        ```python
        # Given a = np.zeros((3, 2), np.int32)
        rows = ct.astile((2, 0), dtype=ct.int32)
        ct.store_advanced_indexing(a, (rows, ct.Slice(1, 1)), ct.ones((2, 1), ct.int32))
        print(ct.load(a, (0, 0), (3, 2)))  # [[0, 1], [0, 0], [0, 1]]
        ```
    """
    lines = _outer_indices(array, indices)
    access.options(allow_tma=allow_tma)
    shape = common_shape(*(line.shape for line in lines))
    if checks.tile(tile, "tile").shape != shape:
        checks.refuse("tile", f"of the indices' shape, {shape}", tile)
    scatter(array, lines, tile, latency=latency, eviction_policy=eviction_policy)
