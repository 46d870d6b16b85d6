"""The functions of tensors that NumPy lacks: convolution, pooling, attention and `erf`."""

import operator
from typing import Any

from tilec.graph.model import maths, windows
from tilec.graph.model.attention import attention as attend
from tilec.graph.model.nodes import Node, Nodes
from tilec.graph.tracing.promotion import as_ints, as_node, node_in, promoted, refusing
from tilec.graph.tracing.tensor import Tensor


def _owner(op: str, *arrays: Any) -> Nodes:
    if (node := next(filter(None, map(node_in, arrays)), None)) is None:
        Nodes().refuse(f"tilec.graph.{op} works on the tensors of a graph", "call it within trace")
    return node.owner


def _slide(
    x: Node, op: str, taps: Any, stride: Any, padding: Any, dilation: Any = 1
) -> list[windows.Window]:
    with refusing(x.owner, op):
        taps, stride, padding, dilation = map(as_ints, (taps, stride, padding, dilation))
    return windows.slide(x, op, x.shape[2:], taps, stride, padding, dilation)


def _require_space(op: str, x: Node) -> None:
    if x.ndim < 3:
        x.owner.refuse(f"{op} needs the axes (batch, channels, *space), but got shape {x.shape}")


def conv(
    x: Any,
    w: Any,
    *,
    stride: windows.PerAxis = 1,
    padding: windows.PerAxis = 0,
    dilation: windows.PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """Convolve tensors as torch does, which is to correlate them.

    Args:
        x: (batch, channels, *space).
        w: (filters, channels per group, *taps).
        stride: The step between windows: one number, or one for each axis of space.
        padding: The zeros on each side, likewise.
        dilation: The step between taps, likewise.
        groups: Into how many independent parts the channels and the filters are cut.
        channels_last: For arrays with that order in memory. It changes no shape and no value.

    Returns:
        A tensor of (batch, filters, *space).

    Example:
        ```python
        x = ct.graph.ComputationGraph().input("x", (1, 3, 8, 8), np.float32)
        assert ct.graph.conv(x, np.ones((4, 3, 3, 3), np.float32), padding=1).shape == (1, 4, 8, 8)
        ```
    """
    image, filters = promoted(_owner("conv", x, w), [x, w])
    _require_space("conv", image)
    if filters.ndim != image.ndim:
        image.owner.refuse(f"conv cannot match the shapes {image.shape} and {filters.shape}")
    own = _slide(image, "conv", filters.shape[2:], stride, padding, dilation)
    with refusing(image.owner, "conv"):
        groups = operator.index(groups)
    return Tensor(maths.cast(windows.conv(image, filters, own, groups, channels_last), image.dtype))


def _pooled(
    op: str, x: Any, size: Any, stride: Any, padding: Any
) -> tuple[Node, list[windows.Window]]:
    image = as_node(_owner(op, x), x)
    _require_space(op, image)
    return image, _slide(image, op, size, size if stride is None else stride, padding)


def max_pool(
    x: Any,
    size: windows.PerAxis,
    *,
    stride: windows.PerAxis | None = None,
    padding: windows.PerAxis = 0,
) -> Tensor:
    """The greatest element of each window.

    Args:
        x: A tensor of (batch, channels, *space).
        size: The window's: one number, or one for each axis of space.
        stride: The step between windows, likewise. By default it is `size`.
        padding: How far the windows reach past each side, likewise. What lies there never wins.

    Returns:
        A tensor with an element for each window.

    Example:
        ```python
        x = ct.graph.ComputationGraph().input("x", (1, 3, 8, 8), np.float32)
        assert ct.graph.max_pool(x, 3, stride=2, padding=1).shape == (1, 3, 4, 4)
        ```
    """
    return Tensor(windows.max_pool(*_pooled("max_pool", x, size, stride, padding))[0])


def avg_pool(
    x: Any,
    size: windows.PerAxis,
    *,
    stride: windows.PerAxis | None = None,
    padding: windows.PerAxis = 0,
) -> Tensor:
    """The mean of each window.

    Args:
        x: A tensor of (batch, channels, *space).
        size: The window's: one number, or one for each axis of space.
        stride: The step between windows, likewise. By default it is `size`.
        padding: The zeros on each side, likewise. They count in the mean.

    Returns:
        A tensor with an element for each window.

    Example:
        ```python
        x = ct.graph.ComputationGraph().input("x", (1, 3, 8, 8), np.float32)
        assert ct.graph.avg_pool(x, 2).shape == (1, 3, 4, 4)
        ```
    """
    image, own = _pooled("avg_pool", x, size, stride, padding)
    return Tensor(windows.avg_pool(image, own, windows.window_sizes(image, own, True)))


def attention(
    q: Any, k: Any, v: Any, *, bias: Any = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """`softmax(q @ k.mT * scale + bias) @ v` in one kernel, which never stores the scores.

    Args:
        q: A tensor of (..., heads, queries, features).
        k: (..., heads, keys, features).
        v: The same as `k`.
        bias: Floats that broadcast to the scores. For a mask, use `np.where(mask, 0, -np.inf)`.
        causal: Query i sees only keys 0 to i.
        scale: By default `1 / sqrt(features)`.

    Returns:
        A tensor with a row for each query.

    Example:
        ```python
        x = ct.graph.ComputationGraph().input("x", (1, 2, 16, 8), np.float16)
        assert ct.graph.attention(x, x, x, causal=True).shape == x.shape
        ```
    """
    owner = _owner("attention", q, k, v, bias)
    query, keys, values = promoted(owner, [q, k, v])
    with refusing(owner, "attention"):
        factor = max((*query.shape[-1:], 1)) ** -0.5 if scale is None else float(scale)
    added = None if bias is None else as_node(owner, bias)
    found = attend(query, keys, values, added, bool(causal), factor)
    return Tensor(maths.cast(found, query.dtype))


def erf(x: Any) -> Tensor:
    """The error function, which NumPy lacks.

    Args:
        x: A tensor.

    Returns:
        A tensor of its shape.

    Example:
        ```python
        x = ct.graph.ComputationGraph().input("x", (4,), np.float32)
        gelu = 0.5 * x * (1 + ct.graph.erf(x * 0.5**0.5))
        ```
    """
    return Tensor(maths.apply("erf", as_node(_owner("erf", x), x)))
