"""A warp's matrix instructions: `mma.sync`, `ldmatrix` and `stmatrix`."""

from __future__ import annotations

import numpy as np

from tilec.sim.instructions.decoding import Instruction, Together, rule
from tilec.sim.instructions.fragments import ELEMENT_BYTES, accumulate, compatible, operand
from tilec.sim.instructions.warp import sync_lanes
from tilec.sim.lanes import WARP, Array
from tilec.sim.machine.batch import Batch, Step

# By the size of an element. `m8n8k4` of f16 has another layout, and is not supported.
_SHAPES = {
    1: {"m8n8k16": (8, 16), "m16n8k16": (16, 16), "m16n8k32": (16, 32)},
    2: {"m16n8k8": (16, 8), "m16n8k16": (16, 16)},
    4: {"m16n8k4": (16, 4), "m16n8k8": (16, 8)},
    8: {"m8n8k4": (8, 4), "m16n8k4": (16, 4), "m16n8k8": (16, 8), "m16n8k16": (16, 16)},
}
_ACCUMULATORS = ("f16", "f32", "f64", "s32")


def aligned(ins: Instruction, together: Together = Together.WARP) -> None:
    ins.need("sync")
    ins.need("aligned")
    ins.together = together


@rule("mma")
def multiply(ins: Instruction) -> Step:
    aligned(ins)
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
    a_slots, b_slots = (
        ins.sources(a_text, word, words * rows // 8),
        ins.sources(b_text, word, words),
    )
    c_slots = ins.sources(c_text, word, rows // (8 if c == "f16" else 4))
    d_slots = ins.targets(d_text, word, rows // (8 if d == "f16" else 4))

    def step(batch: Batch) -> None:
        sync_lanes(batch)
        left, right = (
            operand(batch.pick_all(a_slots), rows, a),
            operand(batch.pick_all(b_slots), 8, b),
        )
        product = left @ right.transpose(0, 2, 1)
        batch.put_all(d_slots, accumulate(product, batch.pick_all(c_slots), c, d, saturate))

    return step


@rule("ldmatrix", "stmatrix")
def move_matrices(ins: Instruction) -> Step:
    """Lane `8 * i + j` points at row `j` of matrix `i`; register `i` holds two elements of it."""
    aligned(ins)
    ins.need("m8n8")
    ins.need("b16")
    count, transposed = int(ins.need("x1", "x2", "x4")[1]), ins.flag("trans")
    loading, texts = ins.name == "ldmatrix", ins.operands(2)
    where = ins.address(texts[loading], ins.space())
    slots = (ins.targets if loading else ins.sources)(texts[not loading], "b32", count)

    def flip(matrices: Array) -> Array:
        """Between (warp, matrix, row, column) and registers, in either direction."""
        swapped = matrices.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        return np.ascontiguousarray(swapped)

    def step(batch: Batch) -> None:
        lanes, address = batch.lanes, where.of(batch)
        if count < 4:
            pointing = lanes.lane < 8 * count
            lanes, address = lanes.select(pointing), address[pointing]
        space, warps = batch.spaces[where.space], batch.lanes.count // WARP
        sync_lanes(batch)
        if loading:
            rows = space.load(batch.site, lanes, address, 16).view(np.uint16)
            registers = flip(rows.reshape(warps, count, 8, 8)).reshape(count, -1)
            batch.put_all(slots, registers.view(np.uint32))
        else:
            rows = flip(batch.pick_all(slots).view(np.uint16).reshape(count, warps, 8, 8))
            space.store(batch.site, lanes, address, rows.reshape(-1, 8).view(np.uint8))
        sync_lanes(batch)

    return step
