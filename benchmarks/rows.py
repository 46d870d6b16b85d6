"""One row of the comparison: a workload, built by one compiler for one target, and measured.

Each row comes from a fresh process with the disk caches off, and `sass` reads every cubin alike.
A row's label is its compiler's name, then a suffix for a tuned or TMA form.
"""

import importlib
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import sass

Row = dict[str, Any]
Settings = dict[str, Any]
Built = tuple[int | None, int]  # What a cubin may not record: threads, and dynamic shared bytes.

MODULES = {"cutile": "cuda.tile", "triton": "triton", "tilec": "tilec"}
SETTINGS_FILE = Path(__file__).with_name("peer_settings.json")
ACCESS_HINTS = ("latency", "allow_tma")


def family(label: str) -> str:
    return label.partition("-")[0]


def stored_settings(name: str, sm: int) -> dict[str, Settings]:
    """The label and settings of each row. tilec has none."""
    return json.loads(SETTINGS_FILE.read_text()).get(f"{name} sm_{sm}", {}) | {"tilec": {}}


def figure(row: Row) -> float:
    """The count to keep low: other instructions per MFLOP, or instructions per KB moved."""
    return row["loop"]["other_per_mflop"] if row["loop"] else row["warp_instructions_per_kb"]


def cutile_constraint(arg: Any) -> Any:
    """Assume of an argument what a launch would; from_kernel_args needs a GPU driver."""
    import cuda.tile as ct
    from cuda.tile.compilation import ArrayConstraint, ListConstraint, ScalarConstraint

    if isinstance(arg, list):
        element = cutile_constraint(arg[0])
        assert all(cutile_constraint(other) == element for other in arg)
        return ListConstraint(element, alias_groups=(), elements_may_alias=False)
    if not isinstance(arg, np.ndarray):
        return ScalarConstraint(ct.float32) if isinstance(arg, float) else arg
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


def hint_loads(latency: int | None = None, allow_tma: bool = True) -> None:
    """Give every load of the workloads these hints, as if cuTile's user had written them in."""
    import cuda.tile as ct

    def load(array, index, shape, padding_mode=ct.PaddingMode.UNDETERMINED):
        return ct.load(
            array, index, shape, padding_mode=padding_mode, latency=latency, allow_tma=allow_tma
        )

    def gather(array, indices):
        return ct.gather(array, indices, latency=latency)

    hinted = types.ModuleType(ct.__name__)
    vars(hinted).update(vars(ct), load=load, gather=gather)
    for name, module in sys.modules.items():
        if name.startswith(("tests.workloads", "benchmarks.workloads.")):
            vars(module)["ct"] = hinted


def hinted_for_cutile(kernel: Any, settings: Settings) -> Any:
    hints = {key: value for key, value in settings.items() if key not in ACCESS_HINTS}
    if hints != settings:
        hint_loads(**{key: settings[key] for key in settings.keys() - hints})
    return kernel.replace_hints(**hints) if hints else kernel


def build_cutile(work: Any, settings: Settings, sm: int, cubin: Path) -> Built:
    from cuda.tile.compilation import CallingConvention, KernelSignature, export_kernel

    constraints = [cutile_constraint(arg) for arg in work.args]
    signature = KernelSignature(constraints, CallingConvention.cutile_python_v1())
    kernel = hinted_for_cutile(work.kernel, settings)
    export_kernel(kernel, [signature], cubin, gpu_code=f"sm_{sm}", output_format="cubin")
    return None, 0


def build_triton(call: Any, settings: Settings, sm: int, cubin: Path) -> Built:
    from benchmarks.triton_calls import compile_call

    compiled = compile_call(call, sm, settings["num_warps"], settings["num_stages"])
    cubin.write_bytes(compiled.asm["cubin"])
    return None, compiled.metadata.shared


def build_tilec(work: Any, sm: int, cubin: Path) -> Built:
    import tilec

    compiled = tilec.compile(work.kernel, work.args, arch=f"sm_{sm}")
    cubin.write_bytes(compiled.cubin)
    dynamic = re.search(r"\.extern\s+\.shared", compiled.ptx)
    return compiled.threads, compiled.shared_bytes if dynamic else 0


def builder(label: str, name: str, sm: int, settings: Settings) -> Callable[[Path], Built]:
    """All that is timed of a row. The example arrays are made beforehand."""
    from benchmarks.workloads import ALL

    work = ALL[name]()
    if family(label) == "triton":
        from benchmarks.triton_calls import forms

        call = forms(name, work, settings.get("flatten", False))[label]
        return partial(build_triton, call, settings, sm)
    if family(label) == "cutile":
        return partial(build_cutile, work, settings, sm)
    return partial(build_tilec, work, sm)


def cpu_seconds() -> float:
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(u.ru_utime + u.ru_stime for u in usage)


def timed(action: Callable[[], Any]) -> tuple[Any, float]:
    start = cpu_seconds()
    return action(), cpu_seconds() - start


def measure(label: str, name: str, sm: int, settings: Settings, warm: bool, folder: str) -> Row:
    """Build and analyse one row; this process must not have imported a compiler yet."""
    compiler, cubin, first_s = family(label), Path(folder, "kernel.cubin"), None
    _, import_s = timed(partial(importlib.import_module, MODULES[compiler]))
    if warm:  # A different small kernel absorbs the costs that a process pays only once.
        other = "transpose" if name == "add" else "add"
        starter = builder(compiler, other, sm, stored_settings(other, sm)[compiler])
        _, first_s = timed(partial(starter, cubin))
    built, compile_s = timed(partial(builder(label, name, sm, settings), cubin))
    report = sass.analyse(cubin, *built)
    times = {"import_s": import_s, "first_compile_s": first_s, "compile_s": compile_s}
    return asdict(report) | streaming_figures(name, report) | times


def streaming_figures(name: str, report: sass.Report) -> Row:
    from benchmarks.workloads import ALL

    work, issued = ALL[name](), report.warp_instructions
    if not (work.block_bytes and issued):
        return {"warp_instructions_per_kb": None, "bytes_in_flight": None}
    # An asynchronous copy needs no registers, so all of a block's input counts as in flight.
    copied = {"UTMALDG", "LDGSTS"} & set(report.features)
    loaded = min(report.loads_in_flight * report.threads, work.read_bytes)
    return {
        "warp_instructions_per_kb": issued * 1024 / work.block_bytes,
        "bytes_in_flight": (work.read_bytes if copied else loaded) * (report.blocks_per_sm or 0),
    }


def measure_afresh(label: str, name: str, sm: int, settings: Settings, warm: bool = True) -> Row:
    """The row, which has an "error" if it did not build. Without `warm`, ignore its times."""
    row = {"workload": name, "arch": f"sm_{sm}", "compiler": label, "settings": settings}
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {
            "TILE_LANG": "tilec" if label == "tilec" else "cuda.tile",
            "CUDA_TILE_CACHE_DIR": "off",
            "TILEC_CACHE_DIR": "off",
            "TILEC_MAX_OPT_LEVEL": "3",
            "TRITON_CACHE_DIR": folder,
            "XDG_CACHE_HOME": folder,
            "PYTHONDONTWRITEBYTECODE": "",  # As the installed peers have bytecode.
            "OPENBLAS_NUM_THREADS": "1",
        }
        request = json.dumps([label, name, sm, settings, warm, folder])
        command, root = [sys.executable, "-m", __name__, request], Path(__file__).parent.parent
        done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    if done.returncode:
        return row | {"error": done.stderr.strip() or f"exit status {done.returncode}"}
    return row | json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
