"""Tile IR: types, ops, the verifier, the text form, target-free passes and the interpreter."""
