"""Random nests of `tcgen05` products, whose pipelines vouch for each other on some paths only.

The simulator reports a race or a deadlock wherever a release that was left out is missed.
"""

import random
import runpy
import textwrap
from unittest import mock

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import grids_as, whole_numbers
from tilec.codegen.program import GridSize
from tilec.codegen.schedule import candidates

SOURCE = """
import tilec as ct

def small(x):
    return (x.astype(ct.int32) % 3 - 1).astype(ct.float16)

def nest(a, b, out, n):
    zeros, ramp = ct.zeros(({rows}, 32), ct.float32), ct.arange(32, dtype=ct.int32)
    for i in range(3):
        k, acc, scores = i, zeros, zeros
{body}
        ct.store(out, (i, 0), acc + scores)
"""
LOADED_A, LOADED_B = "ct.load(a, (0, k), ({rows}, 32))", "ct.load(b, (k, 0), (32, 32))"
AS = [LOADED_A, "small(scores + k)", "small(scores + k)"]
BS = [LOADED_B] * 4 + ["ct.broadcast_to(small(ramp + k), (32, 32))"]
FACTOR = "small(ct.max(scores, 1, keepdims=True) + k).astype(ct.float32)"
HEADERS = ["for k in range(n):", "for k in range((n + i) % 3):", "if (k + n) % 2:"]


def statements(rng, depth):
    for _ in range(rng.choice([1, 2, 2])):
        a, b = rng.choice(AS), rng.choice(BS)
        if depth < 2 and rng.random() < (0.4 if depth else 0.8):
            yield rng.choice(HEADERS)
            yield from (f"    {line}" for line in statements(rng, depth + 1))
            continue
        if rng.random() < 0.7:
            yield f"scores = ct.mma({rng.choice([LOADED_A, LOADED_A, a])}, {LOADED_B}, zeros)"
        yield f"acc = ct.mma({a}, {b}, {rng.choice(['acc', *[f'acc * {FACTOR}'] * 3])})"


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=pytest.mark.long if x >= 4 else ()) for x in range(120)]
)
def test_against_the_interpreter(seed, tmp_path):
    rng = random.Random(seed)
    blocks, rows = rng.choice([(1, 128), (1, 128), (1, 256), (2, 256)])
    body = textwrap.indent("\n".join(statements(rng, 0)), " " * 8)
    (path := tmp_path / "nest.py").write_text(SOURCE.replace("{body}", body).format(rows=rows))
    kernel = ct.kernel(runpy.run_path(str(path))["nest"], num_ctas=blocks)
    a, b = whole_numbers(rows, 128), whole_numbers(128, 32, seed=1)
    got, expected = (whole_numbers(3 * rows, 32, dtype=np.float32) for _ in range(2))
    with (
        grids_as(GridSize.WHOLE),
        mock.patch.object(candidates, "has_registers", return_value=False),  # Sums are rescaled.
    ):
        with ct.device("sim:sm_100"):
            lines = ct.compile(kernel, (a, b, got, 0), grid=(1,)).schedules
        numbers = [number for number, line in enumerate(lines) if "tcgen05" in line]
        kernel = kernel.replace_hints(schedule=rng.choice(numbers))
        for n in (0, 1, 4):
            with ct.device("interpreter"):
                ct.launch(None, (1,), kernel, (a, b, expected, n))
            with ct.device("sim:sm_100", seed=seed + n):
                ct.launch(None, (1,), kernel, (a, b, got, n))
            np.testing.assert_array_equal(got, expected)
