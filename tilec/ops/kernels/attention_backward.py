"""The kernels of attention's gradients. `attention_heads` describes their arrays.

`key_value_gradients` does all five products if it may add to the queries' gradient by atomics.
Their sums are whole tiles, so that no atomic needs a check of its bounds. Otherwise
`query_gradient` does that product, and needs two of the others again.
"""

from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.attention import store_column
from tilec.ops.kernels.attention_heads import (
    Head,
    Options,
    Sequence,
    find_sequence,
    locate,
    serving,
)
from tilec.ops.kernels.attention_loops import Place, add_gradients, dots, row_products
from tilec.ops.kernels.bands import TileLists
from tilec.ops.kernels.common import Flag, Index, Int, broadcast_index, load_matrix, store_matrix


@dataclass(frozen=True)
class MaskGradient:
    """How to write it."""

    has_rows: Flag
    is_shared: Flag  # Whether several tiles of scores add to each element.


def whole_tile(sequence: Sequence, head: Any, i: Any, TM: int) -> Index:
    """Where tile i of a sequence's queries has its sums, as `segments` numbers the tiles."""
    start = sequence.queries.start
    return sequence.batch, head, i if start is None else start // TM + sequence.number + i, 0


def add_unchecked(array: ct.Array, index: Index, tile: ct.Tile) -> None:
    rows = index[2] * tile.shape[0] + ct.arange(tile.shape[0], dtype=ct.int32)[:, None]
    place = *index[:2], rows, ct.arange(tile.shape[1], dtype=ct.int32)[None, :]
    ct.atomic_add(array, place, tile, check_bounds=False, memory_order=ct.MemoryOrder.RELAXED)


@ct.kernel
def row_dots(
    grad: ct.Array,
    out: ct.Array,
    lse_grad: ct.Array | None,
    deltas: ct.Array,
    dq_sums: ct.Array | None,
    options: Options,
    TM: Int,
) -> None:
    """Each row of `grad` times the same row of `out`, rounded as the gradients' own products are.

    They subtract `grad . out` from `grad . value`. For a query that takes one value whole, that
    must leave nothing, or large keys would blow the rounding error up into a gradient.
    It also clears `dq_sums`.
    """
    member, h, i = locate(ct.bid(0), out, options.query_ends, TM, False)
    sequence = find_sequence(options, member, out, out)
    left = sequence.query_tile(grad, h, i, TM, options.values)
    right = sequence.query_tile(out, h, i, TM, options.values)
    index, delta = (sequence.batch, h, i), row_products(left, right).reshape((TM,))
    if lse_grad is not None:
        delta -= ct.load(sequence.queries.of(lse_grad, 2), index, (1, 1, TM)).reshape((TM,))
    store_column(sequence.queries.of(deltas, 2), index, delta)
    if dq_sums is not None:
        zeros = ct.zeros((TM, options.features), dq_sums.dtype)
        store_matrix(dq_sums, whole_tile(sequence, h, i, TM), zeros)


@ct.kernel
def finish_queries(dq_sums: ct.Array, dq: ct.Array, options: Options, TM: Int) -> None:
    ct.grid_dependency_control_wait()
    member, h, i = locate(ct.bid(0), dq, options.query_ends, TM, False)
    sequence = find_sequence(options, member, dq, dq)
    total = load_matrix(dq_sums, whole_tile(sequence, h, i, TM), TM, options.features)
    scale = Head(sequence, h, dq, None).scale()
    store_matrix(sequence.queries.of(dq, 2), (sequence.batch, h, i, 0), total * scale)


def load_statistics(arrays: Index, head: Head, i: Any, shape: tuple[int, int]) -> Index:
    index, own = (head.sequence.batch, head.number, i), head.sequence.queries
    return tuple(
        ct.load(own.of(x, 2), index, (1, 1, shape[0] * shape[1])).reshape(shape)
        for x in ct.static_iter(arrays)
    )


@ct.kernel
def query_gradient(
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    mask: ct.Array | None,
    log_totals: ct.Array,
    peaks: ct.Array,
    deltas: ct.Array,
    lists: TileLists | None,
    dq: ct.Array,
    options: Options,
    TM: Int,
    TN: Int,
) -> None:
    member, h, i = locate(ct.bid(0), q, options.query_ends, TM, True)
    sequence = find_sequence(options, member, q, k)
    head, key_head, value_head = Head(sequence, h, q, mask), serving(h, q, k), serving(h, q, v)
    query = sequence.query_tile(q, h, i, TM, options.features)
    own = query, sequence.query_tile(grad, h, i, TM, options.values)
    held = load_statistics((peaks, log_totals, deltas), head, i, (TM, 1))

    def others(j: Any) -> Index:
        keys = sequence.key_tile(k, key_head, j, TN, options.features).astype(q.dtype)
        return keys, sequence.key_tile(v, value_head, j, TN, options.values).astype(q.dtype)

    start, rules = (ct.zeros(query.shape, deltas.dtype),), head.scores(lists, i)
    (total,) = add_gradients(start, own, i, others, TN, lambda _: held, rules, head.gain())
    store_matrix(sequence.queries.of(dq, 2), (sequence.batch, h, i, 0), total * head.scale())


@ct.kernel
def key_value_gradients(
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    mask: ct.Array | None,
    log_totals: ct.Array,
    peaks: ct.Array,
    deltas: ct.Array,
    lists: TileLists | None,
    dq_sums: ct.Array | None,
    dk: ct.Array,
    dv: ct.Array,
    d_mask: ct.Array | None,
    writing: MaskGradient,
    options: Options,
    TM: Int,
    TN: Int,
    TURNED: Flag,
) -> None:
    """A block takes TN keys through the queries of every head that uses them.

    `dk` and `dv` have a head for each pair of a head of `k` and one of `v` that work together.
    `dq_sums` and `d_mask` start as zeros. If TURNED, the queries' product is done transposed.
    """
    member, pair, j = locate(ct.bid(0), dk, options.key_ends, TN, False)
    sequence, group = find_sequence(options, member, q, k), q.shape[1] // dk.shape[1]
    keys = sequence.key_tile(k, serving(pair, dk, k), j, TN, options.features).astype(q.dtype)
    values = sequence.key_tile(v, serving(pair, dv, v), j, TN, options.values).astype(q.dtype)
    first = Head(sequence, pair * group, q, mask)
    scale, gain = first.scale(), first.gain()

    def add_head(head: Head, sums: Index) -> Index:
        h = head.number

        def others(i: Any) -> Index:
            query = sequence.query_tile(q, h, i, TM, options.features)
            return query, sequence.query_tile(grad, h, i, TM, options.values)

        def statistics(i: Any) -> Index:
            return load_statistics((peaks, log_totals, deltas), head, i, (1, TM))

        def to_mask(tile: ct.Tile, at: Place) -> None:
            assert d_mask is not None
            index = *broadcast_index((member, h), d_mask), at.i if writing.has_rows else 0, at.j
            if writing.is_shared:
                sums = tile if writing.has_rows else ct.sum(tile, 0, keepdims=True)
                d_mask.tiled_view((1, 1, *sums.shape)).atomic_store_add(
                    index, sums[None, None, :, :]
                )
            else:
                store_matrix(d_mask, index, tile)

        def to_queries(d_scores: ct.Tile, at: Place) -> None:
            assert dq_sums is not None
            sides = ct.transpose(d_scores), ct.transpose(keys)
            part = ct.transpose(dots(sides[1], sides[0])) if TURNED else dots(*sides)
            add_unchecked(dq_sums, whole_tile(sequence, h, at.i, TM), part)

        rules = head.scores(lists, j, None if d_mask is None else to_mask)
        send = None if dq_sums is None else to_queries
        return add_gradients(sums, (keys, values), j, others, TM, statistics, rules, gain, send)

    sums: Index = ct.zeros(keys.shape, deltas.dtype), ct.zeros(values.shape, deltas.dtype)
    for h in range(pair * group, (pair + 1) * group):
        sums = add_head(Head(sequence, h, q, mask), sums)
    here = sequence.batch, pair, j, 0
    store_matrix(sequence.room.of(dk, 2), here, sums[0] * scale)
    store_matrix(sequence.room.of(dv, 2), here, sums[1] if gain is None else sums[1] * gain)


@ct.kernel
def count_up(starts: ct.Array, length: int) -> None:
    """Those of sequences of one length."""
    ct.store(starts, ct.bid(0), ct.bid(0).astype(starts.dtype) * length)
