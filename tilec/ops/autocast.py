"""Casts an operation's tensors as `torch.autocast` does those of torch's own op."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tilec.ops.plan import Keywords

# Products narrow on every device, and the others change only on a GPU. Of a product, only so many
# leading arrays are operands. A bias, a mask or a scale may have any dtype, and keeps its digits.
_NARROWED = dict.fromkeys(
    ("matmul", "grouped_matmul", "conv", "conv_backward_data", "conv_backward_weight"), 2
) | dict.fromkeys(
    ("attention", "attention_with_lse", "varlen_attention", "varlen_attention_with_lse"), 3
)
_IN_FLOAT32 = ("softmax", "log_softmax", "layer_norm", "rms_norm")
_PROMOTED = ("scatter_nd",)


def autocast(name: str, arrays: Sequence[Any], options: Keywords) -> tuple[Sequence[Any], Keywords]:
    """The arrays, of which any but the first may be None. Autograd sees the casts."""
    device = arrays[0].device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return arrays, options
    if name == "cross_entropy":  # It computes in float32 in any case, so the logits need no copy.
        return arrays, (*options, ("wide", True))
    dtype = chosen_dtype(name, device, [x.dtype for x in arrays if _is_eligible(x)])
    count = _NARROWED.get(name, len(arrays))
    cast = [x.to(dtype) if dtype is not None and _is_eligible(x) else x for x in arrays[:count]]
    return [*cast, *arrays[count:]], options


def chosen_dtype(name: str, device: str, given: Sequence[Any]) -> Any:
    """That to which the eligible tensors are cast, or None."""
    if name in _NARROWED:
        return torch.get_autocast_dtype(device)
    if device == "cuda" and name in _IN_FLOAT32:
        return torch.float32
    if device == "cuda" and name in _PROMOTED and given:
        return functools.reduce(torch.promote_types, given)
    return None


def _is_eligible(x: Any) -> bool:
    """An 8-bit float was quantised on purpose."""
    return x is not None and x.is_floating_point() and x.dtype.itemsize in (2, 4)
