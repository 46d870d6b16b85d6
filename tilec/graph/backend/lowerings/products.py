"""Lowerings of matrix products: plain, scaled, of integers, and in groups."""

from typing import Any

from tilec.graph.backend.calls import AtenCall, Declined, lowers, lowers_by_name
from tilec.graph.model import maths, products, views
from tilec.graph.model.maths import add, mul
from tilec.graph.model.nodes import Node
from tilec.ir import dtypes

lowers("mm bmm")(lambda call, a, b, *_: products.matmul(a, b))
lowers("_int_mm")(lambda call, a, b: products.of_bytes(a, b))


@lowers("addmm baddbmm")
def _addmm(
    call: AtenCall, bias: Node, a: Node, b: Node, *, beta: float = 1, alpha: float = 1
) -> Node:
    found = products.matmul(a, b)
    found, bias = found if alpha == 1 else mul(found, alpha), maths.cast(bias, found.dtype)
    return found if beta == 0 else add(found, bias if beta == 1 else mul(bias, beta))


@lowers_by_name("_scaled_mm _scaled_mm_v2")
def _scaled_mm(call: AtenCall, op: Any) -> Node:
    found, (m, n) = products.of_bytes(op.self, op.mat2), (op.self.shape[0], op.mat2.shape[1])
    if getattr(op, "scale_result", None) or getattr(op, "contraction_dim", None):
        raise Declined("with a scale for its result, or along other axes")
    for given, line in ((op.scale_a, (m, 1)), (op.scale_b, (1, n))):
        scale, *more = given if isinstance(given, list) else [given]
        if more or scale.dtype is not dtypes.float32 or (scale.size != 1 and scale.shape != line):
            raise Declined("with scales by block")
        found = mul(found, views.reshape(scale, ()) if scale.size == 1 else scale)
    return found if op.bias is None else add(found, maths.cast(op.bias, found.dtype))


@lowers_by_name("_grouped_mm")
def _grouped_mm(call: AtenCall, op: Any) -> Node:
    a, b = op.self, op.mat2
    if op.bias is not None:
        raise Declined("with a bias")
    if op.offs is None:
        return products.matmul(a, b)
    if a.ndim == 3:  # The groups are of columns.
        return views.swap(products.grouped(views.swap(b), views.swap(a), op.offs))
    return products.grouped(a, b, op.offs)
