"""A simulator that runs PTX on the CPU, checks it for faults and races, and counts its costs.

It shares no code with the compiler, so it judges any compiler's PTX alike. The folders, from the
bottom up: `ptx` reads the text and knows the number formats; `checks` finds races; `machine` holds
the threads and their memories; `instructions` gives each opcode its meaning.
"""

from tilec.sim.counters import Counters, Counts
from tilec.sim.errors import SimError
from tilec.sim.launch import run_ptx
from tilec.sim.tensor_map import TensorMap

__all__ = ["Counters", "Counts", "SimError", "TensorMap", "run_ptx"]
