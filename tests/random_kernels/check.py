"""Runs a random kernel on the model and on tilec's devices, and compares all of memory."""

import contextlib
import ctypes
import dataclasses
import hashlib
import linecache
import os
import re
import sys
import tempfile
import zlib
from typing import Annotated

import tilec
from tests.random_kernels import helpers, model
from tests.random_kernels.arrays import Buffer
from tilec.runtime.cuda import driver

# Before sm_70 these need a 32-bit compare-and-swap, which would reach outside the array.
RIGHTLY_REFUSED = re.compile(r"atomic on b?float16 rows of odd length or address needs sm_70")


def define(program, **scope):
    filename = f"<random kernel {hashlib.sha1(program.source.encode()).hexdigest()[:8]}>"
    lines = program.source.splitlines(True)
    linecache.cache[filename] = (len(program.source), None, lines, filename)
    scope |= {name: getattr(helpers, name) for name in helpers.__all__} | {"Annotated": Annotated}
    exec(compile(program.source, filename, "exec"), scope)
    return scope["kernel"]


def materialise(program, wrap=lambda array: array):
    """New arguments, and the storage behind each buffer."""
    memory = {}

    def build(value):
        if isinstance(value, Buffer):
            if value not in memory:
                memory[value] = value.fresh_storage()
            return wrap(value.view(memory[value]))
        return [build(item) for item in value] if isinstance(value, list) else value

    return tuple(map(build, program.arguments.values())), list(memory.items())


def expected_memory(program):
    args, memory = materialise(program, model.Array)
    model.launch(program.grid, define(program, ct=model, range=model.typed_range), args)
    return [storage for _, storage in memory]


def difference(memory, expected):
    pairs = zip(memory, expected, strict=True)
    return next(filter(None, (buffer.mismatch(got, want) for (buffer, got), want in pairs)), None)


class PtxasNote(Exception):
    """`ptxas` undid an optimisation, or found a hazard."""


def _is_the_programs_doing(note, program, assembly):
    """ptxas serialises `wgmma` round a call into the driver, and where the tiles spill."""
    if "crossing function boundary" in note:
        return bool(re.search(r"ct\.(print|assert_)", program.source))
    return "insufficient register resources" in note and assembly.spill_bytes > 0


def versions(program, device, opt_level, assemble):
    """The kernel with the cheapest schedule and, if it is assembled, with one more at random.

    Each comes with the seed that orders its warps and blocks, where 0 keeps them in step. Two in
    five ask for a cluster.
    """
    kernel = define(program, ct=tilec)
    if opt_level is not None:
        kernel = kernel.replace_hints(opt_level=opt_level)
    seed = zlib.crc32(repr((program.seed, device, opt_level)).encode())
    if seed % 5 < 2:
        kernel = kernel.replace_hints(num_ctas=2 << seed // 5 % 3)
    if not assemble or not device.startswith("sim:"):  # A third then take any schedule.
        kernel = kernel.replace_hints(schedule=seed // 12) if seed % 3 == 0 else kernel
        yield kernel, seed if seed % 4 else 0
        return
    with tilec.device(device):
        others = (
            len(tilec.compile(kernel, materialise(program)[0], grid=program.grid).schedules) - 1
        )
    yield kernel, 0 if others and seed % 2 else seed
    if others:
        yield kernel.replace_hints(schedule=1 + seed // 30 % others), seed


def launch(program, kernel, device, seed, assemble):
    args, memory = materialise(program)
    with tilec.device(device, seed=seed):
        tilec.launch(None, program.grid, kernel, args)
        if assemble and device.startswith("sim:"):
            assembly = tilec.compile(kernel, args, grid=program.grid).assembly
            for note in assembly.notes:
                if not _is_the_programs_doing(note, program, assembly):
                    raise PtxasNote(note)
    return memory


@dataclasses.dataclass
class Failure:
    device: str
    opt_level: int | None
    error: Exception | None
    message: str

    def __str__(self):
        level = "" if self.opt_level is None else f" at opt_level {self.opt_level}"
        return f"{self.device}{level}: {self.message}"


def _with_output(function, *args):
    """A result, and the lines printed on the way, grouped by their first word."""
    # A GPU's driver prints through the C library, so the file descriptor is redirected too.
    flush = ctypes.CDLL(None).fflush
    with tempfile.TemporaryFile("a+") as output, contextlib.ExitStack() as cleanup:
        sys.stdout.flush()
        flush(None)
        cleanup.callback(os.close, original := os.dup(1))
        cleanup.callback(os.dup2, original, 1)
        os.dup2(output.fileno(), 1)
        cleanup.callback(flush, None)
        with contextlib.redirect_stdout(output):
            result = function(*args)
        flush(None)
        output.seek(0)
        return result, sorted(output.read().splitlines(), key=lambda line: line.split()[0])


def _is_before_sm_70(device):
    return (driver.default_gpu() if device == "cuda" else tilec.device(device)).sm < 70


def failures(program, targets, assemble=False):
    """What goes wrong on each of `targets`, a list of (device, opt_level or None)."""
    (expected, lines), found = _with_output(expected_memory, program), []
    for device, opt_level in targets:
        try:
            for kernel, seed in versions(program, device, opt_level, assemble):
                memory, printed = _with_output(launch, program, kernel, device, seed, assemble)
                misprinted = printed != lines and f"printed {printed}, not {lines}"
                if message := difference(memory, expected) or misprinted:
                    found.append(Failure(device, opt_level, None, message))
                    break
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            if _is_before_sm_70(device) and RIGHTLY_REFUSED.search(first_line):
                continue
            found.append(Failure(device, opt_level, error, f"{type(error).__name__}: {first_line}"))
    return found


def check(program, targets):
    """Fail, showing the kernel, unless every target agrees with the model."""
    for failure in failures(program, targets):
        raise AssertionError(f"{failure}\n{program}") from failure.error


def shrink(program, failure, assemble=False):
    """Delete statements, last first, for as long as the program fails in the same way."""

    def still_fails(candidate):
        try:
            found = failures(candidate, [(failure.device, failure.opt_level)], assemble)
        except (NameError, SyntaxError):  # The model finds that the statement was needed.
            return False
        return bool(found) and type(found[0].error) is type(failure.error)

    def indent(line):
        return len(line) - len(line.lstrip())

    lines = program.source.splitlines(True)
    for start in reversed(range(2, len(lines))):
        if re.search(r"_next (\+=|>=)|\(0,\), 0(, 1)?\)", lines[start]):
            continue  # Loops need their counters to end, and locks must be taken and freed.
        ends = (i for i in range(start + 1, len(lines)) if indent(lines[i]) <= indent(lines[start]))
        fewer = lines[:start] + lines[next(ends, len(lines)) :]
        if still_fails(dataclasses.replace(program, source="".join(fewer))):
            lines = fewer
    return dataclasses.replace(program, source="".join(lines)).without_unused_arguments()
