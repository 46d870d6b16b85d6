"""Machine IR to the program of one thread. Each module registers the rules for some ops."""

from tilec.codegen.lower import (  # noqa: F401
    arrays,
    atomics,
    cluster,
    control,
    convert,
    cp_async,
    elementwise,
    indexing,
    memory,
    output,
    protocols,
    reduce,
    tensor_memory,
    tma,
)
from tilec.codegen.lower.entry import lower
from tilec.codegen.lower.mma import fma, sync, tcgen05, wgmma  # noqa: F401

__all__ = ["lower"]
