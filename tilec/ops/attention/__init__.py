"""Attention and its gradients. The matrix of scores is never stored, in either direction.

`functions` reads the user's arguments, `checks` tests the arrays, and `problem` turns them into
what the kernels take. `forward` and `backward` plan the launches.
"""

from tilec.ops.attention.backward import plan_attention_backward
from tilec.ops.attention.forward import plan_attention

__all__ = ["plan_attention", "plan_attention_backward"]
