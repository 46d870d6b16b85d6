"""Views a batch of products with as few axes as its strides allow."""

import math
from collections.abc import Callable
from dataclasses import replace

from tilec.ops.kernels.matmul import Extras
from tilec.ops.kernels.quantised import Blocks, Quantised
from tilec.runtime.refs import Ref

View = Callable[[Ref], Ref | None]


def fewest_axes(a: Ref, b: Ref, out: Ref, extras: Extras) -> tuple[Ref, Ref, Ref, Extras]:
    """Fold the batch into the rows if all of it shares one `b`, or else into one axis."""
    count, m = math.prod(out.shape[:-2]), out.shape[-2]

    def as_rows(x: Ref) -> Ref | None:
        rows = math.prod(x.shape[:-1])
        return x.try_reshape(rows, x.shape[-1]) if rows in (1, count * m) else None

    def as_matrix(x: Ref) -> Ref | None:
        return x.reshape(*x.shape[-2:]) if math.prod(x.shape[:-2]) == 1 else None

    def as_batch(x: Ref) -> Ref | None:
        members = math.prod(x.shape[:-2])
        return x.try_reshape(members, *x.shape[-2:]) if members in (1, count) else None

    for by_row, by_column in (as_rows, as_matrix), (as_batch, as_batch):
        left, right, result = by_row(a), by_column(b), by_row(out)
        viewed = _viewed(extras, by_row, by_column)
        if left and right and result and viewed:
            return left, right, result, viewed
    return a, b, out, extras


def _viewed(extras: Extras, by_row: View, by_column: View) -> Extras | None:
    old = extras.a.scales, extras.bias, extras.b.scales, extras.b.zeros
    new: list[Blocks | None] = []
    for blocks, view in zip(old, (by_row, by_row, by_column, by_column), strict=True):
        if blocks is None:
            new.append(None)
        elif values := view(blocks.values):
            # Rows that had one number for each member of the batch now have one each.
            height = blocks.sides[0] or int(values.shape[-2] > 1)
            new.append(Blocks(values, (height, blocks.sides[1])))
        else:
            return None
    a_scales, bias, b_scales, zeros = new
    b = replace(extras.b, scales=b_scales, zeros=zeros)
    return Extras(Quantised(a_scales), b, extras.factor, bias)
