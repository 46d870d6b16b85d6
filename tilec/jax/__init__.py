"""Tile kernels as JAX operations, under `jit`, `grad`, `vmap`, `scan` and `shard_map`."""

from tilec import floors
from tilec.interop.outputs import InputOutput, OutputPlaceholder

floors.require("jax")  # Before the imports that an older one would break.


from tilec.jax.wrappers import cutile_call, jax_kernel

__all__ = ["InputOutput", "OutputPlaceholder", "cutile_call", "jax_kernel"]
