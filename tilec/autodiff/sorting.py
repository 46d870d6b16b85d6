"""Moves a sorting network from the bits of floats back to the floats, which have gradients.

`sort` turns floats into integer keys, exchanges pairs of keys, and turns the keys back. Wherever
IR has exactly that form, the same exchanges are applied to the floats. The keys still decide them.

The patterns here must follow `frontend/language/sorting.py`. If they stop matching, a sort is
refused for its bitcasts, and the test of its gradient in every dtype fails.
"""

from collections.abc import Sequence
from typing import Any

from tilec.ir import build, ops
from tilec.ir.analysis.flow import made_by
from tilec.ir.build import part
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.rewrite import Rewriter

# A pattern is (op, *patterns of its operands), or a name, which stands for one value throughout.
Pattern = str | tuple[Any, ...]


def _flipped(bits: Pattern) -> Pattern:
    return ops.xor, bits, (ops.and_, (ops.shr, bits, "shift"), "magnitude")


_BITS = ops.bitcast, "floats"
_UNSIGNED_NAN = ops.where, (ops.ne, "floats", "floats"), (ops.and_, _BITS, "nan_bits"), _BITS
_ENCODE, _DECODE = _flipped(_UNSIGNED_NAN), (ops.bitcast, _flipped("keys"))
_PARTNER = ops.xor, "keys", "both"
_EXCHANGE = ops.where, "greater", (ops.maximum, "keys", _PARTNER), (ops.minimum, "keys", _PARTNER)


def expose_sorts(kernel: Kernel) -> Kernel:
    return _Exposer().run(kernel)


def _match(pattern: Pattern, value: Value, found: dict[str, Value]) -> bool:
    if isinstance(pattern, str):
        return found.setdefault(pattern, value) is value
    (kind, *parts), op = pattern, value.producer
    if op is None or op.kind is not kind:
        return False
    return all(_match(p, x, found) for p, x in zip(parts, op.operands, strict=True))


def _coding(pattern: Pattern, value: Value) -> dict[str, Value] | None:
    """The parts of an encoding or a decoding, if its constants are those that flip the sign."""
    found: dict[str, Value] = {}
    if not _match(pattern, value, found) or not found["shift"].dtype.is_signed:
        return None
    dtype = found["shift"].dtype
    masks = {found[name].constant for name in ("magnitude", "nan_bits") if name in found}
    fits = found["shift"].constant == dtype.bitwidth - 1 and masks == {dtype.limits[1]}
    return found if fits else None


def _pairs(both: Value, keys: Value) -> tuple[int, ...] | None:
    """If `both` is the xor of each pair of keys, the shape whose axis 1 runs along the pairs."""
    spread = made_by(ops.reshape, both) or both
    total = (made_by(ops.broadcast, spread) or spread).producer
    if total is None or total.kind is not ops.reduce or total.attrs["axis"] != 1:
        return None
    combiner, paired = total.blocks[0], total.operands[0]
    xors = [(op.kind, op.operands, op.results) for op in combiner.ops]
    if xors != [(ops.xor, combiner.args, combiner.results)] or paired.shape != spread.shape:
        return None
    of_keys = keys in (paired, made_by(ops.reshape, paired))
    return paired.shape if of_keys and paired.shape[1] == 2 else None


def _swapped(x: Value, pairs: tuple[int, ...]) -> Value:
    paired = build.reshape(x, pairs)
    return build.reshape(ops.cat(part(paired, 1, 1), part(paired, 1, 0), axis=1), x.shape)


class _Exposer(Rewriter):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        decoded = op.kind is ops.bitcast and _coding(_DECODE, op.result)
        floats = decoded and self._floats(decoded["keys"])
        if floats and floats.type == op.result.type:
            return [floats]
        return self.clone(op, operands).results

    def _floats(self, keys: Value) -> Value | None:
        """The floats that `keys` encode."""
        stages = []
        while not (encoded := _coding(_ENCODE, keys)):
            found: dict[str, Value] = {}
            if not _match(_EXCHANGE, keys, found):
                return None
            if not (pairs := _pairs(found["both"], found["keys"])):
                return None
            stages.append((keys, found["keys"], pairs))
            keys = found["keys"]
        floats = self[encoded["floats"]]
        for after, before, pairs in reversed(stages):
            floats = ops.where(ops.eq(self[after], self[before]), floats, _swapped(floats, pairs))
        return floats
