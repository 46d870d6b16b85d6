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
    """Convolve (batch, channels, *space) with (filters, channels per group, *taps), as torch does.

    `channels_last` is for arrays with that order in memory. It changes no shape and no value.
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
    """The greatest of each window of (batch, channels, *space). `stride` defaults to `size`."""
    return Tensor(windows.max_pool(*_pooled("max_pool", x, size, stride, padding))[0])


def avg_pool(
    x: Any,
    size: windows.PerAxis,
    *,
    stride: windows.PerAxis | None = None,
    padding: windows.PerAxis = 0,
) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    image, own = _pooled("avg_pool", x, size, stride, padding)
    return Tensor(windows.avg_pool(image, own, windows.window_sizes(image, own, True)))


def attention(
    q: Any, k: Any, v: Any, *, bias: Any = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """`softmax(q @ k.mT * scale + bias) @ v` in one kernel, for (..., heads, length, features).

    If `causal`, query i sees keys 0 to i. `scale` is `1 / sqrt(features)` by default.
    """
    owner = _owner("attention", q, k, v, bias)
    query, keys, values = promoted(owner, [q, k, v])
    with refusing(owner, "attention"):
        factor = max((*query.shape[-1:], 1)) ** -0.5 if scale is None else float(scale)
    added = None if bias is None else as_node(owner, bias)
    if added and not added.dtype.is_float:
        owner.refuse(
            f"attention needs a bias of floats, not {added.dtype}", "use np.where(mask, 0, -np.inf)"
        )
    found = attend(query, keys, values, added, bool(causal), factor)
    return Tensor(maths.cast(found, query.dtype))


def erf(x: Any) -> Tensor:
    """The error function, which NumPy lacks."""
    return Tensor(maths.apply("erf", as_node(_owner("erf", x), x)))
