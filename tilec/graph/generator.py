"""From a graph to a plan: lay out, fuse, assign memory, and write each kernel as tile IR."""

from dataclasses import replace
from functools import partial

from tilec.codegen.target import SUPPORTED, Target
from tilec.compilation.linking import link
from tilec.frontend.kernel import Hints
from tilec.graph.graph import ComputationGraph
from tilec.graph.kernels.blocks import Settings
from tilec.graph.kernels.writer import Writer, shared_nodes
from tilec.graph.launches import write_launch
from tilec.graph.plan import FusedKernel, LaunchConfig, Plan
from tilec.graph.schedule.groups import Group
from tilec.graph.schedule.memory import assign_memory
from tilec.graph.tuning import Choose, Tuner, can_time_on_zeros
from tilec.ir.core import Kernel
from tilec.ir.errors import TileUnsupportedFeatureError
from tilec.ops.execute import current_model
from tilec.runtime import TileArgumentError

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
        hints = Hints(opt_level=3 if self._tensor_cores else 0)

        def write(group: Group, choose: Choose = settings.choose) -> FusedKernel:
            writer, own = Writer(group, refs, shared), replace(settings, choose=choose)
            return write_launch(writer, own, hints, self._sm, self._kernels)

        def best(group: Group) -> FusedKernel:
            if self._tuner and can_time_on_zeros(group):
                return self._tuner.fastest(partial(write, group), target)
            return write(group)

        kernels = list(map(best, schedule.kernels))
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
