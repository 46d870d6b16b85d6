"""Kernels built round `mma`: matrix products and attention, in every arrangement."""

import contextlib
import math

from tests.random_kernels import arithmetic, indices
from tests.random_kernels.arrays import numpy_dtype
from tests.random_kernels.control import loop, maybe_leave
from tests.random_kernels.writer import FLOATS, LIMIT, NUMBERS, SMALL, Counter, group

INPUTS = ["float16"] * 7 + ["bfloat16"] * 3 + ["tfloat32", "tfloat32", "float32", "float64"]
INPUTS += ["int8", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"]
ACCUMULATOR = {"float64": "float64", "int8": "int32", "uint8": "int32"}
SCALED = [(f"float8_{kind}", "float8_e8m0fnu", 32) for kind in ("e4m3fn", "e5m2")]
SCALED += [("float4_e2m1fn", "float8_e8m0fnu", block) for block in (16, 32)]
SCALED += [("float4_e2m1fn", "float8_e4m3fn", 16)]
TRIPS = [0, 1, 2, 2, 3, 3, 4, 5, 6, 7, 9]
FIRST = Counter("0", 1)


def tile_sizes(w, dtype, count):
    """Tile extents that suit tensor cores, or any at all, within what a block can hold."""
    usual = [16, 32, 32, 64, 64, 64, 128, 128, 256]
    options = usual if w.chance(0.7) else [1, 2, 4, 8, 8, 16, *usual]
    options = [32, 64, 64, 64, 128, 128] if w.plain else options
    width = 4 if dtype == "tfloat32" else numpy_dtype(dtype).itemsize
    most = 2**17 if dtype in ("float32", "float64") else 2**21
    while True:
        m, n, *rest = sizes = [w.choose(*options) for _ in range(count)]
        fits = m * max(n, *rest) <= 2**15 and (m + n) * max(rest) * width <= 2**16
        if fits and m * n * max(rest) <= most:
            return list(map(w.near, sizes))


def _tiled_read(w, dtype, shape, index, bound):
    """The source of a load: plain or transposed, and perhaps with further axes of one element."""
    kind = w.choose("plain", "plain", "plain", "transposed", "ordered")
    axes = list(zip(shape, index, strict=True))[:: 1 if kind == "plain" else -1]
    matrix = tuple(n for n, _ in axes)
    if kind != "ordered" and w.chance(0.35):
        for _ in range(w.choose(1, 2, 3)):
            axes.insert(w.choose(0, 0, 1, 1, len(axes) - 1), (1, w.counter(2)))
    array, options = w.readable(dtype, [n * i.count for n, i in axes], bound)
    if not options and w.chance(0.2) and array.isalnum() and all(w.arguments[array].shape):
        axis = w.choose(0, 0, w.rng.randrange(len(axes)))
        extent = w.arguments[array].shape[axis]
        start = min(w.choose(0, 0, 1, 3, 16, axes[axis][0]), extent)
        stop = max(extent - w.choose(0, 1, 5, extent % 64), start)
        bounds = (x if w.chance(0.5) else w.scalar(x) for x in (start, stop))
        array += f".slice({axis}, {', '.join(map(str, bounds))})"
    padding = "NEG_ZERO" if dtype in FLOATS and w.chance(0.03) else "ZERO"
    options += f", padding_mode=ct.PaddingMode.{padding}" * w.chance(0.6) + w.access_hints()
    options += w.memory_order("ACQUIRE") * w.chance(0.3)
    if kind == "ordered":
        axes, options = axes[::-1], options + ', order="F"'
    text = (
        f"ct.load({array}, {group(i.text for _, i in axes)}, {group(n for n, _ in axes)}{options})"
    )
    text = f"ct.reshape({text}, {matrix})" if len(axes) > 2 else text
    return f"ct.transpose({text})" if kind == "transposed" else text


def _gathered_read(w, dtype, shape, index, bound):
    whole = [n * i.count for n, i in zip(shape, index, strict=True)]
    lines = [f"{i.text} * {shape[a]} + {w.positions(shape, a)}" for a, i in enumerate(index)]
    extents, kind = w.extents(whole), w.rng.randrange(6)
    if kind == 5 and shape[0] >= 16:  # In pages of 16 rows.
        table = w.array("int32", w.numbers.integers(-1, whole[0] // 16 + 1, whole[0] // 16))
        lines[0] = f"ct.gather({table}, ({lines[0]}) // 16) * 16 + {w.positions(shape, 0)} % 16"
    elif kind == 0:
        table = w.array("int32", w.numbers.integers(-1, whole[0] + 1, whole[0]))
        lines[0] = f"ct.gather({table}, {lines[0]})"
    elif kind == 1:
        lines[w.choose(0, 0, 1)] += f" + {w.counter(3).text} - 1"
    elif kind == 2:
        lines, extents = (
            [f"({lines[0]}) * {w.scalar(extents[1])} + {lines[1]}"],
            [math.prod(extents)],
        )
    elif kind == 3:
        lines, extents = lines[::-1], w.extents(whole[::-1])
    array = w.source(dtype, extents, bound)
    options = f", mask={arithmetic.mask(w, shape)}" if w.chance(0.2) else ""
    return f"ct.gather({array}, {group(lines)}{options}{w.access_hints(tiled=False)})"


def _unpacked(w, dtype, shape, index):
    """Weights of two bits, packed along either axis, with a zero point and a scale."""
    axis, word = w.choose(0, 1), w.choose("uint8", "int8", "int32", "int32", "uint32")
    parts = math.gcd(shape[axis], 8 if "32" in word else w.choose(2, 4))
    pitch = 8 * numpy_dtype(word).itemsize // max(parts, 2)
    packed = tuple(n // parts if a == axis else n for a, n in enumerate(shape))
    apart = (*packed[: axis + 1], 1, *packed[axis + 1 :])
    words = f"ct.reshape({_tiled_read(w, word, packed, index, LIMIT[word])}, {apart})"
    spread = tuple(parts if a == axis + 1 else 1 for a in range(3))
    counts = f"ct.astype(ct.arange({parts}, dtype=ct.int32) * {pitch}, ct.{word})"
    fields = f"ct.reshape(({words} >> ct.reshape({counts}, {spread})) & 3, {shape})"
    row = tuple(1 if a == axis else n for a, n in enumerate(shape))
    zero = w.choose(1, f"ct.astype({_tiled_read(w, 'uint8', row, index, SMALL)} & 3, ct.int32)")
    text = f"ct.astype(ct.astype({fields}, ct.int32) - {zero}, ct.{dtype})"
    text += f" * {_tiled_read(w, dtype, row, index, 1)}" * w.chance(0.7)
    return w.let(text, dtype, shape, SMALL)


def operand(w, dtype, shape, index, bound=SMALL):
    """A matrix within `bound`: the tile at `index` of a new array, perhaps computed on."""
    if dtype in FLOATS and w.rng.random() < 0.1:
        return w.tamed(_unpacked(w, dtype, shape, index), bound)
    stored = "float32" if dtype == "tfloat32" else dtype
    if w.chance(0.1):
        stored = w.choose("int8", "float16", "float32", "float8_e4m3fn")
    read = _gathered_read if w.chance(0.18) else _tiled_read
    x = w.let(read(w, stored, shape, index, bound), stored, shape, bound)
    if stored in NUMBERS and w.chance(0.15):
        if w.chance(0.5):
            text = f"{x} * {w.partner(stored, shape, 1)}"
        else:
            text = f"ct.where({arithmetic.mask(w, shape)}, {x}, 1)"
        x = w.let(text, stored, shape, bound)
    return w.tamed(w.cast(x, dtype), bound)


@contextlib.contextmanager
def output_tiles(w):
    """Gives the row and column of the block's tile; a persistent block has several in turn."""
    columns = w.choose(1, 1, 2)
    with contextlib.ExitStack() as stack:
        if w.chance(0.1):
            stack.enter_context(w.indented(f"if {w.condition()}:"))
        tile = w.counters[0]
        if w.chance(0.25):
            count = w.rng.randint(1, min(3 * w.blocks, 6))
            tile = Counter(w.name("tile"), count)
            step = "ct.num_blocks(0)" if len(w.grid) == 1 else w.blocks
            header = f"for {tile.text} in range(b, {w.scalar(count)}, {step}):"
            stack.enter_context(w.indented(header, tile, -(-count // w.blocks)))
        if columns == 1:
            yield tile, FIRST
        else:
            yield (
                Counter(f"({tile.text} // 2)", -(-tile.count // 2)),
                Counter(f"({tile.text} % 2)", 2),
            )


@contextlib.contextmanager
def depth_steps(w):
    """Gives the index along K. The body runs 9 times at most."""
    kind = w.rng.randrange(14)
    kind = 2 if w.plain and w.chance(0.7) else kind
    with contextlib.ExitStack() as stack:
        if kind == 0:
            step = w.counter(2)
        elif kind >= 12:  # Unrolled, by itself or inside a loop.
            outer = stack.enter_context(loop(w, w.rng.randint(1, 3))) if kind == 13 else FIRST
            part = Counter(w.name("k"), w.choose(2, 3) if kind == 13 else w.choose(2, 3, 5))
            header = f"for {part.text} in ct.static_iter(range({part.count})):"
            stack.enter_context(w.indented(header, trips=part.count))
            text = f"({outer.text} * {part.count} + {part.text})"
            step = Counter(text, outer.count * part.count)
        elif kind == 1:
            outer, inner = (stack.enter_context(loop(w, w.rng.randint(1, 3))) for _ in range(2))
            step = Counter(f"({outer.text} + {inner.text})", outer.count + inner.count)
        else:
            step = stack.enter_context(loop(w, w.choose(*TRIPS)))
            maybe_leave(w, 0.05)
        if w.chance(0.12):
            stack.enter_context(w.indented(f"if {w.condition()}:"))
        yield step


def _accumulator(w, dtype, shape, index, bound):
    text = w.choose(
        *[f"ct.zeros({shape}, ct.{dtype})"] * 3, f"ct.full({shape}, 2, ct.{dtype})", None
    )
    acc = w.let(text or _tiled_read(w, dtype, shape, index, SMALL), dtype, shape, bound)
    w.tiles.remove(acc)  # Nothing else may use it by chance, as its bound counts on that.
    return acc


def epilogue(w, acc, index):
    w.tiles.append(x := acc)
    for _ in range(w.choose(0, 0, 1, 1, 2)):
        x = w.tamed(x, LIMIT[x.dtype] // 4)
        other = w.choose(2, w.partner(x.dtype, x.shape, SMALL)) if w.chance(0.7) else 0
        text = w.choose(f"{x} + {other}", f"{x} * {other}", f"ct.maximum({x}, {other})")
        x = w.let(text, x.dtype, x.shape, SMALL * x.bound + SMALL)
    kind = w.rng.randrange(12)
    if kind == 0:
        arithmetic.reduce(w, x)
        return
    if kind == 1:
        x, index = w.let(f"ct.transpose({x})", x.dtype, x.shape[::-1], x.bound), index[::-1]
    dtype, text = x.dtype, str(x)
    if dtype == "float32" and kind != 2 and w.chance(0.6):  # This rounds, but only once.
        dtype = w.choose("float16", "float16", "bfloat16")
        text = f"ct.astype({x}, ct.{dtype})"
    extents = w.extents([n * i.count for n, i in zip(x.shape, index, strict=True)])
    array = w.array(dtype, w.values(dtype, extents))
    if kind in (2, 3):
        at = group(
            f"{i.text} * {x.shape[a]} + {w.positions(x.shape, a)}" for a, i in enumerate(index)
        )
        w.line(f"ct.{'atomic_add' if kind == 2 else 'scatter'}({array}, {at}, {text})")
    else:
        w.line(f"ct.store({array}, {group(i.text for i in index)}, {text}{w.access_hints()})")


def matmul(w):
    dtype = w.choose(*INPUTS)
    m, n, k = tile_sizes(w, dtype, 3)
    siblings, total, bound = w.choose(1, 1, 1, 2), ACCUMULATOR.get(dtype, "float32"), SMALL
    if ("float8" in dtype or dtype == "float16") and 9 * siblings * k < 2000 and w.chance(0.15):
        total, bound = "float16", 1
    other = w.choose("int8", "uint8") if total == "int32" else dtype
    other = w.choose("float8_e4m3fn", "float8_e5m2") if dtype.startswith("float8") else other
    with output_tiles(w) as (row, column):
        reach = 9 * siblings * k * bound**2 + SMALL
        count = 2 if m * n <= 2**13 and w.chance(0.15) else 1
        accs = [_accumulator(w, total, (m, n), (row, column), reach) for _ in range(count)]
        for _ in range(siblings):
            fixed_a = w.chance(0.15) and operand(w, dtype, (m, k), (row, FIRST), bound)
            fixed_b = w.chance(0.08) and operand(w, other, (k, n), (FIRST, column), bound)
            with depth_steps(w) as step:
                a = fixed_a or operand(w, dtype, (m, k), (row, step), bound)
                for acc in accs:
                    b = fixed_b or operand(w, other, (k, n), (step, column), bound)
                    if w.chance(0.9):
                        fast = ", use_fast_acc=True" * ("float8" in dtype and w.chance(0.5))
                        w.line(f"{acc} = ct.mma({a}, {b}, {acc}{fast})")
                    else:
                        zeros = f"ct.zeros({(m, n)}, ct.{total})"
                        w.line(f"{acc} = {acc} {w.choose(*'+-')} ct.mma({a}, {b}, {zeros})")
                if w.chance(0.06):
                    arithmetic.reduce(w, w.cast(a, "float32"))
        for acc in accs:
            epilogue(w, acc, (row, column))


def visible(w, shape, row, step):
    """The source of a causal, ragged or sliding-window mask."""
    rows = f"{row.text} * {shape[0]} + {w.positions(shape, 0)}"
    columns = f"{step.text} * {shape[1]} + {w.positions(shape, 1)}"
    limit = w.scalar(w.rng.randint(0, shape[1] * step.count))
    causal, ragged = f"({columns} <= {rows} + {limit})", f"({columns} < {limit})"
    options = [f"({rows} >= {columns})", f"{causal} & {ragged}", f"({columns} + {limit} > {rows})"]
    odd = (
        indices.comparison(w, shape, 2),
        f"({columns} + {w.scalar(2**31 - 1 - shape[1])} > {rows})",
    )
    return w.choose(causal, ragged, *options, f"~{causal}", f"{causal} | {ragged}", *odd)


def attention(w):
    """Two chained products with row reductions between them, and integers in place of `exp`."""
    dtype = w.choose(
        *["float16"] * 5, "bfloat16", "bfloat16", "tfloat32", "float8_e4m3fn", "float32"
    )
    m, n, depth, width = tile_sizes(w, dtype, 4)
    with output_tiles(w) as (row, column):
        q = operand(w, dtype, (m, depth), (row, FIRST))
        acc = _accumulator(w, "float32", (m, width), (row, column), 2**20)
        peak, total = (w.name(prefix) for prefix in ("peak", "total"))
        w.line(f"{peak} = ct.full(({m}, 1), -9999, ct.float32)")
        w.line(f"{total} = ct.zeros(({m}, 1), ct.float32)")
        for _ in range(w.choose(1, 1, 2)):
            with depth_steps(w) as step:
                keys = operand(w, dtype, (depth, n), (FIRST, step))
                text = f"ct.mma({q}, {keys}, ct.zeros({(m, n)}, ct.float32))"
                if w.chance(0.5):
                    text = f"ct.where({visible(w, (m, n), row, step)}, {text}, -9999)"
                scores = w.let(text, "float32", (m, n), 9999)
                text = f"ct.maximum({peak}, ct.max({scores}, axis=1, keepdims=True))"
                new_peak = w.let(text, "float32", (m, 1), 9999)
                weights = w.tamed(w.let(f"{scores} - {new_peak}", "float32", (m, n), 20000), SMALL)
                sign = w.let(f"ct.where({new_peak} > {peak}, -1.0, 1.0)", "float32", (m, 1), 1)
                w.line(f"{peak} = {new_peak}")
                w.line(f"{total} = {total} * {sign} + ct.sum({weights}, axis=1, keepdims=True)")
                values = operand(w, dtype, (n, width), (step, column))
                scaled = f"{acc} * {sign}" if w.chance(0.8) else acc
                w.line(f"{acc} = ct.mma({w.cast(weights, dtype)}, {values}, {scaled})")
        w.line(f"{acc} = {acc} + {total} - {peak}")
        epilogue(w, acc, (row, column))


def scaled_product(w):
    dtype, scale, block = w.choose(*SCALED)
    m, n, k = w.choose(1, 16, 64, 128, 128), w.choose(2, 8, 64, 128, 128), block * w.choose(1, 2, 4)
    m, n, k = w.near(m), w.near(n), w.near(k // block) * block

    def scales(*shape):
        powers = 2.0 ** w.numbers.integers(0, 3, (shape[0] * step.count, shape[1]))
        return f"ct.load({w.array(scale, powers)}, ({step.text}, 0), {shape})"

    acc = _accumulator(w, "float32", (m, n), (w.counters[0], FIRST), 2**21)
    with depth_steps(w) as step:
        a = _tiled_read(w, dtype, (m, k), (w.counters[0], step), SMALL)
        b = _tiled_read(w, dtype, (k, n), (step, FIRST), SMALL)
        p, q = scales(m, k // block), scales(k // block, n)
        w.line(f"{acc} = ct.mma_scaled({a}, {p}, {b}, {q}, {acc})")
    epilogue(w, acc, (w.counters[0], FIRST))


def product(w):
    """One product, perhaps batched, of whatever tiles are at hand."""
    dtype = w.choose(*INPUTS)
    batch = (w.choose(1, 2, 4),) * w.chance(0.4)
    m, n, k = (w.choose(1, 4, 8, 16, 16, 32, 32, 64) for _ in range(3))
    stored, total = dtype.replace("tfloat", "float"), ACCUMULATOR.get(dtype, "float32")
    a = w.cast(w.tile(stored, (*batch, m, k), SMALL), dtype)
    b = w.cast(w.tile(stored, (*w.choose(batch, batch, ()), k, n), SMALL), dtype)
    acc = w.tile(total, (*batch, m, n), 1000)
    w.let(f"ct.mma({a}, {b}, {acc})", total, acc.shape, 1000 + 9 * k)
