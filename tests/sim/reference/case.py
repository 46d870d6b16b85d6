"""A reference case: another compiler's PTX, its launch, and the results that NumPy expects."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from tilec.sim import TensorMap, run_ptx

F16, F32, F64, I8, U8, I32 = np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32
BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@dataclass
class Case:
    name: str
    ptx: str
    grid: tuple
    block: tuple
    shared_bytes: int
    args: list
    expected: dict  # position in args -> what that array must hold afterwards
    tolerance: float  # bound on max |got - want| / max |want|
    options: dict = field(default_factory=dict)  # for run_ptx

    @property
    def launch(self):
        """The keywords of `run_ptx`."""
        shape = {"grid": self.grid, "block": self.block, "shared_bytes": self.shared_bytes}
        return shape | {"args": self.args} | self.options

    def run(self, **options):
        return run_ptx(self.ptx, **self.launch | options)

    def error(self) -> float:
        errors = []
        for position, want in self.expected.items():
            got = self.args[position]
            got = got.array if isinstance(got, TensorMap) else got
            errors.append(np.abs(got.astype(np.float64) - want).max() / np.abs(want).max())
        return float(np.max(errors))


def random(rng, shape, dtype):
    if np.issubdtype(dtype, np.integer):
        return rng.integers(-128, 128, shape).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


def blank(shape, dtype):
    """An output buffer in which any element the kernel fails to write is noticed."""
    return np.full(shape, -(2**31) if dtype is I32 else np.nan, dtype)


def wide(array):
    return array.astype(np.float64)
