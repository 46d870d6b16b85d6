"""Random graphs agree with NumPy, and random index expressions with Python's integers."""

import itertools
import math
import random

import numpy as np
import pytest

from tests.graph.helpers import check, softmax
from tilec.graph.model import index

EXTENTS = (1, 2, 3, 4, 6, 8, 17, 32)


def factors(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size)


def partner(rng, x, values):
    """An earlier value that broadcasts against `x`, or one that is reshaped to fit."""

    def fits(y):
        return y.ndim <= x.ndim and all(
            n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False)
        )

    y = rng.choice([y for y in values if fits(y) or y.size == x.size])
    return y if fits(y) else y.reshape(x.shape)


def step(rng, values):
    """Each op is continuous and keeps its values moderate, so that one tolerance serves."""
    x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
    x = x[None] if x.ndim == 0 else x
    y, axis = partner(rng, x, [*values, x]), rng.randrange(x.ndim)
    n, small = x.shape[axis], x.size < 3000
    axes = tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))
    before = (slice(None),) * axis
    widths = [(1, 2) if a == axis else (0, 0) for a in range(x.ndim)]

    def product():
        others = [y for y in [*values, x] if y.size % x.shape[-1] == 0]
        right = rng.choice(others).reshape(x.shape[-1], -1)[:, :40]
        return x @ right / x.shape[-1] if small else x

    return rng.choice([
        lambda: x + y,
        lambda: np.tanh(x * y),
        lambda: np.maximum(x, y) - 0.5,
        lambda: np.where(x > y, x - y, 0) / (1 + y * y),
        lambda: np.cos(x.astype(np.float64)).astype(np.float32),
        lambda: x.mean(axes, keepdims=rng.random() < 0.7),
        lambda: x - x.max(axes, keepdims=True),
        lambda: x.var(axis),
        lambda: softmax(x, axis),
        lambda: x.cumsum(axis) / n,
        lambda: x.reshape(factors(rng, x.size)),
        lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
        lambda: x[(*before, slice(rng.randrange(n), None, rng.choice([1, 2, -1, -3])))],
        lambda: x[(*before, np.array([rng.randrange(-n, n) for _ in range(3)]))],
        lambda: np.concatenate([x, np.broadcast_to(y, x.shape)], axis) if small else x,
        lambda: np.pad(x, widths, constant_values=rng.choice([0, 1])),
        lambda: np.roll(x, rng.randint(-3, 3), axis),
        product,
        product,
        lambda: x @ x.mT / x.shape[-1] if x.ndim > 1 and x.size * x.shape[-2] < 9000 else x,
    ])()  # fmt: skip


def check_random_graph(seed, device, capability=(8, 0)):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.choice(EXTENTS) for _ in range(rng.randint(1, 3))]
    shapes = [shape, shape[-1:], [rng.choice([1, n]) for n in shape]]
    arrays = [data.standard_normal(s).astype(np.float32, order=rng.choice("CCF")) for s in shapes]

    def function(*inputs):
        own, values = random.Random(seed), list(inputs)
        for _ in range(own.randint(3, 25)):
            values.append(step(own, values))
        return [values[-1], *own.sample(values, own.randint(0, 3))]

    check(function, *arrays, device=device, capability=capability, tolerance=1e-4)


def long(seeds):
    return [pytest.param(seed, marks=pytest.mark.long) for seed in seeds]


@pytest.mark.parametrize("first", [*range(0, 150, 50), *long(range(150, 2000, 50))])
def test_on_the_interpreter(first):
    for seed in range(first, first + 50):
        check_random_graph(seed, "interpreter")


@pytest.mark.parametrize("seed", [*range(8), *long(range(8, 200))])
def test_on_the_simulator(seed):
    check_random_graph(10_000 + seed, "sim", [(5, 0), (7, 5), (8, 0), (9, 0)][seed % 4])


def test_index_expressions_keep_their_values_and_bounds():
    rng, shape = random.Random(0), (3, 4, 6)
    points = np.array(list(itertools.product(*map(range, shape)))).T
    pool = list(zip(index.coordinates(shape), points, strict=True))
    for _ in range(1500):
        (x, a), (y, b) = rng.choices([*pool[:3], *pool[-5:]], k=2)
        k, d = rng.choice([-2, 1, 2, 3, 4, 6, 12, 24]), rng.choice([1, 2, 3, 4, 6, 8, 12])
        new, wanted = rng.choice([
            (x * k + y, a * k + b),
            (x - k, a - k),
            (x // d, a // d),
            (x % d, a % d),
            (x // d * d + x % d, a),
        ])  # fmt: skip
        for point in rng.sample(range(len(wanted)), 3):
            values = index.bind([index.Index(int(n)) for n in points[:, point]])
            assert new.substitute(values) == index.Index(int(wanted[point])), new
        assert new.low <= wanted.min() and wanted.max() <= new.high, new
        if len(new.text) < 100 and abs(wanted).max() < 10**6:
            pool.append((new, wanted))


def test_reshapes_that_undo_each_other_leave_no_arithmetic():
    rng = random.Random(0)
    for _ in range(200):
        shape = factors(rng, 720)
        number = index.variable("n", math.prod(shape))
        assert index.ravel(index.unravel(number, shape), shape) == number
        at = index.coordinates(shape)
        assert index.unravel(index.ravel(at, shape), shape) == at
