"""A compiled graph: the kernels to launch in order, and the buffers that they work on.

Each call allocates its own outputs and temporaries, so a plan may run in several threads at once.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tilec.graph import running
from tilec.graph.model.sizes import Sizes, example
from tilec.graph.varying import VaryingSequence, evaluated
from tilec.ops.execute import library_of
from tilec.runtime import CompiledKernel, TileArgumentError, devices
from tilec.runtime.compiled import compile_for_gpu
from tilec.runtime.libraries import ArrayLibrary, Torch, are_tensors, is_watched
from tilec.runtime.parameters import launched_grid
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import Launch, LaunchSequence, side_by_side


@dataclass(frozen=True)
class LaunchConfig:
    """How one kernel is launched.

    Attributes:
        symbol: Its entry in the module from `generate_ptx`.
        grid: The blocks along each axis.
        block: The threads along each axis.
        shared_bytes: The dynamic shared memory of each block.
    """

    symbol: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """One launch of a plan.

    Where sizes may vary, the figures are for those of the call that made the plan.

    Attributes:
        name: The kernel's, which equal kernels share.
        ops: The names of the ops that it computes.
        grid: Its blocks along each axis.
        bytes_moved: It counts each element that the kernel reads or writes once.
    """

    name: str
    ops: tuple[str, ...]
    grid: tuple[int, int, int]
    bytes_moved: int
    _launch: Launch = field(repr=False)
    _sm: int = field(repr=False)
    _multiprocessors: int = field(repr=False)

    @property
    def compiled(self) -> CompiledKernel:
        """Its code for the generator's target and aligned arrays, as from `tilec.compile`."""
        launch = evaluated(self._launch, example)
        return compile_for_gpu(
            launch.kernel, launch.args, self.grid, self._sm, self._multiprocessors
        )

    def launch_config(self) -> LaunchConfig:
        """Its grid differs from the kernel's where blocks are persistent, or form clusters."""
        program = self.compiled.program
        grid = launched_grid(program, self.grid, self._multiprocessors)
        return LaunchConfig(program.symbol, grid, (program.threads, 1, 1), program.shared_bytes)


class Plan:
    """A compiled graph. Printing it lists its kernels.

    Call it with arrays of the graph's shapes and dtypes, all from NumPy, torch or JAX. It returns
    new arrays of that library, and has no gradient. An input whose strides differ from the graph's
    is first copied.

    Attributes:
        kernels: A `FusedKernel` for each launch, in order.
        temporary_bytes: The memory that it needs between them.
    """

    def __init__(
        self,
        kernels: Sequence[FusedKernel],
        inputs: Mapping[str, Ref],
        constants: Mapping[Ref, np.ndarray[Any, Any]],
        outputs: Sequence[Ref],
        temporaries: Sequence[Ref],
        assemble: Callable[[list[Any]], Any],
        sm: int,
        sizes: Sizes,
    ) -> None:
        self.kernels = tuple(kernels)
        self.temporary_bytes = sum(example(ref.nbytes) for ref in temporaries)
        self._inputs, self._assemble, self._sm = list(inputs.items()), assemble, sm
        # However many constants there are, a call has one buffer of them to check.
        block, places = side_by_side(constants, len(inputs))
        memory = ArrayLibrary().zeros(block)
        for ref, array in constants.items():
            start = places[ref.buffer][1]
            memory.reshape(-1)[start : start + ref.nbytes] = array.reshape(-1).view(np.uint8)
        self._constants: dict[Any, Any] = {None: memory}  # By torch's device.
        launches = [kernel._launch.moved(places) for kernel in kernels]
        self._sequence = LaunchSequence(launches, len(inputs) + 1, outputs, temporaries)
        self._varying = VaryingSequence(self._sequence, sizes)

    def __str__(self) -> str:
        lines = [f"{k.name} on {k.grid[0]} blocks: {', '.join(k.ops)}" for k in self.kernels]
        return "\n".join([*lines, f"{self.temporary_bytes} bytes of temporaries"])

    def __call__(self, *arrays: Any) -> Any:
        if are_tensors(arrays) and not is_watched(arrays):
            given = [*arrays, self._constants.get(arrays[0].device)]
            if found := Torch(arrays).repeat(self._sequence, given):
                return self._assemble(found)
        if len(arrays) != len(self._inputs):
            names = ", ".join(name for name, _ in self._inputs)
            raise TileArgumentError(f"the plan takes ({names}), but got {len(arrays)} arrays")
        given = [np.asarray(x) if isinstance(x, np.generic) else x for x in arrays]
        for (name, _), x in zip(self._inputs, given, strict=True):
            if x is None:
                raise TileArgumentError(f"input '{name}' must be an array, not None")
        library = library_of(given)
        if library.is_traced():
            raise TileArgumentError(
                f"a plan has no gradient, and {library.name} cannot trace it",
                hint="call it outside the traced function, or use tilec.ops",
            )
        if isinstance(library, Torch) and any(map(_has_derivative, given)):
            from tilec.graph.no_gradient import WithoutGradient

            run = partial(self._call, library)
            return self._assemble(list(WithoutGradient.apply(run, *given)))
        return self._assemble(self._call(library, *given))

    def _call(self, caller: ArrayLibrary, *given: Any) -> list[Any]:
        caller.gpu()  # This refuses a mixture of devices.
        real = caller.in_memory(given)
        assert real, "a traced call has been refused"
        library, arrays = real
        inputs = [
            self._admit(library, x, *own) for x, own in zip(arrays, self._inputs, strict=True)
        ]
        return list(map(caller.adopt, self._run(library, inputs)))

    def _run(
        self,
        library: ArrayLibrary,
        inputs: Sequence[Any],
        symbols: tuple[int, ...] = (),
        replays: bool = False,
    ) -> list[Any]:
        """The outputs. The inputs are known to fit."""
        given = [
            *inputs,
            self._constants_on(library.device if isinstance(library, Torch) else None),
        ]
        is_ours = (replays or self._varying.places) and given[0].is_cuda
        if is_ours and (found := running.run(self._varying, given, symbols, replays)) is not None:
            return found
        with _on_target(self._sm):
            return library.run(self._varying.at(symbols), given)

    def _constants_on(self, place: Any) -> Any:
        if place not in self._constants:
            on_host = sys.modules["torch"].from_numpy(self._constants[None])
            self._constants[place] = on_host.to(place)
        return self._constants[place]

    def _admit(self, library: ArrayLibrary, array: Any, name: str, ref: Ref) -> Any:
        """The array, laid out as the kernels expect. That takes a copy if its strides differ."""
        array = library.accept(array)
        given = library.describe(array, ref.buffer)
        if (given.shape, given.dtype) != (ref.shape, ref.dtype):
            raise TileArgumentError(
                f"input '{name}' must have shape {ref.shape} and dtype {ref.dtype}, "
                f"but has {given.shape} and {given.dtype}",
                hint="a plan serves one set of shapes; trace and compile again for another",
            )
        axes = zip(ref.shape, ref.strides, given.strides, strict=True)
        if not ref.size or all(n == 1 or wanted == found for n, wanted, found in axes):
            return array
        moved = library.empty(ref)
        moved[...] = array
        return moved


def _has_derivative(tensor: Any) -> bool:
    import torch

    tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent
    return tangent is not None or (tensor.requires_grad and torch.is_grad_enabled())


@contextlib.contextmanager
def _on_target(sm: int) -> Iterator[None]:
    """The simulator can be any GPU, so it is the one for which the plan was made."""
    device = devices.current_device()
    if device.kind != "sim" or (device.sm == sm and devices.chosen_device()):
        yield
        return
    if not devices.chosen_device():
        devices.announce_simulator()
    twin = copy.copy(device)
    twin.sm = sm
    with twin:
        yield
    device.counters = twin.counters
