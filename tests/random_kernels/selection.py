"""Statements that round, limit, rank, count and look up elements."""

import math

from tests.random_kernels.arithmetic import LARGEST, mask, number, summable
from tests.random_kernels.writer import FLOATS, INTEGERS, NUMBERS, UNSIGNED, group


def of_floats(w):
    x = w.tamed(number(w, FLOATS), 9)
    y, z = (w.partner(x.dtype, x.shape, 9) for _ in range(2))
    text = w.choose(
        f"ct.round({x} * 0.5) + ct.trunc({y} / 4) + {z}",
        f"ct.fma({x}, {y}, {z})",
        f"ct.copysign({x}, {y} + 0.5) + {z}",
        f"ct.where(ct.{w.choose('isinf', 'isfinite')}({x} / {y}), {x}, {z})",
    )
    w.let(text, x.dtype, x.shape, 90)


def clip(w):
    x = number(w)
    low = w.partner(x.dtype, x.shape)
    w.let(f"ct.clip({x}, {low}, {w.choose(None, 2)})", x.dtype, x.shape, max(x.bound, low.bound, 2))


def count_bits(w):
    x = w.pick([*INTEGERS, "bool_"])
    w.let(f"ct.bitwise_count({x})", "int32", x.shape, 64)


def any_or_all(w):
    x = w.pick([*NUMBERS, "bool_"], 1)
    axis, name = w.rng.randrange(len(x.shape)), w.choose("any", "all")
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    w.let(f"ct.{name}(({x} != 0) ^ {mask(w, x.shape)}, {axis})", "bool_", shape, 1)


def flip(w):
    x = w.pick(min_rank=1)
    axes = w.rng.sample(range(len(x.shape)), w.rng.randint(1, len(x.shape)))
    w.let(f"ct.flip({x}, {group(axes)})", x.dtype, x.shape, x.bound)


def _positions(w, shape, extent):
    """The source of a tile of positions, a few of which are outside."""
    index = w.tile(w.choose(*INTEGERS, "int32", "int32"), shape)
    if w.chance(0.2):
        return str(index)
    spread = (
        f"ct.astype({index}, ct.int32) * 37 + {w.positions(shape, w.rng.randrange(len(shape)))}"
    )
    return f"({spread}) % {2 * extent + 3} - {extent + 1}"


def take(w):
    x = w.pick(min_rank=1)
    axis = w.rng.randrange(len(x.shape))
    shape = [w.choose(1, 4, 16) if n == 1 else n for n in x.shape]
    shape[axis] = w.choose(x.shape[axis], *w.shape(1), 1, 2)
    if math.prod(shape) > max(x.size, LARGEST):
        shape = x.shape
    own = tuple(
        1 if a != axis and n == x.shape[a] and w.chance(0.2) else n for a, n in enumerate(shape)
    )
    text = f"ct.take_along_axis({x}, {_positions(w, own, x.shape[axis])}, {axis})"
    w.let(text, x.dtype, shape, x.bound)


def bincount(w):
    x, (bins,) = number(w, min_rank=1), w.shape(1)
    weights, dtype, bound = None, "int32", x.size
    if w.chance(0.6):
        weights, bound = summable(w, x, x.size)
        dtype, bound = weights.dtype, math.inf if weights.dtype in UNSIGNED else bound
    w.let(f"ct.bincount({_positions(w, x.shape, bins)}, {weights}, {bins})", dtype, (bins,), bound)


def rank(w):
    x = w.pick([*NUMBERS, "bool_"], 1)
    if x.size > 2048:  # The network is long, and slow to compile.
        x = w.load(x.dtype, w.factors(256, 2), 100)
    axis, falling = w.rng.randrange(len(x.shape)), w.chance(0.5)
    if w.chance(0.3):
        w.let(f"ct.argsort({x}, {axis}, descending={falling})", "int32", x.shape, x.shape[axis])
        return
    k, pair = min(w.choose(*w.shape(1), 1, 2, 4, 8), x.shape[axis]), w.name("top")
    shape = [k if a == axis else n for a, n in enumerate(x.shape)]
    w.line(f"{pair} = ct.topk({x}, {k}, {axis}, largest={falling})")
    w.let(f"{pair}[0]", x.dtype, shape, x.bound)
    w.let(f"{pair}[1]", "int32", shape, x.shape[axis])


SELECTION = [of_floats, clip, count_bits, any_or_all, flip, take, take, bincount, rank]
