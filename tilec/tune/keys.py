"""What the choice of a configuration depends on in a launch's arguments.

A *bucket* is the same in every process and array library, and has each size rounded up to a power
of two. An *exact* key is much quicker to take, and equal ones have equal buckets.
"""

import enum
import functools
import numbers
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilec.runtime.arguments import is_record, members
from tilec.runtime.arrays import is_array, is_torch, view_of
from tilec.runtime.errors import TileArgumentError

_PLAIN = numbers.Real, np.generic, str, enum.Enum, type(None)
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_WITH_DEVICE = operator.attrgetter("shape", "dtype", "is_cuda")


class Part(enum.Enum):
    """How much of an argument counts."""

    TYPE = enum.auto()  # Dtypes and ranks.
    SHAPES = enum.auto()  # Also the extents of arrays.
    SIZES = enum.auto()  # Also numbers.
    VALUE = enum.auto()  # Numbers as they are, for a constant.


def _rounded_up(n: Any) -> int:
    return 1 << (int(n) - 1).bit_length() if n > 0 else -(n < 0)


def _from_interface(array: Any) -> tuple[Any, ...]:
    interface = array.__cuda_array_interface__
    return tuple(interface["shape"]), interface["typestr"]


def _array_reader(value: Any) -> Callable[[Any], tuple[Any, ...]] | None:
    """For an array, a function that gives its shape and its dtype first."""
    if isinstance(value, np.generic | type):
        return None
    if isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype"):
        return _WITH_DEVICE if is_torch(value) else _SHAPE_AND_DTYPE
    if not is_array(value):
        return None
    if hasattr(value, "__dlpack__"):
        return lambda array: _SHAPE_AND_DTYPE(view_of(array, ""))
    return _from_interface


def _members(value: Any) -> list[Any] | None:
    if isinstance(value, tuple | list):
        return list(value)
    return [member for _, member in members(value)] if is_record(value) else None


def exact_reader(value: Any, part: Part) -> Callable[[Any], Hashable]:
    """Gives the exact key of any argument of the type of `value`."""
    if reader := _array_reader(value):
        return reader
    if _members(value) is not None:
        return functools.partial(_exact_members, part)
    is_ignored = isinstance(value, numbers.Real) and part not in (Part.SIZES, Part.VALUE)
    return type if is_ignored or not isinstance(value, Hashable) else lambda same: same


def _exact_members(part: Part, value: Any) -> tuple[Any, ...]:
    return tuple([(type(x), exact_reader(x, part)(x)) for x in _members(value) or ()])


def bucket(value: Any, part: Part) -> Hashable:
    if reader := _array_reader(value):
        shape, dtype, *_ = reader(value)
        name = str(dtype).removeprefix("torch.").rstrip("_")
        return name, len(shape) if part is Part.TYPE else tuple(map(_rounded_up, shape))
    if (inside := _members(value)) is not None:
        found = tuple(bucket(member, part) for member in inside)
        is_list = isinstance(value, list)  # Its length is a size too.
        return (_rounded_up(len(found)), *sorted(set(found), key=repr)) if is_list else found
    if not isinstance(value, numbers.Real) or part is Part.VALUE:
        return spelt(value)
    if part is not Part.SIZES:
        return "a number"
    return _rounded_up(value) if isinstance(value, numbers.Integral) else float(value)


def bucket_of_sizes(given: Any) -> Hashable:
    """For what a key's function returns, in which a list keeps its order."""
    if isinstance(given, tuple | list):
        return tuple(map(bucket_of_sizes, given))
    if not (isinstance(given, _PLAIN) or _array_reader(given) or _is_dtype(given)):
        raise TileArgumentError(
            f"the function for autotune's key returned a {type(given).__name__}",
            hint="return numbers, strings, dtypes, arrays, or tuples of them",
        )
    return bucket(given, Part.SIZES)


def _is_dtype(value: Any) -> bool:
    """Of any library."""
    return isinstance(value, np.dtype | type) or type(value).__name__.lower() == "dtype"


def spelt(value: Any) -> str:
    """A constant as text that holds no address."""
    if isinstance(value, tuple):
        return f"({', '.join(map(spelt, value))})"
    return getattr(value, "__qualname__", None) or repr(value)
