"""Each op's gradient: against central differences where it is smooth, and by value elsewhere."""

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.autodiff.harness import Problem, normal
from tilec.autodiff import TileGradientError
from tilec.autodiff.activity import FLAT
from tilec.autodiff.derivatives import BINARY, UNARY
from tilec.autodiff.rules import RULES, SUMS
from tilec.ir import ops
from tilec.runtime import ptxas

SMOOTH = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y * 3,
    "div": lambda x, y: x / y,
    "mod": lambda x, y: (5 * x - 7) % y,
    "neg": lambda x, y: -x,
    "abs": lambda x, y: abs(x - y),
    "minimum": lambda x, y: ct.minimum(x, y),
    "maximum": lambda x, y: ct.maximum(x, y),
    "sqrt": lambda x, y: ct.sqrt(x),
    "rsqrt": lambda x, y: ct.rsqrt(x),
    "exp": lambda x, y: ct.exp(x),
    "exp2": lambda x, y: ct.exp2(x),
    "expm1": lambda x, y: ct.expm1(x),
    "log": lambda x, y: ct.log(x),
    "log2": lambda x, y: ct.log2(x),
    "log1p": lambda x, y: ct.log1p(x),
    "sin": lambda x, y: ct.sin(x),
    "cos": lambda x, y: ct.cos(x),
    "tan": lambda x, y: ct.tan(x / 2),
    "sinh": lambda x, y: ct.sinh(x),
    "cosh": lambda x, y: ct.cosh(x),
    "tanh": lambda x, y: ct.tanh(x),
    "erf": lambda x, y: ct.erf(x),
    "pow": lambda x, y: x**y + (-x) ** 3,
    "atan2": lambda x, y: ct.atan2(x - 1, y - 1),
    "where": lambda x, y: ct.where(x > y, x * x, y),
    "cast": lambda x, y: (4 * x).astype(ct.int32).astype(y.dtype) * y + ct.floor(x) * ct.ceil(y),
    "broadcast": lambda x, y: x[:1] * y[:, :1],
    "reshape": lambda x, y: ct.transpose(x).reshape((4, 8)),
    "permute": lambda x, y: ct.permute(x.reshape((2, 4, 4)), (1, 2, 0)).reshape((4, 8)),
    "cat": lambda x, y: ct.cat((y[2:], x[:2]), 0),
    "extract": lambda x, y: y * ct.extract(x, (ct.bid(0) + 1, ct.bid(0) + 5), (1, 1)),
    "reduce": lambda x, y: x * ct.sum(x, 0) * ct.max(y) + ct.prod(x, 0) + ct.min(y, 0),
    "reduce custom": lambda x, y: y * ct.reduce(x, 0, lambda a, b: ct.sqrt(a * a + b * b), 0),
    "reduce argmax": lambda x, y: y * ct.argmax(x, 0),
    "scan": lambda x, y: ct.cumsum(x, 1) * ct.cumsum(y, 0, reverse=True),
    "scan product": lambda x, y: ct.cumprod(x, 1, reverse=True) + ct.cumprod(y, 0),
    "scan pairs": lambda x, y: ct.scan((x, y), 1, lambda a, b, c, d: (a * c, b * c + d), (1, 0))[1],
    "mma": lambda x, y: ct.mma(x[:, :4], y, x),
    "mma batched": lambda x, y: (x.reshape((2, 4, 4)) @ y.reshape((2, 4, 4))).reshape((4, 8)),
    "fma": lambda x, y: ct.fma(x, y, x) * ct.fma(y[:1], 3, x),
    "copysign": lambda x, y: ct.copysign(x - 1, y - 1) * y,
    "maximum clip": lambda x, y: ct.clip(x, 0.8, y),
    "rint": lambda x, y: ct.round(3 * x) * y + ct.trunc(3 * y) * x + x * ct.argsort(y),
    "flip": lambda x, y: ct.flip(x) * ct.flip(y, 1),
    "take": lambda x, y: ct.take_along_axis(x, (9 * y).astype(ct.int32) - 8) * y,
    "take table": lambda x, y: ct.exp(ct.take_along_axis(x[0], (4 * y).astype(ct.int32), None)),
    "take topk": lambda x, y: ct.cat((ct.topk(x, 4)[0], ct.topk(y, 4, largest=False)[0]), 1) * y,
    "take odd": lambda x, y: y * ct.sum(ct.topk(ct.flip(x[:3, :7]), 5)[0] * ct.sort(y[:3, 1:6])),
    "scatter_add": lambda x, y: y * ct.bincount((5 * y).astype(ct.int32), x, minlength=8),
    "where sort": lambda x, y: ct.sort(x - 1, 0) * ct.sort(y - 1, 1, descending=True),
}


@ct.kernel
def apply(x, y, out, function: ct.Constant):
    ct.store(out, (0, 0), function(ct.load(x, (0, 0), (4, 8)), ct.load(y, (0, 0), (4, 8))))


@pytest.mark.parametrize("name", SMOOTH)
def test_against_central_differences(name):
    x, y, out = np.random.default_rng(1).uniform(0.5, 2, (3, 4, 8))
    problem = Problem(apply, (1,), (x, y, out, SMOOTH[name]))
    assert name.split()[0] in {op.kind.name for op in problem.ir.body.walk()}
    problem.check()


@pytest.mark.parametrize("name", SMOOTH)
def test_float32_on_the_simulator_agrees_with_float64(name):
    arrays = np.random.default_rng(1).uniform(0.5, 2, (3, 4, 8)).astype(np.float32)
    narrow, wide = (
        Problem(apply, (1,), (*arrays.astype(dtype), SMOOTH[name])) for dtype in ("f4", "f8")
    )
    found = narrow.gradients("sim:sm_80")
    np.testing.assert_allclose(found, wide.gradients(), rtol=1e-4, atol=1e-5)


def test_every_op_has_a_rule_or_needs_none():
    """A new op fails this test until its gradient has been thought about."""
    walked = "fma if_ for_ while_ load store gather scatter atomic"
    views = "slice_ flatten strided list_item"
    refused = "bitcast inline_ptx atomic_cas scratch"
    no_float_operand = """and_ or_ xor not_ shl shr floordiv cdiv popcount assume constant
        undefined iota bid num_blocks extent stride list_length"""
    no_result = "assert_ print_ grid_dependency"
    names = " ".join([walked, views, refused, no_float_operand, no_result]).split()
    groups = [*(getattr(ops, name) for name in names), *RULES, *SUMS, *UNARY, *BINARY, *FLAT]
    assert sorted(groups, key=str) == sorted(ops.ALL, key=str)
    assert {kind.name for kind in RULES | SUMS | UNARY | BINARY} <= set(SMOOTH)


def gradients(function, x, y=0.0, dtype=np.float32):
    """Of the sum of `function` over a tile whose rows are all `x` and all `y`."""
    x, y = (np.tile(np.resize(np.array(v, dtype), 8), (4, 1)) for v in (x, y))
    problem = Problem(apply, (1,), (x, y, np.zeros((4, 8), dtype), function), wrt=[0, 1])
    problem.weights = {0: np.zeros_like(x), 1: np.zeros_like(x), 2: np.ones_like(x)}
    return [g[0].tolist() for g in problem.gradients("sim:sm_80")]


def test_ties_share_and_a_skipped_nan_gets_nothing():
    x, y = [1, 2, 3, np.nan], [1, 3, 2, 5]
    assert gradients(SMOOTH["maximum"], x, y) == [[0.5, 0, 1, 0] * 2, [0.5, 1, 0, 1] * 2]
    top, _ = gradients(lambda x, y: y + ct.max(x, 1, keepdims=True), [7, 1, 7, np.nan])
    assert top == [2, 0, 2, 0] * 2


def test_a_product_with_zeros():
    def product(x, y):
        return y + ct.prod(x, 1, keepdims=True) / 8

    assert gradients(product, [2, 0, 3, 1, 1, 1, 1, 1])[0] == [0, 6, 0, 0, 0, 0, 0, 0]
    assert gradients(product, [2, 0, 3, 0, 1, 1, 1, 1])[0] == [0] * 8


def test_singular_points():
    assert gradients(lambda x, y: abs(x), [-2, 0])[0] == [-1, 0] * 4
    assert gradients(lambda x, y: x**y, 0, [0, 2]) == [[0] * 8, [0] * 8]
    assert gradients(lambda x, y: ct.sigmoid(x), [-200, 200])[0] == [0] * 8
    guarded, _ = gradients(lambda x, y: ct.where(x > 0, ct.sqrt(x), 0), [-1, 0, 4, 1])
    assert guarded == [0, 0, 0.25, 0.5] * 2


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_casts_pass_the_gradient_on(dtype):
    def square(x, y):
        wide = x.astype(ct.float64)
        return (wide * wide).astype(ct.float16).astype(x.dtype)

    assert gradients(square, [1, -3], dtype=dtype)[0] == [2, -6] * 4


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_is_recognised_in_every_dtype(dtype, descending):
    """If this is refused, `autodiff.sorting` no longer matches the IR of `ct.sort`."""
    x = [3, -1, np.nan, -np.inf, 2, 5, 0, -7]
    found, _ = gradients(lambda x, y: ct.sort(x, 1, descending=descending) * y, x, range(8), dtype)
    ranks = np.argsort(np.argsort(x))
    assert found == list(7 - ranks if descending else ranks)


@pytest.mark.parametrize("name", ["take", "take table", "scatter_add"])
def test_a_deterministic_adjoint_adds_no_floats_by_atomics(name):
    x, y, out = np.random.default_rng(1).uniform(0.5, 2, (3, 4, 8))
    problem = Problem(apply, (1,), (x, y, out, SMOOTH[name]))
    for deterministic in False, True:
        kinds = {op.kind for op in problem.adjoint(deterministic=deterministic).kernel.body.walk()}
        assert (ops.scatter_add in kinds) != deterministic
    problem.check(deterministic=True)


def test_a_gradient_of_any_size_passes_through_a_lookup():
    def function(x, y):
        return ct.log(ct.take_along_axis(ct.exp(-x[0]), y.astype(ct.int32), None))

    found, _ = gradients(function, 700, [0, 0, 5, -1], np.float64)
    np.testing.assert_allclose(found, [-16, 0, 0, 0, 0, -8, 0, -8])


def test_the_two_8_bit_floats_mix():
    def function(x, y):
        return ct.mma(x[:, :4].astype(ct.float8_e5m2), y.astype(ct.float8_e4m3fn), 0 * y)

    assert gradients(function, 2, 3) == [[24] * 4 + [0] * 4, [8] * 8]


def test_padding_with_an_infinite_derivative_stays_out_of_sums():
    @ct.kernel
    def kernel(x, scale, w, out):
        rows = ct.load(x, (0, 0), (4, 4))
        unit = rows * ct.rsqrt(ct.sum(rows * rows, 1, keepdims=True))  # NaN in the padded row.
        ct.store(out, (0, 0), (unit * ct.load(scale, 0, 4)) @ ct.load(w, (0, 0), (4, 4)))

    Problem(kernel, (1,), (normal(3, 4), normal(4), normal(4, 4), normal(3, 4, seed=1))).check()


def test_the_bits_of_a_float_are_refused_only_on_a_path_to_a_result():
    def cleared(x):
        return ct.bitcast(ct.bitcast(x, ct.int32) & 0x7FFFFFFF, ct.float32)

    with pytest.raises(TileGradientError, match=r"(?s)bits of a float.*0x7FFFFFFF"):
        gradients(lambda x, y: cleared(x), 1)
    assert gradients(lambda x, y: ct.where(cleared(x) > 1, x, y), [-2, 1])[0] == [1, 0] * 4


@ct.kernel
def matmul(a, b, c, operand: ct.Constant):
    i, j, total = ct.bid(0), ct.bid(1), ct.zeros((64, 64), ct.float32)
    for k in range(ct.num_tiles(a, 1, (64, 32))):
        left, right = ct.load(a, (i, k), (64, 32)), ct.load(b, (k, j), (32, 64))
        total = ct.mma(left.astype(operand), right.astype(operand), total)
    ct.store(c, (i, j), total.astype(c.dtype))


@pytest.mark.parametrize(
    ("dtype", "operand", "sm"),
    [
        (np.float16, ct.float16, 80),
        (ml_dtypes.bfloat16, ct.bfloat16, 90),
        (np.float32, ct.tfloat32, 80),
        (np.float32, ct.float8_e4m3fn, 90),
    ],
)
def test_the_adjoint_of_a_product_uses_tensor_cores(dtype, operand, sm):
    rng = np.random.default_rng(0)
    a, b, g = (rng.integers(-3, 4, s).astype(dtype) for s in [(72, 48), (48, 80), (72, 80)])
    problem = Problem(matmul, (2, 2), (a, b, g.copy(), operand), wrt=[0, 1])
    problem.weights = {0: 0 * a, 1: 0 * b, 2: g}
    da, db = problem.gradients(f"sim:sm_{sm}")
    a, b, g = (x.astype(np.float32) for x in (a, b, g))
    np.testing.assert_array_equal(da, g @ b.T)
    np.testing.assert_array_equal(db, a.T @ g)
    derived = problem.adjoint()
    compiled = ct.compile(derived.kernel, problem.arguments(derived), arch=f"sm_{sm}")
    assert "mma" in compiled.ptx and "scratch" not in str(compiled.ir)
    assert not ptxas.assemble(compiled.ptx, f"sm_{sm}" + "a" * (sm == 90)).notes
