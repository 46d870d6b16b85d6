"""One element of inline PTX. The builder makes equal instructions once, so results share them."""

from collections.abc import Sequence

from tilec.codegen.lower.values import register_type
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir import dtypes
from tilec.ir.core import Op
from tilec.ir.ops.inline import code_of, registers

TYPES = {"pred": "i1", "b16": "i16", "b32": "i32", "b64": "i64"}


def inline_ptx(op: Op, xs: Sequence[Reg]) -> Reg:
    f, pack, made = xs[0].scope.emitter, op.attrs["pack"], op.attrs["dtypes"]
    inputs: list[Reg] = []
    for group in (xs[i : i + pack] for i in range(0, len(xs), pack)):
        inputs += group if group[0].type == "i1" else map(packing.as_integer, packing.pack(group))
    gives = [TYPES[type] for type in registers(made, pack)]
    words = f.asm(code_of(op)[0], *inputs, gives=gives, kind="pure")
    which, position = divmod(int(op.attrs["element"]), int(pack))
    own = words[len(registers(made[:which], pack)) : len(registers(made[: which + 1], pack))]
    if made[which] is dtypes.bool_:
        return own[position]
    return packing.unpack(own, register_type(made[which]), pack)[position]
