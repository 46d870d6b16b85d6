"""Element types. Each exists once, so `is` and `==` agree."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np


def _ml_dtypes() -> Any:
    """Loaded on first use, as that takes longer than all the rest of `import tilec`."""
    import ml_dtypes

    return ml_dtypes


@dataclass(frozen=True, eq=False)
class DType:
    """The type of a tile's elements. NumPy's and PyTorch's dtypes work wherever one does.

    | Category | Dtypes |
    |---|---|
    | Bool | `bool_` |
    | Integer | `int8` `int16` `int32` `int64` `uint8` `uint16` `uint32` `uint64` |
    | Float | `float16` `bfloat16` `float32` `float64` |
    | Restricted float | `tfloat32` `float8_e4m3fn` `float8_e5m2` `float4_e2m1fn` |
    | Restricted, for scales | `float8_e8m0fnu` `float8_e5m3fnu` |

    A restricted float can be loaded, stored, converted, rearranged, chosen by `where` and fed to a
    matrix product. It takes no arithmetic, comparison or promotion. tfloat32 is a float32 with 10
    bits of fraction.

    In a kernel, calling a dtype converts a scalar, as `astype` does, and a number becomes a typed
    constant. For float8_e8m0fnu, a constant goes to the nearest and a run-time value toward zero.

    Attributes:
        name: Such as "float32".
        bitwidth: The bits of one element.

    Example in a kernel:
        ```python
        print(ct.int8(300), ct.float32("-inf"), ct.bfloat16.bitwidth)  # 44 -inf 16
        ```
    """

    name: str
    short: str
    bitwidth: int
    kind: Literal["bool", "int", "uint", "float", "pointer"]
    # A restricted float is only moved, cast and fed to matrix products.
    restricted: bool = False

    @property
    def __name__(self) -> str:
        return self.name

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        name = "float32" if self.name == "tfloat32" else self.name
        scalar: type = getattr(np, name, None) or getattr(_ml_dtypes(), name)
        return np.dtype(scalar)

    @property
    def finfo(self) -> Any:
        return (np if self.numpy.isbuiltin == 1 else _ml_dtypes()).finfo(self.numpy)

    @property
    def itemsize(self) -> int:
        """Bytes in memory; as in NumPy, nothing is narrower than one."""
        return max(self.bitwidth // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_signed(self) -> bool:
        return self.kind == "int"

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or bool type."""
        if self.kind == "bool":
            return 0, 1
        low = -(1 << (self.bitwidth - 1)) if self.is_signed else 0
        return low, low + (1 << self.bitwidth) - 1

    if TYPE_CHECKING:  # In a kernel, `tilec.float32(x)` makes a typed scalar.

        def __call__(self, x: Any, /) -> Any: ...

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # Copying and pickling give back the same object.


def _float(name: str, short: str, bits: int, restricted: bool = False) -> DType:
    return DType(name, short, bits, "float", restricted)


bool_ = DType("bool_", "b8", 8, "bool")
int8, int16, int32, int64 = (DType(f"int{n}", f"i{n}", n, "int") for n in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{n}", f"u{n}", n, "uint") for n in (8, 16, 32, 64))
float16 = _float("float16", "f16", 16)
bfloat16 = _float("bfloat16", "bf16", 16)
float32 = _float("float32", "f32", 32)
float64 = _float("float64", "f64", 64)
# A float32 whose low 13 bits are zero.
tfloat32 = _float("tfloat32", "tf32", 32, True)
float8_e4m3fn = _float("float8_e4m3fn", "f8m3fn", 8, True)
float8_e5m2 = _float("float8_e5m2", "f8m2", 8, True)
float8_e8m0fnu = _float("float8_e8m0fnu", "f8m0fnu", 8, True)
float8_e5m3fnu = _float("float8_e5m3fnu", "f8m3fnu", 8, True)
float4_e2m1fn = _float("float4_e2m1fn", "f4m1fn", 4, True)

ALL: tuple[DType, ...] = tuple(v for v in dict(globals()).values() if isinstance(v, DType))
UNSIGNED = {8: uint8, 16: uint16, 32: uint32, 64: uint64}
SIGNED = {8: int8, 16: int16, 32: int32, 64: int64}


class _FromNumpy(Mapping[np.dtype[Any], DType]):
    """Goes by name, so that looking one dtype up loads no other."""

    def __init__(self) -> None:
        self._named = {dtype.name.rstrip("_"): dtype for dtype in ALL if dtype is not tfloat32}
        self._known: dict[np.dtype[Any], DType] = {}

    def __getitem__(self, key: np.dtype[Any]) -> DType:
        if key not in self._known:
            found = self._named.get(getattr(key, "name", ""))
            if found is None or found.numpy != key:  # It may be byte-swapped.
                raise KeyError(key)
            self._known[key] = found
        return self._known[key]

    def __iter__(self) -> Iterator[np.dtype[Any]]:
        return (dtype.numpy for dtype in self._named.values())

    def __len__(self) -> int:
        return len(self._named)


FROM_NUMPY = _FromNumpy()
