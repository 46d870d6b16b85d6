"""Reads the nodes of a graph that torch has traced."""

import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tilec.graph.model.nodes import whole_line
from tilec.ir.errors import Loc

UPDATE = torch.ops.aten.copy_.default
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_TORCH = str(Path(torch.__file__).parent)


def name_of(target: Any) -> str:
    """Such as "add" for `aten.add.Tensor`, and "prims.iota". Other libraries' ops keep theirs."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return str(target.name())
    packet = getattr(target, "overloadpacket", None)
    return str(packet).removeprefix("aten.") if packet else ""


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> SimpleNamespace:
    """An object whose attributes are a call's arguments, with the schema's names and defaults."""
    named = {x.name: x.default_value for x in op._schema.arguments}
    return SimpleNamespace(**{**named, **dict(zip(named, args, strict=False)), **kwargs})


def line_of(fx_node: Any) -> Loc | None:
    """The innermost line that made the call, outside torch if there is one."""
    frames = _FRAME.findall(fx_node.meta.get("stack_trace") or "")
    if not frames:
        return None
    file, line, function = ([x for x in frames if not x[0].startswith(_TORCH)] or frames)[-1]
    return whole_line(file, int(line), function)


def function_of(fx_node: Any) -> Any:
    """The graph that a node stands for, if it is one that an op such as `flex_attention` takes."""
    is_held = fx_node.op == "get_attr"
    found = is_held and operator.attrgetter(fx_node.target)(fx_node.graph.owning_module)
    return found if isinstance(found, torch.fx.GraphModule) else None


def viewed(fx_node: Any) -> Any:
    """The node that made the memory of this one."""
    while True:
        source = fx_node.args[0] if fx_node.args else None
        is_part = fx_node.target is operator.getitem and getattr(source.target, "is_view", False)  # type: ignore[union-attr]
        if not (is_part or getattr(fx_node.target, "is_view", False)):
            return fx_node
        fx_node = source
