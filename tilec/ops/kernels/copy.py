"""One kernel that adds up partial results. With one part it copies, and with none it clears."""

import tilec as ct
from tilec.ops.kernels.common import Shape, accumulator, tiles_along, unravel, widened


@ct.kernel
def add_up(parts: ct.Array, out: ct.Array, TILE: Shape) -> None:
    index = unravel(ct.bid(0), tiles_along(out.shape, TILE[1:]))
    total = ct.load(parts, (0, *index), TILE)
    if TILE[0] > 1:
        total = widened(total)
        for i in range(1, ct.cdiv(parts.shape[0], TILE[0])):
            total += ct.load(parts, (i, *index), TILE).astype(accumulator(parts.dtype))
        total = ct.sum(total, axis=0)
    ct.store(out, index, total.reshape(TILE[1:]).astype(out.dtype))
