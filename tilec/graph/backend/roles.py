"""Gives each node of an FX graph one of three roles.

A *lowered* one belongs to a segment. A *free* one is a view or arithmetic on sizes, which costs
nothing, so whoever needs it makes it again: a segment as index arithmetic, and torch as a view with
the aliasing that torch expects. The rest run in *torch*.
"""

import operator
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves

from tilec.graph.backend.calls import LOWERINGS, Declined, dtype_for, has_gaps, hint
from tilec.graph.backend.evaluation import evaluate
from tilec.graph.backend.traced import UPDATE, function_of, name_of, viewed
from tilec.graph.model.nodes import Node, Nodes
from tilec.ir import dtypes
from tilec.runtime.libraries import is_strided
from tilec.torch.operators import NAMESPACE

Role = Literal["lowered", "free", "torch"]
_SIZES = torch.SymInt | torch.SymFloat | torch.SymBool | int | float


class Roles:
    def __init__(self, graph: Any, deterministic: bool, fuses: bool) -> None:
        self.deterministic = deterministic
        self.has_races = False  # Whether an op's kernel would depend on the order of its warps.
        devices = [x.device for fx_node in graph.nodes for x in _tensors(fx_node)]
        self.device = next((x for x in devices if x.type == "cuda"), torch.device("cpu"))
        self.declined: dict[str, Any] = {}  # What has no lowering, and where it was first met.
        self.of: dict[Any, Role] = {}
        self.updates = _last_updates(graph) if fuses else set()
        for fx_node in graph.nodes:
            self.of[fx_node] = self._role(fx_node)
        self._keep_gaps()

    def _role(self, fx_node: Any) -> Role:
        target, name = fx_node.target, name_of(fx_node.target)
        if function_of(fx_node):
            return "free"
        if getattr(target, "namespace", "") == NAMESPACE:  # It launches tilec's kernels itself.
            return "torch"
        if fx_node.op != "call_function" or name.startswith(("_assert", "sym_constrain")):
            return "torch"
        if target is UPDATE:  # Whatever else, torch can copy.
            is_ours = fx_node in self.updates and _is_plain_copy(fx_node, self.device)
            return "lowered" if is_ours else "torch"
        if target is operator.getitem:
            return self.of[fx_node.args[0]]
        if isinstance(fx_node.meta.get("val"), _SIZES) and (not name or name.startswith("sym_")):
            return "free" if name in ("", "sym_size", "sym_numel") else "torch"
        devices = [x.device for x in _tensors(fx_node)]
        if self.device.type == "cuda" and {x.type for x in devices} == {"cpu"}:
            return "torch"  # Work on the host, in a model that is on a GPU.
        try:
            if devices and self.device not in devices:
                raise Declined(f"on {devices[0]}")
            nodes = _try_lowering(fx_node)
        except Declined as reason:
            if not getattr(target, "is_view", False):
                self.declined.setdefault(
                    f"{getattr(target, 'wrapped', target)} {reason}".strip(), fx_node
                )
            return "torch"
        if any(map(_depends_on_order, nodes)):
            self.has_races = True
            if self.deterministic:  # torch sorts the positions first.
                return "torch"
        return "free" if getattr(target, "is_view", False) else "lowered"

    def _keep_gaps(self) -> None:
        """Leave to torch a result with gaps whose memory it may address, as `as_strided` does.

        Such a result is a copy of a view with a part overwritten, or comes from `empty_strided`.
        """
        addressed: set[Any] = set()
        for fx_node in reversed(self.of):
            example, is_call = fx_node.meta.get("val"), fx_node.op == "call_function"
            if fx_node in addressed and self.of[fx_node] == "lowered":
                is_whole = isinstance(example, torch.Tensor) and name_of(fx_node.target)
                if is_whole and has_gaps(example):
                    self.of[fx_node] = "torch"
            role = self.of[fx_node]
            if (role == "torch" and is_call) or (role == "free" and fx_node in addressed):
                addressed.update(fx_node.all_input_nodes)


def _tensors(fx_node: Any) -> list[Any]:
    return [x for x in tree_leaves(fx_node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _last_updates(graph: Any) -> set[Any]:
    """The writes to inputs after which the graph uses neither the input nor a view of it."""
    found, needed = set(), set[Any]()
    for fx_node in reversed(graph.nodes):
        if fx_node.target is UPDATE:
            given = fx_node.args[0]
            is_read = any(user.op != "output" for user in fx_node.users)
            if given.op == "placeholder" and given not in needed and not is_read:
                found.add(fx_node)
        if fx_node.op == "call_function" and fx_node not in found and viewed(fx_node) is fx_node:
            needed.update(map(viewed, fx_node.all_input_nodes))
    return found


def _is_plain_copy(fx_node: Any, device: Any) -> bool:
    given, source = (x.meta["val"] for x in fx_node.args[:2])
    try:
        dtype_for(given.dtype)
    except Declined:
        return False
    is_alike = (given.device, given.dtype) == (source.device, source.dtype)
    if viewed(fx_node.args[1]).op == "placeholder":  # There is nothing to fuse it with.
        return False
    return is_alike and given.device == device and is_strided(given) and is_strided(source)


def _depends_on_order(node: Node) -> bool:
    """Where positions repeat, float sums round by their order, and the last write wins."""
    if node.kind != "scatter" or node.attrs["unique"]:
        return False
    return node.dtype.is_float if node.attrs["accumulate"] else node.operands[1].kind != "full"


def _try_lowering(fx_node: Any) -> list[Node]:
    """Lower one op by itself, for the sizes at hand, and hold its result to torch's shapes."""
    owner = Nodes()

    def stand_in(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return hint(example)
        if not is_strided(example):
            raise Declined("with a sparse or nested tensor")
        shape = list(map(hint, example.shape))
        return owner.add("input", "input", (), shape, dtype_for(example.dtype))

    if name_of(fx_node.target) not in LOWERINGS:
        raise Declined
    if fx_node.kwargs.get("pin_memory"):
        raise Declined("in pinned memory")
    wanted = [stand_in(x).shape for x in _tensors(fx_node)]
    seed = owner.add("input", "input", (), (), dtypes.int64)
    result = evaluate(
        owner, fx_node, lambda x: function_of(x) or stand_in(x.meta.get("val")), lambda: seed
    )
    pairs = zip(tree_leaves(result), tree_leaves(fx_node.meta["val"]), strict=True)
    if [x.shape for x, y in pairs if isinstance(x, Node) and y is not None] != wanted:
        raise Declined("with these shapes")
    return owner.all
