"""Layer and RMS normalisation of rows that one tile covers, and their gradients.

Each element is read from memory once. `long_norm` has the kernels for other rows.
"""

from typing import Any

import tilec as ct
from tilec.ops.kernels.common import Flag, Pieces, Shape, accumulator
from tilec.ops.kernels.moments import Epsilon, Rows


def normalised(rows: Rows, eps: Epsilon, centre: bool) -> tuple[Any, Any]:
    """The rows, and the factor by which they were scaled."""
    values = rows.reader(rows.x)
    centred = rows.centred(values)[0] if centre else values
    factor = rows.factor(centred, eps)
    if rows.tile[0] > 1:  # With no eps, a row past the end has an infinite factor.
        factor = ct.where(rows.exist(), factor, 0)
    return centred(0) * factor, factor


@ct.kernel
def norm(
    x: ct.Array,
    weight: ct.Array | None,
    bias: ct.Array | None,
    out: ct.Array,
    eps: Epsilon,
    CENTRE: Flag,
    TILE: Shape,
) -> None:
    rows = Rows(x, ct.bid(0), TILE)
    result = rows.affine(normalised(rows, eps, CENTRE)[0], weight, bias)
    ct.store(out, (ct.bid(0), 0), result.astype(out.dtype))


def store_shares(arrays: tuple[Any, ...], index: Any, sums: Any) -> None:
    """A block's shares of the gradients of the weight and the bias, each as a row of its array."""
    for n in ct.static_iter(n for n in range(2) if arrays[n] is not None):
        ct.store(arrays[n], index, ct.sum(sums[n], axis=0, keepdims=True).astype(arrays[n].dtype))


@ct.kernel
def norm_backward(
    grad: ct.Array,
    x: ct.Array,
    weight: ct.Array | None,
    out: ct.Array,
    weight_shares: ct.Array | None,
    bias_shares: ct.Array | None,
    eps: Epsilon,
    CENTRE: Flag,
    TILE: Shape,
) -> None:
    """Any number of blocks share out the rows. `out` is the gradient of x."""
    if weight_shares is not None or bias_shares is not None:
        ct.grid_dependency_control_launch_dependents()
    to_weight = to_bias = ct.zeros(TILE, accumulator(x.dtype))
    gain = Rows(x, 0, TILE).gain(weight)
    for i in range(ct.bid(0), ct.cdiv(x.shape[0], TILE[0]), ct.num_blocks(0)):
        rows = Rows(x, i, TILE)
        normal, factor = normalised(rows, eps, CENTRE)
        d_out = rows.reader(grad)(0)
        to_weight, to_bias = to_weight + d_out * normal, to_bias + d_out
        d_in = unscaled_gradient(rows, d_out * gain, normal, CENTRE) * factor
        ct.store(out, (i, 0), d_in.astype(out.dtype))
    store_shares((weight_shares, bias_shares), (ct.bid(0), 0), (to_weight, to_bias))


def slopes(rows: Rows, d_normal: Pieces, normal: Pieces, centre: bool) -> Any:
    """The means of `d_normal`, where a norm centres, and of `d_normal * normal`."""
    if centre:
        return rows.means(d_normal, lambda j: d_normal(j) * normal(j))
    return 0, rows.mean(lambda j: d_normal(j) * normal(j))


def unscaled_gradient(rows: Rows, d_normal: ct.Tile, normal: ct.Tile, centre: bool) -> Any:
    shift, stretch = slopes(rows, lambda j: d_normal, lambda j: normal, centre)
    return d_normal - shift - normal * stretch
