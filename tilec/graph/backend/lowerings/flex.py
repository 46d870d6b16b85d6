"""Lowerings of `flex_attention` and of its gradient.

Its functions of one score are graphs of ops on tensors with no axes. Each is lowered on whole
arrays in their place, which gives the change that the main loop makes to its tile of scores.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from tilec.graph.backend.calls import LOWERINGS, AtenCall, Declined, lowers
from tilec.graph.backend.decompositions import decompositions
from tilec.graph.backend.evaluation import evaluate
from tilec.graph.backend.traced import name_of
from tilec.graph.model import attention, maths, reductions, views
from tilec.graph.model.maths import apply, mul
from tilec.graph.model.nodes import Node, Shape
from tilec.graph.model.sizes import broadcast_shapes
from tilec.ir import dtypes
from tilec.ops.kernels.common import LOG2_E
from tilec.ops.tiling import cdiv
from tilec.runtime import TileArgumentError
from tilec.runtime.libraries import torch_dtype

SMALLEST_TILE = 16
# Those that treat each element by itself, beside what torch tags as such.
_ELEMENTWISE = "_to_copy alias detach full_like prims.convert_element_type"


class _Indexed(NamedTuple):
    """A captured tensor with only its first axes chosen so far."""

    table: Node
    positions: list[Node]


class _BlockMask(NamedTuple):
    tables: list[tuple[Node, Node]]  # The lengths and the entries of each row of blocks.
    sides: tuple[int, int]  # The queries and the keys of a block.
    function: Any  # It says which scores are seen.

    @classmethod
    def read(cls, members: Sequence[Any]) -> "_BlockMask":
        """From torch's tuple, which has a table of partly hidden blocks and one of whole ones."""
        tables = [(members[i], members[i + 1]) for i in (2, 4) if members[i] is not None]
        *_, queries, keys, function = members
        return cls(tables, (int(queries), int(keys)), function)


def _applied(call: AtenCall, module: Any, scalars: Sequence[Node], captured: Sequence[Any]) -> Any:
    examples = [x.meta["val"] for x in module.graph.find_nodes(op="placeholder")]
    with torch._guards.detect_fake_mode(examples):
        # torch traces a score in the dtype of q, but its own kernels keep it wide.
        for i, x in enumerate(scalars):
            examples[i] = examples[i].to(torch_dtype(x.dtype)) if x.dtype.is_float else examples[i]
        graph = make_fx(module, decompositions())(*examples).graph
    values = dict(zip(graph.find_nodes(op="placeholder"), [*scalars, *captured], strict=True))
    varying = set(list(values)[: len(scalars)])

    def with_axes(fx_node: Any) -> Any:
        """Left with none, a captured tensor would yield to the dtype of the scores or positions."""
        x = values[fx_node]
        return views.reshape(x, (1, 1, 1, 1)) if isinstance(x, Node) and not x.ndim else x

    for fx_node in (x for x in graph.nodes if x.op not in ("placeholder", "output")):
        name = name_of(fx_node.target)
        if fx_node.op != "call_function":
            raise Declined("with a tensor that its function makes from a list")
        if not varying.isdisjoint(fx_node.all_input_nodes):
            varying.add(fx_node)
            if name == "index":
                source, positions = map_arg(fx_node.args, values.__getitem__)
                values[fx_node] = _index(call, fx_node, source, positions)
                continue
            is_elementwise = torch.Tag.pointwise in getattr(fx_node.target, "tags", ())
            if not (is_elementwise or name in _ELEMENTWISE.split()) or fx_node.meta["val"].ndim:
                raise Declined(f"with {fx_node.target} in its function")
        try:
            value_of = with_axes if fx_node in varying else values.__getitem__
            values[fx_node] = evaluate(call.owner, fx_node, value_of, call.seed)
        except Declined as reason:
            raise Declined(f"with {fx_node.target} {reason}".strip()) from None
    return map_arg(graph.output_node().args[0], values.__getitem__)


def _index(call: AtenCall, fx_node: Any, source: Any, positions: Sequence[Node]) -> Any:
    is_whole = isinstance(source, Node) and source.ndim == fx_node.args[0].meta["val"].ndim
    if any(x is None or x.meta["val"].ndim for x in fx_node.args[1]):
        raise Declined("with a slice or a vector as a subscript")
    table, earlier = (source, []) if is_whole else source
    if fx_node.meta["val"].ndim:
        return _Indexed(table, [*earlier, *positions])
    return LOWERINGS["index"](call, table, [*earlier, *positions])


def _rules(
    call: AtenCall, q: Node, k: Node, mask: _BlockMask, scale: float, functions: Any, captured: Any
) -> attention.Rules:
    """`functions` are the score's, and for a gradient its joint graph."""
    shape = *q.shape[:3], k.shape[2]
    at = [
        views.reshape(maths.iota(call.owner, [n]), [n if i == axis else 1 for i in range(4)])
        for axis, n in enumerate(shape)
    ]
    is_seen = _applied(call, mask.function, at, captured[1])

    def change(scores: Node) -> Node:
        changed = _applied(call, functions[0], [scores, *at], captured[0])
        return maths.where(is_seen, maths.cast(changed, scores.dtype), -math.inf)

    def pull_back(scores: Node, gradient: Node) -> Node:
        found = _applied(call, functions[1], [scores, *at, gradient], captured[0])[0]
        return maths.where(is_seen, call.node(found or 0, scores.dtype), 0)

    return attention.Rules(float(scale), False, change, pull_back, _blocks(mask, shape))


def _blocks(mask: _BlockMask, shape: Shape) -> attention.Blocks | None:
    sides = mask.sides
    if all(side >= n for side, n in zip(sides, shape[2:], strict=True)) and min(sides) > 2**20:
        return None  # This is how torch says that there is no mask.
    if any(side % SMALLEST_TILE for side in sides):
        raise Declined(f"with blocks that are not multiples of {SMALLEST_TILE}")
    rows, columns = (cdiv(n, side) for n, side in zip(shape[2:], sides, strict=True))
    seen = []
    for lengths, listed in mask.tables:
        _check_table(lengths, listed, (*shape[:2], rows))
        lengths, listed = (views.slice_(x, 2, slice(rows)) for x in (lengths, listed))
        seen.append(_listed_blocks(lengths, listed, columns))
    return attention.Blocks(functools.reduce(functools.partial(apply, "or"), seen), sides)


def _check_table(lengths: Node, listed: Node, wanted: Shape) -> None:
    """This is no reason to decline: torch's own kernels would read outside such a table."""
    fits = listed.ndim == 4 and lengths.shape == listed.shape[:3] and listed.shape[2] >= wanted[2]
    if not fits or broadcast_shapes([listed.shape[:2], wanted[:2]]) != wanted[:2]:
        raise TileArgumentError(
            f"the block mask has tables of shapes {lengths.shape} and {listed.shape}, but the "
            f"batch, the heads and the rows of blocks number {wanted}"
        )


def _listed_blocks(lengths: Node, listed: Node, columns: int) -> Node:
    """For each block, whether it is among the first `lengths` entries of its row of `listed`."""
    lengths, listed = (maths.cast(x, dtypes.int32) for x in (lengths, listed))
    is_legal = _is_below(lengths, listed.shape[3] + 1)
    lengths = maths.checked(lengths, is_legal, "the block mask counts blocks that it does not list")
    place = maths.iota(listed.owner, listed.shape, 3)
    is_used = apply("lt", place, views.expand_dims(lengths, [3]))
    is_legal = maths.where(is_used, _is_below(listed, columns), True)
    listed = maths.checked(listed, is_legal, "the block mask lists a block outside the keys")
    chosen = views.expand_dims(maths.where(is_used, listed, -1), [4])
    is_named = apply("eq", chosen, maths.iota(listed.owner, [columns]))
    return views.squeeze(reductions.reduce(is_named, "maximum", [3]), [3])


def _is_below(x: Node, limit: int) -> Node:
    return apply("and", apply("le", 0, x), apply("lt", x, limit))


@lowers("flex_attention")
def _flex(call: AtenCall, q: Node, k: Node, v: Node, function: Any, *rest: Any) -> list[Node]:
    mask, scale, _, *captured = rest
    rules = _rules(call, q, k, _BlockMask.read(mask), scale, [function], captured)
    found = attention.attend(q, k, v, rules)
    logs = (views.squeeze(mul(x, LOG2_E), [3]) for x in (found.log_sum_exp, found.peak))
    return [found.result, *logs]


@lowers("flex_attention_backward")
def _flex_backward(call: AtenCall, q: Node, k: Node, v: Node, out: Node, *rest: Any) -> list[Any]:
    logs, grad, to_logs, function, joint, mask, scale, _, *captured = rest
    if any(x is not None for x in joint.graph.output_node().args[0][5:]):
        raise Declined("with a gradient for a tensor that its function captures")
    rules = _rules(call, q, k, _BlockMask.read(mask), scale, [function, joint], captured)
    sums = views.expand_dims(mul(logs, 1 / LOG2_E), [3])
    to_sums = to_logs and views.expand_dims(mul(to_logs, LOG2_E), [3])
    grad = grad or call.owner.full(0, out.shape, out.dtype)
    found = attention.gradients(grad, (q, k, v), out, sums, rules, to_sums)
    unused = [
        x if x is None else call.owner.full(0, y.shape, y.dtype)
        for x, y in zip(call.example[3], captured[0], strict=True)
    ]
    return [*found[:3], unused]
