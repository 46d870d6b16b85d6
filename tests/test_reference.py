"""Every public function, class and method is documented in one style, and its examples run.

An example has `ct` and `np`. One "in a kernel" is the body of a kernel that one block runs, and
each of its lines `# Given name = array` is a parameter. A comment after a `print` is the output.
"""

import ast
import enum
import importlib
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import define, kernel_text

PAGES = sorted(Path(__file__).parent.parent.glob("docs/reference/*.md"))
DIRECTIVE = re.compile(r"^::: (\S+)(?:\n +options:\n +members: \[(.*?)\])?", re.M | re.S)
EXAMPLE = re.compile(r"^Example( in a kernel)?:\n +```python\n(.*?)^ +```", re.M | re.S)
NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?)(?![\w.])")


def find(path):
    parent, _, name = path.rpartition(".")
    return getattr(importlib.import_module(parent), name)


def shown():
    """What the reference shows, by its path. A class shows the members that its entry lists."""
    for page in PAGES:
        for path, members in DIRECTIVE.findall(page.read_text()):
            yield path, (owner := find(path))
            for name in re.findall(r"\w+", members):
                yield f"{path}.{name}", getattr(owner, name, None)  # An instance's are not there.


SHOWN = dict(shown())
CALLABLES = {k: x for k, x in SHOWN.items() if inspect.isfunction(x) or inspect.isclass(x)}


def entries(doc, *titles):
    """The names that some sections describe."""
    bodies = re.findall(rf"^(?:{'|'.join(titles)}):\n((?: .*\n)+)", doc + "\n", re.M)
    return set(re.findall(r"^    \**(\w+): \S", "".join(bodies), re.M))


def test_the_reference_shows_every_public_name():
    modules = [ct, *(importlib.import_module(f"tilec.{name}") for name in ct._SUBPACKAGES)]
    paths = {f"{m.__name__}.{name}" for m in modules for name in m.__all__}
    missing = {path for path in paths - set(SHOWN) if not isinstance(find(path), ct.DType)}
    assert missing == {"tilec.__version__", "tilec.tune.autotune"}  # It is `tilec.autotune`.
    for path in paths:
        assert not isinstance(find(path), ct.DType) or f"`{path[6:]}`" in ct.DType.__doc__


# Users get these from tilec, and never call them. The maker of a record has its example.
NOT_CONSTRUCTED = """Array CallingConvention CompiledKernel DType RawArrayMemory Tensor Tile
TiledView TunedKernel"""
RECORDS = """Counters Counts ExportedEntry FusedKernel LaunchConfig LoadedKernel Measurement Plan
TuningResult"""


def faults(x):
    doc, is_class = inspect.cleandoc(x.__doc__ or ""), inspect.isclass(x)
    if not re.match(r".+\.(\n\n|$)", doc):
        yield "a summary on one line"
    is_record = is_class and (issubclass(x, Exception) or x.__name__ in RECORDS.split())
    if is_record or x.__name__.startswith("cutile_python_v"):  # Their class has the example.
        return
    if not EXAMPLE.search(doc):
        yield "an example"
    if is_class and issubclass(x, enum.Enum):
        yield from x.__members__.keys() ^ entries(doc, "Attributes")
    elif x.__name__ not in NOT_CONSTRUCTED.split():
        signature = inspect.signature(x.__init__ if is_class else x)
        yield from (signature.parameters.keys() - {"self"}) ^ entries(doc, "Args")
        if signature.return_annotation not in (None, "None") and "\nReturns:\n" not in doc:
            yield from () if is_class or hasattr(x, "__wrapped__") else ["the result"]


def test_each_docstring_has_its_parameters_its_result_and_an_example():
    assert not {path: found for path, x in CALLABLES.items() if (found := list(faults(x)))}


def run_example(code, in_kernel):
    scope = {"__name__": "__main__", "ct": ct, "np": np}
    if "replace_cutile" in code:  # It would change this process for good.
        subprocess.run([sys.executable, "-c", f"import tilec as ct\n{code}"], check=True)
        return
    if not in_kernel:
        define(code, scope)
        return
    given = dict(re.findall(r"^# Given (\w+) = (.*)", code, re.M))
    body = define(kernel_text(code, ", ".join(given)), scope)["k"]
    ct.launch(None, (1,), ct.kernel(body), tuple(eval(x, scope) for x in given.values()))


def promised(code):
    """The comments on the lines that print."""
    calls = [n for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Call)]
    lines = sorted(n.end_lineno for n in calls if re.search(r"printf?$", ast.unparse(n.func)))
    return " ".join(code.splitlines()[n - 1].partition("  # ")[2] for n in lines)


def read(output):
    """Text and numbers in turn, so that 0.5 stands for 0.500000."""
    parts = NUMBER.split(" ".join(output.replace("-nan", "nan").split()))
    return parts[::2], [float(x) for x in parts[1::2]]


def cases():
    for path, x in SHOWN.items():
        doc = inspect.cleandoc(x.__doc__ or "") if path in CALLABLES else ""
        for in_kernel, code in EXAMPLE.findall(doc):
            example = textwrap.dedent(code), in_kernel
            yield pytest.param(*example, "interpreter", id=path)
            yield pytest.param(*example, "sim", id=f"{path} simulated", marks=pytest.mark.long)


@pytest.mark.parametrize(("code", "in_kernel", "device"), list(cases()))
def test_example(code, in_kernel, device, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ct.device(device):
        run_example(code, in_kernel)
    (texts, numbers), (wanted_texts, wanted) = read(capsys.readouterr().out), read(promised(code))
    assert texts == wanted_texts and numbers == pytest.approx(wanted, rel=0, abs=1e-5)
