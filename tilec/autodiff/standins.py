"""Lets a value be computed in one way, and differentiated in another that suits the reverse better.

The adjoint replays only the first way, so it sees what the forward kernel saw.
"""

from tilec.ir import build
from tilec.ir.core import OpDef, Value

# The value of `x`, whose gradient goes to `stand_in`. The two are equal but for rounding.
reroute = OpDef("reroute(x, stand_in)", lambda op: op["x"].type, lambda op, x, stand_in: x)


def frozen(x: Value) -> Value:
    """`x`, as a constant."""
    return reroute(x, build.full(0, x.dtype, x.shape))
