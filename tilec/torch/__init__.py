"""Tile kernels as PyTorch custom ops, with autograd and support for `torch.compile`."""

from tilec.torch.wrappers import torch_kernel

__all__ = ["torch_kernel"]
