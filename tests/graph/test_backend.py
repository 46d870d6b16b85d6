"""The back end, op by op and at its edges, against eager torch."""

import functools
import inspect

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import tilec
from tilec.graph.backend.decompositions import decompositions
from tilec.graph.backend.partition import partition
from tilec.graph.backend.segment import BackendOptions

PICKS = torch.tensor([[2, 0, 5], [1, 1, 3]])


def overwrite(x, w):
    y = x * 2
    y[:, 1, ::2] = w[0, 0, 0, 0]
    y[0].add_(x[1])
    y[y > 1] = 0.5
    return y, y.index_put((PICKS[1] % 2, PICKS[1]), x[0, 0], accumulate=True)


# Each takes x of shape (2, 4, 7, 6) and w of shape (4, 2, 3, 3).
CASES = {
    "activations": lambda x, w: [
        f(x) for f in (F.relu, F.gelu, F.silu, F.elu, F.leaky_relu, F.hardswish, F.softplus, F.mish)
    ],
    "arithmetic": lambda x, w: [
        2 - x / 3, x.abs() ** 1.5, x.clamp(-1, 0.5), torch.add(x, x[0], alpha=2), x.sin().asin(),
        (x * 9).long().div(4, rounding_mode="trunc"), (x * 9).int() % -3, x.round(), x.sign(),
        torch.where(x > 0, x, x.flip(0) >= 0.5), (x > 0) & ~(x.half() > 1),
        x.double().exp().float(),
    ],
    "reductions": lambda x, w: [
        x.sum(), x.mean((0, 2)), x.var(1), x.amax(-1, True), *x.min(2), x.argmax(), (x > 2).any(1),
        x.logsumexp(0), x.cumsum(2), x.softmax(1), x.log_softmax(-1), x.norm(dim=1), x.max(),
        *x.topk(3, 2), x.masked_fill(x < 0, -torch.inf).topk(6).values.clamp(min=-1),
    ],
    "shapes": lambda x, w: [
        x.permute(3, 0, 2, 1).reshape(-1, 8) + 1, torch.cat([*x.chunk(2, 1), x], 1), x.roll(2, -1),
        x.repeat(2, 1, 1, 2), F.pad(x, (1, -2, 0, 3), value=2), F.pad(x, (2, 1, 1, 0), "reflect"),
        x.tril(), x.diagonal(1, 2, 3) * 2, torch.stack(x.unbind(1)[::2]), F.pixel_shuffle(x, 2),
    ],
    "indexing": lambda x, w: [
        x[:, PICKS % 4, :, -PICKS], x.index_select(2, PICKS[0]), F.embedding(PICKS, x[0, 0]),
        x[0, 0].gather(1, PICKS), x[0, 0].scatter_add(1, PICKS, x[1, 1, :2, :3]),
        F.one_hot(PICKS, 7),
    ],
    "mutation": overwrite,
    "convolutions": lambda x, w: [
        F.conv2d(x, w, w[:, 0, 0, 0], 2, (1, 2), (2, 1), 2), F.conv2d(x, w[:, :1], groups=4),
        F.conv_transpose2d(x, w, None, 2, 1, 1, 2), F.conv1d(x[:, :2, 0], w[:, :, 0], padding=1),
        F.conv2d(x[:, :2].contiguous(memory_format=torch.channels_last), w, stride=2),
    ],
    "pooling": lambda x, w: [
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool2d(x, 2, 1, 0, 2),
        F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool3d(x, 2),
        F.adaptive_avg_pool2d(x, (3, 4)), F.interpolate(x, scale_factor=2),
        F.interpolate(x, (9, 4), mode="bilinear"),
    ],
    "norms": lambda x, w: [
        F.layer_norm(x, (7, 6), x[0, 0], x[1, 1]), F.group_norm(x, 2, w[:, 0, 0, 0]),
        F.rms_norm(x, (6,)), F.batch_norm(x, None, None, w[:, 0, 0, 0], training=True),
    ],
    "losses": lambda x, w: [
        F.cross_entropy(x[0, 0, :3], PICKS[0], x[1, 1, 0].detach().abs(), ignore_index=0),
        F.cross_entropy(x[0, 0, :3], PICKS[1], reduction="none"),
        F.nll_loss(x[0, 0, 0], PICKS[0, 0]),
    ],
    "products": lambda x, w: [
        x @ x.mT, F.linear(x, x[0, 0], x[0, 0, :, 0]), x @ x[0, 0, 0],
        torch.baddbmm(x[0, :, :, :1], x[0], x[1].mT, beta=2, alpha=0.5),
    ],
    "attention": lambda x, w: [
        F.scaled_dot_product_attention(x, x * 0.5, -x, is_causal=True),
        F.scaled_dot_product_attention(
            x, x[:, :2, :6], x[:, 2:, 1:], x[0, 0] > 0.8, enable_gqa=True
        ),
    ],
}  # fmt: skip


@pytest.mark.parametrize("with_gradients", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", CASES)
def test_ops_agree_with_eager(compile_strictly, name, with_gradients):
    inputs = [torch.randn(s, requires_grad=with_gradients) for s in ((2, 4, 7, 6), (4, 2, 3, 3))]
    with tilec.device("sim:sm_80" if with_gradients else "interpreter"):
        found, wanted = compile_strictly(CASES[name])(*inputs), CASES[name](*inputs)
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)
        if with_gradients:
            pulls = {i: torch.randn_like(y) for i, y in enumerate(wanted) if y.requires_grad}
            found, wanted = (
                torch.autograd.grad(
                    [ys[i] for i in pulls], inputs, [*pulls.values()], materialize_grads=True
                )
                for ys in (found, wanted)
            )
            torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["activations", "reductions", "shapes", "convolutions", "products"]
)
def test_ops_agree_at_sizes_for_which_no_plan_was_made(compile_strictly, name):
    compiled, w = compile_strictly(CASES[name]), torch.randn(4, 2, 3, 3)
    for shape in ((2, 4, 10, 6), (3, 4, 14, 10), (5, 4, 18, 14), (7, 4, 32, 22)):
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x, w), CASES[name](x, w), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dynamic", [None, True])
def test_batch_sizes_may_change_in_training(compile_strictly, dynamic):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.LayerNorm(8), nn.GELU())

    def loss(x):
        return model(x).sum() / x.shape[0]

    compiled = compile_strictly(loss, dynamic)
    for batch in (5, 7, 15, 7):
        x, made = torch.randn(batch, 3, 4), len(compile_strictly.plans)
        found, wanted = (
            (y := f(x), *torch.autograd.grad(y, model.parameters())) for f in (compiled, loss)
        )
        torch.testing.assert_close(found, wanted)
    assert len(compile_strictly.plans) == made == (2 if dynamic else 4)


def test_python_numbers_may_change(compile_strictly):
    def function(x, scale, count):
        return x[:count] * scale + count

    compiled, x = compile_strictly(function), torch.randn(9)
    for numbers in ((0.5, 2), (1.5, 3), (2.5, 7), (0.5, 7)):
        torch.testing.assert_close(compiled(x, *numbers), function(x, *numbers))


def with_gaps(x):
    y = (x + 1).cummax(1).values.T
    return torch.linalg.cholesky(y @ y.T + torch.eye(4)).relu(), x[:2] * 2


def test_an_op_with_no_lowering_runs_in_torch(compile_strictly):
    x = torch.randn(5, 4)
    with pytest.warns(UserWarning, match="no lowering") as caught:
        torch.testing.assert_close(compile_strictly(with_gaps, fallback=True)(x), with_gaps(x))
    (message,) = (str(w.message) for w in caught if "no lowering" in str(w.message))
    assert "aten.cummax" in message and "aten.linalg_cholesky_ex" in message
    assert len(compile_strictly.plans) == 3


def test_without_fallback_it_is_an_error_with_the_line(compile_strictly):
    with pytest.raises(Exception, match=r"no lowering for aten\.cummax") as caught:
        compile_strictly(with_gaps)(torch.randn(5, 4))
    error = caught.value.inner_exception
    assert isinstance(error, tilec.TileUnsupportedFeatureError)
    assert (error.loc.filename, error.loc.line) == (
        __file__,
        inspect.getsourcelines(with_gaps)[1] + 1,
    )


def test_an_unknown_option_is_refused(compile_strictly):
    with pytest.raises(Exception, match="no option 'fall_back'"):
        compile_strictly(lambda x: x + 1, fall_back=True)(torch.ones(2))


def test_results_keep_torch_s_strides_and_aliases(compile_strictly):
    def function(x):
        y = x.T + 1
        x.mul_(2)
        return y, y[1], y.contiguous(), x.view(-1)

    x, twin = torch.arange(12.0).view(3, 4), torch.arange(12.0).view(3, 4)
    found, wanted = compile_strictly(function)(x), function(twin)
    torch.testing.assert_close((x, *found), (twin, *wanted), check_stride=True)
    assert found[1].data_ptr() == found[0][1].data_ptr() and found[3].data_ptr() == x.data_ptr()


def test_weights_may_start_at_any_byte(compile_strictly):
    x = torch.frombuffer(
        bytearray(b"!" + torch.arange(6.0).numpy().tobytes()), dtype=torch.float32, offset=1
    )
    assert x.data_ptr() % 4
    assert compile_strictly(lambda x: x + 1)(x).tolist() == [1, 2, 3, 4, 5, 6]


def test_a_lazily_negated_input(compile_strictly):
    x = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert x.is_neg() and compile_strictly(lambda x: x + 1)(x).tolist() == [-1, 5]


def test_as_strided_sees_the_gaps_of_a_tensor(compile_strictly):
    def function(x):
        x[1:].mul_(2)
        spaced = torch.empty_strided((4, 4), (8, 1)).copy_(x)
        return x.as_strided((3,), (10,)) + 1, spaced.as_strided((4,), (9,)) + 1

    x, twin = (torch.arange(32.0).view(4, 8)[:, ::2] for _ in range(2))
    torch.testing.assert_close((compile_strictly(function)(x), x), (function(twin), twin))


class DelayedScale(torch.autograd.Function):
    """Its gradient reads a buffer and then updates it, as training in 8-bit floats does."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        (scale,) = ctx.saved_tensors
        found = (grad + 1).cummax(0).values * scale
        scale.copy_(grad)
        return found, None


@pytest.mark.filterwarnings("ignore:tilec has no lowering", "ignore:.*should not be instantiated")
@pytest.mark.parametrize("fuse", [True, False])
def test_a_gradient_reads_a_buffer_before_it_updates_it(compile_strictly, fuse):
    x, scale = torch.ones(3, requires_grad=True), torch.full((3,), 5.0)
    function = compile_strictly(lambda *xs: DelayedScale.apply(*xs), fallback=True, fuse=fuse)
    function(x, scale).backward(torch.ones(3))
    assert (x.grad.tolist(), scale.tolist()) == ([10] * 3, [1] * 3)


def test_work_on_another_device_stays_in_torch(compile_strictly):
    function = compile_strictly(lambda x: (x + 1).to("meta") * 2, fallback=True)
    with pytest.warns(UserWarning, match="on meta"):
        assert function(torch.ones(3)).is_meta


def test_an_op_may_lose_its_lowering_at_another_size(compile_strictly):
    def power(x):
        return x.long() ** (len(x) * 2)

    small, large = torch.randn(8), torch.randn(48)
    compiled = compile_strictly(power, dynamic=True, fallback=True)
    torch.testing.assert_close(compiled(small), power(small))
    with pytest.warns(UserWarning, match=r"no lowering.*pow"):
        torch.testing.assert_close(compiled(large), power(large))

    torch.compiler.reset()
    compiled = compile_strictly(power, dynamic=True)
    compiled(small)
    with pytest.raises(tilec.TileUnsupportedFeatureError, match=r"no lowering.*pow"):
        compiled(large)


def test_unfused_each_op_has_a_plan(compile_strictly):
    def function(x):
        return (x.T @ x + 1).max(0).values.exp()

    x = torch.randn(5, 4)
    torch.testing.assert_close(compile_strictly(function, fuse=False)(x), function(x))
    assert [len(plan.kernels) for plan in compile_strictly.plans] == [1, 1, 1, 1]


def test_dropout_follows_torch_s_seed(compile_strictly):
    dropout = compile_strictly(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    (first, second), later = dropout(x), dropout(x)[0]
    torch.manual_seed(1)
    assert torch.equal(first, dropout(x)[0])
    assert not torch.equal(first, second) and not torch.equal(first, later)
    assert abs((first == 0).float().mean() - 0.25) < 0.03 and abs(first.mean() - 1) < 0.04
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_tf32_follows_torch_s_setting(compile_strictly, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    compiled = compile_strictly(lambda x, w: (F.conv1d(x, w), x[0] @ w[0].T))
    for precision in ("ieee", "tf32"):
        matmul.fp32_precision = precision
        compiled(torch.randn(1, 16, 8), torch.randn(16, 16, 8))
        uses = ["tf32" in kernel.compiled.ptx for kernel in compile_strictly.plans[-1].kernels]
        assert uses == [precision == "tf32"] * 2


def flash(grad, q, k, v):
    out, *state, _ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    backward = torch.ops.aten._scaled_dot_product_flash_attention_backward
    return out, *backward(grad, q, k, v, out, *state[:5], 0.0, True, *state[5:])


def efficient(grad, q, k, v):
    out, *state = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, None, True, 0.0, True
    )
    backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward
    return out, *backward(grad, q, k, v, None, out, *state, 0.0, [True] * 3 + [False], True)[:3]


def cudnn(grad, q, k, v):
    forward = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, sums, *lengths, seed, offset, _ = forward(q, k, v, None, True, 0.0, True)
    backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
    return out, *backward(grad, q, k, v, out, sums, seed, offset, None, *lengths, 0.0, True)


@pytest.mark.parametrize("form", [flash, efficient, cudnn])
def test_the_forms_of_attention_that_torch_picks_on_a_gpu(form):
    """Torch cannot run them on the CPU, but it can trace them."""
    grad, *inputs = torch.randn(4, 2, 3, 20, 8).clone().unbind()
    module = make_fx(form, decompositions(), tracing_mode="fake")(grad, *inputs)
    with tilec.device("interpreter"):
        found = partition(module, BackendOptions(fallback=False))(grad, *inputs)
    out, pull_back = torch.func.vjp(
        lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True), *inputs
    )
    torch.testing.assert_close(tuple(found), (out, *pull_back(grad)))


@pytest.mark.parametrize("norm_first", [False, True])
def test_torch_s_transformer_modules_in_inference(compile_strictly, norm_first):
    """Here they call ops that are whole layers."""
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        16, 2, 24, 0, activation, batch_first=True, norm_first=norm_first
    ).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1) if norm_first else None

    def function(x):
        attend = functools.partial(layer.self_attn, x, x, x)
        return layer(x), layer(x, mask, padding), attend(padding), attend(need_weights=False)[0]

    with torch.no_grad():
        x = torch.randn(2, 5, 16)
        torch.testing.assert_close(compile_strictly(function)(x), function(x))
