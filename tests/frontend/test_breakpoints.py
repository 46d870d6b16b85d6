"""A kernel's `breakpoint()` shows what the same function shows when Python runs it on NumPy."""

import contextlib
import io
import pdb
import re
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tilec as ct
from tests.frontend.helpers import define


@dataclass(frozen=True)
class Pair:
    total: object
    count: object


def add(state, row):
    new = Pair(state.total + row, state.count + 1)
    breakpoint()
    return new


@ct.kernel
def column_sums(x, out, WIDTH: ct.Constant[int] = 4):
    state = Pair(ct.zeros((1, WIDTH), x.dtype), 0)
    for i in range(x.shape[0]):
        state = add(state, ct.load(x, (i, 0), (1, WIDTH)))
    ct.store(out, (0, 0), state.total)


X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def stops(monkeypatch):
    """At each stop, the two innermost frames as (function, line, variables), and the arguments."""

    def hook(*args, **kwargs):
        frames = sys._getframe(1), sys._getframe(2)
        assert frames[0].f_code.co_filename == __file__
        shown = [(x.f_code.co_name, x.f_lineno, dict(x.f_locals)) for x in frames]
        found.append((*shown, (args, kwargs)))

    found = []
    monkeypatch.setattr(sys, "breakpointhook", hook)
    with ct.device("interpreter"):
        yield found


def test_each_trip_stops_in_the_helper_with_its_caller_above(stops):
    ct.launch(None, (1,), column_sums, (X, out := np.zeros((1, 4), np.float32)))
    assert len(stops) == 3 and (out == X.sum(0)).all()
    for i, ((name, line, own), (caller, call_line, outer), _) in enumerate(stops):
        assert (name, line, set(own)) == (
            "add",
            add.__code__.co_firstlineno + 2,
            {"state", "row", "new"},
        )
        assert type(own["row"]) is np.ndarray and (own["row"] == X[i]).all()
        assert (own["new"].total == X[: i + 1].sum(0)).all() and own["new"].count == i + 1
        assert (caller, call_line) == (
            "column_sums",
            column_sums._pyfunc.__code__.co_firstlineno + 4,
        )
        assert (outer["i"], outer["WIDTH"]) == (i, 4) and np.shares_memory(outer["out"], out)


def test_branches_closures_and_variables_that_cannot_be_read(stops):
    @ct.kernel
    def odd_blocks(x):
        block, changing = ct.bid(0), 0
        if block > 1:
            maybe = block
        for _ in range(block):
            changing = ct.load(x, (0, 0), (1, 4))

        def look(twice):
            breakpoint(twice, header="here")

        if block % 2:
            look(2 * block)
        return None if True else (maybe, changing)

    ct.launch(None, (4,), odd_blocks, (X,))
    assert [arguments for *_, arguments in stops] == [((n,), {"header": "here"}) for n in (2, 6)]
    assert [own["block"] for (*_, own), *_ in stops] == [1, 3]
    assert set(stops[0][0][2]) == {"x", "block", "look", "twice"}


def test_inside_a_combiner_a_comprehension_and_a_manager(stops):
    def larger(a, b):
        breakpoint()
        return ct.maximum(a, b)

    @contextlib.contextmanager
    def doubled(tile):
        yield tile * 2

    @ct.kernel
    def largest(x):
        with doubled(ct.load(x, 0, 2)) as pair:
            tuple(breakpoint() for step in ct.static_iter([5]))
        ct.store(x, 0, ct.reduce(pair, 0, larger, 0.0))

    ct.launch(None, (1,), largest, (x := np.float32([1, 3]),))
    first, second = (own for (*_, own), *_ in stops)
    assert first["step"] == 5 and first["pair"].tolist() == [2, 6] and x[0] == 6
    assert {second["a"].item(), second["b"].item()} == {2, 6}


def test_pdb_opens_at_the_line(monkeypatch):
    commands, screen = io.StringIO("p row.tolist()\nup\np i\ncontinue\n"), io.StringIO()
    debugger = pdb.Pdb(stdin=commands, stdout=screen, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", debugger.set_trace)
    with ct.device("interpreter"):
        ct.launch(None, (1,), column_sums, (X[1:2], np.zeros((1, 4), np.float32)))
    where = f"> {__file__}({add.__code__.co_firstlineno + 2})add()\n-> breakpoint()\n"
    assert screen.getvalue().startswith(f"{where}(Pdb) [[4.0, 5.0, 6.0, 7.0]]\n")
    assert "-> state = add(state" in screen.getvalue() and "array(0," in screen.getvalue()


def test_the_environment_chooses_the_debugger(monkeypatch, capsys):
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    for setting, printed in ("0", ""), ("builtins.print", "\n\n\n"):
        monkeypatch.setenv("PYTHONBREAKPOINT", setting)
        with ct.device("interpreter"):
            ct.launch(None, (1,), column_sums, (X, np.zeros((1, 4), np.float32)))
        assert capsys.readouterr().out == printed


PRODUCT = """
@ct.kernel
def product(a, out):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(a.shape[1] // 64):
        tile, unused = ct.load(a, (0, k), (64, 64)), ct.load(a, (1, k), (64, 64))
        acc = ct.mma(tile, tile, acc)
        {}
    ct.store(out, (0, 0), acc)
"""


def test_elsewhere_it_changes_nothing_but_the_report(stops):
    args = np.ones((64, 128), np.float16), np.zeros((64, 64), np.float32)
    lines = "pass", "if k == 1: breakpoint()"
    kernels = [define(PRODUCT.format(line), name="<product>")["product"] for line in lines]
    plain, stopping = (ct.compile(kernel, args, "sm_90") for kernel in kernels)
    assert stopping.ptx == plain.ptx and "breakpoint" not in plain.report()
    assert re.search(r"<product>:8: breakpoint\(\) is ignored", stopping.report())
    with ct.device("sim:sm_90"):
        ct.launch(None, (1,), kernels[1], args)
    assert (args[1] == 128).all() and not stops


def test_a_wrapped_kernel_stops_and_its_gradient_passes_through(stops):
    x = torch.tensor(X, requires_grad=True)
    (sums,) = ct.torch.torch_kernel(column_sums, launch_dims=1, output_dims=(1, 4))(x)
    (gradient,) = torch.autograd.grad((sums**2).sum(), x)
    assert len(stops) == 3 and (gradient == 2 * x.sum(0)).all()
