"""The arrays of a call to attention, and the checks that they agree."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tilec.ir import dtypes
from tilec.ops import checks
from tilec.ops.kernels.running_softmax import LONGEST_HEAD
from tilec.ops.plan import Builder
from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref

SEEDS = dtypes.int64, dtypes.uint64, dtypes.int32, dtypes.uint32
MOST_PAGED_KEYS = 2**30  # Of one sequence.


class Inputs(NamedTuple):
    """As the user gave them."""

    q: Ref
    k: Ref
    v: Ref
    attn_mask: Ref | None = None
    seed: Ref | None = None
    k_scale: Ref | None = None
    v_scale: Ref | None = None
    seqused_k: Ref | None = None
    block_table: Ref | None = None
    cu_seq_q: Ref | None = None
    cu_seq_k: Ref | None = None

    @property
    def name(self) -> str:
        return "varlen_attention" if self.cu_seq_q else "attention"

    def heads_first(self, x: Ref) -> Ref:
        """As (..., heads, length, features)."""
        return x.move(-2, -3) if self.cu_seq_q else x


def check(builder: Builder, given: Inputs) -> None:
    name, (q, k, v) = given.name, given[:3]
    unquantised = {
        label: x for label, x in (("k", k), ("v", v)) if not (x and x.dtype in checks.FLOAT8)
    }
    checks.one_dtype(name, checks.FLOATS, q=q, **unquantised)
    if need := _missing_rank(given) or _missing_extent(given, *map(given.heads_first, (q, k, v))):
        raise TileArgumentError(
            f"{name} needs {need}, but q is {q.shape}, k is {k.shape} and v is {v.shape}"
        )
    q, k, v = map(given.heads_first, (q, k, v))
    for label, scale, x in (("k_scale", given.k_scale, k), ("v_scale", given.v_scale, v)):
        if scale:
            checks.one_dtype(name, checks.FLOATS, **{label: scale})
            if scale.size != 1:
                checks.same_shape(name, f"one {label}, or a {label}", scale, (1, *x.shape)[-3:-2])
    if seed := given.seed:
        checks.one_dtype(name, SEEDS, seed=seed)
        if seed.nbytes not in (4, 8):
            raise TileArgumentError(f"a seed has 32 or 64 bits, not {seed.shape} of {seed.dtype}")
    keys = _check_sequences(builder, given, q, k)
    if mask := given.attn_mask:
        checks.one_dtype(name, (dtypes.bool_, *checks.FLOATS), attn_mask=mask)
        checks.broadcasts(name, "attn_mask", mask, (*q.shape[:-1], keys))


def _missing_rank(given: Inputs) -> str | None:
    q, k, v = given[:3]
    if given.cu_seq_q and given.block_table:
        fits = (q.ndim, k.ndim, v.ndim) == (3, 4, 4)
        need = "q as (queries, heads, features), and a cache as (pages, keys, heads, features)"
    elif given.cu_seq_q:
        fits, need = q.ndim == k.ndim == v.ndim == 3, "arrays shaped (tokens, heads, features)"
    elif given.block_table:
        fits = q.ndim == k.ndim == v.ndim == 4
        need = (
            "q as (batch, heads, queries, features), and a cache as (pages, heads, keys, features)"
        )
    else:
        fits = 2 <= q.ndim == k.ndim == v.ndim
        need = "arrays of one rank, shaped (..., heads, length, features)"
    return None if fits else need


def _missing_extent(given: Inputs, q: Ref, k: Ref, v: Ref) -> str | None:
    if q.shape[:-3] != k.shape[:-3] and not given.block_table:
        return "the same batch in q and k"
    if k.shape[:-3] != v.shape[:-3] or k.shape[-2] != v.shape[-2]:
        return "the same batch and length in k and v"
    if q.shape[-1] != k.shape[-1]:
        return "the same features in q and k"
    if q.ndim > 2 and any(math.gcd(q.shape[-3], x.shape[-3]) != x.shape[-3] for x in (k, v)):
        return "the heads of q to be a multiple of those of k and of v"
    if max(q.shape[-1], v.shape[-1]) > LONGEST_HEAD:
        return f"at most {LONGEST_HEAD} features in a head"
    if given.block_table and not k.shape[-2]:
        return "pages that hold at least one key"
    if given.cu_seq_q and not (given.cu_seq_k or given.block_table) and q.shape[1] != k.shape[1]:
        return "cu_seq_k, or else as many keys as queries"
    return None


def _check_sequences(builder: Builder, given: Inputs, q: Ref, k: Ref) -> int:
    """Gives the most keys that a sequence can have."""
    name, batch, keys = given.name, q.shape[:-3], k.shape[-2]
    for label in ("seqused_k", "block_table", "cu_seq_q", "cu_seq_k"):
        if array := getattr(given, label):
            checks.one_dtype(name, checks.INDICES, **{label: array})
    if starts := given.cu_seq_q:
        if starts.ndim != 1 or not starts.size:
            raise TileArgumentError(
                f"{name} needs cu_seq_q of shape (sequences + 1,), not {starts.shape}"
            )
        batch = (starts.size - 1,)
        builder.require(functools.partial(_check_starts, "cu_seq_q", q.shape[-2]), starts)
    if given.cu_seq_k:
        if given.block_table:
            raise TileArgumentError(f"{name} takes block_table or cu_seq_k, but not both")
        checks.same_shape(name, "cu_seq_k", given.cu_seq_k, (batch[0] + 1,))
        builder.require(functools.partial(_check_starts, "cu_seq_k", keys), given.cu_seq_k)
    if table := given.block_table:
        if not given.seqused_k:
            raise TileArgumentError(f"{name} needs seqused_k with block_table, to know the lengths")
        if table.ndim != 2 or table.shape[:1] != batch:
            raise TileArgumentError(
                f"{name} needs block_table of shape ({batch[0]}, pages of each), not {table.shape}"
            )
        if (keys := keys * table.shape[1]) > MOST_PAGED_KEYS:
            raise TileArgumentError(
                f"a sequence's pages hold at most {MOST_PAGED_KEYS} keys, not {keys}"
            )
    if given.seqused_k:
        checks.same_shape(name, "seqused_k", given.seqused_k, batch)
        packed = None if table else given.cu_seq_k or given.cu_seq_q
        builder.require(functools.partial(_check_used, keys), given.seqused_k, packed)
    if table:
        builder.require(
            functools.partial(_check_pages, k.shape[0], k.shape[2]), table, given.seqused_k
        )
    return keys


def _check_starts(name: str, rows: int, starts: np.ndarray) -> None:
    if starts[0]:
        raise TileArgumentError(f"{name} must begin with 0, not {starts[0]}")
    checks.rising(name, rows, starts)


def _check_used(keys: int, used: np.ndarray, starts: np.ndarray | None) -> None:
    used, room = np.broadcast_arrays(used.ravel(), keys if starts is None else np.diff(starts))
    for i in np.flatnonzero((used < 0) | (used > room)):
        raise TileArgumentError(
            f"sequence {i} has room for {room[i]} keys, but seqused_k is {used[i]}"
        )


def _check_pages(pages: int, size: int, table: np.ndarray, used: np.ndarray) -> None:
    """Entries past a sequence's last page may hold anything."""
    is_read = np.arange(table.shape[1]) * size < used[:, None]
    for i, j in np.argwhere(is_read & ((table < 0) | (table >= pages))):
        raise TileArgumentError(
            f"the cache has {pages} pages, but block_table[{i}, {j}] is {table[i, j]}"
        )
