"""`ComputationGraph`, built by hand or by `trace`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilec.graph import text
from tilec.graph.model import maths
from tilec.graph.model.nodes import Node, Nodes, Shape, needed_for
from tilec.graph.schedule.fusion import GIVEN
from tilec.graph.schedule.updates import Schedule, schedule
from tilec.graph.tracing.promotion import as_ints, as_node, read_dtype, refusing
from tilec.graph.tracing.tensor import Tensor
from tilec.ops.execute import library_of
from tilec.runtime.refs import dense_strides


class ComputationGraph:
    """Arrays of fixed shapes and dtypes, and the ops between them, built by hand or by `trace`.

    Printing it lists the ops.

    Example:
        ```python
        graph = ct.graph.ComputationGraph()
        x = graph.input("x", (64, 128), np.float32)
        graph.output(np.maximum(x, 0).sum(axis=1))
        ```
    """

    def __init__(self) -> None:
        self._nodes = Nodes()
        self._inputs: list[Node] = []
        self._outputs: list[Node] = []
        self._updates: dict[Node, Node] = {}  # The new values of inputs.
        self._strides: dict[Node, Shape] = {}
        self._assemble: Callable[[list[Any]], Any] = lambda results: ()

    def input(
        self, name: str, shape: Sequence[int], dtype: Any, *, order: Sequence[int] | None = None
    ) -> Tensor:
        """Add the plan's next argument.

        Args:
            name: What messages call it. No two inputs share one.
            shape: Its extents.
            dtype: Its dtype.
            order: Its axes, from the slowest in memory. By default it is row-major.

        Returns:
            A tensor that stands for it.

        Example:
            ```python
            x = ct.graph.ComputationGraph().input("x", (2, 3), np.float16, order=(1, 0))
            assert x.shape == (2, 3)
            ```
        """
        with refusing(self._nodes, f"input {name!r}"):
            shape, own = as_ints(shape), read_dtype(self._nodes, dtype)
            order = None if order is None else as_ints(order)
        if min(shape, default=0) < 0:
            self._nodes.refuse(f"input {name!r} cannot have the shape {shape}")
        if order is not None and sorted(order) != list(range(len(shape))):
            self._nodes.refuse(
                f"the order of input {name!r} must name each of {len(shape)} axes once"
            )
        if any(node.attrs["name"] == name for node in self._inputs):
            self._nodes.refuse(f"the graph already has an input named {name!r}")
        return Tensor(self._add_input(name, shape, own, dense_strides(shape, order)))

    def _add_input(self, name: str, shape: Shape, dtype: Any, strides: Shape) -> Node:
        self._inputs.append(self._nodes.add("input", "input", (), shape, dtype, name=name))
        self._strides[self._inputs[-1]] = strides
        return self._inputs[-1]

    def constant(self, array: Any) -> Tensor:
        """Add an array whose values are fixed. One that meets a tensor in an op needs no such call.

        Args:
            array: A NumPy array, which is copied.

        Returns:
            A tensor that stands for it.

        Example:
            ```python
            assert ct.graph.ComputationGraph().constant(np.eye(3, dtype=np.float32)).ndim == 2
            ```
        """
        return Tensor(as_node(self._nodes, np.asarray(array)))

    def output(self, *results: Any) -> None:
        """Say what the plan returns. A later call replaces an earlier one.

        Args:
            *results: Tensors, or tuples, lists and dicts of them. Several come back as a tuple.

        Example:
            ```python
            graph = ct.graph.ComputationGraph()
            x = graph.input("x", (4,), np.float32)
            graph.output({"least": x.min(), "greatest": x.max()})
            ```
        """
        self._outputs, self._strides = [], {x: self._strides[x] for x in self._inputs}
        build = self._mirror(results[0] if len(results) == 1 else results)
        self._assemble = lambda arrays: build(iter(arrays))

    def _mirror(self, result: Any) -> Callable[[Iterator[Any]], Any]:
        """Add the outputs in `result`. The returned function puts arrays in their places."""
        if isinstance(result, dict):
            parts = {key: self._mirror(item) for key, item in result.items()}
            return lambda arrays: {key: part(arrays) for key, part in parts.items()}
        if isinstance(result, tuple | list):
            items, make = list(map(self._mirror, result)), getattr(result, "_make", type(result))
            return lambda arrays: make([item(arrays) for item in items])
        if not isinstance(result, Tensor | np.ndarray):
            return lambda arrays: result
        node = as_node(self._nodes, result)
        self._add_output(node, dense_strides(node.shape))
        return next

    def _add_output(self, node: Node, strides: Shape) -> None:
        """Every output has memory of its own."""
        self._outputs.append(node := self._own(node))
        self._strides[node] = strides

    def _add_update(self, given: Node, value: Node) -> None:
        """The plan writes `value` into the memory of an input. This comes before any output."""
        if value is not given and value.size:
            self._updates[given] = self._own(value)

    def _own(self, node: Node) -> Node:
        is_taken = node in self._strides or node in self._updates.values()
        return maths.copy(node) if is_taken or node.kind in (*GIVEN, "full", "iota") else node

    def _schedule(self) -> Schedule:
        if not self._outputs and not self._nodes.updated:
            self._nodes.refuse("the graph has no outputs", "return an array, or call graph.output")
        return schedule(self._inputs, self._outputs, self._updates, self._strides)

    def __str__(self) -> str:
        nodes = needed_for([*self._inputs, *self._outputs]) if self._outputs else self._nodes.all
        return text.listing(nodes, self._outputs)

    def to_graphviz(self) -> str:
        """Draw the graph, with a box round the nodes of each kernel.

        A node that several kernels compute appears in each.

        Returns:
            Text in the DOT language.

        Example:
            ```python
            assert "kernel 0" in ct.graph.trace(np.exp, np.zeros(4, np.float32)).to_graphviz()
            ```
        """
        return text.drawing(self._inputs, self._schedule().kernels)


def trace(function: Callable[..., Any], *arrays: Any) -> ComputationGraph:
    """Record what a NumPy function does.

    Args:
        function: It runs once, on tensors. It may not branch on their values, or change an input.
            Any other array that it uses is copied into the graph.
        *arrays: Its arguments, from NumPy, torch or JAX. Only their shapes, their dtypes and the
            order of their axes in memory matter.

    Returns:
        The graph, for `CudaKernelGenerator.compile`.

    Raises:
        TileTypeError: Shapes do not match, or an op cannot be traced.

    Example:
        ```python
        graph = ct.graph.trace(lambda x: np.tanh(x).sum(axis=1), np.zeros((2, 3), np.float32))
        assert "tanh" in str(graph)
        ```
    """
    graph = ComputationGraph()
    plain = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = (
        inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    )
    names = [parameter.name for parameter in parameters if parameter.kind in plain]
    tensors = []
    for i, given in enumerate(arrays):
        array = np.asarray(given) if isinstance(given, np.generic) else given
        library = library_of([array])
        ref = library.describe(library.accept(array), i)
        name = names[i] if i < len(names) else f"#{i}"
        node = graph.input(name, ref.shape, ref.dtype, order=ref.order).node
        tensors.append(Tensor(node, scalar=isinstance(given, np.generic)))
    nodes = [tensor.node for tensor in tensors]
    graph.output(function(*tensors))
    for tensor, node in zip(tensors, nodes, strict=True):
        if tensor.node is not node:
            hint = "change a copy, and return it"
            graph._nodes.loc = tensor.node.loc
            graph._nodes.refuse(
                f"a traced function cannot change its input {node.attrs['name']!r}", hint
            )
    return graph
