"""Which tensor-core instructions can compute a product."""

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.layout.atoms import ATOMS, PTX_TYPES, TCGEN05, WARPGROUP_ROWS, Atom
from tilec.codegen.target import Target
from tilec.ir import ops
from tilec.ir.core import Op


def atoms_for_dtype(target: Target, op: Op) -> list[Atom]:
    name = PTX_TYPES[op["a"].dtype]
    return [atom for atom in ATOMS if name in atom.inputs and target.has(atom.feature)]


def suits_a_warpgroup(op: Op) -> bool:
    *batch, m, n = op["acc"].shape
    return m >= WARPGROUP_ROWS and n >= 8 and op["a"].dtype is op["b"].dtype and batch in ([], [1])


def usable_atoms(target: Target, op: Op) -> list[Atom]:
    """Best first. With none, the product is left to FMA."""
    *_, m, n = op["acc"].shape
    return [
        atom
        for atom in atoms_for_dtype(target, op)
        if op["a"].shape[-1] >= atom.depth
        and (not atom.family.async_proxy or suits_a_warpgroup(op))
        and (atom.family is not TCGEN05 or (m >= atom.rows and n >= 16))
    ]


def is_only_accumulated(info: KernelInfo, op: Op) -> bool:
    """Whether a product's result goes only to the next product's sum, or to the next iteration."""
    return all(
        op.result not in user.operands[:2] if user.kind is ops.mma else user in info.flow.around(op)
        for user in info.flow.users[op.result]
    )
