"""Layouts: which thread, or which byte of shared memory, holds each element of a tile."""
