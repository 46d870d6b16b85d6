"""A call of attention as its kernels take it: arrays of four axes, and one record of options."""

import math
from dataclasses import dataclass
from typing import Any

from tilec.ir import dtypes
from tilec.ops import copies
from tilec.ops.attention.checks import Inputs
from tilec.ops.kernels import bands, dropout, segments
from tilec.ops.kernels.attention_heads import Options, Pages
from tilec.ops.kernels.common import as_number
from tilec.ops.kernels.running_softmax import running_softmax
from tilec.ops.plan import Builder
from tilec.ops.tiling import cdiv, cover, round_up
from tilec.runtime.refs import Ref

LEAST_LISTED_STEPS = 8  # In a shorter loop, a launch that finds the hidden tiles cannot pay.
LEAST_SHARERS = 4  # Of an additive mask, for which it is worth reading once more.
LISTED_TILE = 16384


@dataclass(frozen=True)
class Settings:
    """The planners' keywords."""

    causal: bool | str
    scale: float | None
    window: tuple[int, int] = (-1, -1)
    softcap: float | None = None
    dropout_p: float = 0
    k_scale_number: float = 1
    v_scale_number: float = 1
    lse: bool = False
    repeats: bool = False  # Whether the gradients must, bit for bit.


def by_head(builder: Builder, given: Inputs, x: Ref) -> Ref:
    """As (batch, heads, length, features)."""
    x = given.heads_first(x)
    return copies.reshaped(builder, x, math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def mask_shape(given: Inputs) -> tuple[int, ...]:
    """With the rank of the scores. The batch is whole or is shared, and the keys are whole."""
    assert given.attn_mask
    shape = ((1,) * max(given.q.ndim, 3) + given.attn_mask.shape)[given.attn_mask.ndim :]
    batch = shape[:-3] if math.prod(shape[:-3]) == 1 else given.q.shape[:-3]
    return *batch, *shape[-3:-1], given.most_keys


def mask_of(builder: Builder, given: Inputs) -> Ref | None:
    if not given.attn_mask or not (shape := mask_shape(given))[-1]:
        return None
    return by_head(builder, given, copies.broadcast(given.attn_mask, shape))


def options_of(builder: Builder, given: Inputs, settings: Settings, mask: Ref | None) -> Options:
    q, cap, rate = given.q, settings.softcap, settings.dropout_p
    scale = max(q.shape[-1], 1) ** -0.5 if settings.scale is None else settings.scale
    scale *= settings.k_scale_number
    is_added = bool(mask and mask.dtype is not dtypes.bool_)
    is_unbounded = is_added or bool(given.k_scale) or given.k.dtype is not q.dtype
    softmax = running_softmax(1 if is_added else cap or scale, q.dtype, biased=is_unbounded)

    reach = given.heads_first(q).shape[-2] + given.most_keys  # A wider window hides nothing.
    before, after = (n if 0 <= n < reach else None for n in settings.window)
    is_ragged = bool(given.seqused_k or given.cu_seq_q)
    from_last = settings.causal is not True or is_ragged
    if settings.causal:  # A lone query at the last key sees them all.
        after = None if from_last and given.heads_first(q).shape[-2] == 1 else 0
    gain = settings.v_scale_number * (1 / (1 - rate) if rate < 1 else 0)

    def flat(x: Ref | None) -> Any:
        return x and copies.reshaped(builder, x, x.size)

    def ends(starts: Ref | None) -> Any:
        return starts and starts[1:]

    table: Any = given.block_table
    return Options(
        round_up(q.shape[-1], 16),
        round_up(given.v.shape[-1], 16),
        softmax,
        as_number(scale),
        before,
        after,
        from_last and (before, after) != (None, None),
        cap=(as_number(cap), as_number(scale / cap)) if cap else None,
        mask_has_rows=bool(mask and mask.shape[2] > 1),
        dropout=dropout.Dropout(flat(given.seed), round(rate * dropout.LEVELS)) if rate else None,
        gain=None if gain == 1 else as_number(gain),
        key_scales=flat(given.k_scale),
        value_scales=flat(given.v_scale),
        query_ends=ends(given.cu_seq_q),
        key_ends=None if table else ends(given.cu_seq_k or given.cu_seq_q),
        used_keys=flat(given.seqused_k),
        pages=table and Pages(table, given.heads_first(given.k).shape[-2]),
    )


def count_blocks(x: Ref, ends: Any, side: int) -> int:
    """One for each tile of each head."""
    tiles = segments.count_tiles(ends.size, x.shape[2], side) if ends else cdiv(x.shape[2], side)
    return int(x.shape[0] * x.shape[1] * tiles)


def list_tiles(
    builder: Builder, mask: Ref | None, scores: tuple[int, ...], tile: tuple[int, int]
) -> bands.TileLists | None:
    """Find the tiles that the mask leaves in each row of scores of this shape, if that may pay."""
    steps = cdiv(scores[3], tile[1])
    if not mask or not mask.size or steps < LEAST_LISTED_STEPS:
        return None
    if mask.dtype is not dtypes.bool_ and math.prod(scores) < LEAST_SHARERS * mask.size:
        return None
    rows, columns = cover(mask.shape[2], most=tile[0]), tile[1]
    if mask.shape[3] == 1:
        mask, columns = copies.broadcast(mask, (*mask.shape[:3], steps)), 1
    shape = *mask.shape[:2], cdiv(mask.shape[2], tile[0]), steps + 1
    lists = bands.TileLists(builder.empty(shape, dtypes.int32), builder.empty(shape, dtypes.int32))
    count = cover(steps + 1, most=max(LISTED_TILE // (rows * columns), 1))
    builder.launch(bands.list_tiles, math.prod(shape[:3]), mask, lists, (rows, count, columns))
    return lists
