"""The refusal of a kernel whose gradient could not be made exact."""

from tilec.ir.core import Op
from tilec.ir.errors import TileError


class TileGradientError(TileError):
    """A legal kernel that has no derived gradient."""


def refuse(op: Op, reason: str, remedy: str | None = None) -> TileGradientError:
    by_hand = "attach a hand-written kernel with backward="
    hint = f"{remedy}, or {by_hand}" if remedy else by_hand
    return TileGradientError(f"cannot differentiate this kernel: {reason}", op.loc, hint=hint)
