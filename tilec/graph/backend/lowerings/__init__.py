"""The rules that turn ATen ops into nodes. Importing them fills the table in `calls`."""

from tilec.graph.backend.lowerings import (
    attention,
    flex,
    layers,
    pointwise,
    products,
    reducing,
    shapes,
    statistics,
)

__all__ = [
    "attention",
    "flex",
    "layers",
    "pointwise",
    "products",
    "reducing",
    "shapes",
    "statistics",
]
