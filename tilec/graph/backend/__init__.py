"""The back end for `torch.compile(model, backend="tilec")`.

AOTAutograd applies the `decompositions`, and gives a forward and a backward graph of ATen ops.
`partition` cuts each into segments round the ops that `roles` leaves in torch. A `segment` becomes
a plan for each class of sizes that it meets, by the rules in `lowerings`.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import list_mode_options

from tilec.graph.backend import lowerings as lowerings  # This fills their table.
from tilec.graph.backend.aliases import view_the_inputs
from tilec.graph.backend.decompositions import decompositions
from tilec.graph.backend.mutation import write_in_place
from tilec.graph.backend.partition import partition
from tilec.graph.backend.segment import BackendOptions
from tilec.graph.backend.whole_attention import choose_what_to_save, keep_whole
from tilec.runtime import TileArgumentError

__all__ = ["compile_module"]

_IN_MODES = {"cuda_graphs": "triton.cudagraphs", "tune": "max_autotune"}  # By torch's names.


def compile_module(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The entry point that `torch.compile` finds under the name "tilec"."""
    if mode not in (modes := list_mode_options()):
        raise TileArgumentError(
            f"torch.compile has no mode {mode!r}", hint=f"it has {', '.join(modes)}"
        )
    known = list(BackendOptions.__annotations__)
    if unknown := [name for name in options or () if name not in known]:
        raise TileArgumentError(
            f"the back end has no option {unknown[0]!r}", hint=f"it has {', '.join(known)}"
        )
    implied = {own: modes[mode].get(name, False) for own, name in _IN_MODES.items()}
    compiler = functools.partial(_compile_graph, BackendOptions(**{**implied, **(options or {})}))
    backend = aot_autograd(
        fw_compiler=functools.partial(compiler, is_forward=True),
        bw_compiler=functools.partial(compiler, is_forward=False),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
        partition_fn=_split,
    )
    keep_whole(module)
    return backend(module, example_inputs)


def _split(joint: Any, *args: Any, **options: Any) -> Any:
    """Into a forward and a backward graph."""
    choose_what_to_save(joint)
    return min_cut_rematerialization_partition(joint, *args, **options)


def _compile_graph(
    options: BackendOptions, module: Any, example_inputs: Sequence[Any], *, is_forward: bool
) -> Any:
    write_in_place(module.graph)
    if is_forward:
        view_the_inputs(module.graph)
    return make_boxed_func(partition(module, options))
