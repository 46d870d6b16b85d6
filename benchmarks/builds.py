"""A workload at its real size, compiled by one of the three compilers.

Each compile has a process of its own, forked after one other small kernel, with the compiler's disk
cache off. So its CPU time is comparable, and a crash loses nothing else. The peers' results are
kept in the user's cache folder, under `tilec-benchmarks`; delete it to compile and time them again.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import inspect
import multiprocessing
import os
import pickle
import re
import resource
import sys
import tempfile
import types
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

Settings = dict[str, Any]

MODULES = {"cutile": "cuda.tile", "triton": "triton", "tilec": "tilec"}
ACCESS_HINTS = ("latency", "allow_tma")
CPU_SECONDS = 60  # A compile that takes longer has failed.
NO_CACHES = {"CUDA_TILE_CACHE_DIR": "off", "TILEC_CACHE_DIR": "off"}


@dataclass(frozen=True)
class Build:
    """A cubin, with what its launch needs and it may not record."""

    cubin: bytes = b""
    threads: int | None = None
    dynamic_shared: int = 0
    cluster: int | None = None
    compile_s: float = 0
    error: str = ""


def family(label: str) -> str:
    """A row's label is its compiler's name, then a suffix for a tuned or TMA form."""
    return label.partition("-")[0]


def workloads_in(language: types.ModuleType) -> types.ModuleType:
    """A new copy of `benchmarks.workloads`, in which `ct` is `language`."""
    with mock.patch.dict(sys.modules), mock.patch.dict(os.environ, TILE_LANG="chosen_language"):
        for name in list(sys.modules):
            if name.partition(".")[0] in ("tests", "benchmarks"):
                del sys.modules[name]
        sys.modules["chosen_language"] = language
        return importlib.import_module("benchmarks.workloads")


def cutile_with(latency: int | None = None, allow_tma: bool | None = None) -> types.ModuleType:
    """cuTile, as if its user had written these hints on every access."""
    import cuda.tile as ct

    def load(array, index, shape, padding_mode=ct.PaddingMode.UNDETERMINED):
        return ct.load(
            array, index, shape, padding_mode=padding_mode, latency=latency, allow_tma=allow_tma
        )

    def store(array, index, tile):
        ct.store(array, index, tile, allow_tma=allow_tma)

    def gather(array, indices):
        return ct.gather(array, indices, latency=latency)

    if (latency, allow_tma) == (None, None):
        return ct
    hinted = types.ModuleType(ct.__name__)
    vars(hinted).update(vars(ct), load=load, store=store, gather=gather)
    return hinted


def cutile_workload(name: str, sm: int, settings: Settings) -> Any:
    on_accesses = {key: value for key, value in settings.items() if key in ACCESS_HINTS}
    on_kernel = {key: value for key, value in settings.items() if key not in ACCESS_HINTS}
    workloads = workloads_in(cutile_with(**on_accesses))
    work = workloads.padded(workloads.real(name, sm))
    return replace(work, kernel=work.kernel.replace_hints(**on_kernel))


def cutile_constraint(arg: Any) -> Any:
    """Assume of an argument what a launch would; from_kernel_args needs a GPU driver."""
    import cuda.tile as ct
    from cuda.tile.compilation import ArrayConstraint, ListConstraint, ScalarConstraint

    if isinstance(arg, list):
        element = cutile_constraint(arg[0])
        assert all(cutile_constraint(other) == element for other in arg)
        return ListConstraint(element, alias_groups=(), elements_may_alias=False)
    if not isinstance(arg, np.ndarray):
        return ScalarConstraint(ct.float32 if isinstance(arg, float) else ct.int32)
    return ArrayConstraint(
        getattr(ct, arg.dtype.name),
        arg.ndim,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
        stride_constant=[1 if s == arg.itemsize else None for s in arg.strides],
        stride_divisible_by=[1 if s % 16 else 16 // arg.itemsize for s in arg.strides],
        shape_divisible_by=[1 if n % 16 else 16 for n in arg.shape],
        base_addr_divisible_by=1 if arg.ctypes.data % 16 else 16,
    )


def cutile_signature(work: Any) -> list[Any]:
    return [*map(cutile_constraint, (*work.inputs, *work.outputs, *work.scalars)), *work.tiles]


def build_cutile(work: Any, sm: int) -> Build:
    from cuda.tile.compilation import CallingConvention, KernelSignature, export_kernel

    signature = KernelSignature(cutile_signature(work), CallingConvention.cutile_python_v1())
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        export_kernel(work.kernel, [signature], cubin, gpu_code=f"sm_{sm}", output_format="cubin")
        return Build(cubin.read_bytes())


def build_triton(call: Any, sm: int, settings: Settings) -> Build:
    from benchmarks.twins.calls import compile_call

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder),
    ):
        compiled = compile_call(call, sm, settings)
        launch = compiled.metadata
        return Build(compiled.asm["cubin"], 32 * launch.num_warps, launch.shared, launch.num_ctas)


def build_tilec(work: Any, sm: int) -> Build:
    import tilec

    compiled = tilec.compile(work.kernel, work.args, f"sm_{sm}", grid=work.grid)
    is_dynamic = re.search(r"\.extern\s+\.shared", compiled.ptx)
    return Build(compiled.cubin, compiled.threads, compiled.shared_bytes if is_dynamic else 0)


def source(thing: Any) -> list[str]:
    """Of a kernel and all that it names, whatever its comments and its place in a file."""
    function = getattr(thing, "fn", None) or getattr(thing, "_pyfunc", thing)
    if not inspect.isfunction(function):
        value = getattr(thing, "value", thing)
        return [repr(value)] if isinstance(value, int | float) else []
    tree, scope = ast.parse(inspect.getsource(function)), function.__globals__
    names = dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    return [ast.dump(tree), *(text for name in names for text in source(scope.get(name)))]


@mock.patch.dict(os.environ, NO_CACHES)  # cuTile reads its settings when it is imported.
def recipe(label: str, name: str, sm: int, settings: Settings) -> tuple[Callable[[], Build], Any]:
    """The compile that is timed, and all that a peer's result depends on."""
    from benchmarks.workloads import padded, real

    if family(label) == "triton":
        from benchmarks.twins import forms
        from benchmarks.twins.calls import specialisation

        call = forms(name, padded(real(name, sm)), sm)[label]
        inputs = metadata.version("triton"), source(call.kernel), specialisation(call, settings)
        return functools.partial(build_triton, call, sm, settings), inputs
    if family(label) == "cutile":
        work = cutile_workload(name, sm, settings)
        inputs = metadata.version("cuda-tile"), source(work.kernel), cutile_signature(work)
        return functools.partial(build_cutile, work, sm), inputs
    work = workloads_in(importlib.import_module("tilec")).real(name, sm)  # Not yet translated.
    return functools.partial(build_tilec, work, sm), None


def cpu_seconds() -> float:
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(u.ru_utime + u.ru_stime for u in usage)


@functools.cache
@mock.patch.dict(os.environ, NO_CACHES)
def warm_up(compiler: str) -> None:
    """A small kernel that is no workload absorbs the costs that a process pays only once."""
    compile_add, _ = recipe(compiler, "add", 80, {})
    first, *rest = compile_add.args
    if compiler == "triton":
        smaller = type(first)(first.kernel, *first.args[:-1], 256)
    else:
        smaller = replace(first, tiles=(256,))
    compile_add.func(smaller, *rest)


@mock.patch.dict(os.environ, NO_CACHES)
def timed(label: str, name: str, sm: int, settings: Settings) -> Build:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    for stream in (1, 2):  # A peer that fails prints all of its IR.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    action, _ = recipe(label, name, sm, settings)
    start = cpu_seconds()
    try:
        return replace(action(), compile_s=cpu_seconds() - start)
    except Exception as error:
        return Build(error=f"{type(error).__name__}: {error}")


def build_afresh(label: str, name: str, sm: int, settings: Settings) -> Build:
    warm_up(family(label))
    child = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with child, contextlib.suppress(BrokenExecutor):
        return child.submit(timed, label, name, sm, settings).result()
    return Build(error=f"the compiler crashed, or took over {CPU_SECONDS} s")


def build(label: str, name: str, sm: int, settings: Settings) -> Build:
    import platformdirs

    if label == "tilec":
        return build_afresh(label, name, sm, settings)
    _, inputs = recipe(label, name, sm, settings)
    key = hashlib.sha256(repr((inputs, sm, sorted(settings.items()))).encode()).hexdigest()
    path = platformdirs.user_cache_path("tilec-benchmarks", ensure_exists=True) / key
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(vars(build_afresh(label, name, sm, settings))))
        partial.replace(path)
    return Build(**pickle.loads(path.read_bytes()))
