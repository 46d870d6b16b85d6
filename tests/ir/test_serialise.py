import dataclasses
import json
import pathlib
import random
import zlib

import numpy as np
import pytest

from tests.ir.helpers import load, outputs, store, trace
from tilec.ir import build, dtypes, ops, serialise
from tilec.ir.build import full
from tilec.ir.core import Builder
from tilec.ir.errors import Loc, TileValueError
from tilec.ir.text import to_text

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


def test_a_newer_file_says_so():
    data = bytearray(FIXTURE.read_bytes())
    data[8] += 1
    with pytest.raises(TileValueError, match=r"format 2.*\n.*upgrade"):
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


def test_malformed_contents_raise_only_the_loaders_error():
    rng, text = random.Random(0), zlib.decompress(FIXTURE.read_bytes()[14:])
    refused = 0
    for _ in range(300):
        node = document = json.loads(text)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], list | dict)) or rng.random() < 0.1:
                break
            node = node[key]
        node[key] = rng.choice([None, -1, 99, "x", [], {}, [[1]], {"dtype": "int8"}])
        try:
            serialise.loads(serialise._seal(json.dumps(document).encode()))
        except TileValueError:
            refused += 1
    assert refused > 150
