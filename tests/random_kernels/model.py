"""The tile language in plain NumPy: this module stands in for `ct`, and tiles are arrays.

It shares no code with tilec, and covers what the generator writes.
"""

import builtins
import enum
import functools
import itertools
import math
import operator
import types
from fractions import Fraction

import ml_dtypes
import numpy as np

from tests.random_kernels.selection_model import *  # noqa: F403

bool_, float16, float32, float64 = np.bool_, np.float16, np.float32, np.float64
int8, int16, int32, int64 = np.int8, np.int16, np.int32, np.int64
uint8, uint16, uint32, uint64 = np.uint8, np.uint16, np.uint32, np.uint64
bfloat16, float4_e2m1fn = ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn
float8_e4m3fn, float8_e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
float8_e8m0fnu, tfloat32 = ml_dtypes.float8_e8m0fnu, "tfloat32"

PaddingMode = types.SimpleNamespace(
    ZERO=0, NEG_ZERO=-0.0, NAN=np.nan, POS_INF=np.inf, NEG_INF=-np.inf
)
MemoryOrder = enum.Enum("MemoryOrder", "RELAXED ACQUIRE RELEASE ACQ_REL")
MemoryScope = enum.Enum("MemoryScope", "BLOCK CLUSTER DEVICE SYS")
RoundingMode = types.SimpleNamespace(RZ=0, RM=-np.inf, RP=np.inf)  # Where each rounds to.

# Annotations change no value.
ArrayAnnotation = ListAnnotation = types.SimpleNamespace
IndexedWithInt64 = ScalarInt64 = None

_launch = types.SimpleNamespace(grid=None, block=None)


def _parameter(x):
    if type(x) is int:
        return int32(x) if x < 2**31 else int64(x)
    return {bool: bool_, float: float32}.get(type(x), lambda same: same)(x)


def launch(grid, function, args):
    _launch.grid = (*grid, 1, 1)[:3]
    args = list(map(_parameter, args))
    with np.errstate(all="ignore"):
        for block in itertools.product(*map(range, _launch.grid)):
            _launch.block = block
            function(*args)


def typed_range(*bounds):
    """`range` inside a kernel, whose index is an int32 unless a bound is wider."""
    return map(int64 if int64 in map(type, bounds) else int32, range(*bounds))


def static_iter(items):
    """An unrolled loop's index is a loose constant."""
    return (int(x) if isinstance(x, np.integer) else x for x in items)


def kernel(**hints):
    return lambda function: function


def bid(axis):
    return int32(_launch.block[axis])


def num_blocks(axis):
    return int32(_launch.grid[axis])


def print(*items):
    builtins.print(*(np.asarray(x).tolist() for x in items))


def assert_(condition):
    assert np.all(condition)


def assume_divisible_by(x, divisor):
    assert x % divisor == 0
    return x


def grid_dependency_control_wait():
    """No other grid runs."""


grid_dependency_control_launch_dependents = grid_dependency_control_wait


class Array:
    def __init__(self, data):
        self.data, self.dtype, self.shape = data, data.dtype, tuple(map(int32, data.shape))
        self.strides = tuple(int32(n // data.itemsize) for n in data.strides)

    def slice(self, axis, start, stop):
        return Array(self.data[(slice(None),) * axis + (slice(start, stop),)])

    def tiled_view(self, shape, traversal_steps, padding_mode=0):
        def cell(index):
            axes = zip(index, traversal_steps, shape, strict=True)
            return np.ix_(*(int(i) * step + np.arange(n) for i, step, n in axes))

        def update(write):
            return lambda index, tile: write(self, cell(index), tile)

        return types.SimpleNamespace(
            load=lambda index, **hints: gather(self, cell(index), padding_value=padding_mode),
            store=update(scatter),
            **{f"atomic_store_{name}": update(atomic) for name, atomic in _ATOMICS.items()},
        )

    def get_raw_memory(self):
        span = 1 + int(np.dot(np.subtract(self.shape, 1), self.strides))
        words = self.data.view(f"u{self.data.itemsize}")
        flat = np.lib.stride_tricks.as_strided(words, (span,), (words.itemsize,))
        accesses = {"load": gather, "store": scatter}
        accesses |= {f"atomic_{name}": atomic for name, atomic in _ATOMICS.items()}
        memory = Array(flat.view(self.data.dtype))
        return types.SimpleNamespace(
            **{f"{name}_offset": functools.partial(f, memory) for name, f in accesses.items()}
        )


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
    near = (np.clip(int64(i), -1, 2**32) for i in index)  # Any further is outside just the same.
    lines = [i * n + np.arange(n) for i, n in zip(near, sizes, strict=True)]
    return Array(data), np.ix_(*lines)


def load(array, index, shape, order="C", padding_mode=0, **hints):
    return gather(*_window(array, index, shape, order), padding_value=padding_mode).reshape(shape)


def store(array, index, tile, order="C", **hints):
    scatter(*_window(array, index, np.shape(tile), order), tile)


def Slice(start, length):
    return start + np.arange(length)


def load_advanced_indexing(array, indices, padding_mode):
    return gather(array, np.ix_(*indices), padding_value=padding_mode)


def store_advanced_indexing(array, indices, tile):
    scatter(array, np.ix_(*indices), tile)


def _atomic(combine, array, indices, *values, mask=None, **hints):
    active, place = _locate(array.data, indices, mask)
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
        *(np.add, np.fmin, np.fmax, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
        lambda old, new: new,
        lambda old, expected, new: np.where(old == expected, new, old),
    )
)
_ATOMICS = {"add": atomic_add, "min": atomic_min, "max": atomic_max, "xchg": atomic_xchg}
_ATOMICS |= {"and": atomic_and, "or": atomic_or, "xor": atomic_xor}

full, zeros, reshape, permute, transpose = np.full, np.zeros, np.reshape, np.transpose, np.transpose
broadcast_to, where, arange, isnan = np.broadcast_to, np.where, np.arange, np.isnan
cat, floor, ceil = np.concatenate, np.floor, np.ceil


def minimum(x, y, propagate_nan=False):
    return (np.minimum if propagate_nan else np.fmin)(x, y)


def maximum(x, y, propagate_nan=False):
    return (np.maximum if propagate_nan else np.fmax)(x, y)


def _in_double(function):
    return lambda *tiles: function(*(np.asarray(x, float64) for x in tiles))


exp, exp2, log, log2, sin, cos, tanh, sinh, cosh, atan2 = map(
    _in_double,
    (np.exp, np.exp2, np.log, np.log2, np.sin, np.cos, np.tanh, np.sinh, np.cosh, np.arctan2),
)
rsqrt, pow = _in_double(lambda x: x**-0.5), _in_double(np.power)


log1p, expm1, erf = map(_in_double, (np.log1p, np.expm1, np.vectorize(math.erf)))
sigmoid = _in_double(lambda x: 1 / (1 + np.exp(-x)))


def _exact(x):
    return np.frompyfunc(Fraction, 1, 1)(np.asarray(x, float64))


def _directed(nearest, excess, goal):
    """Step towards `goal` wherever `nearest` lies on the far side of the exact result.

    `excess` has the sign of `nearest` less the exact result.
    """
    too_far = np.where(nearest.astype(float64) > goal, excess > 0, excess < 0)
    return np.where(too_far, np.nextafter(nearest, nearest.dtype.type(goal)), nearest)


def _rounded(function, x, y, rounding_mode):
    nearest = function(x, y)
    return _directed(nearest, _exact(nearest) - function(_exact(x), _exact(y)), rounding_mode)


add, sub, mul, truediv = (
    functools.partial(_rounded, f)
    for f in (operator.add, operator.sub, operator.mul, operator.truediv)
)


def sqrt(x, rounding_mode=None):
    nearest = np.sqrt(x)
    if rounding_mode is None:
        return nearest
    return _directed(nearest, _exact(nearest) ** 2 - _exact(x), rounding_mode)


def astype(x, dtype, rounding_mode=None):
    x = np.asarray(x)
    if rounding_mode is not None:
        nearest = x.astype(dtype)
        return _directed(nearest, _exact(nearest) - _exact(x), rounding_mode)
    if dtype is tfloat32:
        bits = x.astype(float32).view(uint32)
        return np.asarray((bits + uint32(0xFFF) + (bits >> 13 & 1)) & uint32(0xFFFFE000)).view(
            float32
        )
    return (x if x.dtype.kind in "biu" else x.astype(float64)).astype(dtype)


def bitcast(x, dtype):
    return np.asarray(x).view(dtype)


def cdiv(x, y):
    return np.asarray(-(-np.asarray(x).astype(object) // np.asarray(y).astype(object))).astype(
        np.result_type(x, y)
    )


def _part(x, index, shape):
    return x[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, shape, strict=True))]


def extract(x, index, shape):
    part = _part(x, index, shape)
    return np.pad(part, [(0, n - m) for n, m in zip(shape, part.shape, strict=True)])


def insert(x, index, part):
    result = x.copy()
    target = _part(result, index, part.shape)
    target[...] = part[tuple(map(slice, target.shape))]
    return result


def sort(x, axis, descending):
    rising = np.sort(x if x.dtype.kind in "iu" else x.astype(float64), axis).astype(x.dtype)
    return np.flip(rising, axis) if descending else rising


def _fold(function, x, axis=None, **options):
    """Integers wrap in their own dtype."""
    x = np.asarray(x)
    wide = x if x.dtype.kind in "iu" else x.astype(int32 if x.dtype == bool else float64)
    result = np.asarray(function(wide, axis=axis, **options))
    return result.astype(int32 if x.dtype == bool else x.dtype)


sum, prod = (functools.partial(_fold, f) for f in (np.sum, np.prod))


def min(x, propagate_nan=False, **options):
    return _fold((np.minimum if propagate_nan else np.fmin).reduce, x, **options)


def max(x, propagate_nan=False, **options):
    return _fold((np.maximum if propagate_nan else np.fmax).reduce, x, **options)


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
    if isinstance(x, tuple):
        return tuple(scan(np.stack(x), axis + 1, lambda p, q: np.stack(function(*p, *q)), None))
    return np.stack(list(itertools.accumulate(np.moveaxis(x, axis, 0), function)), axis)


def mma(a, b, acc, use_fast_acc=False):
    total = a.astype(float64) @ b.astype(float64) + acc.astype(float64)
    assert np.abs(total).max() < 2**31
    return total.astype(acc.dtype)


def mma_scaled(a, a_scale, b, b_scale, acc):
    block = a.shape[1] // a_scale.shape[1]
    a = a.astype(float64) * a_scale.astype(float64).repeat(block, 1)
    return mma(a, b.astype(float64) * b_scale.astype(float64).repeat(block, 0), acc)


def philox(counter, key, rounds=10):
    low = uint64(2**32 - 1)
    words = np.broadcast_arrays(*(np.asarray(x).astype(uint64) & low for x in (*counter, *key)))
    c0, c1, c2, c3, k0, k1 = words
    for _ in range(rounds):
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = q >> 32 ^ c1 ^ k0, q & low, p >> 32 ^ c3 ^ k1, p & low
        k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
    return tuple(x.astype(uint32) for x in (c0, c1, c2, c3))


def random_bits(seed, offset):
    seed, offset = uint64(seed), offset.astype(uint64)
    return philox((offset, offset >> 32, 0, 0), (seed, seed >> 32))[0]


def random_uniform(seed, offset):
    return (random_bits(seed, offset) >> 8).astype(float32) / 2**24
