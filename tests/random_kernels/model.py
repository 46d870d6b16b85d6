"""The tile language in plain NumPy: this module stands in for `ct`, and tiles are arrays.

It shares no code with tilec, and covers what the generator writes.
"""

import functools
import itertools
import types

import ml_dtypes
import numpy as np

bool_, float16, float32, float64 = np.bool_, np.float16, np.float32, np.float64
int8, int16, int32, int64 = np.int8, np.int16, np.int32, np.int64
uint8, uint16, uint32, uint64 = np.uint8, np.uint16, np.uint32, np.uint64
bfloat16, float4_e2m1fn = ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn
float8_e4m3fn, float8_e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
float8_e8m0fnu, tfloat32 = ml_dtypes.float8_e8m0fnu, "tfloat32"

PaddingMode = types.SimpleNamespace(
    ZERO=0, NEG_ZERO=-0.0, NAN=np.nan, POS_INF=np.inf, NEG_INF=-np.inf
)
MemoryOrder = types.SimpleNamespace(RELAXED=None, ACQ_REL=None)

_launch = types.SimpleNamespace(grid=None, block=None)


def launch(grid, function, args):
    _launch.grid = (*grid, 1, 1)[:3]
    args = [int32(x) if isinstance(x, int) else x for x in args]
    with np.errstate(all="ignore"):
        for block in itertools.product(*map(range, _launch.grid)):
            _launch.block = block
            function(*args)


def typed_range(*bounds):
    """`range` inside a kernel, whose index is an int32."""
    return map(int32, range(*bounds))


def kernel(**hints):
    return lambda function: function


def bid(axis):
    return int32(_launch.block[axis])


def num_blocks(axis):
    return int32(_launch.grid[axis])


class Array:
    def __init__(self, data):
        self.data, self.shape = data, tuple(map(int32, data.shape))

    def slice(self, axis, start, stop):
        return Array(self.data[(slice(None),) * axis + (slice(start, stop),)])


def _locate(data, indices, mask=None):
    """Which elements are inside `data` and not masked off, and where those lie."""
    indices = np.broadcast_arrays(*(indices if isinstance(indices, tuple) else (indices,)))
    active = np.full(indices[0].shape, True) & (True if mask is None else mask)
    for index, extent in zip(indices, data.shape, strict=True):
        active = active & (index >= 0) & (index < extent)
    return active, tuple(index[active].astype(int64) for index in indices)


def gather(array, indices, mask=None, padding_value=0, **hints):
    active, place = _locate(array.data, indices, mask)
    result = np.full(active.shape, padding_value, array.data.dtype)
    result[active] = array.data[place]
    return result


def scatter(array, indices, value, mask=None, **hints):
    active, place = _locate(array.data, indices, mask)
    array.data[place] = np.broadcast_to(value, active.shape)[active]


def _window(array, index, shape, order):
    data = array.data.transpose({"C": range(len(index)), "F": None}.get(order, order))
    sizes = shape or (1,) * len(index)
    lines = [int(i) * n + np.arange(n) for i, n in zip(index, sizes, strict=True)]
    return Array(data), np.ix_(*lines)


def load(array, index, shape, order="C", padding_mode=0, **hints):
    return gather(*_window(array, index, shape, order), padding_value=padding_mode).reshape(shape)


def store(array, index, tile, order="C", **hints):
    scatter(*_window(array, index, np.shape(tile), order), tile)


def _atomic(combine, array, indices, *values, **hints):
    active, place = _locate(array.data, indices)
    old = gather(array, indices)  # The generator reads this only where no index repeats.
    values = [np.broadcast_to(value, active.shape)[active] for value in values]
    if isinstance(combine, np.ufunc):
        combine.at(array.data, place, *values)
    else:
        array.data[place] = combine(array.data[place], *values)
    return old


atomic_add, atomic_min, atomic_max, atomic_and, atomic_or, atomic_xor, atomic_xchg, atomic_cas = (
    functools.partial(_atomic, combine)
    for combine in (
        *(np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
        lambda old, new: new,
        lambda old, expected, new: np.where(old == expected, new, old),
    )
)

full, zeros, reshape, permute, transpose = np.full, np.zeros, np.reshape, np.transpose, np.transpose
broadcast_to, where, minimum, maximum, arange = (
    np.broadcast_to,
    np.where,
    np.fmin,
    np.fmax,
    np.arange,
)
cat, floor, ceil, sqrt = np.concatenate, np.floor, np.ceil, np.sqrt


def _in_double(function):
    return lambda *tiles: function(*(np.asarray(x, float64) for x in tiles))


exp, exp2, log, log2, sin, cos, tanh, sinh, cosh, atan2 = map(
    _in_double,
    (np.exp, np.exp2, np.log, np.log2, np.sin, np.cos, np.tanh, np.sinh, np.cosh, np.arctan2),
)
rsqrt, pow = _in_double(lambda x: x**-0.5), _in_double(np.power)


def astype(x, dtype):
    x = np.asarray(x)
    if dtype is tfloat32:
        bits = x.astype(float32).view(uint32)
        return np.asarray((bits + uint32(0xFFF) + (bits >> 13 & 1)) & uint32(0xFFFFE000)).view(float32)
    return (x if x.dtype.kind in "biu" else x.astype(float64)).astype(dtype)


def bitcast(x, dtype):
    return np.asarray(x).view(dtype)


def cdiv(x, y):
    return np.asarray(-(-np.asarray(x).astype(object) // np.asarray(y).astype(object))).astype(
        np.result_type(x, y)
    )


def extract(x, index, shape):
    return x[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, shape, strict=True))]


def _fold(function, x, axis=None, **options):
    """Integers wrap in their own dtype."""
    x = np.asarray(x)
    wide = x if x.dtype.kind in "iu" else x.astype(int32 if x.dtype == bool else float64)
    result = np.asarray(function(wide, axis=axis, **options))
    return result.astype(int32 if x.dtype == bool else x.dtype)


sum, prod, min, max = (functools.partial(_fold, f) for f in (np.sum, np.prod, np.min, np.max))


def _running(function, x, axis, reverse=False):
    turn = (lambda t: np.flip(t, axis)) if reverse else (lambda t: t)
    return turn(_fold(function, turn(x), axis))


cumsum, cumprod = (functools.partial(_running, f) for f in (np.cumsum, np.cumprod))


def _position(function, x, axis=None, keepdims=False):
    x = np.asarray(x)
    wide = x if x.dtype.kind in "iu" else x.astype(float64)
    return function(wide, axis=axis, keepdims=keepdims).astype(int32)


argmin, argmax = (functools.partial(_position, f) for f in (np.argmin, np.argmax))


def reduce(x, axis, function, identity, keepdims=False):
    result = np.asarray(functools.reduce(function, np.moveaxis(x, axis, 0)))
    return np.expand_dims(result, axis) if keepdims else result


def scan(x, axis, function, identity):
    return np.stack(list(itertools.accumulate(np.moveaxis(x, axis, 0), function)), axis)


def mma(a, b, acc):
    total = a.astype(float64) @ b.astype(float64) + acc.astype(float64)
    assert np.abs(total).max() < 2**31
    return total.astype(acc.dtype)
