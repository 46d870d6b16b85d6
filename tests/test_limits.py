"""Past a limit comes a quick refusal, deep programs work, and cost grows with a kernel's length."""

import cProfile
import os
import pstats
import re
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import define, kernel_text
from tilec.codegen.thread.function import MAX_INSTRUCTIONS
from tilec.frontend import limits
from tilec.ir import ptx_text

ROOT = Path(__file__).parent.parent
HELPERS = """
import itertools

def down(k, x):
    return x if k == 0 else down(k - 1, x) + 1

def fork(k):
    return 0 if k == 0 else fork(k - 1) + fork(k - 1)

def nest_for(k, out, n):
    if k == 0:
        return ct.store(out, 0, 7)
    for _ in range(n - 99):
        nest_for(k - 1, out, n)

def nest_while(k, out, n):
    if k == 0:
        return ct.store(out, 0, 7)
    i = 99
    while i < n:
        nest_while(k - 1, out, n)
        i += 1
"""


def kernel_of(body, parameters="out, n", **hints):
    return ct.kernel(define(HELPERS + kernel_text(body, parameters))["k"], **hints)


def unrolled(start, step, depth=1):
    heads = "".join(f"{' ' * i}for i in ct.static_iter(range(1000)):\n" for i in range(depth))
    return f"x = {start}\n{heads}{' ' * depth}{step}"


LONG_TUPLE = "ct.static_eval((0,) * 60000)"
STEPS = "TileValueError: .* 500000 steps"
INSTRUCTIONS = f"TileValueError: .* {MAX_INSTRUCTIONS:,} instructions"
KEEP = "\nct.store(out, 0, x.reshape(-1))"
LONG_TEXT = "ct.inline_ptx(ct.static_eval('neg.f32 %0,%1;' * 100), x.dtype, x)"
QUICK_REFUSALS = [
    ("ct.zeros((2**13, 2**12), ct.int8)", "TileTypeError: .* 16777216 elements"),
    ("x = ct.arange(2**13, dtype=ct.int32)\nx[None] + x[:, None]", "TileTypeError: .* elements"),
    (unrolled("n", "x = x[None]"), "TileTypeError: .* 24 axes"),
    ("for i in ct.static_iter(range(10**12)): pass", "TileStaticEvalError: .* 1000 items"),
    ("for i in ct.static_iter(itertools.count()): pass", "TileStaticEvalError: .* 1000 items"),
    ("down(1000, n)", "TileRecursionError: .* 1000 deep"),
    ("nest_for(101, out, n)", "TileValueError: .* 100 deep"),
    ("if n < 0: pass\n" + "elif n > 0: pass\n" * 101, "TileValueError: .* 100 deep"),
    ("2**10**10", "TileValueError: .* 64 bits"),
    ("1 << 10**12", "TileValueError: .* 64 bits"),
    ("str(ct.static_eval(10**5000))", "TileValueError: .* 64 bits"),
    (unrolled("3", "x = x * x"), "TileValueError: .* 64 bits"),
    ("'a' * 10**10", "TileTypeError: .* cannot repeat"),
    ("(0,) * 10**10", "TileTypeError: .* cannot repeat"),
    ("ct.static_eval((0,) * 10**10)", "StaticException: .* MemoryError"),
    ("ct.static_eval((0,) * 10**7)", "TileValueError: .* (65536 items|500000 steps)"),
    ("ct.static_eval('a' * 10**7)", "TileValueError: .* 65536 characters"),
    (unrolled("(1,)", "x = x + x"), "TileValueError: .* 65536 items"),
    (unrolled("(1,)", "x = x, x"), "TileValueError: .* 65536 items"),
    (unrolled("'a'", "x = x + x"), "TileValueError: .* 65536 characters"),
    (unrolled("f'{n}'", "x = f'{x}{x}'"), "TileValueError: .* 65536 characters"),
    ("print(f'{n:2000000000}')", "TileTypeError: a format spec"),
]
# Each is within every limit but those on the work of the whole kernel.
SLOW_REFUSALS = [
    ("fork(100)", STEPS),
    (unrolled("0", "pass", depth=3), STEPS),
    (unrolled("n", "x = (x,)", depth=2), STEPS),
    (unrolled(LONG_TUPLE, "x[1:]", depth=2), STEPS),
    (unrolled(LONG_TUPLE, "if n > i: x = x[::-1]"), STEPS),
    (unrolled(LONG_TUPLE, "1 in x"), STEPS),
    (unrolled(LONG_TUPLE, "ct.static_eval(len(x))"), STEPS),
    (unrolled(LONG_TUPLE, "(lambda: x)()"), STEPS),
    (unrolled(LONG_TUPLE, "print(*x[:9000])"), STEPS),
    (unrolled("ct.static_eval('a' * 60000)", "print(x)", depth=2), STEPS),
    (unrolled("ct.load(out, 0, 2**24)", "x = ct.sort(x)"), STEPS),
    (unrolled("ct.static_eval('not.b32 %0,%1;' * 4000)", "ct.inline_ptx(x, n.dtype, n)"), STEPS),
    (unrolled("ct.load(out, 0, 2**15)", "x = x + x * ct.cumsum(x)") + KEEP, INSTRUCTIONS),
    (unrolled("ct.load(out, 0, 2**14).reshape((128, 128))", "x = x @ x") + KEEP, INSTRUCTIONS),
    (unrolled("ct.load(out, 0, 2**24)", "x = x / ct.sum(x)") + KEEP, INSTRUCTIONS),
    (unrolled("ct.load(out, 0, 2**15)", f"x = {LONG_TEXT}") + KEEP, INSTRUCTIONS),
]

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
import numpy as np
import tilec as ct
from tests.test_limits import kernel_of
for body in sys.argv[1:]:
    try:
        ct.compile(kernel_of(body), (np.zeros(4, np.float32), 100), arch="sm_50")
        print("accepted")
    except ct.TileError as error:
        assert error.loc and len(str(error)) < 3000, error
        print(f"{type(error).__name__}: {error.message}")
"""


def check_refusals(cases):
    """Compile them all in one process, with 4 GB of address space and 20 s of CPU."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on the address space")
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *(body for body, _ in cases)],
        cwd=ROOT,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves address space.
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for (body, expected), found in zip(cases, done.stdout.splitlines(), strict=True):
        assert re.match(expected, found), body


def test_past_a_limit_comes_a_refusal():
    check_refusals(QUICK_REFUSALS)


@pytest.mark.long
@pytest.mark.parametrize("case", SLOW_REFUSALS, ids=lambda case: case[0].splitlines()[-1].strip())
def test_limits_cannot_be_multiplied(case):
    check_refusals([case])


@pytest.mark.parametrize("body", ["fork(100)", unrolled("ct.static_eval((0,) * 999)", "x[1:]")])
def test_steps_are_counted(body, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 20_000)
    with pytest.raises(ct.TileValueError, match="steps to unroll and inline"):
        ct.compile(kernel_of(body), (np.zeros(1), 0), arch="sm_80")


def test_the_manual_states_each_limit():
    table = (ROOT / "docs/language.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    for name, value in (vars(limits) | {"MAX_INSTRUCTIONS": MAX_INSTRUCTIONS}).items():
        assert not name.startswith("MAX_") or f"| {value:,} |" in table, name


STORE = "ct.store(out, 0, {})".format
DEEP = {
    "sum": (STORE(" + ".join(["n"] * 500)), 50000),
    "static sum": (STORE(f"ct.static_eval({' + '.join(['n'] * 500)})"), 50000),
    "and": (STORE(" and ".join(["n > 0"] * 500)), 1),
    "assertion": (f"assert {' + '.join(['n'] * 1500)}\n{STORE(1)}", 1),
    "recursion": (STORE("down(900, n)"), 1000),
    "ifs": ("".join(f"{' ' * i}if n > {i}:\n" for i in range(90)) + " " * 90 + STORE(7), 7),
    "fors": ("nest_for(100, out, n)", 7),
    "whiles": ("nest_while(100, out, n)", 7),
    "elifs": (
        "if n < 0: pass\n" + "".join(f"elif n == {i}: {STORE(i)}\n" for i in range(2, 101)),
        100,
    ),
    "constant elifs": (
        "if False: pass\n" + "".join(f"elif 400 == {i}: {STORE(i)}\n" for i in range(401)),
        400,
    ),
}


def near_the_recursion_limit(action):
    def descend(levels):
        return descend(levels - 1) if levels else action()

    frame, depth = sys._getframe(), 0
    while frame := frame.f_back:
        depth += 1
    return descend(sys.getrecursionlimit() - depth - 100)


def in_a_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(near_the_recursion_limit, action).result()


@pytest.mark.parametrize(
    ("device", "caller"),
    [
        ("sim:sm_90", in_a_thread),
        ("interpreter", near_the_recursion_limit),
        pytest.param("sim:sm_50", near_the_recursion_limit, marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("name", DEEP)
def test_a_deep_program_runs_from_a_deep_stack(name, device, caller):
    (body, expected), limit = DEEP[name], sys.getrecursionlimit()
    kernel, out = kernel_of(body), np.zeros(1, np.int32)

    def launch():
        with ct.device(device):
            ct.launch(None, (1,), kernel, (out, 100))

    caller(launch)
    assert out[0] == expected and sys.getrecursionlimit() == limit


class Kind(NamedTuple):
    line: str  # What a kernel repeats.
    count: int  # How often a long kernel of real use does.
    first: str = ""
    last: str = ""
    arch: str = "sm_90"
    num_ctas: int | None = None


PRODUCT = "c = ct.mma(ct.load(a, (0, {i}), (64, 32)), ct.load(a, ({i}, 1), (32, 64)), c)"
LOOP_OF_PRODUCTS = (
    "for j in range(n):\n"
    "    c = ct.mma(ct.load(a, ({i}, j), (64, 32)), ct.load(a, (j, {i}), (32, 64)), c)"
)
KINDS = {
    "elementwise": Kind("v = v * {i}.5 + w", 100),
    "maths": Kind("v = ct.exp(v) + ct.sin(w + v)", 20),
    "accesses": Kind("ct.store(y, {i}, ct.load(x, {i}, 256) + w)", 30),
    "accesses in place": Kind("ct.store(y, {i} + n, ct.load(y, {i}, 256) + w)", 10),
    "reductions": Kind("v = v + ct.sum(v * w)", 20),
    "loops": Kind("for j in range(n):\n    v = v + ct.load(x, j + {i}, 256)", 15),
    "branches": Kind("v{i} = v + {i}\nif n > {i}:\n    v = v{i} * w", 20),
    "exits": Kind("if n == {i}:\n    return\nv = v * w", 20),
    # Fewer get no producer, and so one pass less than ten times as many.
    "products": Kind(PRODUCT, 16),
    "products on sm_100": Kind(PRODUCT, 16, arch="sm_100"),
    "loops of products": Kind(LOOP_OF_PRODUCTS, 3),
    "loops of products on sm_100": Kind(LOOP_OF_PRODUCTS, 3, arch="sm_100"),
    "products in a cluster": Kind(PRODUCT, 16, num_ctas=2),
    "reductions in a cluster": Kind("v = v + ct.sum(v * w)", 5, num_ctas=2),
    "uneven tiles": Kind(
        "u = ct.load(x, {i}, 120).reshape((20, 6))\nv = v + ct.max(ct.sum(u, 0)[1:])", 4
    ),
    "uneven products": Kind(
        "u = ct.mma(ct.load(a, (0, {i}), (48, 24)), ct.load(a, ({i}, 1), (24, 40)), u)",
        4,
        "u = ct.zeros((48, 40), ct.float32)",
        "ct.store(out, (2, 2), u)",
    ),
    "inline PTX texts": Kind("v = ct.inline_ptx('add.f32 %0, %1, {i}.0;', v.dtype, v)", 6),
    "one text of inline PTX": Kind(
        "text += 'add.f32 %0, %0, {i}.0;'",
        200,
        "text = 'mov.f32 %0, %1;'",
        "v = ct.inline_ptx(text, v.dtype, v)",
    ),
    "cat": Kind(
        "parts += (ct.load(x, 2 * {i}, 5),)", 8, "parts = ()", "ct.store(y, 9, ct.cat(parts, 0))"
    ),
}
STAGES = ("frontend", "ir", "codegen")


def compiler_of(kind, count):
    start = "v, w, c = ct.load(x, 0, 256), ct.load(x, 1, 256), ct.zeros((64, 64), ct.float32)"
    end = "ct.store(y, 0, v)" + "\nct.store(out, (0, 0), c)" * ("c = ct.mma" in kind.line)
    lines = (kind.line.format(i=i) for i in range(count))
    body = "\n".join([start, kind.first, *lines, kind.last, end])
    vector, matrix = np.zeros(1024, np.float32), np.zeros((256, 256), np.float32)
    args = vector, vector.copy(), matrix.astype(np.float16), matrix, 3

    def compile_afresh():
        ptx_text.wrapped.cache_clear()
        kernel = kernel_of(body, "x, y, a, out, n", num_ctas=kind.num_ctas)
        ptx = ct.compile(kernel, args, arch=kind.arch).ptx
        assert kind.num_ctas is None or "cluster" in ptx

    return compile_afresh


def costs(kind, count):
    """Python's calls in each stage, its peak memory, and the CPU time of all, LLVM included."""
    compile_afresh = compiler_of(kind, count)

    def seconds():
        before = time.process_time()
        compile_afresh()
        return time.process_time() - before

    found = {"seconds": min(seconds(), seconds())}
    tracemalloc.start()
    with cProfile.Profile() as profile:
        compile_afresh()
    found["bytes"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    calls = pstats.Stats(profile).stats.items()
    for stage in STAGES:
        folder = os.path.join("tilec", stage, "")
        found[stage] = sum(counts[1] for (file, *_), counts in calls if folder in file)
    return found


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_ten_times_the_length_costs_about_ten_times_as_much(kind, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", "off")
    usual, long = (costs(KINDS[kind], times * KINDS[kind].count) for times in (1, 10))
    growth = {name: long[name] / usual[name] for name in usual}
    print(kind, {name: round(factor, 1) for name, factor in growth.items()})
    # Growth with the square would give 100. Only the time depends on the machine's load.
    assert growth.pop("seconds") < 40 and max(growth.values()) < 15, growth
