"""Puts products into the form that the block-scaled instructions take.

Those read 4-bit floats two to a byte along K, so such operands become tiles of uint8. If they were
unpacked from bytes in the first place, those bytes are the operand, and no thread touches them.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tilec.codegen.analysis.products import scaled_atoms
from tilec.codegen.analysis.values import (
    is_float8,
    rematerialised_tiles,
    size_of,
    through_views,
    viewed,
)
from tilec.codegen.layout.atoms import SCALE_BLOCK
from tilec.codegen.layout.linear import Layout, dense_layout
from tilec.codegen.target import Target
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import made_by
from tilec.ir.bits import axis_bits, bits_of, is_power_of_two
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.numerics import Array
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.scales import apply_scales, is_scaled
from tilec.ir.rewrite import Rewriter


def for_scaled_instructions(kernel: Kernel, target: Target) -> Kernel | None:
    """None if no product would use one."""
    products = [op for op in kernel.body.walk() if op.kind is ops.mma]
    if not any(scaled_atoms(target, op) or _gains_by_scales(target, op) for op in products):
        return None
    kernel = apply_scales(kernel, keeps=lambda op: bool(scaled_atoms(target, op)))
    return eliminate_dead_code(_Packer(kernel, target).run(kernel))


def _gains_by_scales(target: Target, op: Op) -> bool:
    """On the consumer cards, a product of 8-bit floats is twice as fast with scales of 1."""
    *_, m, n = op["acc"].shape
    fits = (
        op["acc"].dtype is dtypes.float32
        and op["a"].dtype is op["b"].dtype  # A scaled product takes no mixture.
        and op["a"].shape[-1] % SCALE_BLOCK == 0
        and m >= 16
        and n >= 8
    )
    return target.has("scaled mma") and not op.rest and is_float8(op["a"]) and fits


class _Packer(Rewriter):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__()
        self.target, self.free = target, rematerialised_tiles(kernel.body.walk())

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is ops.mma and _gains_by_scales(self.target, op):
            (*batch, m, k), n = op["a"].shape, op["b"].shape[-1]
            shapes = (*batch, m, k // SCALE_BLOCK), (*batch, k // SCALE_BLOCK, n)
            operands += [build.full(1, dtypes.float8_e8m0fnu, shape) for shape in shapes]
        elif is_scaled(op) and op["a"].dtype is dtypes.float4_e2m1fn:
            rank = len(op["a"].shape)
            operands[:2] = self._packed(op["a"], rank - 1), self._packed(op["b"], rank - 2)
        return self.clone(op, operands).results

    def _packed(self, old: Value, axis: int) -> Value:
        shape = tuple(n // 2 if i == axis else n for i, n in enumerate(old.shape))
        if is_power_of_two(size_of(old)) and (found := self._unpacked_from(old)):
            source, places = found
            half, *others = (
                places(bit) for bit in (axis_bits(old.shape, axis)[0], *_other_bits(old, axis))
            )
            if half == 1 and sorted(others) == bits_of(2 * size_of(source) - 2):
                return build.reshape(_with_bits(self[source], [bit >> 1 for bit in others]), shape)
        pairs = (*shape[: axis + 1], 2, *shape[axis + 1 :])
        nibbles = build.reshape(ops.bitcast(self[old], dtype=dtypes.uint8), pairs) & 15
        line = tuple(2 if i == axis + 1 else 1 for i in range(len(pairs)))
        shifts = build.broadcast(
            build.cast(build.positions(line, axis + 1) * 4, dtypes.uint8), pairs
        )
        return build.reshape(build.reduce(nibbles << shifts, axis + 1, ops.or_), shape)

    def _unpacked_from(self, old: Value) -> tuple[Value, Layout] | None:
        """The bytes behind a tile of 4-bit floats, and which of their halves each element is."""
        cast, outer = through_views(old)
        masked, inner = through_views(made_by(ops.bitcast, cast) or cast)
        shifted = made_by(ops.and_, masked)
        if not (masked.producer and masked.producer.operands[-1].constant == 15 and shifted):
            return None
        words, shift = made_by(ops.shr, shifted), shifted.producer
        source = words and made_by(ops.broadcast, words)
        if not (
            source
            and shift
            and source.shape == (size_of(shifted) // 2, 1)
            and shift["y"] in self.free
        ):
            return None
        counts = _evaluated(shift["y"])
        if source.dtype is not dtypes.uint8 or counts is None or (counts != [0, 4]).any():
            return None
        return _through_reshapes(source), viewed(dense_layout(size_of(masked)), inner + outer)


def _through_reshapes(x: Value) -> Value:
    while inner := made_by(ops.reshape, x):
        x = inner
    return x


def _other_bits(x: Value, axis: int) -> list[int]:
    return bits_of(size_of(x) - 1 - axis_bits(x.shape, axis)[0])


def _evaluated(x: Value) -> Array | None:
    """For a tile that is made from constants alone."""
    op = x.producer
    if op is None or op.kind.effect or op.blocks or op.kind.evaluate is None:
        return None
    operands = list(map(_evaluated, op.operands))
    return None if any(y is None for y in operands) else np.asarray(op.evaluate(*operands))


def _with_bits(x: Value, bits: list[int]) -> Value:
    """A view whose element numbers have these bits of those of `x`, lowest first."""
    cuts = [0, *(i for i in range(1, len(bits)) if bits[i] != 2 * bits[i - 1]), len(bits)]
    runs = [(bits[start], 1 << (end - start)) for start, end in pairwise(cuts)][::-1]
    if len(runs) == 1:
        return x
    stored = sorted(runs, reverse=True)
    return ops.permute(
        build.reshape(x, [n for _, n in stored]), axes=tuple(map(stored.index, runs))
    )
