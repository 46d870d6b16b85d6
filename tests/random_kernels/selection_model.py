"""The part of the NumPy model that the statements of `selection` need."""

import numpy as np

round, trunc, copysign, flip = np.rint, np.trunc, np.copysign, np.flip
isinf, isfinite, any, all = np.isinf, np.isfinite, np.any, np.all


def fma(x, y, z):
    return x * y + z  # Both steps are exact.


def clip(x, low, high):
    return np.maximum(x, low) if high is None else np.minimum(np.maximum(x, low), high)


def bitwise_count(x):
    return np.bitwise_count(x).astype(np.int32)


def take_along_axis(x, indices, axis):
    inside = (indices >= -x.shape[axis]) & (indices < x.shape[axis])
    found = np.take_along_axis(x, np.where(inside, indices, 0).astype(int), axis)
    return np.where(inside, found, np.zeros((), x.dtype))


def bincount(x, weights, minlength):
    weights = np.ones(x.shape, np.int32) if weights is None else weights
    inside, total = (x >= 0) & (x < minlength), np.zeros(minlength, weights.dtype)
    np.add.at(total, x[inside].astype(int), weights[inside])
    return total


def argsort(x, axis, descending):
    ranks = np.unique(x if x.dtype.kind in "biu" else x.astype(float), return_inverse=True)[1]
    return np.argsort(-ranks if descending else ranks, axis, kind="stable").astype(np.int32)


def topk(x, k, axis, largest):
    indices = argsort(x, axis, largest).take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices
