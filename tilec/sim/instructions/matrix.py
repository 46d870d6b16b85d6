"""A warp's matrix instructions: `mma.sync`, `ldmatrix` and `stmatrix`."""

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Instruction, Together, rule
from tilec.sim.instructions.fragments import (
    ELEMENT_BYTES,
    accumulate,
    compatible,
    operand,
    scaled,
    values,
)
from tilec.sim.instructions.memory import to_bytes
from tilec.sim.lanes import WARP, Array
from tilec.sim.machine.batch import Batch, Step

# By the size of an element. `m8n8k4` of f16 has a layout of its own.
_SHAPES = {
    1: {"m8n8k16": (8, 16), "m16n8k16": (16, 16), "m16n8k32": (16, 32)},
    2: {"m16n8k8": (16, 8), "m16n8k16": (16, 16)},
    4: {"m16n8k4": (16, 4), "m16n8k8": (16, 8)},
    8: {"m8n8k4": (8, 4), "m16n8k4": (16, 4), "m16n8k8": (16, 8), "m16n8k16": (16, 16)},
}
# By kind: the shape, the elements, and the types of scales by how many a row has.
_SCALED_KINDS: dict[str, tuple[str, tuple[str, ...], dict[int, tuple[str, ...]]]] = {
    "kind::mxf8f6f4": ("m16n8k32", ("e4m3", "e5m2"), {1: ("ue8m0",)}),
    "kind::mxf4": ("m16n8k64", ("e2m1",), {2: ("ue8m0",)}),
    "kind::mxf4nvf4": ("m16n8k64", ("e2m1",), {2: ("ue8m0",), 4: ("ue4m3", "ue8m0")}),
}
_ACCUMULATORS = ("f16", "f32", "f64", "s32")


def aligned(ins: Instruction, together: Together = Together.WARP) -> None:
    ins.need_all("sync", "aligned")
    ins.together = together


@rule("mma")
def multiply(ins: Instruction) -> Step:
    aligned(ins)
    if "m8n8k4" in ins.left and "f16" in ins.left:
        return _quad_pair_multiply(ins)
    if ins.flag("block_scale"):
        return _scaled_multiply(ins)
    d, a, b = ins.need(*_ACCUMULATORS), ins.need(*ELEMENT_BYTES), ins.need(*ELEMENT_BYTES)
    c, size = ins.need(*_ACCUMULATORS), ELEMENT_BYTES[a]
    rows, depth = _SHAPES[size][ins.need(*_SHAPES[size])]
    layouts = ins.need("row", "col"), ins.need("row", "col")
    if layouts != ("row", "col") or not compatible(a, b, d) or not compatible(a, b, c):
        raise ins.unknown()
    saturate = d == "s32" and ins.flag("satfinite")
    if d == "f64":
        ins.flag("rn")
    word, words = ("b64", depth // 4) if size == 8 else ("b32", depth * size // 16)
    d_text, a_text, b_text, c_text = ins.operands(4)
    a_slots = ins.sources(a_text, word, words * rows // 8)
    b_slots = ins.sources(b_text, word, words)
    c_slots = ins.sources(c_text, word, rows // (8 if c == "f16" else 4))
    d_slots = ins.targets(d_text, word, rows // (8 if d == "f16" else 4))

    def step(batch: Batch) -> None:
        left = operand(batch.pick_all(a_slots), rows, a)
        right = operand(batch.pick_all(b_slots), 8, b)
        product = left @ right.transpose(0, 2, 1)
        batch.put_all(d_slots, accumulate(product, batch.pick_all(c_slots), c, d, saturate))

    return step


def _scaled_multiply(ins: Instruction) -> Step:
    """sm_120's product. A and B each add a register of scales, and `{byte, thread}` to select.

    Lane `4 * g + 2 * thread + h` has the scales of row `g + 8 * h` of A, and lane `4 * g + thread`
    those of column `g` of B, from that byte on.
    """
    shape, elements, scale_types = _SCALED_KINDS[ins.need(*_SCALED_KINDS)]
    ins.need_all(shape, "f32", "f32")
    if (ins.need("row", "col"), ins.need("row", "col")) != ("row", "col"):
        raise ins.unknown()
    counts = {f"scale_vec::{n}X": n for n in scale_types}
    count = counts[ins.need(*counts) if len(counts) > 1 else ins.take(*counts) or min(counts)]
    types, scale_type = (ins.need(*elements), ins.need(*elements)), ins.need(*scale_types[count])
    d_text, *texts = ins.operands(8)
    *inputs, c_slots = (ins.sources(x, "b32", n) for x, n in zip(texts, (4, 2, 4), strict=False))
    scale_slots = [ins.source(text, "b32") for text in texts[3::2]]
    selectors = [ins.sources(text, "u16", 2) for text in texts[4::2]]
    d_slots = ins.targets(d_text, "b32", 4)

    def factor(batch: Batch, which: int, halves: int) -> Array:
        pairs = batch.pick_all(selectors[which]).reshape(2, -1, WARP)
        byte, thread = pairs[:, :, :1]
        if (pairs != pairs[:, :, :1]).any() or (byte % count).any() or byte.max() > 3:
            raise SimError(f"a scale's selector must be uniform, its byte a multiple of {count}")
        if thread.max() * halves > 3:
            raise SimError(f"a scale's selector cannot name thread {thread.max()}")
        row = np.arange(8 * halves)
        words = batch.pick(scale_slots[which]).reshape(-1, WARP)
        words = np.take_along_axis(words, 4 * (row % 8) + halves * thread + row // 8, 1) >> 8 * byte
        scales = words.view(np.uint8).reshape(-1, len(row), 4)[:, :, :count]
        matrix = operand(batch.pick_all(inputs[which]), len(row), types[which])
        return scaled(matrix, scales, scale_type)

    def step(batch: Batch) -> None:
        product = factor(batch, 0, 2) @ factor(batch, 1, 1).transpose(0, 2, 1)
        batch.put_all(d_slots, accumulate(product, batch.pick_all(c_slots), "f32", "f32"))

    return step


def _quad_pair_multiply(ins: Instruction) -> Step:
    """sm_70's product. Lane `16 * h + 4 * q + t` works on the warp's product `q` of four.

    A K-major operand has its line `4 * h + t` in the lane's four elements. The other order has K
    index `t` of the lines from `4 * h`. Accumulator `i` is at row `4 * h + (i & 2) + (t & 1)` and
    column `(i & 4) + (t & 2) + (i & 1)`.
    """
    ins.need_all("m8n8k4", "f32", "f16", "f16", "f32")
    k_major = ins.need("row", "col") == "row", ins.need("row", "col") == "col"
    d_text, *texts = ins.operands(4)
    *inputs, c_slots = (ins.sources(x, "b32", n) for x, n in zip(texts, (2, 2, 8), strict=True))
    d_slots = ins.targets(d_text, "b32", 8)

    def lines(batch: Batch, which: int) -> Array:
        """Indexed by warp, product, line and K."""
        elements = values(to_bytes(batch.pick_all(inputs[which])), "f16").reshape(-1, 2, 4, 4, 4)
        order = (0, 2, 1, 3, 4) if k_major[which] else (0, 2, 1, 4, 3)
        return elements.transpose(order).reshape(-1, 4, 8, 4)

    def step(batch: Batch) -> None:
        product = lines(batch, 0) @ lines(batch, 1).transpose(0, 1, 3, 2)
        # Axes: warp, q, h, i & 2, t & 1, i & 4, t & 2, i & 1.
        terms = product.reshape(-1, 4, 2, 2, 2, 2, 2, 2).transpose(5, 3, 7, 0, 2, 1, 6, 4)
        total = terms.reshape(8, -1) + batch.pick_all(c_slots).view(np.float32)
        batch.put_all(d_slots, total.astype(np.float32).view(np.uint32))

    return step


@rule("ldmatrix", "stmatrix")
def move_matrices(ins: Instruction) -> Step:
    """Lane `8 * i + j` points at row `j` of matrix `i`; register `i` holds two elements of it."""
    aligned(ins)
    ins.need_all("m8n8", "b16")
    count, transposed = int(ins.need("x1", "x2", "x4")[1]), ins.flag("trans")
    loading, texts = ins.name == "ldmatrix", ins.operands(2)
    pointer, registers = texts[::-1] if loading else texts
    where = ins.address(pointer, ins.space())
    slots = (ins.targets if loading else ins.sources)(registers, "b32", count)

    def flip(matrices: Array) -> Array:
        """Between (warp, matrix, row, column) and registers, in either direction."""
        swapped = matrices.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        return np.ascontiguousarray(swapped)

    def step(batch: Batch) -> None:
        lanes, address = batch.lanes, where.of(batch)
        if count < 4:
            if batch.launch.sm <= 75 and where.space == "shared":  # unused ones must be valid too
                batch.shared.offsets(lanes.warp, address, 16)
            pointing = lanes.lane < 8 * count
            lanes, address = lanes.select(pointing), address[pointing]
        space, warps = batch.spaces[where.space], batch.lanes.count // WARP
        if loading:
            rows = space.load(batch.site, lanes, address, 16).view(np.uint16)
            registers = flip(rows.reshape(warps, count, 8, 8)).reshape(count, -1)
            batch.put_all(slots, registers.view(np.uint32))
        else:
            rows = flip(batch.pick_all(slots).view(np.uint16).reshape(count, warps, 8, 8))
            space.store(batch.site, lanes, address, rows.reshape(-1, 8).view(np.uint8))

    return step
