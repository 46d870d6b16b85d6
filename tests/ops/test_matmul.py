import pytest
import torch

import tilec as ct
from tests.ops.helpers import TOLERANCES, apply, assert_close, long, noise
from tilec import ops
from tilec.ops.execute import call_for
from tilec.ops.products.forward import launch_products, plan_matmul
from tilec.ops.tiles.products import Tiling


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
    a, b = noise(3, 40000), noise(40000, 24)
    first, second = call_for(plan_matmul, (a, b)).plan().launches
    assert first.grid[0] > 1 and second.kernel.__name__ == "add_parts"
    with ct.device("interpreter"):
        check(a, b)


TILINGS = {  # Of two products of 150x200 by 200x136.
    "persistent": Tiling((64, 64, 64), persistent=True, blocks=4),
    "pairs": Tiling((64, 64, 64), (2, 1), persistent=True, blocks=2),
    "last tiles split": Tiling((64, 64, 32), (1, 1), True, split_tiles=2, ranges=3, blocks=4),
    "pairs split": Tiling((64, 64, 64), (1, 2), False, split_tiles=5, ranges=2, blocks=17),
    "persistent pairs split": Tiling((64, 64, 64), (2, 1), True, split_tiles=1, ranges=2, blocks=2),
    "trimmed": Tiling((80, 64, 64), persistent=True, blocks=4),
    "trimmed pairs": Tiling((64, 80, 64), (2, 1), blocks=8),
    "trimmed split": Tiling((160, 48, 64), split_tiles=2, ranges=2, blocks=8),
    "all split": Tiling((256, 128, 16), split_tiles=4, ranges=13, blocks=52),
}


def plan_tiling(builder, a, b, name):
    out = builder.empty((2, 150, 136), a.dtype)
    launch_products(builder, a, b, out, a.dtype, TILINGS[name])
    return (out,)


@pytest.mark.parametrize("device", ["interpreter", pytest.param("sim:sm_90", marks=long)])
@pytest.mark.parametrize("name", TILINGS)
def test_every_kind_of_tiling(name, device):
    a, b = noise(2, 150, 200), noise(2, 136, 200).mT
    with ct.device(device):
        assert_close(apply(plan_tiling, (a, b), name=name)[0], a.double() @ b.double())


@long
@pytest.mark.parametrize("name", [name for name in TILINGS if "pairs" in name])
def test_the_compiler_grants_the_pairs_that_a_grid_counts_on(name):
    arrays = noise(2, 150, 200), noise(2, 136, 200).mT
    launch = call_for(plan_tiling, arrays, name=name).plan().launches[0]
    assert ct.compile(launch.kernel, launch.args, "sm_90").program.split == 2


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
