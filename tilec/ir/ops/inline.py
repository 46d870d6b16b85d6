"""The op that runs a user's own PTX on each element."""

from collections.abc import Sequence
from typing import Any, NoReturn

from tilec.ir import dtypes, ptx_text
from tilec.ir.core import Op, OpDef
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileRuntimeError
from tilec.ir.ops.rules import require, tile
from tilec.ir.types import TileType

PACKS = (1, 2, 4, 8, 16)


def registers(found: Sequence[DType], pack: int) -> list[str]:
    """The types of the registers that hold `pack` elements of each of these dtypes."""
    types = []
    for dtype in found:
        if dtype is dtypes.bool_ or dtype.itemsize >= 4:
            types += ["pred" if dtype is dtypes.bool_ else f"b{8 * dtype.itemsize}"] * pack
        else:
            types += ["b32"] * (dtype.itemsize * pack // 4) or ["b16"]
    return types


def code_of(op: Op) -> tuple[str, list[str]]:
    """Its PTX, as `ptx_text.wrapped` gives it, and the type of each operand of that."""
    pack = op.attrs["pack"]
    results = registers(op.attrs["dtypes"], pack)
    inputs = registers([x.dtype for x in op.operands[::pack]], pack)
    return ptx_text.wrapped(op.attrs["text"], tuple(results), tuple(inputs)), results + inputs


def _infer(op: Op) -> TileType:
    types, pack, made = [tile(op, x) for x in op.operands], op.attrs["pack"], op.attrs["dtypes"]
    require(len({t.shape for t in types}) == 1, op, "tiles of one shape")
    require(pack in PACKS, op, "groups of a power of two")
    require([t for t in types[::pack] for _ in range(pack)] == types, op, "whole groups")
    require(0 <= op.attrs["element"] < len(made) * pack, op, "one of its results")
    is_whole = all(dtype.bitwidth != 4 for dtype in (*made, *(t.dtype for t in types)))
    require(is_whole, op, "4-bit floats as bytes, from pack_to_bytes")
    code_of(op)
    return TileType(made[op.attrs["element"] // pack], types[0].shape)


def _refuse(op: Op, *operands: Any) -> NoReturn:
    raise TileRuntimeError('the interpreter cannot run inline PTX, but the device "sim" can')


# Each `pack` operands in a row are a group, and the text gives a group of each of `dtypes`. The
# result is one `element` of all those. Ops that differ only in it share their instructions.
inline_ptx = OpDef(
    "inline_ptx(x, *others; text, dtypes, pack, element)", _infer, _refuse, elementwise=True
)
