"""The strides that each node has, or would have if it were stored.

Inputs and outputs come with theirs. Any other node keeps the order of axes that its operands have,
so that the kernel which stores it reads and writes along the same axis.
"""

from collections.abc import Mapping, Sequence

from tilec.graph.model.index import Atom, Digit, Index, Variable, offset, variables_of
from tilec.graph.model.nodes import Node, Shape
from tilec.graph.model.sizes import typical
from tilec.runtime.refs import dense_strides

# Attention's result is next read as (batch, rows, heads * features).
_BY_HEAD = "attention", "query gradient", "key gradient", "values"
_ORDERS = {"product": (0, 1, 2), **dict.fromkeys(_BY_HEAD, (0, 2, 1, 3))}


def order_of(shape: Shape, steps: Sequence[int]) -> list[int]:
    """The axes from the slowest to the fastest. One that moves no address keeps its place."""
    moving = [axis for axis, n in enumerate(shape) if n > 1 and steps[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -typical(steps[axis])))
    return [next(ranked) if axis in moving else axis for axis in range(len(shape))]


class Layouts:
    def __init__(self, nodes: Sequence[Node], fixed: Mapping[Node, Shape]) -> None:
        self._fixed = fixed
        # For each axis, about how far a step along it moves in the memory behind the node.
        self.steps: dict[Node, Shape] = {}
        for node in nodes:
            steps = fixed[node] if node in fixed else self._derive(node)
            self.steps[node] = tuple(map(typical, steps))

    def order(self, node: Node) -> list[int]:
        return order_of(node.shape, self.steps[node])

    def strides(self, node: Node) -> Shape:
        return self._fixed.get(node) or dense_strides(node.shape, self.order(node))

    def _derive(self, node: Node) -> Shape:
        if node.kind in ("full", "iota", "random", "tile") or not node.size:
            return (0,) * node.ndim
        if node.kind in (*_ORDERS, "lookup", "scan", "sort", "result"):
            return dense_strides(node.shape, _ORDERS.get(node.kind) or _ORDERS.get(node.label))
        if node.kind == "view":
            address = offset(node.attrs["mapping"].position, self.steps[node.operands[0]])
            return tuple(step_along(address, Variable(f"i{a}", 0)) for a in range(node.ndim))
        operands = node.operands[:1] if node.kind == "scatter" else node.operands
        steps = max(
            (self.steps[x] for x in operands),
            key=lambda steps: sum(n > 1 and s > 0 for n, s in zip(node.shape, steps, strict=True)),
        )
        dense = dense_strides(node.shape, order_of(node.shape, steps))
        return tuple(stride if step > 0 else 0 for stride, step in zip(dense, steps, strict=True))


def step_along(address: Index, variable: Atom) -> int:
    """How far `address` usually moves when `variable` grows by one."""

    def slope(atom: Atom) -> int:
        if isinstance(atom, Digit):
            return (
                step_along(atom.of, variable) // typical(atom.place) % typical(atom.base or 2**62)
            )
        return int(atom == variable)

    steps = [abs(typical(k)) * slope(atom) for atom, k in address.terms.items()]
    moves = [
        abs(typical(k)) for atom, k in address.terms.items() if variable in {*variables_of([atom])}
    ]
    return sum(steps) or min(moves, default=0)
