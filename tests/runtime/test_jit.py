"""Compiled functions give what Python gives for the same source."""

import ctypes
import itertools
from unittest import mock

import llvmlite.binding as ll
import pytest

from tests.runtime import native_examples as examples
from tilec.runtime import cache, jit


def compiled():
    pair = jit.Block(examples.Pair(-5, [1, -2]))
    run = jit.compile_modules(examples)("run", ctypes.cast(pair, ctypes.c_void_p).value)
    return lambda a, b, _keep=pair: run(a + 4, b + 2)


def test_machine_code_agrees_with_python():
    run, failures = compiled(), 0
    for a, b in itertools.product(range(-12, 60), range(-3, 80, 7)):
        try:
            expected = examples.mixed(a, b)
        except AssertionError:
            expected, failures = "failed", failures + 1
        assert run(a, b) == expected, (a, b)
    assert failures > 10


@pytest.mark.parametrize(("mode", "compilations"), [(0o644, 0), (0o666, 1)])
def test_cached_code_is_used_unless_others_could_write_it(
    monkeypatch, tmp_path, mode, compilations
):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    compiled()
    (entry,) = cache.entries(["launcher"])
    entry.chmod(mode)
    with mock.patch.object(ll, "create_pass_builder", wraps=ll.create_pass_builder) as optimise:
        assert compiled()(0, 20) == examples.mixed(0, 20)
    assert optimise.call_count == compilations
