"""Mends torch's decompositions of the norms where a step of theirs leaves its dtype's range.

Each function takes torch's own rule, and then the op's arguments.
"""

from collections.abc import Callable
from typing import Any

import torch


def _wide(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_channel(vector: Any, x: Any) -> Any:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _layer_norm_backward(
    rule: Any, grad: Any, x: Any, shape: Any, mean: Any, factor: Any, *rest: Any
) -> Any:
    """A CPU keeps the moments in the dtype of x, where the factor over a length can underflow."""
    return rule(grad, x, shape, _wide(mean), _wide(factor), *rest)


def _moments(x: Any, axes: Any, eps: float) -> tuple[Any, Any]:
    """The mean, and the factor that normalises. A variance overflows long before its root."""
    deviation, mean = torch.std_mean(_wide(x), list(axes), correction=0)
    squared = deviation * deviation + eps
    return mean, torch.where(squared.isinf(), deviation.reciprocal(), squared.rsqrt())


def _affine(y: Any, weight: Any, bias: Any) -> Any:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _layer_norm(rule: Any, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    found = rule(x, shape, weight, bias, eps)
    if not x.numel():
        return found
    mean, factor = (y.reshape(found[1].shape) for y in _moments(x, range(-len(shape), 0), eps))
    y = _affine((x - mean) * factor, weight, bias).contiguous()
    return tuple(a.to(b.dtype) for a, b in zip((y, mean, factor), found, strict=True))


def _group_norm(rule: Any, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    (groups, eps), found = rest[-2:], rule(x, weight, bias, *rest)
    if not x.numel():
        return found
    mean, factor = _moments(x.reshape(x.shape[0], groups, -1), [2], eps)
    vectors = (y if y is None else _by_channel(y, x) for y in (weight, bias))
    y = _affine((x - _by_group(mean, x)) * _by_group(factor, x), *vectors)
    return tuple(a.to(b.dtype) for a, b in zip((y, mean, factor), found, strict=True))


def _by_group(moment: Any, x: Any) -> Any:
    each = _wide(moment).repeat_interleave(x.shape[1] // moment.shape[1], 1)
    return each.reshape(*each.shape, *[1] * (x.ndim - 2))


def _group_norm_backward(rule: Any, grad: Any, x: Any, mean: Any, factor: Any, *rest: Any) -> Any:
    """The rule cubes the factor, which can underflow. So it gets x already normalised."""
    normal = (_wide(x) - _by_group(mean, x)) * _by_group(factor, x)
    moments = torch.zeros_like(_wide(mean)), torch.ones_like(_wide(factor))
    weight = rest[0] if rest[0] is None else _wide(rest[0])
    dx, *others = rule(_wide(grad), normal, *moments, weight, *rest[1:])
    dx = dx if dx is None else (dx * _by_group(factor, x)).to(x.dtype)
    dtype = x.dtype if weight is None else rest[0].dtype
    return dx, *(y if y is None else y.to(dtype) for y in others)


def _batch_norm(rule: Any, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    (training, _, eps), found = rest[-3:], rule(x, weight, bias, *rest)
    if not training:
        return found
    mean, factor = _moments(x, [0, *range(2, x.ndim)], eps)
    vectors = (y if y is None else _by_channel(y, x) for y in (weight, bias))
    y = _affine((x - _by_channel(mean, x)) * _by_channel(factor, x), *vectors)
    return y.to(x.dtype), mean.to(found[1].dtype), factor.to(found[2].dtype), *found[3:]


def _batch_norm_backward(rule: Any, grad: Any, x: Any, weight: Any, *rest: Any) -> Any:
    """The rule squares the factor, which can underflow. So it gets x already normalised."""
    *running, mean, factor, training, eps, wanted = rest
    if not training:
        return rule(grad, x, weight, *rest)
    normal = (_wide(x) - _by_channel(mean, x)) * _by_channel(factor, x)
    gain = _wide(factor) if weight is None else _wide(factor) * weight
    moments = torch.zeros_like(mean), torch.ones_like(factor)
    dx, *others = rule(grad, normal, gain, *running, *moments, training, eps, wanted)
    dtype = x.dtype if weight is None else weight.dtype
    return dx.to(x.dtype), *(y if y is None else y.to(dtype) for y in others)


MENDED: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.native_layer_norm.default: _layer_norm,
    torch.ops.aten.native_group_norm.default: _group_norm,
    torch.ops.aten.native_group_norm_backward.default: _group_norm_backward,
    torch.ops.aten.native_layer_norm_backward.default: _layer_norm_backward,
    torch.ops.aten._native_batch_norm_legit.no_stats: _batch_norm,
    torch.ops.aten._native_batch_norm_legit_functional.default: _batch_norm,
    torch.ops.aten.native_batch_norm_backward.default: _batch_norm_backward,
}
