"""Lets a custom op that writes its arguments, such as a launch, write them where they are.

AOTAutograd has such an op work on copies, and copies an input's last version back. Where nothing
needs the old values, neither copy is made.
"""

from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2_dense

from tilec.graph.backend.traced import UPDATE, viewed


def write_in_place(graph: Any) -> None:
    wrapper = torch.ops.higher_order.auto_functionalized_v2
    homes: dict[Any, Any] = {}  # Of results that lie in the memory of an earlier node.
    for fx_node in graph.find_nodes(op="call_function", target=wrapper):
        op, bases = fx_node.args[0], fx_node.kwargs["_all_bases"]
        spare = [i for i, x in enumerate(bases) if _is_spare(x, fx_node, homes)]
        first = len(fx_node.meta["val"]) - len(bases)
        for result in fx_node.users:
            if (i := result.args[1] - first) in spare:
                homes[result] = homes.get(bases[i], bases[i])
        fx_node.target = _caller(op, tuple(i for i in range(len(bases)) if i not in spare))
        fx_node.args = ()
    for fx_node in graph.find_nodes(op="call_function", target=UPDATE):
        if homes.get(fx_node.args[1]) is fx_node.args[0]:
            fx_node.replace_all_uses_with(fx_node.args[1])
            graph.erase_node(fx_node)


def _is_spare(base: Any, writer: Any, homes: dict[Any, Any]) -> bool:
    """Whether nothing else sees the memory of `base` from the writer on, until it is updated."""
    if base is None or not (base.op == "placeholder" or base in homes or _is_fresh(base)):
        return False
    operands: list[Any] = []
    torch.fx.map_arg(writer.kwargs, operands.append)
    is_updated, fx_node = False, writer.next
    while fx_node.op != "root":
        if fx_node.target is UPDATE and fx_node.args[0] is base:
            is_updated, operands = True, [*operands, fx_node.args[1]]
        else:
            operands += fx_node.all_input_nodes
        fx_node = fx_node.next
    return sum(viewed(x) is base for x in operands) == 1 and (
        is_updated or base.op != "placeholder"
    )


def _is_fresh(fx_node: Any) -> bool:
    schema = getattr(fx_node.target, "_schema", None)
    return schema is not None and not any(x.alias_info for x in schema.returns)


def _caller(op: Any, copied: tuple[int, ...]) -> Any:
    def write(**arguments: Any) -> Any:
        return auto_functionalized_v2_dense(op, copied, **arguments)

    vars(write).update(wrapped=op, namespace=op.namespace, _schema=op._schema)
    return write
