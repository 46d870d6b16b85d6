"""A partial evaluator: it runs a kernel's syntax tree, and what depends on run time becomes IR.

It handles only names, calls and control flow, and leaves every operation on tiles to the
built-ins. Start with `frame`, which holds the state and the driver. Importing the modules below
fills its table of rules.
"""

from tilec.frontend.evaluator import expressions, loops, statements, text

__all__ = ["expressions", "loops", "statements", "text"]
