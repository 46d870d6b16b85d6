"""Matrix products: plain, quantised and grouped.

`functions` reads the user's arguments, and `operands` checks the arrays and gives them one rank.
`batches` folds their batch axes, and `forward` and `backward` plan the launches.
"""

from tilec.ops.products.forward import plan_matmul

__all__ = ["plan_matmul"]
