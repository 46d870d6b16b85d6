"""Cuts products along K where their operands would leave shared memory too few stages, or none.

    acc = mma(load(a), load(b), acc)    becomes    acc = mma(load(a0), load(b0), acc)
                                                   acc = mma(load(a1), load(b1), acc)

The pieces take turns in one pipeline. All else that runs along K is cut with them, such as an
operand that an earlier product has computed, so no element moves.
"""

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import VIEWS, bytes_of
from tilec.codegen.program import Options
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.passes.cutting import Cutter
from tilec.ir.passes.dimensions import Dimension, Dimensions

MOST_PIECES = 16  # For all the cuts together. Each is a copy of the code.
LEAST_DEPTH_BYTES = 32  # What one instruction takes along K.
LONGEST_WAIT = 32  # The most ops in a row that are put off.


def cut_operands(kernel: Kernel, options: Options, most_bytes: int) -> Kernel:
    """Leave no product more than `most_bytes` of operands to bring in, as far as cuts can."""
    allowed = MOST_PIECES
    while any(op.kind is ops.mma and _operand_bytes(op) > most_bytes for op in kernel.body.walk()):
        info, dimensions = KernelInfo(kernel, options), Dimensions(kernel)
        for op in info.products:
            depth, k = dimensions.joined_by(op), op["a"].shape[-1] * op["a"].dtype.itemsize
            least = -(-_brought_in(info, op) // most_bytes)
            most = 1 if depth is None or least == 1 else dimensions.most_pieces[depth]
            counts = (n for n in range(max(least, 2), allowed + 1) if most % n == 0)
            count = next((n for n in counts if k % (n * LEAST_DEPTH_BYTES) == 0), None)
            if depth is not None and count:
                kernel = _InTurn(info, dimensions, depth, count).run(kernel)
                allowed //= count
                break
        else:
            break
    return kernel


def _operand_bytes(op: Op) -> int:
    return bytes_of(op["a"]) + bytes_of(op["b"])


def _brought_in(info: KernelInfo, product: Op) -> int:
    """The bytes that are loaded for this product alone, each time that it runs."""
    makers = {x.producer for name in "ab" for x in info.feeding(product[name])}
    loads = (op for op in makers if op and op.kind in (ops.load, ops.gather))
    beside = (op for op in loads if info.flow.block_of[op] is info.flow.block_of[product])
    return max(sum(bytes_of(op.result) for op in beside if len(info.real_users(op.result)) == 1), 1)


class _InTurn(Cutter):
    def __init__(
        self, info: KernelInfo, dimensions: Dimensions, depth: Dimension, count: int
    ) -> None:
        super().__init__(dimensions, {depth: count}, held=count)
        self.info = info
        self.waits: dict[Value, int] = {}  # For each tile that is put off, how many ops it takes.

    def position(self, dimension: Dimension, number: int) -> Value:
        return build.full(number)

    def cut(self, op: Op) -> None:
        """A piece of an operand is loaded only when its product comes."""
        info, wait = self.info, 1 + max(self.waits.get(x, 0) for x in op.operands)
        is_load = op.kind in (ops.load, ops.gather) and info.reads_fixed_memory(op)
        may_move = (is_load and not info.has_order) or op.kind.elementwise or op.kind in VIEWS
        users = (user for x in op.results for user in info.flow.users[x])
        is_local = all(info.flow.block_of[user] is info.flow.block_of[op] for user in users)
        if may_move and is_local and wait <= LONGEST_WAIT:
            self.waits[op.result] = wait
        else:
            super().cut(op)

    def join(self, op: Op, dimension: Dimension) -> list[Value]:
        if op.kind is not ops.mma:
            return super().join(op, dimension)
        acc, signature = self[op["acc"]], self.dimensions.signature(op)
        total = build.cast(acc, dtypes.float32) if acc.dtype is dtypes.float16 else acc
        for i in range(self.held):
            pairs = zip(op.operands, signature, strict=False)
            a, b, _, *scales = (self.piece(x, axes, i) for x, axes in pairs)
            total = ops.mma(a, b, total, *scales, **op.attrs)
        return [build.cast(total, acc.dtype)]
