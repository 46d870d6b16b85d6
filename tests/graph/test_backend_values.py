"""The lowerings on the extreme values of each kind of dtype, against eager torch.

Each op is traced by itself, without dynamo, which would take most of the time.
"""

import math
import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import tilec
from tilec.graph.backend.decompositions import decompositions
from tilec.graph.backend.partition import partition
from tilec.graph.backend.segment import BackendOptions

# Each takes the values as a column and as a row. Eager torch says which dtypes it accepts.
EXPRESSIONS = """
    abs(y); -y; y.sign(); y.round(); y.trunc(); y.frac(); y.sigmoid(); y.rsqrt(); y.log10(); ~y
    y.asin(); y ** -1; y ** 3; y ** 0; 2 ** y; y * 2.5; y + 300; 3 - y; y == 300; y > -1; y < 2.5
    y // -3; y % -3; y.fmod(3); y / 0; y.clamp(0.5, 2); y.clamp(min=math.nan); y.clamp(3, 1)
    y.bool(); y.nan_to_num(); y.masked_fill(y > 1, 7); torch.where(y > 1, y, 2.5)
    y.sum(); y.prod(); y.cumsum(0); y.sum(dtype=torch.bool); y.max(0); y.argmin(); y.all()
    y.topk(2).values; y[:0].sum(); y[:0].any(); y[:0].all(); y[:0].mean(); y[:0].cumsum(0)
    y[1].cumsum(0); y[1].max(0); y[1].argmax(0, True); y[1].softmax(0); F.pad(y, (1, -2), value=1)
    y.index_add(0, torch.tensor([1, 1]), y[:2]); y[None] @ x; torch.full_like(y, 2.7)
    x + y; x * y; x / y; x // y; x % y; x.fmod(y); x.div(y, rounding_mode="trunc"); x < y; x & y
    x.add(y, alpha=2); x.maximum(y); x.atan2(y); x.logical_xor(y); x.clamp(y, y + 1); x * y[1]
"""


def extremes(dtype):
    if dtype is torch.bool:
        return torch.tensor([True, False, True])
    if dtype.is_floating_point:
        finite = [-2000, -7, -2.5, -1, -0.0, 0.1, 0.5, 1, 1.5, 40, 1000]
        return torch.tensor([-math.inf, *finite, math.inf, math.nan], dtype=dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor([n for n in (low, -7, -2, 1, 3, 40, high) if n and n >= low], dtype=dtype)


OTHERS = torch.float64, torch.uint8, torch.int32, torch.int64, torch.bool


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.int8, *(pytest.param(x, marks=pytest.mark.long) for x in OTHERS)],
    ids=str,
)
def test_lowerings_on_extreme_values(dtype):
    y, checked = extremes(dtype), 0
    x = y[:, None].clone()
    for text in filter(None, map(str.strip, EXPRESSIONS.replace("\n", ";").split(";"))):
        function = eval(f"lambda x, y: {text}", {"torch": torch, "math": math, "F": F})
        try:
            wanted = function(x, y)
        except (RuntimeError, TypeError):
            continue
        if text == "y.clamp(min=math.nan)":  # torch 2.10 ignores such a bound; later ones do not.
            wanted = torch.full_like(wanted, math.nan)
        module = make_fx(function, decompositions(), tracing_mode="fake")(x, y)
        with tilec.device("interpreter"), warnings.catch_warnings():
            # Only an integer's power may be left to torch.
            warnings.filterwarnings("ignore", "tilec has no lowering")
            found = partition(module, BackendOptions(fallback="**" in text))(x, y)
        torch.testing.assert_close(found, wanted, equal_nan=True, msg=f"{text}: {{}}".format)
        checked += 1
    assert checked > 40
