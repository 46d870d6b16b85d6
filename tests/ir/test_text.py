import numpy as np
import pytest

from tests.ir.helpers import load, store, trace
from tilec.ir import build, dtypes, ops
from tilec.ir.build import full
from tilec.ir.core import Builder, Value
from tilec.ir.errors import Loc, TileInternalError
from tilec.ir.text import to_text
from tilec.ir.types import TileType
from tilec.ir.verify import verify


def example(padding=0, caller=3):
    def total(x, n):
        Builder.current().loc = Loc("k.py", 9, 4, 8, "helper", Loc("k.py", caller, 0, 5, "total"))

        def trip(i, acc):
            return [acc + load(x, (i,), (8,), padding=padding)]

        (acc,) = build.loop(full(0), n, [full(0, dtypes.float32, (8,))], trip)
        store(x, (n,), build.reduce(acc, 0, ops.add))

    return trace(total, np.zeros(8, np.float32), 1)


def test_text_form():
    assert to_text(example()).splitlines()[2:12] == [
        "    %1: i32 'p1'",
        "):",
        "    %2 = constant {value=0} : i32",
        "    %3 = constant {value=0.0} : f32[8]",
        "    %4 = constant {value=1} : i32",
        "    %5 = for %2, %1, %4, %3 : f32[8]",
        "      block(%6: i32, %7: f32[8]):",
        "        %8 = load %0, %6 {shape=(8,), steps=(8,)} : f32[8]",
        "        %9 = add %7, %8 : f32[8]",
        "        yield %9",
    ]


def test_whatever_differs_prints_differently():
    nan = float("nan")
    assert len({to_text(example(padding)) for padding in (0.0, -0.0, nan, -nan, 1, True)}) == 6
    assert to_text(example(caller=4)) == to_text(example())
    assert to_text(example(caller=4), locations=True) != to_text(example(), locations=True)
    assert to_text(example(), locations=True) == to_text(example(), locations=True)


def use_outside_its_loop(body):
    body.ops[4].operands[0] = body.ops[3].blocks[0].results[0]


def change_a_result(body):
    body.ops[3].blocks[0].ops[0].result.type = TileType(dtypes.float32, (4,))


def read_in_a_combiner(body):
    with Builder(body.ops[4].blocks[0]):
        ops.load(body.args[0], body.args[1], shape=(1,), steps=(1,))


def add_an_empty_tile(body):
    with Builder(body):
        ops.iota(size=0)


def invent_an_order(body):
    body.ops[-1].attrs["order"] = "strong"


def forget_a_producer(body):
    body.ops[0].results = [Value(body.ops[0].result.type)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (use_outside_its_loop, "not defined"),
        (change_a_result, r"should be \(f32\[8\]\)"),
        (read_in_a_combiner, "pure"),
        (add_an_empty_tile, "no legal type"),
        (invent_an_order, "order cannot be"),
        (forget_a_producer, "producer"),
    ],
)
def test_the_verifier_finds(damage, message):
    kernel = example()
    damage(kernel.body)
    with pytest.raises(TileInternalError, match=message):
        verify(kernel)
