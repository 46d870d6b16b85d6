"""Whatever was launched before, `launch` sends the driver what the checked path alone would.

A walk changes one respect of the launch at a time, so most steps meet a plan that nearly fits.
"""

import itertools
import math
import mmap
import random
from dataclasses import dataclass, replace
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
import torch

import tilec as ct
from tests.stand_in.libraries import LIBRARIES
from tilec.runtime import launching, ptxas
from tilec.runtime.variants import Variant


@dataclass(frozen=True)
class Varying:
    n: int


@dataclass(frozen=True)
class AlsoVarying:
    n: int


@dataclass(frozen=True)
class Fixed:
    n: ct.Constant


Static = Annotated[ct.Array, ct.ArrayAnnotation(index_dtype=ct.int64, static_shape_dims=(1,))]


def clear(x, out: Static, extra, constant: ct.Constant, scalar=2.5, absent=None, size=(3, 4)):
    ct.store(out, (0, 0), ct.zeros((1, 1), out.dtype))


# An array is its first element, shape and strides, in one buffer.
ARRAYS = [
    (0, (16, 16), (16, 1)),
    *((first, (16, 16), (16, 1)) for first in (1, 2, 4, 1024)),
    *((0, shape, (32, 1)) for shape in [(32, 32), (16, 20), (16, 15), (1, 16), (16, 1), (0, 16)]),
    *((0, (16, 16), steps) for steps in [(1, 16), (17, 1), (18, 1), (32, 2), (0, 1), (8, 1)]),
    (0, (16, 16), (2**26, 1)),  # Its offsets pass 32 bits.
    (0, (2, 16), (2**31, 1)),  # So does its stride.
]
NUMBERS = [1, 5, 1.0, True, 0, False, 0.0, -0.0, math.nan, 1e300, 2**31, np.float32(-0.0)]
# Each respect in which launches may differ, with the usual choice first.
CHOICES = {
    "x": ARRAYS,
    "out": [(1024, (16, 16), (16, 1)), *ARRAYS],
    "dtype": [np.float32, np.int32, np.float16],
    "record": [Varying, AlsoVarying, Fixed, lambda n: (n,), lambda n: n],
    "member": NUMBERS,
    "constant": [*NUMBERS, -math.nan, "1", None, (0.0,), (-0.0,), ct.float32, ct.tfloat32],
    "has_x": [True, False],
    # The last arguments, which have defaults.
    "rest": [(), (2.5,), (1.5,), (None,), (2, 7), (2.5, None, (5, 6)), (1, 2, 3, 4)],
    "container": [tuple, list],
    "grid": [(1,), (2,), (1, 2), [3], (0,), (-1,), (1, 2**16)],
    "dependent_launch": [False, True],
    "own_stream": [True, False],
    "writable": [True, False],
}
USUAL = {respect: choices[0] for respect, choices in CHOICES.items()}


def single_changes():
    for respect, choices in CHOICES.items():
        for choice in choices[1:]:
            yield from (USUAL, USUAL | {respect: choice})


def walk(seed):
    rng, case = random.Random(seed), USUAL
    while True:
        respect = rng.choice(list(CHOICES))
        case = (case if rng.random() < 0.7 else USUAL) | {respect: rng.choice(CHOICES[respect])}
        yield case


@pytest.fixture
def module_for_each_variant(monkeypatch):
    """Variants that differ in any fact load different modules, even if their code would not."""
    program, by_types = Variant.program, {}

    def tagged(variant, options):
        types = tuple(x.type for x in variant.ir.body.args)
        if types not in by_types:
            by_types[types] = program(variant, options)
        return replace(by_types[types], ptx=f"{by_types[types].ptx}// {id(variant)}\n")

    monkeypatch.setattr(Variant, "program", tagged)
    monkeypatch.setattr(ptxas, "release", lambda: None)


@pytest.mark.usefixtures("module_for_each_variant")
@pytest.mark.parametrize("steps", [150, pytest.param(5000, marks=pytest.mark.long)])
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_short_way_agrees_with_the_checked_path(stand_in, monkeypatch, library, steps):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    gpu, wrap, kernel = stand_in("90", simulate=False), LIBRARIES[library], ct.kernel(clear)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = np.frombuffer(mmap.mmap(-1, 2**33 + 2**16, flags), np.uint8)  # Never touched.
    gpu.adopt(memory, memory.ctypes.data, memory.size)
    stream = gpu.stream()

    def outcome(start, case):
        size = np.dtype(case["dtype"]).itemsize
        x, out = (
            np.ndarray(shape, case["dtype"], memory, first * size, [n * size for n in strides])
            for first, shape, strides in (case["x"], case["out"])
        )
        out.flags.writeable = case["writable"] or library == "torch"
        arrays = wrap(x) if case["has_x"] else None, wrap(out)
        args = (*arrays, (case["record"](case["member"]),), case["constant"], *case["rest"])
        args = case["container"](args)
        where, early = stream if case["own_stream"] else None, case["dependent_launch"]
        gpu.events.clear()
        try:
            start(where, case["grid"], kernel, args, programmatic_dependent_launch=early)
        except ct.TileArgumentError as error:
            return str(error)
        launches = gpu.seen("launch")
        for launch in launches:  # An empty array's address means nothing.
            for slot, array in ((0, x), (5, out)) if case["has_x"] else ((0, out),):
                launch["params"][slot] *= bool(array.size)
        return launches

    warm = 0
    with mock.patch.object(launching, "prepare", wraps=launching.prepare) as prepare:
        for case in (*single_changes(), *itertools.islice(walk(steps), steps)):
            expected = outcome(lambda *args, **options: ct.bind(*args, **options)(), case)
            prepare.reset_mock()
            assert outcome(ct.launch, case) == expected, case
            warm += not prepare.called
            assert outcome(ct.launch, case) == expected, case
    assert warm > steps // 4
