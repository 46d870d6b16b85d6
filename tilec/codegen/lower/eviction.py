"""What an access's eviction policy adds to its instruction.

Copies by `cp.async` take none: some releases of `ptxas` make an illegal instruction of that.
"""

from tilec.codegen.lower.context import Context
from tilec.codegen.thread.code import Reg
from tilec.ir.core import Op


def with_policy(cx: Context, op: Op, first: int) -> tuple[str, str, list[Reg]]:
    """The qualifier, the text of a last operand, which is number `first`, and its register."""
    policy = op.attrs["eviction"]
    if policy is None or op.attrs.get("order", "weak") != "weak":
        return "", "", []
    if not cx.features.use("eviction policies"):
        return ".cs" if policy == "evict_first" else "", "", []  # "Cache streaming".
    register = cx.f.compute("i64", f"createpolicy.fractional.L2::{policy}.b64 $0, 1.0;")
    return ".L2::cache_hint", f", ${first}", [register]
