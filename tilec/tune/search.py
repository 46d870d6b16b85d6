"""Tries every configuration. Each result is kept on disk under all that it depends on."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.frontend.stack import stack_room
from tilec.ir.text import to_text
from tilec.runtime import cache, devices, estimates
from tilec.runtime.arguments import AnyKernel, Dispatcher
from tilec.runtime.cuda import driver, staging, streams
from tilec.runtime.errors import TileArgumentError
from tilec.runtime.launching import Request, prepare
from tilec.runtime.parameters import views_in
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
    """Time each configuration in `search_space`, or with no GPU, estimate its time.

    The functions turn a configuration into its grid, arguments and hints, and `kernel` may be such
    a function too. Arrays end as they began. A configuration that raises is listed as a failure,
    and so is one whose run takes longer than `single_run_timeout_sec`, though that run is not cut
    short. With `flush_l2`, each run starts with a cold cache.
    """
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
            successes.append(Measurement(config=config, **_measure(request, flush_l2, limit)))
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
def _measure(request: Request, flush_l2: bool, limit: float) -> dict[str, Any]:
    if 0 in request.grid:
        raise TileArgumentError("the grid is empty")
    # An estimate holds for one build of the compiler, so it is as disposable as a program.
    kind, key = "tuning" if request.device.kind == "cuda" else "estimate", _key(request, flush_l2)
    if stored := cache.read(kind, key):
        mean, samples, margin = json.loads(stored)
    elif request.device.kind == "cuda":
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


def _estimate_us(request: Request) -> float:
    variant = request.variant
    options = variant.options(request.device.sm, request.grid)
    with staging.on_host(request.stream, request.call.leaves, ()) as leaves:
        args = estimates.arguments(variant, leaves)
        return estimates.estimate_variant(variant, options, request.grid, args)[0].microseconds


def _key(request: Request, flush_l2: bool) -> str:
    """Estimates and timings have different keys, so one never stands in for the other."""
    variant, sm = request.variant, request.device.sm
    if request.device.kind == "cuda":
        gpu = driver.context_for(request.call.views, request.stream).gpu
        # A timing outlives the release that made it, so its key says nothing of the compiler.
        machine: object = (gpu.name, gpu.multiprocessors, driver.version(), flush_l2)
        sm = devices.target_for(gpu)
    else:
        machine = ("estimate", variant.digest(variant.options(sm)))
    sizes = [
        [(view.shape, view.strides) for view in views_in(leaf)] or repr(leaf)
        for leaf in request.call.leaves
    ]
    options = variant.options(sm)
    hints: tuple[object, ...] = (options.opt_level, options.occupancy, options.num_worker_warps)
    if options.schedule:  # Its number means something to this compiler alone.
        hints += (options.schedule, cache.compiler_digest())
    return cache.digest(FORMAT, to_text(variant.ir), hints, machine, request.grid, sizes)
