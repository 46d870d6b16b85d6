"""Statements that compute tiles from tiles. Each function writes one, given the `Writer`."""

import math

import ml_dtypes
import numpy as np

from tests.random_kernels.arrays import numpy_dtype
from tests.random_kernels.writer import (
    FLOATS,
    INTEGERS,
    LIMIT,
    NUMBERS,
    SIGNED,
    STORABLE,
    UNSIGNED,
    group,
)

LARGEST = 16384
FUNCTIONS = ["exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sinh", "cosh", "rsqrt"]
FUNCTIONS += ["pow", "atan2", "erf", "sigmoid", "expm1", "log1p"]
POSITIVE_ONLY = ["log", "log2", "log1p", "rsqrt", "pow"]
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-6, "float64": 1e-14}


def number(w, dtypes=NUMBERS, min_rank=0):
    x = w.pick(dtypes, min_rank)
    return w.tamed(x, LIMIT[x.dtype])


def binary(w):
    x, symbol = number(w), w.choose("+", "+", "-", "*", "*", "minimum", "maximum")
    room = math.inf
    if x.dtype in FLOATS:
        room = math.isqrt(LIMIT[x.dtype]) if symbol == "*" else LIMIT[x.dtype] // 2
    x = w.tamed(x, room)
    if w.chance(0.2):
        y = reach = w.rng.randint(0, 5)
    else:
        y = w.partner(x.dtype, x.shape, room)
        reach = y.bound
    bound = x.bound * reach if symbol == "*" else x.bound + reach
    if symbol == "-" and x.dtype in UNSIGNED:
        bound = math.inf
    a, b = (x, y) if w.chance(0.5) else (y, x)
    text = f"ct.{symbol}({a}, {b})" if symbol.isalpha() else f"{a} {symbol} {b}"
    w.let(text, x.dtype, x.shape, bound)


def multiply_add(w):
    """A product that nothing else uses, so that it may be fused."""
    x = w.tamed(number(w, FLOATS), 9)
    y, z = (w.partner(x.dtype, x.shape, 9) for _ in range(2))
    text = w.choose(
        f"{x} * {y} + {z}", f"{x} * {y} - {z}", f"{z} - {y} * {x}", f"{x} * {y} + {z} * {z}"
    )
    w.let(text, x.dtype, x.shape, 162)


def scalar_argument(w):
    x = w.tamed(w.cast(w.pick(NUMBERS), "float32"), 1000)
    flag, amount = w.scalar(w.chance(0.5)), w.scalar(float(w.rng.randint(-9, 9)))
    w.let(f"ct.where({flag}, {x} + {amount}, {x} * {amount})", "float32", x.shape, 9009)


def outer_product(w):
    rows, columns = w.shape(2)
    dtype = w.choose(*NUMBERS)
    x, y = w.tile(dtype, (rows,), 9), w.tile(dtype, (columns,), 9)
    w.let(f"{x}[:, None] {w.choose('+', '*')} {y}[None, :]", dtype, (rows, columns), 81)


def integer_op(w):
    x = number(w, INTEGERS)
    y = w.partner(x.dtype, x.shape)
    divisors = [str(w.choose(1, 2, 3, 7, 8, 64, 100)), f"({y} % 13 + 1)"]
    divisor = w.choose(*divisors, *["-4", f"({y} % 13 - 14)"] * (x.dtype in SIGNED))
    width = 8 * numpy_dtype(x.dtype).itemsize
    count = w.choose(w.rng.randrange(width), f"({y} & {width - 1})")
    text = w.choose(
        *(f"{x} {symbol} {y}" for symbol in "&|^"),
        *(f"{x} // {divisor}", f"{x} % {divisor}", f"ct.cdiv({x}, {divisor})"),
        *(f"{x} << {count}", f"{x} >> {count}", f"~{x}"),
    )
    w.let(text, x.dtype, x.shape, math.inf)


def unary(w):
    x = number(w, SIGNED + FLOATS)
    options = [f"-{x}", f"abs({x})"]
    if x.dtype in FLOATS:
        options += [f"ct.floor({x} * 0.5)", f"ct.ceil({x} / 4)", f"{x} % {w.choose(3, -3, 2)}"]
    w.let(w.choose(*options), x.dtype, x.shape, max(x.bound, 3))


def mask(w, shape):
    """The source of a bool tile that broadcasts to `shape`."""
    if shape and w.chance(0.5):
        axis, other = (w.rng.randrange(len(shape)) for _ in range(2))
        limit = w.scalar(w.choose(w.rng.randint(0, shape[axis]), shape[axis] // 32 * 16))
        right = w.choose(limit, f"{w.positions(shape, other)} + {w.counter().text}")
        return f"({w.positions(shape, axis)} {w.choose('<', '<', '<=', '>=')} {right})"
    x = w.partner(w.choose("bool_", *NUMBERS), shape)
    return str(x) if x.dtype == "bool_" else f"({x} {w.choose('<', '>', '!=', '==')} 1)"


def compare(w):
    x = w.pick(NUMBERS)
    text = f"({x} {w.choose('<', '<=', '>', '>=', '==', '!=')} {w.partner(x.dtype, x.shape)})"
    if w.chance(0.4):
        text = f"{w.choose('', '~')}{text} {w.choose(*'&|^')} {mask(w, x.shape)}"
    w.let(text, "bool_", x.shape, 1)


def select(w):
    x = w.pick()
    y = w.partner(x.dtype, x.shape)
    w.let(f"ct.where({mask(w, x.shape)}, {x}, {y})", x.dtype, x.shape, max(x.bound, y.bound))


def cast(w):
    w.cast(w.pick(), w.choose(*STORABLE))


def indices(w):
    shape = w.shape(w.choose(1, 2, 3))
    terms = [f"{w.positions(shape, a)} * {w.rng.randint(-3, 9)}" for a in range(len(shape))]
    w.let(" + ".join([*terms, w.counter().text]), "int32", shape, 9 * sum(shape) + 9)


def reshape(w):
    x = w.pick()
    shape = w.same_size(x.size, w.rng.randint(x.size > 1, 4))
    w.let(f"ct.reshape({x}, {shape})", x.dtype, shape, x.bound)


def permute(w):
    x = w.pick(min_rank=2)
    axes = w.rng.sample(range(len(x.shape)), len(x.shape))
    w.let(f"ct.permute({x}, {group(axes)})", x.dtype, [x.shape[a] for a in axes], x.bound)


def broadcast(w):
    x = w.pick()
    shape = [1] * (len(x.shape) < 4 and w.chance(0.5)) + list(x.shape)
    for axis, n in enumerate(shape):
        factor = w.choose(2, 8, 32)
        if n == 1 and math.prod(shape) * factor <= LARGEST:
            shape[axis] = factor
    w.let(f"ct.broadcast_to({x}, {tuple(shape)})", x.dtype, shape, x.bound)


def cat(w):
    x = w.pick(min_rank=1)
    if w.uneven and x.size < LARGEST // 4:
        axis, parts = w.rng.randrange(len(x.shape)), [x]
        for _ in range(w.choose(1, 1, 2, 3)):
            length = w.choose(x.shape[axis], w.rng.randint(1, x.shape[axis]))
            parts.append(w.tile(x.dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :])))
        w.rng.shuffle(parts)
        shape = [*x.shape[:axis], sum(y.shape[axis] for y in parts), *x.shape[axis + 1 :]]
        w.let(f"ct.cat({group(parts)}, {axis})", x.dtype, shape, max(y.bound for y in parts))
    elif x.size < LARGEST:
        y, axis = w.tile(x.dtype, x.shape), w.rng.randrange(len(x.shape))
        shape = [n << (a == axis) for a, n in enumerate(x.shape)]
        w.let(f"ct.cat(({x}, {y}), {axis})", x.dtype, shape, max(x.bound, y.bound))


def extract(w):
    x = w.pick(min_rank=1)
    shape = tuple(max(n >> w.choose(0, 0, 1, 2, 9), 1) for n in x.shape)
    counts = [-(-n // m) for n, m in zip(x.shape, shape, strict=True)]
    index = [w.choose(w.rng.randrange(n), w.below(n)) for n in counts]
    if w.chance(0.7):
        w.let(f"ct.extract({x}, {group(index)}, {shape})", x.dtype, shape, x.bound)
    else:
        y = w.tile(x.dtype, shape)
        w.let(f"ct.insert({x}, {group(index)}, {y})", x.dtype, x.shape, max(x.bound, y.bound))


def subscript(w):
    x, texts, shape = w.pick(min_rank=1), [], []
    for n in x.shape:
        if w.chance(0.15):
            texts.append(str(w.rng.randrange(-n, n)))
            continue
        if w.uneven and w.chance(0.5):
            key = slice(
                w.rng.randrange(n), w.choose(None, w.rng.randint(0, n)), w.choose(1, 1, 3, -1)
            )
            key = key if range(n)[key] else slice(key.start, None, key.step)
            texts.append(f"{key.start}:{key.stop}:{key.step}")
            shape.append(len(range(n)[key]))
            continue
        length = max(n >> w.choose(0, 1, 1, 2), 1)
        step = min(w.choose(1, 1, 2, 4), n // length)
        reach = (length - 1) * step + 1
        start = w.choose(0, n - reach, w.rng.randint(0, n - reach))
        texts.append(f"{start}:{start + reach}:{step}")
        shape.append(length)
    w.let(f"{x}[{', '.join(texts)}]", x.dtype, shape, x.bound)


def sort(w):
    x = w.pick(NUMBERS, 1)
    if x.size > 2048:  # The network is long, and slow to compile.
        x = w.load(x.dtype, w.factors(256, 2), 100)
    axis = w.rng.randrange(len(x.shape))
    w.let(f"ct.sort({x}, {axis}, descending={w.chance(0.4)})", x.dtype, x.shape, x.bound)


def random_numbers(w):
    shape = w.factors(min(w.typical_size, 512), w.choose(1, 2))
    x = w.tile(w.choose("int32", "uint32", "int64", "uint64"), shape)
    seed = w.scalar(w.rng.getrandbits(w.choose(31, 63)))
    w.annotations[seed] = "ct.ScalarInt64"
    word = f"ct.philox(({x}, b, 7, {x}), ({seed}, 5), rounds={w.choose(1, 7, 10)})"
    if w.chance(0.3):
        w.let(f"ct.random_uniform({seed}, {x}) * {2.0**24}", "float32", shape, 2**24)
    else:
        text = w.choose(f"ct.random_bits({seed}, {x})", f"{word}[{w.rng.randrange(4)}]")
        w.let(text, "uint32", shape, math.inf)


def summable(w, x, count, product=False):
    """`x`, made such that a sum or product of `count` elements is exact; and the result's bound."""
    if x.dtype in FLOATS:
        x = w.cast(x, "float32") if count > LIMIT[x.dtype] else x
        x = w.tamed(x, 1 if product else LIMIT[x.dtype] // count)
    return x, math.inf if product and x.dtype in INTEGERS else x.bound * (1 if product else count)


def reduce(w, x=None):
    x = x or number(w, [*NUMBERS, "bool_"], 1)
    rank, keep = len(x.shape), w.chance(0.5)
    name = w.choose("sum", "sum", "sum", "max", "min", "prod", "argmax", "argmin")
    axes = w.rng.sample(range(rank), 1 if "arg" in name else w.choose(1, 1, 1, min(rank, 2)))
    axis = axes[0] if len(axes) == 1 else group(axes)
    if w.chance(0.15):
        axes, axis = range(rank), None
    if x.dtype == "bool_" and "arg" in name:
        x = w.cast(x, "int32")
    count, bound = math.prod(x.shape[a] for a in axes), x.bound
    if name in ("sum", "prod"):
        x, bound = summable(w, x, count, name == "prod")
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes]
    dtype = "int32" if "arg" in name or x.dtype == "bool_" else x.dtype
    text = f"ct.{name}({x}, axis={axis}, keepdims={keep})"
    return w.let(text, dtype, shape, count if "arg" in name else bound)


def dot(w):
    x = w.tamed(number(w, ["float32", "float64"], 1), 9)
    y, axis = w.partner(x.dtype, x.shape, 9), w.rng.randrange(len(x.shape))
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    w.let(f"ct.sum({x} * {y}, axis={axis})", x.dtype, shape, 81 * x.shape[axis])


def normalise(w):
    """A reduction that is broadcast back, as in a softmax."""
    x = w.tamed(number(w, SIGNED + FLOATS, 1), 60)
    peak = f"ct.{w.choose('max', 'min')}({x}, axis={w.rng.randrange(len(x.shape))}, keepdims=True)"
    w.let(f"{x} - {peak}", x.dtype, x.shape, 120)


def scan(w):
    x, name = number(w, min_rank=1), w.choose("cumsum", "cumsum", "cumprod")
    axis = w.rng.randrange(len(x.shape))
    x, bound = summable(w, x, x.shape[axis], name == "cumprod")
    w.let(f"ct.{name}({x}, {axis}, reverse={w.chance(0.3)})", x.dtype, x.shape, bound)


def custom_combiner(w):
    x = number(w, INTEGERS, 1)
    axis = w.rng.randrange(len(x.shape))
    if w.chance(0.5):  # This one is not commutative.
        text, shape = f"ct.scan({x}, {axis}, lambda p, q: ct.where(q != 0, q, p), 0)", x.shape
    else:
        combine = w.choose("p ^ q", "p | q", "p + q + p * q")
        text = f"ct.reduce({x}, {axis}, lambda p, q: {combine}, 0)"
        shape = x.shape[:axis] + x.shape[axis + 1 :]
    w.let(text, x.dtype, shape, math.inf)


def linear_recurrence(w):
    """A scan of two tiles, whose combiner does not commute and reads a scalar from outside."""
    x = number(w, INTEGERS, 1)
    y, axis = w.tile(x.dtype, x.shape), w.rng.randrange(len(x.shape))
    zero = w.let(f"ct.astype({w.scalar(0)}, ct.{x.dtype})", x.dtype, (), 0)
    combine = f"lambda p, q, r, s: (p * r, q * r + s + {zero})"
    text = f"ct.scan(({x}, {y}), {axis}, {combine}, (1, 0))[{w.choose(0, 1, 1)}]"
    w.let(text, x.dtype, x.shape, math.inf)


def _real(w, dtype, shape, low, high):
    """The source of a load of floats that are not integers."""
    values = w.numbers.uniform(low, high, (w.blocks * shape[0], *shape[1:]))
    index = ["b"] + ["0"] * (len(shape) - 1)
    return f"ct.load({w.array(dtype, values)}, {group(index)}, {shape})"


def maths(w):
    """Inexact work, which goes straight to memory."""
    dtype, shape = w.choose(*FLOATS), w.shape(w.choose(1, 2))
    name = w.choose(*FUNCTIONS)
    x = _real(w, dtype, shape, 0.1 if name in POSITIVE_ONLY else -4, 4)
    rest = f", {_real(w, dtype, shape, -2, 2)}" if name in ("pow", "atan2") else ""
    w.store(w.let(f"ct.{name}({x}{rest})", dtype, shape, math.inf), TOLERANCE[dtype])
    w.tiles.pop()


def rounded(w):
    """One correctly rounded op, so there is still only one right result."""
    source, shape = w.choose(*FLOATS), w.shape(w.choose(1, 2))
    x, dtype, kind = _real(w, source, shape, 0.01, 5), source, w.rng.randrange(4)
    if kind == 0:
        text = f"{x} {w.choose(*'+-*/')} {_real(w, source, shape, -9, 9)}"
    elif kind == 1:
        text = f"ct.sqrt({x})"
    elif kind == 2:
        dtype = w.choose(*STORABLE)
        text = f"ct.astype({x}, ct.{dtype})"
    else:
        dtype = f"{w.choose('int', 'uint')}{8 * numpy_dtype(source).itemsize}"
        text = f"ct.bitcast({x}, ct.{dtype})"
    w.store(w.let(text, dtype, shape, math.inf))
    w.tiles.pop()


def directed(w):
    """One op that rounds up, down or towards zero."""
    dtype, shape = w.choose(*FLOATS), w.factors(min(w.typical_size, 256), w.choose(1, 2))
    name = w.choose("add", "sub", "mul", "truediv", "sqrt", "astype")
    modes = ["RZ", "RM", "RP"]
    if name == "astype":
        source, dtype = w.choose(
            ("float64", "float32"), ("float32", "float16"), ("float32", "bfloat16")
        )
        operands = f"{_real(w, source, shape, -9, 9)}, ct.{dtype}"
        modes = modes if dtype == "float32" else ["RZ"]
    elif name == "sqrt":
        operands = _real(w, dtype, shape, 0.01, 9)
    else:
        operands = f"{_real(w, dtype, shape, -9, 9)}, {_real(w, dtype, shape, 0.01, 5)}"
    text = f"ct.{name}({operands}, rounding_mode=ct.RoundingMode.{w.choose(*modes)})"
    w.store(w.let(text, dtype, shape, math.inf))
    w.tiles.pop()


def _special(w, dtype, shape):
    """A load of floats that are often NaN, infinite, zero, subnormal or the greatest."""
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    edges = [np.nan, np.inf, 0.0, info.smallest_subnormal, info.smallest_normal, info.max, 1.0]
    extents = (w.blocks * shape[0], *shape[1:])
    odd = w.numbers.choice(np.array(edges, float), extents) * w.numbers.choice([-1, 1], extents)
    usual = w.numbers.uniform(-9, 9, extents)
    values = np.where(w.numbers.random(extents) < w.choose(0.02, 0.5, 1), odd, usual)
    return f"ct.load({w.array(dtype, values)}, {group(['b', *[0] * (len(shape) - 1)])}, {shape})"


def special_values(w):
    source, shape = w.choose(*FLOATS), w.shape(w.choose(1, 2))
    (x, y), dtype, kind = (_special(w, source, shape) for _ in range(2)), source, w.rng.randrange(6)
    extreme, nan = w.choose("min", "max"), f"propagate_nan={w.chance(0.5)}"
    if kind == 0:
        text = f"{x} {w.choose(*'+-*/')} {y}"
    elif kind == 1:
        text = f"ct.{extreme}imum({x}, {y}, {nan})"
    elif kind == 2:
        text, dtype = f"{x} {w.choose('<', '<=', '>', '>=', '==', '!=')} {y}", "bool_"
    elif kind == 3:
        dtype = w.choose(*FLOATS, "bool_")
        text = f"ct.astype({x}, ct.{dtype})"
    elif kind == 4:
        axis = w.rng.randrange(len(shape))
        text = f"ct.{extreme}({x}, axis={axis}, keepdims=True, {nan})"
        shape = tuple(1 if a == axis else n for a, n in enumerate(shape))
    else:
        text = f"ct.where(ct.isnan({x}), {y}, {w.choose('-', 'abs', 'ct.floor', 'ct.sqrt')}({x}))"
    w.store(w.let(text, dtype, shape, math.inf))
    w.tiles.pop()


def rare_dtypes(w):
    shape = w.shape(1)
    if w.chance(0.5):
        powers = 2.0 ** w.numbers.integers(0, 9, (w.blocks * shape[0],))
        x = f"ct.load({w.array('float8_e8m0fnu', powers)}, (b,), {shape})"
        w.let(f"ct.astype({x}, ct.float32)", "float32", shape, 256)
    else:
        text = f"ct.astype(ct.astype({_real(w, 'float32', shape, -9, 9)}, ct.tfloat32), ct.float32)"
        w.store(w.let(text, "float32", shape, math.inf))
        w.tiles.pop()


ELEMENTWISE = [binary] * 4 + [integer_op, integer_op, unary, compare, select, cast, cast]
ELEMENTWISE += [scalar_argument, outer_product, indices, maths, rounded, directed, random_numbers]
ELEMENTWISE += [multiply_add, special_values]
SHAPES = [reshape, reshape, permute, permute, broadcast, cat, extract, extract, subscript]
REDUCTIONS = [reduce] * 4 + [normalise, scan, scan, custom_combiner, linear_recurrence, dot, sort]
