import math

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import tilec as ct
from tests.ops.extremes import outcome
from tests.ops.helpers import assert_close, long, noise
from tilec import ops
from tilec.ops import execute


def check(x, target, weight=None, **options):
    wide = None if weight is None else weight.double()
    found = outcome(lambda x: ops.cross_entropy(x, target, weight, **options), x)
    right = outcome(lambda x: F.cross_entropy(x, target.long(), wide, **options), x.double())
    for ours, theirs in zip(found, right, strict=True):
        assert_close(ours, theirs, x.dtype, slack=2)


def classes(count, *shape):
    target = torch.randint(count, shape, generator=torch.Generator().manual_seed(0))
    return target.where(torch.arange(target.numel()).view(shape) % 3 != 1, -100)


@pytest.mark.parametrize(
    ("shape", "reduction", "is_weighted", "smoothing"),
    [
        ((4, 9000), "mean", False, 0.0),
        ((3, 7, 5, 2), "none", True, 0.2),
        ((7,), "sum", False, 0.1),
        ((0, 5), "mean", False, 0.0),
        pytest.param((5000, 3), "mean", True, 0.0, marks=long),
        pytest.param((2, 300_000), "mean", True, 1.0, marks=long),
    ],
)
def test_shapes_and_options(shape, reduction, is_weighted, smoothing):
    count, x = shape[:2][-1], noise(*shape, dtype=torch.float64) * 3
    target = classes(count, *shape[:-1][:1], *shape[2:])
    weight = noise(count, dtype=torch.float32).abs() if is_weighted else None
    with ct.device("interpreter"):
        check(x, target, weight, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize("sm", [90, pytest.param(80, marks=long)])
@pytest.mark.parametrize("smoothing", [0.0, pytest.param(0.1, marks=long)])
def test_on_the_simulator(sm, smoothing):
    x, weight = noise(4, 5001, dtype=torch.bfloat16), noise(5001).abs() if smoothing else None
    with ct.device(f"sim:sm_{sm}"):
        check(x, classes(5001, 4).int(), weight, label_smoothing=smoothing)


def test_extreme_logits():
    x = noise(5, 20, dtype=torch.float32)
    x[0], x[1, 1:], x[2, 3], x[3] = x[0] + 1e7, -math.inf, math.inf, x[3] * 1e30
    with ct.device("interpreter"):
        check(x, torch.tensor([4, 0, 1, 2, 7]), reduction="none", ignore_index=7)


def test_an_ignored_row_may_hold_anything():
    x = noise(2, 8, dtype=torch.float32)
    x[1] = math.nan
    with ct.device("interpreter"):
        loss, gradient = outcome(lambda x: ops.cross_entropy(x, torch.tensor([1, -100])), x)
    assert_close(loss, F.cross_entropy(x[:1].double(), torch.tensor([1])))
    assert not gradient[1].any()


def test_under_autocast_the_loss_is_float32():
    x, target = noise(4, 30, dtype=torch.bfloat16), classes(30, 4)
    with ct.device("interpreter"), torch.autocast("cpu"):
        assert_close(
            ops.cross_entropy(x, target), F.cross_entropy(x.double(), target), torch.float32
        )


def test_where_the_host_cannot_see_it_a_wrong_target_gives_nan(monkeypatch):
    monkeypatch.setattr(execute, "_is_on_host", lambda _: False)
    target = torch.tensor([8, 1, -1, 2**32 + 1])
    with ct.device("interpreter"):
        found = outcome(lambda x: ops.cross_entropy(x, target, reduction="none"), noise(4, 8))
    assert (
        found[0].isnan().tolist() == found[1].isnan().all(1).tolist() == [True, False, True, True]
    )


def test_the_weight_has_no_gradient():
    with ct.device("interpreter"), pytest.raises(ct.TileGradientError, match="for weight"):
        ops.cross_entropy(noise(4, 8), classes(8, 4), noise(8).requires_grad_()).backward()


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((noise(2, 8), torch.tensor([1, 8])), {}, "8 classes.*a target is 8"),
        ((jnp.ones((2, 8)), jnp.array([1, -1])), {}, "a target is -1"),
        ((noise(2, 8), torch.tensor([1])), {}, r"target of shape \(2,\), not \(1,\)"),
        ((noise(2, 8), noise(2, 8)), {}, "target is float16"),
        ((noise(2, 0), classes(1, 2)), {}, "at least one class"),
        ((noise(2, 8), classes(8, 2), noise(7)), {}, r"weight of shape \(8,\)"),
        ((noise(2, 8), classes(8, 2)), {"reduction": "max"}, "one of mean, sum, none"),
        ((noise(2, 8), classes(8, 2)), {"label_smoothing": 2}, "from 0 to 1"),
    ],
)
def test_errors_give_the_values(args, options, message):
    with pytest.raises(ct.TileArgumentError, match=message):
        ops.cross_entropy(*args, **options)
