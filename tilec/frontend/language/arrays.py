"""Arrays in global memory, pointers to them, and lists of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tilec.frontend.language import access, checks
from tilec.frontend.language.enums import PaddingMode
from tilec.frontend.language.promotion import cast, promote
from tilec.frontend.language.raw_memory import RawArrayMemory
from tilec.frontend.language.tile import Operand, Shape, Tile
from tilec.frontend.language.tiled_view import TiledView
from tilec.ir import dtypes, ops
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


def checked_array(value: Any) -> Array:
    if isinstance(value, Tile) and value.shape:
        raise TileTypeError(
            f"array must be an array in memory, not {value!r}",
            hint="parts of a tile are read with extract and replaced with insert",
        )
    return checks.instance(value, Array, "array")
