"""Decompositions of the two ops that torch's transformer modules call in inference.

Each is a whole layer, for which torch has no decomposition of its own.
"""

import math
from typing import Any

import torch
from torch.nn import functional

KEY_PADDING = 1  # The type of a mask that is (batch, keys). Any other broadcasts to the scores.


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    if query is key is value:
        parts = functional.linear(query, weight, bias).chunk(3, -1)
    else:
        parts = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
    seen = None if mask is None else mask == 0
    if seen is not None and mask_type == KEY_PADDING:
        seen = seen[:, None, None]
    mixed = functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)
    result = functional.linear(mixed, out_weight, out_bias)
    if not need_weights:
        return result, None
    scores = q @ k.mT * (width // heads) ** -0.5
    weights = (scores if seen is None else scores.where(seen, -math.inf)).softmax(-1)
    return result, weights.mean(1) if average else weights


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    # Each pair is a weight and a bias.
    attention, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[i : i + 2] for i in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(y: Any) -> Any:
        options: dict[str, Any] = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return _multi_head_attention(y, y, y, width, heads, *attention, **options)[0]

    def feed_forward(y: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *up)), *down)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, eps)
    return x


FAST_PATHS = {
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
