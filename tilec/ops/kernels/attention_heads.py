"""The loaders and the score changes that the options of `ops.attention` give to the main loops.

Arrays are (batch, heads, length, features). Packed sequences share a batch of one, and a paged
cache has its pages in place of the batch. An option that is None costs no code.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels import segments
from tilec.ops.kernels.attention_loops import Place, Scores
from tilec.ops.kernels.bands import Band, TileLists
from tilec.ops.kernels.common import (
    Flag,
    Index,
    Int,
    Number,
    accumulator,
    broadcast_index,
    load_matrix,
    unravel,
)
from tilec.ops.kernels.dropout import Dropout
from tilec.ops.kernels.running_softmax import RunningSoftmax
from tilec.ops.kernels.segments import Span


@dataclass(frozen=True)
class Pages:
    table: ct.Array  # (sequences, pages of each)
    size: Int


@dataclass(frozen=True)
class Options:
    features: Int  # Of a tile that covers a query or a key,
    values: Int  # and of one that covers a value.
    softmax: RunningSoftmax
    scale: Number
    # A query sees so many keys before its own position, and so many after.
    before: int | None = None
    after: int | None = None
    from_last: Flag = False  # Whether the last query's position is that of the last key.
    period: int | None = None  # As in `Band`.
    cap: tuple[Number, Number] | None = None  # The soft cap, and the scale over that.
    mask_has_rows: Flag = False  # If not, all queries share one.
    dropout: Dropout | None = None
    gain: Number | None = None  # Of the result.
    key_scales: ct.Array | None = None  # For each head, or one for all.
    value_scales: ct.Array | None = None
    query_ends: ct.Array | None = None  # Of packed sequences.
    key_ends: ct.Array | None = None
    used_keys: ct.Array | None = None
    pages: Pages | None = None


def count_tiles(x: ct.Array, ends: ct.Array | None, side: int) -> Any:
    """Along the length."""
    if ends is None:
        return ct.cdiv(x.shape[2], side)
    return segments.count_tiles(ends.shape[0], x.shape[2], side)


def locate(number: Any, x: ct.Array, ends: ct.Array | None, side: int, backwards: bool) -> Index:
    """A block's sequence, head and tile. Under a causal mask, the slowest should come first."""
    tiles = count_tiles(x, ends, side)
    if ends is None:
        sequence, head, i = unravel(number, (*x.shape[:2], tiles))
        return sequence, head, tiles - 1 - i if backwards else i
    i, head = unravel(number, (tiles, x.shape[1]))  # Heads that share keys run together.
    sequence, i = segments.find_tile(ends, tiles - 1 - i if backwards else i, x.shape[2], side)
    return sequence, head, i


def serving(head: Any, heads: ct.Array, shared: ct.Array) -> Any:
    """The head of `shared` that serves this one of `heads`, along with its neighbours."""
    return head // (heads.shape[1] // shared.shape[1])


@dataclass(frozen=True)
class Sequence:
    """Where one member of the batch has its queries and its keys."""

    options: Options
    number: Any
    batch: Any
    queries: Span
    keys: Span
    room: Span  # For keys, of which `keys` are in use.

    def query_tile(self, x: ct.Array, head: Any, i: Any, rows: int, width: int) -> ct.Tile:
        return load_matrix(self.queries.of(x, 2), (self.batch, head, i, 0), rows, width)

    def key_tile(self, x: ct.Array, head: Any, j: Any, rows: int, width: int) -> ct.Tile:
        """Zeros lie past the last key, as a cache may hold anything there."""
        pages = self.options.pages
        if pages is None:
            return load_matrix(self.keys.of(x, 2), (self.batch, head, j, 0), rows, width)
        within = ct.arange(rows, dtype=ct.int32)[:, None]
        keys = j * rows + within
        if pages.size % rows == 0:
            page = ct.load(pages.table, (self.number, j // (pages.size // rows)), ())
            row = j % (pages.size // rows) * rows + within
        else:
            page, row = ct.gather(pages.table, (self.number, keys // pages.size)), keys % pages.size
        columns = ct.arange(width, dtype=ct.int32)[None, :]
        return ct.gather(x, (page, head, row, columns), mask=keys < self.keys.length)

    def band(self) -> Band:
        rows, columns, o = self.queries.length, self.keys.length, self.options
        shift = columns - (rows if o.period is None else o.period) if o.from_last else 0
        low = None if o.before is None else shift - o.before
        return Band(rows, columns, low, None if o.after is None else shift + o.after, o.period)


def find_sequence(options: Options, number: Any, q: ct.Array, k: ct.Array) -> Sequence:
    queries, room, batch = Span(q.shape[2]), Span(k.shape[2]), number
    if options.query_ends is not None:
        queries, batch = segments.segment(options.query_ends, number, q.shape[2]), 0
    if options.pages is not None:
        room = Span(options.pages.table.shape[1] * options.pages.size)
    elif options.key_ends is not None:
        room = segments.segment(options.key_ends, number, k.shape[2])
    keys = room
    if options.used_keys is not None:
        keys = room.first(segments.read_count(options.used_keys, number, room.length))
    elif options.query_ends is not None:  # What follows the last sequence is padding.
        keys = room.first(ct.where(number < options.query_ends.shape[0], room.length, 0))
    return Sequence(options, number, batch, queries, keys, room)


@dataclass(frozen=True)
class Head:
    """One head of queries, of a sequence."""

    sequence: Sequence
    number: Any
    q: ct.Array
    mask: ct.Array | None

    def times(self, factor: Any, scales: ct.Array | None) -> Any:
        """With this head's scale, if there are any. None stands for 1."""
        if scales is None:
            return factor
        index = self.number // (self.q.shape[1] // scales.shape[0])
        scale = ct.load(scales, index, ()).astype(accumulator(self.q.dtype))
        return scale if factor is None else factor * scale

    def scale(self) -> Any:
        """The slope of the scores by the products, where no cap flattens them."""
        options = self.sequence.options
        return self.times(options.scale.of(accumulator(self.q.dtype)), options.key_scales)

    def gain(self) -> Any:
        options = self.sequence.options
        gain = None if options.gain is None else options.gain.of(accumulator(self.q.dtype))
        return self.times(gain, options.value_scales)

    def scores(self, lists: TileLists | None, tile: Any, see_gradient: Any = None) -> Scores:
        """For a block with this `tile`. `see_gradient` is given that of each tile of the mask."""
        options, mask, dtype = self.sequence.options, self.mask, accumulator(self.q.dtype)
        head, dropout = (self.sequence.number, self.number), options.dropout
        slope = None if options.cap is None else options.cap[1].of(dtype)
        slope = self.times(slope, options.key_scales)
        key = None if dropout is None else dropout.key()

        def bent(scores: ct.Tile) -> Any:
            scores = scores if slope is None else scores * slope
            if options.cap is None:
                return scores
            # The quick form has 11 bits, which is as many as a 16-bit score would have.
            is_rough = self.q.dtype.bitwidth == 16
            return ct.tanh(scores, rounding_mode=ct.RoundingMode.APPROX if is_rough else None)

        def change(scores: ct.Tile, at: Place) -> Any:
            if mask is None:
                return bent(scores)
            i, rows = (at.i, at.queries) if options.mask_has_rows else (0, 1)
            given = at.turned(
                load_matrix(mask, (*broadcast_index(head, mask), i, at.j), rows, at.keys)
            )
            if mask.dtype == ct.bool_:
                return ct.where(given, bent(scores), -math.inf)
            # Otherwise this factor is left to the softmax, where it is free.
            factor = options.scale if options.cap is None else options.cap[0]
            return bent(scores) * factor.of(dtype) + given.astype(dtype)

        def pull_back(d_scores: ct.Tile, scores: ct.Tile, at: Place) -> Any:
            if see_gradient is not None:
                see_gradient(at.turned(d_scores), at)
            return d_scores if options.cap is None else d_scores * (1 - bent(scores) * bent(scores))

        def kept(at: Place) -> ct.Tile:
            return at.turned(dropout.kept(key, head, (at.i, at.j), (at.queries, at.keys)))  # type: ignore[union-attr]

        listed = None if lists is None else lists.row((*head, tile))
        band = self.sequence.band()
        return Scores(
            options.softmax, band, change, pull_back, None if dropout is None else kept, listed
        )
