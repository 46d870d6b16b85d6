"""Plans attention: a launch of the main loop, and a second one if blocks share out the keys."""

import math
from dataclasses import replace
from typing import Any

from tilec.ops import copies, lengths
from tilec.ops.attention import problem
from tilec.ops.attention.checks import Inputs, check
from tilec.ops.kernels import attention as kernels
from tilec.ops.kernels.attention_heads import Options
from tilec.ops.kernels.common import accumulator
from tilec.ops.kernels.lengths import Checks
from tilec.ops.plan import Builder
from tilec.ops.tiles import attention as tiles
from tilec.ops.tiling import cdiv, cover, is_aligned
from tilec.runtime.refs import Ref

JOINED_TILE = 1024  # Elements.
FEW_QUERIES = 64  # Too few to fill a tile.


def plan_attention(
    builder: Builder,
    q: Ref,
    k: Ref,
    v: Ref,
    attn_mask: Ref | None = None,
    seed: Ref | None = None,
    k_scale: Ref | None = None,
    v_scale: Ref | None = None,
    seqused_k: Ref | None = None,
    block_table: Ref | None = None,
    cu_seq_q: Ref | None = None,
    cu_seq_k: Ref | None = None,
    **keywords: Any,
) -> tuple[Ref, ...]:
    """The result, any log-sum-exp, and for each query the two numbers that normalise its scores."""
    sequences = seqused_k, block_table, cu_seq_q, cu_seq_k
    given = Inputs(q, k, v, attn_mask, seed, k_scale, v_scale, *sequences)
    settings = problem.Settings(**keywords)
    checks = check(builder, given)
    result = builder.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
    rows = given.heads_first(q).shape[:-1]
    count = 0 if builder.only_first else 2 + settings.lse
    columns = [builder.empty(rows, accumulator(q.dtype)) for _ in range(count)]
    if 0 in rows:
        return result, *columns
    q, k, v, out = (problem.by_head(builder, given, x) for x in (q, k, v, result))
    mask = problem.mask_of(builder, given)
    options = problem.options_of(builder, given, settings, mask)
    pairs = math.lcm(k.shape[1], v.shape[1])
    q, mask, options = _folded(builder, q, mask, options, pairs)
    out = out.reshape(*q.shape[:3], out.shape[3])

    keys, is_plain = given.most_keys, not (mask or seqused_k or cu_seq_q)
    aligned = is_plain and all(map(is_aligned, (q, k, v)))
    converts = {k.dtype, v.dtype} != {q.dtype}
    tiling = tiles.choose(
        builder, _describe(q, pairs, keys, options, aligned=aligned, converts=converts)
    )
    lists = problem.list_tiles(builder, mask, (*q.shape[:3], keys), tiling.tile)
    by_head: list[Ref | None] = [x.reshape(*q.shape[:3]) for x in columns]
    *lse, log_totals, peaks = by_head or (None, None)
    results = out, log_totals, peaks, lse[0] if lse else None
    # A short call cannot spare a launch, so its join checks. But wrong offsets would race by then.
    if checks and (tiling.ranges == 1 or cu_seq_q):
        lengths.launch(builder, checks)
        checks = None
    _launch(builder, (q, k, v, mask, lists), results, options, tiling, checks)
    return result, *columns


def _folded(
    builder: Builder, q: Ref, mask: Ref | None, options: Options, pairs: int
) -> tuple[Ref, Ref | None, Options]:
    """The heads that share keys as just more rows of one head. That fills the tile in decoding."""
    batch, heads, queries, features = q.shape
    shape = batch, pairs, heads // pairs * queries
    has_band = (options.before, options.after) != (None, None)
    is_worthwhile = queries < FEW_QUERIES or (not has_band and q.try_reshape(*shape, features))
    if pairs == heads or options.dropout or options.query_ends or not is_worthwhile:
        return q, mask, options
    if mask and mask.shape[1:3] != (1, 1):
        whole = copies.broadcast(mask, (mask.shape[0], heads, queries, mask.shape[3]))
        if whole.try_reshape(mask.shape[0], *shape[1:], mask.shape[3]) or queries < FEW_QUERIES:
            mask = copies.reshaped(builder, whole, mask.shape[0], *shape[1:], mask.shape[3])
            options = replace(options, mask_has_rows=True)
        else:
            return q, mask, options
    options = replace(options, period=queries if has_band else None)
    return copies.reshaped(builder, q, *shape, features), mask, options


def _describe(q: Ref, pairs: int, keys: int, options: Options, **traits: bool) -> tiles.Attention:
    """To choose tiles. Lengths that only the device knows count as their mean, or their most."""
    (batch, heads, queries, _), ends = q.shape, options.query_ends
    if ends:
        batch = int(ends.shape[0]) or 1
        queries, keys = cdiv(queries, batch), keys if options.pages else cdiv(keys, batch)
    is_triangle = options.after is not None and not (options.from_last and keys > 2 * queries)
    if options.before is not None:
        seen = options.before + (options.after or 0) + min(queries, 128)
        keys, is_triangle = min(seen, keys), is_triangle and seen >= keys
    counts = batch * heads, batch * pairs, queries, keys
    sizes = options.features, options.values
    return tiles.Attention(*counts, *sizes, q.dtype, is_triangle, shares=True, **traits)


def _launch(
    builder: Builder,
    inputs: Any,
    results: Any,
    options: Options,
    tiling: tiles.Tiling,
    checks: Checks | None,
) -> None:
    """`checks` are for the launch that joins the ranges."""
    constants, ranges = (options, *tiling.tile, tiling.persistent), tiling.ranges
    kernel = tiling.hinted(kernels.attention)
    blocks = problem.count_blocks(inputs[0], options.query_ends, tiling.tile[0])
    if ranges == 1:
        builder.launch(
            kernel, tiling.blocks if tiling.persistent else blocks, *inputs, *results, *constants
        )
        return
    batch, heads, queries, features = shape = results[0].shape
    wide = accumulator(results[0].dtype)
    parts = [builder.empty((ranges, *x), wide) for x in (shape, shape[:3], shape[:3])]
    builder.launch(kernel, (blocks, ranges), *inputs, *parts, None, *constants)
    arrays = [x.reshape(ranges, batch * heads, *x.shape[3:]) for x in parts]
    arrays += [x and x.reshape(batch * heads, *x.shape[2:]) for x in results]
    width = cover(features, most=max(JOINED_TILE // cover(ranges), 8))
    grid = queries, batch * heads, cdiv(features or 1, width)
    builder.follow(
        kernels.join_ranges, grid, *arrays, checks, options.softmax.rate, cover(ranges), width
    )
