"""A wrong mask, window, page, length, offset, class or scale gets an error that names it.

All of it runs on the simulator, which reports races and any access outside an array.
"""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import tilec as ct
from tests.ops.extremes import outcome
from tests.ops.helpers import assert_close, long, noise
from tests.ops.test_attention_options import formula
from tilec import ops
from tilec.ops import execute, lengths

Q, K, V = noise(3, 2, 2, 4, 16)
POOL, TOKENS = noise(3, 2, 4, 16), noise(3, 9, 2, 16)  # 3 pages of 4 keys, and 9 tokens.
A, B, BYTES, LOGITS = noise(4, 192), noise(192, 6), noise(192, 6).to(torch.int8), noise(2, 8)
ROWS, EXPERTS = noise(9, 16), noise(2, 16, 16)
STARTS, USED, TABLE = tensor([0, 4, 9]), tensor([5, 2]), tensor([[2, 0], [1, 1]])

attend = partial(ops.attention, q=Q, k=K, v=V)
paged = partial(attend, k=POOL, v=POOL, seqused_k=USED, block_table=TABLE)
packed = partial(ops.varlen_attention, q=TOKENS[0], k=TOKENS[1], v=TOKENS[2], cu_seq_q=STARTS)
packed_pages = partial(
    packed, k=POOL.swapaxes(1, 2), v=POOL.swapaxes(1, 2), seqused_k=USED, block_table=TABLE
)
product = partial(ops.matmul, a=A, b=B)
grouped = partial(ops.grouped_matmul, a=ROWS, b=EXPERTS, offs=STARTS[1:])
grouped_sums = partial(grouped, a=ROWS.T, b=ROWS)
loss = partial(ops.cross_entropy, input=LOGITS, target=tensor([1, 2]))

WRONG_ARGUMENTS = [
    (attend, {"attn_mask": noise(3, 4)}, r"attn_mask from \(3, 4\) to \(2, 2, 4, 4\)"),
    (attend, {"attn_mask": noise(1, 1, 1, 4, 4)}, "cannot broadcast attn_mask"),
    (attend, {"attn_mask": noise(4, 4).int()}, "attn_mask is int32"),
    (attend, {"attn_mask": [True]}, "not a value of type list"),
    (paged, {"attn_mask": noise(4, 4)}, r"to \(2, 2, 4, 8\)"),
    (attend, {"dropout_p": 1.5}, "from 0 to 1"),
    (attend, {"dropout_p": 0.5, "seed": noise(1)}, "seed is float16"),
    (attend, {"dropout_p": 0.5, "seed": USED}, "32 or 64 bits"),
    (attend, {"dropout_p": 0.5, "seed": -1}, "seed must be at least 0"),
    (attend, {"window_size": 3}, "must be a pair"),
    (attend, {"window_size": (-2, 0)}, "at least -1"),
    (attend, {"window_size": (1.5, 0)}, "must be an integer"),
    (attend, {"softcap": 0}, "softcap must be None or from"),
    (attend, {"softcap": 1e300}, "softcap must be None or from"),
    (attend, {"causal": "upper"}, "'lower_right', not 'upper'"),
    (attend, {"scale": math.nan}, "scale must be a finite number"),
    (attend, {"v_scale": math.inf}, "v_scale must be a finite number"),
    (attend, {"k_scale": noise(3)}, r"k_scale of shape \(2,\)"),
    (attend, {"k_scale": USED}, "k_scale is int64"),
    (attend, {"seqused_k": tensor([1])}, r"seqused_k of shape \(2,\)"),
    (attend, {"seqused_k": USED.short()}, "seqused_k is int16"),
    (attend, {"seqused_k": USED}, "seqused_k is 5 for sequence 0, which has room for 4 keys"),
    (paged, {"seqused_k": None}, "needs seqused_k"),
    (paged, {"block_table": TABLE[:1]}, r"shape \(2, pages of each\)"),
    (paged, {"block_table": TABLE[0]}, r"shape \(2, pages of each\)"),
    (paged, {"block_table": TABLE.float()}, "block_table is float32"),
    (paged, {"block_table": TABLE[:, :1].expand(2, 2**29)}, f"keys, not {2**31}"),
    (paged, {"block_table": TABLE + 1}, r"block_table\[0, 0\] is 3, but the cache has 3 pages"),
    (paged, {"k": POOL[:, :, :0], "v": POOL[:, :, :0]}, "pages that hold at least one key"),
    (packed, {"cu_seq_q": None}, "needs cu_seq_q"),
    (packed, {"cu_seq_q": STARTS[:0]}, r"shape \(sequences \+ 1,\), not \(0,\)"),
    (packed, {"cu_seq_q": STARTS[None]}, r"shape \(sequences \+ 1,\), not \(1, 3\)"),
    (packed, {"cu_seq_q": STARTS.float()}, "cu_seq_q is float32"),
    (packed, {"cu_seq_q": STARTS[1:]}, "begin with 0, not 4"),
    (packed, {"cu_seq_q": tensor([0, 5, 4])}, r"cu_seq_q\[2\] is 4 after 5"),
    (packed, {"cu_seq_k": STARTS[:2]}, r"cu_seq_k of shape \(3,\)"),
    (packed, {"k": TOKENS[1, 1:], "v": TOKENS[2, 1:]}, "cu_seq_k, or else as many keys"),
    (packed_pages, {"cu_seq_k": STARTS}, "not both"),
    (product, {"bias": noise(4)}, r"bias from \(4,\) to \(4, 6\)"),
    (product, {"out_dtype": torch.int32}, "must be a float"),
    (product, {"out_dtype": "wide"}, "dtype wide"),
    (product, {"scale_a": math.nan}, "scale_a must be a finite number"),
    (product, {"scale_a": noise(192)}, "a vector scales the rows of a"),
    (product, {"scale_b": noise(2, 6)}, "block_size: 96 or 128"),
    (product, {"scale_b": noise(5, 6)}, r"\(192, 6\) into blocks for a scale_b of \(5, 6\)"),
    (product, {"scale_b": noise(0, 6)}, "cannot cut"),
    (product, {"scale_b": noise(2, 1, 6)}, "cannot cut"),
    (product, {"scale_b": noise(2, 6), "block_size": 2**64}, "cannot cut"),
    (product, {"scale_b": BYTES}, "scale_b is int8"),
    (product, {"a": A.expand(2, 4, 192), "scale_a": noise(2, 4)}, r"scale_a\[..., None\]"),
    (product, {"a": A.expand(2, 4, 192), "scale_a": noise(2, 1)}, "as many axes"),
    (product, {"b": B.expand(3, 192, 6), "scale_b": noise(3, 6)}, r"scale_b\[..., None, :\]"),
    (product, {"block_size": 0}, "at least 1"),
    (product, {"zero_point": 3}, "integer weights for a zero_point"),
    (product, {"b": BYTES, "zero_point": 2**31}, "from -128 to 255"),
    (product, {"weight_bits": 4}, "weights of 4 bits, but a is float16 and b is float16"),
    (product, {"b": BYTES, "weight_bits": 3}, "4 or 8, not 3"),
    (product, {"b": BYTES, "weight_bits": 4}, "96 rows of int8 for 192"),
    (product, {"a": BYTES.T, "b": BYTES, "scale_b": noise(12, 6)}, "multiple of 32, not 16"),
    (product, {"a": BYTES.T}, "a is int8 and b is float16"),
    (grouped, {"offs": None}, "needs offs"),
    (grouped, {"offs": STARTS}, r"b is \(2, 16, 16\) and offs is \(3,\)"),
    (grouped, {"offs": USED.float()}, "offs is float32"),
    (grouped, {"offs": USED}, r"offs\[1\] is 2 after 5"),
    (grouped, {"scale_b": noise(4, 16)}, r"scale_b from \(4, 16\) to \(2, 16\)"),
    (grouped, {"scale_a": noise(2, 1)}, "cannot span several rows"),
    (grouped_sums, {"bias": noise(16)}, "take no bias"),
    (loss, {"target": tensor([1, 8])}, "8 classes.*a target is 8"),
    (loss, {"target": tensor([1])}, r"target of shape \(2,\), not \(1,\)"),
    (loss, {"target": LOGITS}, "target is float16"),
    (loss, {"input": noise(2, 0)}, "at least one class"),
    (loss, {"weight": noise(7)}, r"weight of shape \(8,\)"),
    (loss, {"ignore_index": 2**63}, "ignore_index must be at most"),
    (loss, {"reduction": "max"}, "one of mean, sum, none"),
    (loss, {"label_smoothing": 2}, "from 0 to 1"),
]


@pytest.mark.parametrize(
    ("call", "changes", "message"), WRONG_ARGUMENTS, ids=[x[2] for x in WRONG_ARGUMENTS]
)
def test_a_wrong_argument_is_refused_with_its_value(call, changes, message):
    with pytest.raises(ct.TileArgumentError, match=message):
        call(**changes)


# The call, the keyword, its right values, and for some of their places the least and most allowed.
STEERING = {
    "lengths": (attend, "seqused_k", tensor([3, 2]), {0: (0, 4), 1: (0, 4)}),
    "paged lengths": (paged, "seqused_k", USED, {0: (0, 8), 1: (0, 8)}),
    "packed lengths": (packed, "seqused_k", tensor([3, 2]), {0: (0, 4), 1: (0, 5)}),
    "pages": (paged, "block_table", TABLE, {(0, 1): (0, 2), (1, 0): (0, 2)}),
    "packed pages": (packed_pages, "block_table", TABLE, {(0, 0): (0, 2)}),
    "queries": (packed, "cu_seq_q", STARTS, {0: (0, 0), 1: (0, 9), 2: (4, 9)}),
    "keys": (packed, "cu_seq_k", STARTS, {0: (0, 0), 1: (0, 9), 2: (4, 9)}),
    "groups": (grouped, "offs", STARTS[1:], {0: (0, 9), 1: (4, 9)}),
    "groups along k": (grouped_sums, "offs", STARTS[1:], {0: (0, 9), 1: (4, 9)}),
    "classes": (loss, "target", tensor([1, 2]), {0: (0, 7), 1: (0, 7)}),
}


def changed(values, place, value, dtype):
    found = values.to(dtype, copy=True)
    found[place] = value
    return found


def wrong_calls(name, dtype):
    """Just out of range, at the dtype's limits, and right in the low 32 bits alone."""
    call, keyword, values, places = STEERING[name]
    limits = torch.iinfo(dtype)
    for place, (least, most) in places.items():
        wrapping = [least + 2**32, least - 2**32] if dtype == torch.int64 else []
        for value in least - 1, most + 1, limits.min, limits.max, *wrapping:
            yield partial(call, **{keyword: changed(values, place, value, dtype)})


@pytest.fixture
def unseen(monkeypatch):
    """As on a GPU, the host reads no array."""
    monkeypatch.setattr(execute, "_is_on_host", lambda _: False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("name", STEERING)
def test_a_wrong_value_on_the_host_is_refused(name, dtype):
    for call in wrong_calls(name, dtype):
        with pytest.raises(ct.TileArgumentError, match=STEERING[name][1]):
            call()


@pytest.mark.parametrize("dtype", [pytest.param(torch.int32, marks=long), torch.int64], ids=str)
@pytest.mark.parametrize("name", STEERING)
def test_a_wrong_value_on_the_device_fails_an_assertion(name, dtype, unseen):
    for call in wrong_calls(name, dtype):
        with pytest.raises(ct.TileRuntimeError, match=f"{STEERING[name][1]} (must|names|is)"):
            call()


@long
@pytest.mark.parametrize("name", ["lengths", "pages", "keys"])
def test_so_it_does_where_blocks_share_out_the_keys(name, unseen, in_ranges):
    test_a_wrong_value_on_the_device_fails_an_assertion(name, torch.int64, unseen)
    assert_close(paged(), from_pages(), slack=2)


@long
def test_every_tile_of_a_large_array_is_checked(unseen):
    starts, pages = torch.zeros(3000, dtype=torch.int32), torch.zeros(2, 3000, dtype=torch.int32)
    for place in 1023, 1024, 1025, 2998:
        with pytest.raises(ct.TileRuntimeError, match="cu_seq_q must rise"):
            packed(cu_seq_q=changed(starts, place, 1, torch.int32))
        with pytest.raises(ct.TileRuntimeError, match="block_table names"):
            table = changed(pages, (1, place), 3, torch.int32)
            paged(block_table=table, seqused_k=tensor([0, 4 * place + 1]))


@long
def test_jax_arrays_are_checked_whether_traced_or_not():
    call = partial(ops.grouped_matmul, jnp.ones((9, 16)), jnp.ones((2, 16, 16)))
    with pytest.raises(ct.TileArgumentError, match="is 2 after 5"):
        call(jnp.array([5, 2]))
    with pytest.raises(Exception, match="offs must rise"):
        jax.jit(call)(jnp.array([5, 2])).block_until_ready()


@long
@pytest.mark.parametrize("name", ["paged lengths", "pages", "queries", "keys", "groups"])
def test_even_unchecked_values_stay_inside_the_arrays(name, unseen, monkeypatch):
    """A caller may change them between the two directions. Segments that overlap do race."""
    monkeypatch.setattr(lengths, "launch", lambda *_: None)
    monkeypatch.setattr(execute, "plan_for", cache(execute.plan_for.__wrapped__))
    with ct.device("sim:sm_80", check=False):
        for call in wrong_calls(name, torch.int64):
            first = "a" if "a" in call.keywords else "q"
            outcome(lambda x, call=call, first=first: call(**{first: x}), call.keywords[first])


@long
@pytest.mark.parametrize("name", STEERING)
def test_the_limits_themselves_are_allowed(name):
    call, keyword, values, places = STEERING[name]
    with ct.device("sim:sm_80"):
        for place, limits in places.items():
            for value in limits:
                assert (
                    call(**{keyword: changed(values, place, value, torch.int64)}).isfinite().all()
                )


def heads(**options):
    return formula(Q.double(), K.double(), V.double(), **options)[..., :-1]


def from_pages():
    cache = POOL[TABLE].transpose(1, 2).flatten(2, 3).double()
    return formula(Q.double(), cache, cache, seqused_k=USED)[..., :-1]


ODD_MASK = tensor([0, math.nan, math.inf, -math.inf])[:, None].expand(4, 4)
ODD_SCALES, SIGNS = tensor([[0.0], [math.nan], [-1e-3], [math.inf]]), tensor([0.0, -2.0])
EXTREMES = {
    "widest window": (partial(attend, window_size=(2**31 - 1, 2**63)), heads),
    "highest cap": (partial(attend, softcap=1e16), heads),
    "lowest cap": (partial(attend, softcap=1e-16), partial(heads, scale=0)),
    "mask that is not finite": (
        partial(attend, attn_mask=ODD_MASK),
        partial(heads, attn_mask=ODD_MASK),
    ),
    "zero and negative key scales": (
        partial(attend, k_scale=SIGNS),
        partial(heads, k_scale=SIGNS[:, None, None]),
    ),
    "unused page": (
        partial(paged, block_table=changed(TABLE, (1, 1), -(2**63), torch.int64)),
        from_pages,
    ),
    "scales that are not finite": (
        partial(product, scale_a=ODD_SCALES),
        lambda: A.double() @ B.double() * ODD_SCALES,
    ),
    "lowest ignore_index": (
        partial(loss, target=tensor([1, -(2**63)]), ignore_index=-(2**63)),
        lambda: F.cross_entropy(LOGITS[:1].double(), tensor([1])),
    ),
}


@long
@pytest.mark.parametrize("name", EXTREMES)
def test_an_extreme_but_legal_input_gives_the_right_result(name):
    call, oracle = EXTREMES[name]
    assert_close(call(), oracle(), slack=2)
