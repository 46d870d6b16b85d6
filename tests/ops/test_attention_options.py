"""Masks, windows, caps, dropout, packed sequences and pages, against the plain formula."""

import itertools
import math
import random
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilec as ct
from tests.ops.extremes import outcome
from tests.ops.helpers import assert_close, long, noise
from tests.ops.test_attention import inputs
from tilec import ops
from tilec.ops import execute
from tilec.ops.attention import backward, problem
from tilec.ops.tiles import attention as tiles
from tilec.runtime import launching

f16, f32, f64 = torch.float16, torch.float32, torch.float64
SIMULATORS = [pytest.param(f"sim:sm_{sm}", marks=long) for sm in (80, 90)]


@pytest.fixture
def small_tiles(monkeypatch):
    """Short sequences have many tiles, and masks are searched for hidden ones."""
    state = {"ranges": 1}
    monkeypatch.setattr(tiles, "choose", lambda *_: tiles.Tiling((16, 16), **state))
    monkeypatch.setattr(backward, "fit_scores", lambda *_: (16, 16))
    monkeypatch.setattr(problem, "LEAST_LISTED_STEPS", 2)
    monkeypatch.setattr(execute, "plan_for", lambda call, only_first: call.plan(None, only_first))
    return state


def formula(q, k, v, attn_mask=None, *, causal=False, window_size=None, softcap=None, **more):
    """The result, with the log-sum-exp as one more feature."""
    k, v = (x * more.get(f"{name}_scale", 1) for name, x in (("k", k), ("v", v)))
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * more.get("scale", q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    used = more.get("seqused_k")
    length = k.shape[-2] if used is None else used[..., None, None, None]
    keys, shift = (
        torch.arange(k.shape[-2]),
        0 if causal is True and used is None else length - q.shape[-2],
    )
    ahead = keys - (torch.arange(q.shape[-2])[:, None] + shift)
    left, right = (math.inf if x in (None, -1) else x for x in window_size or (None, None))
    seen = (keys < length) & (ahead >= -left) & (ahead <= (0 if causal else right))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    scores = scores.masked_fill(~seen, -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    weights = scores.softmax(-1).masked_fill(is_blind, 0) * more.get("dropout", 1)
    return torch.cat([weights @ v, scores.logsumexp(-1, True).masked_fill(is_blind, -math.inf)], -1)


def with_lse(*arrays, **options):
    out, lse = ops.attention(*arrays, return_lse=True, **options)
    assert lse.dtype == torch.promote_types(out.dtype, f32)
    return torch.cat([out, lse[..., None].to(out.dtype)], -1)


def compare(ours, oracle, tensors):
    pairs = zip(
        outcome(ours, *tensors), outcome(oracle, *(x.double() for x in tensors)), strict=True
    )
    for (found, right), like in zip(pairs, (tensors[0], *tensors), strict=True):
        assert_close(found, right, like.dtype, slack=6)


def check(*tensors, **options):
    compare(partial(with_lse, **options), partial(formula, **options), tensors)


def chosen(*shape, seed=0):
    """With runs of hidden keys, of hidden queries, and single hidden scores."""
    coarse = noise(*shape[:-2], *(-(-n // 16) for n in shape[-2:]), seed=seed) > -0.3
    runs = coarse.repeat_interleave(16, -1).repeat_interleave(16, -2)[..., : shape[-2], : shape[-1]]
    return runs & (noise(*shape, seed=seed) > -1)


def draw(seed):
    pick = random.Random(seed).choice
    batch, queries, keys = pick([(), (2,), (2, 2)]), pick([1, 3, 16, 50]), pick([1, 32, 53])
    heads, key_heads = pick([(1, 1), (4, 2), (2, 1)])
    tensors = list(inputs(batch, heads, key_heads, queries, keys, 8, 4, f64))
    options = {
        "causal": pick([False, True, "lower_right"]),
        "window_size": pick([None, None, (0, 0), (5, None), (37, 2), (-1, 20), (10**12, 3)]),
        "softcap": pick([None, None, 1.5]),
        "scale": pick([0.3, 0.3, -0.7]),
        "deterministic": pick([False, True]),
    }
    if pick([False, False, True]):
        used = [pick([0, keys // 2, keys]) for _ in range(math.prod(batch))]
        options["seqused_k"] = torch.tensor(used).view(batch)
    if kind := pick([None, "bool", "added"]):
        shape = [pick([1, n, n]) for n in (*batch, heads, queries, keys)]
        mask = chosen(*shape[pick([0, -2]) :], seed=seed)
        if kind == "added":
            tensors.append(noise(*mask.shape, dtype=f64).masked_fill(~mask, -math.inf))
        else:
            options["attn_mask"] = mask
    return tensors, options, pick([1, 1, 3])


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=long) for n in range(1, 80))])
def test_options_combine(seed, small_tiles):
    tensors, options, small_tiles["ranges"] = draw(seed)
    with ct.device("interpreter"):
        check(*tensors, **options)


FORMS = {
    "padding": {"attn_mask": torch.arange(200) < 70, "causal": "lower_right"},
    "window": {"window_size": (40, 0), "softcap": 3.0, "deterministic": True},
    "used": {"seqused_k": torch.tensor([150], dtype=torch.int32), "causal": True},
}


@pytest.mark.parametrize("device", SIMULATORS)
@pytest.mark.parametrize("name", [*FORMS, "bias"])
def test_on_the_simulator(name, device, monkeypatch):
    monkeypatch.setattr(problem, "LEAST_LISTED_STEPS", 2)
    tensors = inputs((1,), 2, 1, 136, 200, 64, 64, f16)
    with ct.device(device):
        check(*tensors, *[noise(136, 200)] * (name == "bias"), **FORMS.get(name, {}))


def test_it_takes_torchs_arguments_in_torchs_order():
    tensors, mask = (
        inputs((2,), 2, 2, 12, 20, 16, 16, f32),
        chosen(2, 1, 1, 20) | (torch.arange(20) < 1),
    )
    with ct.device("interpreter"):
        for args in [(mask,), (None, 0.0, True)]:
            right = F.scaled_dot_product_attention(*(x.double() for x in tensors), *args)
            assert_close(ops.attention(*tensors, *args), right)


def test_the_lowest_finite_mask_leaves_a_hidden_row_uniform():
    q, k, v = inputs((), 1, 1, 4, 20, 16, 16, f32)
    mask = (
        torch.full((4, 20), torch.finfo(f32).min)
        .triu(1)
        .index_fill(0, torch.tensor(0), torch.finfo(f32).min)
    )
    with ct.device("interpreter"):
        assert_close(
            ops.attention(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask).double()
        )


@long
@pytest.mark.parametrize(
    ("options", "visited", "products"),
    [
        ({"deterministic": True}, 64, 9),
        ({"window_size": (16, 16)}, 22, 7),
        ({"attn_mask": torch.block_diag(*[torch.ones(32, 32)] * 4) > 0}, 16, 7),
    ],
    ids=["deterministic", "window", "mask"],
)
def test_only_the_products_that_are_needed_are_done(options, visited, products, small_tiles):
    """Of 64 tiles. Two products go forward, and each of the 8 tiles of deltas takes one."""

    def count(**options):
        with ct.device("sim:sm_80") as simulator:
            counts, launch = [], launching.launch

            def counting(*args, **_):
                launch(*args)
                counts.append(simulator.counters.count("mma.sync"))

            with mock.patch.object(launching, "launch", counting):
                outcome(
                    partial(ops.attention, **options),
                    *inputs((), 1, 1, 128, 128, 16, 16, f16),
                )
        return sum(counts)

    assert count(**options) * (64 * 7 + 8) == count() * (visited * products + 8)


def dropped(shape, p, seed, dtype=f64):
    """The factor of each weight. With the identity for v, the result is the matrix of weights."""
    *heads, queries, keys = shape
    q, k = (torch.zeros(*heads, n, 16, dtype=dtype) for n in (queries, keys))
    weights = ops.attention(
        q, k, torch.eye(keys, dtype=dtype).expand(*heads, -1, -1), None, p, seed=seed
    )
    return (weights != 0).double() / (1 - p)


@pytest.mark.parametrize("device", ["interpreter", *SIMULATORS])
@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=long)])
def test_dropout_is_the_same_in_both_directions_and_for_any_tile(device, deterministic):
    tensors = inputs((1,), 2, 1, 70, 40, 16, 16, f64 if device == "interpreter" else f16)
    with ct.device("interpreter"):
        factors = dropped((1, 2, 70, 40), 0.25, 7)
    with ct.device(device):
        ours = partial(with_lse, dropout_p=0.25, seed=7, deterministic=deterministic)
        compare(ours, partial(formula, dropout=factors), tensors)


def test_dropout_draws_independent_numbers_from_torchs_generator():
    with ct.device("interpreter"):
        draws = []
        for seed in (0, None, 0):
            if seed is not None:
                torch.manual_seed(seed)
            draws.append(dropped((2, 2, 64, 64), 0.3, None) != 0)
    kept = draws[0].double() - 0.7
    assert torch.equal(draws[0], draws[2]) and abs(kept.mean()) < 0.015
    shifts = [(1, 0), (1, 1), *itertools.product((1, 8, 9, 16), (2, 3))]
    for other in (draws[1].double() - 0.7, *(kept.roll(*x) for x in shifts)):
        assert abs((kept * other).mean() / kept.var()) < 0.04


@long
def test_dropout_under_jax_and_numpy():
    q, eye = np.zeros((32, 16), np.float32), np.eye(32, dtype=np.float32)
    with ct.device("interpreter"):
        attend = jax.jit(lambda q, seed: ops.attention(q, q, jnp.eye(32), None, 0.5, seed=seed))
        first, second = (attend(q, jax.random.key(n)) for n in range(2))
        assert 0.4 < (first != second).mean() < 0.6
        assert 0.4 < (ops.attention(q, q, eye, None, 0.5) == 0).mean() < 0.6
        assert not ops.attention(q, q, eye, None, 1.0).any()
        seeded = (
            ops.attention(x, x, y, None, 0.5, seed=2**40)
            for x, y in [(q, eye), map(jnp.array, (q, eye)), map(torch.tensor, (q, eye))]
        )
        assert len({np.asarray(x).tobytes() for x in seeded}) == 1
        with pytest.raises(ct.TileArgumentError, match="needs a seed"):
            attend(q, None)


def each_sequence(q, k, v, starts_q, starts_k, used=None, **options):
    spans = zip(itertools.pairwise(starts_q), itertools.pairwise(starts_k), strict=True)
    found = []
    for n, ((a, b), (c, d)) in enumerate(spans):
        own = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        found.append(formula(*own, seqused_k=torch.tensor(used[n] if used else d - c), **options))
    padding = F.pad(
        torch.zeros(q.shape[1], len(q) - starts_q[-1], v.shape[2]), (0, 1), value=-math.inf
    )
    return torch.cat([*found, padding], 1).transpose(0, 1)


def packed(*arrays, **options):
    out, lse = ops.varlen_attention(*arrays, return_lse=True, **options)
    return torch.cat([out, lse.T[..., None].to(out.dtype)], -1)


@pytest.mark.parametrize(
    ("ranges", "used", "options"),
    [
        (1, None, {"causal": True}),
        pytest.param(2, [3, 0, 0, 20], {"window_size": (9, 4), "deterministic": True}, marks=long),
    ],
)
def test_packed_sequences(small_tiles, ranges, used, options):
    """One has no queries and one no keys, and both arrays end in padding."""
    small_tiles["ranges"], starts = ranges, ([0, 33, 33, 40, 56], [0, 35, 38, 38, 70])
    tensors = [
        noise(*x, dtype=f64, seed=i) for i, x in enumerate([(60, 4, 8), (75, 2, 8), (75, 2, 4)])
    ]
    lengths = {"seqused_k": used and torch.tensor(used)}
    with ct.device("interpreter"):
        compare(
            lambda *x: packed(*x, *map(torch.tensor, starts), **lengths, **options),
            lambda *x: each_sequence(*x, *starts, used, **options),
            tensors,
        )


@pytest.mark.parametrize("device", SIMULATORS)
def test_packed_sequences_on_the_simulator(device):
    starts, tensors = [0, 150, 157, 290], list(noise(3, 300, 1, 64))
    with ct.device(device):
        compare(
            lambda *x: packed(*x, torch.tensor(starts).int(), causal=True),
            lambda *x: each_sequence(*x, starts, starts, causal=True),
            tensors,
        )


def paged(size, dtype, features=16):
    """Two sequences share a page. All that is not in use holds NaN, or is no page."""
    used, table = (
        torch.tensor([2 * size + 3, size + 1, 0]),
        torch.tensor([[4, 0, 2], [4, 3, -1], [9, 9, 9]]),
    )
    k, v = noise(2, 5, 2, size, features, dtype=dtype)
    for x in (k, v):
        x[1], x[2, :, 3:], x[3, :, 1:] = math.nan, math.nan, math.nan
    return k, v, {"seqused_k": used.int(), "block_table": table.int()}


def unpaged(x, table):
    return x.nan_to_num()[table.clamp(0, 4)].transpose(1, 2).flatten(2, 3)


@pytest.mark.parametrize(
    ("size", "device"),
    [
        (5, "interpreter"),
        *(pytest.param(n, f"sim:sm_{sm}", marks=long) for n in (16, 128) for sm in (80, 90)),
    ],
)
def test_a_paged_cache(size, device):
    dtype, features = (f64, 8) if device == "interpreter" else (f16, 64)
    k, v, pages = paged(size, dtype, features)
    q, table = noise(3, 4, 2, features, dtype=dtype), pages["block_table"]

    def oracle(q, k, v):
        return formula(
            q, unpaged(k, table), unpaged(v, table), causal=True, seqused_k=pages["seqused_k"]
        )

    with ct.device(device):
        compare(partial(with_lse, causal=True, **pages), oracle, (q, k, v))


@long
def test_the_queries_of_a_paged_cache_of_8_bits_have_a_gradient():
    k, v, pages = paged(5, torch.float8_e4m3fn)
    whole = [unpaged(x.double(), pages["block_table"]) for x in (k, v)]
    with ct.device("interpreter"):
        compare(
            lambda q: with_lse(q, k, v, **pages),
            lambda q: formula(q, *whole, seqused_k=pages["seqused_k"]),
            [noise(3, 4, 2, 16)],
        )


@long
def test_a_deterministic_gradient_of_shared_pages_repeats():
    q, cache = noise(24, 1, 1, 16, dtype=f32), noise(1, 1, 16, 16, dtype=f32)
    pages = {"seqused_k": torch.full((24,), 16), "block_table": torch.zeros(24, 1).int()}
    found = []
    for seed in (1, 2):
        with ct.device("sim:sm_80", seed=seed):
            attend = partial(ops.attention, q, v=cache, deterministic=True, **pages)
            found.append(outcome(attend, cache)[1])
    assert torch.equal(*found)


@long
def test_packed_queries_with_a_paged_cache(small_tiles):
    k, v, pages = paged(16, f64)
    starts, table, used = [0, 20, 21, 23], pages["block_table"], pages["seqused_k"].tolist()

    def oracle(q, *cache):
        k, v = (unpaged(x.transpose(1, 2), table).transpose(1, 2).flatten(0, 1) for x in cache)
        return each_sequence(q, k, v, starts, [0, 48, 96, 144], used, causal=True)

    tensors = noise(25, 4, 16, dtype=f64), k.transpose(1, 2), v.transpose(1, 2)
    with ct.device("interpreter"):
        compare(lambda *x: packed(*x, torch.tensor(starts), causal=True, **pages), oracle, tensors)


@pytest.mark.parametrize("device", ["interpreter", *SIMULATORS])
def test_keys_and_values_of_8_bits(device):
    q, k, v = inputs((1,), 4, 2, 3, 70, 32, 32, f16)
    k, v, scales = k.to(torch.float8_e4m3fn), v.to(torch.float8_e5m2), torch.tensor([0.5, 2.0])
    with ct.device(device):
        compare(
            lambda q: with_lse(q, k, v, k_scale=scales, v_scale=0.25),
            lambda q: formula(
                q, k.double(), v.double(), k_scale=scales[:, None, None], v_scale=0.25
            ),
            [q],
        )
        found = ops.attention(q, k, v, k_scale=3.0, v_scale=scales[:1])
    assert_close(found, formula(q.double(), k.double() * 3, v.double() / 2)[..., :-1], slack=2)


@pytest.mark.parametrize("device", ["interpreter", *SIMULATORS])
def test_a_latent_cache(device):
    q, cache = noise(1, 16, 1, 576), noise(1, 1, 40, 576)
    with ct.device(device):
        compare(
            lambda q, x: with_lse(q, x, x[..., :512]),
            lambda q, x: formula(q, x, x[..., :512]),
            (q, cache),
        )


@long
def test_a_new_scale_cap_or_window_needs_no_new_code():
    arrays, found = noise(3, 1, 1, 40, 16), set()
    for n in (1, 2):
        options = {"scale": 0.1 * n, "softcap": 30.0 * n, "window": (5 * n, 0), "causal": False}
        (launch,) = (
            execute.call_for(ops.gradients.plan_attention, arrays, **options).plan().launches
        )
        found.add(ct.compile(launch.kernel, launch.args, "sm_80").ptx)
    assert len(found) == 1
