"""Lowerings of convolution and pooling, and of their gradients."""

import itertools
from dataclasses import replace
from typing import Any

from tilec.graph.backend.calls import AtenCall, hint, lowers, lowers_by_name
from tilec.graph.model import maths, reductions, views, windows
from tilec.graph.model.maths import add, apply, mul, sub
from tilec.graph.model.nodes import Node, Shape
from tilec.graph.model.windows import Window


def _is_channels_last(example: Any) -> bool:
    extents, strides = (list(map(hint, sizes)) for sizes in (example.shape, example.stride()))
    return bool(strides[1] == 1 and extents[1] > 1)


def _conv_windows(op: Any, large: Shape) -> list[Window]:
    taps = op.weight.shape[2:]
    return windows.slide(op.input, "conv", large, taps, op.stride, op.padding, op.dilation)


@lowers_by_name("convolution")
def _convolution(call: AtenCall, op: Any) -> Node:
    x, w, channels_last = op.input, op.weight, _is_channels_last(call.example)
    if op.transposed:  # It is the gradient of a convolution from its result to its input.
        given = op.stride, op.padding, op.dilation, op.output_padding
        axes = zip(x.shape[2:], w.shape[2:], *map(itertools.cycle, given), strict=False)
        own = [
            Window(f, s, p, d, (n - 1) * s - 2 * p + (f - 1) * d + more + 1, n)
            for n, f, s, p, d, more in axes
        ]
        found = windows.conv_transposed(x, w, own, op.groups, channels_last)
    else:
        found = windows.conv(x, w, _conv_windows(op, x.shape[2:]), op.groups, channels_last)
    if op.bias is None:
        return found
    return add(found, views.reshape(maths.cast(op.bias, found.dtype), (-1, *[1] * (x.ndim - 2))))


@lowers_by_name("convolution_backward")
def _convolution_backward(call: AtenCall, op: Any) -> list[Node | None]:
    grad, channels_last = op.grad_output, _is_channels_last(call.fx_node.args[1].meta["val"])
    large, small = (grad, op.input) if op.transposed else (op.input, grad)
    own = _conv_windows(op, large.shape[2:])
    own = [replace(window, count=n) for window, n in zip(own, small.shape[2:], strict=True)]
    reverse = windows.conv if op.transposed else windows.conv_transposed
    to_input = reverse(grad, op.weight, own, op.groups, channels_last)
    to_weight = windows.conv_weight_gradient(large, small, own, op.groups)
    found = to_input, to_weight, reductions.sum_out(grad, [0, *range(2, grad.ndim)])
    return [x if wanted else None for x, wanted in zip(found, op.output_mask, strict=True)]


def _pool_windows(call: AtenCall, op: Any, dilation: Any = 1) -> list[Window]:
    space, stride = op.self.shape[-3 if "3d" in call.name else -2 :], op.stride or op.kernel_size
    options = op.kernel_size, stride, op.padding, dilation, op.ceil_mode
    return windows.slide(op.self, "pooling", space, *options)


@lowers_by_name("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(call: AtenCall, op: Any) -> tuple[Node, Node]:
    return windows.max_pool(op.self, _pool_windows(call, op, op.dilation))


@lowers_by_name("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(call: AtenCall, op: Any) -> Node:
    own = _pool_windows(call, op, op.dilation)
    return windows.max_pool_gradient(op.grad_output, op.indices, own)


@lowers_by_name("avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward")
def _avg_pool(call: AtenCall, op: Any) -> Node:
    own = _pool_windows(call, op)
    sizes = windows.window_sizes(op.self, own, op.count_include_pad)
    if op.divisor_override:
        sizes = call.owner.full(op.divisor_override, (), sizes.dtype)
    if call.name.endswith("backward"):
        return windows.avg_pool_gradient(op.grad_output, own, sizes)
    return windows.avg_pool(op.self, own, sizes)


def _adaptive_shares(x: Node, extent: int, count: int) -> Node:
    """The part that each element has in the mean of each window, as (count, extent)."""
    window, element = (maths.iota(x.owner, (count, extent), axis) for axis in (0, 1))
    start = apply("floordiv", mul(window, extent), count)
    end = apply("cdiv", mul(add(window, 1), extent), count)
    inside = apply("and", apply("le", start, element), apply("lt", element, end))
    return maths.where(inside, maths.div(1, maths.cast(sub(end, start), x.dtype)), 0)


@lowers("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool_backward(call: AtenCall, grad: Node, x: Node) -> Node:
    found = maths.widen(grad)
    for _ in range(2):  # Each turn spreads the last axis, and then swaps the two.
        shares = _adaptive_shares(found, x.shape[-1], found.shape[-1])
        terms = maths.where(apply("lt", 0, shares), mul(views.expand_dims(found, [-1]), shares), 0)
        found, x = views.swap(reductions.sum_out(terms, [-2])), views.swap(x)
    return found
