"""Keeps a result right that is a view of an input which the graph writes.

AOTAutograd makes such a result a view of the input's new values, which lie elsewhere. After the
call it lays that view's strides and offset over the input itself, unless it can repeat the views,
which it cannot if their sizes are dynamic. So the graph must give it a view of the input.
"""

from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType

from tilec.graph.backend.traced import UPDATE

aten = torch.ops.aten


def view_the_inputs(graph: Any) -> None:
    """For a forward graph, while AOTAutograd compiles it."""
    meta, output = torch._guards.TracingContext.get().fw_metadata, graph.output_node()
    inputs, results = graph.find_nodes(op="placeholder")[len(meta.tokens) :], list(output.args[0])
    # Inputs that autograd must see change are written after the call, from the first results.
    later = dict(enumerate(meta.mutated_inp_runtime_indices, len(meta.tokens)))
    latest = {inputs[i]: results[place] for place, i in later.items()}
    latest |= dict(x.args[:2] for x in graph.find_nodes(op="call_function", target=UPDATE))
    for place, info in enumerate(meta.output_info, len(meta.tokens) + len(later)):
        if info.output_type is not OutputType.alias_of_input:
            continue
        given, written = inputs[info.base_idx], meta.input_info[info.base_idx]
        if given in latest and not written.mutates_metadata:
            with graph.inserting_before(output):
                results[place] = _same_view(results[place], latest[given], given)
    output.args = (tuple(results),)


def _same_view(view: Any, base: Any, given: Any) -> Any:
    """The view of `given` that is as `view` is of `base`."""
    if view is base or view is given:
        return given
    source = _same_view(view.args[0], base, given)
    if view.target is aten.clone.default:  # Only the new values needed it, to be reshaped.
        return source
    new = view.graph.node_copy(view)
    new.update_arg(0, source)
    if view.target is aten._unsafe_view.default:
        new.target = aten.view.default
    return new
