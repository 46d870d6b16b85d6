"""A dozen kernels of a language model. A case is (kernel, grid, args, [(output, expected)])."""

import math

import numpy as np

import tilec as ct

Int, ZERO = ct.Constant[int], ct.PaddingMode.ZERO
F16, F32, I32 = np.float16, np.float32, np.int32
CASES = {}


def case(function):
    CASES[function.__name__.removesuffix("_case")] = function
    return function


def normal(rng, *shape, dtype=F32):
    return rng.standard_normal(shape).astype(dtype)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@ct.kernel
def rope(q, cos, sin, HEADS: Int, HALF: Int):
    token = ct.bid(0)
    c, s = ct.load(cos, (token, 0), (1, HALF)), ct.load(sin, (token, 0), (1, HALF))
    low = ct.load(q, (token, 0, 0), (1, HEADS, HALF), padding_mode=ZERO)
    high = ct.load(q, (token, 0, 1), (1, HEADS, HALF), padding_mode=ZERO)
    ct.store(q, (token, 0, 0), (low * c - high * s).astype(q.dtype))
    ct.store(q, (token, 0, 1), (high * c + low * s).astype(q.dtype))


@case
def rope_case(rng):
    q, angle = normal(rng, 5, 6, 64, dtype=F16), normal(rng, 5, 32)
    turned = (q[..., :32] + 1j * q[..., 32:].astype(F32)) * np.exp(1j * angle)[:, None]
    expected = np.concatenate([turned.real, turned.imag], -1)
    return rope, (5,), (q, np.cos(angle), np.sin(angle), 8, 32), [(q, expected)]


@ct.kernel
def cross_entropy(logits, labels, loss, TILE: Int):
    """Leaves the gradient in place of the logits. A negative label is ignored."""
    row, tiles = ct.bid(0), ct.num_tiles(logits, 1, (1, TILE))
    label = ct.load(labels, row, ())
    if label < 0:
        for j in range(tiles):
            ct.store(logits, (row, j), ct.zeros((1, TILE), logits.dtype))
        return
    peak, total = ct.float32(-math.inf), ct.float32(0)
    for j in range(tiles):
        x = ct.load(logits, (row, j), (1, TILE), padding_mode=ct.PaddingMode.NEG_INF)
        higher = ct.maximum(peak, ct.max(x))
        peak, total = higher, total * ct.exp(peak - higher) + ct.sum(ct.exp(x - higher))
    ct.store(loss, row, peak + ct.log(total) - ct.gather(logits, (row, label)))
    for j in range(tiles):
        p = ct.exp(ct.load(logits, (row, j), (1, TILE)) - peak) / total
        is_label = j * TILE + ct.arange(TILE, dtype=ct.int32) == label
        ct.store(logits, (row, j), ct.where(is_label, p - 1, p))


@case
def cross_entropy_case(rng):
    logits, labels, loss = (
        normal(rng, 4, 5003),
        np.array([7, -1, 5002, 2048], I32),
        np.zeros(4, F32),
    )
    p, used = softmax(logits), labels >= 0
    gradient = (p - (np.arange(5003) == labels[:, None])) * used[:, None]
    expected = [(loss, -np.log(p[range(4), labels]) * used), (logits, gradient)]
    return cross_entropy, (4,), (logits, labels, loss, 2048), expected


@ct.kernel
def route(scores, experts, weights, counts, TOKENS: Int, EXPERTS: Int, TOP: Int):
    """The best experts for each token, their softmax weights, and how many tokens each gets."""
    i, names = ct.bid(0), ct.arange(EXPERTS, dtype=ct.int32)
    x = ct.load(scores, (i, 0), (TOKENS, EXPERTS), padding_mode=ZERO)
    e = ct.exp(x - ct.max(x, 1, keepdims=True))
    p = e / ct.sum(e, 1, keepdims=True)
    real = (i * TOKENS + ct.arange(TOKENS, dtype=ct.int32) < scores.shape[0])[:, None]
    for k in ct.static_iter(range(TOP)):
        best = ct.argmax(p, 1, keepdims=True)
        ct.store(experts, (i, k), best)
        ct.store(weights, (i, k), ct.max(p, 1, keepdims=True))
        ct.atomic_add(counts, ct.where(real, best, -1), 1)
        p = ct.where(names == best, -1.0, p)


@case
def route_case(rng):
    scores, counts = normal(rng, 100, 16), np.zeros(16, I32)
    experts, weights = np.zeros((100, 2), I32), np.zeros((100, 2), F32)
    best = np.argsort(-scores)[:, :2]
    expected = [
        (experts, best),
        (weights, np.take_along_axis(softmax(scores), best, 1)),
        (counts, np.bincount(best.ravel(), minlength=16)),
    ]
    return route, (2,), (scores, experts, weights, counts, 64, 16, 2), expected


@ct.kernel
def expert_matmul(x, w, tokens, owners, out, TM: Int, TN: Int, TK: Int):
    """`tokens` is sorted by expert, and padded with -1 so that each tile has one owner."""
    i, j = ct.bid(0), ct.bid(1)
    rows, expert = ct.load(tokens, i, TM)[:, None], ct.load(owners, i, ())
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(x.shape[1], TK)):
        left = ct.gather(x, (rows, k * TK + ct.arange(TK, dtype=ct.int32)))
        right = ct.load(w, (expert, j, k), (1, TN, TK), padding_mode=ZERO).reshape((TN, TK))
        acc = ct.mma(left, ct.transpose(right), acc)
    ct.scatter(out, (rows, j * TN + ct.arange(TN, dtype=ct.int32)), acc.astype(out.dtype))


@case
def expert_matmul_case(rng):
    x, w = normal(rng, 100, 160, dtype=F16), normal(rng, 3, 96, 160, dtype=F16)
    choice, tokens, out = np.arange(100) % 3, np.full((3, 64), -1, I32), np.zeros((100, 96), F16)
    for expert in range(3):
        mine = rng.permutation(np.flatnonzero(choice == expert))
        tokens[expert, : mine.size] = mine
    expected = np.einsum("tk,tnk->tn", x.astype(F32), w[choice].astype(F32))
    args = x, w, tokens.ravel(), np.arange(3, dtype=I32), out, 64, 64, 32
    return expert_matmul, (3, 2), args, [(out, expected)]


@ct.kernel
def split_k(a, b, out, TILE: Int):
    i, j, acc = ct.bid(0), ct.bid(1), ct.zeros((TILE, TILE), ct.float32)
    for k in range(ct.bid(2), ct.cdiv(a.shape[1], TILE), ct.num_blocks(2)):
        left = ct.load(a, (i, k), (TILE, TILE), padding_mode=ZERO)
        acc = ct.mma(left, ct.load(b, (k, j), (TILE, TILE), padding_mode=ZERO), acc)
    offsets = ct.arange(TILE, dtype=ct.int32)
    ct.atomic_add(out, ((i * TILE + offsets)[:, None], j * TILE + offsets), acc)


@case
def split_k_case(rng):
    a, b, out = (
        normal(rng, 40, 720, dtype=F16),
        normal(rng, 720, 80, dtype=F16),
        np.zeros((40, 80), F32),
    )
    return split_k, (1, 2, 5), (a, b, out, 64), [(out, a.astype(F32) @ b)]


@ct.kernel
def paged_decode(q, keys, values, table, lengths, out, scale, HEADS: Int, PAGE: Int, D: Int):
    sequence = ct.bid(0)
    query = ct.load(q, (sequence, 0, 0), (1, HEADS, D), padding_mode=ZERO).reshape((HEADS, D))
    length, acc = ct.load(lengths, sequence, ()), ct.zeros((HEADS, D), ct.float32)
    peak, total = ct.full((HEADS, 1), -math.inf, ct.float32), ct.zeros((HEADS, 1), ct.float32)
    for j in range(ct.cdiv(length, PAGE)):
        page = ct.load(table, (sequence, j), ())
        k = ct.load(keys, (page, 0, 0), (1, PAGE, D)).reshape((PAGE, D))
        s = ct.mma(query, ct.transpose(k), ct.zeros((HEADS, PAGE), ct.float32)) * scale
        s = ct.where(j * PAGE + ct.arange(PAGE, dtype=ct.int32) < length, s, -math.inf)
        higher = ct.maximum(peak, ct.max(s, 1, keepdims=True))
        p, decay = ct.exp(s - higher), ct.exp(peak - higher)
        v = ct.load(values, (page, 0, 0), (1, PAGE, D)).reshape((PAGE, D))
        acc = ct.mma(p.astype(v.dtype), v, acc * decay)
        peak, total = higher, total * decay + ct.sum(p, 1, keepdims=True)
    ct.store(out, (sequence, 0, 0), (acc / total).astype(out.dtype)[None])


@case
def paged_decode_case(rng):
    q, (keys, values) = normal(rng, 3, 4, 64, dtype=F16), normal(rng, 2, 18, 32, 64, dtype=F16)
    table, lengths = rng.permutation(18).astype(I32).reshape(3, 6), np.array([1, 64, 171], I32)
    out, expected = np.zeros_like(q), []
    for query, pages, n in zip(q, table, lengths, strict=True):
        k, v = (x[pages].reshape(-1, 64)[:n].astype(F32) for x in (keys, values))
        expected.append(softmax(query @ k.T / 8) @ v)
    args = q, keys, values, table, lengths, out, 0.125, 4, 32, 64
    return paged_decode, (3,), args, [(out, expected)]


def scramble(x):
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@ct.kernel
def dropout(x, out, seed, rate, TILE: Int):
    i = ct.bid(0) * TILE + ct.arange(TILE, dtype=ct.int32)
    uniform = (scramble((i + seed).astype(ct.uint32)) >> 8).astype(ct.float32) / 2**24
    ct.scatter(out, i, ct.where(uniform >= rate, ct.gather(x, i) / (1 - rate), 0))


@case
def dropout_case(rng):
    x, out = normal(rng, 3001), np.zeros(3001, F32)
    kept = (scramble(np.arange(3001, dtype=np.uint32) + 99) >> 8) / 2**24 >= 0.25
    return dropout, (3,), (x, out, 99, 0.25, 1024), [(out, x * kept / 0.75)]


@ct.kernel
def rms_norm_backward(x, gain, grad, dx, dgain, ROWS: Int, WIDTH: Int):
    g, partial = ct.load(gain, 0, WIDTH, padding_mode=ZERO), ct.zeros(WIDTH, ct.float32)
    for i in range(ct.bid(0), ct.cdiv(x.shape[0], ROWS), ct.num_blocks(0)):
        v = ct.load(x, (i, 0), (ROWS, WIDTH), padding_mode=ZERO)
        dy = ct.load(grad, (i, 0), (ROWS, WIDTH), padding_mode=ZERO)
        r = ct.rsqrt(ct.sum(v * v, 1, keepdims=True) / x.shape[1] + 1e-5)
        along = ct.sum(dy * g * v, 1, keepdims=True) / x.shape[1]
        ct.store(dx, (i, 0), r * (dy * g - v * r * r * along))
        partial += ct.sum(dy * v * r, 0)
    ct.atomic_add(dgain, ct.arange(WIDTH, dtype=ct.int32), partial)


@case
def rms_norm_backward_case(rng):
    (x, grad, dx), gain, dgain = normal(rng, 3, 21, 400), normal(rng, 400), np.zeros(400, F32)
    r = 1 / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
    wanted = r * grad * gain - x * r**3 * (grad * gain * x).mean(1, keepdims=True)
    expected = [(dx, wanted), (dgain, (grad * x * r).sum(0))]
    return rms_norm_backward, (2,), (x, gain, grad, dx, dgain, 4, 512), expected


@ct.kernel
def packed_matmul(x, packed, scales, out, TM: Int, TN: Int, GROUP: Int):
    """Each byte holds the weights of two neighbouring columns, and each group of rows a scale."""
    j, acc = ct.bid(0), ct.zeros((TM, TN), ct.float32)
    for k in range(scales.shape[0]):
        pairs = ct.load(packed, (k, j), (GROUP, TN // 2))[:, :, None]
        nibbles = ct.cat((pairs & 15, pairs >> 4), 2).reshape((GROUP, TN))
        w = (nibbles.astype(ct.float16) - 8) * ct.load(scales, (k, j), (1, TN))
        acc = ct.mma(ct.load(x, (0, k), (TM, GROUP), padding_mode=ZERO), w, acc)
    ct.store(out, (0, j), acc)


@case
def packed_matmul_case(rng):
    x, scales = normal(rng, 50, 256, dtype=F16), normal(rng, 4, 128, dtype=F16)
    w, out = rng.integers(0, 16, (256, 128), np.uint8), np.zeros((50, 128), F32)
    expected = x.astype(F32) @ ((w.astype(F16) - 8) * scales.repeat(64, 0))
    args = x, w[:, ::2] | w[:, 1::2] << 4, scales, out, 64, 64, 64
    return packed_matmul, (2,), args, [(out, expected)]


@ct.kernel
def linear_recurrence(decay, drive, out, CHANNELS: Int, STEPS: Int):
    """h[t] = decay[t] * h[t - 1] + drive[t], as in a state-space layer."""
    i, h = ct.bid(0), ct.zeros((CHANNELS, 1), ct.float32)
    for j in range(ct.num_tiles(out, 1, (CHANNELS, STEPS))):
        a = ct.load(decay, (i, j), (CHANNELS, STEPS), padding_mode=ZERO)
        b = ct.load(drive, (i, j), (CHANNELS, STEPS), padding_mode=ZERO)
        a, b = ct.scan((a, b), 1, lambda p, q, r, s: (p * r, q * r + s), (1.0, 0.0))
        states = a * h + b
        ct.store(out, (i, j), states)
        h = ct.extract(states, (0, STEPS - 1), (CHANNELS, 1))


@case
def linear_recurrence_case(rng):
    decay, (drive, out) = rng.random((10, 600), F32), normal(rng, 2, 10, 600)
    expected = drive.copy()
    for t in range(1, 600):
        expected[:, t] += decay[:, t] * expected[:, t - 1]
    return linear_recurrence, (2,), (decay, drive, out, 8, 256), [(out, expected)]


@ct.kernel
def embedding_bag(table, ids, offsets, out, D: Int):
    bag = ct.bid(0)
    mine = ids.slice(0, ct.load(offsets, bag, ()), ct.load(offsets, bag + 1, ()))
    total, done = ct.zeros(D, ct.float32), 0
    while done < mine.shape[0]:
        rows = ct.gather(mine, done + ct.arange(8, dtype=ct.int32), padding_value=-1)
        total += ct.sum(ct.gather(table, (rows[:, None], ct.arange(D, dtype=ct.int32))), 0)
        done += 8
    ct.store(out, (bag, 0), total[None] / max(mine.shape[0], 1))


@case
def embedding_bag_case(rng):
    table, ids, out = normal(rng, 50, 96), rng.integers(0, 50, 30, I32), normal(rng, 4, 96)
    offsets = np.array([0, 3, 3, 22, 30], I32)
    expected = [table[bag].sum(0) / max(len(bag), 1) for bag in np.split(ids, offsets[1:-1])]
    return embedding_bag, (4,), (table, ids, offsets, out, 128), [(out, expected)]


@ct.kernel
def adam(weight, grad, mean, variance, rate, step, TILE: Int):
    i = ct.bid(0)
    g = ct.load(grad, i, TILE).astype(ct.float32)
    m = 0.9 * ct.load(mean, i, TILE) + 0.1 * g
    v = 0.99 * ct.load(variance, i, TILE) + 0.01 * g * g
    ct.store(mean, i, m)
    ct.store(variance, i, v)
    update = m / (1 - 0.9**step) / (ct.sqrt(v / (1 - 0.99**step)) + 1e-8)
    ct.store(weight, i, ct.load(weight, i, TILE) - rate * update)


@case
def adam_case(rng):
    weight, mean, grad = normal(rng, 2503), normal(rng, 2503), normal(rng, 2503, dtype=F16)
    variance, g = rng.random(2503, F32), grad.astype(F32)
    m, v = 0.9 * mean + 0.1 * g, 0.99 * variance + 0.01 * g * g
    stepped = weight - 0.01 * m / (1 - 0.9**3) / (np.sqrt(v / (1 - 0.99**3)) + 1e-8)
    args = weight, grad, mean, variance, 0.01, 3.0, 1024
    return adam, (3,), args, [(weight, stepped), (mean, m), (variance, v)]
