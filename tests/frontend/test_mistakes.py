"""The usual slips of people who come from NumPy, Triton or cuTile each lead to their remedy."""

import re

import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import define, ir_of, kernel_text

PRELUDE = "import math\nimport numpy as np\nTABLE = np.ones(3)\n"
OFFSETS = "ct.arange(8, dtype=ct.int32)"

# The mistake, words of the message, and the line that following them gives. `x` is a vector, `m` a
# matrix, `n` an integer and `t` a tile of 8 floats.
MISTAKES = [
    ("ct.program_id(0)", "use tilec.bid(axis)", "ct.bid(0)"),
    ("ct.arange(0, 8)", "arange(size, dtype=tilec.int32)", OFFSETS),
    (f"ct.load(x + {OFFSETS})", "tilec.gather(array, offsets)", f"ct.gather(x, {OFFSETS})"),
    (f"ct.load(x, {OFFSETS}, 8)", "gather and tilec.scatter take", f"ct.gather(x, {OFFSETS})"),
    ("ct.load(x, 0, 8, mask=t > 0)", "with no mask", "ct.load(x, 0, 8)"),
    ("ct.load(x, 0)", "missing a required argument: 'shape'", "ct.load(x, 0, 8)"),
    ("ct.laod(x, 0, 8)", "did you mean load", "ct.load(x, 0, 8)"),
    ("ct.store(x, t, 0)", "the index comes before the tile", "ct.store(x, 0, t)"),
    ("ct.store(m, (0, 0), t)", "tile[None] adds an axis", "ct.store(m, (0, 0), t[None])"),
    ("ct.store(x, 0, t.astype(ct.float64))", ".astype(tilec.float32)", "ct.store(x, 0, t)"),
    ("ct.load(x, n / 2, 8)", "divide with //", "ct.load(x, n // 2, 8)"),
    ("ct.load(x, 0, x.shape[0])", "extents are run-time values", "ct.load(x, 0, 8)"),
    (
        "ct.load(x, 0, 8, padding_mode='zero')",
        "tilec.PaddingMode.X, where X is one of UNDETERMINED, ZERO",
        "ct.load(x, 0, 8, padding_mode=ct.PaddingMode.ZERO)",
    ),
    ("x[0]", "use tilec.load", "ct.load(x, 0, ())"),
    ("x[0] = 1", "use tilec.store", "ct.store(x, 0, 1)"),
    ("x.astype(ct.float16)", "load a tile from it", "t.astype(ct.float16)"),
    ("x.size", "use .shape", "x.shape[0]"),
    ("x.stride(0)", "use .strides", "x.strides[0]"),
    ("TABLE[0]", "pass the array to the kernel", "ct.gather(x, 0)"),
    ("t.to(ct.float16)", "use .astype(dtype)", "t.astype(ct.float16)"),
    ("ct.float16(t)", ".astype(tilec.float16)", "t.astype(ct.float16)"),
    ("t.sum()", "use tilec.sum", "ct.sum(t)"),
    ("t[None].T", "use tilec.transpose", "ct.transpose(t[None])"),
    ("t.reshape(2, 4)", "as one tuple", "t.reshape((2, 4))"),
    ("t[t > 0]", "tilec.where applies a mask", "ct.where(t > 0, t, 0)"),
    ("t > 0 and t < 1", "combine masks with &", "(t > 0) & (t < 1)"),
    ("if t > 0: pass", "tilec.where", "ct.where(t > 0, t, 0)"),
    ("np.exp(t)", "use tilec.exp", "ct.exp(t)"),
    ("np.ones(4)", "use tilec.ones", "ct.ones(4, ct.float32)"),
    ("math.sqrt(n)", "use tilec.sqrt", "ct.sqrt(n)"),
    ("sum(t)", "use tilec.sum", "ct.sum(t)"),
    ("max(t)", "tilec.max(x, axis", "ct.max(t)"),
    ("ct.max(t, 0.0)", "tilec.maximum compares two", "ct.maximum(t, 0.0)"),
    ("ct.sum(t, 0, True)", "(x, /, axis, *, keepdims", "ct.sum(t, 0, keepdims=True)"),
    ("ct.dot(t, t)", "or a @ b", "t @ t"),
    ("t[None] @ t[None]", "transpose", "t[None] @ t[None].transpose()"),
    ("ct.zeros((4, 4))", "zeros(shape, dtype)", "ct.zeros((4, 4), ct.float32)"),
    ("ct.zeros([4], ct.int32)", "use a tuple", "ct.zeros((4,), ct.int32)"),
    ("ct.zeros(n, ct.int32)", "with tilec.Constant", "ct.zeros(4, ct.int32)"),
    ("(1,) * 3", "inside tilec.static_eval", "ct.static_eval((1,) * 3)"),
    ("for v in (1, 2): pass", "tilec.static_iter", "for v in ct.static_iter((1, 2)): pass"),
    ("for v in t: pass", "tilec.extract", "for i in range(8): ct.extract(t, i, ())"),
    (
        "for i, v in enumerate((1, 2)): pass",
        "inside tilec.static_iter",
        "for i, v in ct.static_iter(enumerate((1, 2))): pass",
    ),
    (
        "for i in range(2): (t, t)[i]",
        "tilec.static_iter(range(...))",
        "for i in ct.static_iter(range(2)): (t, t)[i]",
    ),
    ("if n: y = 1\ny + 1", "give it a value before", "y = 0\nif n: y = 1\ny + 1"),
    ("return t", "store the result in an array", "ct.store(x, 0, t)"),
]


def translate(body):
    function = define(PRELUDE + kernel_text(f"t = ct.load(x, 0, 8)\n{body}", "x, m, n"))["k"]
    return ir_of(function, np.ones(8, np.float32), np.ones((8, 8), np.float32), 3)


@pytest.mark.parametrize(("mistake", "advice", "corrected"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_a_mistake_in_a_kernel(mistake, advice, corrected):
    with pytest.raises(ct.TileError) as caught:
        translate(mistake)
    assert advice in f"{caught.value.message} {caught.value.hint}"
    assert caught.value.loc.line == 6 + mistake.count("\n")
    translate(corrected)


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        ("ct.jit", AttributeError, "use @tilec.kernel"),
        ("ct.constexpr", AttributeError, "use tilec.Constant[int]"),
        ("ct.kernel(num_warps=4)", TypeError, "num_worker_warps, schedule, not num_warps"),
        ("k[(1,)](0)", TypeError, "tilec.launch(stream, grid, k, args)"),
        ("k(0)", TypeError, "tilec.launch(stream, grid, k, args)"),
        ("ct.bid(0)", ct.TileError, "only inside a kernel"),
    ],
)
def test_a_mistake_on_the_host(mistake, error, advice):
    with pytest.raises(error, match=re.escape(advice)):
        define(f"@ct.kernel\ndef k(n): pass\n{mistake}")
