import itertools

import numpy as np
import pytest

from tests.ir.helpers import count, load, outputs, store, trace
from tilec.ir import build, dtypes, ops
from tilec.ir.build import full
from tilec.ir.core import build_block
from tilec.ir.passes import optimise
from tilec.ir.verify import verify

SHAPE = (4, 4)
X = np.random.default_rng(0).integers(1, 9, (40, 4)).astype(np.float32)


def spread(scalar):
    return build.broadcast(scalar, SHAPE)


def masked_loop(condition, *, start=None, with_mma=True, keep_if=True):
    """Sums products, masked by `condition(index, rows, columns, p, q)`."""

    def body(x, out, first, stop, step, p, q):
        def trip(j, acc):
            tile = load(x, (j % 10, 0), SHAPE)
            product = ops.mma(tile, tile, acc) if with_mma else tile + acc
            columns = spread(j * 4) + build.positions(SHAPE, 1)
            mask = condition(j, build.positions(SHAPE, 0), columns, p, q)
            if not mask.shape:
                return build.branch(mask, lambda: [product], lambda: [acc + 1])
            sides = product, full(-1, dtypes.float32, SHAPE)
            return [ops.where(mask, *sides[:: 1 if keep_if else -1])]

        acc = full(0, dtypes.float32, SHAPE)
        block = build_block([first.type, acc.type], trip)
        first = start(p) if start else first
        store(out, (0, 0), ops.for_.emit(first, stop, step, acc, blocks=[block]).result)

    before = trace(body, X, X, 0, 0, 0, 0, 0)
    verify(after := optimise(before))
    return before, after


def causal(j, rows, columns, p, q):
    return columns <= rows + spread(p * 4)


SPLIT = {
    "causal": (causal, True),
    "ragged": (lambda j, r, c, p, q: c < spread(p), True),
    "both": (lambda j, r, c, p, q: (c < spread(q)) & (r + spread(p) >= c), True),
    "inverted": (lambda j, r, c, p, q: (c > r + spread(p)) | ~(c < spread(q)), False),
    "falling": (lambda j, r, c, p, q: spread(q) - r < spread(p) - c * 3, True),
    "offset": (lambda j, r, c, p, q: c + spread(q) < r + spread(p), True),
    "branch": (lambda j, r, c, p, q: j * 2 + q < p, True),
    "late branch": (lambda j, r, c, p, q: j >= p, True),
}
BIG = 2**31
RANGES = [(0, 6, 1), (1, 8, 3), (3, 2, 1), (-2, 3, 2), (BIG // 4 - 2, BIG // 4 + 2, 1)]
RANGES.append((BIG - 6, BIG - 1, 4))
LIMITS = [-BIG, -1, 3, 11, 12, BIG - 9, BIG - 2]


@pytest.mark.parametrize("name", SPLIT)
def test_the_first_loop_has_no_mask_and_results_stay_even_when_sums_wrap(name):
    condition, keep_if = SPLIT[name]
    before, after = masked_loop(condition, keep_if=keep_if)
    first, _ = (op.blocks[0] for op in after.body.ops if op.kind is ops.for_)
    assert not any(op.kind in (ops.where, ops.if_) for op in first.walk())
    for bounds, p, q in itertools.product(RANGES, LIMITS, [-BIG + 1, 0, 14, BIG - 12]):
        args = (X, np.zeros(SHAPE, np.float32), *bounds, p, q)
        np.testing.assert_array_equal(
            outputs(after, args)[1], outputs(before, args)[1], str(args[2:])
        )


@pytest.mark.parametrize(("limit", "trips"), [(0, 0), (11, 2), (12, 3), (99, 6)])
def test_the_first_loop_takes_every_trip_that_it_can(limit, trips, monkeypatch):
    _, after = masked_loop(SPLIT["ragged"][0])
    masks, evaluate = [], ops.where.evaluate
    monkeypatch.setitem(vars(ops.where), "evaluate", lambda *xs: masks.append(0) or evaluate(*xs))
    outputs(after, (X, X, 0, 6, 1, limit, 0))
    assert len(masks) == 6 - trips


@pytest.mark.parametrize(
    ("condition", "options"),
    [
        (causal, {"start": lambda p: p}),
        (causal, {"with_mma": False}),
        (causal, {"keep_if": False}),
        (lambda j, r, c, p, q: c + spread(p) > r, {}),
        (lambda j, r, c, p, q: c * c < spread(p), {}),
        (lambda j, r, c, p, q: c + spread(j % 3) < spread(p), {}),
    ],
)
def test_loops_that_would_gain_nothing_stay_whole(condition, options):
    assert count(masked_loop(condition, **options)[1], ops.for_) == 1
