"""Recognises the shared layouts that a matrix descriptor of `wgmma` or `tcgen05` can describe.

With rows of W bytes, `i` along M or N, and `b` the byte within a row, the offsets before
swizzling are (PTX ISA, "Shared memory matrix layout"):

    K-major     i // 8 * stride + i % 8 * W + b
    MN-major    k // 8 * stride + k % 8 * W + b // W * leading + b % W

So a B of 64 x 128 halves that is contiguous along N is MN-major, in two strips with W = 128. Eight
steps along K are `stride` = 1024 bytes, and the second strip is `leading` = 8192 bytes further on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilec.codegen.layout.atoms import TCGEN05, WARPGROUP_COLUMNS, Atom, Family, Product
from tilec.codegen.layout.linear import LANE_BITS, Layout
from tilec.codegen.layout.shared import swizzle
from tilec.ir.bits import log2

SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
TCGEN05_MARK = 1 << 14  # In the high word.


@dataclass(frozen=True)
class Descriptor:
    offsets: Layout  # The shared layout before swizzling; start addresses are taken from it.
    width: int
    transposed: bool  # MN-major.
    leading: int
    stride: int

    @property
    def low_word(self) -> int:
        """What is added to the start address, which counts units of 16 bytes."""
        return (self.leading // 16) << 16

    def high_word(self, family: Family) -> int:
        mark = TCGEN05_MARK if family is TCGEN05 else 0
        return (self.stride // 16) | mark | (SWIZZLE_CODES[self.width] << 30)


def instruction_columns(product: Product, atom: Atom, accumulator: Layout) -> int:
    """N for one instruction. For `wgmma`, up to the columns that another warpgroup computes."""
    others = [bit for bit in product.along("c", "n") if bit in accumulator.columns[LANE_BITS:]]
    return min([product.n, WARPGROUP_COLUMNS, *([] if atom.family is TCGEN05 else others)])


def describe_operand(
    product: Product,
    atom: Atom,
    operand: str,
    accumulator: Layout,
    shared: Layout,
    itemsize: int,
    pair: bool = False,
) -> Descriptor | None:
    """In a `pair`, each block has half of B's columns."""
    if operand == "a":
        across = product.along("a", "m")[: log2(atom.rows)]
    else:
        across = product.along("b", "n")[
            : log2(instruction_columns(product, atom, accumulator)) - pair
        ]
    turnable = itemsize == 2 or (
        itemsize == 1 and atom.family is TCGEN05 and "u8" not in atom.inputs
    )
    depth = product.along(operand, "k")[: log2(atom.depth)]
    found = _match(shared, itemsize, across, depth, turnable)
    extent = product.covered(atom)["m" if operand == "a" else "n"]
    ends_in_a_strip = found and found.transposed and extent * itemsize % found.width
    return None if ends_in_a_strip else found


def _match(
    shared: Layout, itemsize: int, across: Sequence[int], depth: Sequence[int], turnable: bool
) -> Descriptor | None:
    """`across` and `depth` are the bits of M or N, and of K, that one instruction covers."""
    if not all(shared(bit) for bit in (*across, *depth)) or len(across) < 3:
        return None
    for width in SWIZZLE_CODES:
        offsets = Layout(tuple(swizzle(column, width) for column in shared.columns))
        i, k = [offsets(bit) for bit in across], [offsets(bit) for bit in depth]
        row = log2(width // itemsize)
        if any(column.bit_count() > 1 for column in offsets.columns):
            continue
        if _doubles(k, itemsize) and _doubles(i[:3], width) and _doubles(i[3:]):
            return Descriptor(offsets, width, False, 16, i[3] if i[3:] else 8 * width)
        fills_rows = turnable and len(i) >= row and _doubles(i[:row], itemsize)
        if fills_rows and _doubles(k, width) and _doubles(i[row:]):
            return Descriptor(offsets, width, True, i[row] if i[row:] else 16, k[3])
    return None


def _doubles(offsets: list[int], first: int | None = None) -> bool:
    return all(offset == (first or offsets[0]) << i for i, offset in enumerate(offsets))
