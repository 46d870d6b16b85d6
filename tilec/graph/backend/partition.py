"""Cuts an FX graph into segments, round the ops that stay in torch.

Each node has one of three roles. A *lowered* one belongs to a segment. A *free* one is a view or
arithmetic on sizes, which costs nothing, so whoever needs it makes it again: a segment as index
arithmetic, and torch as a view with the aliasing that torch expects. The rest run in *torch*.
"""

import operator
import warnings
from collections import defaultdict
from typing import Any, Literal

import torch
from torch.fx import Graph, GraphModule
from torch.utils._pytree import tree_leaves

from tilec.graph.backend.calls import LOWERINGS, Declined, dtype_for, hint, name_of, users_line
from tilec.graph.backend.segment import Options, Segment, evaluate
from tilec.graph.generator import CudaKernelGenerator
from tilec.graph.model.nodes import Node, Nodes
from tilec.ir import dtypes
from tilec.ir.errors import TileTypeError, TileUnsupportedFeatureError

Role = Literal["lowered", "free", "torch"]
_SIZES = torch.SymInt | torch.SymFloat | torch.SymBool | int | float


def _tensors(fx_node: Any) -> list[Any]:
    return [x for x in tree_leaves(fx_node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _try_lowering(fx_node: Any) -> None:
    """Lower one op by itself, for the sizes at hand, and hold its result to torch's shapes."""
    owner = Nodes()

    def stand_in(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return hint(example)
        if example.layout is not torch.strided or example.is_nested:
            raise Declined("with a sparse or nested tensor")
        return owner.add(
            "input", "input", (), list(map(hint, example.shape)), dtype_for(example.dtype)
        )

    if name_of(fx_node.target) not in LOWERINGS:
        raise Declined
    wanted = [stand_in(x).shape for x in _tensors(fx_node)]
    try:
        seed = owner.add("input", "input", (), (), dtypes.int64)
        result = evaluate(owner, fx_node, lambda x: stand_in(x.meta.get("val")), lambda: seed)
    except TileTypeError as error:
        raise Declined(f"({error.message})") from None
    except TypeError as error:  # An overload whose arguments the rule does not take.
        raise Declined(f"({error})") from None
    pairs = zip(tree_leaves(result), tree_leaves(fx_node.meta["val"]), strict=True)
    if [x.shape for x, y in pairs if isinstance(x, Node) and y is not None] != wanted:
        raise Declined("with these shapes")


class _Roles:
    def __init__(self, graph: Any) -> None:
        devices = [x.device for fx_node in graph.nodes for x in _tensors(fx_node)]
        self.device = next((x for x in devices if x.type == "cuda"), torch.device("cpu"))
        self.declined: dict[str, Any] = {}  # What has no lowering, and where it was first met.
        self.of: dict[Any, Role] = {}
        for fx_node in graph.nodes:
            self.of[fx_node] = self._role(fx_node)

    def _role(self, fx_node: Any) -> Role:
        target, name = fx_node.target, name_of(fx_node.target)
        if fx_node.op != "call_function" or name.startswith(("_assert", "sym_constrain")):
            return "torch"
        if target is operator.getitem:
            return self.of[fx_node.args[0]]
        if isinstance(fx_node.meta.get("val"), _SIZES) and (not name or name.startswith("sym_")):
            return "free" if name in ("", "sym_size", "sym_numel") else "torch"
        if self.device.type == "cuda" and {x.device.type for x in _tensors(fx_node)} == {"cpu"}:
            return "torch"  # Work on the host, in a model that is on a GPU.
        try:
            _try_lowering(fx_node)
        except Declined as reason:
            if not getattr(target, "is_view", False):
                self.declined.setdefault(f"{target} {reason}".strip(), fx_node)
            return "torch"
        return "free" if target.is_view else "lowered"

    def report(self, fallback: bool) -> None:
        places = {op: users_line(fx_node) for op, fx_node in self.declined.items()}
        if places and not fallback:
            raise TileUnsupportedFeatureError(
                f"tilec has no lowering for {', '.join(places)}",
                next(iter(places.values())),
                hint='without options={"fallback": False}, such ops run in torch',
            )
        if places:
            listed = ", ".join(op + f" at {loc}" * bool(loc) for op, loc in places.items())
            warnings.warn(
                f"tilec has no lowering for these ops, so they run in torch: {listed}", stacklevel=1
            )


class _Partition:
    """Stage n runs its ops in torch, in their first order, and then its segment."""

    def __init__(self, module: Any, options: Options) -> None:
        self.module, self.options, self.roles = module, options, _Roles(module.graph)
        self.number = {fx_node: i for i, fx_node in enumerate(module.graph.nodes)}
        self.stage: dict[Any, int] = {}
        self.exported: set[Any] = set()
        self.graph, self.copies = Graph(), dict[Any, Any]()
        self.generators: dict[Any, CudaKernelGenerator] = {}
        latest = {"torch": 0, "lowered": 0}
        for fx_node in module.graph.nodes:
            role = self.roles.of[fx_node]
            if role == "free":
                continue
            sources = self._sources([fx_node])[0]
            is_part = fx_node.target is operator.getitem
            waits = not is_part and (role == "torch" or not options.fuse)
            ready = [self.stage[x] + (waits and self.roles.of[x] == "lowered") for x in sources]
            if waits:
                latest[role] = max([latest[role] + (role == "lowered"), *ready])
            self.stage[fx_node] = max([latest[role] * waits, *ready])
            crossing = (
                x for x in sources if role == "torch" or self.stage[x] != self.stage[fx_node]
            )
            self.exported.update(crossing)

    def _sources(self, fx_nodes: list[Any]) -> tuple[set[Any], set[Any]]:
        """The nodes that these read, looking through free ones; and those free ones."""
        sources, free, pending = set[Any](), set[Any](), list(fx_nodes)
        while pending:
            for x in pending.pop().all_input_nodes:
                if self.roles.of[x] != "free":
                    sources.add(x)
                elif x not in free:
                    free.add(x)
                    pending.append(x)
        return sources, free

    def build(self) -> Any:
        stages: dict[tuple[int, bool], list[Any]] = defaultdict(list)
        for fx_node, stage in self.stage.items():
            is_last = fx_node.op == "output"
            stages[
                len(self.number) if is_last else stage, self.roles.of[fx_node] == "lowered"
            ].append(fx_node)
        for (_, is_lowered), fx_nodes in sorted(stages.items()):
            if is_lowered:
                self._add_segment(fx_nodes)
            else:
                for fx_node in fx_nodes:
                    self._copy(fx_node)
        return GraphModule(self.module, self.graph)

    def _copy(self, fx_node: Any) -> None:
        for x in [*sorted(self._sources([fx_node])[1], key=self.number.__getitem__), fx_node]:
            if x not in self.copies:
                self.copies[x] = self.graph.node_copy(x, self.copies.__getitem__)

    def _add_segment(self, members: list[Any]) -> None:
        sources, free = self._sources(members)
        inputs, body = (
            sorted(x, key=self.number.__getitem__)
            for x in (sources - {*members}, free | {*members})
        )
        outputs = [x for x in members if x in self.exported]
        if not outputs:
            return
        segment = Segment(self.roles.device, self.options, self.generators, inputs, body, outputs)

        def run_segment(*values: Any) -> list[Any]:
            return segment.run(*values)

        results = self.graph.call_function(run_segment, tuple(self.copies[x] for x in inputs))
        for i, fx_node in enumerate(outputs):
            self.copies[fx_node] = self.graph.call_function(operator.getitem, (results, i))


def partition(module: Any, options: Options) -> Any:
    """A module that computes the same, by calls of segments and of the ops that stay in torch."""
    parts = _Partition(module, options)
    parts.roles.report(options.fallback)
    return parts.build()
