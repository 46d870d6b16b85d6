"""Python source to tile IR: the language's built-ins, the evaluator and kernel signatures."""

from tilec.frontend.translate import build_ir

__all__ = ["build_ir"]
