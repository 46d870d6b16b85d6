"""The ops that preparing adds to tile IR."""

from tilec.ir import dtypes, ops
from tilec.ir.core import OpDef
from tilec.ir.types import TileType

# x * y + z, rounded once.
fma = OpDef("fma(x, y, z)", lambda op: op["x"].type, elementwise=True, defaults=ops.add.defaults)
# A product whose only use is a sum along an axis, so that each thread may add its own by FMAs.
summed_mul = ops.mul.refined("summed_mul")
# An extent of the user's grid, when the launched blocks share it out.
user_grid = OpDef("user_grid(; axis)", lambda op: TileType(dtypes.int32))
# For an iteration that may not exist: the promise holds only if `exists`.
assume_if = OpDef(
    "assume_if(x, exists; divisor)", lambda op: op["x"].type, elementwise=True, base=ops.assume
)
