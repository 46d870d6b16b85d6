"""Whole models under `torch.compile`, with no fallback, against eager torch."""

import copy
import re
from unittest import mock

import pytest
import torch
from torch import nn

import tilec
from tests.graph import models
from tilec.runtime import variants


def kernels_of(plans):
    return [kernel for plan in plans for kernel in plan.kernels]


def with_op(kernels, *ops):
    return [kernel for kernel in kernels if set(ops) & set(kernel.ops)]


def check_inference(compile_strictly, model, x, dtype, device):
    """In float32, within 1e-3. In float16, about as near to float32 as eager float16 is."""
    with torch.no_grad():
        exact = model(x)
        model, x = models.in_dtype(dtype, model, x)
        with device:
            found = compile_strictly(model)(x)
        allowed = 1e-3 if dtype is torch.float32 else 2 * (model(x) - exact).abs().max()
    error = (found - exact).abs().max()
    print(
        f"largest error {error:.2e}, allowed {allowed:.2e}, largest value {exact.abs().max():.1f}"
    )
    assert found.dtype is dtype and error <= allowed
    kernels = kernels_of(compile_strictly.plans)
    for kernel in kernels:
        is_product = bool(with_op([kernel], "matmul", "conv", "attention"))
        has_tensor_cores = bool(re.search(r"mma\.sync|wgmma", kernel.compiled.ptx))
        assert has_tensor_cores == (is_product and dtype is torch.float16), kernel
    return kernels


TARGETS = [(torch.float32, "sim:sm_80"), (torch.float16, "sim:sm_90")]


def quick_on(quick):
    return [pytest.param(*x, marks=() if x == quick else pytest.mark.long) for x in TARGETS]


@pytest.mark.parametrize(("dtype", "device"), quick_on(TARGETS[1]))
def test_a_small_resnet(compile_strictly, dtype, device):
    kernels = check_inference(compile_strictly, *models.small_resnet(), dtype, tilec.device(device))
    assert len(with_op(kernels, "conv")) == 6 and len(kernels) == 9


@pytest.mark.parametrize(("dtype", "device"), quick_on(TARGETS[0]))
def test_a_small_gpt2(compile_strictly, dtype, device):
    kernels = check_inference(compile_strictly, *models.small_gpt2(), dtype, tilec.device(device))
    first, second = with_op(kernels, "attention")
    assert first.name == second.name and len(with_op(kernels, "matmul")) == 2 * 4 + 1


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "device"), TARGETS)
def test_resnet18(compile_strictly, dtype, device):
    simulator = tilec.device(device, check=False)
    kernels = check_inference(compile_strictly, *models.resnet18(), dtype, simulator)
    assert len(kernels) <= 30 and len(with_op(kernels, "conv", "matmul")) == 21


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "device"), TARGETS)
def test_distilgpt2(compile_strictly, dtype, device):
    simulator = tilec.device(device, check=False)
    kernels = check_inference(compile_strictly, *models.distilgpt2(), dtype, simulator)
    attention, products = with_op(kernels, "attention"), with_op(kernels, "matmul")
    assert len(kernels) <= 55 and (len(attention), len(products)) == (6, 25)
    assert len({k.name for k in attention}) == 1 and len({k.name for k in products}) <= 6


class SmallTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 32), nn.Parameter(torch.randn(12, 32))
        self.layer = nn.TransformerEncoderLayer(
            32, 2, 48, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(12)
        hidden = self.layer(self.tokens(tokens[:, :-1]) + self.places, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


def check_training_step(compile_strictly, model, x):
    twin, losses = copy.deepcopy(model), []
    for own, forward in ((model, compile_strictly(model)), (twin, twin)):
        losses.append(forward(x).square().mean())
        losses[-1].backward()
        torch.optim.SGD(own.parameters(), lr=0.1).step()
    torch.testing.assert_close(*losses)
    gradients = ({name: p.grad for name, p in m.named_parameters()} for m in (model, twin))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-4)
    assert len(compile_strictly.plans) == 2


def test_a_training_step_of_a_transformer(compile_strictly):
    with tilec.device("sim:sm_80"):
        check_training_step(compile_strictly, SmallTransformer(), torch.randint(50, (2, 13)))


@pytest.mark.long
def test_a_training_step_of_a_resnet(compile_strictly):
    with tilec.device("sim:sm_80"):
        check_training_step(
            compile_strictly, models.small_resnet()[0].train(), torch.randn(2, 3, 32, 32)
        )


TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
LAYER = {"num_hidden_layers": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
FAMILIES = {
    "Bert": TEXT | LAYER | NO_DROPOUT,
    "Llama": TEXT | LAYER | {"num_key_value_heads": 2, "use_cache": False},
    "T5Encoder": {
        "vocab_size": 99,
        "d_model": 32,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    },
    "ViT": TEXT | LAYER | {"image_size": 32, "patch_size": 8},
    "Swin": {
        "image_size": 32,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 4,
        "drop_path_rate": 0.0,
    },
    "ConvNext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "MobileNetV2": {"depth_multiplier": 0.1, "image_size": 32},
}


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_and_their_gradients(compile_strictly, family):
    import transformers

    kind = getattr(transformers, f"{family}Model")
    model = kind(kind.config_class(**FAMILIES[family])).eval()
    is_text = model.main_input_name == "input_ids"
    x = torch.randint(99, (2, 10)) if is_text else torch.randn(2, 3, 32, 32)
    options = {"attention_mask": torch.arange(10) < torch.tensor([[10], [7]])} if is_text else {}
    results = [run(x, **options).last_hidden_state for run in (compile_strictly(model), model)]
    pull, weights = torch.randn_like(results[0]), list(model.parameters())
    found, wanted = (torch.autograd.grad(y, weights, pull, materialize_grads=True) for y in results)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


def check_generation(compile_strictly, model, prompt, **options):
    """Every kernel's code for new arguments starts as a new variant, on any device."""
    options |= {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
    wanted, counts = model.generate(**prompt, **options, disable_compile=True), []
    model.forward = compile_strictly(model.forward)
    with mock.patch.object(variants, "_build", wraps=variants._build) as build:
        model.register_forward_hook(
            lambda *_: counts.append((len(compile_strictly.plans), build.call_count))
        )
        found = model.generate(**prompt, **options, disable_compile=True)
    print("plans and variants after each token:", counts[:5])
    assert torch.equal(found, wanted) and len(counts) == 32 and set(counts[3:]) == {counts[-1]}


@pytest.mark.long
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_small_model_generates_and_then_compiles_nothing(compile_strictly, cache):
    model = models.small_language_model(initializer_range=0.3).eval()
    prompt = {"input_ids": torch.randint(96, (1, 7))}
    check_generation(compile_strictly, model, prompt, cache_implementation=cache)


@pytest.mark.long
def test_a_published_model_generates_and_then_compiles_nothing(compile_strictly):
    check_generation(compile_strictly, *models.smol_lm())


@pytest.mark.long
def test_a_mixture_of_experts_trains_with_no_fallback(compile_strictly):
    """transformers compiles a grouped product only in bfloat16."""
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "use_cache": False}
    model = models.small_language_model("Mixtral", torch.bfloat16, **experts)
    twin, tokens, losses = copy.deepcopy(model), torch.randint(96, (2, 24)), []
    options = {"fallback": False, "on_plan": compile_strictly.plans.append}
    for own in (model, twin):
        optimiser = torch.optim.AdamW(own.parameters(), lr=torch.tensor(3e-3), foreach=False)
        forward, step = own, optimiser.step
        if own is model:
            forward, step = (
                compile_strictly(own),
                torch.compile(step, backend="tilec", options=options),
            )
        for _ in range(10):
            optimiser.zero_grad()
            (loss := forward(tokens, labels=tokens).loss).backward()
            step()
            losses.append(loss.item())
    print("losses:", losses[:10], losses[10:])
    assert losses[:10] == pytest.approx(losses[10:], abs=0.02) and losses[9] < losses[0] - 0.5
    assert len(compile_strictly.plans) == 3


@pytest.mark.long
def test_the_temporaries_of_a_training_step_grow_linearly(compile_strictly):
    """Nothing is launched. What the forward plan saves for the backward one counts too."""
    model, needs = models.small_language_model(use_cache=False, attention_dropout=0.1).train(), []
    for length in (256, 1280, 2560):
        tokens, plans = torch.randint(96, (1, length)), compile_strictly.plans
        with mock.patch("tilec.runtime.launching.launch"):
            compile_strictly(model, dynamic=False)(tokens, labels=tokens).loss.backward()
        allocations = (x for plan in plans[-2:] for x in plan._sequence.allocations)
        needs.append(sum(x.nbytes for x in allocations) / length)
    print("bytes for each token:", needs)
    # From 1,024 keys, blocks share them out to fill the GPU, which takes a fixed 2 MB. One byte for
    # each score of one head would add over a third.
    assert needs[1:] == pytest.approx([needs[0]] * 2, rel=0.15)
