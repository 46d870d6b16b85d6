"""The arrays of a random kernel: views, in many layouts, of storage full of guard values."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

GUARD_BYTES = 256
LAYOUTS = ["dense", "padded", "strided", "transposed", "misaligned"]


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


@dataclass(eq=False)
class Buffer:
    name: str
    dtype: str
    shape: tuple
    strides: tuple  # In elements, as is the offset.
    offset: int
    storage: np.ndarray
    tolerance: float = 0

    def __str__(self):
        shift = self.offset - GUARD_BYTES // self.storage.itemsize
        return (
            f"{self.name}: {self.dtype}{list(self.shape)}, strides {self.strides}, offset {shift}"
        )

    def view(self, storage):
        size = storage.itemsize
        strides = [n * size for n in self.strides]
        raw = storage.view(np.uint8)
        return np.ndarray(self.shape, storage.dtype, raw, self.offset * size, strides)

    def fresh_storage(self):
        raw = np.empty(self.storage.nbytes + GUARD_BYTES, np.uint8)
        storage = raw[-raw.ctypes.data % GUARD_BYTES :][: self.storage.nbytes]
        storage[:] = self.storage.view(np.uint8)
        return storage.view(self.storage.dtype)

    def mismatch(self, got, expected):
        """What differs between two states of the storage, or None."""
        if got.tobytes() == expected.tobytes():
            return None
        if got.dtype.kind in "biu":
            wrong = got.view(f"u{got.itemsize}") != expected.view(f"u{got.itemsize}")
        else:
            with np.errstate(invalid="ignore"):
                wide = got.astype(np.float64), expected.astype(np.float64)
            wrong = ~np.isclose(
                *wide, rtol=self.tolerance, atol=self.tolerance / 16, equal_nan=True
            )
        inside = np.argwhere(np.ndarray(self.shape, bool, wrong, self.offset, self.strides))
        if len(inside):
            at = tuple(inside[0].tolist())
            values = f"is {self.view(got)[at]}, not {self.view(expected)[at]}"
            return (
                f"{self.name}{list(at)} {values} ({len(inside)} of {math.prod(self.shape)} wrong)"
            )
        if wrong.any():
            return f"a guard of {self.name}, {wrong.argmax() - self.offset} from its base, changed"
        return None


def place(name, dtype, values, layout, rng):
    """Put `values` in new storage. "padded" rows end anywhere, but start on 16 elements."""
    shape, kind = values.shape, numpy_dtype(dtype)
    order = list(reversed(range(len(shape))))
    if layout == "transposed":
        rng.shuffle(order)
    strides, span = [0] * len(shape), rng.choice([2, 3]) if layout == "strided" else 1
    for axis in order:
        strides[axis] = span
        span *= max(shape[axis], 1)
        if layout == "padded" and axis == order[0]:
            span += -span % 16 + rng.choice([0, 16])
    guard = GUARD_BYTES // kind.itemsize
    offset = guard + (rng.choice([1, 2, 3]) if layout == "misaligned" else 0)
    # A guard that is read spoils the result.
    filler = {"bool_": True, "float4_e2m1fn": 6}.get(dtype, np.nan if "float" in dtype else 85)
    storage = np.full(offset + span + guard, filler, kind)
    buffer = Buffer(name, dtype, shape, tuple(strides), offset, storage)
    buffer.view(storage)[...] = values
    return buffer
