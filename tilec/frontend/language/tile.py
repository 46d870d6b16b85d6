"""`Tile`, the typed value of the language. Its operators and methods forward to built-ins."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, ClassVar, SupportsIndex, TypeAlias

from tilec.frontend.language.enums import RoundingMode
from tilec.frontend.limits import MAX_RANK, MAX_TILE_SIZE
from tilec.ir import ops
from tilec.ir.core import Value
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileTypeError
from tilec.ir.types import TileType

Scalar = int | float
"""A Python number. In a kernel it is loose: it has no dtype until it meets one."""
Shape = SupportsIndex | tuple[SupportsIndex, ...]  # Typed constants serve as extents too.
DTypeLike: TypeAlias = DType | Any  # NumPy's and PyTorch's dtypes are accepted too.


@functools.cache
def _builtin(name: str, module: str = "arithmetic") -> Callable[..., Tile]:
    """The built-ins import `Tile`, so it finds them by name, once they are called."""
    found: Callable[..., Tile] = getattr(import_module(f"{__package__}.{module}"), name)
    return found


def _operator(name: str, module: str = "arithmetic") -> Callable[[Tile, Any], Tile]:
    return lambda self, other: _builtin(name, module)(self, other)


def _reflected(name: str, module: str = "arithmetic") -> Callable[[Tile, Any], Tile]:
    return lambda self, other: _builtin(name, module)(other, self)


class Tile:
    """An immutable block of elements, with one dtype and a constant shape.

    Tiles exist only inside kernels, where built-ins such as `load` and `zeros` make them. A scalar
    is a tile of shape `()`, and only a scalar can be the condition of an `if`.

    Python's arithmetic, bit and comparison operators work element by element, and `@` is `matmul`.
    A subscript may hold `None`, `...`, constant integers and constant slices, as in NumPy.
    `extract` and `take_along_axis` take run-time positions.

    Example in a kernel:
        ```python
        x = ct.arange(6, dtype=ct.int32).reshape((2, 3))
        print(x.shape, x.dtype, x.ndim)  # (2, 3) int32 2
        print(x[1, ::-1] * 2, x[:, 0, None])  # [10, 8, 6] [[0], [3]]
        ```
    """

    __slots__ = ("_value", "number", "type")

    def __init__(self, value: Value | TileType, number: Any = None) -> None:
        """Wrap an IR value, or make the constant of a type that is filled with `number`."""
        found = value.type if isinstance(value, Value) else value
        assert isinstance(found, TileType)
        if found.shape and (found.padded.size > MAX_TILE_SIZE or len(found.shape) > MAX_RANK):
            raise TileTypeError(
                f"a tile has at most {MAX_RANK} axes, and {MAX_TILE_SIZE} elements with each "
                f"extent raised to a power of two, but this one has shape {found.shape}",
                hint="loop over smaller tiles",
            )
        self.type, self.number = found, number
        self._value = value if isinstance(value, Value) else None

    @property
    def ir(self) -> Value:
        """The IR value. A constant is emitted at each use, so that it belongs to no block."""
        return self._value or ops.constant(value=self.number, type=self.type)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, as loose constants."""
        return self.type.shape

    @property
    def ndim(self) -> int:
        """The number of axes, which is 0 for a scalar."""
        return len(self.type.shape)

    def astype(self, /, dtype: DTypeLike, *, rounding_mode: RoundingMode | None = None) -> Tile:
        """Convert each element, as `tilec.astype` does.

        Args:
            dtype: The new dtype.
            rounding_mode: For a conversion between floats.

        Returns:
            A tile of `dtype`.

        Example in a kernel:
            ```python
            print(ct.full(2, 1.7, ct.float32).astype(ct.int32))  # [1, 1]
            ```
        """
        return _builtin("astype", "conversion")(self, dtype, rounding_mode=rounding_mode)

    def extract(self, /, index: Any, shape: Shape) -> Tile:
        """Take one part, as `tilec.extract` does.

        Args:
            index: A signed scalar for each axis, which counts parts.
            shape: That of a part.

        Returns:
            A tile of `shape`.

        Example in a kernel:
            ```python
            print(ct.arange(4, dtype=ct.int32).extract(1, 2))  # [2, 3]
            ```
        """
        return _builtin("extract", "shapes")(self, index, shape)

    def insert(self, /, index: Any, value: Operand) -> Tile:
        """Replace one part, as `tilec.insert` does.

        Args:
            index: A signed scalar for each axis, which counts parts.
            value: The new part, of this tile's dtype.

        Returns:
            A new tile of this one's shape.

        Example in a kernel:
            ```python
            print(ct.zeros(3, ct.int32).insert(1, 7))  # [0, 7, 0]
            ```
        """
        return _builtin("insert", "shapes")(self, index, value)

    def item(self, /) -> Tile:
        """The only element of a tile whose extents are all 1.

        Returns:
            A scalar, which can be an index or a condition. It is no Python number.

        Example in a kernel:
            ```python
            print(ct.full((1, 1), 7, ct.int32).item())  # 7
            ```
        """
        return self.reshape(())

    def permute(self, /, axes: tuple[int, ...]) -> Tile:
        """Reorder the axes, as `tilec.permute` does.

        Args:
            axes: For each axis of the result, the axis of this tile that it is.

        Returns:
            A tile with the same elements.

        Example in a kernel:
            ```python
            print(ct.zeros((2, 3, 4), ct.int32).permute((2, 0, 1)).shape)  # (4, 2, 3)
            ```
        """
        return _builtin("permute", "shapes")(self, axes)

    def reshape(self, /, shape: Shape) -> Tile:
        """Give the elements another shape, as `tilec.reshape` does.

        Args:
            shape: A tuple of constants, of which one may be -1.

        Returns:
            A tile of that shape.

        Example in a kernel:
            ```python
            print(ct.arange(4, dtype=ct.int32).reshape((2, -1)))  # [[0, 1], [2, 3]]
            ```
        """
        return _builtin("reshape", "shapes")(self, shape)

    def transpose(self, /, axis0: int | None = None, axis1: int | None = None) -> Tile:
        """Swap two axes, as `tilec.transpose` does.

        Args:
            axis0: One axis. If there are only two, both may be left out.
            axis1: The other.

        Returns:
            A tile with the same elements.

        Example in a kernel:
            ```python
            print(ct.zeros((2, 3, 4), ct.int32).transpose(-1, -2).shape)  # (2, 4, 3)
            ```
        """
        return _builtin("transpose", "shapes")(self, axis0, axis1)

    __getitem__ = _operator("subscript", "shapes")
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("truediv"), _reflected("truediv")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __divmod__: ClassVar[Callable[[Tile, Any], Any]] = _operator("divmod")  # It gives a pair.
    __rdivmod__: ClassVar[Callable[[Tile, Any], Any]] = _reflected("divmod")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _operator("matmul", "products"), _reflected("matmul", "products")
    __and__ = _operator("bitwise_and", "bitwise")
    __rand__ = _reflected("bitwise_and", "bitwise")
    __or__ = _operator("bitwise_or", "bitwise")
    __ror__ = _reflected("bitwise_or", "bitwise")
    __xor__ = _operator("bitwise_xor", "bitwise")
    __rxor__ = _reflected("bitwise_xor", "bitwise")
    __lshift__ = _operator("bitwise_lshift", "bitwise")
    __rlshift__ = _reflected("bitwise_lshift", "bitwise")
    __rshift__ = _operator("bitwise_rshift", "bitwise")
    __rrshift__ = _reflected("bitwise_rshift", "bitwise")
    __lt__, __le__ = _operator("less", "comparison"), _operator("less_equal", "comparison")
    __gt__, __ge__ = _operator("greater", "comparison"), _operator("greater_equal", "comparison")
    __eq__, __ne__ = _operator("equal", "comparison"), _operator("not_equal", "comparison")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __iter__ = None  # Otherwise Python would iterate through `__getitem__`.

    def __neg__(self) -> Tile:
        return _builtin("negative")(self)

    def __pos__(self) -> Tile:
        return _builtin("positive")(self)

    def __abs__(self) -> Tile:
        return _builtin("abs")(self)

    def __invert__(self) -> Tile:
        return _builtin("bitwise_not", "bitwise")(self)

    # With these, the Python of `static_eval` can use a typed constant as a number.
    def __bool__(self) -> bool:
        return bool(self._known())

    def __int__(self) -> int:
        return int(self._known())

    def __float__(self) -> float:
        return float(self._known())

    def __index__(self) -> int:
        return range(self._known()).stop

    def _known(self) -> Any:
        if self.number is None or self.shape:
            raise ValueError(f"{self!r} has no value at compile time")
        return self.number

    def __repr__(self) -> str:
        if self.shape:
            return f"<{self.dtype} tile of shape {self.shape}>"
        known = "scalar" if self.number is None else f"constant {self.number}"
        return f"<{self.dtype} {known}>"


Operand = Tile | int | float
# A tile, or a Python number if every operand is one. Declared so that editors take it for a tile.
Result: TypeAlias = Tile | Any


def as_builtin(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets tile code call Python that emits IR, which takes and gives values or tuples of them.

    The evaluator runs the functions of this package, such as the one made here, and inlines others.
    """

    def builtin(*args: Any) -> Any:
        found = function(*(x.ir if isinstance(x, Tile) else x for x in args))
        return tuple(map(Tile, found)) if isinstance(found, tuple) else Tile(found)

    return builtin


class Compound:
    """Base of the language's own frozen dataclasses, which branches and loops take apart."""

    varying: ClassVar[tuple[str, ...]]  # The fields that may differ between paths.


def number_of(x: Any) -> Any:
    """The Python number in a constant scalar, loose or typed; None for anything else."""
    if isinstance(x, Tile):
        return None if x.shape else x.number
    return x if isinstance(x, Scalar) else None


def describe(value: Any, depth: int = 3) -> str:
    """A short phrase for a value in a message."""
    if type(value) is tuple:
        items = [describe(item, depth - 1) for item in value[: 6 if depth else 0]]
        text = ", ".join([*items, "..."] if len(value) > len(items) else items)
        return f"({text},)" if len(value) == 1 else f"({text})"
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    if callable(value) and hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    text = repr(value)
    return text if len(text) <= 100 else text[:97] + "..."
