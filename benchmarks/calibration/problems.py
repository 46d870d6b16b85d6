"""The same problems in the tile language, which give the model its trips and its traffic."""

import tilec as ct

Int = ct.Constant[int]


@ct.kernel
def matmul(a, b, out, TM: Int, TN: Int, TK: Int, BAND: Int, IN_RUNS: ct.Constant[bool]) -> None:
    """Tiles are numbered down the columns of bands of so many rows."""
    rows, columns = ct.cdiv(a.shape[0], TM), ct.cdiv(b.shape[1], TN)
    each = ct.cdiv(rows * columns, ct.num_blocks(0))
    for turn in range(each):
        tile = ct.bid(0) * each + turn if IN_RUNS else ct.bid(0) + turn * ct.num_blocks(0)
        if tile < rows * columns:
            i, j = tile // (BAND * columns) * BAND + tile % BAND, tile // BAND % columns
            acc = ct.zeros((TM, TN), ct.float32)
            for k in range(ct.cdiv(a.shape[1], TK)):
                acc = ct.mma(ct.load(a, (i, k), (TM, TK)), ct.load(b, (k, j), (TK, TN)), acc)
            ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def attention(q, k, v, out, TM: Int, TN: Int) -> None:
    """The softmax is left out, as only the cubin's instructions count."""
    i, head = ct.bid(0), ct.bid(1)
    shared = head // (q.shape[0] // k.shape[0])
    query = ct.load(q, (head, i, 0), (1, TM, 128)).reshape((TM, 128))
    acc = ct.zeros((TM, 128), ct.float32)
    for j in range(ct.cdiv(k.shape[1], TN)):
        keys = ct.load(k, (shared, j, 0), (1, TN, 128)).reshape((TN, 128))
        values = ct.load(v, (shared, j, 0), (1, TN, 128)).reshape((TN, 128))
        scores = ct.mma(query, keys.transpose(), ct.zeros((TM, TN), ct.float32))
        acc = ct.mma(scores.astype(v.dtype), values, acc)
    ct.store(out, (head, i, 0), acc.astype(out.dtype).reshape((1, TM, 128)))


@ct.kernel
def one_pass(x, out, WIDTH: Int) -> None:
    ct.store(out, (ct.bid(0), 0), ct.load(x, (ct.bid(0), 0), (1, WIDTH)))


@ct.kernel
def two_passes(x, out, WIDTH: Int) -> None:
    row, total = ct.bid(0), ct.zeros((1, WIDTH), ct.float32)
    for j in range(x.shape[1] // WIDTH):
        total += ct.load(x, (row, j), (1, WIDTH))
    for j in range(x.shape[1] // WIDTH):
        ct.store(out, (row, j), ct.load(x, (row, j), (1, WIDTH)) / total)


@ct.kernel
def triad(a, b, c, out) -> None:
    i = ct.bid(0)
    ct.store(out, i, ct.load(a, i, 32) * ct.load(b, i, 32) + ct.load(c, i, 32))
