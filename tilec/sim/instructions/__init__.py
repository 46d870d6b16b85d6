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
    launch_control,
    matrix,
    mbarriers,
    memory,
    printing,
    promises,
    sync,
    tcgen05,
    tcgen05_mma,
    warp,
    wgmma,
)
