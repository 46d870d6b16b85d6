"""`attention` and its gradients. The matrix of scores is never stored, in either direction."""

import math
from typing import Any

from tilec.ops import checks, copies
from tilec.ops.kernels import attention as kernels
from tilec.ops.kernels.common import accumulator
from tilec.ops.kernels.running_softmax import LONGEST_HEAD, running_softmax
from tilec.ops.operation import apply
from tilec.ops.plan import Builder
from tilec.ops.tiles import attention as tiles
from tilec.ops.tiles.attention import fit_scores
from tilec.ops.tiling import cdiv, count_tiles, cover, is_aligned
from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref

JOINED_TILE = 1024  # Elements.


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, for arrays of shape (..., heads, length, features).

    `k` and `v` may each have fewer heads, which then serve runs of consecutive heads of `q`. If
    `causal`, query i sees keys 0 to i. `scale` is `1 / sqrt(features)` by default.
    """
    scale = None if scale is None else checks.number("scale", scale)
    return apply("attention", (q, k, v), causal=bool(causal), scale=scale)


def _check(q: Ref, k: Ref, v: Ref) -> None:
    checks.one_dtype("attention", checks.FLOATS, q=q, k=k, v=v)
    if not 2 <= q.ndim == k.ndim == v.ndim:
        need = "arrays of one rank, shaped (..., heads, length, features)"
    elif q.shape[:-3] != k.shape[:-3]:
        need = "the same batch in q and k"
    elif k.shape[:-3] != v.shape[:-3] or k.shape[-2] != v.shape[-2]:
        need = "the same batch and length in k and v"
    elif q.shape[-1] != k.shape[-1]:
        need = "the same features in q and k"
    elif q.ndim > 2 and any(math.gcd(q.shape[-3], x.shape[-3]) != x.shape[-3] for x in (k, v)):
        need = "the heads of q to be a multiple of those of k and of v"
    elif max(q.shape[-1], v.shape[-1]) > LONGEST_HEAD:
        need = f"at most {LONGEST_HEAD} features in a head"
    else:
        return
    raise TileArgumentError(
        f"attention needs {need}, but q is {q.shape}, k is {k.shape} and v is {v.shape}"
    )


def _by_head(builder: Builder, x: Ref) -> Ref:
    """As (batch, heads, length, features)."""
    return copies.reshaped(builder, x, math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def _constants(q: Ref, v: Ref, causal: bool, scale: float | None) -> kernels.Heads:
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    return kernels.Heads(cover(q.shape[-1], 16), cover(v.shape[-1], 16), scale, causal)


def plan_attention(
    builder: Builder, q: Ref, k: Ref, v: Ref, *, causal: bool, scale: float | None
) -> tuple[Ref, Ref, Ref]:
    """The result, and for each query the two numbers that normalise its scores."""
    _check(q, k, v)
    result = builder.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
    log_totals, peaks = (builder.empty(q.shape[:-1], accumulator(q.dtype)) for _ in range(2))
    q, k, v, out = (_by_head(builder, x) for x in (q, k, v, result))
    if not peaks.size:
        return result, log_totals, peaks

    # Without a mask, the heads that share keys are just more rows. That fills the tile in decoding.
    pairs = math.lcm(k.shape[1], v.shape[1])
    folded = (q.shape[0], pairs, q.shape[1] // pairs * q.shape[2])
    if (
        not causal
        and pairs < q.shape[1]
        and (q.shape[2] < 64 or q.try_reshape(*folded, q.shape[3]))
    ):
        q = copies.reshaped(builder, q, *folded, q.shape[3])
        out = out.reshape(*folded, out.shape[3])
    heads = _constants(q, v, causal, scale)
    counts = q.shape[0] * q.shape[1], q.shape[0] * pairs, q.shape[2], k.shape[2]
    sizes, aligned = (heads.features, heads.values), all(map(is_aligned, (q, k, v)))
    problem = tiles.Attention(*counts, *sizes, q.dtype, causal, shares=True, aligned=aligned)
    results = out, *(x.reshape(*q.shape[:3]) for x in (log_totals, peaks))
    launch_attention(builder, (q, k, v), results, heads, tiles.choose(builder, problem))
    return result, log_totals, peaks


def launch_attention(
    builder: Builder,
    inputs: tuple[Ref, ...],
    results: tuple[Ref, ...],
    heads: kernels.Heads,
    tiling: tiles.Tiling,
) -> None:
    constants, ranges = (heads, *tiling.tile, tiling.persistent), tiling.ranges
    kernel = kernels.attention.replace_hints(occupancy=tiling.occupancy)
    if ranges == 1:
        builder.launch(kernel, tiling.blocks, *inputs, *results, *constants)
        return
    parts = [builder.empty((ranges, *x.shape), results[-1].dtype) for x in results]
    builder.launch(kernel, (tiling.blocks, ranges), *inputs, *parts, *constants)
    rows, features = results[-1].size, results[0].shape[-1]
    arrays = [x.reshape(ranges, rows, *x.shape[4:]) for x in parts]
    arrays += [x.reshape(rows, *x.shape[3:]) for x in results]
    width = cover(features, most=max(JOINED_TILE // cover(ranges), 8))
    rate, grid = (
        running_softmax(heads.scale, inputs[0].dtype).rate,
        (rows, cdiv(features or 1, width)),
    )
    builder.launch(kernels.join_ranges, grid, *arrays, rate, cover(ranges), width)


def plan_attention_backward(
    builder: Builder,
    grad: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    out: Ref,
    log_totals: Ref,
    peaks: Ref,
    *,
    causal: bool,
    scale: float | None,
) -> tuple[Ref, Ref, Ref]:
    """The gradients of q, k and v, from that of the result and all outputs of `plan_attention`."""
    _check(q, k, v)
    checks.one_dtype("attention's gradient", checks.FLOATS, grad=grad, out=out, q=q)
    for name, x in (("grad", grad), ("out", out)):
        checks.same_shape("attention's gradient", name, x, (*q.shape[:-1], v.shape[-1]))
    for name, x in (("log_totals", log_totals), ("peaks", peaks)):
        checks.same_shape("attention's gradient", name, x, q.shape[:-1])
    results = tuple(builder.empty(x.shape, x.dtype) for x in (q, k, v))
    grad, q, k, v, out, dq, dk, dv = (_by_head(builder, x) for x in (grad, q, k, v, out, *results))
    log_totals, peaks = (copies.reshaped(builder, x, *q.shape[:3]) for x in (log_totals, peaks))
    deltas, heads = builder.empty(q.shape[:3], peaks.dtype), _constants(q, v, causal, scale)
    width = max(heads.features, heads.values)
    tm, _ = fit_scores((64 if q.dtype.itemsize == 2 else 16, 1), q.shape[2], 1, width, q.dtype)
    blocks = count_tiles(q.shape[:3], (1, 1, tm))
    builder.launch(kernels.row_dots, blocks, grad, out, deltas, heads.values, tm)

    # Each kernel owns the rows that it sums into, so there are no atomics and runs repeat exactly.
    tile = builder.choose([(128, 64), (128, 32), (64, 64)] if q.dtype.itemsize == 2 else [(64, 32)])
    tm, tn = fit_scores(tile, q.shape[2], k.shape[2], width, q.dtype)
    blocks = count_tiles(q.shape[:3], (1, 1, tm))
    arrays = grad, q, k, v, log_totals, peaks, deltas
    builder.launch(kernels.query_gradient, blocks, *arrays, dq, heads, tm, tn)
    tile = tile[0], min(tile[1], 4096 // width)
    tn, tm = fit_scores(tile, k.shape[2], q.shape[2], width, q.dtype)
    pairs = math.lcm(k.shape[1], v.shape[1])
    parts = [
        x if x.shape[1] == pairs else builder.empty((x.shape[0], pairs, *x.shape[2:]), peaks.dtype)
        for x in (dk, dv)
    ]
    blocks, ragged = count_tiles(parts[0].shape[:3], (1, 1, tn)), bool(q.shape[2] % tm)
    builder.launch(kernels.key_value_gradients, blocks, *arrays, *parts, heads, tm, tn, ragged)
    for part, total in zip(parts, (dk, dv), strict=True):
        if part is not total and total.size:
            by_head = part.reshape(*total.shape[:2], pairs // total.shape[1], *total.shape[2:])
            copies.add_up(builder, by_head.move(2, 0), total)
    return results[0], results[1], results[2]
