"""A decoding step and a training step of language models at real sizes, under `torch.compile`.

    python -m benchmarks.graph_steps [--arch sm_90] [--only Llama]

The models come from their published configurations, in bfloat16. Their tensors are zeros that
take no memory, and only the kernels that give integers run. Times on the GPU are estimates. Host
time is that of the compiled graph's own call over a stand-in driver, without Dynamo's guards.
"""

import argparse
import contextlib
import mmap
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
import transformers
from rich.console import Console
from rich.table import Table

import tilec
from benchmarks.ops_speed import DRAM_SHARE, TENSOR_SHARE
from tests.stand_in import StandIn, library
from tests.stand_in.libraries import posing
from tilec.codegen.target import CARDS
from tilec.graph.backend.segment import Segment
from tilec.ir.analysis.aliasing import written_params
from tilec.runtime import devices, launching
from tilec.runtime.estimates import estimate_launch
from tilec.runtime.libraries import Torch, torch_dtype

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
MODELS = {
    "Llama 3.2 1B": (
        "llama",
        (2048, 8192, 16, 32, 8),
        {"vocab_size": 128256, "tie_word_embeddings": True},
    ),
    "Llama 3 8B": ("llama", (4096, 14336, 32, 32, 8), {"vocab_size": 128256}),
    "Mixtral 8x7B": ("mixtral", (4096, 14336, 32, 32, 8), {"vocab_size": 32000}),
}
CACHED_TOKENS, TRAINED_TOKENS = 4096, 4096
NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE.


def untouched(shape, strides, dtype):
    """Zeros that take address space, and no memory."""
    size = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True) if n)
    pages = mmap.mmap(-1, size * dtype.itemsize, mmap.MAP_PRIVATE | NO_RESERVE)
    return torch.frombuffer(pages, dtype=dtype).as_strided(shape, strides).detach()


def build(name, layers=None):
    family, sizes, more = MODELS[name]
    sizes = dict(zip(SIZES.split(), sizes, strict=True)) | more
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model._apply(lambda x: untouched(x.shape, x.stride(), x.dtype))
    model.tie_weights()
    return model


def active_weights(model):
    """The numbers that multiply each token: no table that is only looked up, and no idle expert."""
    config, table = model.config, model.get_input_embeddings().weight
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    counts = (x.numel() * (share if x.ndim == 3 else 1) for x in model.parameters())
    return sum(counts) - (0 if model.lm_head.weight is table else table.numel())


@dataclass
class Step:
    run: object  # Takes the compiled model.
    least_bytes: float
    least_flops: float


def decoding(model):
    config, weights = model.eval().config, active_weights(model)
    width = config.hidden_size // config.num_attention_heads
    cache = transformers.StaticCache(config=config, max_cache_len=CACHED_TOKENS)
    cache.early_initialization(1, config.num_key_value_heads, width, torch.bfloat16, "cpu")
    for layer in cache.layers:  # The step fills the cache.
        layer.cumulative_length.fill_(CACHED_TOKENS - 1)
    cached = sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)

    def run(compiled):
        with torch.no_grad():
            compiled(torch.zeros(1, 1, dtype=torch.long), past_key_values=cache, use_cache=True)

    return Step(run, 2 * weights + cached, 2 * weights)


def training(model):
    """Forward and backward. Attention's seven products are each half hidden."""
    config, tokens = model.train().config, torch.zeros(1, TRAINED_TOKENS, dtype=torch.long)
    attention = 7 * config.num_hidden_layers * config.hidden_size * TRAINED_TOKENS**2

    def run(compiled):
        loss = compiled(tokens, labels=tokens, use_cache=False).loss
        torch.autograd.grad(loss, list(model.parameters()))

    moved = 3 * sum(x.nbytes for x in model.parameters())
    return Step(run, moved, 6 * active_weights(model) * TRAINED_TOKENS + attention)


@contextlib.contextmanager
def without_memory():
    def empty(_, ref):
        return untouched(ref.shape, ref.strides, torch_dtype(ref.dtype))

    with mock.patch.object(Torch, "empty", empty):
        yield


def trace(model, step, arch):
    """The step's kernels, the estimated microseconds of each by name, and each segment's call."""
    torch.compiler.reset()
    kernels, times, launch = [], {}, launching.launch

    def estimate(stream, grid, kernel, args, **_):
        if kernel.name not in times:
            times[kernel.name] = estimate_launch(kernel, grid, args, arch).microseconds
        gives_integers = any(not args[i].dtype.is_float for i in written_params(kernel))
        if gives_integers and not kernel.name.startswith(("matmul", "attention")):
            with tilec.device("interpreter"):  # Its results may steer a later kernel's loops.
                launch(stream, grid, kernel, args)

    options = {"fallback": False, "on_plan": lambda plan: kernels.extend(plan.kernels)}
    sm = int(arch.removeprefix("sm_"))
    with (
        tilec.device(f"sim:{arch}"),
        mock.patch.object(devices, "HOST_MULTIPROCESSORS", CARDS[sm].multiprocessors),
        without_memory(),
        mock.patch.object(launching, "launch", estimate),
        mock.patch.object(Segment, "run", autospec=True, side_effect=Segment.run) as run,
    ):
        step.run(torch.compile(model, backend="tilec", options=options, fullgraph=True))
    return kernels, times, [call.args for call in run.call_args_list]


def host_microseconds(calls, arch):
    """torch's allocator on a GPU reuses its blocks, so here every allocation gives the same one."""
    block = untouched([2**36], [1], torch.uint8)

    def allocate(like, shape, strides):
        return block.view(like.dtype).as_strided(shape, strides)

    with (
        StandIn(arch.removeprefix("sm_"), simulate=False) as gpu,
        posing(gpu, lambda _: 0),
        without_memory(),
        mock.patch.object(torch.Tensor, "new_empty_strided", allocate),
    ):
        times = []
        for turn in range(12):
            start = time.thread_time()
            for segment, *values in calls:
                segment.run(*values)
            times.append(time.thread_time() - start)
            if turn == 0:  # From here on, the driver only checks each launch.
                library().fakeCudaSetHook(None)
    return statistics.median(times[2:]) * 1e6


def measure(name, kind, arch, layers=None, profile=False):
    model, card = build(name, layers), CARDS[int(arch.removeprefix("sm_"))]
    kernels, times, calls = trace(model, step := kind(model), arch)
    counts, distinct = Counter(x.name for x in kernels), {x.name: x for x in kernels}
    for key in sorted(times, key=lambda key: -times[key] * counts[key]) if profile else ():
        x = distinct[key]
        print(
            f"{counts[key]:4} x {times[key]:8.1f} us {x.bytes_moved / 1e6:8.1f} MB",
            x.grid,
            *x.ops[:9],
        )
    peak = 2 * card.tensor_fmas * card.multiprocessors * card.mhz * TENSOR_SHARE
    least = max(step.least_flops / peak, step.least_bytes / (DRAM_SHARE * card.dram_gb_s * 1e3))
    moved, estimated = sum(x.bytes_moved for x in kernels), sum(times[x.name] for x in kernels)
    milliseconds = estimated, least, host_microseconds(calls, arch)
    figures = moved / 1e9, step.least_bytes / 1e9, *(x / 1e3 for x in milliseconds)
    return str(len(kernels)), *(f"{x:.2f}" for x in figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--only", default="", help="a part of a row's name, such as '1B decoding'")
    parser.add_argument("--layers", type=int, help="fewer than the model has, to save time")
    parser.add_argument("--profile", action="store_true", help="list each distinct kernel")
    options = parser.parse_args()
    table = Table("Step", "Launches", "GB moved", "Least", "Estimated ms", "Least", "Host ms")
    for name in MODELS:
        for kind in (decoding, training):
            if options.only in (label := f"{name} {kind.__name__}"):
                table.add_row(
                    label, *measure(name, kind, options.arch, options.layers, options.profile)
                )
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
