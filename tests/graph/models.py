"""The back end's models: ResNet-18 in plain torch, and GPT-2 from transformers."""

import torch
from torch import nn


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shrink = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shrink) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNet(nn.Module):
    """With its defaults it is ResNet-18, and its parameters have the published names."""

    def __init__(self, width=64, stages=4, depth=2, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(3, 2, 1)
        for stage in range(stages):
            growth = 2 if stage else 1
            blocks = [ResidualBlock(width, width * growth, growth)]
            width *= growth
            blocks += [ResidualBlock(width, width, 1) for _ in range(depth - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.average, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(width, classes)

    def forward(self, x):
        x = self.pool(self.bn1(self.conv1(x)).relu())
        for name, layer in self.named_children():
            x = layer(x) if name.startswith("layer") else x
        return self.fc(self.average(x).flatten(1))


class Logits(nn.Module):
    """A language model, as a function from tokens to scores."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def resnet18():
    """The model with published weights, and its input."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval(), torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    tokens = torch.randint(50257, (1, 32), generator=torch.Generator().manual_seed(0))
    return Logits(model).eval(), tokens


def small_resnet():
    model = ResNet(width=16, stages=2, depth=1, classes=10)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):  # Their first values would hide a mix-up.
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model.eval(), torch.randn(1, 3, 32, 32)


def small_gpt2(layers=2):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_head": 2, "n_embd": 32, "n_positions": 32, "vocab_size": 99}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    return Logits(GPT2LMHeadModel(config)).eval(), torch.randint(99, (1, 20))


def in_dtype(dtype, model, x):
    return model.to(dtype), x.to(dtype) if x.is_floating_point() else x


def smol_lm():
    """A published Llama-style model of 135 million weights, and a prompt."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = AutoTokenizer.from_pretrained(name)(
        "The three longest rivers are", return_tensors="pt"
    )
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), prompt


def small_language_model(family="Llama", dtype=torch.float32, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(family.lower(), **(sizes | heads | more))
    return AutoModelForCausalLM.from_config(config, dtype=dtype)
