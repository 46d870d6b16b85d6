"""Where kernels run: the innermost `with tilec.device(...)`, else `TILEC_DEVICE`, else the GPU.

With no GPU either, they run on the simulator.
"""

from __future__ import annotations

import functools
import numbers
import os
import re
import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tilec.codegen.target import SUPPORTED
from tilec.runtime.cuda import driver
from tilec.runtime.errors import TileArgumentError, brief

if TYPE_CHECKING:
    from tilec.sim import Counters

DEFAULT_SM = 90
# Few, so that blocks which share out a small grid each take several turns.
HOST_MULTIPROCESSORS = 4
# The open `with` blocks, innermost last.
entered: ContextVar[tuple[device, ...]] = ContextVar("devices", default=())


class device:
    """Chooses where the launches inside a `with` block run, in this thread.

    Arrays are copied to that device and back where they must be, so a program that misbehaves on a
    GPU can run unchanged under the simulator's checks. Blocks may nest.

    Args:
        name: "cuda" is the GPU. "sim:sm_80", with any target, runs the PTX on the CPU and checks it
            for races and faults, and "sim" is "sim:sm_90". "interpreter" runs the tile IR on NumPy,
            which is the quickest without a GPU.
        max_opt_level: Caps every kernel's `opt_level`.
        seed: On the simulator, any but 0 shuffles the order of warps.
        check: On the simulator, False turns the race checks off.

    Attributes:
        counters: On the simulator, the `Counters` of the latest launch.

    Example:
        ```python
        @ct.kernel
        def clear(x):
            ct.store(x, 0, ct.zeros(256, x.dtype))

        with ct.device("sim:sm_80") as simulator:
            ct.launch(None, (1,), clear, (np.ones(256, np.float32),))
        assert simulator.counters.sectors == 256 * 4 // 32
        ```
    """

    def __init__(
        self, name: str, *, max_opt_level: int = 3, seed: int = 0, check: bool = True
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"cuda|interpreter|sim(:.*)?", name)):
            hint = "choose cuda, interpreter, sim, or a simulated target such as sim:sm_80"
            raise TileArgumentError(f"there is no device named {name!r}", hint=hint)
        self.kind, colon, arch = name.partition(":")
        self.sm = read_arch(arch) if colon else DEFAULT_SM  # The simulator's target.
        self.max_opt_level = read_opt_level(max_opt_level, "max_opt_level")
        if seed and not (isinstance(seed, numbers.Integral) and seed > 0):
            raise TileArgumentError(f"the seed must be an integer from 0 up, not {brief(seed)}")
        self.seed, self.check = seed, check
        self.counters: Counters | None = None

    @property
    def name(self) -> str:
        """Such as "cuda", "sim:sm_90" or "interpreter"."""
        return f"sim:sm_{self.sm}" if self.kind == "sim" else self.kind

    @property
    def multiprocessors(self) -> int:
        """How many the GPU has, which is the usual grid of a persistent kernel. On the CPU, 4."""
        return driver.default_gpu().multiprocessors if self.kind == "cuda" else HOST_MULTIPROCESSORS

    def __repr__(self) -> str:
        return f"tilec.device({self.name!r})"

    def __enter__(self) -> device:
        entered.set((*entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        entered.set(entered.get()[:-1])


def chosen_device() -> device | None:
    """The device that the user asked for, if any."""
    if blocks := entered.get():
        return blocks[-1]
    name = os.environ.get("TILEC_DEVICE")
    return device(name) if name else None


def current_device() -> device:
    """Where a launch with host arrays would run now.

    Returns:
        The innermost `with device(...)`, or else the one that `TILEC_DEVICE` names, or else the GPU
        if there is one, or else the simulator.

    Example:
        ```python
        with ct.device("sim"):
            assert ct.current_device().name == "sim:sm_90"
        ```
    """
    return chosen_device() or device("cuda" if driver.gpus() else "sim")


@functools.cache
def announce_simulator() -> None:
    """Nobody should mistake a simulated run for a slow GPU."""
    print(
        f"tilec: no GPU ({driver.absence()}), so kernels run on the simulator. "
        "Set TILEC_DEVICE=sim to hide this notice.",
        file=sys.stderr,
    )


def read_arch(arch: object) -> int:
    """90 for "sm_90" or "sm_90a"."""
    found = re.fullmatch(r"sm_([0-9]{2,3})a?", arch) if isinstance(arch, str) else None
    if not found or int(found[1]) not in SUPPORTED:
        names = ", ".join(f"sm_{sm}" for sm in SUPPORTED)
        raise TileArgumentError(f"there is no target named {arch!r}", hint=f"choose from {names}")
    return int(found[1])


def target_for(gpu: driver.Gpu) -> int:
    """The newest target whose code runs on `gpu`."""
    if gpu.sm < min(SUPPORTED):
        raise TileArgumentError(f"{gpu.name} (sm_{gpu.sm}) is older than every supported target")
    return max(sm for sm in SUPPORTED if sm <= gpu.sm)


def read_opt_level(level: object, source: str) -> int:
    if str(level) not in ("0", "1", "2", "3"):
        raise TileArgumentError(f"{source} must be 0, 1, 2 or 3, not {level!r}")
    return int(str(level))


def max_opt_level() -> int:
    capped = read_opt_level(os.environ.get("TILEC_MAX_OPT_LEVEL") or 3, "TILEC_MAX_OPT_LEVEL")
    return min([capped, *(block.max_opt_level for block in entered.get()[-1:])])


def bounded_waits() -> bool:
    return os.environ.get("TILEC_BOUNDED_WAITS", "") not in ("", "0")
