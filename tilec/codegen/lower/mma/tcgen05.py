"""Products by `tcgen05.mma`, which one thread starts for the whole block or pair."""

from itertools import product as combinations

from tilec.codegen.layout.atoms import PTX_TYPES, Atom, Product
from tilec.codegen.layout.descriptors import describe_operand, instruction_columns
from tilec.codegen.layout.linear import span
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.mma.wgmma import descriptor_start
from tilec.codegen.lower.tensor_memory import addresses_of, cta_group
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import shared_type
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import log2
from tilec.ir.core import Op, Value

# The instruction's kind for each type of operand, and the type's code in its descriptor.
KINDS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "tf32": ("tf32", 2),
    "e4m3": ("f8f6f4", 0),
    "e5m2": ("f8f6f4", 1),
    "s8": ("i8", 1),
    "u8": ("mxf4", 1),  # Only with scales, as two 4-bit floats.
}
SUM_CODES = {"f32": 1, "s32": 2}


@lowers(machine.tcgen05_commit)
def _commit(cx: Context, op: Op) -> None:
    name = f"tcgen05.commit.{cta_group(op)}.mbarrier::arrive::one.shared::cluster"
    mbarrier = cx.scalar(op["mbarrier"])
    if op.attrs["to_both"]:
        cx.f.asm(f"{name}.multicast::cluster.b64 [$0], $1;", mbarrier, cx.f.const("i16", 3))
    else:
        cx.f.asm(f"{name}.b64 [$0];", mbarrier)


def _descriptor_fields(op: Op, atom: Atom) -> int:
    """Those of the instruction descriptor that give the types, and M."""
    a_code, b_code = (KINDS[PTX_TYPES[op[name].dtype]][1] for name in "ab")
    rows = atom.rows * (2 if op.attrs["in_pairs"] else 1)
    fields = (a_code << 7) | (b_code << 10) | ((rows // 16) << 24)
    if atom.scaling:
        return fields | ((atom.scaling.scale_type == "ue8m0") << 23)
    return fields | (SUM_CODES[PTX_TYPES[op["acc"].dtype]] << 4)


def _kind(cx: Context, op: Op, atom: Atom) -> str:
    if (scaling := atom.scaling) is None:
        return KINDS[PTX_TYPES[op["a"].dtype]][0]
    size = f"scale_vec::{scaling.count}X"
    if cx.features.use("named scale blocks"):
        size = f"block{32 if scaling.scale_type == 'ue8m0' else 16}"
    return f"{scaling.kind}.block_scale.{size}"


@lowers(machine.tcgen05_mma)
def _product(cx: Context, op: Op) -> None:
    f, product, choice, pair = cx.f, Product(op), op.attrs["choice"], op.attrs["in_pairs"]
    atom, itemsize = choice.atom, op["a"].dtype.itemsize
    cx.features.use(atom.feature)
    columns = instruction_columns(product, atom, choice.accumulator)
    fields, descriptors = _descriptor_fields(op, atom), {}
    for i, name in enumerate("ab"):
        if shared := shared_type(op[name]):
            found = describe_operand(
                product, atom, name, choice.accumulator, shared.layout, itemsize, pair
            )
            assert found is not None
            descriptors[name] = found
            fields |= found.transposed << (15 + i)

    def operand(name: str, value: Value, corner: int, k: int) -> Reg:
        """Its part for the result's `corner`, from element `k` along K."""
        key = product.carry("c", name)(corner) | span(product.along(name, "k"))[k]
        if name not in descriptors:
            return cx.scalar(value) + addresses_of(value)(key)
        descriptor = descriptors[name]
        low = descriptor_start(cx, cx.shared(value), descriptor) + (descriptor.offsets(key) >> 4)
        high = f.i32(descriptor.high_word(atom.family))
        return f.compute("i64", "mov.b64 $0, {$1, $2};", low, high)

    a = "$1" if "a" in descriptors else "[$1]"
    operands = f"[$0], {a}, $2, $3, [$5], [$6], $4" if atom.scaling else f"[$0], {a}, $2, $3, $4"
    code = f"tcgen05.mma.{cta_group(op)}.kind::{_kind(cx, op, atom)} {operands};"
    beyond = product.along("c", "m")[log2(atom.rows) :] + product.along("c", "n")[log2(columns) :]
    corners = product.trim(atom, "c").kept(sum(beyond))
    for corner, step in combinations(corners, range(product.steps(atom))):
        width = min(columns, product.covered(atom)["n"] - corner % product.n)
        total = cx.scalar(op["acc"]) + addresses_of(op["acc"])(corner)
        keep = f.true if step else cx.scalar(op["begun"])
        first = step * atom.scaling.count if atom.scaling else 0
        named_scales = zip(("of_a", "of_b"), op.rest, strict=False)
        scales = [operand(name, x, corner, first) for name, x in named_scales]
        # The descriptor says at which byte of their words the scales of A and of B start.
        byte = first % 4
        descriptor = f.i32(fields | ((width // 8) << 17) | (byte << 29) | (byte << 4))
        factors = [operand(name, op[name], corner, step * atom.depth) for name in "ab"]
        f.asm(code, total, *factors, descriptor, keep, *scales)
