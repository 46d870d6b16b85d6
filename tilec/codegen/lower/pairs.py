"""Which two of a thread's narrow elements share a register.

The op that takes a tile in the end wants certain neighbours together, such as two along K for
`mma`. If the ops before it pair the same ones, no `prmt` has to regroup them.
"""

from tilec.codegen.analysis.values import VIEWS, size_of, to_operand
from tilec.codegen.layout.atoms import Product
from tilec.codegen.lower.context import Context
from tilec.codegen.machine import ops as machine
from tilec.ir.bits import bits_of
from tilec.ir.core import Op, Value

FARTHEST_USE = 16  # In ops.


def paired_first(cx: Context, value: Value) -> list[int]:
    """The register bits of a tile, beginning with the one that tells a pair's elements apart."""
    bits = bits_of(cx.layout_of(value).register_mask(size_of(value)))
    wanted = _wanted_bit(cx, value, FARTHEST_USE) if value.dtype.itemsize <= 2 else 0
    return sorted(bits, key=lambda bit: bit != wanted)


def _wanted_bit(cx: Context, value: Value, reach: int) -> int:
    user = next(iter(cx.flow.users[value]), None)
    if user is None or not reach:
        return 0
    if user.kind.elementwise:
        return _wanted_bit(cx, user.result, reach - 1)
    if user.kind.base in VIEWS:
        return to_operand(user)(_wanted_bit(cx, user.result, reach - 1))
    return _packed_by(user, value)


def _packed_by(op: Op, value: Value) -> int:
    if op.kind in machine.PRODUCTS and (atom := op.attrs["choice"].atom):
        name = "a" if value is op["a"] else "b" if value is op["b"] else "c"
        return next(iter(Product(op).register_bits(atom, name)), 0)
    arrangement = op.attrs.get("swizzled") or op.attrs.get("access")
    return next(iter(arrangement.order), 0) if arrangement else 0
