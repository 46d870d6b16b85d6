import pytest
import torch

import tilec as ct
from tests.ops.helpers import TOLERANCES, assert_close, long, noise
from tilec import ops
from tilec.ops.execute import call_for
from tilec.ops.products import plan_matmul


def check(a, b, **options):
    assert_close(ops.matmul(a, b, **options), a.double() @ b.double(), a.dtype)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((70, 40), (40, 300)),
        ((1, 1), (1, 1)),
        ((33,), (33,)),
        ((33,), (2, 33, 5)),
        ((2, 5, 33), (33,)),
        ((2, 3, 9, 17), (17, 4)),
        ((2, 1, 9, 17), (3, 17, 4)),
        ((9, 17), (2, 3, 17, 4)),
        ((2, 3, 9, 600), (2, 3, 600, 4)),
        ((0, 4), (4, 3)),
        ((3, 0), (0, 5)),
        ((0, 3, 4), (1, 4, 2)),
    ],
)
def test_shapes(left, right):
    with ct.device("interpreter"):
        check(noise(*left), noise(*right, seed=1))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("sm", [90, *(pytest.param(sm, marks=long) for sm in (50, 75, 80, 89))])
def test_dtypes(dtype, sm):
    with ct.device(f"sim:sm_{sm}"):
        check(noise(2, 70, 80, dtype=dtype), noise(2, 48, 80, dtype=dtype).mT)


def test_any_strides():
    a, b = noise(3, 40, 2, 66)[:, 1::2, 1, 3:].mT, noise(20, 1).expand(3, 20, 9)
    check(a, b)


def test_a_thin_product_splits_its_sum():
    a, b = noise(3, 1500), noise(1500, 24)
    first, second = call_for(plan_matmul, (a, b)).plan().launches
    assert first.grid[1] > 1 and second.kernel.__name__ == "add_up"
    check(a, b)


def test_float32_is_exact_unless_tf32_is_asked_for():
    a, b = torch.full((16, 16), 1 + 2**-15), torch.eye(16)
    with ct.device("sim:sm_80"):
        assert torch.equal(ops.matmul(a, b), a)
        assert torch.equal(ops.matmul(a, b, tf32=True), torch.ones(16, 16))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (noise(3, 4), noise(5, 6), r"inner extents.*\(3, 4\).*\(5, 6\)"),
        (noise(2, 3, 4), noise(3, 4, 6), r"broadcast.*\(2, 3, 4\).*\(3, 4, 6\)"),
        (noise(), noise(3), r"one axis.*\(\)"),
        (noise(3, 4), noise(4, 6).float(), "a is float16 and b is float32"),
        (noise(3, 4).int(), noise(4, 6).int(), "a is int32"),
        (noise(3, 4), noise(4, 6).numpy(), "torch, NumPy"),
        (noise(3, 4), [[1.0]], "type list"),
        (noise(3, 4), None, "b is None"),
    ],
)
def test_errors_give_the_values(a, b, message):
    with pytest.raises(ct.TileArgumentError, match=message):
        ops.matmul(a, b)
