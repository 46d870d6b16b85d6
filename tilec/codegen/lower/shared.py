"""Reads and writes tiles in shared memory, with the instruction that their layouts allow."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tilec.codegen.layout.linear import Layout, span
from tilec.codegen.layout.shared import Transfer, plan_transfer
from tilec.codegen.lower.values import Fragment, SharedTile
from tilec.codegen.target import Target
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.codegen.thread.integers import Emitter
from tilec.ir.bits import bits_of, log2


def apply(layout: Layout, number: Reg) -> Reg:
    """Evaluate a layout at run time. Bits that move by the same distance move together."""
    masks: defaultdict[int, int] = defaultdict(int)
    for i, column in enumerate(layout.columns):
        if number.low < 0 or 1 << i <= number.high:
            for bit in bits_of(column):
                masks[log2(bit) - i] |= 1 << i
    result = number & 0
    for distance, mask in sorted(masks.items()):
        part = (
            number
            if number.low >= 0 and mask + 1 == 1 << number.high.bit_length()
            else number & mask
        )
        result ^= part << distance if distance >= 0 else part >> -distance
    return result


class Threads:
    """The threads of one role, and their accesses to shared memory."""

    def __init__(self, f: Emitter, target: Target, thread: Reg, count: int) -> None:
        self.f, self.target, self.thread, self.count = f, target, thread, count
        self.everyone = Layout((0,) * log2(count))  # The layout of a scalar.
        self.read_by_lanes: set[Hashable] = set()  # The owners of the tiles that `read` has seen.

    def is_first_copy(self, layout: Layout) -> Reg:
        return self.f.compare("eq", self.thread & layout.copies, 0)

    def addresses(
        self,
        tile: SharedTile,
        layout: Layout,
        keys: Sequence[int],
        moved: tuple[Reg, int] | None = None,
    ) -> list[tuple[Reg, int]]:
        """A register and an immediate for each key. `moved` is a further offset and its mask.

        A key's offset is combined by XOR only in the bits that the thread's may have too.
        """
        own = layout.then(tile.layout)
        start, mask = apply(own, self.thread), own.mask
        if moved:
            start, mask = start ^ moved[0], mask | moved[1]
        fixed = [self.f.address_of(tile.buffer)]
        if tile.slot is not None:
            fixed.append(tile.slot * tile.slot_unit)
        offsets = map(tile.layout, keys)
        return [
            (self.f.total([*fixed, start ^ x & mask]), tile.offset + (x & ~mask)) for x in offsets
        ]

    def _transfer(
        self, tile: SharedTile, layout: Layout, bits: Sequence[int], matrix: str
    ) -> Transfer:
        # Rows of a stored matrix must be distinct, and a matrix store takes no predicate.
        allowed = self.target.has(matrix) and (matrix == "ldmatrix" or not layout.copies)
        move = plan_transfer(layout, tile.layout, packing.size_of(tile.type), bits, allowed)
        if move.form != "vector":
            self.target.use(matrix)
        return move

    def read(
        self,
        tile: SharedTile,
        layout: Layout,
        bits: Sequence[int] | None = None,
        start: int = 0,
        moved: tuple[Reg, int] | None = None,
    ) -> dict[int, Reg]:
        """Read `start` plus each combination of `bits`: by default, all of a thread's elements.

        The earlier of `bits` are the likelier to share an instruction, and a register.
        """
        bits = bits_of(layout.register_mask(tile.size)) if bits is None else bits
        move = self._transfer(tile, layout, bits, "ldmatrix")
        keys = [start | key for key in span(tuple(bit for bit in bits if bit not in move.bits))]
        inner = span(move.bits)
        types = _word_types(move, tile.type)
        name = _instruction(move, "ld", tile.type, len(types))
        operands = packing.operand_list(0, len(types), move.form != "vector")
        self.f.touch(tile.buffer, writes=False, owner=tile.owner)
        self.read_by_lanes.add(tile.owner)
        found: dict[int, Reg] = {}
        for key, (address, offset) in zip(
            keys, self.addresses(tile, move.addresses, keys, moved), strict=True
        ):
            code = f"{name} {operands}, [${len(types)}+{offset}];"
            words = self.f.asm(code, address, gives=types, kind="read")
            elements = packing.unpack(words, tile.type, len(inner))
            found.update(zip((key | x for x in inner), elements, strict=True))
        return found

    def write(self, tile: SharedTile, x: Fragment, fixed: int = 0, start: int = 0) -> None:
        """Write the elements whose `fixed` register bits equal `start`. Copies are written once."""
        bits = bits_of(x.layout.register_mask(x.size) & ~fixed)
        move = self._transfer(tile, x.layout, bits, "stmatrix")
        keys = [start | key for key in span(tuple(bit for bit in bits if bit not in move.bits))]
        count = len(_word_types(move, tile.type))
        name = _instruction(move, "st", tile.type, count)
        operands = packing.operand_list(1, count, move.form != "vector")
        self.f.touch(tile.buffer, writes=True, owner=tile.owner)
        for key, (address, offset) in zip(
            keys, self.addresses(tile, move.addresses, keys), strict=True
        ):
            words = packing.pack([x.regs[key | inner] for inner in span(move.bits)])
            if move.form != "vector":
                words = list(map(packing.as_integer, words))
            code = f"{name} [$0+{offset}], {operands};"
            self.f.asm(code, address, *words, when=self.is_first_copy(x.layout))


def _word_types(move: Transfer, type: str) -> list[str]:
    types = packing.word_types(type, 1 << len(move.bits))
    return types if move.form == "vector" else ["i32"] * len(types)


def _instruction(move: Transfer, verb: str, type: str, words: int) -> str:
    if move.form == "vector":
        return f"{verb}.shared{packing.access_suffix(type, 1 << len(move.bits))}"
    transposed = ".trans" * (move.form == "transposed matrix")
    return f"{verb}matrix.sync.aligned.m8n8.x{words}{transposed}.shared.b16"
