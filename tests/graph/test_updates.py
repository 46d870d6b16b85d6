"""A write in place stays in place, and moves only what it changes."""

import copy
import itertools

import pytest
import torch

AT = torch.tensor([5, 2])


def stacked(cache, new):
    cache[1, :, AT] = new
    cache[0, :, 7:9] = new
    return cache[1, :, :8].sum()


def flattened(cache, new):
    cache.view(-1, 16)[AT] = new[0]
    return new * 2


def swapped(cache, new):
    """The old rows are needed by a kernel that runs after the write."""
    old = cache[0, :, 3:5].clone()
    cache[0, :, 3:5] = new
    return (cache[0, 0, :16] @ new[0].T).sum() + old


FEW_ROWS = {
    "index_copy_": lambda cache, new: cache[0].index_copy_(1, AT, new).shape,
    "index_add_": lambda cache, new: cache[1].index_add_(1, AT, new).shape,
    "a slice": lambda cache, new: cache[:, :, 9:11].add_(new).shape,
    "a row from another": lambda cache, new: cache[:, :, 1].copy_(cache[:, :, 0] * 2).shape,
    **{function.__name__: function for function in (stacked, flattened, swapped)},
}
QUICK = "stacked", "swapped"


def moved(plans):
    return sum(kernel.bytes_moved for plan in plans for kernel in plan.kernels)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.long) for x in FEW_ROWS]
)
def test_writing_a_few_rows_does_not_copy_the_cache(compile_strictly, name):
    cache, new = torch.randn(2, 2, 512, 16), torch.randn(2, 2, 16)
    twin, function = cache.clone(), FEW_ROWS[name]
    found = (compiled := compile_strictly(function))(cache, new)
    torch.testing.assert_close((found, cache), (function(twin, new), twin))
    assert moved(compile_strictly.plans) < cache.nbytes / 16
    with torch.profiler.profile() as profile:
        compiled(cache, new)
    assert "aten::copy_" not in [event.key for event in profile.key_averages()]


PARTS = {
    "a slice": lambda x: x[x.shape[0] // 2 :],
    "reshaped": lambda x: x.view(x.shape[0] // 2, 2, -1)[1:].transpose(0, 2),
    "one of several": lambda x: x.split(x.shape[0] // 2)[1],
}
PLACES = {"offset": lambda x: x[2:], "gaps": lambda x: x[:, 3:11], "turned": lambda x: x.T}


@pytest.mark.parametrize(
    ("part", "place", "trains"),
    [
        pytest.param(*case, marks=() if case == ("a slice", "offset", False) else pytest.mark.long)
        for case in itertools.product(PARTS, PLACES, (False, True))
        if case[::2] != ("one of several", True)  # With a gradient, torch takes that for no view.
    ],
)
def test_a_result_that_views_a_written_input(compile_strictly, part, place, trains):
    """With dynamic sizes, torch takes the result's strides and offset from the graph."""

    def function(x, new):
        x.index_copy_(0, AT, new)
        return PARTS[part](x), new * 2

    def outcome(function):
        whole = torch.arange(160.0).view(10, 16).clone()
        x = PLACES[place](whole)
        new = torch.full((2, x.shape[1]), 0.5, requires_grad=trains)
        view, _ = function(x, new)
        gradients = torch.autograd.grad(view.square().sum(), new) if trains else ()
        return view, view.data_ptr() - whole.data_ptr(), whole, gradients

    torch.testing.assert_close(outcome(compile_strictly(function, dynamic=True)), outcome(function))


def test_returning_a_part_of_the_cache_does_not_copy_it(compile_strictly):
    def function(cache, new, n):
        cache[:, n] = new
        return cache[:, : n + 1]

    cache, new = torch.randn(2, 2, 512, 16)[1], torch.randn(2, 16)
    found = compile_strictly(function, dynamic=True)(cache, new, 300)
    assert found.data_ptr() == cache.data_ptr() and torch.equal(found[:, -1], new)
    assert moved(compile_strictly.plans) < cache.nbytes / 16


def test_an_element_wise_update_is_one_pass(compile_strictly):
    def step(weight, momentum, grad):
        weight.sub_(momentum.mul_(0.9).add_(grad), alpha=0.1)

    ours, theirs = copy.deepcopy(given := [torch.randn(40, 40) for _ in range(3)]), given
    compile_strictly(step)(*ours), step(*theirs)
    torch.testing.assert_close(ours, theirs)
    (plan,) = compile_strictly.plans
    assert (len(plan.kernels), moved([plan])) == (1, 5 * ours[0].nbytes)


@pytest.mark.long
def test_autograd_notices_an_update_of_a_tensor_that_it_saved(compile_strictly):
    x, factor = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (x * factor).sum()
    compile_strictly(lambda y: y.mul_(2))(factor)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_two_inputs_may_trade_their_values(compile_strictly):
    def trade(a, b):
        old = a.clone()
        a.copy_(b.T)
        b.copy_(old)

    a, b = torch.randn(50, 50), torch.randn(50, 50)
    wanted = b.T.clone(), a.clone()
    compile_strictly(trade)(a, b)
    torch.testing.assert_close((a, b), wanted)


@pytest.mark.parametrize(
    "part",
    [lambda x: x, pytest.param(lambda x: torch.from_numpy(x.numpy()), marks=pytest.mark.long)],
    ids=["one storage", "two storages"],
)
def test_a_later_call_may_pass_tensors_that_overlap(compile_strictly, part):
    """torch has no guard against that, and its graph reads the old values."""
    compiled, x = compile_strictly(lambda a, b: a.add_(b.flip(0)).shape), torch.arange(5000.0)
    compiled(torch.ones(4000), torch.ones(4000))
    wanted = torch.cat([x[:4000] + x[1000:].flip(0), x[4000:]])
    compiled(part(x[:4000]), part(x[1000:]))
    assert torch.equal(x, wanted)


@pytest.mark.long
def test_running_statistics_are_updated_by_each_of_two_calls(compile_strictly):
    twin = copy.deepcopy(norm := torch.nn.BatchNorm1d(4))
    x, y = torch.randn(2, 8, 4)
    for forward in (compile_strictly(norm), twin):
        (forward(x) * forward(y)).sum().backward()
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())
    torch.testing.assert_close(norm.weight.grad, twin.weight.grad)
