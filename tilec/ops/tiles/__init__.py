"""Chooses tiles by the model of time, `codegen.timing`, without compiling anything.

Each module lists the ways to cut one kind of operation, and describes to the model the code that
the compiler usually makes of each. `benchmarks.ops_speed` checks the choices on the real cubins.
"""
