"""Plans the gradients of attention."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilec.ops import copies, indexing
from tilec.ops.attention import problem
from tilec.ops.attention.checks import Inputs
from tilec.ops.kernels import attention_backward as kernels
from tilec.ops.kernels.common import accumulator
from tilec.ops.plan import Builder
from tilec.ops.tiles.attention import fit_scores
from tilec.ops.tiling import cover
from tilec.runtime.refs import Ref


class Saved(NamedTuple):
    """The gradients of the forward results, and those results."""

    grad: Ref
    out: Ref
    log_totals: Ref
    peaks: Ref
    lse_grad: Ref | None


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
    others: Sequence[Ref | None] = (),
    lse_grad: Ref | None = None,
    wants_mask: bool = False,
    **keywords: Any,
) -> tuple[Ref, ...]:
    """The gradients of q, k and v, and if wanted of the mask. `others` are the further inputs."""
    given, settings = Inputs(q, k, v, *others), problem.Settings(**keywords)
    saved = Saved(grad, out, log_totals, peaks, lse_grad)
    plan = _plan_paged if given.block_table else _plan
    return plan(builder, given, settings, saved, wants_mask)


def _plan_paged(
    builder: Builder, given: Inputs, settings: problem.Settings, saved: Saved, wants_mask: bool
) -> tuple[Ref, ...]:
    """Sequences may share pages. So each gets a copy of its own, and their gradients are added."""
    assert given.block_table
    table = given.block_table[:, :, None]

    def keys_first(x: Ref) -> Ref:
        """As (..., keys, heads, features)."""
        return x if given.cu_seq_q else x.move(1, 2)

    def pooled(gradient: Ref, cache: Ref, own: Ref) -> Ref:
        parts = copies.reshaped(builder, keys_first(gradient), *own.shape)
        total = indexing.plan_gather_nd_backward(
            builder, parts, keys_first(cache), table, in_order=settings.repeats
        )
        if given.cu_seq_q:
            return total
        result = builder.empty(cache.shape, cache.dtype)
        copies.copy(builder, total, keys_first(result))
        return result

    k, v = (
        indexing.plan_gather_nd(builder, keys_first(cache), table, checked=False)[0]
        for cache in (given.k, given.v)
    )
    unpaged = _unpaged(builder, given, (k, v))
    dq, dk, dv, *d_mask = _plan(builder, unpaged, settings, saved, wants_mask)
    return dq, pooled(dk, given.k, k), pooled(dv, given.v, v), *d_mask


def _unpaged(builder: Builder, given: Inputs, copied: Sequence[Ref]) -> Inputs:
    batch, keys = copied[0].shape[0], given.most_keys
    if not given.cu_seq_q:
        k, v = (x.reshape(batch, keys, *x.shape[3:]).move(1, 2) for x in copied)
        return given._replace(k=k, v=v, block_table=None)
    k, v = (x.reshape(batch * keys, *x.shape[3:]) for x in copied)
    starts = builder.empty((batch + 1,), given.cu_seq_q.dtype)
    builder.launch(kernels.count_up, batch + 1, starts, keys)
    return given._replace(k=k, v=v, block_table=None, cu_seq_k=starts)


def _plan(
    builder: Builder, given: Inputs, settings: problem.Settings, saved: Saved, wants_mask: bool
) -> tuple[Ref, ...]:
    results = [builder.empty(x.shape, x.dtype) for x in given[: 3 + wants_mask] if x]
    if not saved.peaks.size:  # There are no queries.
        for result in results:
            copies.clear(builder, result)
        return tuple(results)
    arrays = saved.grad, saved.out, *given[:3], *results[:3]
    grad, out, q, k, v, dq, dk, dv = (problem.by_head(builder, given, x) for x in arrays)
    columns = saved.log_totals, saved.peaks, saved.lse_grad
    log_totals, peaks, lse_grad = (x and copies.reshaped(builder, x, *q.shape[:3]) for x in columns)
    mask, wide = problem.mask_of(builder, given), accumulator(q.dtype)
    options = problem.options_of(builder, given, settings, mask)
    repeats = settings.repeats or builder.deterministic
    width, scores = max(options.features, options.values), (*q.shape[:3], k.shape[2])

    is_async = builder.target.has("wgmma") or builder.target.has("tcgen05")
    sides = [(128, 64), (128, 32), (64, 64)] if q.dtype.itemsize == 2 else [(64, 32)]
    # With atomics in the loop, two small blocks on an SM fill each other's waits.
    is_small = not repeats and not (is_async and width > 64)
    tile = builder.choose(sides[::-1] if is_small else sides)
    tn, tm = fit_scores(tile, k.shape[2], q.shape[2], width, q.dtype)
    room = (16384 if is_async and not repeats else 8192) // (cover(width) * q.dtype.itemsize)
    tm = min(tm, max(room, 16))
    tiles = problem.count_blocks(q, options.query_ends, tm)
    padded = *q.shape[:2], tiles // math.prod(q.shape[:2]) * tm, options.features
    dq_sums = None if repeats else builder.empty(padded, wide)
    deltas = builder.empty(q.shape[:3], wide)
    builder.launch(kernels.row_dots, tiles, grad, out, lse_grad, deltas, dq_sums, options, tm)

    inputs = grad, q, k, v, mask, log_totals, peaks, deltas
    if repeats:
        fitted = fit_scores(tile, q.shape[2], k.shape[2], width, q.dtype)
        lists = problem.list_tiles(builder, mask, scores, fitted)
        blocks = problem.count_blocks(q, options.query_ends, fitted[0])
        builder.launch(kernels.query_gradient, blocks, *inputs, lists, dq, options, *fitted)

    by_key = *q.shape[:2], k.shape[2], q.shape[2]
    lists = problem.list_tiles(builder, mask and mask.move(2, 3), by_key, (tn, tm))
    pairs = math.lcm(k.shape[1], v.shape[1])
    parts = [
        x if x.shape[1] == pairs else builder.empty((x.shape[0], pairs, *x.shape[2:]), wide)
        for x in (dk, dv)
    ]
    d_mask, writing = None, kernels.MaskGradient(True, False)
    if wants_mask:
        mask_sums, writing = _mask_sums(builder, given, results[3], repeats)
        d_mask = problem.by_head(builder, given, mask_sums)
    outputs = dq_sums, *parts, d_mask, writing
    blocks = problem.count_blocks(parts[0], options.key_ends, tn)
    builder.launch(
        kernels.key_value_gradients, blocks, *inputs, lists, *outputs, options, tm, tn, is_async
    )
    if dq_sums:
        builder.follow(kernels.finish_queries, tiles, dq_sums, dq, options, tm)

    for part, total in zip(parts, (dk, dv), strict=True):
        if part is not total and total.size:
            by_head = part.reshape(*total.shape[:2], pairs // total.shape[1], *total.shape[2:])
            copies.add_up(builder, by_head.move(2, 0), total)
    if wants_mask and mask_sums.buffer != results[3].buffer:
        copies.sum_to(builder, mask_sums, results[3])
    return tuple(results)


def _mask_sums(
    builder: Builder, given: Inputs, result: Ref, repeats: bool
) -> tuple[Ref, kernels.MaskGradient]:
    """Zeros for the kernel to write. Without atomics, every score needs an element of its own."""
    whole = *given.q.shape[:-1], given.most_keys
    shape = whole if repeats else problem.mask_shape(given)
    is_shared = math.prod(shape) < math.prod(whole)
    if math.prod(shape) == result.size and not is_shared:
        sums = result.reshape(*shape)
    else:
        sums = builder.empty(shape, accumulator(given.q.dtype))
    copies.clear(builder, sums)
    return sums, kernels.MaskGradient(shape[-2] > 1 or not is_shared, is_shared)
