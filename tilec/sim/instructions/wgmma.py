"""`wgmma`: a warpgroup multiplies 64 rows by up to 256 columns, over 32 bytes of K."""

from tilec.sim.checks.clocks import WGMMA
from tilec.sim.errors import SimError
from tilec.sim.instructions.copies import group_step
from tilec.sim.instructions.decoding import Instruction, Together, rule
from tilec.sim.instructions.descriptors import K_BYTES, Extent, read_operand
from tilec.sim.instructions.fragments import ELEMENT_BYTES, accumulate, compatible, operand, values
from tilec.sim.instructions.matrix import aligned
from tilec.sim.lanes import Array
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.types import integer

GROUP_WARPS, GROUP_THREADS = 4, 128
ROWS = 64


@rule("wgmma")
def warpgroup_instruction(ins: Instruction) -> Step:
    aligned(ins, Together.WARPGROUP)
    if ins.flag("mma_async"):
        return _multiply(ins)
    if not ins.flag("fence"):
        return group_step(ins, [WGMMA])
    ins.operands(0)
    return lambda batch: batch.wgmma.fence(batch.lanes.warps) if batch.wgmma else None


def _multiply(ins: Instruction) -> Step:
    d, a, b = ins.need("f16", "f32", "s32"), ins.need(*ELEMENT_BYTES), ins.need(*ELEMENT_BYTES)
    if not compatible(a, b, d):
        raise ins.unknown()
    depth = K_BYTES // ELEMENT_BYTES[a]
    shapes = {f"m64n{n}k{depth}": n for n in range(8, 257, 8)}
    columns, saturate = shapes[ins.need(*shapes)], d == "s32" and ins.flag("satfinite")
    in_registers = ins.operands(4, 8)[1][0] == "{"
    scales = 0 if d == "s32" else 2
    flags = 0 if ELEMENT_BYTES[a] != 2 else 1 if in_registers else 2  # which operands to transpose
    d_text, a_text, b_text, keep_text, *options = ins.operands(4 + scales + flags)
    signs, transposes = (list(map(integer, x)) for x in (options[:scales], options[scales:]))
    if not {*signs} <= {1, -1} or not {*transposes} <= {0, 1}:
        raise SimError("wgmma's scales must be 1 or -1, and its transposes 0 or 1")
    a_transposed, b_transposed = [0, 0, *transposes][-2:]
    count = columns // (4 if d == "f16" else 2)
    ins.sources(d_text, "b32", count)
    slots = ins.targets(d_text, "b32", count)
    a_slots = ins.sources(a_text, "b32", 4) if in_registers else [ins.source(a_text, "b64")]
    b_slot, keep = ins.source(b_text, "b64"), ins.source(keep_text, "pred")
    ins.product = slots, a_slots if in_registers else []

    def step(batch: Batch) -> None:
        if in_registers:
            left = operand(batch.pick_all(a_slots), 16, a).reshape(-1, ROWS, depth)
        else:
            left = _read_matrix(batch, a_slots[0], ROWS, a, a_transposed)
        right = _read_matrix(batch, b_slot, columns, b, b_transposed)
        product = (-left if signs.count(-1) == 1 else left) @ right.transpose(0, 2, 1)
        old, kept = batch.pick_all(slots), batch.pick(keep)
        if not kept.all():
            old *= kept
        batch.put_all(slots, accumulate(product.reshape(-1, 16, columns), old, d, d, saturate))

    return step


def _read_matrix(batch: Batch, descriptor: int, rows: int, name: str, transposed: int) -> Array:
    """An operand in shared memory, indexed by warpgroup, M or N, and K."""
    copies = batch.pick(descriptor).reshape(-1, GROUP_THREADS)
    if (copies != copies[:, :1]).any():
        raise SimError("the threads of a warpgroup give wgmma different descriptors")
    warps = batch.lanes.warps.reshape(-1, GROUP_WARPS)
    extent = Extent.of_operand(rows, ELEMENT_BYTES[name], bool(transposed))
    matrix = values(read_operand(batch, WGMMA, warps, copies[:, 0], extent), name)
    return matrix.transpose(0, 2, 1) if transposed else matrix
