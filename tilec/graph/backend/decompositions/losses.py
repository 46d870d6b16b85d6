"""The gradient of a loss that picks one class in each row, as element-wise work."""

from typing import Any

import torch

MEAN = 1  # torch's number for this reduction.


def _nll_loss_backward(
    grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total_weight: Any
) -> Any:
    is_counted = target != ignored
    slope = -(grad / total_weight if reduction == MEAN else grad)
    slope = slope if weight is None else slope * weight[target.long().where(is_counted, 0)]
    classes = torch.arange(x.shape[-1], device=x.device)
    is_picked = (classes == target[..., None]) & is_counted[..., None]
    return torch.where(is_picked, slope[..., None], 0).to(x.dtype).reshape(x.shape)


LOSSES = {torch.ops.aten.nll_loss_backward.default: _nll_loss_backward}
