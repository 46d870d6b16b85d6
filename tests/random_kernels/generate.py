"""The families of random kernels."""

import functools
import random

from tests.random_kernels import chains, control, products, streams
from tests.random_kernels.arithmetic import ELEMENTWISE, REDUCTIONS, SHAPES, rare_dtypes
from tests.random_kernels.effects import EFFECTS
from tests.random_kernels.indices import INDICES
from tests.random_kernels.memory import MEMORY
from tests.random_kernels.selection import SELECTION
from tests.random_kernels.structure import STRUCTURE
from tests.random_kernels.views import VIEWS
from tests.random_kernels.writer import Writer

EVERYTHING = [*ELEMENTWISE, *SHAPES, *REDUCTIONS, *MEMORY, *VIEWS, *STRUCTURE]
EVERYTHING += [*INDICES, *EFFECTS, *SELECTION, products.product, rare_dtypes]


def _statements(w, count, choices, nesting):
    inner = functools.partial(_statements, w, choices=choices, nesting=nesting * 0.7)
    for _ in range(count):
        if w.depth < 4 and w.chance(nesting):
            w.choose(control.repeat, control.repeat, control.branch)(w, inner)
        else:
            w.rng.choice(choices)(w)


def _family(choices, most, nesting=0):
    return lambda w: _statements(w, w.rng.randint(1, most), choices, nesting)


def _products(w):
    if w.chance(0.35):  # The fastest forms of a loop need everything to be in order at once.
        w.plain, w.untidiness = True, 0
    others = products.product, products.scaled_product
    w.choose(*[products.matmul] * 6, *[products.attention] * 3, *[chains.chain] * 4, *others)(w)


def _large(w):
    """Tiles that do not fit in registers."""
    w.typical_size = w.choose(2**16, 2**16, 2**17)
    _statements(w, w.rng.randint(1, 3), EVERYTHING, nesting=0.15)


FAMILIES = {
    "elementwise": _family([*ELEMENTWISE * 2, rare_dtypes], 6),
    "shapes": _family(SHAPES * 4 + ELEMENTWISE, 6),
    "reductions": _family(REDUCTIONS * 4 + SHAPES + ELEMENTWISE, 5),
    "selection": _family(SELECTION * 4 + SHAPES + ELEMENTWISE, 4),
    "memory": _family((MEMORY + VIEWS) * 3 + SHAPES, 5, nesting=0.1),
    "indices": _family(INDICES, 4, nesting=0.1),
    "control": _family(EVERYTHING + STRUCTURE * 2, 3, nesting=0.8),
    "mixed": _family(EVERYTHING, 9, nesting=0.15),
    "streams": streams.stream,
    "mma": _products,
    "large": _large,
}
# With no family given, seeds go round these. Large tiles are slow, so they must be asked for.
ROTATION = [*(name for name in FAMILIES if name != "large"), "mma", "mma", "mma"]


def family_of(seed):
    return ROTATION[seed % len(ROTATION)]


def generate(family, seed, uneven=False):
    """If `uneven`, most extents of its tiles are not powers of two."""
    writer = Writer(random.Random(f"{family} {seed}"), uneven)
    FAMILIES[family](writer)
    return writer.finish()
