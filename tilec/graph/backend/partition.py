"""Cuts an FX graph into segments, round the ops that stay in torch."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from tilec.graph.backend.calls import report
from tilec.graph.backend.roles import Roles
from tilec.graph.backend.segment import BackendOptions, Segment
from tilec.graph.generator import CudaKernelGenerator


def _writes(fx_node: Any) -> bool:
    """Graphs are functional, except where they update their inputs."""
    return hasattr(fx_node.target, "_schema") and fx_node.target._schema.is_mutable


class _Partition:
    """Stage n runs its ops in torch, in their first order, and then its segment."""

    def __init__(self, module: Any, options: BackendOptions, deterministic: bool) -> None:
        self.module, self.options = module, options
        self.roles = Roles(module.graph, deterministic, options.fuse)
        self.number = {fx_node: i for i, fx_node in enumerate(module.graph.nodes)}
        self.stage: dict[Any, int] = {}
        self.exported: set[Any] = set()
        self.graph, self.copies = Graph(), dict[Any, Any]()
        self.generators: dict[Any, CudaKernelGenerator] = {}
        self._assign_stages()

    def _assign_stages(self) -> None:
        """Each op takes the first stage that its inputs, and any writes to memory, allow."""
        last_in_torch, last_segment, last_write = 0, -1, 0
        for fx_node, role in self.roles.of.items():
            if role == "free" or self._is_update(fx_node):
                continue
            if fx_node.op == "output":  # Inputs are updated last, when nothing reads them any more.
                self._place_updates(max(last_in_torch, last_segment))
            sources = self._sources([fx_node])[0]
            # A segment's results are there in the next stage, or at once for its own members.
            is_part = fx_node.target is operator.getitem
            fuses = is_part or (role == "lowered" and self.options.fuse)
            ready = [self.stage[x] + (self.roles.of[x] == "lowered" and not fuses) for x in sources]
            if is_part:
                stage = max(ready)
            elif role == "lowered":
                stage = max([*ready, last_write, 0 if fuses else last_segment + 1])
                last_segment = max(last_segment, stage)
            elif _writes(fx_node):  # Any earlier op may read the old values, and a later the new.
                stage = last_in_torch = last_write = max([*ready, last_in_torch, last_segment + 1])
            else:
                stage = last_in_torch = max([*ready, last_in_torch])
            self.stage[fx_node] = stage
            self.exported.update(x for x in sources if role == "torch" or self.stage[x] != stage)

    def _is_update(self, fx_node: Any) -> bool:
        return _writes(fx_node) and self.roles.of[fx_node] == "lowered"

    def _place_updates(self, stage: int) -> None:
        for fx_node in filter(self._is_update, self.roles.of):
            self.stage[fx_node] = stage
            self.exported.update(x for x in self._sources([fx_node])[0] if self.stage[x] != stage)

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
            stage = len(self.number) if fx_node.op == "output" else stage
            stages[stage, self.roles.of[fx_node] == "lowered"].append(fx_node)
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
        updates = list(filter(self._is_update, members))
        self.copies |= {x: self.copies[x.args[0]] for x in updates}
        outputs = [x for x in members if x in self.exported and x not in updates]
        if not outputs and not updates:
            return
        segment = Segment(self.roles.device, self.options, self.generators, inputs, body, outputs)

        def run_segment(*values: Any) -> list[Any]:
            return segment.run(*values)

        results = self.graph.call_function(run_segment, tuple(self.copies[x] for x in inputs))
        for i, fx_node in enumerate(outputs):
            self.copies[fx_node] = self.graph.call_function(operator.getitem, (results, i))


def partition(module: Any, options: BackendOptions) -> Callable[..., Any]:
    """A function that computes the same, by calls of segments and of the ops that stay in torch."""
    parts = _Partition(module, options, deterministic=False)
    report(parts.roles.declined, options.fallback)
    fastest: Callable[..., Any] = parts.build().forward
    if not parts.roles.has_races:
        return fastest
    # A backward graph is compiled at its first run, under a setting that no guard holds it to.
    repeatable = _Partition(module, options, deterministic=True).build().forward

    def run(*args: Any) -> Any:
        return (repeatable if torch.are_deterministic_algorithms_enabled() else fastest)(*args)

    return run
