"""The ops with which language models sample, route, quantise and learn, against eager torch."""

import copy
import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tilec
from tilec import ops
from tilec.graph.model import orders

long = pytest.mark.long
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DEVICES = ["interpreter", pytest.param("sim:sm_90", marks=long)]


def agree(compile_strictly, function, *args, device="interpreter", **limits):
    with tilec.device(device):
        found = compile_strictly(function)(*args)
    torch.testing.assert_close(found, function(*args), equal_nan=True, **limits)


def with_ties(*shape):
    x = (torch.randn(shape) * 4).round()
    x[..., 1:5] = torch.tensor([math.nan, -math.inf, -0.0, math.inf])
    return x


def ordered(x):
    return [
        *x.sort(stable=True), *x.sort(dim=0, stable=True), *x.sort(descending=True, stable=True),
        x.topk(3).values, x.topk(20, largest=False).values, (x > 0).argsort(stable=True),
        x.gather(1, x.topk(5).indices),
    ]  # fmt: skip


@pytest.mark.parametrize("device", DEVICES)
def test_sorting(compile_strictly, device):
    agree(compile_strictly, ordered, with_ties(3, 37), device=device)


@long
@pytest.mark.parametrize("length", [33, 64, 300])
def test_rows_that_take_several_merges(compile_strictly, monkeypatch, length):
    monkeypatch.setattr(orders, "LONGEST_RUN", 16)
    monkeypatch.setattr(orders, "MERGED_AT_ONCE", 4)
    agree(compile_strictly, ordered, with_ties(2, length))


@long
def test_long_rows_of_changing_lengths(compile_strictly):
    def function(x):
        return *x.sort(descending=True, stable=True), x.topk(50).values, x.long().topk(600).values

    compiled = compile_strictly(function, dynamic=True)
    for length in (700, 2500, 5001):
        x = (torch.randn(2, length) * 100).round()
        torch.testing.assert_close(compiled(x), function(x))


@long
@pytest.mark.parametrize("device", DEVICES)
def test_searching_and_counting(compile_strictly, device):
    def function(table, x):
        return [
            torch.searchsorted(table, x), torch.searchsorted(table[0], x, right=True),
            torch.bucketize(x.long(), table[1], out_int32=True), torch.searchsorted(table[0], 1.0),
            torch.histc(x, 7, -3, 4), torch.histc(x * 0.37, 5), torch.histc(x * 0, 4),
        ]  # fmt: skip

    table, x = ((torch.randn(2, n) * 4).round() for n in (21, 30))
    agree(compile_strictly, function, table.sort().values, x, device=device)


@long
@pytest.mark.parametrize("right", [False, True])
def test_searching_counts_nan_as_the_greatest(compile_strictly, right):
    def search(table, x):
        return torch.searchsorted(table, x, right=right)

    table, x = torch.tensor([-math.inf, 0, 0, 1, math.inf]), with_ties(9)
    agree(compile_strictly, search, table, x)
    # With NaN in the table, torch's answer depends on where its bisection happens to look.
    table[2:] = math.nan
    with tilec.device("interpreter"):
        found = compile_strictly(search)(table, x)
    wanted = np.searchsorted(table.numpy(), x.numpy(), "right" if right else "left")
    assert found.tolist() == wanted.tolist()


@pytest.mark.parametrize(("count", "replacement"), [(1, False), pytest.param(3, True, marks=long)])
def test_multinomial_follows_its_weights(compile_strictly, count, replacement):
    weights = torch.tensor([0, 1, 0, 6, 3.0, 0])
    compiled = compile_strictly(lambda x: torch.multinomial(x, count, replacement))
    drawn = compiled(weights.repeat(3000, 1)).flatten()
    shares = drawn.bincount(minlength=6) / len(drawn)
    assert (shares[weights == 0] == 0).all() and (shares - weights / 10).abs().max() < 0.03
    with pytest.raises(tilec.TileRuntimeError, match="not all zero"):
        compiled(torch.zeros(3000, 6))


@long
@pytest.mark.parametrize("device", DEVICES)
def test_casts_to_and_from_8_bit_floats(compile_strictly, device):
    def function(x):
        narrow = x.to(E4M3), x.to(E5M2), x.half().to(E5M2).T
        return [y.float() for y in narrow] + [narrow[0].to(E5M2).bfloat16()]

    edges = torch.tensor([0, 1e-3, 0.3, 448, 464, 465, 57344, 61439, 61440, math.inf, math.nan])
    agree(compile_strictly, function, torch.stack([edges, -edges]), device=device)


@long
@pytest.mark.parametrize("device", [*DEVICES, pytest.param("sim:sm_80", marks=long)])
def test_products_of_bytes(compile_strictly, device):
    def function(a, b, rows, columns, i, j):
        whole = torch._scaled_mm(a, b, rows[0, 0], columns[0, 0], out_dtype=torch.float32)
        by_row = torch._scaled_mm(a, b, rows, columns, out_dtype=torch.float32)
        return whole, by_row, torch._int_mm(i, j)

    floats = torch.randn(32, 64).to(E4M3), torch.randn(48, 64).to(E4M3).T
    integers = (torch.randint(-128, 128, s, dtype=torch.int8) for s in ((24, 64), (64, 40)))
    args = *floats, torch.rand(32, 1), torch.rand(1, 48), *integers
    agree(compile_strictly, function, *args, device=device, atol=2e-2, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_dequantising_joins_the_product(compile_strictly, device):
    def function(x, w8, w4, scales):
        nibbles = (w4[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15
        w = (nibbles.view(32, 2, 32).half() - 8) * scales
        return F.linear(x, w8.to(x.dtype)) * 2, F.linear(x, w.flatten(1))

    packed = torch.randint(2**31, (32, 8), dtype=torch.int32)
    args = (
        torch.randn(8, 64).half(),
        torch.randn(32, 64).to(E4M3),
        packed,
        torch.rand(32, 2, 1).half(),
    )
    agree(compile_strictly, function, *args, device=device, atol=5e-2, rtol=1e-2)
    (plan,) = compile_strictly.plans
    assert len(plan.kernels) == 2 and not plan.temporary_bytes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ends", [(8, 8, 48, 96), pytest.param((0, 3, 95, 96), marks=long)])
def test_a_grouped_product_and_its_gradients(compile_strictly, device, ends):
    def oracle(x, w, ends):
        return torch.cat(
            [part @ own for part, own in zip(x.tensor_split(ends[:-1].long()), w, strict=True)]
        )

    leaves = [
        torch.randn(s, dtype=torch.bfloat16, requires_grad=True) for s in ((96, 32), (4, 32, 16))
    ]
    compiled = compile_strictly(lambda x, w, ends: torch._grouped_mm(x, w, ends))
    ends, pull = torch.tensor(ends, dtype=torch.int32), torch.randn(96, 16).bfloat16()
    with tilec.device(device):
        found, wanted = (
            (y := f(*leaves, ends), *torch.autograd.grad(y, leaves, pull))
            for f in (compiled, oracle)
        )
    torch.testing.assert_close(found, wanted)


def by_groups(x, w, ends):
    """In float32, with zeros after the last group."""
    parts = x.float().tensor_split(ends.long())
    weights = *w.float(), torch.zeros(w.shape[1:])
    return torch.cat([part @ own for part, own in zip(parts, weights, strict=True)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=long)])
def test_the_epilogue_of_a_grouped_product_keeps_to_its_group(compile_strictly, device, dynamic):
    """It reads by row, in and out of order, and stores both a window and scattered elements."""

    def function(product, x, w, ends, by_row):
        y = product(x, w, ends).float() * by_row + by_row.flip(0) + torch.arange(len(x))[:, None]
        return y, y.view(-1, 2, 16).transpose(0, 1).contiguous() if len(x) % 2 == 0 else y

    compiled = compile_strictly(functools.partial(function, torch._grouped_mm), dynamic=dynamic)
    for rows, ends in ((70, (0, 3, 35, 35, 67)), (64, (16, 32, 32, 48, 64)), (1, (0, 0, 1, 1, 1))):
        x, w = (torch.randint(-3, 4, s).bfloat16() for s in ((rows, 16), (5, 16, 16)))
        args = x, w, torch.tensor(ends, dtype=torch.int32), torch.randn(rows, 1)
        with tilec.device(device):
            torch.testing.assert_close(compiled(*args), function(by_groups, *args))


@long
def test_no_assertion_slows_a_large_product(compile_strictly):
    """And the grouped one holds only one sum, so it does not spill."""

    def function(x, w, ends, table, tokens):
        return torch._grouped_mm(x, w, ends), x @ w[0] + table[tokens]

    x, w, table = (torch.empty(s).bfloat16() for s in ((4096, 512), (4, 512, 2048), (5000, 2048)))
    ends, tokens = torch.zeros(4, dtype=torch.int32), torch.zeros(4096, dtype=torch.long)
    with tilec.device("sim:sm_90"), mock.patch("tilec.runtime.launching.launch"):
        compile_strictly(function)(x, w, ends, table, tokens)
        (plan,) = compile_strictly.plans
        built = [x.compiled.assembly for x in plan.kernels if "wgmma" in x.compiled.ptx]
    assert [x.notes for x in built] == [[], []] and built[0].spill_bytes == 0


@long
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_an_optimiser_updates_its_lists_in_place(kind):
    torch.compiler.reset()
    twin, plans = copy.deepcopy(model := torch.nn.Linear(24, 40)), []
    optimisers = [
        kind(x.parameters(), lr=0.01, weight_decay=0.1, foreach=True) for x in (model, twin)
    ]

    def step(own, optimiser):
        torch.nn.utils.clip_grad_norm_(own.parameters(), 1, foreach=True)
        optimiser.step()

    compiled = torch.compile(
        step, backend="tilec", options={"fallback": False, "on_plan": plans.append}
    )
    for _ in range(3):
        x = torch.randn(8, 24)
        for own, optimiser, run in zip((model, twin), optimisers, (compiled, step), strict=True):
            optimiser.zero_grad()
            own(x).square().sum().backward()
            with tilec.device("interpreter"):
                run(own, optimiser)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert plans and all(plan.temporary_bytes < model.weight.nbytes for plan in plans)


@long
def test_an_operation_of_tilec_is_no_fallback(compile_strictly):
    x = torch.randn(4, 32)
    found = compile_strictly(lambda x: ops.softmax(x * 2) + 1)(x)
    torch.testing.assert_close(found, (x * 2).softmax(-1) + 1)


@long
def test_norms_of_a_list_in_another_dtype(compile_strictly):
    def function(*tensors):
        return torch._foreach_norm(tensors, 1, dtype=torch.float64)

    agree(compile_strictly, function, torch.randn(3, 4), torch.randn(5))
