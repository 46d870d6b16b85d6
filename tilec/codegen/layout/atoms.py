"""The tensor-core instructions as a table, and the thread layouts that they ask of a product.

A fragment is written as the bits that a thread's id stands for, then those that its registers
count through. "n1 n2 m0 m1 m2 / n0 m3" says that lane bit 0 is bit 1 of the column, and so on. It
is the accumulator of `mma.m16n8k16`, which the PTX manual draws as

    columns    0-1    2-3    4-5    6-7
    row 0       0      1      2      3       these lanes, in registers 0 and 1
    row 1       4      5      6      7
    ...
    row 8       0      1      2      3       and in registers 2 and 3

"-" is a lane bit that makes no difference. A bit past the end of a small tile is treated likewise,
so the instruction computes some rows or columns twice.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.codegen.layout.linear import LANE_BITS, Layout, thread_layout
from tilec.codegen.layout.trim import Trim
from tilec.ir import dtypes
from tilec.ir.bits import FREE_UNIT, axis_bits, log2, rounded_up
from tilec.ir.core import Op

PTX_TYPES = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.tfloat32: "tf32",
    dtypes.float32: "f32",
    dtypes.float64: "f64",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
    dtypes.int8: "s8",
    dtypes.uint8: "u8",
    dtypes.int32: "s32",
}


@dataclass(frozen=True)
class Family:
    """A way to multiply tiles. Each has its own file in `lower/mma`."""

    name: str
    from_shared: str  # The operands that it takes only from shared memory.
    least_warps: int = 1
    most_warps: int = 32
    spare_registers: int = 64  # Beside the live tiles: for addresses, and fragments of A and B.
    # Whether it reads shared memory as TMA does, so that ordinary writes need a proxy fence first.
    async_proxy: bool = False  # Such products also run beside the warps' other work.


FMA = Family("fma", from_shared="ab")
MMA_SYNC = Family("mma.sync", from_shared="")
WGMMA = Family("wgmma", "b", least_warps=4, most_warps=8, spare_registers=40, async_proxy=True)
TCGEN05 = Family("tcgen05", "b", least_warps=4, most_warps=8, spare_registers=32, async_proxy=True)


@dataclass(frozen=True)
class Scaling:
    kind: str
    scale_type: str
    count: int  # The scales of a row in one instruction.


@dataclass(frozen=True)
class Atom:
    feature: str
    shape: str
    inputs: tuple[str, ...]
    depth: int  # Its extent along K.
    a: str
    b: str
    c: str = "n1 n2 m0 m1 m2 / n0 m3"
    family: Family = MMA_SYNC
    scaling: Scaling | None = None
    # The lanes that supply the scales of A and of B to an `mma.sync`.
    of_a: str = "m3 - m0 m1 m2 /"
    of_b: str = "- - n0 n1 n2 /"

    @property
    def rows(self) -> int:
        return 2 << max(int(name[1:]) for name in self.c.split() if name[0] == "m")


A8, A16, A32 = "k2 k3 m0 m1 m2 / k0 k1 m3 k4", "k1 k2 m0 m1 m2 / k0 m3 k3", "k0 k1 m0 m1 m2 / m3 k2"
B8, B16, B32 = "k2 k3 n0 n1 n2 / k0 k1 k4", "k1 k2 n0 n1 n2 / k0 k3", "k0 k1 n0 n1 n2 / k2"
C8X8 = "n1 n2 m0 m1 m2 / n0"
C64 = "n1 n2 m0 m1 m2 m4 m5 / n0 m3"  # The four warps of a group are bits m4 and m5.
# These are how a warp reads tensor memory. It reaches 32 rows, and takes 16 with each instruction.
C128 = "n1 n2 m0 m1 m2 m5 m6 / n0 m3"
VOLTA = "m0 m1 m3 - m2 / k0 k1", "n0 n1 - n3 n2 / k0 k1", "m0 n1 m3 n3 m2 / n0 m1 n2"
HALVES, BYTES, FLOAT8 = ("f16", "bf16"), ("s8", "u8"), ("e4m3", "e5m2")


def with_a_row_for_each_thread(atom: Atom) -> Atom:
    """A `tcgen05` of 128 rows, whose warps take all 32 of their lanes with each instruction."""
    depth = " ".join(f"k{i}" for i in range(log2(atom.depth)))
    return replace(atom, a=f"m0 m1 m2 m3 m4 / {depth}", c="m0 m1 m2 m3 m4 m5 m6 / n0 n1 n2")


# Best first.
ATOMS = (
    *(
        Atom(feature, f"m{rows}nNk{depth}", inputs, depth, a, "", c, TCGEN05)
        for rows, c in ((128, C128), (64, C64))
        for feature, inputs, depth, a in (
            ("tcgen05", HALVES, 16, A16),
            ("tcgen05", ("tf32",), 8, A32),
            ("tcgen05", FLOAT8, 32, A8),
            ("tcgen05 int8", ("s8",), 32, A8),
        )
    ),
    Atom("wgmma", "m64nNk16", HALVES, 16, A16, "", C64, WGMMA),
    Atom("wgmma", "m64nNk8", ("tf32",), 8, A32, "", C64, WGMMA),
    Atom("wgmma", "m64nNk32", BYTES + FLOAT8, 32, A8, "", C64, WGMMA),
    Atom("mma", "m16n8k16", HALVES, 16, A16, B16),
    Atom("mma", "m16n8k8", ("tf32",), 8, A32, B32),
    Atom("mma", "m16n8k32", BYTES, 32, A8, B8),
    Atom("mma float8", "m16n8k32", FLOAT8, 32, A8, B8),
    Atom("mma m16n8k8", "m16n8k8", ("f16",), 8, "k1 k2 m0 m1 m2 / k0 m3", "k1 k2 n0 n1 n2 / k0"),
    Atom(
        "mma m8n8k16",
        "m8n8k16",
        BYTES,
        16,
        "k2 k3 m0 m1 m2 / k0 k1",
        "k2 k3 n0 n1 n2 / k0 k1",
        C8X8,
    ),
    Atom("mma", "m8n8k4", ("f64",), 4, "k0 k1 m0 m1 m2 /", "k0 k1 n0 n1 n2 /", C8X8),
    # Volta runs four of these side by side; here they make up 16 rows and 16 columns.
    Atom("mma m8n8k4", "m8n8k4", ("f16",), 4, *VOLTA),
)
# A "u8" here is two 4-bit floats, so every instruction takes 32 bytes along K.
SCALE_BLOCK = 32
SCALED_ATOMS = tuple(
    Atom(feature, shape, inputs, SCALE_BLOCK, A8, b, c, family, scaling)
    for inputs, depth, scaling in (
        (FLOAT8, 32, Scaling("mxf8f6f4", "ue8m0", 1)),
        (("u8",), 64, Scaling("mxf4", "ue8m0", 2)),
        (("u8",), 64, Scaling("mxf4nvf4", "ue4m3", 4)),
    )
    for feature, shape, b, c, family in (
        ("tcgen05 scaled", f"m128nNk{depth}", "", C128, TCGEN05),
        ("scaled mma", f"m16n8k{depth}", B8, Atom.c, MMA_SYNC),
    )
)
SCALE_TYPES = {dtypes.float8_e8m0fnu: "ue8m0", dtypes.float8_e4m3fn: "ue4m3"}
WARPGROUP_ROWS, WARPGROUP_COLUMNS = 64, 256


class Product:
    """Names the bits of one `mma`: "m3" is bit 3 of the row, and "z0" bit 0 of the batch."""

    AXES = {"a": "zmk", "b": "zkn", "c": "zmn", "of_a": "zmk", "of_b": "zkn"}  # noqa: RUF012

    def __init__(self, op: Op) -> None:
        self.bits: dict[str, dict[str, int]] = {}
        for (operand, letters), value in zip(
            self.AXES.items(), [*op.operands[:3], *op.rest], strict=False
        ):
            shape = (1, *value.shape)[-3:]
            self.bits[operand] = {
                f"{letter}{i}": bit
                for axis, letter in enumerate(letters)
                for i, bit in enumerate(axis_bits(shape, axis))
            }
        *_, self.m, self.n = op["acc"].shape
        self.k = op["a"].shape[-1]
        self.shapes = {name: x.shape for name, x in zip("abc", op.operands, strict=False)}
        batch = (1, *op["acc"].shape)[-3]
        self._extents = op.attrs["extents"] or (batch, self.m, self.n, self.k)

    def covered(self, atom: Atom | None) -> dict[str, int]:
        """The extents that whole instructions cover, by their letters. The rest is padding."""
        z, m, n, k = self._extents
        if atom:
            m, n = rounded_up(m, max(atom.rows, FREE_UNIT)), rounded_up(n, FREE_UNIT)
        return {"z": z, "m": m, "n": n, "k": k}

    def extents(self, atom: Atom | None, operand: str) -> tuple[int, ...]:
        covered = self.covered(atom)
        return tuple(covered[x] for x in self.AXES[operand])[-len(self.shapes[operand]) :]

    def trim(self, atom: Atom | None, operand: str) -> Trim:
        return Trim.of(self.shapes[operand], self.extents(atom, operand))

    def steps(self, atom: Atom) -> int:
        """The instructions along K."""
        return self.covered(atom)["k"] // atom.depth

    def named(self, operand: str, names: str) -> tuple[int, ...]:
        return tuple(self.bits[operand].get(name, 0) for name in names.split())

    def along(self, operand: str, letter: str) -> tuple[int, ...]:
        return tuple(bit for name, bit in self.bits[operand].items() if name[0] == letter)

    def carry(self, source: str, target: str) -> Layout:
        """From the bits of one operand to the same bits of another, or 0."""
        names = {bit: name for name, bit in self.bits[source].items()}
        return Layout(tuple(self.bits[target].get(names[bit], 0) for bit in sorted(names)))

    def register_bits(self, atom: Atom, operand: str) -> tuple[int, ...]:
        return self.named(operand, getattr(atom, operand).split("/")[1])

    def operand_layout(self, atom: Atom | None, operand: str, accumulator: Layout) -> Layout:
        """The layout of "a" or "b" that goes with an accumulator's."""
        carried = accumulator.then(self.carry("c", operand))
        if atom is None:
            return carried
        lanes = self.named(operand, getattr(atom, operand).split("/")[0])
        return Layout((*lanes, *carried.columns[LANE_BITS:]))

    def accumulator_layout(
        self, atom: Atom | None, threads: int, whole_rows: bool, whole_columns: bool = False
    ) -> Layout:
        """With `whole_rows`, each row stays in one warp if there are rows enough; else likewise."""
        if atom is None:
            return self._scalar_layout(threads)
        chosen = list(self.named("c", atom.c.split("/")[0]))
        whole_rows |= len(chosen) > LANE_BITS  # A warpgroup reads all of its B, whatever its rows.
        taken = {*chosen, *self.register_bits(atom, "c")}
        batch, rows, columns = ([b for b in self.along("c", x) if b not in taken] for x in "zmn")
        cut = self.trim(atom, "c").cut
        while len(chosen) < log2(threads):
            # Near-square warp tiles read the least from shared memory. A row bit is 16 rows, and
            # a column bit 8 columns.
            by_rows = whole_rows or (len(rows) + 1 >= len(columns) and not whole_columns)
            axes = (batch, rows, columns) if by_rows else (batch, columns, rows)
            options = [(axis, bit) for axis in axes for bit in reversed(axis) if not bit & cut]
            # With a cut bit, some warps have less to do. Only `mma.sync` can be skipped so.
            uneven = [(axis, bit) for axis in axes for bit in axis if bit & cut]
            if atom.family is MMA_SYNC:
                options += uneven
                options.sort(key=lambda option: whole_rows and option[0] is columns)
            if not options:
                break
            axis, bit = options[0]
            axis.remove(bit)
            chosen.append(bit)
        return thread_layout(chosen, threads)

    def _scalar_layout(self, threads: int) -> Layout:
        """For FMA: each thread takes a near-square patch, with up to four adjacent columns."""
        batch, rows, columns = (list(self.along("c", letter)) for letter in "zmn")
        held = len(batch) + len(rows) + len(columns) - log2(threads)
        held_columns = min(len(columns), max((held + 1) // 2, held - len(rows), 0))
        held_rows = min(len(rows), max(held - held_columns, 0))
        low = min(held_columns, 2)
        columns = columns[low : len(columns) - held_columns + low]
        rows = rows[: len(rows) - held_rows]
        return thread_layout([*columns[:3], *rows, *columns[3:], *batch], threads)
