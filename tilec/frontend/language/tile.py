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
    """An immutable block of elements with one dtype. Each extent is a positive constant.

    A scalar is a tile of shape (). Tiles exist only inside kernels.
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
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def astype(self, /, dtype: DTypeLike, *, rounding_mode: RoundingMode | None = None) -> Tile:
        """See `tilec.astype`."""
        return _builtin("astype", "conversion")(self, dtype, rounding_mode=rounding_mode)

    def extract(self, /, index: Any, shape: Shape) -> Tile:
        """See `tilec.extract`."""
        return _builtin("extract", "shapes")(self, index, shape)

    def insert(self, /, index: Any, value: Operand) -> Tile:
        """See `tilec.insert`."""
        return _builtin("insert", "shapes")(self, index, value)

    def item(self, /) -> Tile:
        """The only element, as a scalar."""
        return self.reshape(())

    def permute(self, /, axes: tuple[int, ...]) -> Tile:
        """See `tilec.permute`."""
        return _builtin("permute", "shapes")(self, axes)

    def reshape(self, /, shape: Shape) -> Tile:
        """See `tilec.reshape`."""
        return _builtin("reshape", "shapes")(self, shape)

    def transpose(self, /, axis0: int | None = None, axis1: int | None = None) -> Tile:
        """See `tilec.transpose`."""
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
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_lshift"), _reflected("bitwise_lshift")
    __rshift__, __rrshift__ = _operator("bitwise_rshift"), _reflected("bitwise_rshift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __iter__ = None  # Otherwise Python would iterate through `__getitem__`.

    def __neg__(self) -> Tile:
        return _builtin("negative")(self)

    def __pos__(self) -> Tile:
        return _builtin("positive")(self)

    def __abs__(self) -> Tile:
        return _builtin("abs")(self)

    def __invert__(self) -> Tile:
        return _builtin("bitwise_not")(self)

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
