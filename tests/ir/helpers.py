"""Writes small kernels straight in tile IR, and runs them."""

import numpy as np

from tilec.ir import dtypes, interpreter, ops
from tilec.ir.build import full
from tilec.ir.core import Kernel, Param, build_block
from tilec.ir.types import ArrayFacts, ArrayType, ListType, TileType
from tilec.ir.verify import verify


def type_of(arg):
    if isinstance(arg, list):
        return ListType(type_of(arg[0]))
    if isinstance(arg, np.ndarray):
        return ArrayType(dtypes.FROM_NUMPY[arg.dtype], arg.ndim)
    return TileType(dtypes.float32 if isinstance(arg, float) else dtypes.int32)


def trace(body, *args):
    """The kernel that `body` writes, for arguments like `args`."""
    types = [type_of(arg) for arg in args]
    arrays = [getattr(t, "element", t) for t in types]
    params = [
        Param(f"p{i}", ArrayFacts.unknown(t) if isinstance(t, ArrayType) else None)
        for i, t in enumerate(arrays)
    ]
    kernel = Kernel(body.__name__, params, build_block(types, lambda *xs: body(*xs) or ()))
    verify(kernel)
    return kernel


def run(body, *args, grid=(1,)):
    interpreter.run(trace(body, *args), grid, args)


def _index(values):
    return [full(i) if isinstance(i, int) else i for i in values]


def load(array, index, shape, **attrs):
    return ops.load(array, *_index(index), shape=shape, steps=shape, **attrs)


def store(array, index, tile, **attrs):
    ops.store.emit(array, tile, *_index(index), steps=tile.shape, **attrs)


def count(kernel, kind):
    return sum(op.kind is kind for op in kernel.body.walk())


def outputs(kernel, args, grid=(1,)):
    """The arrays after a run on copies of `args`."""
    copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    interpreter.run(kernel, grid, copies)
    return [x for x in copies if isinstance(x, np.ndarray)]


def transformed(step, body, *args, grid=(1,)):
    """Apply a pass to what `body` writes, and check that no bit of any result changes."""
    before = trace(body, *args)
    after = step(before)
    verify(after)
    for x, y in zip(outputs(before, args, grid), outputs(after, args, grid), strict=True):
        np.testing.assert_array_equal(y, x)
        assert x.tobytes() == y.tobytes()
    return after
