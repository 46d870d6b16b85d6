"""Write the PTX of the sm_70 and sm_75 cases. Run it with Triton 3.2.0, installed apart.

Later versions of Triton use no tensor cores below sm_80.
"""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def product(a, b, c, K_MAJOR: tl.constexpr):
    """32 by 16 times 16 by 32. Both operands are K-major, or neither is."""
    line, k = tl.arange(0, 32), tl.arange(0, 16)
    if K_MAJOR:
        x = tl.load(a + line[:, None] * 16 + k[None, :])
        y = tl.load(b + line[None, :] * 16 + k[:, None])
    else:
        x = tl.load(a + line[:, None] + k[None, :] * 32)
        y = tl.load(b + line[None, :] + k[:, None] * 32)
    tl.store(c + line[:, None] * 32 + line[None, :], tl.dot(x, y))


if __name__ == "__main__":
    for name, sm, k_major in [("sm70_kmajor", 70, 1), ("sm70_mmajor", 70, 0), ("sm75", 75, 1)]:
        source = ASTSource(
            product, {"a": "*fp16", "b": "*fp16", "c": "*fp32"}, {"K_MAJOR": k_major}
        )
        compiled = triton.compile(source, GPUTarget("cuda", sm, 32), {"num_warps": 4})
        code = compiled.asm["ptx"].partition("\t.file")[0]  # the rest is debug information
        text = re.sub(r"(?m)^\s*(//|\.loc).*\n", "", code)
        Path(__file__).with_name(f"mma_{name}.ptx").write_text(text)
