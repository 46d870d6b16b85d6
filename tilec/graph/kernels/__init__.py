"""Writes the tile IR of each fused kernel. From there it is compiled like any other."""
