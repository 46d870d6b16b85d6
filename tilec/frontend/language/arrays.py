"""Arrays in global memory, lists of them, and the views that their methods make."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tilec.frontend.language import access, checks
from tilec.frontend.language.enums import MemoryOrder, MemoryScope, PaddingMode
from tilec.frontend.language.promotion import apply, broadcast, cast, cast_implicitly, promote
from tilec.frontend.language.shapes import reshape, tile_index
from tilec.frontend.language.tile import Compound, Operand, Shape, Tile
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, OpDef, Value
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileTypeError
from tilec.ir.types import ArrayType, ListType, TileType


@dataclass(frozen=True, eq=False, repr=False)
class Handle:
    """An array or a list in the IR, with the extents and strides that its annotation fixes."""

    ir: Value
    fixed_shape: tuple[int | None, ...]
    fixed_strides: tuple[int | None, ...]


class Array(Handle):
    """A strided array in global memory, which is what an array argument is inside a kernel.

    It takes no subscript and no arithmetic: read it with `load` or `gather`, and write it with
    `store` or `scatter`. Its dtype and rank are constants, and its extents are run-time values, so
    one compiled kernel serves many sizes.

    Example in a kernel:
        ```python
        # Given a = np.zeros((2, 5), np.float32)
        print(a.dtype, a.ndim, a.shape[1], a.strides[0])  # float32 2 5 5
        ```
    """

    @property
    def type(self) -> ArrayType:
        assert isinstance(self.ir.type, ArrayType)
        return self.ir.type

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes, as a constant."""
        return self.type.ndim

    @property
    def shape(self) -> tuple[Tile, ...]:
        """The extents: run-time scalars, except those that an `ArrayAnnotation` fixes."""
        known = [
            _sliced_extent(self.ir, i) if n is None else n for i, n in enumerate(self.fixed_shape)
        ]
        return tuple(self._measure(ops.extent, axis, n) for axis, n in enumerate(known))

    @property
    def strides(self) -> tuple[Tile, ...]:
        """The distance between neighbours along each axis, in elements."""
        return tuple(self._measure(ops.stride, i, n) for i, n in enumerate(self.fixed_strides))

    def _measure(self, op: OpDef, axis: int, known: int | None) -> Tile:
        if known is None:
            return Tile(op(self.ir, axis=axis))
        return Tile(TileType(self.type.index_dtype), known)

    def slice(self, /, axis: int, start: Operand, stop: Operand) -> Array:
        """A view of part of one axis. Nothing is copied.

        What lies past the view's end is outside, for every access, though the array may go on. So a
        view can hold one sequence of a packed batch.

        Args:
            axis: A constant. A negative one counts from the last.
            start: The first element: a signed scalar, from 0 up.
            stop: The element after the last, which is not less than `start`. The view has only the
                elements that the array has. With two constant bounds its `shape` is the constant
                `stop - start` all the same.

        Returns:
            An array of the same rank, whose indices count from `start`.

        Example in a kernel:
            ```python
            # Given a = np.arange(10, dtype=np.int32)
            print(ct.load(a.slice(0, 3, 6), 0, 4))  # [3, 4, 5, 0]
            ```
        """
        at = checks.axis(axis, self.ndim)
        first, last = checks.signed_scalar(start, "start"), checks.signed_scalar(stop, "stop")
        known = [n for n in (0, first.number, last.number) if n is not None]
        if known != sorted(known):
            checks.refuse("the bounds of a slice", "such that 0 <= start <= stop", (start, stop))
        bounds = (
            promote(x if x.number is None else x.number, self.type.index_dtype).ir
            for x in (first, last)
        )
        shape = tuple(None if i == at else n for i, n in enumerate(self.fixed_shape))
        return replace(self, ir=ops.slice_(self.ir, *bounds, axis=at), fixed_shape=shape)

    def tiled_view(
        self,
        tile_shape: Shape,
        *,
        padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
        traversal_steps: Shape | None = None,
    ) -> TiledView:
        """The array as a grid of tiles, so that their shape and padding are given once.

        Args:
            tile_shape: A positive constant for each axis, or `()` for single elements.
            padding_mode: What a load gives outside the array. By default it is zero.
            traversal_steps: For each axis, how many elements apart the tiles start. By default
                these are the tile's extents; less makes tiles overlap, and more skips elements.

        Returns:
            A `TiledView`.

        Example in a kernel:
            ```python
            # Given a = np.arange(10, dtype=np.int32)
            windows = a.tiled_view(4, traversal_steps=1)
            print(windows.load(3))  # [3, 4, 5, 6]
            ```
        """
        shape = checks.shape(tile_shape, "the tile's shape")
        steps = tuple(checks.one_per_axis(shape or (1,) * self.ndim, self.ndim, "the tile's shape"))
        if traversal_steps is not None:
            steps = checks.integers(traversal_steps, "traversal_steps")
            checks.one_per_axis(steps, self.ndim, "traversal_steps")
            if not all(0 < step < 2**31 for step in steps):
                checks.refuse("traversal_steps", "positive int32 values", steps)
        access.padding(padding_mode, self.dtype)
        return TiledView(self, shape, steps, padding_mode)

    def get_raw_memory(self, /) -> RawArrayMemory:
        """The array's memory, addressed by offsets from its first element, with no test of bounds.

        Returns:
            A `RawArrayMemory`.

        Example in a kernel:
            ```python
            # Given a = np.arange(6, dtype=np.int32).reshape(2, 3)
            print(a.get_raw_memory().load_offset(1 * a.strides[0] + 2))  # 5
            ```
        """
        return RawArrayMemory(Array(ops.flatten(self.ir), (None,), (1,)))

    @property
    def foreign_pointer(self) -> ForeignPointer:
        """The address of the first element, for `Array.from_foreign`. It has no arithmetic."""
        return ForeignPointer(ops.flatten(self.ir), (), ())

    @staticmethod
    def from_foreign(pointer: ForeignPointer, shape: Any, strides: Any) -> Array:
        """The memory of an array, with other extents and strides.

        It is a promise that these are not negative, and keep within the argument from which the
        pointer came. Elements may overlap. Such an array does not use TMA. If its strides may
        overlap, it has a gradient only if it is never written, and not in deterministic mode.

        Args:
            pointer: The `foreign_pointer` of an array. A pointer can only be held, and chosen by a
                branch or by `where`.
            shape: A tuple of signed scalars.
            strides: As many more, which count elements.

        Returns:
            An array with the pointer's element type. Its indices are int64 if any of the scalars
            is.

        Example in a kernel:
            ```python
            # Given a = np.arange(4, dtype=np.int32)
            windows = ct.Array.from_foreign(a.foreign_pointer, (3, 2), (1, 1))
            print(ct.load(windows, (0, 0), (3, 2)))  # [[0, 1], [1, 2], [2, 3]]
            ```
        """
        if not isinstance(pointer, ForeignPointer):
            checks.refuse("pointer", "the foreign_pointer of an array", pointer)
        rank = len(checks.instance(shape, tuple, "shape"))
        if len(checks.instance(strides, tuple, "strides")) != rank:
            checks.refuse("strides", f"a tuple of {rank}, as shape is", strides)
        sizes = [checks.signed_scalar(x, "each extent and stride") for x in (*shape, *strides)]
        if any((x.number or 0) < 0 for x in sizes):
            checks.refuse("the shape and the strides", "from zero up", (shape, strides))
        dtype = dtypes.int64 if any(x.dtype is dtypes.int64 for x in sizes) else dtypes.int32
        view = ops.strided(pointer.ir, *(cast(x, dtype).ir for x in sizes), dtype=dtype)
        fixed = tuple(x.number for x in sizes)
        return Array(view, fixed[:rank], fixed[rank:])

    def __repr__(self) -> str:
        fixed = {"shape": self.fixed_shape, "strides": self.fixed_strides}
        notes = (
            f", static {name} {known}"
            for name, known in fixed.items()
            if any(n is not None for n in known)
        )
        return f"<{self.ndim}-D {self.dtype} array{''.join(notes)}>"


class ForeignPointer(Handle):
    """The base of an array. In the IR it is still that array, so its accesses stay ordered."""

    shape, ndim = (), 0

    @property
    def dtype(self) -> DType:
        return foreign_pointer_dtype(self.ir.dtype)

    def _choose(self, condition: Tile, other: Any) -> Any:
        """For `where`: this pointer if a scalar is true, and else the other."""
        if not isinstance(other, ForeignPointer) or other.dtype is not self.dtype:
            checks.refuse("y", f"a {self.dtype}, as x is", other)
        if condition.shape:
            checks.refuse("a condition between pointers", "a scalar", condition)
        sides = [Block(results=[x.ir]) for x in (self, other)]
        return replace(self, ir=ops.if_.emit(condition.ir, blocks=sides).result)

    def __repr__(self) -> str:
        return f"<{self.dtype}>"


_POINTER_DTYPES = {x: DType(f"foreign_pointer[{x}]", "ptr", 64, "pointer") for x in dtypes.ALL}


def foreign_pointer_dtype(pointee_dtype: DType) -> DType:
    """The `dtype` of an array's `foreign_pointer`.

    Args:
        pointee_dtype: The array's dtype.

    Returns:
        A dtype to compare with. No tile can have it.

    Example in a kernel:
        ```python
        # Given a = np.zeros(4, np.float32)
        ct.static_assert(a.foreign_pointer.dtype == ct.foreign_pointer_dtype(ct.float32))
        ```
    """
    return _POINTER_DTYPES[checks.dtype(pointee_dtype)]


def _sliced_extent(array: Value, axis: int) -> int | None:
    """The extent that a slice with constant bounds gave to an axis."""
    while (op := array.producer) and op.kind is ops.slice_:
        array, start, stop = op.operands
        if op.attrs["axis"] == axis:
            known = start.constant is not None and stop.constant is not None
            return stop.constant - start.constant if known else None
    return None


class ArrayList(Handle):
    """A list of arrays of one dtype and rank. Its length and its indices are run-time values."""

    def length(self) -> Tile:
        return Tile(ops.list_length(self.ir))

    def __getitem__(self, index: Any) -> Array:
        what = "an index into a list of arrays"
        i = checks.tile(checks.scalar(index, what))
        if not i.dtype.is_integer or (i.number or 0) < 0:
            checks.refuse(what, "an integer from zero up", index)
        position = i if i.dtype.bitwidth == 64 else cast(i, dtypes.int32)
        return Array(ops.list_item(self.ir, position.ir), self.fixed_shape, self.fixed_strides)

    # The rest is for compile-time Python, which would otherwise index on for ever.

    def __len__(self) -> NoReturn:
        raise TileTypeError(
            "the length of a list of arrays is not known at compile time",
            hint="loop over range(len(...)), or pass a tuple, whose length is a constant",
        )

    __iter__ = __len__

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        assert isinstance(self.ir.type, ListType)
        return f"<list of {self.ir.type.element.ndim}-D {self.ir.type.element.dtype} arrays>"


def _atomic_store(combine: str) -> Callable[[TiledView, Any, Operand], None]:
    def method(self: TiledView, index: Any, update: Operand, /) -> None:
        value = self._spread(update, "update") if isinstance(update, Tile) else update
        indices, inside = self._elements(index)
        order = access.ordering("an atomic", MemoryOrder.RELAXED, MemoryScope.DEVICE)
        access.atomic(combine, self.array.ir, indices, inside, [value], **order)

    method.__name__ = method.__qualname__ = f"atomic_store_{combine}"
    method.__doc__ = f"A relaxed `tilec.atomic_{combine}` on the tile at `index`: see `TiledView`."
    return method


@dataclass(frozen=True, eq=False)
class TiledView(Compound):
    """An array seen as a grid of tiles, which `Array.tiled_view` makes. An index counts tiles.

    Besides the methods below, it has `atomic_store_add(index, update)`, and the same for `min`,
    `max`, `and`, `or` and `xor`. Each is that atomic on a whole tile, to which `update` broadcasts.
    It is `RELAXED` at `DEVICE` scope, and gives nothing back.

    Attributes:
        tile_shape: The extents of a tile.
        traversal_steps: How many elements apart the tiles start, along each axis.

    Example in a kernel:
        ```python
        # Given a = np.zeros(4, np.int32)
        windows = a.tiled_view(3, traversal_steps=1)
        for i in range(2):
            windows.atomic_store_add(i, 1)
        print(ct.load(a, 0, 4))  # [1, 2, 2, 1]
        ```
    """

    varying = ("array",)

    array: Array
    tile_shape: tuple[int, ...]
    traversal_steps: tuple[int, ...]
    padding_mode: PaddingMode

    @property
    def dtype(self) -> DType:
        """The type of the array's elements."""
        return self.array.dtype

    def num_tiles(self, axis: int) -> Tile:
        """How many tiles start within the array along one axis.

        Args:
            axis: A constant. A negative one counts from the last.

        Returns:
            An int32 scalar.

        Example in a kernel:
            ```python
            # Given a = np.zeros(10, np.int32)
            print(a.tiled_view(4).num_tiles(0))  # 3
            ```
        """
        return cast(self._count(checks.axis(axis, self.array.ndim)), dtypes.int32)

    def load(
        self,
        index: Any,
        *,
        check_bounds: bool = True,
        latency: int | None = None,
        allow_tma: bool | None = None,
        eviction_policy: str | None = None,
    ) -> Tile:
        """Read one tile, with padding where it lies outside the array.

        Args:
            index: A signed scalar for each axis, which counts tiles.
            check_bounds: False promises that every element is inside the array, and saves the test.
            latency: A hint, as for `tilec.load`.
            allow_tma: Likewise.
            eviction_policy: Likewise.

        Returns:
            A tile of `tile_shape`.

        Example in a kernel:
            ```python
            # Given a = np.arange(10, dtype=np.int32)
            print(a.tiled_view(4).load(2))  # [8, 9, 0, 0]
            ```
        """
        return self._load(index, access.options(check_bounds, latency, allow_tma, eviction_policy))

    def store(
        self,
        index: Any,
        tile: Operand,
        *,
        check_bounds: bool = True,
        latency: int | None = None,
        allow_tma: bool | None = None,
        eviction_policy: str | None = None,
    ) -> None:
        """Write one tile, less what lies outside the array.

        Args:
            index: A signed scalar for each axis, which counts tiles.
            tile: A tile or a number that broadcasts to `tile_shape`, and converts as in
                `tilec.store`.
            check_bounds: False promises that every element is inside the array, and saves the test.
            latency: A hint, as for `tilec.load`.
            allow_tma: Likewise.
            eviction_policy: Likewise.

        Example in a kernel:
            ```python
            # Given a = np.zeros(5, np.int32)
            a.tiled_view(3).store(1, 7)
            print(ct.load(a, 0, 5))  # [0, 0, 0, 7, 7]
            ```
        """
        self._store(index, tile, access.options(check_bounds, latency, allow_tma, eviction_policy))

    atomic_store_add = _atomic_store("add")
    atomic_store_min = _atomic_store("min")
    atomic_store_max = _atomic_store("max")
    atomic_store_and = _atomic_store("and")
    atomic_store_or = _atomic_store("or")
    atomic_store_xor = _atomic_store("xor")

    @property
    def _window(self) -> tuple[int, ...]:
        return self.tile_shape or (1,) * self.array.ndim

    def _count(self, axis: int) -> Operand:
        extent = self.array.shape[axis]
        return apply(ops.cdiv, extent.dtype, extent, self.traversal_steps[axis])

    def _spread(self, value: Tile, what: str) -> Tile:
        return reshape(broadcast(value, self.tile_shape, what), self._window)

    def _load(self, index: Any, attrs: dict[str, Any]) -> Tile:
        cell = [i.ir for i in tile_index(index, self.array.ndim)]
        attrs |= {"shape": self._window, "steps": self.traversal_steps}
        padding = access.padding(self.padding_mode, self.dtype)
        window = ops.load(self.array.ir, *cell, padding=padding, **attrs)
        return reshape(Tile(window), self.tile_shape)

    def _store(self, index: Any, tile: Any, attrs: dict[str, Any]) -> None:
        cell = [i.ir for i in tile_index(index, self.array.ndim)]
        value = self._spread(cast_implicitly(tile, self.dtype, "tile"), "tile")
        ops.store.emit(self.array.ir, value.ir, *cell, steps=self.traversal_steps, **attrs)

    def _elements(self, index: Any) -> tuple[tuple[Tile, ...], Tile]:
        """The element indices of a tile, and whether it starts inside. If not, they may wrap."""
        dtype, indices, inside = self.array.type.index_dtype, [], checks.tile(True)
        for axis, i in enumerate(tile_index(index, self.array.ndim)):
            inside = inside & (i >= 0) & (i < self._count(axis))
            origin = build.cast(i.ir, dtype) * self.traversal_steps[axis]
            offsets = build.cast(build.positions(self._window, axis), dtype)
            indices.append(Tile(build.broadcast(origin, self._window) + offsets))
        return tuple(indices), inside


def _atomic_offset(combine: str) -> Callable[..., Tile]:
    def method(
        self: RawArrayMemory,
        offset: Operand,
        update: Operand,
        /,
        *,
        mask: Tile | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        return self._atomic(combine, offset, mask, [update], memory_order, memory_scope)

    method.__name__ = method.__qualname__ = f"atomic_{combine}_offset"
    method.__doc__ = f"`tilec.atomic_{combine}` at `offset`, where `mask` is true."
    return method


@dataclass(frozen=True, eq=False)
class RawArrayMemory(Compound):
    """An array's memory by element offset, which `Array.get_raw_memory` gives.

    Nothing tests bounds on a GPU, so only a mask protects. The simulator and the interpreter report
    an offset outside the array.

    Besides the methods below, it has `atomic_add_offset(offset, update)`, and the same for `min`,
    `max`, `and`, `or`, `xor` and `xchg`. They take the options of `atomic_cas_offset`.

    Example in a kernel:
        ```python
        # Given a = np.zeros((2, 2), np.int32)
        diagonal = ct.arange(2, dtype=ct.int32) * (a.strides[0] + a.strides[1])
        a.get_raw_memory().atomic_add_offset(diagonal, 1)
        print(ct.load(a, (0, 0), (2, 2)))  # [[1, 0], [0, 1]]
        ```
    """

    varying = ("flat",)

    flat: Array

    @property
    def dtype(self) -> DType:
        """The type of the array's elements."""
        return self.flat.dtype

    def load_offset(
        self,
        offset: Operand,
        /,
        *,
        mask: Tile | None = None,
        padding_value: Operand = 0,
        latency: int | None = None,
        eviction_policy: str | None = None,
    ) -> Tile:
        """Read the elements at some offsets.

        Args:
            offset: An integer tile or scalar, which counts elements from the array's first.
            mask: Bools that broadcast to `offset`. Where it is false, nothing is read.
            padding_value: The result where `mask` is false.
            latency: A hint, as for `load`.
            eviction_policy: A hint, as for `load`.

        Returns:
            A tile in the shape of `offset`.

        Example in a kernel:
            ```python
            # Given a = np.arange(3, dtype=np.int32)
            i = ct.arange(4, dtype=ct.int32)
            print(a.get_raw_memory().load_offset(i, mask=i < 3, padding_value=9))  # [0, 1, 2, 9]
            ```
        """
        values, attrs = (
            {"padding_value": padding_value},
            access.options(False, latency, eviction_policy=eviction_policy),
        )
        return Tile(access.indexed(ops.gather, self.flat.ir, (offset,), mask, values, **attrs)[0])

    def store_offset(
        self,
        offset: Operand,
        value: Operand,
        /,
        *,
        mask: Tile | None = None,
        latency: int | None = None,
        eviction_policy: str | None = None,
    ) -> None:
        """Write the elements at some offsets. Of repeated ones, any may win.

        Args:
            offset: An integer tile or scalar, which counts elements from the array's first.
            value: A tile or a number that broadcasts to `offset`, and converts as in `store`.
            mask: Bools that broadcast to `offset`. Where it is false, nothing is written.
            latency: A hint, as for `load`.
            eviction_policy: A hint, as for `load`.

        Example in a kernel:
            ```python
            # Given a = np.zeros(3, np.int32)
            a.get_raw_memory().store_offset(1, 7)
            print(ct.load(a, 0, 3))  # [0, 7, 0]
            ```
        """
        attrs = access.options(False, latency, eviction_policy=eviction_policy)
        access.indexed(ops.scatter, self.flat.ir, (offset,), mask, {"value": value}, **attrs)

    def atomic_cas_offset(
        self,
        offset: Operand,
        expected: Operand,
        desired: Operand,
        /,
        *,
        mask: Tile | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`tilec.atomic_cas` on the elements at some offsets.

        Args:
            offset: An integer tile or scalar, which counts elements from the array's first.
            expected: The bits that an element must have to be replaced.
            desired: What replaces it.
            mask: Bools that broadcast to `offset`. Where it is false, nothing is updated.
            memory_order: Any but `WEAK`.
            memory_scope: Any but `NONE`.

        Returns:
            The values before the update, in the shape of `offset`.

        Example in a kernel:
            ```python
            # Given a = np.zeros(1, np.int32)
            print(a.get_raw_memory().atomic_cas_offset(0, 0, 7), ct.load(a, 0, ()))  # 0 7
            ```
        """
        return self._atomic("cas", offset, mask, [expected, desired], memory_order, memory_scope)

    atomic_add_offset = _atomic_offset("add")
    atomic_min_offset = _atomic_offset("min")
    atomic_max_offset = _atomic_offset("max")
    atomic_and_offset = _atomic_offset("and")
    atomic_or_offset = _atomic_offset("or")
    atomic_xor_offset = _atomic_offset("xor")
    atomic_xchg_offset = _atomic_offset("xchg")

    def _atomic(
        self, combine: str, offset: Any, mask: Any, values: list[Any], order: Any, scope: Any
    ) -> Tile:
        attrs = access.options(False) | access.ordering("an atomic", order, scope)
        return access.atomic(combine, self.flat.ir, (offset,), mask, values, **attrs)


def checked_array(value: Any) -> Array:
    if isinstance(value, Tile) and value.shape:
        raise TileTypeError(
            f"array must be an array in memory, not {value!r}",
            hint="parts of a tile are read with extract and replaced with insert",
        )
    return checks.instance(value, Array, "array")
