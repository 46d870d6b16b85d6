"""`tcgen05.mma`: one thread has its block, or a pair of blocks, add a product to tensor memory.

A register, the *instruction descriptor*, gives the shape and the types, and K is always 32 bytes.
Each block of a pair has half the rows of A and D, and half the columns of B.
"""

import functools
from typing import NamedTuple

import numpy as np

from tilec.sim.checks.clocks import TCGEN05
from tilec.sim.checks.tensor_races import OPERAND
from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Address, Instruction, rule
from tilec.sim.instructions.descriptors import (
    K_BYTES,
    Extent,
    check_tcgen05_descriptors,
    read_operand,
)
from tilec.sim.instructions.fragments import ELEMENT_BYTES, compatible, rounded, scaled, values
from tilec.sim.instructions.tcgen05 import cta_group, issuers, tensor_address
from tilec.sim.lanes import WARP, Array
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.machine.tensor_memory import ALL_LANES, Area
from tilec.sim.tensor_map import UNIT

PADDED_FP4 = "padded e2m1"  # 16 elements in the first half of each unit
_BYTES = {0: "e4m3", 1: "e5m2", 5: PADDED_FP4}
_ELEMENTS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": _BYTES,
    "kind::i8": {0: "u8", 1: "s8"},
    "kind::mxf8f6f4": _BYTES,
    "kind::mxf4": {1: "e2m1"},
    "kind::mxf4nvf4": {1: "e2m1"},
}
_SCALES = {  # for each row, by the modifier that says so
    "kind::mxf8f6f4": {"": 1, "block32": 1, "scale_vec::1X": 1},
    "kind::mxf4": {"": 2, "block32": 2, "scale_vec::2X": 2},
    "kind::mxf4nvf4": {"block32": 2, "scale_vec::2X": 2, "block16": 4, "scale_vec::4X": 4},
}


class _Factor(NamedTuple):
    type: str
    negated: bool
    mn_major: bool
    first_scale: int  # the byte of a cell


class _Product(NamedTuple):
    """A decoded instruction descriptor."""

    rows: int  # of each block
    columns: int
    a: _Factor
    b: _Factor
    d: str
    saturate: bool
    scale_type: str


class _Operands(NamedTuple):
    group: int
    scales: int
    d: Address
    a: Address | int  # in tensor memory, or the slot of a descriptor
    b: int
    scale_addresses: list[Address]
    keep: int


@rule("tcgen05.mma")
def multiply(ins: Instruction) -> Step:
    group, kind, scales = cta_group(ins), ins.need(*_ELEMENTS), 0
    if sizes := _SCALES.get(kind):
        ins.need("block_scale")
        scales = sizes[(ins.take(*sizes) or "") if "" in sizes else ins.need(*sizes)]
    d, a, b, descriptor, *scale_texts, keep = ins.operands(7 if scales else 5)
    operands = _Operands(
        group,
        scales,
        tensor_address(ins, d),
        tensor_address(ins, a) if a[0] == "[" else ins.source(a, "b64"),
        ins.source(b, "b64"),
        [tensor_address(ins, text) for text in scale_texts],
        ins.source(keep, "pred"),
    )
    slot = ins.source(descriptor, "b32")

    def step(batch: Batch) -> None:
        words = batch.pick(slot)
        for _, rows in issuers(batch, group):
            for word in np.unique(words[rows]).tolist():
                product = _decode(word, kind, group, scales)
                _Issue(batch, operands, product, rows & (words == word)).run(kind)

    return step


@functools.lru_cache(maxsize=256)
def _decode(word: int, kind: str, group: int, scales: int) -> _Product:
    def field(first: int, bits: int = 1) -> int:
        return (word >> first) & ((1 << bits) - 1)

    a, b = (
        _Factor(
            _ELEMENTS[kind].get(field(7 + 3 * i, 3), ""),
            bool(field(13 + i)),
            bool(field(15 + i)),
            field(first_scale, 2),
        )
        for i, first_scale in enumerate((29, 4))
    )
    d = "f32" if scales else ("f16", "f32", "s32", "")[field(4, 2)]
    rows, columns = field(24, 5) * 16 // group, field(17, 6) * 8
    types = [x.type if x.type in ELEMENT_BYTES else "e4m3" for x in (a, b)]  # fp4 sums as fp8 does
    narrow = ELEMENT_BYTES[types[1]] == 1
    step = 16 if group == 2 or (narrow and b.mn_major) or (d == "s32" and columns > 32) else 8
    unused = 0x8000004F if scales else 0xE0800047 if d == "s32" else 0xE080004F
    rules = {
        "sparsity is not supported, and reserved bits must be 0": not word & unused,
        f"its types do not suit .{kind}, or are not supported": a.type
        and b.type
        and compatible(types[0], types[1], d),
        "each block must have 128 rows, or 64 with no scales": rows in (128, 128 if scales else 64),
        f"N must be a multiple of {step} up to 256": 0 < columns <= 256 and columns % step == 0,
        "fp4 must be K-major, and MN-major tf32 is not supported": not any(
            x.mn_major and x.type in ("tf32", "e2m1", PADDED_FP4) for x in (a, b)
        ),
        "integers cannot be negated": d != "s32" or not (a.negated or b.negated),
        "ue4m3 scales come one for every 16 elements": scales in (0, 4) or field(23),
        "the first scale must be a multiple of their number": not scales
        or not (a.first_scale % scales or b.first_scale % scales),
    }
    if problem := next((text for text, holds in rules.items() if not holds), None):
        raise SimError(f"the instruction descriptor {word:#010x} is wrong: {problem}")
    return _Product(rows, columns, a, b, d, bool(field(3)), "ue8m0" if field(23) else "ue4m3")


class _Issue:
    """One product for each of some active threads, no two of which are in one block."""

    def __init__(self, batch: Batch, operands: _Operands, product: _Product, rows: Array):
        self.batch, self.operands, self.product, self.rows = batch, operands, product, rows
        self.warps = batch.lanes.warp[rows]

    def run(self, kind: str) -> None:
        operands, product = self.operands, self.product
        shifts, share = range(operands.group), product.columns // operands.group
        b = np.concatenate([self._from_shared(operands.b, product.b, share, x) for x in shifts], 1)
        for shift in shifts:
            left, right = self._a(shift), b
            if operands.scales:
                left, right = self._scaled(left, 0, shift), self._scaled(right, 1, shift)
            if product.a.negated != product.b.negated:
                left = -left
            # BLAS would spread a larger product over threads, which costs ten times the CPU.
            strips = left.reshape(len(left), -1, 16, left.shape[2])
            terms = strips @ right.transpose(0, 2, 1)[:, None]
            self._accumulate(terms.reshape(len(left), product.rows, -1), shift, kind)

    def _from_shared(self, slot: int, factor: _Factor, rows: int, shift: int) -> Array:
        """By issuer, M or N, and K."""
        descriptors = self.batch.pick(slot)[self.rows]
        check_tcgen05_descriptors(descriptors)
        extent = Extent.of_operand(rows, ELEMENT_BYTES.get(factor.type, 1), factor.mn_major)
        data = read_operand(self.batch, TCGEN05, self.warps[:, None], descriptors, extent, shift)
        if factor.type == PADDED_FP4:
            return values(data[:, :, np.arange(K_BYTES) % UNIT < UNIT // 2], "e2m1")
        matrix = values(data, factor.type)
        return matrix.transpose(0, 2, 1) if factor.mn_major else matrix

    def _from_tensor(self, where: Address, columns: int, shift: int) -> Array:
        area = Area(self.warps, where.of(self.batch)[self.rows], ALL_LANES, columns, shift)
        return self.batch.tensor.read(self.batch.site, TCGEN05, area, OPERAND)

    def _a(self, shift: int) -> Array:
        source, factor, rows = self.operands.a, self.product.a, self.product.rows
        if not isinstance(source, Address):
            return self._from_shared(source, factor, rows, shift)
        if factor.mn_major:
            raise SimError("A in tensor memory must be K-major")
        if rows != 128 or factor.type == PADDED_FP4:
            raise SimError("A in tensor memory is not supported with 64 rows, or as padded fp4")
        return values(self._from_tensor(source, K_BYTES // 4, shift), factor.type)

    def _scaled(self, matrix: Array, which: int, shift: int) -> Array:
        """Row `i` has its scales in column `i // 32`, and lane `i % 32` of every quarter."""
        count, rows = matrix.shape[:2]
        first = (self.product.a, self.product.b)[which].first_scale
        words = self._from_tensor(self.operands.scale_addresses[which], -(-rows // WARP), shift)
        cells = words.view(np.uint8).reshape(count, 4, WARP, -1, 4).transpose(1, 0, 3, 2, 4)
        scales = cells.reshape(4, count, -1, 4)[:, :, :rows, first : first + self.operands.scales]
        if (scales != scales[0]).any():
            raise SimError("the four quarters of the lanes must hold the same scales")
        return scaled(matrix, scales[0], self.product.scale_type)

    def _accumulate(self, terms: Array, shift: int, kind: str) -> None:
        """64 rows use 16 lanes of each quarter, or in a pair, half the lanes for each half of N."""
        batch, product, lanes = self.batch, self.product, ALL_LANES
        if product.rows == 64 and self.operands.group == 2:
            terms = np.concatenate(np.split(terms, 2, axis=2), axis=1)
        elif product.rows == 64:
            lanes = ALL_LANES[::2]
        address = self.operands.d.of(batch)[self.rows]
        area = Area(self.warps, address, lanes, terms.shape[2], shift)
        old = batch.tensor.accumulator(batch.site, area, batch.pick(self.operands.keep)[self.rows])
        if product.d == "f16":  # in the low half of a cell
            terms += old.astype(np.uint16).view(np.float16)
        else:
            terms += old.view(np.int32 if product.d == "s32" else np.float32)
        words = rounded(terms, product.d, product.saturate).reshape(terms.shape)
        form = (list(_ELEMENTS).index(kind) << 20) | (product.rows << 10) | product.columns
        batch.tensor.write(batch.site, TCGEN05, area, words, (form << 32) | address)
