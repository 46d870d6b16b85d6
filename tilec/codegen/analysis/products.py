"""Which tensor-core instructions can compute a product."""

from tilec.codegen.layout.atoms import (
    ATOMS,
    MMA_SYNC,
    PTX_TYPES,
    SCALE_BLOCK,
    SCALE_TYPES,
    SCALED_ATOMS,
    TCGEN05,
    WARPGROUP_ROWS,
    WGMMA,
    Atom,
    Product,
)
from tilec.codegen.target import Target
from tilec.ir import dtypes, ops
from tilec.ir.analysis.flow import Flow
from tilec.ir.bits import FREE_UNIT, padded
from tilec.ir.core import Op


def atoms_for_dtype(target: Target, op: Op) -> list[Atom]:
    if op.rest:
        return scaled_atoms(target, op)
    name = PTX_TYPES[op["a"].dtype]
    return [atom for atom in ATOMS if name in atom.inputs and target.has(atom.feature)]


def scaled_atoms(target: Target, op: Op) -> list[Atom]:
    """The instructions that could do a block-scaled product, once its 4-bit floats are packed."""
    if not op.rest or op.rest[0].shape[-1] != op.rest[1].shape[-2]:
        return []
    (*batch, m, n), dtype = op["acc"].shape, op["a"].dtype
    depth = op["a"].shape[-1] * dtype.bitwidth // 8
    name = "u8" if dtype is dtypes.float4_e2m1fn else PTX_TYPES[dtype]
    form = SCALE_TYPES.get(op.rest[0].dtype), op.rest[0].shape[-1] * SCALE_BLOCK / depth
    # In tensor memory, the scales of 128 rows or columns lie together.
    fits = {
        TCGEN05: m >= 128 and padded(n) in (128, 256) and batch in ([], [1]),
        MMA_SYNC: m >= 16 and n >= 8,
    }
    return [
        atom
        for atom in SCALED_ATOMS
        if target.has(atom.feature)
        and name in atom.inputs
        and depth >= atom.depth
        and fits[atom.family]
        if atom.scaling and (atom.scaling.scale_type, atom.scaling.count) == form
    ]


def suits_a_warpgroup(op: Op) -> bool:
    *batch, m, n = op["acc"].shape
    is_known = op["a"].dtype is op["b"].dtype or op["a"].dtype.is_float  # Not int8 with uint8.
    return m >= WARPGROUP_ROWS and n >= 8 and is_known and batch in ([], [1])


def atoms_of(target: Target, products: list[Op]) -> dict[Op, list[Atom]]:
    """The usable ones of each product, best first.

    Rows such as 96, which `mma.sync` covers exactly and `wgmma` does not, get the former. But in a
    kernel with `wgmma` anyway, to mix the two would lose more by its waits.
    """
    found = {op: _usable_atoms(target, op) for op in products}
    rows = (
        Product(op).covered(None)["m"] for op in found if any(x.family is WGMMA for x in found[op])
    )
    if all(n % FREE_UNIT == 0 and n % WARPGROUP_ROWS != 0 for n in rows):
        return {op: [x for x in atoms if x.family is not WGMMA] for op, atoms in found.items()}
    return found


def _usable_atoms(target: Target, op: Op) -> list[Atom]:
    """With none, the product is left to FMA."""
    *_, m, n = op["acc"].shape
    return [
        atom
        for atom in atoms_for_dtype(target, op)
        if op["a"].shape[-1] >= atom.depth
        and (not atom.family.async_proxy or suits_a_warpgroup(op))
        and (atom.family is not TCGEN05 or (m >= atom.rows and n >= 16))
    ]


def is_only_accumulated(flow: Flow, op: Op) -> bool:
    """Whether a product's result goes only to the next product's sum, or to the next iteration."""
    return all(
        op.result not in (*user.operands[:2], *user.rest)
        if user.kind is ops.mma
        else user in flow.around(op)
        for user in flow.users[op.result]
    )
