import functools
import itertools
import math
import random

import jax
import numpy as np
import pytest
import torch

import tilec as ct
from tests.ops.convolution.oracle import DIRECTIONS, channels_last, check, example, run
from tests.ops.extremes import outcome
from tests.ops.helpers import TOLERANCES, assert_close, long, noise
from tilec import ops
from tilec.ops import execute
from tilec.ops.tiles import products

# Each has groups, a stride, a dilation and uneven padding.
BY_RANK = {
    1: ((2, 16, 23), (24, 8, 3), {"stride": 2, "dilation": 3, "padding": [(2, 1)]}),
    2: ((2, 12, 7, 6), (16, 6, 2, 3), {"stride": (1, 2), "padding": [(1, 0), (0, 2)]}),
    3: ((1, 16, 3, 4, 5), (10, 8, 2, 1, 2), {"dilation": (1, 1, 2), "padding": 1}),
}


def ranks_and_dtypes():
    """The quick run takes each dtype in one rank: tuned on the simulator, and plain off it."""
    cases = itertools.product(enumerate(TOLERANCES), BY_RANK, (False, True))
    for (i, dtype), rank, reference in cases:
        older = f"sim:sm_{(80, 89, 75, 50)[(i + rank) % 4]}"
        usual = "interpreter" if reference or dtype is torch.float64 else "sim:sm_90"
        for device in ("interpreter", "sim:sm_90", older):
            quick = rank == i % 3 + 1 and device == usual
            yield pytest.param(rank, dtype, device, reference, marks=() if quick else long)


@pytest.mark.parametrize(
    ("rank", "dtype", "device", "reference"), list(ranks_and_dtypes()), ids=str
)
def test_every_rank_direction_and_dtype(rank, dtype, device, reference):
    x_shape, w_shape, options = BY_RANK[rank]
    with ct.device(device):
        check(x_shape, w_shape, dtype, last=rank != 2, groups=2, reference=reference, **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 64, 9, 9), (72, 64, 3, 3), {"padding": 1, "last": True}),
        ((2, 20, 7, 7), (20, 1, 3, 3), {"padding": 1, "groups": 20, "last": True}),
        pytest.param((1, 3, 12, 12), (16, 3, 5, 5), {"padding": 2}, marks=long),
        pytest.param((2, 3, 15, 18), (16, 3, 7, 7), {"padding": 3, "stride": 2}, marks=long),
        pytest.param((2, 6, 9, 9), (12, 1, 3, 3), {"stride": 2, "groups": 6}, marks=long),
        pytest.param((2, 64, 8, 8), (128, 64, 1, 1), {"last": True}, marks=long),
        pytest.param((2, 64, 8, 8), (128, 64, 1, 1), {"stride": 2}, marks=long),
        pytest.param((2, 16, 8, 8), (16, 4, 3, 3), {"groups": 4, "last": True}, marks=long),
        pytest.param((3, 32, 9, 9), (32, 32, 3, 3), {"padding": 1, "max_bytes": 3000}, marks=long),
    ],
)
@pytest.mark.parametrize("sm", [90, pytest.param(80, marks=long)])
def test_each_form_on_the_simulator(x_shape, w_shape, options, sm):
    with ct.device(f"sim:sm_{sm}"):
        check(x_shape, w_shape, **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 8, 6, 7), (12, 4, 2, 3), {"padding": "same", "dilation": (1, 2), "groups": 2}),
        pytest.param((2, 6, 9), (6, 1, 3), {"padding": "valid", "groups": 6}, marks=long),
        pytest.param((2, 16, 40, 40), (24, 16, 1, 1), {}, marks=long),
        pytest.param((1, 512, 3, 3), (16, 512, 3, 3), {"padding": 1}, marks=long),
        pytest.param((1, 8, 2), (8, 8, 1), {"padding": 3, "max_bytes": 32}, marks=long),
        pytest.param((2, 4, 5), (6, 2, 3), {"groups": 2, "reference": True}, marks=long),
    ],
)
@pytest.mark.parametrize(
    "device", ["interpreter", *(pytest.param(f"sim:sm_{sm}", marks=long) for sm in (80, 90))]
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_bias_and_its_gradient(x_shape, w_shape, options, device):
    tensors = channels_last(noise(*x_shape)), channels_last(noise(*w_shape)), noise(w_shape[0])
    shared = {name: x for name, x in options.items() if name not in ("max_bytes", "reference")}
    twin = functools.partial(getattr(torch.nn.functional, f"conv{len(x_shape) - 2}d"), **shared)
    with ct.device(device):
        found = outcome(functools.partial(ops.conv, **options), *tensors)
    for ours, theirs in zip(found, outcome(twin, *(x.double() for x in tensors)), strict=True):
        assert_close(ours, theirs, torch.float16)


def test_same_padding_with_a_stride_is_that_of_jax():
    x, w = noise(1, 2, 8, 7, dtype=torch.float32), noise(3, 2, 3, 4, dtype=torch.float32)
    right = np.array(jax.lax.conv(x.numpy(), w.numpy(), (2, 3), "SAME"), np.float64)
    with ct.device("interpreter"):
        assert_close(ops.conv(x, w, stride=(2, 3), padding="same"), torch.from_numpy(right))


@long
@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("channels", [64, 24])
def test_a_trimmed_tile(monkeypatch, sm, channels):
    monkeypatch.setattr(products, "choose", lambda *_: products.Tiling((80, 128, 64), blocks=3))
    monkeypatch.setattr(execute, "plan_for", lambda call, only_first: call.plan(None, only_first))
    with ct.device(f"sim:sm_{sm}"):
        check(
            (2, channels, 9, 9), (72, channels, 3, 3), last=True, directions=["forward"], padding=1
        )


def test_a_first_layer_sees_no_pixel_outside_its_window():
    x, w = noise(1, 3, 9, 12), noise(8, 3, 3, 3)
    x[0, 1, 4, 6] = math.inf
    with ct.device("interpreter"):
        found = ops.conv(x, w, stride=2, padding=1)
    assert_close(found, torch.nn.functional.conv2d(x.double(), w.double(), None, 2, 1))


def test_tf32_on_request():
    with ct.device("sim:sm_80") as simulator:
        check((1, 16, 6, 6), (16, 16, 3, 3), torch.float32, True, ["forward"], tf32=True)
    assert any("tf32" in opcode and "mma" in opcode for opcode in simulator.counters.by_opcode)


def random_problem(rng):
    rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 3, 5])
    channels, filters = (rng.choice([1, 2, 3, 5, 8, 18]) for _ in range(2))
    taps, stride, dilation = (
        [rng.randint(1, 4 - rank // 2) for _ in range(rank)] for _ in range(3)
    )
    spans = [(f - 1) * d + 1 for f, d in zip(taps, dilation, strict=True)]
    # Padding may exceed the span, so that some windows see nothing else.
    padding = [(rng.randint(0, span + 1), rng.randint(0, span + 1)) for span in spans]
    image = [
        max(span - sum(pads), 1) + rng.randint(0, 12 // rank)
        for span, pads in zip(spans, padding, strict=True)
    ]
    x_shape = (rng.randint(1, 3), groups * channels, *image)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if rng.random() < 0.5:
        options["max_bytes"] = (
            4 * math.prod(x_shape) // rng.randint(1, 4) + 4 * groups * filters * 16
        )
    return x_shape, (groups * filters, channels, *taps), options


@pytest.mark.parametrize(
    ("seed", "device"),
    [
        *((seed, "interpreter") for seed in range(5)),
        *(pytest.param(seed, "interpreter", marks=long) for seed in range(5, 100)),
        *(pytest.param(s, f"sim:sm_{80 + s % 2 * 10}", marks=long) for s in range(100, 112)),
    ],
)
def test_random_problems(seed, device):
    rng = random.Random(seed)
    x_shape, w_shape, options = random_problem(rng)
    dtype = torch.float32 if device == "interpreter" else torch.float16
    arrays, expected = example(x_shape, w_shape, dtype, rng.random() < 0.5, **options)
    with ct.device(device):
        for direction, reference in itertools.product(DIRECTIONS, (False, True)):
            found = run(direction, *arrays, reference=reference, **options)
            assert_close(found, expected[direction], dtype)


@pytest.mark.parametrize("spatial", ["W", "HW", "DHW"])
@pytest.mark.parametrize("form", ["NSGC", "GNSC", "NGCS", "NSC"])
def test_named_layouts(form, spatial):
    x_shape, w_shape, options = BY_RANK[len(spatial)]
    (x, w, grad), expected = example(x_shape, w_shape, torch.float32, groups=2, **options)
    layout = form.replace("S", spatial)

    def image(array):
        if "G" not in layout:
            return array.movedim(1, -1).contiguous()
        return torch.einsum(f"NGC{spatial}->{layout}", array.unflatten(1, (2, -1))).contiguous()

    def weights(array):
        array = array.movedim(1, -1).contiguous()
        return array.unflatten(0, (2, -1)) if "G" in layout else array

    options = {**options, "layout": layout} | ({} if "G" in layout else {"groups": 2})
    with ct.device("interpreter"):
        for direction, arrange in zip(DIRECTIONS, (image, image, weights), strict=True):
            found = run(direction, image(x), weights(w), image(grad), **options)
            assert_close(found, arrange(expected[direction]))
            assert found.is_contiguous()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_result_keeps_the_memory_format(direction):
    with ct.device("interpreter"):
        for last, memory in ((False, torch.contiguous_format), (True, torch.channels_last)):
            arrays, _ = example((2, 3, 5, 5), (4, 3, 2, 2), torch.float32, last)
            assert run(direction, *arrays).is_contiguous(memory_format=memory)


@pytest.mark.parametrize("filters", [2, 8])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_an_infinity_spreads_only_where_it_is_summed(direction, filters):
    """Tiles overhang the taps, the channels and the image. None of that may touch the infinity."""
    options = {"stride": 2}
    (x, w, grad), expected = example((1, 6, 8, 8), (filters, 6, 3, 3), torch.float32, **options)
    x[:, :, 7], x[:, :, :, 7] = math.inf, math.inf  # No window reaches these.
    with ct.device("interpreter"):
        assert_close(run(direction, channels_last(x), w, grad, **options), expected[direction])


@pytest.mark.parametrize("shapes", [((0, 2, 5), (3, 2, 2)), ((2, 0, 5), (3, 0, 2))])
def test_empty_arrays(shapes):
    x, w = (noise(*shape) for shape in shapes)
    grad = noise(len(x), 3, 4)
    with ct.device("interpreter"):
        for direction, like in zip(DIRECTIONS, (grad, x, w), strict=True):
            assert torch.equal(run(direction, x, w, grad), torch.zeros_like(like))


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((1, 6, 5), (4, 3, 3), {"groups": 4}, "groups is 4.*6 input channels.*4 output"),
        ((1, 6, 5), (4, 2, 3), {"groups": 2}, r"has 3 channels.*weights have 2.*\(4, 2, 3\)"),
        ((1, 6, 5), (4, 6, 3), {"groups": 0}, "groups must be at least 1, not 0"),
        ((6, 5), (4, 6), {}, r"1 to 3 more axes, not \(6, 5\)"),
        ((1, 6, 5, 5), (4, 6, 3), {}, r"do not fit.*\(1, 6, 5, 5\).*\(4, 6, 3\)"),
        ((1, 6, 5), (4, 6, 3), {"layout": "NWCG"}, "no layout named 'NWCG'"),
        ((1, 6, 5), (4, 6, 3), {"layout": "NHWGC"}, r"\(1, 6, 5\) as NHWGC"),
        ((1, 5, 2, 3), (3, 4, 3, 3), {"layout": "NWGC"}, r"groups disagree.*\(3, 4, 3, 3\)"),
        ((1, 5, 2, 3), (2, 4, 3, 3), {"layout": "NWGC", "groups": 3}, "groups is 3"),
        ((1, 6, 5), (4, 6, 3), {"dilation": 3}, "spans 7, but the input has only 5"),
        ((1, 6, 5), (4, 6, 3), {"stride": 0}, "stride must be at least 1, not 0"),
        ((1, 6, 5), (4, 6, 3), {"stride": 1.5}, "stride must be an integer, not 1.5"),
        ((1, 6, 5), (4, 6, 3), {"padding": -1}, "padding must be at least 0, not -1"),
        ((1, 6, 5), (4, 6, 3), {"padding": (1, 2)}, r"padding is \(1, 2\).*image of \(5,\)"),
        ((1, 6, 5), (4, 6, 3), {"padding": [(1, 2, 3)]}, "only two ends"),
        ((1, 6, 5), (4, 6, 3), {"padding": 2**31}, "at most 268435456, not 2147483648"),
        ((1, 1, 99999), (1, 1, 1), {"max_bytes": 2}, "max_bytes=2 .* 99999 pieces"),
    ],
)
def test_errors_give_the_values(x, w, options, message):
    with pytest.raises(ct.TileArgumentError, match=message):
        ops.conv(noise(*x), noise(*w), **options)


def test_errors_in_dtypes_and_gradients():
    x, w = noise(1, 2, 5), noise(3, 2, 2)
    with pytest.raises(ct.TileArgumentError, match="x is float16 and w is bfloat16"):
        ops.conv(x, w.bfloat16())
    with pytest.raises(ct.TileArgumentError, match=r"grad of shape \(1, 3, 4\), not \(1, 3, 5\)"):
        ops.conv_backward_data(noise(1, 3, 5), w, x.shape)
    with pytest.raises(ct.TileArgumentError, match="weight_shape must be a tuple of integers"):
        ops.conv_backward_weight(x, noise(1, 3, 4), 3)
