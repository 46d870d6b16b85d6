"""Tiles of int32 as sums of scalars. Tile arithmetic wraps, so all holds only modulo 2**32."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.ir import ops
from tilec.ir.core import Block, Op, Value
from tilec.ir.dtypes import int32
from tilec.ir.types import TileType

_MOST_TERMS = 8
_LARGEST = int32.limits[1]
REARRANGE = (ops.broadcast, ops.reshape, ops.permute)


@dataclass(frozen=True)
class Affine:
    """Modulo 2**32, each element is the sum of `terms`, `least` and something in 0..`width`."""

    terms: dict[Value, int]  # Scalars, with their factors.
    least: int = 0
    width: int = 0

    def __add__(self, other: Affine) -> Affine:
        terms = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in self.terms | other.terms}
        terms = {x: factor for x, factor in terms.items() if factor}
        return Affine(terms, self.least + other.least, self.width + other.width)

    def __mul__(self, n: int) -> Affine:
        terms = {x: factor * n for x, factor in self.terms.items() if n}
        return Affine(terms, self.least * n + min(self.width * n, 0), self.width * abs(n))

    @property
    def simple(self) -> bool:
        numbers = [self.least, self.width, *self.terms.values()]
        return len(self.terms) <= _MOST_TERMS and all(abs(n) <= _LARGEST for n in numbers)


class Forms(dict[Value, Affine]):
    def of(self, x: Value) -> Affine | None:
        return self.get(x) or (Affine({x: 1}) if x.type == TileType(int32) else None)


def affine_forms(body: Block) -> Forms:
    forms = Forms()
    for op in body.walk():
        found = op.results[0].type if len(op.results) == 1 else None
        if isinstance(found, TileType) and found.dtype is int32:
            known = [form for x in op.operands if (form := forms.of(x))]
            form = _affine(op, known) if len(known) == len(op.operands) else None
            if form and form.simple:
                forms[op.result] = form
    return forms


def _affine(op: Op, operands: list[Affine]) -> Affine | None:
    kind = op.kind
    if kind is ops.constant:
        return Affine({}, op.attrs["value"])
    if kind is ops.iota:
        return Affine({}, 0, op.attrs["size"] - 1)
    if kind in REARRANGE or kind is ops.assume:
        return operands[0]
    if kind is ops.neg:
        return operands[0] * -1
    if kind is ops.add or kind is ops.sub:
        return operands[0] + operands[1] * (1 if kind is ops.add else -1)
    if kind is ops.mul or kind is ops.shl:
        left, right = (x.constant for x in op.operands)
        if right is not None and (kind is ops.mul or 0 <= right < 32):
            return operands[0] * int(right if kind is ops.mul else 1 << right)
        if left is not None and kind is ops.mul:
            return operands[1] * int(left)
    return None
