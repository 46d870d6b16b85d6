"""The meaning of each opcode. Importing a module enters its rules in `RULES`."""

from tilec.sim.instructions import (  # noqa: F401
    atomics,
    cluster,
    compare,
    control,
    convert,
    copies,
    floating,
    integer,
    matrix,
    mbarriers,
    memory,
    printing,
    promises,
    sync,
    warp,
    wgmma,
)
