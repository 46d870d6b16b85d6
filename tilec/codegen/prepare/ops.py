"""The ops that preparing adds to tile IR."""

from tilec.ir import ops
from tilec.ir.core import OpDef

# A product whose only use is a sum along an axis, so that each thread may add its own by FMAs.
summed_mul = ops.mul.refined("summed_mul")
# For an iteration that may not exist: the promise holds only if `exists`.
assume_if = OpDef(
    "assume_if(x, exists; divisor)", lambda op: op["x"].type, elementwise=True, base=ops.assume
)
