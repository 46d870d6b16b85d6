"""Gives one node of torch's graph its value, by a lowering or by arithmetic on sizes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from tilec.graph.backend.calls import LOWERINGS, AtenCall, Declined, cast, dtype_for
from tilec.graph.backend.traced import UPDATE, function_of, line_of, name_of
from tilec.graph.model import maths, views
from tilec.graph.model.nodes import Node, Nodes
from tilec.graph.model.sizes import pinned
from tilec.ir.errors import TileTypeError

_OPERATORS = "getitem add sub mul floordiv mod neg pos abs pow lt le gt ge"
# The functions of sizes that need not fix their values.
_ON_SIZES = {
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_sum: lambda *xs: sum(xs[0] if isinstance(xs[0], Sequence) else xs),
    **{getattr(operator, name): getattr(operator, name) for name in _OPERATORS.split()},
}


def evaluate(
    owner: Nodes, fx_node: Any, value_of: Callable[[Any], Any], seed: Callable[[], Node]
) -> Any:
    """The value of an FX node, from those of its inputs: nodes, numbers or lists of them."""
    owner.loc, name = line_of(fx_node), name_of(fx_node.target)
    if function := function_of(fx_node):
        return function
    args, kwargs = map_arg((fx_node.args, fx_node.kwargs), value_of)
    if name in ("sym_size", "sym_numel"):
        return args[0].shape[args[1]] if name == "sym_size" else args[0].size
    if fx_node.target in _ON_SIZES:  # Or one of several results.
        return _ON_SIZES[fx_node.target](*args)
    if not name:
        return fx_node.target(*map(pinned, args), **kwargs)
    if fx_node.target is UPDATE:
        return views.broadcast(maths.cast(args[1], args[0].dtype), args[0].shape)
    return _lower(AtenCall(owner, fx_node, seed), args, kwargs)


def _lower(call: AtenCall, args: Any, kwargs: Any) -> Any:
    """The op's result, with nodes for tensors. It raises `Declined` if there is no rule."""
    if (rule := LOWERINGS.get(name_of(call.fx_node.target))) is None:
        raise Declined
    try:
        return _like(rule(call, *args, **kwargs), call.example)
    except TileTypeError as error:
        raise Declined(f"({error.message})") from None
    except TypeError as error:  # An overload whose arguments the rule does not take.
        raise Declined(f"({error})") from None


def _like(result: Any, example: Any) -> Any:
    if isinstance(example, tuple | list):
        return [_like(x, y) for x, y in zip(result, example, strict=True)]
    if isinstance(result, Node) and example is not None:
        return cast(result, dtype_for(example.dtype))
    return result
