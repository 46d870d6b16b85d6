"""Running maxima and chained products: values against torch in float64, and what they cost."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch

import tilec as ct
from tests import workloads
from tests.autodiff import chained
from tests.autodiff.chained import Style
from tests.autodiff.harness import Problem, check, normal
from tilec.ir import ops

F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
TOLERANCES = {F16: 2e-3, BF16: 2e-2, F32: 1e-5, F64: 1e-12}
STYLES = {
    "plain": Style(),
    "scaled scores": Style("scores", causal=True),
    "scaled maximum": Style("maximum", results="lse"),
    "scaled difference": Style("difference", causal=True, results="lse"),
    "soft cap": Style(cap=2.0),
    "bias": Style(bias=True, results="lse"),
    "safe level": Style(bias=True, guard="level"),
    "choice": Style(bias=True, guard="choice"),
    "skipped tiles": Style(skips=True),
    "partial sums": Style(results="partial"),
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def noise(dtype, *shapes):
    return [normal(*shape, seed=i).astype(dtype) for i, shape in enumerate(shapes)]


def has_tape(problem):
    return any(op.kind is ops.scratch for op in problem.adjoint().kernel.body.walk())


def derived(kernel, grid, inputs, cotangents, *rest, device="interpreter"):
    outputs = [np.zeros_like(g) for g in cotangents]
    problem = Problem(kernel, grid, (*inputs, *outputs, *rest), range(len(inputs)))
    problem.weights = dict(enumerate([*map(np.zeros_like, inputs), *cotangents]))
    problem.adjoint = functools.cache(problem.adjoint)
    assert not has_tape(problem)
    return problem.gradients(device)


def in_torch(function, inputs, cotangents):
    leaves = [torch.tensor(x.astype(F64), requires_grad=True) for x in inputs]
    pairs = zip(function(*leaves), cotangents, strict=True)
    loss = sum((y * torch.tensor(g.astype(F64))[..., : y.shape[-1]]).sum() for y, g in pairs)
    return [x.numpy() for x in torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_close(found, expected, dtype):
    for got, true in zip(found, expected, strict=True):
        assert np.isfinite(true).all()
        np.testing.assert_allclose(got, true, 0, TOLERANCES[dtype] * abs(true).max())


class Attention:
    """Two ragged blocks of queries, and three and a half tiles of keys."""

    def __init__(self, style, dtype=F16, tiles=(16, 16, 16)):
        tm, tn, d = self.tiles = tiles
        m, n = 2 * tm - 3, 7 * tn // 2
        self.style, self.dtype, self.scale = style, dtype, 0.25
        *self.inputs, out = noise(dtype, (m, d), (n, d), (n, d), (m, n), (m, d))
        self.cotangents = [out, *noise(F32, (m, 2))]

    def derived(self, device="interpreter"):
        rest = self.scale, *self.tiles, self.style
        return derived(chained.attention, (2,), self.inputs, self.cotangents, *rest, device=device)

    def expected(self):
        def function(*inputs):
            return chained.attention_in_torch(*inputs, self.scale, self.tiles[1], self.style)

        return in_torch(function, self.inputs, self.cotangents)

    def check(self, device="interpreter"):
        assert_close(self.derived(device), self.expected(), self.dtype)


@pytest.mark.parametrize("dtype", [F16, long(BF16), long(F32)])
@pytest.mark.parametrize("style", STYLES)
def test_attention(style, dtype):
    Attention(STYLES[style], dtype).check()


@pytest.mark.parametrize("style", ["scaled scores", long("bias"), long("safe level")])
def test_attention_whose_keys_are_taken_in_pieces(style):
    Attention(STYLES[style], tiles=(128, 256, 16)).check()


@pytest.mark.long
@pytest.mark.parametrize(("style", "dtype", "sm"), [("bias", F16, 90), ("scaled scores", BF16, 80)])
def test_attention_compiled(style, dtype, sm):
    case = Attention(STYLES[style], dtype, (128, 128, 64))
    case.cotangents[0][:, 5] = 0  # So the careful products run too.
    case.check(f"sim:sm_{sm}")


@pytest.mark.parametrize("guard", ["level", "choice"])
def test_rows_that_see_no_key_or_only_late_ones(guard):
    case = Attention(Style(bias=True, guard=guard))
    case.inputs[3][3], case.inputs[3][4:9, :40] = -np.inf, -np.inf
    case.check()


@pytest.mark.parametrize("device", ["interpreter", long("sim:sm_80")])
def test_what_is_not_finite_does_no_harm_where_nothing_uses_it(device):
    case = Attention(Style(causal=True, bias=True))
    (q, k, v, bias), (g, _) = case.inputs, case.cotangents
    g[[3, 20]], g[:, 7] = 0, 0
    expected = case.expected()
    q[3], bias[20], k[30:], v[:, 7] = np.nan, -np.inf, np.inf, np.nan
    assert_close(case.derived(device), expected, F16)


@pytest.mark.parametrize("which", range(4))
def test_what_is_not_finite_shows_where_it_is_used(which):
    case = Attention(Style())
    [*case.inputs[:3], case.cotangents[0]][which][2, 2] = np.inf
    assert not np.isfinite(case.derived()[0][2]).any()


@pytest.mark.parametrize(("dtype", "size"), [(F16, 1e-30), (F16, 1e30), (BF16, 1e-30)])
def test_a_cotangent_of_any_size(dtype, size):
    case = Attention(Style(), dtype)
    case.cotangents[0] = case.cotangents[0].astype(F32) * F32(size)
    case.check()


def test_float32_arrays_keep_their_range_through_float16_products():
    @ct.kernel
    def twice(a, b, out):
        left, right = (ct.load(a, (0, 0), (16, 16)), ct.load(b, (0, 0), (16, 16)))
        zeros, right = ct.zeros((16, 16), ct.float32), right.astype(ct.float16)
        between = ct.mma(left.astype(ct.float16), right, zeros).astype(ct.float16)
        ct.store(out, (0, 0), ct.mma(between, right, zeros))

    g = np.geomspace(1e-30, 1e30, 256, dtype=F32).reshape(16, 16)
    found, _ = derived(twice, (1,), [np.ones((16, 16), F32), np.eye(16, dtype=F32)], [g])
    np.testing.assert_allclose(found, g, rtol=1e-3)


@pytest.mark.long
def test_large_scores_are_rounded_alike_in_both_loops():
    case = Attention(Style(causal=True), F32)
    case.inputs[0] *= 1e4
    case.inputs[1] *= 1e4
    case.scale = 0.3
    assert_close(case.derived("sim:sm_80")[2:3], case.expected()[2:3], F32)


def test_two_loops_in_a_row():
    *inputs, g = noise(F16, *[(2, 70, 16)] * 4)
    found = derived(workloads.attention, (3, 2), inputs, [g], 0.25, 32, 16, 16)

    def function(q, k, v):
        return [torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)]

    assert_close(found, in_torch(function, inputs, [g]), F16)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_two_sums(dtype):
    *inputs, gx, gy = noise(dtype, *[(140, 16)] * 6)
    found = derived(chained.two_sums, (2,), inputs, [gx, gy], 128, 128, 16)
    assert_close(found, in_torch(chained.two_sums_in_torch, inputs, [gx, gy]), dtype)


@pytest.mark.parametrize("dtype", [long(F16), BF16])
@pytest.mark.parametrize("name", chained.ACTIVATIONS)
def test_a_fused_mlp(name, dtype):
    ours, theirs = chained.ACTIVATIONS[name]
    *inputs, g = noise(dtype, (140, 16), (16, 300), (300, 16), (140, 16))
    found = derived(chained.mlp, (2,), inputs, [g], 128, 256, 16, ours)
    assert_close(found, in_torch(lambda x, up, down: [theirs(x @ up) @ down], inputs, [g]), dtype)


@pytest.mark.parametrize("dtype", [F32, long(F64)])
def test_a_softmax_over_long_rows(dtype):
    x, g = noise(dtype, (2, 100), (2, 100))
    found = derived(chained.long_softmax, (2,), [x * 9], [g], 16)
    assert_close(found, in_torch(lambda x: [x.softmax(1)], [x * 9], [g]), dtype)


@ct.kernel
def running(x, start, out, step: ct.Constant):
    top, total = ct.load(start, 0, 4), ct.load(start, 1, 4)
    for j in range(x.shape[0] // 4):
        top, total = step(top, total, ct.load(x, j, 4))
    ct.store(out, 0, top)
    ct.store(out, 1, total)


def stepping(term, decay=lambda top, higher: ct.exp(top - higher)):
    def step(top, total, x):
        higher = ct.maximum(top, x)
        return higher, total * decay(top, higher) + term(x, top, higher)

    return step


def usual_term(x, top, higher):
    return ct.exp(x - higher) * ct.sin(x)


NEAR_MISSES = {
    "another base": stepping(lambda x, top, higher: ct.exp2(x - higher)),
    "the old maximum": stepping(lambda x, top, higher: ct.exp(x - top)),
    "a plain term": stepping(lambda x, top, higher: ct.exp(x - higher) + 1),
    "a square": stepping(lambda x, top, higher: ct.exp(x - higher) ** 2),
    "a threshold": stepping(lambda x, top, higher: ct.where(x > higher - 1, ct.exp(x - higher), 0)),
    "other lanes": stepping(lambda x, top, higher: ct.sum(ct.exp(x - higher))),
    "a slower decay": stepping(usual_term, lambda top, higher: ct.exp((top - higher) * 0.999)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_sum_that_does_not_telescope(name):
    check(running, (1,), normal(28), normal(8), normal(8), NEAR_MISSES[name])


def test_a_maximum_that_is_given_and_stored():
    problem = Problem(running, (1,), (normal(28), normal(8) + 1, normal(8), stepping(usual_term)))
    problem.check()
    assert not has_tape(problem)


@ct.kernel
def tempered(x, heat, out):
    """Both loops follow one maximum, which is stored, and the temperature has a gradient."""
    cold = ct.load(heat, 0, ()) / ct.load(heat, 1, ())
    top, total = ct.load(x, 0, 4), ct.load(x, 1, 4)
    for half in ct.static_iter(range(2)):
        for j in range(2 + half, x.shape[0] // 4, 2):
            part = ct.load(x, j, 4)
            higher = ct.maximum(top, part)
            total = total * ct.exp2((top - higher) * cold) + ct.exp2((part - higher) * cold)
            top = higher
    ct.store(out, 0, top * total)


def test_a_learnt_temperature():
    problem = Problem(tempered, (1,), (normal(36), np.array([3.0, 2.0]), normal(4)))
    problem.check()
    assert not has_tape(problem)


def test_blocks_that_take_turns():
    *inputs, g = noise(F16, *[(1, 40, 16)] * 4)
    problem = Problem(workloads.attention, (3, 1), (*inputs, g, 0.25, 16, 16, 16), [0, 1, 2])
    found, expected = (problem.gradients(deterministic=x) for x in (True, False))
    assert_close(found, expected, F32)


def test_ties_of_a_running_maximum_share_as_each_maximum_does():
    x = np.array([[1, 2, 0, 0], [3, 2, 0, 0], [3, 1, 0, 5], [3, 2, 0, 0]], F32)
    start, g = np.array([0, 0, 0, 5, 1, 1, 1, 1], F32), np.array([8] * 4 + [0] * 4, F32)
    dx, dstart = derived(running, (1,), [x.ravel(), start], [g], stepping(usual_term))
    assert dx.reshape(4, 4).T.tolist() == [[0, 2, 2, 4], [2, 2, 0, 4], [0.5, 1, 2, 4], [0, 0, 4, 0]]
    assert dstart.tolist() == [0, 0, 0.5, 4, 0, 0, 0, 0]


@ct.kernel
def guarded_by_other_weights(x, out):
    top = ct.full((), -np.inf, x.dtype)
    total = mixed = ct.zeros((), x.dtype)
    for j in range(x.shape[0] // 4):
        part = ct.load(x, j, 4)
        higher = ct.maximum(top, ct.max(part))
        weights, decay = ct.exp(part - higher), ct.exp(top - higher)
        total = total * decay + ct.sum(ct.where(part > 99, weights, 0))
        top, mixed = higher, mixed * decay + ct.sum(weights * part)
    ct.store(out, 0, mixed / ct.where(total == 0, 1, total))


def test_a_total_of_zero_beside_a_sum_that_is_not():
    check(guarded_by_other_weights, (1,), normal(12), normal(1))


def halves(*shapes, dtype=F16):
    return [np.empty(shape, dtype) for shape in shapes]


def launch_of(name):
    """At a real size: the kernel, its arguments, and the inputs that have gradients."""
    rows = (4096, 128)
    if name == "two loops":
        workload = workloads.attention_workload(128, 16, 4096)
        return workload.kernel, workload.args, ["q", "k", "v"]
    if name in chained.ACTIVATIONS:
        arrays = halves(rows, (128, 512), (512, 128), rows, dtype=BF16)
        activation = chained.ACTIVATIONS[name][0]
        return chained.mlp, (*arrays, 128, 128, 128, activation), ["x", "up", "down"]
    arrays = *halves(rows, rows, rows, (4096, 4096), rows), np.empty((4096, 2), F32)
    wrt = ["q", "k", "v", "bias"] if STYLES[name].bias else ["q", "k", "v"]
    return chained.attention, (*arrays, 0.1, 128, 128, 128, STYLES[name]), wrt


@pytest.mark.parametrize(
    ("name", "sm"),
    [
        ("silu", 90),
        long("bias", 80),
        *(long(name, sm) for name in ("plain", "two loops", "gelu") for sm in (80, 90)),
    ],
)
def test_no_spill_and_no_workspace(name, sm):
    kernel, args, wrt = launch_of(name)
    grid = (32, 16) if name == "two loops" else (32,)
    compiled = ct.compile_adjoint(kernel, args, wrt=wrt, grid=grid, arch=f"sm_{sm}")
    assert compiled.program.workspace_bytes == 0 and "f64" not in str(compiled.ir)
    assert compiled.assembly.spill_bytes == 0 and not compiled.assembly.notes
