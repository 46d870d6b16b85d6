"""Spreads seeds over the families, the targets and the opt levels."""

import random

from tests.random_kernels.generate import family_of

# sm_90 and sm_100 have the most ways to compile a kernel. The six at the end differ from their
# neighbours in a few instruction forms, and in the size of shared memory.
TARGETS = [50, 75, 80, 80, 80, 90, 90, 90, 90, 100, 100, 120] * 3 + [50, 60, 70, 86, 89, 103]
LEVELS = [0, 1, 2, 3, 3, 3]
LARGE_EVERY = 61
UNEVEN_SEEDS = range(20_000, 22_000)


def is_uneven(seed):
    """Whether most extents of its tiles are no powers of two."""
    return seed in UNEVEN_SEEDS


def case(seed):
    """A family, and a (device, opt level). The order of warps follows from those and the seed."""
    rng = random.Random(seed)
    family = "large" if seed % LARGE_EVERY == 0 else family_of(seed)
    return family, (f"sim:sm_{rng.choice(TARGETS)}", rng.choice(LEVELS))
