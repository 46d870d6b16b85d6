"""Kernel bodies, legal and illegal, to give to both tilec and cuTile.

A body sees `a` and `m`, float32 arrays of rank 1 and 2, the int32 scalar `n`, `arrays`, a list of
arrays, and the names of `PRELUDE`. If it assigns `r`, the types of `r` are compared too.
"""

import itertools

PRELUDE = """
import contextlib, dataclasses, enum, functools, math, operator, typing
import numpy as np

b, u8, u16, u32, u64 = ct.bool_, ct.uint8, ct.uint16, ct.uint32, ct.uint64
i8, i16, i32, i64 = ct.int8, ct.int16, ct.int32, ct.int64
f16, bf16, f32, f64, tf32 = ct.float16, ct.bfloat16, ct.float32, ct.float64, ct.tfloat32
e4m3, e5m2, e5m3, e8m0 = ct.float8_e4m3fn, ct.float8_e5m2, ct.float8_e5m3fnu, ct.float8_e8m0fnu
f4 = ct.float4_e2m1fn
R, P, Order, Scope = ct.RoundingMode, ct.PaddingMode, ct.MemoryOrder, ct.MemoryScope
LIST, DICT, TUPLE, HALF = [1, 2], {"k": 1}, (1, (2.0, "s")), np.float16(0.5)
Pair = typing.NamedTuple("Pair", [("x", int), ("y", int)])
NAMED = Pair(1, 2)
Colour = enum.Enum("Colour", "RED GREEN")
Level = enum.IntEnum("Level", "LOW HIGH")

def T(dtype, shape=(4,)):
    return ct.full(shape, ct.bid(0), dtype)

def S(dtype):
    return T(dtype, ())

def options(x, y=2, *rest, scale=1.0, **more):
    return x * scale + y + len(rest) + more.get("bias", 0)

def factorial(k):
    return 1 if k == 0 else k * factorial(k - 1)

def endless(k):
    return endless(k + 1)

def adder(x):
    return lambda y: x + y

def early(x):
    for i in range(x):
        if i > 3:
            return i
    return -1

def two_types(x):
    if x > 0:
        return 1
    return 2.0

def forward(*args, **kwargs):
    return options(*args, **kwargs)

def keys(**kwargs):
    return kwargs["k"], "k" in kwargs, "z" in kwargs

bound = functools.partial(options, 1)

@ct.function
def marked(x):
    return x + 1

@ct.kernel
def other():
    pass

@dataclasses.dataclass(frozen=True)
class Point:
    x: typing.Any
    y: typing.Any = 2

    def total(self):
        return self.x + self.y

    @property
    def double(self):
        return self.x * 2

    @staticmethod
    def unit():
        return Point(1, 1)

    @classmethod
    def both(cls, v):
        return cls(v, v)

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

    def __rmul__(self, k):
        return Point(self.x * k, self.y * k)

    def __getitem__(self, i):
        return (self.x, self.y)[i]

    def __call__(self, k):
        return self.x * k

@dataclasses.dataclass(frozen=True)
class Solid(Point):
    z: typing.Any = 3

@dataclasses.dataclass
class Mutable:
    x: int

ORIGIN, CHANGING = Point(0, 0.5), Mutable(1)

@contextlib.contextmanager
def guarded(array):
    ct.store(array, 0, 1.0)
    yield ct.load(array, 0, 4)
    ct.store(array, 0, 0.0)

@contextlib.contextmanager
def returning():
    yield 1
    return

@contextlib.contextmanager
def twice():
    yield 1
    yield 2

@contextlib.contextmanager
def branching(x):
    if x:
        yield 1
"""

DTYPES = "b u8 u16 u32 u64 i8 i16 i32 i64 f16 bf16 f32 f64 tf32 e4m3 e5m2 e5m3 e8m0 f4"

# `{0}` and `{1}` run over every dtype.
UNARY = """abs negative bitwise_not floor ceil isnan sqrt rsqrt exp exp2 log log2 sin cos tan sinh
cosh tanh sum prod min max argmin argmax cumsum cumprod pack_to_bytes ensure_constant assert_"""
BINARY = """add sub mul truediv floordiv mod divmod cdiv pow atan2 minimum maximum bitwise_and
bitwise_or bitwise_xor bitwise_lshift bitwise_rshift equal not_equal less less_equal greater
greater_equal wrapping_add wrapping_sub wrapping_mul matmul"""
FOR_EACH_DTYPE = """
r = not T({0})
r = +T({0})
r = ct.zeros((2, 4), {0}), ct.ones(4, {0}), ct.full((), 2.0, {0})
r = {0}(1)
r = ct.arange(8, dtype={0})
r = ct.astile(((1, n), (2, 1)), dtype={0})
r = ct.where(T({0}), 1, 2.0)
r = ct.where(T(b), T({0}), 1)
r = ct.where(T(b), 0.5, T({0}))
r = T({0}).reshape((2, -1)).transpose().permute((1, 0))[None, ..., None]
r = ct.expand_dims(ct.broadcast_to(T({0}), (2, 4)), -1)
r = ct.cat((T({0}), T({0})), 0).extract(1, 2)
r = T({0}).insert(1, T({0}, (2,)))
r = T({0}, (1, 1)).item()
r = ct.unpack_from_bytes(T(u8, (16,)), {0})
r = ct.reduce(T({0}), 0, lambda x, y: y, 1)
r = ct.scan(T({0}), 0, lambda x, y: y, 1)
r = ct.assume_divisible_by(S({0}), 4)
r = ct.load(a, S({0}), 4)
r = ct.gather(a, T({0}))
r = ct.gather(a, T(i32), mask=T({0}))
r = ct.add(T({0}), T({0}), rounding_mode=R.RZ)
r = ct.mul(T({0}), T({0}), flush_to_zero=True)
r = ct.truediv(T({0}), T({0}), rounding_mode=R.APPROX)
r = ct.sum(T({0}), rounding_mode=R.RM)
r = ct.max(T({0}), propagate_nan=True)
r = 1 if S({0}) else 2
for i in range(S({0})): r = i
print(T({0}))
ct.printf("%d", T({0}))
ct.printf("%f", T({0}))
r = ct.load(of_{0}, 0, 4), ct.gather(of_{0}, T(i32), padding_value=S({0})), of_{0}.dtype
r = ct.load(of_{0}, 0, 4, padding_mode=P.ZERO)
r = of_{0}.get_raw_memory().load_offset(T(i64), padding_value=S({0}))
ct.store(of_{0}, 0, 1)
ct.store(of_{0}, 0, 300)
ct.store(of_{0}, 0, 0.5)
ct.store(of_{0}, 0, True)
r = ct.atomic_cas(of_{0}, T(i32), S({0}), T({0}))
r = ct.atomic_add(of_{0}, T(i32), T({0}))
r = ct.atomic_xchg(of_{0}, T(i32), T({0}))
r = ct.atomic_and(of_{0}, T(i32), T({0}))
r = ct.atomic_or(of_{0}, 0, T({0}, ()))
r = ct.atomic_xor(of_{0}, T(i32), T(i32))
of_{0}.tiled_view(4).atomic_store_add(0, T({0}))
of_{0}.tiled_view(4).atomic_store_xor(0, T({0}))
r = of_{0}.get_raw_memory().atomic_add_offset(T(i32), T({0}), mask=T(b))
"""
FOR_EACH_PAIR = """
r = T({0}) + T({1}, (2, 1))
r = T({0}) / T({1})
r = T({0}) ** T({1})
r = T({0}) & T({1})
r = T({0}) << T({1})
r = T({0}) < T({1})
r = T({0}) @ T({1})
r = ct.where(T(b), T({0}), T({1}))
r = ct.astype(T({0}), {1})
r = ct.bitcast(T({0}), {1})
r = ct.mma(T({0}, (2, 2)), T({0}, (2, 2)), T({1}, (2, 2)))
ct.store(of_{0}, 0, T({1}))
ct.scatter(of_{0}, T(i32), T({1}))
"""

# One snippet to a line; " $ " starts a new line of the body.
EXPRESSIONS = """
r = 1, 2**31, 2**63, -(2**63), 1.5, True, None, "s"
r = 2**64
r = 2**70 >> 68
r = -7 // 2, -7 % 2, 7 % -2, ct.cdiv(7, -3), divmod(7, -2), 7 / 2, 2**-1, 2.0**0.5, 5.5 // 2
r = True + True, True & False, -True, 3 ^ 5, ~3, 1 << 40, -8 >> 1, abs(-2), min(1, 2), max(1, 2.0)
r = 1 // 0
r = 1.0 / 0
r = 1 % 0
r = 1 << -1
r = ~True
r = 1.0 & 1
r = int(i8(300)), int(i32(2.9)), int(u8(-1)), float(f16(1e10)), int(~u8(1)), int(i8(1) << 7)
r = i32(float("nan"))
r = u8(256.0)
r = i8(100) + i8(100)
r = u8(1) - 2
r = -u8(1)
r = -i8(-128)
r = i8(1) << 8
r = b(True) + b(True)
r = int(ct.wrapping_add(u8(150), 110)), int(ct.wrapping_mul(i8(16), i8(16))), int(i32(2) ** 3)
r = ct.wrapping_add(1, 2)
r = ct.wrapping_sub(T(u8), -1)
r = ct.exp(1.0) * T(f16), ct.sqrt(4) * T(f16), ct.isnan(1.0)
r = ct.where(True, 1.0, 2.0) * T(f16), ct.where(T(b), 1, 2**40)
r = T(i8) + 300
r = T(u32) == -1
r = T(i32) & 0xFFFFFFFF
r = T(i8) / 300, T(i32) // 0, n * T(i8), 2 ** T(f16), T(f16) ** 2
r = 2 ** T(i32)
r = T(f32) + T(f32, (8,))
r = T(f32, (2, 1, 4)) + T(f32, (8, 1))
r = T(f32) + a
r = T(f32) + None
r = (3).dtype, (3).shape, (2.5).astype(f16), HALF, np.float32(3), T(np.dtype("int8").type)
r = T(float)
r = T(np.float16), f32 == np.float32, f32 != f16
r = ct.add(T(f32), 1, rounding_mode=R.APPROX)
r = ct.add(T(f32), 1, rounding_mode="rn")
r = ct.sqrt(T(f32), rounding_mode=R.FULL)
r = ct.sqrt(T(f32), rounding_mode=R.APPROX), ct.exp(T(f32), rounding_mode=R.APPROX)
r = ct.exp(T(f32), rounding_mode=R.RN)
r = ct.tanh(T(f16), rounding_mode=R.APPROX)
r = T(f32).astype(f16, rounding_mode=R.RZ), T(f32).astype(tf32, rounding_mode=R.RA)
r = T(f64).astype(f32, rounding_mode=R.RM), T(f16).astype(f32, rounding_mode=R.RP)
r = T(f32).astype(e8m0, rounding_mode=R.RP)
r = T(f32).astype(f16, rounding_mode=R.RM)
r = T(f32).astype(e4m3, rounding_mode=R.RZ)
r = T(f32).astype(i32, rounding_mode=R.RZI)
r = ct.zeros(0, f32)
r = ct.zeros(n, f32)
r = ct.zeros((i64(4), 2), f32)
r = ct.zeros(4.0, f32)
r = ct.zeros(4)
r = ct.zeros(4, f32, extra=1)
r = ct.full(4, T(f32, (1,)), f32)
r = ct.full(4, 2**70, f32)
r = ct.arange(4, dtype=f16, start=n, step=0.5), ct.arange(4, dtype=u32, start=3, step=-1)
r = ct.astile(((1, 2), (3,)), dtype=i32)
r = ct.astile((T(i32), 1), dtype=i32)
r = ct.astile(1, dtype=f16)
r = T(f32).reshape((-1, -1))
r = T(f32).reshape(8)
r = T(f32).item()
r = ct.reshape(3, (1, 1)), ct.broadcast_to(3, (4,)), ct.sum(3)
r = ct.broadcast_to(T(f32), 2)
r = ct.expand_dims(T(f32), 2)
r = ct.permute(T(f32, (2, 4)), (-1, 0))
r = ct.permute(T(f32, (2, 4)), (0, 0))
r = ct.permute(T(f32, (2, 4)), (0,))
r = ct.transpose(T(f32))
r = ct.transpose(T(f32, (2, 4, 8)))
r = ct.transpose(T(f32, (2, 4, 8)), 0, -1)
r = ct.cat((T(f32),), 0), ct.cat((T(f32, (2, 4)), T(f32, (2, 4))), -1)
r = ct.cat((T(f32), T(f16)), 0)
r = ct.extract(T(f32), n, ()), ct.extract(T(f32, (4, 4)), (1, n), (2, 1))
r = ct.extract(T(f32), 7, 2)
r = ct.extract(T(f32), 0, 8)
r = ct.insert(T(f32), n, 2.0)
r = ct.insert(T(f16), 1, 2.0)
r = T(f32, (2, 4))[None], T(f32, (2, 4))[:, None], T(f32)[...]
r = T(f32)[:, :]
r = T(f32)[n]
r = a[0]
r = ct.sum(T(f32, (2, 4, 8)), (0, -1)), ct.sum(T(f32), ()), ct.min(T(f32, (2, 4)), keepdims=True)
r = ct.sum(T(f32, (2, 4)), (0, 0))
r = ct.sum(T(f32), 1)
r = ct.sum(T(f32), n)
r = ct.sum(T(f32), keepdims=1)
r = ct.argmax(T(f32, (2, 4)), keepdims=True), ct.argmin(T(f32, (2, 4)), 0)
r = ct.argmax(T(f32, (2, 4)), (0, 1))
r = ct.cumsum(S(f32))
r = ct.reduce((T(f32), T(i32, (2, 4))), 1, lambda p, i, q, j: (p + q, i * j), (0, 1))
r = ct.reduce(T(i32), 0, operator.add, 0, keepdims=True), ct.scan(T(f32), 0, ct.maximum, 0)
r = ct.reduce(T(i32), 0, lambda x, y: x + y * n + a.shape[0], 0)
r = ct.reduce(T(f32), 0, lambda x, y: x if x > y else y, 0)
r = ct.reduce(T(f32), 0, lambda x, y: x + ct.load(a, 0, ()), 0)
r = ct.reduce(T(f32), 0, lambda x, y: x + ct.sum(T(f32)), 0)
r = ct.reduce(T(f32), 0, lambda x, y: f64(x), 0)
r = ct.reduce(T(f32), 0, lambda x, y: (x, y), 0)
r = ct.reduce(T(f32), 0, lambda x: x, 0)
r = ct.reduce(T(f32), 0, lambda x, y: x, n)
r = ct.mma(T(f32, (1, 1)), T(f32, (1, 1)), T(f32, (1, 1)))
r = ct.mma(T(i8, (4, 2, 8)), T(u8, (8, 2)), T(i32, (4, 2, 2)))
r = ct.mma(T(f16, (2, 4)), T(f16, (2, 4)), T(f32, (2, 4)))
r = ct.mma(T(f16, (2, 2)), T(bf16, (2, 2)), T(f32, (2, 2)))
r = ct.mma(T(f16, (2, 2)), T(f16, (2, 2)), T(f32, (1, 2)))
r = ct.mma(T(f16, (2, 2)), T(f16, (2, 2)), T(f32, (2, 2)), use_fast_acc=True)
r = ct.mma(T(e4m3, (2, 2)), T(e4m3, (2, 2)), T(f32, (2, 2)), use_fast_acc=True)
r = ct.mma(T(f32), T(f32), S(f32))
r = T(f32) @ T(f32, (2, 4, 8)), T(f32, (2, 4)) @ T(f32)
r = ct.mma_scaled(T(f4, (2, 32)), T(e4m3, (2, 2)), T(f4, (32, 4)), T(e4m3, (2, 4)), T(f32, (2, 4)))
r = ct.mma_scaled(T(f4, (2, 32)), T(e4m3, (2, 1)), T(f4, (32, 4)), T(e4m3, (1, 4)), T(f32, (2, 4)))
r = ct.mma_scaled(T(f4, (2, 32)), T(e8m0, (2, 2)), T(f4, (32, 4)), T(e8m0, (1, 4)), T(f32, (2, 4)))
x = T(f16, (32, 32)) $ r = ct.mma_scaled(x, T(e8m0, (32, 1)), x, T(e8m0, (1, 32)), T(f32, x.shape))
r = ct.bid(2), ct.num_blocks(0), m.shape, m.strides, m.ndim, len(arrays), arrays[n].shape
r = ct.bid(3)
r = ct.bid(n)
r = ct.load(m, (0, n), (2, 4), order="F"), ct.load(m, (0, 0), ()), ct.load(a, i64(0), 4)
r = ct.load(m, (0, 0), (2, 4), order=(0, 0))
r = ct.load(m, (0, 0), (2, 4), order="X")
r = ct.load(m, 0, (2, 4))
r = ct.load(m, (0, 0), 4)
r = ct.load(T(f32), 0, 4)
r = ct.load(a, 0, 4, latency=10, allow_tma=False, check_bounds=False, padding_mode=P.NAN)
r = ct.load(a, 0, 4, latency=11)
r = ct.load(a, 0, 4, latency=n)
r = ct.load(a, 0, 4, padding_mode=0)
r = ct.load(a, 0, 4, memory_order=Order.ACQUIRE, memory_scope=Scope.DEVICE)
r = ct.load(a, 0, 4, memory_order=Order.RELEASE, memory_scope=Scope.DEVICE)
r = ct.load(a, 0, 4, memory_order=Order.RELAXED)
r = ct.load(a, 0, 4, memory_scope=Scope.SYS)
ct.store(a, 0, T(f32), memory_order=Order.RELEASE, memory_scope=Scope.BLOCK)
ct.store(a, 0, T(f32), memory_order=Order.ACQUIRE, memory_scope=Scope.BLOCK)
ct.store(m, (0, 0), T(f32))
ct.store(m, (0, 0), 1.0)
r = ct.num_tiles(m, -1, (2, 2)), ct.num_tiles(m, 0, (), "F")
r = ct.gather(m, (T(i32, (2, 1)), T(u8)), mask=T(b), padding_value=1)
r = ct.gather(m, T(i32))
r = ct.gather(a, T(i32), mask=T(b, (2, 4)))
ct.scatter(a, T(i32), T(f32, (2, 4)))
r = ct.atomic_max(of_i32, T(i32), 1), ct.atomic_min(of_u64, 0, 1, memory_order=Order.RELAXED)
r = ct.atomic_add(a, 0, 1, memory_order=Order.WEAK)
r = ct.atomic_add(a, 0, 1, memory_scope=Scope.NONE)
r = ct.load_advanced_indexing(m, (T(i32), ct.Slice(n, 8)))
r = ct.load_advanced_indexing(m, (T(i32), T(i32)))
r = ct.load_advanced_indexing(a, (T(i32),))
ct.store_advanced_indexing(m, (ct.Slice(0, 2), T(i32)), T(f32, (2, 4)))
ct.store_advanced_indexing(m, (ct.Slice(0, 2), T(i32)), T(f32, (1, 4)))
r = m.slice(-1, n, n + 1).shape, m.slice(0, 1, 3).ndim
r = a.slice(0, -1, 3).ndim
r = a.slice(0, 3, 1).ndim
r = a.slice(0, 0, u32(1)).ndim
v = m.tiled_view((2, 4), traversal_steps=(1, 3)) $ r = v.load((0, n)), v.num_tiles(1), v.tile_shape
v = m.tiled_view((2, 4)) $ v.store((0, 0), T(f16)) $ r = v.traversal_steps, v.dtype
v = m.tiled_view(4)
v = a.tiled_view(4, traversal_steps=0)
a.get_raw_memory().store_offset(T(i32), 1.0, mask=T(b))
r = a.get_raw_memory().atomic_cas_offset(n, 0.0, 1.0)
r = ct.assume_divisible_by(6, 4)
r = ct.assume_divisible_by(n, 0)
ct.assert_(n > 0, "message") $ ct.assert_(False)
ct.grid_dependency_control_wait() $ ct.grid_dependency_control_launch_dependents()
ct.printf("%5d %% %.2e", n, T(f32))
ct.printf("%d %d", n)
ct.printf("%d", n, n)
ct.printf("%s", n)
r = a.unknown
r = ct.unknown
r = n(3)
"""

PYTHON = """
x = y = n $ x += 1 $ z: int = 2 $ (p, [q, s]), t = (x, (y, z)), 4 $ r = p, q, s, t
x, *y = 1, 2, 3
x, y = 1, 2, 3
x, y = T(f32)
r = (y := 1)
x = 1 $ del x
global LIST
x = 1 $ def f(): $     nonlocal x
a.field = 1
x = (1, 2) $ x[0] = 1
r = y $ y = 1
r = undefined
if False: $     r = undefined $ r = 1
if False: $     x = [1]
if T(b, (1,)): pass
r = 1 if T(b) else 2
r = n > 0 and T(b)
r = 1 < T(i32) < 3
r = 0 or 3, 1 and 0, n and n, n > 0 or n < -1, 1 < n < 3, 1 < 2 < 1, not n, bool(n), bool(0)
r = True or undefined, False and undefined, 1 if True else undefined
r = 1 if None else 2, 1 if (1,) else 2, 1 if "" else 2
match n: $     case 1: pass
r = (1 if n else 2) * T(i8), (1 if n else 1) * T(i8), (1 if n else i32(1)) * T(i8)
r = 1 if n else 2.0
r = 0 if n else S(i64)
r = f32 if n else f16
r = (a if n else a.slice(0, 0, 1)).shape
r = (a if n else m).shape
x = 1 $ if n: x = 2.0
x = 1 $ if n: x = 2.0 $ r = x
if n: x = 1 $ r = x
if n: x = 4 $ else: x = 4 $ r = ct.zeros(x, f32)
if n: x = (1, T(f32)) $ else: x = (2, T(f32)) $ r = x
if n: x = (1, 2) $ else: x = (1,) $ r = x
if n: return $ else: x = T(f16) $ r = x
x = 0 $ for i in range(n): x += 1.5
x = 0 $ for i in range(n): x += i $ r = x
x = 4 $ for i in range(n): x = 4 $ r = x
x = 4 $ for i in range(n): $     t = ct.zeros(x, f32) $     x = 4
x = None $ for i in range(n): $     if x is None: x = T(f32)
for i in range(n): x = 1 $ r = x
for i in range(n): pass $ r = i
i = 7 $ for i in range(n): pass $ r = i
for i in range(4): r = ct.zeros(i, f32)
x = i64(0) $ for i in range(2**32): x = i $ r = x
span = range(1, n, n) $ for i in span: pass
for i in range(0, 4, 0): pass
for i in range(1.0): pass
for i in range(): pass
for i in (1, 2): pass
for i in range(n): pass $ else: pass
while n: pass $ else: pass
for i in range(n): $     if i == 2: continue $     if i == 4: break $     if i == 6: return
x = 0 $ while x < n: $     x += 1 $     if x == 2: continue $     if x == 4: break $ r = x
while True: $     x = T(f16) $     if n: break $ r = x
while n: x = 1 $ r = x
while False: undefined
r = early(n)
r = two_types(n)
r = two_types(1)
return 3
t = (1, 2.0, n) $ r = t[-1], t[1:], t[::-1], t + (4,), (*t, 5), len(t), t[i32(1)], tuple(t)
r = (1, 2) == (1, 2), (1, n) == (1, 2), (1,) != (1, 2), n in (1, 2), 3 not in (1, 2), "a" in ("a",)
r = (1, 2)[n]
r = (1, 2)[2]
r = (1,) * 2
r = (1,) < (2,)
r = (1,) == 1
r = (T(f32),) == (T(f32),)
r = NAMED
r = NAMED.x
r = Pair(1, 2)
r = TUPLE
r = tuple(T(f32, (k,)) for k in ct.static_iter((1, 2, 4)) if k > 1)
r = tuple(i * j for i in ct.static_iter(range(3)) for j in ct.static_iter(range(i)))
r = tuple(k for k in ct.static_iter((1, 2)) if n)
r = tuple(k for k in range(2))
r = tuple(k for k in (1, 2))
r = [k for k in ct.static_iter((1, 2))]
r = (k for k in ct.static_iter((1, 2)))
r = {k for k in ct.static_iter((1, 2))}
r = {"k": 1}
r = [1]
r = {1}
r = dict(k=1)
r = LIST
r = DICT
r = keys(k=n)
r = keys(z=n)
r = options(n), options(1, 2, 3, 4, scale=2, bias=n), forward(*(1, 2), scale=T(f16))
r = options()
r = options(1, x=2)
r = factorial(10), adder(n)(1.0), marked(n), (lambda x, y=n: x + y)(1)
r = endless(0)
x = 1 $ def f(): return x $ x = 2.0 $ r = f()
f = adder(n) $ for i in range(n): f = adder(i) $ r = f(1)
r = ((lambda: 1) if n else (lambda: 2))()
@marked $ def f(): pass
r = bound()
other()
r = Colour.RED == Colour.GREEN, Colour.RED.name, Colour.GREEN.value, Colour(1), Level.HIGH + 1
r = Colour(n)
r = Colour.BLUE
r = Colour.RED == 1
r = Colour.RED + 1
p = Point(n) $ r = p.x, p.total(), p.double, Point.unit().x, Point.both(1.0).y, (p + p).y
p = Solid(1, z=n) $ r = p.total(), p.z, (2 * p).x, p[1], p(2), dataclasses.replace(p, x=2.0).x
r = ORIGIN.y, Point(1) == Point(1), Point(n) != Point(1)
p = Point(0.0) $ for i in range(n): p = Point(p.x + 1.0) $ r = p.x
r = Point()
r = Point(1).unknown
r = Mutable(1).x
r = CHANGING.x
class Inner: pass
with guarded(a) as t: r = t
with guarded(a), guarded(a) as t: $     if n: return
for i in range(n): $     with guarded(a): $         if i: break
with contextlib.nullcontext(): pass
with returning(): pass
with twice(): pass
with branching(True): pass
with n: pass
r = abs(n), min(n, 1), max(T(f32), 1), divmod(n, 2), int(2.5), float(3), float("inf"), int("3")
r = int(n)
r = float(n)
r = min(1, 2, 3)
r = len(a)
r = len(T(f32))
r = pow(2, 3)
r = sum((1, 2))
r = isinstance(n, int)
r = math.inf, math.pi
r = "a" + "b", "a" == "b", n is None, None is None, a is not None
r = n is n
r = "abc"[0]
r = 1 == "a"
r = 1j
r = str(1.5), str(None), str(f32), repr("a"), str(Colour.RED), str((1, "a")), str(Point(1))
r = "a" < "b", operator.is_(n, None), operator.neg(n), arrays[u32(0)].ndim
r = Level.HIGH if n else Level.LOW
x = 5 $ r = x[None], x.item()
t = (i8(1), 2) $ r = ct.static_eval(t[0].bit_length()), ct.static_eval(f32.__name__)
print(str(n), repr(Point(n)), f"{n:i} {n:u} {(1, n)}")
print("text", n, (1, n), None, f32, 1.5, sep=", ", end="")
s = f"{n:5d} {T(f32):.2e} {n:x} {n:+05} {n:>5}" $ print(s)
print(f"{n:.2f}")
print(f"{n!r}")
print(f"{n:{n}}")
try: pass $ finally: pass
import math
raise ValueError("no")
yield 1
for k in ct.static_iter(range(1000)): pass
for k in ct.static_iter(range(1001)): pass
for i, (k, v) in ct.static_iter(enumerate(DICT.items())): r = i, k, v
t = T(f32) $ for k in ct.static_iter((n, t)): r = k
for k in ct.static_iter(3): pass
for k in ct.static_iter((1, 2)): break
for k in ct.static_iter((1, 2)): continue
for k in ct.static_iter((1, 2)): return
for k in ct.static_iter((1, 2)): $     for i in range(n): break
r = ct.static_iter((1, 2))
t = T(f16) $ r = ct.static_eval((sum(t.shape), t.dtype, t + n, ct.cdiv(n, 2), LIST[1]))
r = ct.static_eval(max(x * x for x in [1, 2]))
r = ct.static_eval([1, 2])
r = ct.static_eval(1 / 0)
r = ct.static_eval(undefined)
r = ct.static_eval(1 if n else 2)
r = ct.static_eval(ct.gather(a, 0))
r = ct.static_eval((y := 1))
ct.static_assert(m.ndim == 2, undefined)
ct.static_assert(m.ndim == 1, f"{m.ndim}")
ct.static_assert(n > 0)
ct.static_assert(1)
r = ct.ensure_constant((1, f32))
r = ct.ensure_constant(n)
if False: raise ct.static_exception(ValueError("no"))
if n: raise ct.static_exception(ValueError("no"))
"""

# Where the two differ on purpose: a phrase of docs/language.md, and bodies that cuTile refuses.
ONLY_IN_TILEC = {
    "a negative `range` step": ["for i in range(n, 0, -1): pass"],
    "functions of `math`": ["r = math.sqrt(2)", "r = round(2.5)", "r = (5).bit_length()"],
    "`assert`": ["assert n > 0"],
    "`is` between": ["r = Colour.RED is Colour.RED", "r = f32 is f16"],
    "`== None`": ["r = f32 == None", "r = not None"],
    "`dtype.bitwidth`": ["r = f32.bitwidth", "r = f32.name", "r = ct.Slice(0, 4).length"],
    "any positive extents": [
        "r = ct.zeros(3, f32)",
        "r = ct.arange(6, dtype=i32)",
        "r = ct.astile((1, 2, 3), dtype=i32)",
        "r = ct.load_advanced_indexing(m, (T(i32), ct.Slice(0, 3)))",
    ],
    "`cat` of any number": [
        "r = ct.cat((T(f32), T(f32, (2,))), 0)",
        "r = ct.cat((T(f32), T(f32), T(f32), T(f32)), 0)",
    ],
    "Constant slices": ["r = T(f32)[:2]", "r = T(f32)[1]"],
    "float32 and float64 `atomic_min`": ["r = ct.atomic_min(a, 0, 1.0)"],
    "a loose update": ["r = ct.atomic_add(of_f16, T(i32), 1.0)"],
    "is never read": ["x = 0\nfor i in range(n): x = 1.0"],
    "any built-in that does not touch memory": ["r = ct.static_eval(ct.exp(n))"],
    "loses nothing": ["r = T(e4m3).astype(bf16, rounding_mode=R.RM)"],
    "Every dtype works wherever": [
        "r = f4(1)",
        "print(T(e5m3))",
        'ct.printf("%f", T(e5m3))',
        "r = ct.load(of_f4, 0, 4)",
        "r = ct.load(of_e5m3, 0, 4)",
        *(f"r = ct.bitwise_{name}(T(i8), True)" for name in ("and", "or", "xor")),
    ],
    "A bare integer is a shape": ["r = ct.broadcast_to(3, 4)", "r = T(f32).reshape(-1)"],
}


def _lines(text):
    return [line.replace(" $ ", "\n") for line in text.strip().splitlines()]


def written():
    return _lines(EXPRESSIONS) + _lines(PYTHON)


def generated():
    dtypes = DTYPES.split()
    forms = _lines(FOR_EACH_DTYPE) + [f"r = ct.{name}(T({{0}}))" for name in UNARY.split()]
    for name, other in itertools.product(BINARY.split(), ["T({0})", "True", "2", "0.5"]):
        forms.append(f"r = ct.{name}(T({{0}}), {other})")
    pairs = list(itertools.product(dtypes, dtypes))
    bodies = [form.format(dtype) for form in forms for dtype in dtypes]
    bodies += [form.format(*pair) for form in _lines(FOR_EACH_PAIR) for pair in pairs]
    known = set(itertools.chain(*ONLY_IN_TILEC.values()))
    return [b for b in bodies if b not in known and "of_f4" not in b and "of_e5m3" not in b]
