"""tilec compiles tile kernels written in Python to PTX."""
