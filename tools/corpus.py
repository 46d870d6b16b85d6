"""Writes the PTX of many kernels to a folder, with whichever tilec is first on the path.

The programs run as usual, but each launch is compiled and recorded instead of simulated.
"""

import contextlib
import itertools
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import tilec
from benchmarks import workloads
from tests import model_kernels
from tests.random_kernels import campaign, check, generate
from tilec import ops
from tilec.runtime import host

SAMPLES = Path(__file__).parent.parent / "samples"
IMAGE, FILTERS = (32, 28, 28, 128), (128, 3, 3, 128)
LAYER = {"padding": 1, "layout": "NHWC"}
# At real sizes, for which the planners choose the tiles that matter.
OPERATIONS = {
    "matmul": (ops.matmul, [(4096, 4096)] * 2),
    "thin matmul": (ops.matmul, [(16, 8192), (8192, 1024)]),
    "odd matmul": (ops.matmul, [(3, 501, 333), (333, 127)]),
    "attention": (partial(ops.attention, causal=True), [(2, 8, 2048, 128)] * 3),
    "decoding": (ops.attention, [(4, 16, 1, 64), *[(4, 2, 4096, 64)] * 2]),
    "softmax": (ops.softmax, [(1024, 4096)]),
    "layer_norm": (ops.layer_norm, [(1024, 4096), (4096,), (4096,)]),
    "rms_norm": (ops.rms_norm, [(16, 200_000), (200_000,)]),
    "conv": (partial(ops.conv, **LAYER), [IMAGE, FILTERS]),
}


def run_sample(path):
    checks = dict.fromkeys(("assert_allclose", "assert_array_equal"), mock.Mock())
    with contextlib.redirect_stdout(None), mock.patch.multiple(np.testing, **checks):  # None runs.
        runpy.run_path(str(path), run_name="__main__")


def run_workload(name):
    workload = workloads.ALL[name]()
    tilec.launch(None, workload.grid, workload.kernel, workload.args)


def run_model_kernel(name):
    kernel, grid, args, _ = model_kernels.CASES[name](np.random.default_rng(0))
    tilec.launch(None, grid, kernel, args)


def run_operation(name):
    import torch

    operation, shapes = OPERATIONS[name]
    inputs = [torch.empty(shape, dtype=torch.float16, requires_grad=True) for shape in shapes]
    out = operation(*inputs)
    torch.autograd.grad(out, inputs, torch.empty_like(out))


def run_random_kernel(family, seed, opt_level):
    program = generate.generate(family, seed)
    kernel = check.define(program, ct=tilec).replace_hints(opt_level=opt_level)
    tilec.launch(None, program.grid, kernel, check.materialise(program)[0])


def programs(random_kernels):
    """(name, device, what to run)"""
    for sm in (80, 90):
        device = f"sim:sm_{sm}"
        for path in sorted(SAMPLES.glob("*.py")):
            if path.stem != "autotuned_fmha":  # A search needs results, and has fmha's kernel.
                yield f"sample {path.stem} sm_{sm}", device, partial(run_sample, path)
        for name in model_kernels.CASES:
            yield f"model {name} sm_{sm}", device, partial(run_model_kernel, name)
        for name in OPERATIONS:
            yield f"ops {name} sm_{sm}", device, partial(run_operation, name)
    for name, sm in itertools.product(workloads.ALL, (75, 80, 90, 120)):
        yield f"workload {name} sm_{sm}", f"sim:sm_{sm}", partial(run_workload, name)
    for seed in range(random_kernels):
        family, (device, level) = campaign.case(seed)
        yield f"random {seed:04} {family}", device, partial(run_random_kernel, family, seed, level)


def record(launches, device, variant, grid, *_):
    launches.append(variant.program(variant.options(device.sm, grid, device.multiprocessors)))


def write(folder, random_kernels, only):
    for name, device, run in programs(random_kernels):
        if only not in name or (done := folder / f"{name}.done").exists():
            continue
        launches = []
        host.run = partial(record, launches)
        try:
            with tilec.device(device):
                run()
        except tilec.TileError as error:
            (folder / f"{name}.ptx").write_text(f"refused: {error.message}\n")
        for number, program in enumerate(launches):
            heading = f"{program.threads} threads, {program.shared_bytes} bytes of shared memory\n"
            (folder / f"{name} #{number}.ptx").write_text(f"/* {heading}*/\n{program.ptx}")
        done.touch()


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
