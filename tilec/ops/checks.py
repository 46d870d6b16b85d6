"""Checks that the operations share. Each error gives the values that were passed."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref

FLOATS = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
INDICES = (dtypes.int32, dtypes.int64)
INTEGERS = (*dtypes.SIGNED.values(), dtypes.uint8, dtypes.uint16, dtypes.uint32)  # All fit int64.
FLOAT8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)


def one_dtype(operation: str, legal: Collection[DType], **arrays: Ref | None) -> DType:
    """The dtype that all the arrays have."""
    given = {name: x.dtype if x else None for name, x in arrays.items()}
    first = next(iter(given.values()))
    if first is None or first not in legal or len(set(given.values())) > 1:
        found = " and ".join(f"{name} is {dtype}" for name, dtype in given.items())
        wanted = "arrays of one dtype" if len(given) > 1 else "a dtype"
        raise TileArgumentError(
            f"{operation} needs {wanted} out of {', '.join(map(str, legal))}, but {found}"
        )
    return first


def same_shape(operation: str, name: str, array: Ref, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise TileArgumentError(f"{operation} needs {name} of shape {shape}, not {array.shape}")


def broadcasts(operation: str, name: str, array: Ref, shape: tuple[int, ...]) -> None:
    pairs = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(n not in (1, whole) for n, whole in pairs):
        raise TileArgumentError(
            f"{operation} cannot broadcast {name} from {array.shape} to {shape}"
        )


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TileArgumentError(f"{name} must be an integer, not {value!r}")
    if least is not None and operator.index(value) < least:
        raise TileArgumentError(f"{name} must be at least {least}, not {value}")
    if most is not None and operator.index(value) > most:
        raise TileArgumentError(f"{name} must be at most {most}, not {value}")
    return operator.index(value)


def number(name: str, value: Any) -> float:
    # `float` is much quicker to test for, and torch.compile cannot trace `math.isfinite`.
    if not (isinstance(value, (float, numbers.Real)) and -math.inf < float(value) < math.inf):
        raise TileArgumentError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def fraction(name: str, value: Any) -> float:
    if not 0 <= (found := number(name, value)) <= 1:
        raise TileArgumentError(f"{name} must be from 0 to 1, not {value!r}")
    return found
