"""Statements that put tiles in tuples and dataclasses, pass them to functions, or unroll loops."""

import math

from tests.random_kernels.control import loop, maybe_leave
from tests.random_kernels.writer import INTEGERS, NUMBERS


def _alike(w, count, dtypes=NUMBERS, bound=9):
    x = w.tamed(w.pick(dtypes), bound)
    return x, *(w.tile(x.dtype, x.shape, bound) for _ in range(count - 1))


def closure(w):
    x, y, z = _alike(w, 3)
    f, p, q = w.name("f"), w.name("p"), w.name("q")
    w.line(f"def {f}(first, *rest, flip=False):")
    w.line(f"    if {w.counter().text} % 2 == 0: return first + {z}, (rest[0], 1)")
    w.line("    return (rest[0], (first, 1)) if flip else (first, (rest[-1], 1))")
    arguments = f"*rotated(({x}, {y}, {z}), {w.rng.randrange(4)}), flip={w.chance(0.5)}"
    w.line(f"{p}, ({q}, _) = {f}({arguments})")
    w.let(f"{p} + {q} * 2", x.dtype, x.shape, 36)


def early_return(w):
    x, y = _alike(w, 2)
    found, divisor = w.name("found"), w.name("divisor")
    n = f"{w.scalar(w.rng.randrange(12))} + {w.counter().text}"
    limit = w.scalar(w.rng.randrange(8))
    w.line(f"{found}, {divisor} = first_that_divides({n}, Pair({x}, {y}), limit={limit})")
    w.let(f"{found} + ct.astype({divisor}, ct.{x.dtype})", x.dtype, x.shape, 17)


def carried_dataclass(w):
    x, y = _alike(w, 2, INTEGERS)
    pair = w.name("pair")
    w.line(f"{pair} = Pair({x}, {y})")
    with loop(w, w.choose(0, 1, 2, 3)):
        z = w.tile(x.dtype, x.shape)
        w.line(f"{pair} = {pair}.swapped + Pair({z}, {x})")
        maybe_leave(w, 0.3)
        with w.indented(f"if {w.condition()}:"):
            w.line(f"{pair} = replace({pair}, left={pair}.right ^ {z})")
    w.let(f"{pair}.get(Side.LEFT) - {pair}.get(Side(1)) * 3", x.dtype, x.shape, math.inf)


def comprehension(w):
    tiles = _alike(w, 3)
    items, k = w.name("parts"), w.name("k")
    pairs = f"ct.static_iter(enumerate(({', '.join(map(str, tiles))})))"
    w.line(f"{items} = tuple(t * {k} for {k}, t in {pairs} if {k} != {w.rng.randrange(4)})")
    w.let(f"{items}[0] + {items}[-1] + len({items})", tiles[0].dtype, tiles[0].shape, 39)


def leave(w):
    """Some blocks end here, whether or not this is in a loop."""
    w.store_unused(0)
    with w.indented(f"if {w.condition()}:"):
        w.line("return")


STRUCTURE = [closure, early_return, carried_dataclass, comprehension, leave]
