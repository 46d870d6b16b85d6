"""What one child process of `gpu_check` does: check a kernel's values, or check and time it."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import tilec
from benchmarks import gpu_problems, rows
from benchmarks.builds import Settings, build, cutile_workload, family
from benchmarks.workloads import ALL, CASES, MAKERS, real_sizes
from tests.random_kernels import campaign
from tests.random_kernels.check import failures
from tests.random_kernels.generate import generate
from tests.workloads import Workload, arrays_in
from tilec.codegen.timing import Estimate
from tilec.runtime.cuda import driver

STREAM = 0  # The default stream, which torch and Triton use too.
WARM_UP = 3


def check_example(name: str) -> dict[str, Any]:
    """The small example, whose last tiles are partial, against NumPy in float64."""
    work = ALL[name]()
    tilec.launch(STREAM, work.grid, work.kernel, work.args)
    work.check()
    return {}


def check_random_kernels(seeds: range) -> dict[str, Any]:
    """Each has its family and opt level in the tests' campaign, and must equal the NumPy model."""
    for seed in seeds:
        kind, (_, level) = campaign.case(seed)
        for failure in failures(generate(kind, seed), [("cuda", level)]):
            # These are the options with which `python -m tests.random_kernels` repeats it.
            again = f"--family {kind} --seeds {seed} --opt-level {level} --device cuda"
            error = RuntimeError if failure.error else AssertionError
            raise error(f"{again}: {failure.message}") from failure.error
    return {"kernels": len(seeds)}


def time_problem(
    name: str, label: str, settings: Settings, small: bool, runs: int, device: str
) -> dict[str, Any]:
    """The label "library" stands for torch's own call."""
    torch.zeros(1, device=device)  # torch makes the context that the others share.
    context = driver.context_for([], STREAM)
    with context.current():
        sizes = {} if small else real_sizes(context.gpu.multiprocessors)[name]
        problem = gpu_problems.problem(name, work := MAKERS[name](**sizes), device)
        if label == "library":
            start = problem.baseline
        else:
            start = launcher(name, label, settings, problem.work)
            start()
            gpu_problems.check(problem.work, problem.baseline())
        times = event_times(start, runs, flush_bytes=2 * context.gpu.l2_bytes)
    seconds = statistics.median(times)
    amount, unit = (
        (work.flops / 1e12, "TFLOP/s") if work.flops else (work.bytes_moved / 1e9, "GB/s")
    )
    rate = {"seconds": seconds, "rate": amount / seconds, "unit": unit, "runs": times}
    if label == "library":
        return rate | {"library": problem.library}
    found = estimate(name, label, settings, work, None if small else context.gpu.sm)
    return rate | ({"estimated_us": found.microseconds, "bound": found.bound} if found else {})


def estimate(
    name: str, label: str, settings: Settings, work: Workload, sm: int | None
) -> Estimate | None:
    """What the model says of the same launch. Peers are built only for the benchmark's own rows."""
    if label == "tilec":
        return tilec.compile(work.kernel, work.args, grid=work.grid).estimate
    return (
        rows.estimate(name, sm, build(label, name, sm, settings)) if (name, sm) in CASES else None
    )


def launcher(name: str, label: str, settings: Settings, work: Workload) -> Callable[[], Any]:
    if family(label) == "triton":
        return triton_launcher(name, label, settings, work)
    if family(label) == "cutile":
        import cuda.tile as ct

        kernel = cutile_workload(name, 90, settings).kernel  # The same on every target.
        return partial(ct.launch, STREAM, work.grid, kernel, work.args)
    return tilec.bind(STREAM, work.grid, work.kernel, work.args)


def triton_launcher(name: str, label: str, settings: Settings, work: Workload) -> Callable[[], Any]:
    import triton
    from triton.tools.tensor_descriptor import TensorDescriptor

    from benchmarks.twins import FORMS
    from benchmarks.twins.calls import Descriptor, arguments

    device = arrays_in(*work.outputs)[0].device

    def argument(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(argument, arg))
        if isinstance(arg, Descriptor):
            return TensorDescriptor.from_tensor(arg.array, list(arg.block))
        return torch.from_numpy(arg).to(device) if isinstance(arg, np.ndarray) else arg

    # Descriptors that are built on the device need scratch memory.
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
    call = FORMS[name](work)[label]
    return partial(call.kernel[work.grid], *argument(arguments(call, settings)), **settings)


def event_times(start: Callable[[], Any], runs: int, flush_bytes: int) -> list[float]:
    """The seconds between CUDA events around each run, after the L2 cache is overwritten.

    Nothing waits until all runs are queued, so that the host's share of a launch stays hidden.
    """
    flush = driver.call("cuMemAlloc", flush_bytes)
    events = [[driver.call("cuEventCreate", 0) for _ in range(2)] for _ in range(WARM_UP + runs)]
    for before, after in events:
        driver.call("cuMemsetD8Async", flush, 0, flush_bytes, STREAM)
        driver.call("cuEventRecord", before, STREAM)
        start()
        driver.call("cuEventRecord", after, STREAM)
    driver.call("cuStreamSynchronize", STREAM)
    return [driver.seconds_between(*pair) for pair in events[WARM_UP:]]
