"""A partial evaluator: it runs a kernel's syntax tree, and what depends on run time becomes IR.

It handles only names, calls and control flow, and leaves every operation on tiles to the
built-ins. Start with `tasks`, the driver, and `frame`, the state. Importing the modules below
fills the tables of rules.
"""

from tilec.frontend.evaluator import (  # noqa: F401
    breakpoints,
    expressions,
    loops,
    managers,
    python_functions,
    statements,
    text,
)
