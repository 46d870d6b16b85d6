"""The scales of a block-scaled product, four to a word."""

from collections.abc import Sequence

from tilec.codegen.lower import promises
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir import dtypes
from tilec.ir.dtypes import DType

NEGATIVE = "a float8_e4m3fn scale of mma_scaled is negative"


def scale_word(scales: Sequence[Reg]) -> Reg:
    """Fewer than four are repeated."""
    return packing.operand_words([*scales] * (4 // len(scales)))[0]


def refuse_signs(words: Sequence[Reg], dtype: DType) -> None:
    """The instructions take e4m3 scales to have no sign, and would give a wrong result."""
    if dtype is dtypes.float8_e4m3fn:
        f, signs = words[0].scope.emitter, words[0]
        for word in words[1:]:
            signs |= word
        promises.require_below(signs & 0x80808080, f.i32(1), NEGATIVE)
