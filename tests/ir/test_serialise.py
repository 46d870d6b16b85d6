import contextlib
import copy
import dataclasses
import json
import pathlib
import random

import numpy as np
import pytest

import tilec as ct
from tests.ir.helpers import load, outputs, store, trace
from tests.mutation import cpu_limit, memory_limit, mutated_json
from tilec import frontend
from tilec.ir import build, dtypes, ops, serialise
from tilec.ir.build import full
from tilec.ir.core import Builder
from tilec.ir.errors import Loc, TileError, TileInternalError, TileValueError
from tilec.ir.text import to_text
from tilec.runtime.arguments import read_arguments

FIXTURE = pathlib.Path(__file__).with_name("row_sums.v1.tileir")
ARGS = (np.arange(12, dtype=np.float32).reshape(3, 4), np.zeros(3, np.float32), 3)


def row_sums(x, out, n):
    Builder.current().loc = Loc("größe.py", 9, 4, 8, "helper", Loc("k.py", 3, 0, 5, "row_sums"))

    def trip(i):
        row = load(x, (i, 0), (1, 8), padding=-0.0)
        row = ops.maximum(row, full(float("nan"), dtypes.float32, (1, 8)))
        total = build.reshape(build.reduce(row, 1, ops.add), (1,))
        return build.branch(i > 0, lambda: store(out, (i,), total) or ())

    build.loop(full(0), n, [], trip)


def test_a_round_trip_loses_nothing():
    kernel = trace(row_sums, *ARGS)
    loaded = serialise.loads(serialise.dumps(kernel))
    assert to_text(loaded, locations=True) == to_text(kernel, locations=True)
    assert loaded.params == kernel.params


def test_the_stored_file_of_version_1_runs():
    assert outputs(serialise.loads(FIXTURE.read_bytes()), ARGS)[1].tolist() == [0, 22, 38]


def test_the_stored_file_of_version_2_runs():
    """It holds the reversed sums of a 3x3 tile's rows."""
    kernel = serialise.loads(FIXTURE.with_name("row_sums.v2.tileir").read_bytes())
    assert outputs(kernel, ARGS)[1].tolist() == [27, 15, 3]


def test_a_file_cannot_name_the_extents_that_padding_gives():
    kernel = trace(lambda x, out, n: None, *ARGS)
    with Builder(kernel.body):
        ops.load(kernel.body.args[1], full(0), shape=(4,), steps=(3,), extents=(3,))
    with pytest.raises(TileValueError, match="only code generation"):
        serialise.loads(serialise.dumps(kernel))


def test_a_newer_file_says_so():
    data = bytearray(FIXTURE.read_bytes())
    data[8] = 3
    with pytest.raises(TileValueError, match=r"format 3.*\n.*upgrade"):
        serialise.loads(bytes(data))


def test_any_changed_or_missing_byte_is_noticed():
    data = FIXTURE.read_bytes()
    for i, byte in enumerate(data):
        for damaged in (data[:i], data[:i] + bytes([byte ^ 1]) + data[i + 1 :]):
            with pytest.raises(TileValueError, match="tile IR file"):
                serialise.loads(damaged)


def test_ill_formed_ir_is_refused_despite_its_checksum():
    kernel = trace(row_sums, *ARGS)
    with pytest.raises(TileValueError, match="parameters and arguments"):
        serialise.loads(serialise.dumps(dataclasses.replace(kernel, params=[])))


@ct.kernel
def flow(x, out, n):
    total = ct.zeros((1, 4), ct.float32)
    for i in range(min(n, 3)):
        row = ct.load(x, (i, 0), (1, 4), padding_mode=ct.PaddingMode.NAN)
        if i % 2:
            total += ct.cumsum(ct.exp(row), axis=1)
    while n > 1:
        n //= 2
    ct.assert_(n < 9, "large")
    ct.store(out, 0, ct.cat((total, total), 1).reshape(8).astype(out.dtype))


@ct.kernel
def indexed(x, out, n):
    i = ct.arange(4, dtype=ct.int32)
    part = ct.gather(x.slice(0, 1, 3), (i[:2, None], i[None, :]), padding_value=1)
    ct.atomic_add(out, i, ct.max(ct.sqrt(part) / n, axis=0))
    ct.scatter(out, ct.bid(0), ct.bitcast(ct.extract(i, (n,), (1,)), ct.float32).item())
    ct.printf("%d", ct.atomic_cas(out, 1, 0.0, 1.0).astype(ct.int8))


@ct.kernel
def product(x, out, n):
    a = ct.load(x[0], (0, n), (16, 16)).astype(ct.float16)
    ct.store(out, len(x), ct.sum(ct.mma(a, ct.transpose(a), ct.ones((16, 16), ct.float32)), 0))


def stored(kernel, args):
    ir = frontend.build_ir(kernel, read_arguments(kernel, args).specs)
    return json.loads(serialise.ENVELOPE.open(serialise.dumps(ir))), args


def sealed(document):
    return serialise.ENVELOPE.seal(json.dumps(document).encode())


def runs(kernel, args):
    """Whatever loads can be compiled and run, or is refused with a user's error."""
    try:
        for device in ("sim:sm_90", "interpreter"):
            with ct.device(device):
                ct.launch(None, (1,), kernel, copy.deepcopy(args))
    except TileError as error:
        assert not isinstance(error, TileInternalError) and str(error)
        return False
    return True


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 4000), marks=pytest.mark.long)]
)
def test_damaged_contents_are_refused_or_harmless(monkeypatch, seeds):
    monkeypatch.setenv("TILEC_CACHE_DIR", "off")
    valid = [stored(flow, ARGS), stored(indexed, ARGS), stored(product, ([ARGS[0]], *ARGS[1:]))]
    words = [*serialise._KINDS, *serialise._DTYPES, "rz", "approx", "acquire", "xor", "sys"]
    assert all(runs(serialise.loads(sealed(document)), args) for document, args in valid)
    ran = 0
    for seed in seeds:
        rng = random.Random(seed)
        document, args = rng.choice(valid)
        damaged = mutated_json(rng, document, words)
        with cpu_limit(20), contextlib.suppress(TileValueError):
            kernel = serialise.loads(sealed(damaged))
            to_text(kernel, locations=True)
            ran += damaged != document and runs(kernel, args)
    assert len(seeds) / 50 < ran < len(seeds) / 2


def test_a_padding_that_its_dtype_cannot_hold_is_refused():
    text = json.dumps(stored(product, ([ARGS[0]], *ARGS[1:]))[0])
    changed = text.replace('"padding": 0', f'"padding": {2**32 + 1}')
    with pytest.raises(TileValueError, match="cannot hold"):
        serialise.loads(serialise.ENVELOPE.seal(changed.encode()))


def nested_branches(depth):
    block = [[], [["assert", [1], {"message": None}, None]], []]
    for _ in range(depth):
        block = [[], [["if", [1], {}, None, block, [[], [], []]]], []]
    block[0] = [{"TileType": [{"dtype": "bool_"}, []]}]
    return ["deep", [{"Param": ["flag", None]}], [], block]


def test_the_deepest_file_compiles():
    assert runs(serialise.loads(sealed(nested_branches(serialise.MAX_NESTING))), (True,))


def with_one_op(*op, rows=()):
    return json.dumps(["k", [], list(rows), [[], [op], []]]).encode()


HOSTILE = {
    "nested blocks": lambda: json.dumps(nested_branches(serialise.MAX_NESTING + 1)).encode(),
    "nested lists": lambda: b"[" * 10**6,
    "many items": lambda: b"[" + b"[]," * 10**7 + b"[]]",
    "long number": lambda: b"9" * 10**6,
    "huge tile": lambda: with_one_op("iota", [], {"size": 2**40}, None),
    "machine attribute": lambda: with_one_op("iota", [], {"size": 2, "ring": 1}, None),
    "long chain of calls": lambda: with_one_op(
        "bid",
        [],
        {"axis": 0},
        0,
        rows=(["", 1, 0, 0, "", i - 1 if i else None] for i in range(9999)),
    ),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_contents_are_refused_quickly(name):
    data = serialise.ENVELOPE.seal(HOSTILE[name]())
    with cpu_limit(5), memory_limit(100), pytest.raises(TileValueError, match="damaged"):
        serialise.loads(data)
