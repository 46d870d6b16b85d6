"""Tries every configuration. Each result is kept on disk under all that it depends on."""

import json
import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from tilec.codegen.program import Options
from tilec.frontend.kernel import kernel as SourceKernel
from tilec.frontend.stack import stack_room
from tilec.ir.text import to_text
from tilec.runtime import cache, devices, estimates
from tilec.runtime.arguments import AnyKernel, Dispatcher
from tilec.runtime.cuda import driver, streams
from tilec.runtime.errors import TileArgumentError
from tilec.runtime.launching import Request, prepare
from tilec.runtime.parameters import views_in
from tilec.runtime.refs import Ref
from tilec.runtime.timing import time_runs
from tilec.tune.results import Measurement, TuningResult

# Of a stored result and of its key. A change to either, or to the IR's text, needs a migration.
FORMAT = 1

T = TypeVar("T")


def exhaustive_search(
    search_space: Sequence[T],
    stream: Any,
    grid_fn: Callable[[T], tuple[int, ...]],
    kernel: SourceKernel | Callable[[T], SourceKernel],
    args_fn: Callable[[T], tuple[Any, ...]],
    hints_fn: Callable[[T], dict[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
) -> TuningResult[T]:
    """Time every configuration of any kind, or with no GPU, estimate its time.

    Arrays end as they began, and the launch is left to you. A configuration that raises is listed
    as a failure, and the search goes on. Each time is stored, and never measured twice.

    Args:
        search_space: The configurations, which may be any values.
        stream: As for `launch`.
        grid_fn: Gives a configuration's grid.
        kernel: A kernel, or a function that gives a configuration's.
        args_fn: Gives a configuration's arguments.
        hints_fn: Gives its hints, as a dict.
        quiet: Show neither progress nor the summary.
        single_run_timeout_sec: A configuration whose run takes longer fails, though that run is not
            cut short.
        flush_l2: Start each run with a cold L2 cache.

    Returns:
        The best configuration, the times of all, and the failures.

    Raises:
        TileArgumentError: There is no configuration, or all failed.

    Example:
        ```python
        @ct.kernel
        def clear(x, TILE: ct.Constant[int]):
            ct.store(x, ct.bid(0), ct.zeros(TILE, x.dtype))

        x = np.ones(4096, np.float32)
        result = ct.tune.exhaustive_search(
            [0, 1024], None, lambda n: (len(x) // n,), clear, lambda n: (x, n), quiet=True
        )
        assert result.best.config == 1024 and result.failures[0][1] is ZeroDivisionError
        ```
    """
    from rich.console import Console  # Late, as `import tilec` loads this module.
    from rich.progress import track

    configs = list(search_space)
    if not configs:
        raise TileArgumentError("the search space is empty")
    streams.handle_of(stream)
    limit = math.inf if single_run_timeout_sec is None else single_run_timeout_sec
    successes, failures = [], []
    console = Console(stderr=True)
    hidden = quiet or not console.is_terminal
    for config in track(configs, "Tuning", console=console, transient=True, disable=hidden):
        try:
            chosen: Any = kernel if isinstance(kernel, AnyKernel | Dispatcher) else kernel(config)
            if hints_fn is not None:
                chosen = chosen.replace_hints(**hints_fn(config))
            request = prepare(stream, grid_fn(config), chosen, args_fn(config))
            found = measure(request, request.device.kind == "cuda", flush_l2, limit)
            successes.append(Measurement(config=config, **found))
        except Exception as error:
            failures.append((config, type(error), str(error)))
    if not successes:
        config, kind, message = failures[0]
        first = f"The first, {config}, raised {kind.__name__}: {message}"
        raise TileArgumentError(f"all {len(configs)} configurations failed. {first}")
    successes.sort(key=lambda measurement: measurement.mean_us)
    result = TuningResult(best=successes[0], successes=tuple(successes), failures=tuple(failures))
    if not quiet:
        print(result.summary())
    return result


@stack_room()
def measure(
    request: Request, timed: bool, flush_l2: bool = True, limit: float = math.inf
) -> dict[str, Any]:
    """The figures of a `Measurement`: a stored one, or else a new timing or estimate."""
    if 0 in request.grid:
        raise TileArgumentError("the grid is empty")
    # An estimate holds for one build of the compiler, so it is as disposable as a program.
    kind, key = "tuning" if timed else "estimate", _key(request, timed, flush_l2)
    if stored := cache.read(kind, key):
        mean, samples, margin = json.loads(stored)
    elif timed:
        times = [seconds * 1e6 for seconds in time_runs(request, flush_l2, limit)]
        mean, samples = statistics.fmean(times), len(times)
        margin = 1.96 * statistics.stdev(times) / math.sqrt(samples)
    else:
        mean, samples, margin = _estimate_us(request), 0, 0.0
    if not stored:
        cache.write(kind, key, json.dumps([mean, samples, margin]).encode())
    if mean > limit * 1e6:
        raise TimeoutError(f"a run takes {mean / 1e6:.3g} s, and the limit is {limit} s")
    return {"mean_us": mean, "num_samples": samples, "error_margin_us": margin}


def _gpu(request: Request) -> driver.Gpu | None:
    if request.device.kind != "cuda":
        return None
    views = request.call.views
    if not any(isinstance(view.owner, Ref) for view in views):
        return driver.context_for(views, request.stream).gpu
    return driver.default_gpu() if views[0].ordinal is None else driver.gpus()[views[0].ordinal]


def _timed_on(gpu: driver.Gpu) -> tuple[object, ...]:
    """A timing outlives the release that made it, so this says nothing of the compiler."""
    return gpu.name, gpu.multiprocessors, driver.version()


def machine_of(request: Request) -> Hashable:
    """Equal where a kernel takes equal times."""
    gpu = _gpu(request)
    return _timed_on(gpu) if gpu else request.device.name, devices.max_opt_level()


def options_for(request: Request) -> Options:
    """For the GPU at hand, or else for the card that stands for the target."""
    if gpu := _gpu(request):
        return request.variant.options(devices.target_for(gpu), request.grid, gpu.multiprocessors)
    return request.variant.options(request.device.sm, request.grid)


def _estimate_us(request: Request) -> float:
    variant, options = request.variant, options_for(request)
    args = estimates.arguments(variant, request.call.leaves, stream=request.stream)
    return estimates.estimate_variant(variant, options, request.grid, args)[0].microseconds


def _key(request: Request, timed: bool, flush_l2: bool) -> str:
    """Estimates and timings have different keys, so one never stands in for the other."""
    variant, options, gpu = request.variant, options_for(request), _gpu(request)
    machine = (
        (*_timed_on(gpu), flush_l2) if gpu and timed else ("estimate", variant.digest(options))
    )
    sizes = [
        [(view.shape, view.strides) for view in views_in(leaf)] or repr(leaf)
        for leaf in request.call.leaves
    ]
    hints: tuple[object, ...] = (options.opt_level, options.occupancy, options.num_worker_warps)
    if options.num_ctas:
        hints += (f"num_ctas={options.num_ctas}",)
    if options.schedule:  # Its number means something to this compiler alone.
        hints += (options.schedule, cache.compiler_digest())
    return cache.digest(FORMAT, to_text(variant.ir), hints, machine, request.grid, sizes)
