"""The path that a computing warp usually takes through machine code, as a tree of loops.

A cubin does not say which way a branch goes. The usual path is taken to be the one that does the
most work on memory and the tensor cores, in the fewest instructions. That passes by early exits,
slow paths, retried waits, the narrow form of an access, and the code of a warp that only copies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilec.ir.analysis.flow import reachable
from tilec.speed.sass import Instruction, Program

COPIES = ("UTMALDG", "UBLKCP", "LDGSTS")  # From global memory to shared.
GLOBAL_STORES = ("STG", "ST", "RED", "REDG", "ATOMG", "ATOM")
TMA_STORES = ("UTMASTG", "UTMAREDG")
TENSOR_MEMORY = ("LDTM", "STTM")
SLIGHT_LOOP = 32  # Instructions.
_ACCESSES = ("LDG", "LD", "LDS", "LDSM", "STS", "STSM", "LDGSTS", *GLOBAL_STORES)


@dataclass(eq=False)
class Loop:
    path: list[Instruction | Loop]
    # The same, but passing by every store that it can. One loop may do the work of two, and store
    # a result only now and then.
    without_stores: list[Instruction | Loop]

    @property
    def code(self) -> list[Instruction]:
        return [x for x in self.path if isinstance(x, Instruction)]

    @property
    def inner(self) -> list[Loop]:
        return [x for x in self.path if isinstance(x, Loop)]

    def nest(self) -> Iterator[Loop]:
        """Itself and all the loops in it, each before those that it holds."""
        yield self
        for loop in self.inner:
            yield from loop.nest()


def _worth(x: Instruction) -> float:
    if x.is_issued:
        return 300
    if x.product or x.name in TENSOR_MEMORY:
        return 1e6
    if x.op.startswith("USETMAXREG.DEALLOC"):  # What follows is a copying warp's.
        return -1e5
    if x.name in _ACCESSES:
        return 4 * x.bits
    if x.name in ("BAR", "SHFL", "MUFU"):
        return 20
    if x.name == "CALL" and not x.labels:
        return -100
    return 300 if x.name in (*COPIES, *TMA_STORES) else -1


def _issuers_worth(x: Instruction) -> float:
    return 1e9 if x.is_issued else -1e4 if x.name in TENSOR_MEMORY else -1


def _only_serves(loop: Loop) -> bool:
    """Whether it is a producer's, which fills stages, or that of a warp that issues products."""
    code = [x for inner in loop.nest() for x in inner.code]
    if any(
        x.name in ("LDS", "LDSM", *TENSOR_MEMORY) or (x.product and not x.is_issued) for x in code
    ):
        return False
    copies, issues = any(x.name in COPIES for x in code), any(x.is_issued for x in code)
    return copies != issues and any("PHASE" in x.op for x in code)


def _flattened(path: list[Instruction | Loop]) -> list[Instruction | Loop]:
    """Beside products, a loop of a few instructions fills or copies one tile, and counts once."""
    if not any(isinstance(x, Instruction) and x.product for x in path):
        return path

    def is_slight(loop: Loop) -> bool:
        return len(loop.path) <= SLIGHT_LOOP and not (
            loop.inner or any(x.product for x in loop.code)
        )

    return [y for x in path for y in (x.path if isinstance(x, Loop) and is_slight(x) else [x])]


def _worth_without_stores(x: Instruction) -> float:
    return -1e4 if x.name in (*GLOBAL_STORES, *TMA_STORES) else _worth(x)


class Paths:
    """`usual` is the whole kernel, as a loop of one trip. It passes by the loops in `aside`.

    With `of_issuer`, it is the path of the warp that issues `tcgen05.mma`.
    """

    def __init__(self, program: Program, *, of_issuer: bool = False) -> None:
        self.program, self.of_issuer = program, of_issuer
        judge = _issuers_worth if of_issuer else _worth
        self.order, back_edges = self._search()
        self.bodies = self._natural_loops(back_edges)
        self.loops: dict[int, tuple[float, Loop]] = {}
        for head in sorted(self.bodies, key=lambda head: len(self.bodies[head])):
            worth, path = self._best(head, judge)
            lean = path if of_issuer else self._best(head, _worth_without_stores)[1]
            self.loops[head] = worth, Loop(_flattened(path), _flattened(lean))
        path = self._best(None, judge)[1]
        if not of_issuer and not any(isinstance(x, Loop) or _worth(x) > 20 for x in path):
            # Even the warps that compute give registers up, and this is the path of idle ones.
            path = self._best(None, lambda x: max(_worth(x), -100))[1]
        self.usual = Loop(path, path)
        on_path = set(self.usual.nest())
        taken = {id(x) for loop in on_path for x in loop.code}
        others = (loop for _, loop in self.loops.values() if loop not in on_path)
        self.aside = [loop for loop in others if taken.isdisjoint(map(id, loop.code))]

    def _search(self) -> tuple[list[int], list[tuple[int, int]]]:
        """The instructions, each after all that it leads to; and the jumps that close a cycle."""
        order, back_edges, is_open = [], [], {0: True}
        stack = [(0, iter(self.program.successors[0]))]
        while stack:
            i, pending = stack[-1]
            if (j := next(pending, None)) is None:
                is_open[i] = False
                order.append(stack.pop()[0])
            elif j not in is_open:
                is_open[j] = True
                stack.append((j, iter(self.program.successors[j])))
            elif is_open[j]:
                back_edges.append((i, j))
        return order, back_edges

    def _natural_loops(self, back_edges: list[tuple[int, int]]) -> dict[int, set[int]]:
        before = defaultdict(list)
        for i in self.order:
            for j in self.program.successors[i]:
                before[j].append(i)
        bodies: dict[int, set[int]] = {}
        for end, head in back_edges:
            leading = reachable([end], before | {head: []})
            body = self.program.reach([head], leading | {head})
            if not self.program.spins(body):
                bodies[head] = bodies.get(head, set()) | body
        return bodies

    def _worth_of(self, own: float, loop: Loop) -> float:
        if self.of_issuer:
            return max(own, 0) + 100
        if any(x.name in TENSOR_MEMORY for x in loop.code) and not loop.inner:
            return 1e8 + len(loop.code)  # Of several sets of warps, the slowest sets the pace.
        return -1e5 if _only_serves(loop) else max(own, 0) + 100

    def _best(
        self, head: int | None, worth: Callable[[Instruction], float]
    ) -> tuple[float, list[Instruction | Loop]]:
        """The best path once round a loop, or through the kernel. An inner loop is one step."""
        code, successors = self.program.code, self.program.successors
        body = set(self.order) if head is None else self.bodies[head]
        best: dict[int, tuple[float, int | None]] = {}
        for i in (i for i in self.order if i in body):
            if i != head and i in self.loops:
                inside = self.bodies[i]
                after = {j for k in inside for j in successors[k]} - inside
                own = self._worth_of(*self.loops[i])
                exits = any(code[k].name == "EXIT" for k in inside)
            else:
                after, own, exits = set(successors[i]), worth(code[i]), code[i].name == "EXIT"
            ways: list[tuple[float, int | None]] = [(best[j][0], j) for j in after if j in best]
            if (exits or not after) if head is None else head in after:
                ways.append((0, None))
            if ways:
                rest, following = max(ways, key=lambda way: way[0])
                best[i] = own + rest, following
        path: list[Instruction | Loop] = []
        at = start = head or 0
        while at in best:
            path.append(self.loops[at][1] if at != head and at in self.loops else code[at])
            if (following := best[at][1]) is None:
                break
            at = following
        return best.get(start, (0, None))[0], path
