"""A 3x3, stride-1, channels-last convolution in Triton, in each direction.

The image and the channels are constants, which is more than tilec's kernels are told, and tiles
must divide the channels. With TMA, the operand that needs no gather comes through a descriptor.
"""

import triton
import triton.language as tl


@triton.jit
def within(row, col, SIDE: tl.constexpr):
    """One unsigned comparison checks both ends of a range."""
    return (row.to(tl.uint32) < SIDE) & (col.to(tl.uint32) < SIDE)


@triton.jit
def correlate(
    x,
    w,
    y,
    pixels,
    steps,
    SIDE: tl.constexpr,
    C: tl.constexpr,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    BACKWARD: tl.constexpr,
    TMA: tl.constexpr,
):
    """w is (C, 9 * C). Backward-data mirrors the taps, and sums over w's rows.

    `steps` is 9 * C // TK. As a constant, it would let ptxas unroll away the loop to be measured.
    """
    pixel = tl.program_id(0) * TM + tl.arange(0, TM)[:, None]
    first_out = tl.program_id(1) * TN
    outs, depth = first_out + tl.arange(0, TN)[None, :], tl.arange(0, TK)
    # A row far outside the image stands for the test against the end of the batch.
    row, col = tl.where(pixel < pixels, pixel // SIDE % SIDE, -9), pixel % SIDE
    x += pixel * C + depth[None, :]
    if not TMA:
        w += depth[:, None] * (9 * C) + outs if BACKWARD else outs * (9 * C) + depth[:, None]
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(steps):
        first, tap = step // 9 * TK, step % 9
        place = 8 - tap if BACKWARD else tap
        dy, dx = place // 3 - 1, place % 3 - 1
        patch = tl.load(x + ((dy * SIDE + dx) * C + first), within(row + dy, col + dx, SIDE), 0.0)
        if not TMA:
            weights = tl.load(w + (tap * C + (first * (9 * C) if BACKWARD else first)))
        elif BACKWARD:
            weights = w.load([first, tap * C + first_out])
        else:
            weights = w.load([first_out, tap * C + first]).T
        acc = tl.dot(patch, weights, acc)
    tl.store(y + pixel * C + outs, acc, pixel < pixels)


@triton.jit
def weight_gradient(
    x,
    dy,
    parts,
    pixels,
    SIDE: tl.constexpr,
    C: tl.constexpr,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    BOX: tl.constexpr,
    TMA: tl.constexpr,
):
    """parts is (splits, C, 9 * C). A step takes TK pixels: in a row, or in squares of side BOX."""
    first_filter, split = tl.program_id(0) * TM, tl.program_id(2)
    filters, column = first_filter + tl.arange(0, TM), tl.program_id(1) * TN + tl.arange(0, TN)
    down, right = (column // C // 3 - 1)[None, :], (column // C % 3 - 1)[None, :]
    lane = tl.arange(0, TK)[:, None]
    if BOX:
        image, row, col = lane // (BOX * BOX), lane // BOX % BOX, lane % BOX
        lane = (image * SIDE + row) * SIDE + col
        steps = tl.cdiv(pixels, TK // (BOX * BOX) * SIDE * SIDE) * (SIDE // BOX) * (SIDE // BOX)
    else:
        steps = tl.cdiv(pixels, TK)
    x += (lane + down * SIDE + right) * C + (column % C)[None, :]
    if not TMA:
        dy += lane.T * C + filters[:, None]
    each = tl.cdiv(steps, tl.num_programs(2))
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(split * each, min((split + 1) * each, steps)):
        if BOX:
            top, left = step // (SIDE // BOX) % (SIDE // BOX) * BOX, step % (SIDE // BOX) * BOX
            images = step // (SIDE // BOX * (SIDE // BOX)) * (TK // (BOX * BOX))
            first = (images * SIDE + top) * SIDE + left
            inside = within(row + down + top, col + right + left, SIDE)
        else:
            first = step * TK
            inside = within(
                (first + lane) // SIDE % SIDE + down, (first + lane) % SIDE + right, SIDE
            )
        live = lane < pixels - first
        patch = tl.load(x + first * C, inside & live, 0.0)
        # Transposing a tile that pointers have loaded would keep it out of sm_80's pipeline.
        pull = dy.load([first, first_filter]).T if TMA else tl.load(dy + first * C, live.T, 0.0)
        acc = tl.dot(pull, patch, acc)
    place = (split * C + filters[:, None]) * (9 * C) + column[None, :]
    tl.store(parts + place, acc, column[None, :] < 9 * C)
