"""Assembles PTX with NVIDIA's `ptxas`, and reads what it says about the result.

Several may be installed. A driver loads only the cubins of its own major release and earlier ones,
and each major release drops old targets, so the newest that suits both is used.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from tilec.codegen.toolkit import find_assemblers, find_disassembler
from tilec.ir.errors import TileCompilerExecutionError, TileCompilerTimeoutError
from tilec.runtime import cache, forking
from tilec.runtime.cuda import driver
from tilec.runtime.errors import TileDriverError

# Earlier releases may reuse the registers of a `wgmma` in flight, and from 12.8 may leave stale
# registers after nested divergent branches.
FIRST_MENDED = (13, 3)

_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_time_limit: ContextVar[float | None] = ContextVar("time_limit", default=None)


@dataclass(frozen=True)
class Assembler:
    """One `ptxas`."""

    path: Path
    version: tuple[int, ...]  # Such as (12, 9, 86).
    targets: frozenset[str]


@dataclass(frozen=True)
class Assembly:
    """A cubin, and the log of `ptxas -v`."""

    cubin: bytes
    log: str

    def _figure(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)

    @property
    def registers(self) -> int:
        """Per thread, at entry."""
        return self._figure(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._figure(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self) -> int:
        return self._figure(r"(\d+) bytes stack frame")

    @property
    def notes(self) -> list[str]:
        """Warnings, and the C75xx notes that tell of an optimisation that `ptxas` undid."""
        return [line for line in self.log.splitlines() if re.search(r"^ptxas warning|C75\d", line)]


@contextlib.contextmanager
def compiler_timeout(timeout_sec: float) -> Iterator[None]:
    """Limit each run of `ptxas` inside a `with` block. tilec's own stages are not limited.

    Args:
        timeout_sec: The seconds after which a run is stopped.

    Raises:
        TileCompilerTimeoutError: A run took longer.

    Example:
        ```python
        @ct.kernel
        def clear(x):
            ct.store(x, 0, ct.zeros(4, x.dtype))

        with ct.compiler_timeout(60):
            assert ct.compile(clear, (np.ones(4, np.float32),), "sm_80").cubin
        ```
    """
    token = _time_limit.set(timeout_sec)
    try:
        yield
    finally:
        _time_limit.reset(token)


@functools.cache
def _describe(path: Path) -> Assembler:
    version = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", _run(path, ["--version"]))
    if version is None:
        raise TileCompilerExecutionError(f"{path} is not ptxas, as it names no CUDA release")
    targets = frozenset(re.findall(r"'(sm_\w+)'", _run(path, ["--help"])))
    return Assembler(path, tuple(map(int, version.groups())), targets)


def installed() -> list[Assembler]:
    """The assemblers to choose from, newest first."""
    if named := os.environ.get("TILEC_PTXAS"):
        if (path := shutil.which(os.path.expanduser(named))) is None:
            raise TileCompilerExecutionError(f"TILEC_PTXAS names {named}, which is not a program")
        return [_describe(Path(path).absolute())]
    found = []
    for candidate in find_assemblers():
        with contextlib.suppress(TileCompilerExecutionError):  # It may be for another processor.
            found.append(_describe(candidate))
    return sorted(found, key=lambda tool: tool.version, reverse=True)


def suits_driver(tool: Assembler) -> bool:
    """This does not initialise CUDA, which would keep a later fork from using the GPU."""
    try:
        ctypes.CDLL(driver.LIBRARY)  # Fails far sooner than the bindings import.
        return tool.version[0] <= driver.version()[0]
    except (OSError, ImportError, TileDriverError):  # With no driver, nothing limits the choice.
        return True


def release() -> tuple[int, ...] | None:
    """The newest release, such as (12, 9), whose cubins the driver loads; None if there is none."""
    return next((tool.version[:2] for tool in installed() if suits_driver(tool)), None)


def assembler_for(target: str) -> Assembler | None:
    """The newest that suits the target and the driver. Without one, a report still needs any."""
    return max(
        installed(), key=lambda tool: (target in tool.targets, suits_driver(tool)), default=None
    )


def assemble(ptx: str, target: str, flags: Sequence[str] = ("--generate-line-info",)) -> Assembly:
    if (tool := assembler_for(target)) is None:
        hint = "install the package nvidia-cuda-nvcc, or name the program in TILEC_PTXAS"
        raise TileCompilerExecutionError("ptxas was not found", hint=hint)
    key = cache.digest(ptx, target, flags, tool.version, cache.file_stamp(tool.path))
    if (entry := cache.read("cubin", key)) is None:
        arguments = ["-v", f"--gpu-name={target}", *flags, "kernel.ptx", "-o", "kernel.cubin"]
        try:
            with _scratch_folder() as scratch:
                Path(scratch, "kernel.ptx").write_bytes(ptx.encode())
                log = _run(tool.path, arguments, scratch, _time_limit.get())
                entry = log.encode() + b"\0" + _read_whole(Path(scratch, "kernel.cubin"))
        except OSError as error:
            problem, hint = f"ptxas has no room for its files: {error}", "set TMPDIR"
            raise TileCompilerExecutionError(problem, hint=hint) from None
        cache.write("cubin", key, entry)
    text, _, cubin = entry.partition(b"\0")
    return Assembly(cubin, text.decode())


def disassemble(cubin: bytes) -> str:
    """The instructions of any compiler's cubin, each with its encoding."""
    if (tool := find_disassembler()) is None:
        hint = "install the package nvidia-cuda-nvdisasm"
        raise TileCompilerExecutionError("nvdisasm was not found", hint=hint)
    flags = "-c", "-hex"
    key = cache.digest(hashlib.sha256(cubin).hexdigest(), flags, cache.file_stamp(tool))
    if (entry := cache.read("sass", key)) is None:
        with _scratch_folder() as scratch:
            Path(scratch, "kernel.cubin").write_bytes(cubin)
            listing = _run(tool, [*flags, "kernel.cubin"], scratch)
        cache.write("sass", key, entry := re.sub(r"[ \t]+", " ", listing).encode())
    return entry.decode()


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """A forked child would delete a `TemporaryDirectory` as it exits, under the parent's feet."""
    folder, owner = tempfile.mkdtemp(prefix="tilec-"), os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


def _read_whole(path: Path) -> bytes:
    """On a full disk `ptxas` reports success, and the driver would read past the cubin's end."""
    cubin = path.read_bytes()
    programs, sections, each_program, program_count, each_section, section_count = (
        _ELF_HEADER.unpack_from(cubin.ljust(_ELF_HEADER.size, b"\0"))
    )
    ends = programs + each_program * program_count, sections + each_section * section_count
    if len(cubin) < max(_ELF_HEADER.size, *ends):  # These two tables come last.
        raise OSError("its output was cut short")
    return cubin


def _run(
    tool: Path, arguments: Sequence[str], folder: str | None = None, limit: float | None = None
) -> str:
    try:
        with forking.spawning:
            process = subprocess.Popen(
                [tool, *arguments], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
    except OSError as error:
        raise TileCompilerExecutionError(f"{tool.stem} did not start: {error}") from None
    with process:
        try:
            log = process.communicate(timeout=limit)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise TileCompilerTimeoutError(f"ptxas ran for more than {limit} s") from None
        finally:
            process.kill()  # Nothing, if it has ended.
    if process.returncode:
        problem = f"{tool.stem} failed with status {process.returncode}"
        raise TileCompilerExecutionError(f"{problem}:\n{log}")
    return log
