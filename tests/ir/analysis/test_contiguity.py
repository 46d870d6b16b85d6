"""What the analysis claims of random index expressions must hold when they are evaluated."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.contiguity import Patterns
from tilec.ir.core import Block, Builder, Kernel, Param, Value
from tilec.ir.types import TileType

SHAPE = (8, 8)
BINARY = [ops.add, ops.add, ops.sub, ops.mul, ops.floordiv, ops.mod, ops.minimum, ops.and_]


def random_tiles(random, scalar):
    pool = [build.positions(SHAPE, 0), build.positions(SHAPE, 1), build.broadcast(scalar, SHAPE)]
    pool += [build.full(n, shape=SHAPE) for n in random.choices([1, 2, 3, 4, 8, -4, 2**30], k=3)]
    for _ in range(14):
        x, y, z = random.choices(pool, k=3)
        narrow = random.choice([dtypes.int8, dtypes.uint8, dtypes.int64])
        steps = [
            lambda x=x, y=y: random.choice(BINARY)(x, y),
            lambda x=x, y=y, z=z: ops.where(random.choice([ops.lt, ops.le])(x, y), y, z),
            lambda x=x: ops.permute(x, axes=(1, 0)),
            lambda x=x, narrow=narrow: build.cast(build.cast(x, narrow), dtypes.int32),
        ]
        pool.append(random.choices(steps, [6, 2, 1, 1])[0]())


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.randoms(use_true_random=True))
def test_steps_and_divisors_hold(random):
    body = Block([Value(TileType(dtypes.int32))])
    with Builder(body):
        random_tiles(random, body.args[0])
    kernel = Kernel("k", [Param("n")], body)
    patterns = Patterns(kernel, Arrays(kernel))
    values = {body.args[0]: np.int32(random.choice([-8, 1, 4, 6, 120, 2**31 - 4]))}
    for op in body.ops:
        operands = [values[x] for x in op.operands]
        if op.kind in (ops.floordiv, ops.mod) and not operands[1].all():
            return  # Division by zero has no value.
        values[op.result] = found = np.asarray(op.evaluate(*operands))
        rest, pattern = found.ravel().astype(object), patterns[op.result]
        numbers, modulus = np.arange(rest.size), 2**op.result.dtype.bitwidth
        for i, step in enumerate(pattern.steps):
            if step is not None:
                rest = rest - step * (numbers >> i & 1).astype(object)
                assert not ((rest - rest[numbers ^ 1 << i]) % modulus).any()
        assert not (rest % pattern.divisor).any()
