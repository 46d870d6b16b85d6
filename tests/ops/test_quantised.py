"""Products with a bias, scales, narrow operands or groups, against plain ones in float64."""

import itertools

import pytest
import torch

import tilec as ct
from tests.ops.extremes import outcome
from tests.ops.helpers import assert_close, long, noise
from tilec import ops

f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
SIMULATORS = [pytest.param(f"sim:sm_{sm}", marks=long) for sm in (80, 90)]
DEVICES = ["interpreter", *SIMULATORS]


def integers(*shape, dtype=torch.int8, most=None):
    low, high = (0, most) if most else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.randint(low, high + 1, shape, generator=torch.Generator().manual_seed(1)).to(dtype)


def scales(*shape, dtype=f32):
    return (noise(*shape, dtype=f32, seed=5).abs() + 0.5).to(dtype)


def spread(x, rows, columns, like):
    x = x.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return x[..., : like.shape[-2], : like.shape[-1]]


def pack(weights, dtype):
    count = dtype.itemsize * 2
    padded = torch.nn.functional.pad(weights.long(), (0, 0, 0, -weights.shape[-2] % count))
    return (padded.unflatten(-2, (-1, count)) << 4 * torch.arange(count)[:, None]).sum(-2).to(dtype)


def compare(device, ours, oracle, tensors, dtype, slack=2):
    with ct.device(device):
        found = outcome(ours, *tensors)
    pairs = zip(found, outcome(oracle, *(x.double() for x in tensors)), strict=True)
    for (x, right), wanted in zip(pairs, (dtype, *(x.dtype for x in tensors)), strict=True):
        assert x.dtype == wanted  # No result is finer than the operands of its product.
        assert_close(x.to(dtype) if wanted == f32 else x, right, slack=slack)


@pytest.mark.parametrize(
    ("left", "right", "bias"),
    [
        ((2, 5, 7), (7, 3), (3,)),
        *(
            pytest.param(*shapes, marks=long)
            for shapes in [
                ((2, 5, 7), (7, 3), (2, 1, 3)),
                ((2, 5, 7), (7, 3), (5, 1)),
                ((3, 1, 7), (7, 4), (3, 1, 4)),
                ((2, 1, 5, 7), (3, 7, 4), (2, 3, 5, 4)),
                ((7,), (2, 7, 3), (2, 3)),
                ((2, 5, 7), (7,), (5,)),
                ((3, 9000), (9000, 24), (24,)),
                ((9000, 2), (2, 3), ()),
                ((3, 0), (0, 4), (4,)),
                ((0, 2), (2, 4), (4,)),
            ]
        ),
    ],
    ids=str,
)
def test_a_bias_broadcasts(left, right, bias):
    tensors = [noise(*shape, dtype=f32, seed=i) for i, shape in enumerate((left, right, bias))]
    compare(
        "interpreter",
        lambda a, b, c: ops.matmul(a, b, bias=c),
        lambda a, b, c: a @ b + c,
        tensors,
        f32,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kinds", [(e4m3, e5m2), pytest.param((e4m3, e4m3), marks=long)], ids=str)
def test_8_bit_floats_with_a_wide_result(kinds, device):
    a, b = ((noise(64, 96, seed=i) * 50).to(dtype) for i, dtype in enumerate(kinds))
    with ct.device(device):
        assert_close(ops.matmul(a, b.T, out_dtype=bf16), a.double() @ b.double().T, bf16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", [96, pytest.param(9000, marks=long)])
def test_integers_are_exact(device, depth):
    a, b = integers(64, depth, dtype=torch.uint8), integers(24, depth).T
    with ct.device(device):
        found = ops.matmul(a, b)
    assert found.dtype == torch.int32 and torch.equal(found.long(), a.long() @ b.long())


SCALINGS = {  # The blocks of a of (70, 320), and of b of (320, 136).
    "rows": ((1, 320), (320, 1)),
    "tensor": ((70, 320), (320, 136)),
    "blocks": ((1, 128), (128, 128)),
    "one side": ((1, 320), (32, 1)),
}


@pytest.mark.parametrize(
    ("name", "dtype", "device"),
    [
        ("blocks", e4m3, "interpreter"),
        *(
            pytest.param(*x, "interpreter", marks=long)
            for x in itertools.product(SCALINGS, (torch.int8, f16))
        ),
        *(
            pytest.param(*x, f"sim:sm_{sm}", marks=long)
            for x in [("blocks", e4m3), ("rows", torch.int8)]
            for sm in (80, 90)
        ),
    ],
    ids=str,
)
def test_scales_and_their_gradients(name, dtype, device):
    shapes, blocks = ((70, 320), (136, 320)), SCALINGS[name]
    a, b = (integers(*x) if dtype == torch.int8 else noise(*x, dtype=dtype) for x in shapes)
    b = b.T
    given = [
        scales(*(-(-n // side) for n, side in zip(x.shape, y, strict=True)))
        for x, y in zip((a, b), blocks, strict=True)
    ]
    compare(
        device,
        lambda x, y, c: ops.matmul(
            a, b, scale_a=x, scale_b=y, bias=c, out_dtype=bf16, block_size=blocks[1][0]
        ),
        lambda x, y, c: (
            (a.double() * spread(x, *blocks[0], a)) @ (b.double() * spread(y, *blocks[1], b)) + c
        ),
        [*given, noise(136, dtype=bf16)],
        bf16,
        slack=4,
    )


def test_scaled_operands_have_gradients():
    a, b, by_row = noise(2, 5, 32, dtype=e4m3), noise(32, 8, dtype=e5m2), scales(2, 5, 1)
    compare(
        "interpreter",
        lambda a, b: ops.matmul(a, b, scale_a=by_row, scale_b=0.5),
        lambda a, b: (a * by_row) @ b / 2,
        (a, b),
        f32,
    )


@pytest.mark.parametrize(
    ("container", "group", "dtype", "device"),
    [
        (torch.int32, 32, f16, "interpreter"),
        pytest.param(torch.uint8, 50, f32, "interpreter", marks=long),
        *(pytest.param(torch.int32, 128, f16, f"sim:sm_{sm}", marks=long) for sm in (80, 90)),
        *(pytest.param(torch.uint8, 32, bf16, f"sim:sm_{sm}", marks=long) for sm in (80, 90)),
    ],
    ids=str,
)
def test_weights_of_4_bits(container, group, dtype, device):
    depth = 250 if device == "interpreter" else 256
    weights, groups = integers(depth, 72, most=15), -(-depth // group)
    packed, zeros = pack(weights, container), integers(groups, 72, most=15) if group == 32 else None
    centred = weights.double() - (8 if zeros is None else spread(zeros, group, 1, weights))
    options = {"weight_bits": 4, "zero_point": zeros, "block_size": group}
    compare(
        device,
        lambda a, s: ops.matmul(a, packed, scale_b=s, **options),
        lambda a, s: a @ (centred * spread(s, group, 1, weights)),
        (noise(16, depth, dtype=dtype), scales(groups, 72, dtype=dtype)),
        dtype,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, pytest.param(e4m3, marks=long)], ids=str)
def test_weights_of_8_bits(dtype, device):
    """float16 could not hold this scale."""
    w, zero = (
        (noise(40, 96, dtype=dtype), None)
        if dtype == e4m3
        else (integers(40, 96, dtype=dtype), 128)
    )
    a, scale = noise(5, 96), scales(40) * 1e-9
    with ct.device(device):
        found = ops.matmul(a, w.T, scale_b=scale, zero_point=zero, out_dtype=f32)
    assert_close(found * 1e9, a.double() @ (w.double().T - (zero or 0)) * scale * 1e9, f32)


ENDS = [70, 70, 75, 150]  # Of 160 rows.


def by_group(product):
    return [product(n, slice(*pair)) for n, pair in enumerate(itertools.pairwise([0, *ENDS]))]


@pytest.mark.parametrize("device", DEVICES)
def test_groups_of_rows(device):
    tensors = (
        noise(160, 64),
        noise(4, 72, 64).mT,
        noise(4, 72),
        scales(160, dtype=f16),
        scales(4, 1, 72, dtype=f16),
    )

    def oracle(a, b, bias, x, y):
        parts = by_group(lambda n, rows: (a[rows] * x[rows, None]) @ (b[n] * y[n]) + bias[n])
        return torch.cat([*parts, torch.zeros(10, 72)])

    def ours(a, b, bias, x, y):
        return ops.grouped_matmul(a, b, torch.tensor(ENDS).int(), bias=bias, scale_a=x, scale_b=y)

    compare(device, ours, oracle, tensors, f16)


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        ("interpreter", (160, 1)),
        pytest.param("interpreter", (1, 1), marks=long),
        pytest.param("interpreter", (1, 2), marks=long),
        pytest.param("sim:sm_90", (160, 2), marks=long),
    ],
)
def test_rows_after_the_last_group_reach_no_gradient(device, shape):
    a, b = noise(160, 64), noise(4, 64, 8)
    x, y = scales(*shape, dtype=f16), scales(4, 1, 8, dtype=f16)
    a[ENDS[-1] :] = x[ENDS[-1] :] = torch.nan

    def oracle(a, b, x, y):
        x = spread(x, 160 // shape[0], 64 // shape[1], a)
        parts = by_group(lambda n, rows: (a[rows] * x[rows]) @ (b[n] * y[n]))
        return torch.cat([*parts, torch.zeros(10, 8)])

    def ours(a, b, x, y):
        return ops.grouped_matmul(a, b, torch.tensor(ENDS), scale_a=x, scale_b=y)

    compare(device, ours, oracle, (a, b, x, y), f16)


@long
def test_groups_of_rows_with_weights_of_4_bits():
    weights, s = integers(4, 64, 24, most=15), scales(4, 2, 24, dtype=f16)
    full, options = (
        (weights - 8) * spread(s, 32, 1, weights).double(),
        {"scale_b": s, "weight_bits": 4},
    )
    compare(
        "interpreter",
        lambda a: ops.grouped_matmul(a, pack(weights, torch.uint8), torch.tensor(ENDS), **options),
        lambda a: torch.cat(by_group(lambda n, rows: a[rows] @ full[n])),
        [noise(150, 64)],
        f16,
    )


@long
@pytest.mark.parametrize("device", DEVICES)
def test_groups_along_k(device):
    compare(
        device,
        lambda a, b: ops.grouped_matmul(a, b, torch.tensor(ENDS)),
        lambda a, b: torch.stack(by_group(lambda n, own: a[:, own] @ b[own])),
        (noise(160, 64).T, noise(160, 72)),
        f16,
    )


def test_a_matrix_of_scales_has_a_row_for_each_group():
    """As 4 divides k, its shape would also fit blocks that all the groups share."""
    a, b, s = noise(150, 64), noise(4, 64, 8), scales(4, 8)
    with ct.device("interpreter"):
        found = ops.grouped_matmul(a, b, torch.tensor(ENDS), scale_b=s)
    right = by_group(lambda n, rows: a[rows].double() @ b[n].double() * s[n])
    assert_close(found, torch.cat(right))
