"""Arrays in global memory, lists of them, and the views that their methods make."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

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
    """A strided array in global memory, which kernels read and write a tile at a time."""

    @property
    def type(self) -> ArrayType:
        assert isinstance(self.ir.type, ArrayType)
        return self.ir.type

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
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
        """A view of the elements from `start` up to `stop`, as far as the axis has them."""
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
        """The array as a grid of tiles, whose origins are `traversal_steps` elements apart.

        By default the steps are the tile's extents; less makes tiles overlap, and more skips.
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
        """The array's memory, addressed by offsets from its first element."""
        return RawArrayMemory(Array(ops.flatten(self.ir), (None,), (1,)))

    @property
    def foreign_pointer(self) -> ForeignPointer:
        """The address of the first element, for `Array.from_foreign`. It has no arithmetic."""
        return ForeignPointer(ops.flatten(self.ir), (), ())

    @staticmethod
    def from_foreign(pointer: ForeignPointer, shape: Any, strides: Any) -> Array:
        """An array at `pointer`, whose `shape` and `strides` are tuples of signed scalars.

        Strides count elements, and none may be negative. The array must lie within the argument
        from which the pointer came. Its indices are int64 if any of these scalars is.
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
    """The `dtype` of the `foreign_pointer` of an array of `pointee_dtype`. No tile can have it."""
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

    def item(self, index: Any) -> Array:
        what = "an index into a list of arrays"
        i = checks.tile(checks.scalar(index, what))
        if not i.dtype.is_integer or (i.number or 0) < 0:
            checks.refuse(what, "an integer from zero up", index)
        position = i if i.dtype.bitwidth == 64 else cast(i, dtypes.int32)
        return Array(ops.list_item(self.ir, position.ir), self.fixed_shape, self.fixed_strides)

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
    method.__doc__ = f"Apply a relaxed atomic `{combine}` to each element of the tile at `index`."
    return method


@dataclass(frozen=True, eq=False)
class TiledView(Compound):
    """An array seen as a grid of tiles; see `Array.tiled_view`. An index counts tiles."""

    varying = ("array",)

    array: Array
    tile_shape: tuple[int, ...]
    traversal_steps: tuple[int, ...]
    padding_mode: PaddingMode

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    def num_tiles(self, axis: int) -> Tile:
        """How many tiles start within the array along `axis`, as int32."""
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
        """The tile at `index`, with padding where it lies outside the array."""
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
        """Write the tile at `index`, less what lies outside the array. `tile` broadcasts."""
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
    method.__doc__ = f"`tilec.atomic_{combine}` at offsets, where `mask` is true."
    return method


@dataclass(frozen=True, eq=False)
class RawArrayMemory(Compound):
    """An array's memory by element offset. Nothing tests bounds, so only a mask protects."""

    varying = ("flat",)

    flat: Array

    @property
    def dtype(self) -> DType:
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
        """The elements at `offset` where `mask` is true, and `padding_value` elsewhere."""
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
        """Write `value` at `offset` where `mask` is true."""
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
        """`tilec.atomic_cas` at offsets, where `mask` is true."""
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
