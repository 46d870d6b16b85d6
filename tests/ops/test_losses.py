import math

import pytest
import torch
import torch.nn.functional as F

import tilec as ct
from tests.ops.extremes import outcome
from tests.ops.helpers import assert_close, long, noise
from tilec import ops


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


def test_the_weight_has_no_gradient():
    with ct.device("interpreter"), pytest.raises(ct.TileGradientError, match="for weight"):
        ops.cross_entropy(noise(4, 8), classes(8, 4), noise(8).requires_grad_()).backward()
