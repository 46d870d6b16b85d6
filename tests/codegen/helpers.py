"""Runs kernels on the simulator, and gives back what the compiler made of them."""

from unittest import mock

import numpy as np

import tilec as ct
from tests.workloads import blank
from tilec.codegen import driver
from tilec.codegen.program import GridSize

Int = ct.Constant[int]


def whole_numbers(*shape, dtype=np.float16, seed=0):
    """An aligned array whose products and sums are exact, so that no tolerance hides a fault."""
    array = blank(*shape, dtype=np.float64).view(np.uint8).ravel()
    array = array[: np.prod(shape, dtype=int) * np.dtype(dtype).itemsize].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(seed).integers(-2, 3, shape)
    return array


def run(kernel, *args, sm=90, grid=(1,), seed=0, may_split=False):
    """Launch on the simulator. Returns the compiled kernel and the simulator's counters.

    A grid this small would have its tiles shared among blocks, and they would not be those meant.
    """
    kernel = kernel if isinstance(kernel, ct.kernel) else ct.kernel(kernel)
    if kernel.hints.num_ctas is None and not may_split:
        kernel = kernel.replace_hints(num_ctas=1)
    with ct.device(f"sim:sm_{sm}", seed=seed) as simulator:
        ct.launch(None, grid, kernel, args)
        return ct.compile(kernel, args, grid=grid), simulator.counters


def grids_as(size):
    """Within this context every grid gets one program, so that launches can be compared."""
    return mock.patch.object(GridSize, "of", return_value=size)


def machine_kernel(compiled):
    """The machine IR that a compiled kernel came from, with its schedule."""
    return driver.choose(compiled._variant.optimised, compiled.options)


def declined(compiled):
    return [remark.text for remark in compiled.program.remarks if remark.declined]


def acquire(matrix):
    """No producer may pass this, so the loads after it are copied by the same warps."""
    order, scope = ct.MemoryOrder.ACQUIRE, ct.MemoryScope.DEVICE
    ct.load(matrix, (0, 0), (), memory_order=order, memory_scope=scope)


@ct.kernel
def matmul(a, b, out, TM: Int, TN: Int, TK: Int):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((TM, TN), out.dtype)
    for k in range(ct.cdiv(a.shape[1], TK)):
        acc = ct.mma(ct.load(a, (i, k), (TM, TK)), ct.load(b, (k, j), (TK, TN)), acc)
    ct.store(out, (i, j), acc)


def run_matmul(a, b, tiles, *, sm, kernel=matmul, dtype=np.float32, **options):
    """Multiply, check against NumPy, and return what `run` does."""
    out = whole_numbers(a.shape[0], b.shape[1], dtype=dtype)
    grid = ct.cdiv(a.shape[0], tiles[0]), ct.cdiv(b.shape[1], tiles[1])
    found = run(kernel, a, b, out, *tiles, sm=sm, grid=grid, **options)
    np.testing.assert_array_equal(out, a.astype(np.float64) @ b.astype(np.float64))
    return found
