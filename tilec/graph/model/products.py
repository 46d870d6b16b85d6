"""Matrix products. Each gives the accumulator's dtype, so that the caller can add a
bias before rounding.
"""

import math
from collections.abc import Sequence

from tilec.graph.model import maths, reductions, views
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import broadcast_shapes
from tilec.ir import dtypes
from tilec.ops.kernels.common import accumulator
from tilec.ops.tiling import cdiv

# A sum longer than this for a small result is cut into pieces, so that more blocks share it.
LONGEST_SUM, SMALL_RESULT, SUM_PIECE = 2**14, 2**20, 2**12


def product(a: Node, b: Node, label: str = "matmul") -> Node:
    """(batch, m, k) by (batch, k, n)."""
    (batch, m, k), n = a.shape, b.shape[2]
    if a.dtype is not b.dtype or a.dtype.restricted:
        a.owner.refuse(f"{label} does not take {a.dtype} and {b.dtype}")
    if not a.dtype.is_float or k <= 1 or (label != "matmul" and batch > 1 and 1 in (m, n)):
        # Tensor cores have nothing to offer integers, an outer product or a depthwise convolution.
        left, right = maths.widen(views.expand_dims(a, [3])), maths.widen(views.expand_dims(b, [1]))
        return reductions.sum_out(maths.mul(left, right), [2])
    if k > LONGEST_SUM and 0 < batch * m * n < SMALL_RESULT:
        pieces = cdiv(k, SUM_PIECE)
        left, right = (_in_pieces(x, pieces) for x in (views.swap(a), b))
        parts = views.reshape(product(views.swap(left), right, label), (batch, pieces, m, n))
        return reductions.sum_out(parts, [1])
    return a.owner.add("product", label, [a, b], (batch, m, n), accumulator(a.dtype))


def _in_pieces(x: Node, pieces: int) -> Node:
    padded = views.pad(x, [(0, 0), (0, pieces * SUM_PIECE - x.shape[1]), (0, 0)])
    return views.reshape(padded, (-1, SUM_PIECE, x.shape[2]))


def common_batch(op: str, xs: Sequence[Node]) -> tuple[int, ...]:
    if (batch := broadcast_shapes([x.shape[:-2] for x in xs])) is None:
        shapes = " and ".join(str(x.shape) for x in xs)
        xs[0].owner.refuse(f"{op} cannot broadcast the leading axes of the shapes {shapes}")
    return batch


def matmul(a: Node, b: Node) -> Node:
    """With NumPy's rules for vectors and batches."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        a.owner.refuse(f"matmul needs equal inner extents, but got shapes {a.shape} and {b.shape}")
    left = views.expand_dims(a, [0]) if a.ndim == 1 else a
    right = views.expand_dims(b, [1]) if b.ndim == 1 else b
    batch, (m, k), n = common_batch("matmul", [left, right]), left.shape[-2:], right.shape[-1]
    count = math.prod(batch)
    if math.prod(right.shape[:-2]) == 1:  # The batch is just more rows.
        left, right = views.reshape(left, (1, count * m, k)), views.reshape(right, (1, k, n))
    else:
        left = views.reshape(views.broadcast(left, (*batch, m, k)), (count, m, k))
        right = views.reshape(views.broadcast(right, (*batch, k, n)), (count, k, n))
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return views.reshape(product(left, right), (*batch, *a.shape[-2:-1], *columns))


def of_bytes(a: Node, b: Node) -> Node:
    """Of two matrices of 8-bit floats, or of 8-bit integers."""
    if {a.dtype.bitwidth, b.dtype.bitwidth} != {8} or a.dtype.is_float != b.dtype.is_float:
        a.owner.refuse(f"this product does not take {a.dtype} and {b.dtype}")
    shape, dtype = (a.shape[0], b.shape[1]), dtypes.float32 if a.dtype.is_float else dtypes.int32
    if not a.size or not b.size:
        return a.owner.full(0, shape, dtype)
    operands = [views.expand_dims(x, [0]) for x in (a, b)]
    return views.squeeze(a.owner.add("product", "matmul", operands, (1, *shape), dtype), [0])


def grouped(a: Node, b: Node, ends: Node) -> Node:
    """`ends` cuts the matrix `a` into groups.

    If `b` has a matrix for each, they are groups of rows, and any rows after the last are zero.
    If `b` is one matrix, they are ranges of the sum, and each has a result of its own.
    Ends that fall, or that pass the axis which they cut, fail an assertion when the plan runs.
    """
    if a.dtype is not b.dtype or not a.dtype.is_float or a.dtype.restricted:
        a.owner.refuse(f"a grouped product does not take {a.dtype} and {b.dtype}")
    if ends.ndim != 1 or (b.ndim == 3 and ends.size != b.shape[0]):
        a.owner.refuse(f"a grouped product cannot match ends of shape {ends.shape} to {b.shape}")
    ragged, count = ("rows", 1) if b.ndim == 3 else ("sum", ends.shape[0])
    shape, dtype = (count, a.shape[0], b.shape[-1]), accumulator(a.dtype)
    if a.size and b.size:
        matrices = (views.reshape(x, (-1, *x.shape[-2:])) for x in (a, b))
        operands = [*matrices, _checked_ends(ends, a.shape[ragged == "sum"])]
        found = a.owner.add("product", "matmul", operands, shape, dtype, ragged=ragged)
    else:
        found = a.owner.full(0, shape, dtype)
    return views.squeeze(found, [0]) if b.ndim == 3 else found


def _checked_ends(ends: Node, extent: int) -> Node:
    ends = maths.cast(ends, dtypes.int32)
    rises = maths.apply("le", views.pad(ends, [(1, -1)]), ends)
    is_legal = maths.apply("and", rises, maths.apply("le", ends, extent))
    message = "the ends of the groups must not fall, and must lie within the axis that they cut"
    return maths.checked(ends, is_legal, message)
