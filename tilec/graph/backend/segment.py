"""A run of ATen ops that becomes one graph, with a plan for each class of sizes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_arg

from tilec.graph.backend.calls import Declined, dtype_for, order_in_memory, report
from tilec.graph.backend.evaluation import evaluate
from tilec.graph.backend.signatures import Pattern, Signature, signature_of
from tilec.graph.backend.tensors import Tensors
from tilec.graph.backend.traced import UPDATE, function_of, line_of
from tilec.graph.backend.whole_attention import has_dropout
from tilec.graph.generator import TF32, CudaKernelGenerator, has_any
from tilec.graph.graph import ComputationGraph
from tilec.graph.model import maths, writes
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import Size
from tilec.graph.plan import Plan
from tilec.graph.tuning import Tuner
from tilec.ir import dtypes
from tilec.ir.errors import TileUnsupportedFeatureError
from tilec.ops.execute import current_model
from tilec.runtime.libraries import Torch
from tilec.runtime.refs import dense_strides

SIGNATURES_KEPT = 256


@dataclass(frozen=True)
class BackendOptions:
    fallback: bool = True  # Whether an op with no lowering may run in torch.
    fuse: bool = True  # If not, each ATen op has a plan of its own.
    on_plan: Callable[[Plan], object] | None = None  # Is shown each plan before its first run.
    cuda_graphs: bool = False
    tune: bool = False


def _tf32(device: Any) -> tuple[bool, bool]:
    """Whether torch's settings allow it for matmul, and for convolution."""
    matmul = torch.backends.cuda.matmul.fp32_precision == "tf32"
    # cuDNN's setting is on by default, which says nothing about tensors on the CPU.
    conv = torch.backends.cudnn.conv.fp32_precision == "tf32" and (device.type == "cuda" or matmul)
    return matmul, conv


@dataclass(frozen=True)
class _Specialised:
    settings: Any
    pattern: Pattern
    plan: Plan | None  # None if an op has a lowering for the traced sizes, but not for these.
    is_tensor: Sequence[bool] = ()  # For each output. Any other is a number, or absent.
    others: Sequence[Any] = ()
    needs_seed: bool = False


@dataclass(eq=False)
class Segment:
    device: Any
    options: BackendOptions
    generators: dict[Any, CudaKernelGenerator]  # Shared, so that equal kernels compile once.
    inputs: Sequence[Any]  # These three hold FX nodes.
    body: Sequence[Any]
    outputs: Sequence[Any]
    _plans: list[_Specialised] = field(default_factory=list)
    _known: dict[Any, tuple[_Specialised, tuple[int, ...]]] = field(default_factory=dict)
    _divisors: dict[Any, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._updates = [x for x in self.body if x.target is UPDATE]
        tensors = [x for x in self.inputs if isinstance(x.meta.get("val"), torch.Tensor)]
        self._tensors = Tensors(
            [self.inputs.index(x) for x in tensors],
            [i for i, x in enumerate(tensors) if x.meta["val"].device != self.device],
            [tensors.index(x.args[0]) for x in self._updates],
            self.device,
        )

    def run(self, *values: Any) -> list[Any]:
        given, tensors = self._tensors.readable(values)
        key = (current_model(self.device.index).sm, _tf32(self.device)), signature_of(given)
        own, symbols = self._known.get(key) or self._find(*key, given)
        if own.plan is None:
            return self._run_in_torch(values)
        if own.needs_seed:
            tensors.append(torch.randint(2**62, (), device=self.device))
        library = Torch(tensors[:1] or [torch.empty(0, device=self.device)])
        arrays = own.plan._run(library, tensors, symbols, self.options.cuda_graphs)
        self._tensors.write_back(values, given)
        if not own.others:
            return arrays
        results, others = iter(arrays), (x(*symbols)[0] if callable(x) else x for x in own.others)
        return [next(results if is_tensor else others) for is_tensor in own.is_tensor]

    def _find(
        self, settings: Any, signature: Signature, given: Sequence[Any]
    ) -> tuple[_Specialised, tuple[int, ...]]:
        for own in self._plans:
            if own.settings == settings and (symbols := own.pattern.symbols(signature)) is not None:
                break
        else:
            self._plans.append(own := self._specialise(settings, signature, given))
            symbols = own.pattern.symbols(signature)
            assert symbols is not None, "a plan's guards hold for its own example"
        if len(self._known) >= SIGNATURES_KEPT:
            self._known.clear()
        self._known[settings, signature] = own, symbols
        return own, symbols

    def _run_in_torch(self, given: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, given, strict=True))
        for fx_node in self.body:
            args, kwargs = map_arg((fx_node.args, fx_node.kwargs), values.__getitem__)
            is_call = fx_node.op == "call_function"
            values[fx_node] = fx_node.target(*args, **kwargs) if is_call else function_of(fx_node)
        return [values[x] for x in self.outputs]

    def _report(self, fx_node: Any, reason: Declined) -> None:
        """That the whole segment must run in torch at these sizes."""
        op = f"{fx_node.target} {reason}"
        if self.options.fallback and any(map(has_dropout, self.body)):
            raise TileUnsupportedFeatureError(
                f"tilec has no lowering for {op}, and attention with dropout cannot run in torch "
                "with it, as its gradient would drop other weights",
                line_of(fx_node),
                hint="compile with dynamic=False",
            )
        report({op: fx_node}, self.options.fallback)

    def _generator(self, sm: int, tf32: tuple[bool, bool]) -> CudaKernelGenerator:
        if sm not in self.generators:
            self.generators[sm] = CudaKernelGenerator(divmod(sm, 10))
            if self.options.tune:
                self.generators[sm]._tuner = Tuner(Torch([torch.empty(0, device=self.device)]))
        if has_any(sm, TF32):
            self.generators[sm].set_tf32(matmul=tf32[0], conv=tf32[1])
        return self.generators[sm]

    def _specialise(
        self, settings: Any, signature: Signature, given: Sequence[Any]
    ) -> _Specialised:
        graph, values, seeds, draws = ComputationGraph(), {}, list[Node](), itertools.count()
        graph._nodes.follows, sizes = self.device.type, graph._nodes.sizes
        pattern = Pattern(self.inputs, signature, sizes, self._divisors)
        for fx_node, x, entry in zip(self.inputs, given, pattern.entries, strict=True):
            if isinstance(x, torch.Tensor):
                shape, strides = tuple(entry[: x.ndim]), tuple(entry[x.ndim :])
                x = graph._add_input(fx_node.name, shape, dtype_for(x.dtype), strides)
            values[fx_node] = entry[0] if type(x) is int else x
        graph._nodes.updated.update(values[x.args[0]] for x in self._updates)

        def seed() -> Node:
            if not seeds:
                seeds.append(graph._add_input("#seed", (), dtypes.int64, ()))
            return maths.add(seeds[0], next(draws))

        for fx_node in self.body:
            try:
                found = evaluate(graph._nodes, fx_node, values.__getitem__, seed)
            except Declined as reason:
                self._report(fx_node, reason)
                pattern.close()
                return _Specialised(settings, pattern, None)
            values[fx_node] = writes.straightened(found) if isinstance(found, Node) else found
        for fx_node in self._updates:
            graph._add_update(values[fx_node.args[0]], values[fx_node])
        for fx_node in self.outputs:
            if isinstance(node := values[fx_node], Node):
                # Later code may take views that only these strides allow.
                graph._add_output(
                    node, dense_strides(node.shape, order_in_memory(fx_node.meta["val"]))
                )
        plan = self._generator(*settings).compile(graph)
        pattern.close()
        if self.options.on_plan:
            self.options.on_plan(plan)
        results = [values[x] for x in self.outputs]
        others = [
            sizes.values([x]) if isinstance(x, Size) else x
            for x in results
            if not isinstance(x, Node)
        ]
        is_tensor = [isinstance(x, Node) for x in results]
        return _Specialised(settings, pattern, plan, is_tensor, others, bool(seeds))
