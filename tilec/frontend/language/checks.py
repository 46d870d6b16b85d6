"""Checks of the built-ins' arguments. Each returns the argument in a plain form, or raises."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NoReturn, TypeVar

import numpy as np

from tilec.frontend.language.constants import convert, default_dtype
from tilec.frontend.language.enums import RoundingMode
from tilec.frontend.language.tile import Operand, Tile, describe, number_of
from tilec.ir import dtypes, ops
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileTypeError
from tilec.ir.types import TileType

T = TypeVar("T")
_BY_TORCH_NAME = {f"torch.{dtype.name.rstrip('_')}": dtype for dtype in dtypes.ALL}
_CONSTANT_HINT = "annotate a kernel parameter with tilec.Constant to fix it at compile time"
_EXTENT_HINT = "an array's extents are run-time values; pass the size as a tilec.Constant parameter"
LOAD_HINT = "load a tile from it: tilec.load(array, index, shape) or tilec.gather(array, offsets)"


def refuse(what: str, wanted: str, value: Any, hint: str | None = None) -> NoReturn:
    if hint is None and "constant" in wanted and isinstance(value, Tile) and value.number is None:
        maker = value.ir.producer
        hint = _EXTENT_HINT if maker and maker.kind is ops.extent else _CONSTANT_HINT
    raise TileTypeError(f"{what} must be {wanted}, not {describe(value)}", hint=hint)


def instance(value: Any, cls: type[T], what: str) -> T:
    if not isinstance(value, cls):
        members = ", ".join(getattr(cls, "__members__", ()))
        hint = f"write tilec.{cls.__name__}.X, where X is one of {members}" if members else None
        refuse(what, f"of type {cls.__name__}", value, hint)
    return value


def operand(value: Any, what: str = "an operand") -> Operand:
    """A tile or a loose number."""
    if isinstance(value, Tile):
        return value
    if not isinstance(value, int | float):
        refuse(what, "a tile or a number", value, LOAD_HINT if hasattr(value, "ir") else None)
    number: float = value.value if isinstance(value, Enum) else value
    default_dtype(number)
    return number


def tile(value: Any, what: str = "x") -> Tile:
    """A tile; a loose number takes its default dtype."""
    x = operand(value, what)
    if isinstance(x, Tile):
        return x
    found = default_dtype(x)
    return Tile(TileType(found), convert(x, found))


def scalar(value: Any, what: str) -> Operand:
    x = operand(value, what)
    if isinstance(x, Tile) and x.shape:
        refuse(what, "a scalar", x, "call .item()" if x.type.size == 1 else None)
    return x


def signed_scalar(value: Any, what: str) -> Tile:
    x = tile(scalar(value, what), what)
    if not x.dtype.is_signed:
        hint = "divide with // or tilec.cdiv, or" if x.dtype.is_float else ""
        # Following the hint must not wrap a large unsigned value.
        wide = "int64" if x.dtype.is_integer and x.dtype.bitwidth >= 32 else "int32"
        refuse(what, "a signed integer", value, f"{hint} call .astype(tilec.{wide})".lstrip())
    return x


def integer(value: Any, what: str) -> int:
    number = number_of(value)
    if not isinstance(number, int) or isinstance(number, bool):
        refuse(what, "a constant integer", value)
    return int(number)


def flag(value: Any, what: str) -> bool:
    number = number_of(value)
    if not isinstance(number, bool):
        refuse(what, "a constant bool", value)
    return number


def items(value: Any) -> tuple[Any, ...]:
    """A bare value stands for a tuple of one."""
    return value if isinstance(value, tuple) else (value,)


def integers(value: Any, what: str) -> tuple[int, ...]:
    return tuple(integer(item, f"each entry of {what}") for item in items(value))


def constant_slice(key: slice, what: str) -> slice:
    bounds = key.start, key.stop, key.step
    return slice(*(None if bound is None else integer(bound, what) for bound in bounds))


def shape(value: Any, what: str = "shape") -> tuple[int, ...]:
    extents = integers(value, what)
    if any(n < 1 for n in extents):
        refuse(what, "made of positive extents", extents)
    return Tile(TileType(dtypes.int32, extents), 0).shape  # A tile checks its own size.


def axis(value: Any, rank: int, what: str = "axis") -> int:
    found = integer(value, what)
    if not -rank <= found < rank:
        raise TileTypeError(f"{what} is {found}, which a value of rank {rank} does not have")
    return found % rank


def axes(value: Any, rank: int, what: str) -> tuple[int, ...]:
    found = tuple(axis(item, rank, what) for item in items(value))
    if len(set(found)) != len(found):
        refuse(what, "free of repeats", value)
    return found


def permutation(value: Any, rank: int, what: str) -> tuple[int, ...]:
    found = axes(value, rank, what)
    if len(found) != rank:
        refuse(what, f"a permutation of {rank} axes", value)
    return found


def one_per_axis(values: Sequence[T], rank: int, what: str) -> Sequence[T]:
    if len(values) != rank:
        hint = "a row of a matrix has the shape (1, n); tile[None] adds an axis"
        wanted = f"of length {rank}, with an entry for each axis"
        refuse(what, wanted, values, hint if "shape" in what and len(values) < rank else None)
    return values


def find_dtype(value: Any) -> DType | None:
    """The dtype that a tilec, NumPy or PyTorch object stands for."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype):
        return dtypes.FROM_NUMPY.get(value)
    if isinstance(value, type):  # NumPy's own classes, and ml_dtypes', are named as the dtypes are.
        named = (d for d in dtypes.ALL if d.name.rstrip("_") == value.__name__)
        return next((d for d in named if d.numpy.type is value), None)
    return _BY_TORCH_NAME.get(str(value)) if type(value).__module__ == "torch" else None


def dtype(value: Any) -> DType:
    found = find_dtype(value)
    if found is None or found.kind == "pointer":
        refuse("dtype", "a dtype, such as tilec.float32", value)
    return found


def float_options(
    name: str,
    found: DType,
    rounding_mode: Any = None,
    flush_to_zero: Any = False,
    modes: str = "RN RZ RM RP",
) -> dict[str, Any]:
    """The IR attributes for the options of a float operation; those at their default are absent."""
    attrs: dict[str, Any] = {}
    if flag(flush_to_zero, "flush_to_zero"):
        if found is not dtypes.float32:
            raise TileTypeError(f"flush_to_zero is for float32, but {name} works on {found} here")
        attrs["ftz"] = True
    if rounding_mode is not None:
        mode = instance(rounding_mode, RoundingMode, "rounding_mode")
        if mode.name not in modes.split():
            refuse(f"the rounding_mode of {name}", f"one of {', '.join(modes.split())}", mode)
        needs_float32 = mode in (RoundingMode.FULL, RoundingMode.APPROX)
        if not found.is_float or (needs_float32 and found is not dtypes.float32):
            raise TileTypeError(f"{mode} does not apply to {name} of {found}")
        # RN is the default, but to name it keeps a product and a sum from being fused.
        if mode is not RoundingMode.RN or name in ("add", "sub", "mul", "sum"):
            attrs["rounding"] = mode.name.lower()
    return attrs
