"""An array as a grid of tiles. `load` and `store` go through one too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilec.frontend.language import access, checks
from tilec.frontend.language.enums import MemoryOrder, MemoryScope, PaddingMode
from tilec.frontend.language.promotion import apply, broadcast, cast, cast_implicitly
from tilec.frontend.language.shapes import reshape, tile_index
from tilec.frontend.language.tile import Compound, Operand, Tile
from tilec.ir import build, dtypes, ops
from tilec.ir.dtypes import DType

if TYPE_CHECKING:
    from tilec.frontend.language.arrays import Array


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
