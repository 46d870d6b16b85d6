"""Trains a small network whose layers are tile kernels, beside the same network in plain PyTorch.

Only the forward kernels are written here; tilec derives their gradients. It needs torch.
"""

import torch
import torch.nn.functional as F

import tilec as ct
from tilec.torch import torch_kernel

TILE = 16


@ct.kernel
def dense_kernel(x, weight, bias, out, ACTIVATE: ct.Constant[bool]):
    i, j = ct.bid(0), ct.bid(1)
    total = ct.zeros((TILE, TILE), ct.float32)
    for k in range(ct.num_tiles(x, 1, (TILE, TILE))):
        total = ct.mma(
            ct.load(x, (i, k), (TILE, TILE)), ct.load(weight, (k, j), (TILE, TILE)), total
        )
    total += ct.load(bias, j, TILE)
    ct.store(out, (i, j), ct.tanh(total) if ACTIVATE else total)


@ct.kernel
def cross_entropy_kernel(logits, labels, loss):
    """For at most TILE classes. Each block adds its rows' share of the mean."""
    rows = ct.bid(0) * TILE + ct.arange(TILE, dtype=ct.int32)
    scores = ct.load(logits, (ct.bid(0), 0), (TILE, TILE), padding_mode=ct.PaddingMode.NEG_INF)
    top = ct.max(scores, 1)
    log_sums = top + ct.log(ct.sum(ct.exp(scores - top[:, None]), 1))
    losses = log_sums - ct.gather(logits, (rows, ct.gather(labels, rows)))
    count = logits.shape[0]
    ct.atomic_add(loss, 0, ct.sum(ct.where(rows < count, losses, 0)) / count)


def tiles(*extents):
    return tuple(ct.cdiv(n, TILE) for n in extents)


dense = torch_kernel(
    dense_kernel,
    launch_dims=lambda x, weight, *rest: tiles(len(x), weight.shape[1]),
    output_dims=lambda x, weight, *rest: (len(x), weight.shape[1]),
)
cross_entropy = torch_kernel(
    cross_entropy_kernel, launch_dims=lambda logits, labels: tiles(len(logits)), output_dims=1
)


def loss_with_kernels(x, labels, w1, b1, w2, b2):
    (hidden,) = dense(x, w1, b1, True)
    (logits,) = dense(hidden, w2, b2, False)
    return cross_entropy(logits, labels)[0][0]


def loss_with_torch(x, labels, w1, b1, w2, b2):
    return F.cross_entropy(torch.tanh(x @ w1 + b1) @ w2 + b2, labels)


def train(loss_of, steps):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(40, 20, device=device)
    labels = x[:, :3].argmax(1)
    shapes = (20, 24), (24,), (24, 3), (3,)
    parameters = [(torch.randn(s, device=device) / 5).requires_grad_() for s in shapes]
    optimiser = torch.optim.SGD(parameters, lr=0.3, momentum=0.8)
    for _ in range(steps):
        optimiser.zero_grad()
        loss = loss_of(x, labels, *parameters)
        loss.backward()
        optimiser.step()
        yield loss.item()


def main(steps=12):
    pairs = zip(train(loss_with_kernels, steps), train(loss_with_torch, steps), strict=True)
    for step, (ours, theirs) in enumerate(pairs):
        print(f"step {step:2}: loss {ours:.6f} with kernels, {theirs:.6f} with PyTorch")
        assert abs(ours - theirs) < 1e-4 * theirs


if __name__ == "__main__":
    main()
