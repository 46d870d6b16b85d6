"""Statements that read and write memory in every way but the plain loads and stores."""

import math

import numpy as np

from tests.random_kernels.arithmetic import mask
from tests.random_kernels.arrays import LAYOUTS, place
from tests.random_kernels.control import loop
from tests.random_kernels.writer import (
    FLOATS,
    INTEGERS,
    LIMIT,
    NUMBERS,
    SMALL,
    STORABLE,
    WORDS,
    group,
)


def plain_store(w):
    w.store(w.pick())


def padded_load(w):
    padding = w.choose("NEG_ZERO", "NAN", "POS_INF", "NEG_INF")
    w.store(w.load(w.choose(*FLOATS), w.shape(), padding=padding))


def view_load(w):
    """Load from a slice of an array, or from an item of a list."""
    dtype, shape = w.choose(*STORABLE), w.shape(w.choose(1, 2, 2, 3))
    if w.chance(0.5):
        extents, axis = w.extents([2 * n for n in shape]), w.rng.randrange(len(shape))
        start = min(w.choose(0, 1, 16, shape[axis] // 2), extents[axis])
        stop = w.rng.randint(start, extents[axis])
        bounds = f"{w.choose(start, w.scalar(start))}, {w.scalar(stop)}"
        view = f"{w.array(dtype, w.values(dtype, extents))}.slice({axis}, {bounds})"
    else:
        name = w.name("items")
        w.arguments[name] = [
            place(f"{name}[{i}]", dtype, w.values(dtype, w.extents(shape)), layout, w.rng)
            for i in range(3)
            for layout in [w.choose(*LAYOUTS) if w.chance(w.untidiness) else "dense"]
        ]
        if w.chance(w.annotated):
            element = "ct.IndexedWithInt64"
            w.annotations[name] = f"Annotated[list, ct.ListAnnotation(element={element})]"
        view = f"{name}[{w.below(3)}]"
    w.let(f"ct.load({view}, {(0,) * len(shape)}, {shape})", dtype, shape, SMALL)


def swapped_arrays(w):
    """A loop carries two arrays, reads one and writes the other."""
    dtype, shape = w.choose(*INTEGERS), w.shape(w.choose(1, 2))
    names = source, target = w.name("source"), w.name("target")
    for name in names:
        array = w.array(dtype, w.values(dtype, [w.blocks * shape[0], *w.extents(shape[1:])]))
        w.annotations.pop(array, None)
        w.line(f"{name} = {array}")
    at = group(["b", *[0] * (len(shape) - 1)])
    with loop(w, w.choose(1, 2, 3)):
        sums = f"ct.cumsum(ct.load({source}, {at}, {shape}), 0, reverse={w.chance(0.5)})"
        w.line(f"ct.store({target}, {at}, {sums})")
        w.line(f"{source}, {target} = {target}, {source}")
    w.let(f"ct.int32({source}.slice(0, {w.below(2)}, 1).shape[0])", "int32", (), 1)


def _line(w, shape, axis):
    """Distinct indices along one axis, and an extent that holds most of them."""
    n, at = shape[axis], w.positions(shape, axis)
    kind, (offset, count) = w.rng.randrange(8), w.counter(3)
    if kind == 0:
        table = w.array("int32", w.numbers.permutation(n + 2)[:n] - 1)
        return f"ct.gather({table}, {at})", n
    if kind == 1:
        return f"{n - 1} - {at}", n
    if kind == 2:
        step = w.choose(2, 3)
        return f"{at} * {step} + {offset}", n * step
    if kind == 3:
        return f"{at} + {w.scalar(w.choose(-16, -1, 1, 4, 16))}", n
    if kind == 4:
        return f"({at} + {w.choose(1, 4, offset)}) % {n}", n
    return f"{offset} * {n} + {at}", n * count


def _distinct_indices(w, shape, exact=False):
    """Indices, no two alike, that broadcast to `shape`; and the extents of an array for them."""
    if len(shape) == 2 and w.chance(0.3):
        pitch = shape[1] + w.choose(0, 0, 1, 16)
        row = f"{w.positions(shape, 0)} * {w.choose(pitch, w.scalar(pitch))}"
        lines = [(f"{row} + {w.positions(shape, 1)}", pitch * shape[0])]
    elif exact:
        lines = [(w.positions(shape, axis), n) for axis, n in enumerate(shape)]
    else:
        lines = [_line(w, shape, axis) for axis in range(len(shape))]
    if w.chance(0.2):
        w.rng.shuffle(lines)
    texts = [f"ct.astype({text}, ct.int64)" if w.chance(0.1) else text for text, _ in lines]
    extents = [n for _, n in lines]
    return texts, extents if exact else w.extents(extents)


def _data_indices(w, shape):
    """Indices that come from tiles, repeat, and may lie outside."""
    rank = w.choose(1, 1, 2, 3)
    tiles = [w.tile(w.choose(*INTEGERS), shape, 9)]
    tiles += [w.partner(w.choose(*INTEGERS), shape, 9) for _ in range(rank - 1)]
    return [str(x) for x in tiles], [w.rng.randint(2, 9) for _ in tiles]


def _masked(w, shape):
    return (f", mask={mask(w, shape)}" if w.chance(0.4) else "") + w.access_hints(tiled=False)


def gather(w):
    dtype, shape = w.choose(*STORABLE), w.shape()
    texts, extents = (_distinct_indices if shape and w.chance(0.7) else _data_indices)(w, shape)
    array, options = w.source(dtype, extents), _masked(w, shape)
    if dtype in NUMBERS and w.chance(0.4):
        options += f", padding_value={w.choose(2, w.partner(dtype, shape, SMALL))}"
    w.let(f"ct.gather({array}, {group(texts)}{options})", dtype, shape, SMALL)


def scatter(w):
    x = w.pick()
    texts, extents = _distinct_indices(w, x.shape)
    array = w.array(x.dtype, w.values(x.dtype, [w.blocks, *extents]))
    w.line(f"ct.scatter({array}, {group(['b', *texts])}, {x}{_masked(w, x.shape)})")


def _atomic_kind(w, names):
    name = w.choose(*names)
    floats = {"add": FLOATS, **dict.fromkeys(["xchg", "min", "max"], FLOATS[2:])}.get(name, [])
    order = w.choose("RELAXED", "RELAXED", "ACQUIRE", "RELEASE")
    return name, w.choose(*WORDS, *floats), f", memory_order=ct.MemoryOrder.{order}" * w.chance(0.5)


def shared_atomic(w):
    """All blocks update one array, in an order that cannot matter."""
    name, dtype, options = _atomic_kind(w, ["add", "add", "add", "min", "max", "and", "or", "xor"])
    shape = tuple(min(n, 32) for n in w.shape(w.choose(0, 1, 2)))
    distinct = shape and w.chance(0.5)
    updates = w.blocks * w.repeats * (1 if distinct else math.prod(shape))
    if dtype in FLOATS and SMALL * (updates + 1) > LIMIT[dtype]:
        dtype = "float32"
    x = w.tile(dtype, shape, SMALL if dtype in FLOATS else math.inf)
    if dtype in FLOATS and name != "add" and w.chance(0.5):
        x = w.load(dtype, shape, padding=w.choose("NAN", "NEG_INF", "POS_INF"))
    texts, extents = (_distinct_indices if distinct else _data_indices)(w, shape)
    array = w.array(dtype, w.values(dtype, extents))
    w.line(f"ct.atomic_{name}({array}, {group(texts)}, {x}{options})")


def private_atomic(w):
    """Each element has one updater, so the old values are known."""
    name, dtype, options = _atomic_kind(w, ["add", "add", "min", "max", "xor", "xchg", "cas"])
    dtype = "float32" if dtype in FLOATS and SMALL * (w.repeats + 1) > LIMIT[dtype] else dtype
    shape = tuple(min(n, 64) for n in w.shape(w.choose(0, 0, 1, 2)))
    values = ", ".join(str(w.tile(dtype, shape, SMALL)) for _ in range(1 + (name == "cas")))
    texts, extents = _distinct_indices(w, shape, exact=True)
    array = w.array(dtype, w.values(dtype, [w.blocks, *extents]))
    text = f"ct.atomic_{name}({array}, {group(['b', *texts])}, {values}{options})"
    w.let(text, dtype, shape, SMALL * (w.repeats + 1))


def workspace(w):
    """Write and read one array, through any mix of shapes and orders: the block needs barriers."""
    if not w.workspaces or w.chance(0.25):
        dtype, shape = w.choose(*NUMBERS, *WORDS), w.shape(w.choose(1, 2, 2, 3))
        extents = [w.blocks * shape[0], *w.extents(shape[1:])]
        names = [w.array(dtype, w.values(dtype, extents))]
        if w.chance(0.2):  # The same array, passed twice.
            names.append(w.name("again"))
            w.arguments[names[1]] = w.arguments[names[0]]
        w.workspaces.append((names, dtype, shape))
    names, dtype, whole = w.rng.choice(w.workspaces)
    for writes in w.choose([True, False], [False, True], [True, True, False], [False], [True]):
        array, axes = w.choose(*names), w.rng.sample(range(len(whole)), len(whole))
        part = [n // math.gcd(n, w.choose(1, 1, 1, 2, 4)) for n in whole]
        shape = tuple(part[a] for a in axes)
        index = [w.below(n // m) for n, m in zip(whole, part, strict=True)]
        index[0] = f"b * {whole[0] // part[0]} + {index[0]}"
        value = w.tile(dtype, shape, 50) if writes else None
        if w.chance(0.6):
            at, order = group(index[a] for a in axes), f"order={group(axes)}"
            text = f"ct.{'store' if writes else 'load'}({array}, {at}, {value or shape}, {order})"
        else:
            lines = [w.positions(shape, a) for a in np.argsort(axes)]
            flipped = [w.choose(x, f"{n - 1} - {x}") for x, n in zip(lines, part, strict=True)]
            at = group(f"({i}) * {n} + {x}" for i, n, x in zip(index, part, flipped, strict=True))
            update = "atomic_max" if dtype in WORDS and w.chance(0.4) else "scatter"
            text = f"ct.{update}({array}, {at}, {value})" if writes else f"ct.gather({array}, {at})"
        if writes:
            w.line(text)
        else:
            w.let(text, dtype, shape, 50)


def locked_update(w):
    """All blocks add to one tile with plain accesses, under a spin lock."""
    x = w.pick(INTEGERS, min_rank=1)
    lock, origin = w.array("int32", np.zeros(1)), (0,) * len(x.shape)
    array = w.array(x.dtype, w.values(x.dtype, w.extents(x.shape)))
    w.line(f"while ct.atomic_cas({lock}, (0,), 0, 1) != 0: pass")
    w.line(f"ct.store({array}, {origin}, ct.load({array}, {origin}, {x.shape}) + {x})")
    w.line(f"ct.atomic_xchg({lock}, (0,), 0)")


MEMORY = [
    swapped_arrays,
    plain_store,
    padded_load,
    view_load,
    gather,
    gather,
    gather,
    scatter,
    scatter,
]
MEMORY += [shared_atomic, private_atomic, locked_update, workspace, workspace, workspace]
