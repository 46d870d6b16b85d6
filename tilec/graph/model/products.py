"""Matrix products and attention. Each gives the accumulator's dtype, so that the caller can add a
bias before rounding.
"""

import math
from collections.abc import Sequence

from tilec.graph.model import maths, views
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import broadcast_shapes
from tilec.ops.kernels.common import accumulator
from tilec.ops.tiling import cdiv

# A sum longer than this for a small result is cut into pieces, so that more blocks share it.
LONGEST_SUM, SMALL_RESULT, SUM_PIECE = 2**14, 2**20, 2**12
LONGEST_HEAD = 256  # Of fused attention.


def product(a: Node, b: Node, label: str = "matmul") -> Node:
    """(batch, m, k) by (batch, k, n)."""
    (batch, m, k), n = a.shape, b.shape[2]
    if a.dtype is not b.dtype or a.dtype.restricted:
        a.owner.refuse(f"{label} does not take {a.dtype} and {b.dtype}")
    if not a.dtype.is_float or k <= 1 or (label != "matmul" and batch > 1 and 1 in (m, n)):
        # Tensor cores have nothing to offer integers, an outer product or a depthwise convolution.
        left, right = maths.widen(views.expand_dims(a, [3])), maths.widen(views.expand_dims(b, [1]))
        return maths.sum_out(maths.mul(left, right), [2])
    if k > LONGEST_SUM and 0 < batch * m * n < SMALL_RESULT:
        pieces = cdiv(k, SUM_PIECE)
        left, right = (_in_pieces(x, pieces) for x in (views.swap(a), b))
        parts = views.reshape(product(views.swap(left), right, label), (batch, pieces, m, n))
        return maths.sum_out(parts, [1])
    return a.owner.add("product", label, [a, b], (batch, m, n), accumulator(a.dtype))


def _in_pieces(x: Node, pieces: int) -> Node:
    padded = views.pad(x, [(0, 0), (0, pieces * SUM_PIECE - x.shape[1]), (0, 0)])
    return views.reshape(padded, (-1, SUM_PIECE, x.shape[2]))


def _common_batch(op: str, xs: Sequence[Node]) -> tuple[int, ...]:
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
    batch, (m, k), n = _common_batch("matmul", [left, right]), left.shape[-2:], right.shape[-1]
    count = math.prod(batch)
    if math.prod(right.shape[:-2]) == 1:  # The batch is just more rows.
        left, right = views.reshape(left, (1, count * m, k)), views.reshape(right, (1, k, n))
    else:
        left = views.reshape(views.broadcast(left, (*batch, m, k)), (count, m, k))
        right = views.reshape(views.broadcast(right, (*batch, k, n)), (count, k, n))
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return views.reshape(product(left, right), (*batch, *a.shape[-2:-1], *columns))


def shared_heads(x: Node, q: Node) -> Node:
    """Keys or values with a head for each of the queries', if a run of those shares each one."""
    if x.ndim < 3 or q.ndim < 3 or x.shape[-3] <= 1 or q.shape[-3] % x.shape[-3]:
        return x
    return views.repeat(x, x.ndim - 3, q.shape[-3] // x.shape[-3])


def scores(q: Node, k: Node, bias: Node | None, causal: bool, scale: float) -> Node:
    found = maths.mul(matmul(q, views.swap(shared_heads(k, q))), scale)
    if bias is not None:
        found = maths.add(found, maths.cast(bias, found.dtype))
    if causal:
        rows, columns = (maths.iota(q.owner, found.shape, axis) for axis in (-2, -1))
        found = maths.where(maths.apply("le", columns, rows), found, -math.inf)
    return found


def weights(scores: Node) -> Node:
    """The softmax of each row, or zeros for a row that is wholly masked."""
    masked = maths.apply("eq", maths.reduce(scores, "maximum", [-1]), -math.inf)
    return maths.where(masked, 0, maths.softmax(scores, -1))


def attention(q: Node, k: Node, v: Node, bias: Node | None, causal: bool, scale: float) -> Node:
    """`softmax(q @ k.mT * scale + bias) @ v`, for shapes (..., heads, length, features)."""
    ranked = min(q.ndim, k.ndim, v.ndim) >= 2
    if not ranked or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        q.owner.refuse(f"attention cannot match the shapes {q.shape}, {k.shape} and {v.shape}")
    if not (q.dtype is k.dtype is v.dtype and q.dtype.is_float and not q.dtype.restricted):
        q.owner.refuse(f"attention does not take {q.dtype}, {k.dtype} and {v.dtype}")
    k, v = shared_heads(k, q), shared_heads(v, q)
    batch, m, (n, width) = _common_batch("attention", [q, k, v]), q.shape[-2], v.shape[-2:]
    if not n:
        return q.owner.full(0, (*batch, m, width), accumulator(q.dtype))
    if not 0 < q.shape[-1] <= LONGEST_HEAD or width > LONGEST_HEAD:
        return matmul(maths.cast(weights(scores(q, k, bias, causal, scale)), v.dtype), v)

    heads = math.prod(batch[:-1]), math.prod(batch[-1:])
    operands = [views.broadcast(x, (*batch, *x.shape[-2:])) for x in (q, k, v)]
    if bias is not None:
        operands.append(views.broadcast(maths.cast(bias, accumulator(q.dtype)), (*batch, m, n)))
    operands = [views.reshape(x, (*heads, *x.shape[-2:])) for x in operands]
    shape, dtype = (*heads, m, width), accumulator(q.dtype)
    node = q.owner.add("attention", "attention", operands, shape, dtype, causal=causal, scale=scale)
    return views.reshape(node, (*batch, m, width))
