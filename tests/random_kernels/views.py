"""Statements that reach memory through tiled views, advanced indexing and raw offsets."""

import math

from tests.random_kernels.arithmetic import mask
from tests.random_kernels.writer import FLOATS, SMALL, STORABLE, WORDS, group


def _padding(w, dtype):
    """An option for a load, and the bound of what it reads."""
    if dtype in FLOATS and w.chance(0.3):
        return ", padding_mode=ct.PaddingMode.NEG_INF", math.inf
    return ", padding_mode=ct.PaddingMode.ZERO", SMALL


def tiled_load(w):
    """Tiles that may overlap, or leave gaps."""
    dtype, shape = w.choose(*STORABLE), w.shape(w.choose(1, 2, 2, 3))
    steps = [w.choose(n, n, max(n // 2, 1), n + 1, 1, 3) for n in shape]
    index = [w.counter(2) for _ in shape]
    whole = [n + step * (i.count - 1) for n, step, i in zip(shape, steps, index, strict=True)]
    array, (padding, bound) = w.array(dtype, w.values(dtype, w.extents(whole))), _padding(w, dtype)
    view = f"{array}.tiled_view({shape}{padding}, traversal_steps={group(steps)})"
    w.let(f"{view}.load({group(i.text for i in index)}{w.access_hints()})", dtype, shape, bound)


def tiled_store(w):
    x = w.pick(min_rank=1)
    steps = [n + w.choose(0, 0, 1, 16) * (n >= 16 or n == x.size) for n in x.shape]
    array = w.array(x.dtype, w.values(x.dtype, w.extents([steps[0] * w.blocks, *steps[1:]])))
    name = "store"
    if x.dtype in WORDS and w.chance(0.6):
        name = f"atomic_store_{w.choose('add', 'min', 'max', 'and', 'or', 'xor')}"
    index = group(["b"] + ["0"] * (len(steps) - 1))
    w.line(f"{array}.tiled_view({x.shape}, traversal_steps={group(steps)}).{name}({index}, {x})")


def _advanced(w, shape):
    """Indices with no repeats, and extents that hold most of them. Each block has its own."""
    chosen, texts, whole = w.rng.randrange(len(shape)), [], []
    for axis, n in enumerate(shape):
        start = f"b * {n}" if axis == 0 else w.choose(0, w.scalar(w.choose(0, 1, 16)))
        if axis == chosen:
            table = w.array("int32", w.numbers.permutation(n))
            texts.append(f"ct.load({table}, (0,), ({n},)) + {start} - {w.choose(0, 1)}")
        else:
            texts.append(f"ct.Slice({start}, {n})")
        whole.append(n * w.blocks if axis == 0 else n)
    return group(texts), w.extents(whole)


def advanced_load(w):
    dtype, shape = w.choose(*STORABLE), w.shape(w.choose(2, 2, 3))
    (indices, extents), (padding, bound) = _advanced(w, shape), _padding(w, dtype)
    array = w.array(dtype, w.values(dtype, extents))
    w.let(f"ct.load_advanced_indexing({array}, {indices}{padding})", dtype, shape, bound)


def advanced_store(w):
    x = w.pick(min_rank=2)
    indices, extents = _advanced(w, x.shape)
    array = w.array(x.dtype, w.values(x.dtype, extents))
    w.line(f"ct.store_advanced_indexing({array}, {indices}, {x})")


def raw_offsets(w):
    """Addresses from the array's own strides, and bounds from its shape."""
    x = w.pick(min_rank=1)
    array = w.array(x.dtype, w.values(x.dtype, [w.blocks, *w.extents(x.shape)]))
    lines = list(enumerate(["b", *(w.positions(x.shape, a) for a in range(len(x.shape)))]))
    offset = " + ".join(f"{line} * {array}.strides[{a}]" for a, line in lines)
    tests = [f"({line} < {array}.shape[{a}])" for a, line in lines]
    inside = " & ".join(tests + ([mask(w, x.shape)] if w.chance(0.3) else []))
    raw, kind = f"{array}.get_raw_memory()", w.rng.randrange(3)
    if kind == 0:
        w.let(f"{raw}.load_offset({offset}, mask={inside})", x.dtype, x.shape, SMALL)
    elif kind == 1 and x.dtype in WORDS:
        name = w.choose("add", "min", "max", "and", "or", "xor", "xchg")
        w.line(f"{raw}.atomic_{name}_offset({offset}, {x}, mask={inside})")
    else:
        w.line(f"{raw}.store_offset({offset}, {x}, mask={inside})")


VIEWS = [tiled_load, tiled_store, advanced_load, advanced_store, raw_offsets]
