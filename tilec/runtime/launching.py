"""`launch` and `bind`: check everything, choose the device, and run the kernel there."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from sys import modules
from types import ModuleType
from typing import Any

from tilec.runtime import devices, host, overlaps
from tilec.runtime.arguments import AnyKernel, Call, Dispatcher, Tunable, read_arguments, resolve
from tilec.runtime.arrays import LEGACY_STREAM, View, exported_among, mark_written
from tilec.runtime.cuda import driver, staging, streams, warm
from tilec.runtime.cuda.launcher import Launcher
from tilec.runtime.errors import bad_argument
from tilec.runtime.parameters import Grid, map_views, read_grid, views_in
from tilec.runtime.refs import Ref
from tilec.runtime.variants import Variant, variant_for

GridOrFunction = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]


@dataclass(frozen=True)
class Request:
    """A launch whose arguments have passed every check."""

    device: devices.device
    stream: int
    grid: Grid
    variant: Variant
    call: Call

    @property
    def stays_on_gpu(self) -> bool:
        return self.device.kind == "cuda" and all(view.on_gpu for view in self.call.views)

    @property
    def written_views(self) -> list[View]:
        return [v for i in sorted(self.variant.written) for v in views_in(self.call.leaves[i])]

    @property
    def written_tensors(self) -> list[Any]:
        return [view.tensor for view in self.written_views if view.tensor is not None]


def _is_traced() -> bool:
    """Whether `torch.compile` is reading this code instead of running it."""
    return "torch._dynamo" in modules and modules["torch.compiler"].is_dynamo_compiling()


def _in_torch() -> ModuleType:
    from tilec.torch import launches

    return launches


def launch(
    stream: Any,
    grid: GridOrFunction,
    kernel: AnyKernel | Dispatcher | Tunable,
    kernel_args: Sequence[Any],
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    """Run a kernel once for each block of a grid, compiling it first if need be.

    With arrays on a GPU the launch is queued. With host arrays it has finished on return: they are
    copied to the GPU and back, or with no GPU, the kernel runs on the simulator.

    Args:
        stream: A CUDA stream of any library, its handle, or None for the arrays' own: torch's
            current stream, the one that all of them name, or else the default stream.
        grid: A tuple of up to three extents. One of 0 runs nothing, and `()` is one block. Under
            `autotune`, it may be a function of the configuration.
        kernel: One from `kernel`, `autotune` or `load_kernel`.
        kernel_args: A tuple of arrays, numbers, constants and None, in the order of the kernel's
            parameters. It may stop short of the last ones if they have defaults. Under `autotune`,
            it leaves out the tuned ones.
        programmatic_dependent_launch: From sm_90, let the kernel start before the one ahead of it
            in the stream has ended. See `grid_dependency_control_wait`.

    Raises:
        TileArgumentError: An argument, the grid or the stream cannot be used. Nothing was written.
        TileError: The kernel does not compile, or a simulated run met a fault.

    Example:
        ```python
        @ct.kernel
        def add(x, y, out, TILE: ct.Constant[int]):
            i = ct.bid(0)
            ct.store(out, i, ct.load(x, i, TILE) + ct.load(y, i, TILE))

        x, y, out = np.ones((3, 1000), np.float32)
        ct.launch(None, (ct.cdiv(1000, 256),), add, (x, y, out, 256))
        assert (out == 2).all()
        ```
    """
    # This is `_is_traced()`, whose call would add a twentieth to a warm launch.
    if "torch._dynamo" in modules and modules["torch.compiler"].is_dynamo_compiling():
        _in_torch().launch(stream, grid, kernel, kernel_args, programmatic_dependent_launch)
        return
    try:
        repeat = kernel.derived.repeat  # type: ignore[union-attr]
    except AttributeError:
        repeat = None
    if repeat and repeat(stream, grid, kernel_args, programmatic_dependent_launch):
        return
    assert not isinstance(kernel, Tunable)  # Its `repeat` has launched it.
    kernel, kernel_args = resolve(kernel, kernel_args)
    request = prepare(stream, grid, kernel, kernel_args)
    if 0 in request.grid:
        return
    mark_written(request.written_tensors)
    if not request.stays_on_gpu:
        _run_to_end(request)
        return
    launcher = _launcher(request, programmatic_dependent_launch)
    launcher.start(launcher.block, b"", request.stream, (), exported_among(request.call.views))
    given = stream, grid, kernel_args, programmatic_dependent_launch
    warm.remember(kernel, request.variant, request.call, launcher, given)


def bind(
    stream: Any,
    grid: GridOrFunction,
    kernel: AnyKernel | Dispatcher | Tunable,
    kernel_args: Sequence[Any],
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> Callable[[], None]:
    """Do all the work of `launch` now, for a loop that repeats one launch.

    Args:
        stream: As for `launch`.
        grid: As for `launch`.
        kernel: As for `launch`.
        kernel_args: As for `launch`. The arrays are kept alive, and their memory is what they have
            at this moment. Their values are read at each start.
        programmatic_dependent_launch: As for `launch`.

    Returns:
        A function of no arguments, which starts the kernel with the code and the settings of now.

    Example:
        ```python
        @ct.kernel
        def double(x):
            ct.store(x, 0, ct.load(x, 0, 4) * 2)

        x = np.ones(4, np.float32)
        start = ct.bind(None, (1,), double, (x,))
        for _ in range(3):
            start()
        assert (x == 8).all()
        ```
    """
    if _is_traced():
        given = stream, grid, kernel, kernel_args
        early = programmatic_dependent_launch
        return _in_torch().outside_graph(bind, *given, programmatic_dependent_launch=early)  # type: ignore[no-any-return]
    request = prepare(stream, grid, kernel, kernel_args)
    if 0 in request.grid:
        return lambda: None
    if request.stays_on_gpu:
        start = _launcher(request, programmatic_dependent_launch).bound(request.call.views)
    else:
        start = functools.partial(_run_to_end, request)
    return functools.partial(_start_bound, start, request.written_tensors)


def _start_bound(start: Callable[[], None], written: Sequence[Any]) -> None:
    if _is_traced():
        _in_torch().outside_graph(_start_bound, start, written)
    else:
        mark_written(written)
        start()


def bind_to_buffers(
    stream: Any,
    grid: Sequence[int],
    kernel: AnyKernel,
    kernel_args: Sequence[Any],
    places: Sequence[tuple[int, int]],
    dependent_launch: bool = False,
) -> Callable[[int, tuple[int, ...]], None] | None:
    """Like `bind`, but the function takes a stream's handle and the addresses of numbered buffers.

    `places` gives each array's buffer, and its offset there in bytes. The function checks nothing,
    orders no other stream and raises no version: the buffers must be aligned as these arrays are,
    on the same GPU, and overlap no more. There is none for a list, or away from the GPU.
    """
    request = prepare(stream, grid, kernel, kernel_args)
    if 0 in request.grid:
        return lambda stream, addresses: None
    launcher = _unordered_launcher(request, dependent_launch)
    return launcher.on_buffers(places) if launcher else None


def launcher_for(stream: Any, grid: Any, kernel: AnyKernel, args: Any) -> Launcher | None:
    """On the terms of `bind_to_buffers`, for a caller who will change more than addresses."""
    return _unordered_launcher(prepare(stream, grid, kernel, args), dependent_launch=False)


def _unordered_launcher(request: Request, dependent_launch: bool) -> Launcher | None:
    if not request.stays_on_gpu or any(isinstance(leaf, list) for leaf in request.call.leaves):
        return None
    call = replace(request.call, leaves=map_views(request.call.leaves, View.unordered))
    return _launcher(replace(request, call=call), dependent_launch)


def describe(grid: Any, kernel: AnyKernel, args: Any, ordinal: int | None = None) -> Request:
    """A launch that will not run, so its arrays need no memory. `ordinal` names its GPU."""
    call = read_arguments(kernel, args)
    for view in call.views if ordinal is not None else ():
        view.ordinal = ordinal
    variant = variant_for(kernel, call.specs)
    return Request(devices.current_device(), LEGACY_STREAM, read_grid(grid), variant, call)


def prepare(stream: Any, grid: Any, kernel: AnyKernel | Dispatcher | Tunable, args: Any) -> Request:
    if isinstance(kernel, Tunable):
        grid, kernel, args = kernel.configure(stream, grid, args)
    handle, extents = streams.handle_of(stream), read_grid(grid)
    kernel, args = resolve(kernel, args)
    call = read_arguments(kernel, args, handle)
    on_gpu = [view for view in call.views if view.on_gpu]
    for view in on_gpu:
        if isinstance(view.owner, Ref):
            problem = "has no memory, and only describes an array, as on the device 'meta'"
            raise bad_argument(view.name, problem, "tilec.compile takes it, but a launch cannot")
    ordinals = [view.ordinal or 0 for view in on_gpu if view.tensor is not None]
    if stream is None and ordinals:
        handle = streams.torch_stream(ordinals[0])
        if len(ordinals) < len(on_gpu):  # The other libraries must order their work before it.
            call = read_arguments(kernel, args, handle)
    elif stream is None and any(view.own_stream for view in on_gpu):
        handle = driver.shared_stream(on_gpu)

    variant = variant_for(kernel, call.specs)
    for position in sorted(variant.written):
        for view in views_in(call.leaves[position]):
            if view.readonly:
                raise bad_argument(view.name, "is read-only, but the kernel writes to it")
    if 0 not in extents:
        overlaps.check(variant, call.leaves)

    if (device := devices.chosen_device()) is None:
        device = devices.device("cuda") if on_gpu else devices.current_device()
        if device.kind == "sim":
            devices.announce_simulator()
    return Request(device, handle, extents, variant, call)


def _launcher(request: Request, dependent_launch: bool) -> Launcher:
    context = driver.context_for(request.call.views, request.stream)
    leaves = request.call.leaves
    return Launcher(
        context, request.stream, request.grid, request.variant, leaves, dependent_launch
    )


def _run_to_end(request: Request) -> None:
    """Run a launch and wait for it, moving any array that is not where the device needs it."""
    variant, leaves = request.variant, request.call.leaves
    with request.device:  # A bound launch keeps the settings of the block in which it was made.
        if request.device.kind == "cuda":
            context = driver.context_for(request.call.views, request.stream)
            with staging.on_gpu(context, request.stream, leaves, variant.written) as moved:
                Launcher(context, request.stream, request.grid, variant, moved).bound()()
        else:
            with staging.on_host(request.stream, leaves, variant.written) as moved:
                host.run(request.device, variant, request.grid, moved)
