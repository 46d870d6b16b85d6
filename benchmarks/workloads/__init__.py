"""The benchmark's workloads: the ten that the tests share, and those of this package.

One source serves cuTile and tilec (see `tests.workloads`), and none of it gives a hint. Each has a
small size, at which its values are checked, and a real one, at which it is timed.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.workloads import attention, decoding, products, scaled, streaming
from tests import workloads as shared
from tests.workloads import Workload
from tilec.codegen.target import CARDS

MAKERS: dict[str, Callable[..., Workload]] = shared.MAKERS | {
    "silu_and_multiply": streaming.silu_workload,
    "norm_backward": streaming.norm_backward_workload,
    "matmul_64x128": partial(shared.matmul_workload, 64, 128),
    "persistent_matmul": products.persistent_workload,
    "grouped_matmul": products.grouped_workload,
    "fp8_matmul": products.fp8_workload,
    "tf32_matmul": products.tf32_workload,
    "int4_matmul_16": partial(products.int4_workload, 16, 64, 128),
    "int4_matmul_128": partial(products.int4_workload, 128, 128, 64),
    "expert_matmul": products.expert_workload,
    "windowed_attention": attention.windowed_workload,
    "packed_attention": attention.packed_workload,
    "attention_backward": attention.backward_workload,
    "linear_attention": attention.linear_workload,
    "decode_attention": decoding.decode_workload,
    "latent_decode": decoding.latent_workload,
}
# For the targets that have instructions for them.
SCALED = {f"{name}_matmul": partial(scaled.scaled_workload, name) for name in scaled.FORMATS}
# The peers have no tiles of these extents, and run them `padded`.
ODD_HEADS = {f"attention_d{d}": partial(shared.attention_workload, 64, d=d) for d in (80, 96, 192)}
EVERY = MAKERS | SCALED | ODD_HEADS


def real_sizes(multiprocessors: int) -> dict[str, dict[str, Any]]:
    """Layers of language models of 7 to 70 billion weights, and one of ResNet-50."""
    expert_loads = 1536, 208, 912, 2304, 400, 1120, 96, 1616
    prompts = 3811, 412, 1290, 96, 2048, 777, 5003, 1530, 245, 1172
    return {
        "add": {"n": 2**26},
        "transpose": {"m": 8192, "n": 8192},
        "softmax": {"rows": 16384},
        "softmax_fast": {"rows": 16384},
        "layer_norm": {"rows": 4096},
        "matmul_128x256": {"m": 4096, "n": 4096, "k": 4096},
        "matmul_128x128": {"m": 2048, "n": 11008, "k": 4096},
        "attention_128x128": {"heads": 16, "length": 16384},
        "attention_128x64": {"heads": 64, "length": 2048},
        "conv3x3": {"images": 128, "side": 28, "c": 128, "f": 128},
        "silu_and_multiply": {"rows": 4096, "n": 14336},
        "norm_backward": {"rows": 16384, "n": 4096, "blocks": multiprocessors},
        "matmul_64x128": {"m": 128, "n": 4096, "k": 4096},
        "persistent_matmul": {"m": 8192, "n": 8192, "k": 1024, "blocks": multiprocessors},
        "grouped_matmul": {
            "sizes": tuple((m, 4096, 2048) for m in expert_loads),
            "blocks": multiprocessors,
        },
        "fp8_matmul": {"m": 4096, "n": 8192, "k": 8192},
        "tf32_matmul": {"m": 4096, "n": 4096, "k": 4096},
        "int4_matmul_16": {"m": 16, "n": 14336, "k": 4096},
        "int4_matmul_128": {"m": 2048, "n": 4096, "k": 4096},
        "expert_matmul": {"tokens": 4096, "experts": 16, "n": 2816, "k": 4096},
        "windowed_attention": {"heads": 64, "length": 8192, "window": 1024},
        "packed_attention": {"lengths": prompts, "heads": 16},
        "attention_backward": {"heads": 32, "length": 4096},
        "linear_attention": {"heads": 32, "length": 8192},
        "decode_attention": {"heads": 32, "length": 8192},
        "latent_decode": {"lengths": tuple(range(3000, 5000, 77)), "parts": 4},
        **{name: {"m": 4096, "n": 8192, "k": 8192} for name in SCALED},
        **{name: {"heads": 32, "length": 4096} for name in ODD_HEADS},
    }


def real(name: str, sm: int) -> Workload:
    """The workload at its real size. Nothing has touched its arrays, so they take no memory."""
    return EVERY[name](**real_sizes(CARDS[sm].multiprocessors)[name])


def padded(work: Workload) -> Workload:
    """With tiles that the peers have. The kernels' checks of bounds hide what is added."""
    return replace(work, tiles=tuple(1 << (n - 1).bit_length() for n in work.tiles))


ALL = {name: partial(shared.example, make) for name, make in MAKERS.items()}
# The pairs of a workload and a target over which a mean is taken, by its title.
SUITES = {
    "sm_80 and sm_90": [
        (x, sm) for sm in (80, 90) for x in MAKERS if (x, sm) != ("fp8_matmul", 80)
    ],
    **{f"sm_{sm}": [(x, sm) for x in MAKERS | SCALED] for sm in (100, 120)},
    "heads of 80, 96 and 192": [(x, sm) for sm in (80, 90) for x in ODD_HEADS],
}
CASES = [case for cases in SUITES.values() for case in cases]
