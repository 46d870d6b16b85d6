"""From a graph to a plan: lay out, fuse, assign memory, and write each kernel as tile IR."""

import hashlib
import math
from dataclasses import replace
from functools import partial

from tilec.codegen.target import SUPPORTED, Target
from tilec.compilation.linking import link
from tilec.frontend.kernel import Hints
from tilec.graph.graph import ComputationGraph
from tilec.graph.kernels.blocks import Settings
from tilec.graph.kernels.templates import TEMPLATES
from tilec.graph.kernels.writer import Writer, shared_nodes
from tilec.graph.model.sizes import example, typical
from tilec.graph.plan import FusedKernel, LaunchConfig, Plan
from tilec.graph.schedule.fusion import behind_views
from tilec.graph.schedule.groups import Group
from tilec.graph.schedule.memory import assign_memory
from tilec.graph.tuning import Choose, Tuner, can_time_on_zeros
from tilec.graph.varying import lasting_facts, steadied, varies
from tilec.ir.core import Block, Builder, Kernel, Param
from tilec.ir.errors import TileUnsupportedFeatureError
from tilec.ir.text import to_text
from tilec.ops.execute import current_model
from tilec.runtime import TileArgumentError
from tilec.runtime.facts import VECTOR_BYTES
from tilec.runtime.sequence import Launch

TENSOR_CORES, TF32 = ("mma m8n8k4", "mma m16n8k8"), ("mma",)  # Any of these features gives them.


def has_any(sm: int, features: tuple[str, ...]) -> bool:
    return any(map(Target(sm).has, features))


class CudaKernelGenerator:
    """Compiles graphs for GPUs of one compute capability.

    Kernels that come out the same, in one graph or in several, are compiled once.

    Args:
        compute_capability: Such as `(8, 0)`: any of tilec's targets, from `(5, 0)`.

    Raises:
        TileUnsupportedFeatureError: There is no such target.

    Example:
        ```python
        assert ct.graph.CudaKernelGenerator((9, 0)).compute_capability == (9, 0)
        ```
    """

    def __init__(self, compute_capability: tuple[int, int]) -> None:
        known = [divmod(sm, 10) for sm in SUPPORTED]
        if (
            not isinstance(compute_capability, tuple | list)
            or tuple(compute_capability) not in known
        ):
            raise TileUnsupportedFeatureError(
                f"there is no target with compute capability {compute_capability!r}",
                hint=f"choose from {', '.join(map(str, known))}",
            )
        major, minor = map(int, compute_capability)
        self.compute_capability, self._sm = (major, minor), major * 10 + minor
        self._tensor_cores, self._tf32 = has_any(self._sm, TENSOR_CORES), frozenset[str]()
        self._tuner: Tuner | None = None
        self._kernels: dict[str, Kernel] = {}

    def set_tensor_cores(self, enabled: bool) -> None:
        """Turn tensor cores on or off for later plans. They are on by default, from `(7, 0)`.

        Args:
            enabled: True raises `TileUnsupportedFeatureError` if the target has none.

        Example:
            ```python
            ct.graph.CudaKernelGenerator((8, 0)).set_tensor_cores(False)
            ```
        """
        self._require(enabled, TENSOR_CORES, "tensor cores")
        self._tensor_cores = bool(enabled)

    def set_tf32(self, *, matmul: bool, conv: bool) -> None:
        """Let tensor cores take float32, rounded to 10 bits of fraction. It is off by default.

        Before `(8, 0)`, turning it on raises `TileUnsupportedFeatureError`.

        Args:
            matmul: For matrix products and attention.
            conv: For convolutions.

        Example:
            ```python
            ct.graph.CudaKernelGenerator((8, 0)).set_tf32(matmul=True, conv=False)
            ```
        """
        self._require(matmul or conv, TF32, "tensor cores for tfloat32")
        allowed = {"matmul": matmul, "attention": matmul, "conv": conv}
        self._tf32 = frozenset(label for label, is_on in allowed.items() if is_on)

    def _require(self, wanted: bool, features: tuple[str, ...], what: str) -> None:
        if wanted and not has_any(self._sm, features):
            first = min(sm for sm in SUPPORTED if has_any(sm, features))
            raise TileUnsupportedFeatureError(
                f"compute capability {self.compute_capability} has no {what}",
                hint=f"they start at {divmod(first, 10)}",
            )

    def compile(self, graph: ComputationGraph) -> Plan:
        """Fuse a graph into kernels. Each one's PTX is made when it is first needed.

        Args:
            graph: One with at least one output.

        Returns:
            A plan, which runs the graph when it is called.

        Example:
            ```python
            x = np.arange(3, dtype=np.float32)
            graph = ct.graph.trace(lambda x: x * x + 1, x)
            plan = ct.graph.CudaKernelGenerator((8, 0)).compile(graph)
            assert len(plan.kernels) == 1 and plan(x).tolist() == [1, 2, 5]
            ```
        """
        if not isinstance(graph, ComputationGraph):
            hint = "make one with tilec.graph.trace(function, *arrays)"
            raise TileArgumentError(f"{graph!r} is not a ComputationGraph", hint=hint)
        schedule = graph._schedule()
        constants = [node for node in schedule.nodes if node.kind == "constant"]
        lasting = [*graph._inputs, *constants, *graph._outputs]
        refs, temporaries = assign_memory(schedule, lasting)
        # Without tensor cores, tiles are chosen as for a target that has none.
        sm = self._sm if self._tensor_cores else min(SUPPORTED)
        target = replace(current_model(), sm=sm)
        settings, shared = Settings(target, self._tf32), shared_nodes(schedule.nodes)

        def write(group: Group, choose: Choose = settings.choose) -> FusedKernel:
            return self._write(Writer(group, refs, shared), replace(settings, choose=choose))

        kernels = [
            self._tuner.fastest(partial(write, group), target)
            if self._tuner and can_time_on_zeros(group)
            else write(group)
            for group in schedule.kernels
        ]
        inputs = {node.attrs["name"]: refs[node] for node in graph._inputs}
        arrays = {refs[node]: node.attrs["array"] for node in constants}
        outputs = [refs[node] for node in graph._outputs]
        memory = inputs, arrays, outputs, temporaries
        return Plan(kernels, *memory, graph._assemble, self._sm, graph._nodes.sizes)

    def generate_ptx(self, graph: ComputationGraph) -> str:
        """Compile a graph to PTX, for a host program of your own.

        Args:
            graph: One with an output that is not empty.

        Returns:
            One module, with an entry for each distinct kernel of the graph's plan.

        Example:
            ```python
            graph = ct.graph.trace(np.negative, np.zeros(4, np.float32))
            assert ct.graph.CudaKernelGenerator((8, 0)).generate_ptx(graph).count(".entry") == 1
            ```
        """
        distinct = {kernel.name: kernel for kernel in self.compile(graph).kernels}
        if not distinct:
            raise TileArgumentError("the graph's outputs are empty, so it has no kernels")
        return link([kernel.compiled.program for kernel in distinct.values()])[0]

    def estimate_launch_config(self, graph: ComputationGraph) -> list[LaunchConfig]:
        """Say how the graph's plan launches each of its kernels.

        Args:
            graph: As for `compile`.

        Returns:
            A `LaunchConfig` for each launch, in order.

        Example:
            ```python
            graph = ct.graph.trace(np.negative, np.zeros(4, np.float32))
            (only,) = ct.graph.CudaKernelGenerator((8, 0)).estimate_launch_config(graph)
            assert only.grid == (1, 1, 1)
            ```
        """
        return [kernel.launch_config() for kernel in self.compile(graph).kernels]

    def _write(self, writer: Writer, settings: Settings) -> FusedKernel:
        group = writer.group
        body, first = Block(), (group.anchors or list(group.stores))[0]
        with Builder(body, first.loc):
            blocks = TEMPLATES[group.kind](writer, settings)
        arrays, scalars = list(map(steadied, writer.arguments)), writer.scalars.arguments.values()
        body.args = [*writer.arguments.values(), *(value for _, value in scalars)]
        names = [f"array{i}" for i in range(len(arrays))] + [
            f"size{i}" for i in range(len(scalars))
        ]
        kernel = Kernel("", list(map(Param, names)), body)
        named = list(zip(names, arrays, strict=False))
        kernel.most_facts = {name: lasting_facts(ref) for name, ref in named if varies(ref)}
        x, y = blocks if isinstance(blocks, tuple) else (blocks, 1)
        kernel.usual_blocks = typical(x * y) if varies(x) else 0
        hints = Hints(opt_level=3 if self._tensor_cores else 0)

        # The name stands for all that decides the code, so it is unique within a module.
        places = [repr((ref.buffer, ref.offset)) for ref in arrays]
        facts = [
            (
                kernel.most_facts.get(name)
                or (ref.shape, ref.strides, ref.offset * ref.dtype.itemsize % VECTOR_BYTES),
                places.index(place),
            )
            for (name, ref), place in zip(named, places, strict=True)
        ]
        digest = hashlib.sha256(
            repr((to_text(kernel), facts, hints, kernel.usual_blocks)).encode()
        ).hexdigest()
        kernel.name = f"{first.label if group.anchors else 'map'}_{digest[:16]}"
        kernel.hints = hints
        shared = self._kernels.setdefault(kernel.name, kernel)
        computed = sorted(group.computes, key=lambda node: node.number)
        ops = tuple(node.label for node in computed if node.kind not in ("view", "full"))
        launch = Launch(shared, (x, y, 1), (*arrays, *(size for size, _ in scalars)))
        grid, gpu = (example(x), example(y), 1), (self._sm, settings.target.multiprocessors)
        return FusedKernel(kernel.name, ops, grid, _bytes_moved(group), launch, *gpu)


def _bytes_moved(group: Group) -> int:
    """What the kernel reads and writes if the cache serves every repeated read."""
    scatters = [node for node in group.stores if node.kind == "scatter"]
    total = sum(example(node.size) * node.dtype.itemsize for node in group.stores)
    for node in scatters:  # It touches only the elements that it chooses.
        touched = min(example(node.operands[1].size), example(node.size))
        total = touched * node.dtype.itemsize * (2 if node.attrs["accumulate"] else 1)
    for node, places in group.loads.items():
        reach = sum(
            math.prod(example(x.high) + 1 for x in {v for index in at for v in index.variables})
            for at in places
        )
        for x in group.anchors:  # Each row needs the matrix of just one group.
            if x.attrs.get("ragged") == "rows" and behind_views(x.operands[1]) is node:
                reach = min(reach, example(x.shape[1] * math.prod(x.operands[1].shape[1:])))
        if not any(node is x.operands[0] for x in scatters):
            total += min(example(node.size), reach) * node.dtype.itemsize
    return int(total)
