"""Whatever takes an extent refuses a wrong one, with its line and its cause."""

import numpy as np
import pytest

import tilec as ct
from tests.frontend.helpers import define, ir_of, kernel_text
from tilec.ir import ops, serialise
from tilec.ir.verify import verify

TAKE_AN_EXTENT = [
    "ct.zeros((3, {}), ct.int32)",
    "ct.arange({}, dtype=ct.int32)",
    "ct.broadcast_to(1, {})",
    "t.reshape((-1, {}))",
    "t.extract((0, 0), (1, {}))",
    "ct.load(out, 0, {})",
    "out.tiled_view({})",
    "ct.num_tiles(out, 0, {})",
    "ct.Slice(0, {})",
    "ct.bincount(t, minlength={})",
]
WRONG = {
    "0": "positive extents",
    "-3": "positive extents",
    "2**24 + 1": "16777216 elements",
    "2**63": "16777216 elements",
    "3.0": "constant integer, not 3.0",
    "True": "constant integer, not True",
    "'3'": "constant integer, not '3'",
    "n": "constant integer, not <int32 scalar>",
}
MISMATCHED = {
    "ct.zeros((3, 4097, 1025), ct.int8)": "raised to a power of two",
    "ct.cat((ct.zeros(2**24, ct.int32), t[0]), 0)": "16777216 elements",
    "t + ct.zeros((3, 8), ct.int32)": "do not broadcast",
    "t.reshape((4, 8))": "cannot be reshaped",
    "t.reshape((-1, 4))": "cannot be reshaped",
    "ct.broadcast_to(t, (4, 6))": "does not broadcast",
    "t[:, 4:2]": "takes nothing",
    "t[3]": "outside an axis of extent 3",
    "t.extract((0, 2), (3, 4))": "outside the 2 parts",
    "t.extract((0, 0), (4, 6))": "larger than",
    "t.insert((0, 0), ct.zeros((3, 7), ct.int32))": "larger than",
    "ct.cat((t, t[:2]), 1)": "but for axis 1",
    "ct.topk(t, 7)": "extent, 6, not 7",
    "ct.take_along_axis(t, t[:2])": "do not broadcast",
    "ct.bincount(t, t[:, :5], 3)": "does not broadcast",
    "ct.mma(h, ct.zeros((8, 3), h.dtype), h[:, :3])": "equal inner extents",
    "ct.mma(h, h.transpose(), ct.zeros((4, 4), h.dtype))": "the product's shape",
    "ct.load(out, 0, (3, 6))": "of length 1",
    "ct.gather(out, t, mask=t[:, :5] > 0)": "does not broadcast",
    "ct.scatter(out, t, ct.zeros((4, 8), ct.int32))": "does not broadcast",
    "out.tiled_view(6).store(0, ct.zeros(8, ct.int32))": "does not broadcast",
    "out.tiled_view(6, traversal_steps=0)": "positive int32",
    "ct.Array.from_foreign(out.foreign_pointer, (-3,), (1,))": "from zero up",
}


def translated(statement):
    body = f"t, h = ct.zeros((3, 6), ct.int32), ct.zeros((3, 6), ct.float16)\n{statement}"
    return ir_of(define(kernel_text(body))["k"], np.zeros(4, np.int32), 3)


def assert_refused(statement, words):
    with pytest.raises((ct.TileTypeError, ct.TileValueError), match=words) as caught:
        translated(statement)
    assert caught.value.loc.line == 3, statement


@pytest.mark.parametrize("statement", TAKE_AN_EXTENT)
def test_what_is_no_extent(statement):
    for extent, words in WRONG.items():
        assert_refused(statement.format(extent), words)


def test_extents_that_do_not_go_together():
    for statement, words in MISMATCHED.items():
        assert_refused(statement, words)


def test_a_legal_tile_needs_no_illegal_one_on_the_way():
    whole, part = (f"ct.zeros({(n,) * 12}, ct.int8)" for n in (4, 3))
    verify(translated(f"ct.insert({whole}, {(0,) * 12}, {part})"))


def test_a_stored_kernel_cannot_flip_padding_into_sight():
    kernel = translated("ct.flip(t[:2], 0)")
    next(op for op in kernel.body.ops if op.kind is ops.flip).attrs["axis"] = 1
    with pytest.raises(ct.TileValueError, match="power of two along its axis"):
        serialise.loads(serialise.dumps(kernel))
