"""Makes every operation differentiable. A gradient is one more plan, of dedicated kernels.

operation           a call as plain data, and the planner of its gradient
rules               which kernels give the gradients of each operation
in_jax, in_torch    plans as foreign calls and as custom ops
"""
