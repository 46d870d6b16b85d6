"""Machine IR to the program of one thread. Each module registers the rules for some ops."""

from tilec.codegen.lower import (  # noqa: F401
    arrays,
    atomics,
    control,
    elementwise,
    memory,
    mma,
    output,
    reduce,
    rings,
    share,
    tma,
    wgmma,
)
from tilec.codegen.lower.entry import lower

__all__ = ["lower"]
