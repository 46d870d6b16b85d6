"""The arrays of a call to attention, and the checks that they agree."""

import math
from typing import NamedTuple

from tilec.ir import dtypes
from tilec.ops import checks, lengths
from tilec.ops.kernels.lengths import Checks, Offsets, PageTable, UsedKeys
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

    @property
    def most_keys(self) -> int:
        """That a sequence can have."""
        length = self.heads_first(self.k).shape[-2]
        return length * self.block_table.shape[1] if self.block_table else length

    def heads_first(self, x: Ref) -> Ref:
        """As (..., heads, length, features)."""
        return x.move(-2, -3) if self.cu_seq_q else x


def check(builder: Builder, given: Inputs) -> Checks | None:
    """Gives the checks that are left to the device."""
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
    on_device = _check_sequences(builder, given, q, k)
    if mask := given.attn_mask:
        checks.one_dtype(name, (dtypes.bool_, *checks.FLOATS), attn_mask=mask)
        checks.broadcasts(name, "attn_mask", mask, (*q.shape[:-1], given.most_keys))
    return on_device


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


def _check_sequences(builder: Builder, given: Inputs, q: Ref, k: Ref) -> Checks | None:
    name, used, table = given.name, given.seqused_k, given.block_table
    for label in ("seqused_k", "block_table", "cu_seq_q", "cu_seq_k"):
        if array := getattr(given, label):
            checks.one_dtype(name, checks.INDICES, **{label: array})
    batch, of_queries, of_keys = q.shape[:-3], None, None
    if starts := given.cu_seq_q:
        if starts.ndim != 1 or not starts.size:
            raise TileArgumentError(
                f"{name} needs cu_seq_q of shape (sequences + 1,), not {starts.shape}"
            )
        batch = (starts.size - 1,)
        of_queries = Offsets("cu_seq_q", starts, q.shape[-2], has_zero=True)
        of_keys = None if table else of_queries
    if given.cu_seq_k:
        if table:
            raise TileArgumentError(f"{name} takes block_table or cu_seq_k, but not both")
        checks.same_shape(name, "cu_seq_k", given.cu_seq_k, (batch[0] + 1,))
        of_keys = Offsets("cu_seq_k", given.cu_seq_k, k.shape[-2], has_zero=True)
    if table:
        _check_table(given, table, batch[0])
    if used:
        checks.same_shape(name, "seqused_k", used, batch)
    if not (used or of_queries):
        return None
    counts = UsedKeys(used, given.most_keys) if used else None
    pages = PageTable(table, k.shape[0], k.shape[2]) if table else None
    return lengths.require(builder, math.prod(batch), of_queries, of_keys, counts, pages)


def _check_table(given: Inputs, table: Ref, sequences: int) -> None:
    if not given.seqused_k:
        raise TileArgumentError(f"{given.name} needs seqused_k with block_table, for the lengths")
    if table.ndim != 2 or table.shape[0] != sequences:
        raise TileArgumentError(
            f"{given.name} needs block_table of shape ({sequences}, pages of each), "
            f"not {table.shape}"
        )
    if given.most_keys > MOST_PAGED_KEYS:
        raise TileArgumentError(
            f"block_table may give a sequence {MOST_PAGED_KEYS} keys, not {given.most_keys}"
        )
