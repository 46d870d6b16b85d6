"""The native part of a launch. These functions never run as Python: `runtime.jit` compiles them.

They decide nothing. `repeat` follows a table of steps through the arguments, writes the parameters
where the table says, and gathers into a *key* all that the choice of a launcher depends on. If the
checked path has stored a launcher under that key, it is started. A failed `assert` only means that
the checked path must decide, and say what is wrong.

A *block* is the grid, a word for each axis, and then the parameters at their offsets.
"""

from tilec.runtime.cuda.native import arguments, queueing, repeating, sequences, words
from tilec.runtime.cuda.native.arguments import (
    CONSTANT,
    FLOAT,
    INTEGER,
    INTERFACE,
    KINDS,
    MAX_STEPS,
    MEMBERS,
    TENSOR,
    Form,
    Geometry,
    Step,
)
from tilec.runtime.cuda.native.queueing import Map, Table
from tilec.runtime.cuda.native.sequences import Rerun
from tilec.runtime.cuda.native.words import GRID_BYTES

__all__ = [
    "CONSTANT",
    "FLOAT",
    "GRID_BYTES",
    "INTEGER",
    "INTERFACE",
    "KINDS",
    "MAX_STEPS",
    "MEMBERS",
    "MODULES",
    "TENSOR",
    "Form",
    "Geometry",
    "Map",
    "Rerun",
    "Step",
    "Table",
]

MODULES = words, arguments, queueing, repeating, sequences
