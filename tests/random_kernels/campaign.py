"""Spreads seeds over the families, the targets and the opt levels."""

import random

from tests.random_kernels.generate import family_of
from tilec.codegen.target import SUPPORTED

# Each run of so many seeds takes each of these once. Most go where there are the most schedules.
TARGETS = [*SUPPORTED, *[90, 100, 120] * 9, *[80] * 4, 50]
UNEVEN_TARGETS = [50, 80, 90, 100, 120]
LEVELS = [0, 1, 2, 3, 3, 3]
LARGE_EVERY = 61
UNEVEN_SEEDS = range(20_000, 22_500)
SEEDS = [*range(10_000, 15_000), *UNEVEN_SEEDS, *range(85_000, 87_500)]


def is_uneven(seed):
    """Whether most extents of its tiles are no powers of two."""
    return seed in UNEVEN_SEEDS


def case(seed):
    """A family, and a (device, opt level). The order of warps follows from those and the seed."""
    targets = UNEVEN_TARGETS if is_uneven(seed) else TARGETS
    run, place = divmod(seed, len(targets))
    sm = random.Random(f"run {run}").sample(targets, len(targets))[place]
    family = "large" if seed % LARGE_EVERY == 0 else family_of(seed)
    return family, (f"sim:sm_{sm}", random.Random(seed).choice(LEVELS))
