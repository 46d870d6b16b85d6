"""The kernels of attention. `attention_heads` describes their arrays."""

import math
from typing import Any

import tilec as ct
from tilec.ops.kernels.attention_heads import (
    Head,
    Options,
    count_tiles,
    find_sequence,
    locate,
    serving,
)
from tilec.ops.kernels.attention_loops import attend
from tilec.ops.kernels.bands import TileLists
from tilec.ops.kernels.common import (
    LOG2_E,
    Flag,
    Index,
    Int,
    Number,
    exp2,
    store_matrix,
    take_turns,
)
from tilec.ops.kernels.lengths import Checks
from tilec.ops.kernels.running_softmax import log_of


def store_column(array: ct.Array, index: Index, column: ct.Tile) -> None:
    ct.store(array, index, column.reshape((*ct.static_eval((1,) * (array.ndim - 1)), -1)))


def log_sum_exp(peak: ct.Tile, total: ct.Tile, rate: Number) -> Any:
    found = peak * rate.of(peak.dtype, 1 / LOG2_E) + ct.log(total)
    return ct.where(total == 0, -math.inf, found)


@ct.kernel
def attention(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    mask: ct.Array | None,
    lists: TileLists | None,
    out: ct.Array,
    log_totals: ct.Array | None,
    peaks: ct.Array | None,
    lse: ct.Array | None,
    options: Options,
    TM: Int,
    TN: Int,
    PERSISTENT: Flag,
) -> None:
    """A tile has TM queries of one head.

    `log_totals` and `peaks` are (batch, heads, length), and are for the gradients. If the results
    have one more axis in front, axis 1 of the grid splits the keys. Each range's results go there
    for `join_ranges`, with totals in place of their logarithms.
    """
    is_split = out.ndim > q.ndim
    if is_split:
        ct.grid_dependency_control_launch_dependents()

    def one_tile(number: Any) -> None:
        member, h, i = locate(number, q, options.query_ends, TM, True)
        sequence = find_sequence(options, member, q, k)
        head, key_head, value_head = Head(sequence, h, q, mask), serving(h, q, k), serving(h, q, v)
        result, total, peak = attend(
            sequence.query_tile(q, h, i, TM, options.features),
            i,
            lambda j: sequence.key_tile(k, key_head, j, TN, options.features).astype(q.dtype),
            lambda j: sequence.key_tile(v, value_head, j, TN, options.values).astype(q.dtype),
            head.scores(lists, i),
            TN,
            options.values,
            is_split,
        )
        own, gain = sequence.queries, head.gain()
        place = (ct.bid(1), sequence.batch, h, i) if is_split else (sequence.batch, h, i)
        store_matrix(own.of(out, -2), (*place, 0), result if gain is None else result * gain)
        if log_totals is not None and peaks is not None:
            store_column(own.of(log_totals, -1), place, total if is_split else log_of(total))
            store_column(own.of(peaks, -1), place, peak)
        if lse is not None:
            store_column(own.of(lse, -1), place, log_sum_exp(peak, total, options.softmax.rate))

    take_turns(
        q.shape[0] * q.shape[1] * count_tiles(q, options.query_ends, TM), PERSISTENT, one_tile
    )


@ct.kernel(num_worker_warps=4)
def join_ranges(
    parts: ct.Array,
    part_totals: ct.Array,
    part_peaks: ct.Array,
    out: ct.Array,
    log_totals: ct.Array | None,
    peaks: ct.Array | None,
    lse: ct.Array | None,
    checks: Checks | None,
    rate: Number,
    RANGES: Int,
    WIDTH: Int,
) -> None:
    """A block has WIDTH features of a query. `parts` is (ranges, heads, length, features)."""
    if checks is not None:  # They read nothing that the launch ahead writes.
        block = (ct.bid(2) * ct.num_blocks(1) + ct.bid(1)) * ct.num_blocks(0) + ct.bid(0)
        checks.run(block, ct.num_blocks(0) * ct.num_blocks(1) * ct.num_blocks(2))
    ct.grid_dependency_control_wait()
    row, j, column = (ct.bid(1), ct.bid(0)), ct.bid(2), (RANGES, 1, 1)
    values = ct.load(parts, (0, *row, j), (*column, WIDTH)).reshape((RANGES, 1, WIDTH))
    tops = ct.load(part_peaks, (0, *row), column, padding_mode=ct.PaddingMode.NEG_INF)
    totals, peak = ct.load(part_totals, (0, *row), column), ct.max(tops)
    weights = totals * exp2((tops - peak) * rate.of(peak.dtype))
    total = ct.sum(weights)
    shares = weights * ct.where(total == 0, 0, 1 / total)
    store_matrix(out, (*row, j), ct.sum(values * shares, axis=0))
    if log_totals is not None and peaks is not None and j == 0:
        store_column(log_totals, row, log_of(total))
        store_column(peaks, row, peak)
        if lse is not None:
            store_column(lse, row, log_sum_exp(peak, total, rate))
