"""Writes the source of a random kernel, and keeps what is needed to write only legal, exact code.

Every tile has a bound on its magnitude. A float tile holds integers within the range in which its
dtype is exact, and is `tamed` before an op that could leave that range. Integers simply wrap.
Blocks never write the same element, except by atomics whose order cannot matter.
"""

import collections
import contextlib
import itertools
import math
import operator
import re
from dataclasses import dataclass

import numpy as np

from tests.random_kernels.arrays import LAYOUTS, place

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTEGERS = SIGNED + UNSIGNED
WORDS = ["int32", "int64", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NUMBERS = INTEGERS + FLOATS + ["float16", "float32", "float32", "int32"]
RESTRICTED = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
STORABLE = [*NUMBERS, "bool_", *RESTRICTED]
# The greatest bound that a tile of each dtype may have.
LIMIT = {
    **{name: max(-int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in INTEGERS},
    **dict(zip(FLOATS, [2**11, 2**8, 2**24, 2**30], strict=True)),
    **dict(zip(RESTRICTED, [16, 8, 4], strict=True)),
    "tfloat32": 2**11,
    "bool_": 1,
}
SMALL = 3

# A run-time scalar, and a number above all its values.
Counter = collections.namedtuple("Counter", "text count")


@dataclass(eq=False)
class Tile:
    name: str
    dtype: str
    shape: tuple
    bound: float  # Infinite if the tile may hold an infinity or a NaN.
    used: bool = False

    def __str__(self):
        self.used = True
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)


@dataclass
class Program:
    source: str
    grid: tuple
    arguments: dict  # By name: a buffer, a list of them, or a number.
    annotations: dict  # By name, the source of a parameter's annotation if it has one.
    seed: int  # For the order of warps on the simulator.

    def __str__(self):
        notes = [f"grid: {self.grid}"]
        for name, value in self.arguments.items():
            items = value if isinstance(value, list) else [value]
            notes += [str(x) if str(x).startswith(name) else f"{name} = {x}" for x in items]
        return "".join(f"# {note}\n" for note in notes) + self.source

    def without_unused_arguments(self):
        decorator, _, body = self.source.split("\n", 2)
        words = set(re.findall(r"\w+", body))
        arguments = {name: value for name, value in self.arguments.items() if name in words}
        notes = self.annotations
        parameters = (f"{name}: {notes[name]}" if name in notes else name for name in arguments)
        source = f"{decorator}\ndef kernel({', '.join(parameters)}):\n{body}"
        return Program(source, self.grid, arguments, notes, self.seed)


def group(items):
    """The source of a tuple."""
    items = list(map(str, items))
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class Writer:
    def __init__(self, rng, uneven=False):
        self.uneven = uneven  # Whether extents may be other than powers of two.
        self.rng, self.numbers = rng, np.random.default_rng(rng.getrandbits(32))
        self.lines, self.depth, self.arguments, self.serial = [], 1, {}, itertools.count()
        self.tiles, self.workspaces, self.annotations = [], [], {}
        self.printers = []  # The block that each print drew. All use the first.
        self.repeats = 1  # How often the current line runs in a block, at most.
        self.plain = False  # If so, rare choices are rarer, and tiles suit the tensor cores.
        self.annotated = rng.choice([0, 0, 0.3, 1])  # The share of arrays with an annotation.
        self.untidiness = rng.choice([0, 0, 0.2, 0.5, 1])
        self.typical_size = rng.choice([4, 32, 128, 512, 1024, 1024, 4096, 16384])
        self.grid = rng.choice([(1,), (2,), (2,), (3,), (2, 2), (1, 2, 1), (1, 1, 2)])
        self.blocks = math.prod(self.grid)
        linear = "ct.bid(0)"
        if len(self.grid) > 1:
            linear += " + ct.num_blocks(0) * (ct.bid(1) + ct.num_blocks(1) * ct.bid(2))"
        self.line(f"b = {linear}")
        self.counters = [Counter("b", self.blocks)]

    def chance(self, probability):
        return self.rng.random() < (
            probability / 4 if self.plain and probability < 0.3 else probability
        )

    def choose(self, *options):
        return self.rng.choice(options)

    def name(self, prefix):
        return f"{prefix}{next(self.serial)}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def let(self, text, dtype, shape, bound):
        if dtype in INTEGERS or dtype == "bool_":
            bound = min(bound, LIMIT[dtype])
        assert bound <= LIMIT[dtype] or bound == math.inf, text
        tile = Tile(self.name("t"), dtype, tuple(shape), bound)
        self.line(f"{tile.name} = {text}")
        self.tiles.append(tile)
        return tile

    @contextlib.contextmanager
    def indented(self, header, counter=None, trips=None):
        """A branch, or with `trips` a loop. The tiles made inside end with it."""
        self.line(header)
        saved = self.tiles, self.counters, self.repeats
        start, outer = len(self.lines), len(self.tiles)
        self.tiles, self.counters = [*self.tiles], self.counters + [counter] * bool(counter)
        if trips is not None:
            self.repeats *= max(trips, 1)
        self.depth += 1
        yield
        self.store_unused(outer)
        if len(self.lines) == start:
            self.line("pass")
        self.depth -= 1
        self.tiles, self.counters, self.repeats = saved

    def finish(self):
        self.store_unused(0)
        choices = {"occupancy": [1, 2, 4], "num_worker_warps": [1, 2, 4, 8], "num_ctas": [1, 2]}
        hints = [f"{name}={self.choose(*v)}" for name, v in choices.items() if self.chance(0.12)]
        head = [f"@ct.kernel({', '.join(hints)})", "def kernel():"]
        source = "\n".join([*head, *self.lines, ""])
        seed = self.rng.getrandbits(32)
        program = Program(source, self.grid, self.arguments, self.annotations, seed)
        return program.without_unused_arguments()

    # Arguments

    def scalar(self, value):
        name = self.name("n")
        self.arguments[name] = value
        return name

    def values(self, dtype, shape, bound=SMALL):
        if dtype in INTEGERS and bound == LIMIT[dtype]:
            info = np.iinfo(dtype)
            values = self.numbers.integers(info.min, info.max, shape, dtype, endpoint=True)
            edges = self.numbers.choice(np.array([info.min, info.max, 0, 1], dtype), shape)
            return np.where(self.numbers.random(shape) < 0.1, edges, values)
        bound = min(bound, LIMIT[dtype])
        low = 0 if dtype in UNSIGNED or dtype == "bool_" else -bound
        return self.numbers.integers(low, bound, shape, endpoint=True)

    def array(self, dtype, values, tolerance=0):
        layout = self.choose(*LAYOUTS) if self.chance(self.untidiness) else "dense"
        buffer = place(self.name("x"), dtype, values, layout, self.rng)
        buffer.tolerance, self.arguments[buffer.name] = tolerance, buffer
        if self.chance(self.annotated):
            self.annotations[buffer.name] = f"Annotated[ct.Array, {self.annotation(values.ndim)}]"
        return buffer.name

    def source(self, dtype, extents, bound=SMALL):
        """The source of an array to read. Now and then it is a view, or an odd array."""
        kind = self.rng.randrange(40) if extents else None
        axis = self.rng.randrange(len(extents) or 1)

        def placed(name, extents=extents):
            layout = self.choose(*LAYOUTS) if self.chance(self.untidiness) else "dense"
            return place(name, dtype, self.values(dtype, extents, bound), layout, self.rng)

        if kind == 0:
            name = self.name("items")
            self.arguments[name] = [placed(f"{name}[{i}]") for i in range(3)]
            return f"{name}[{self.below(3)}]"
        if kind == 1:
            x, y = self.name("x"), self.name("x")
            self.arguments |= {x: placed(x), y: placed(y, self.extents(extents))}
            return f"({x} if {self.counter().text} != {self.scalar(self.choose(0, 1))} else {y})"
        extents, start = list(extents), self.choose(0, 1, 8, 16)
        if kind in (2, 3):
            extents[axis] = (extents[axis] + start) * (kind == 2)
        name = self.array(dtype, self.values(dtype, extents, bound))
        if kind == 2:
            first = self.choose(start, self.scalar(start))
            return f"{name}.slice({axis}, {first}, {name}.shape[{axis}])"
        if kind == 4:
            buffer = self.arguments[name]
            buffer.strides = tuple(n * (a != axis) for a, n in enumerate(buffer.strides))
        if kind == 5:  # As far as the compiler knows, the kernel writes it.
            zeros, one = (0,) * len(extents), (1,) * len(extents)
            self.line(
                f"if {self.scalar(0)} > 0: ct.store({name}, {zeros}, ct.zeros({one}, {name}.dtype))"
            )
        return name

    def annotation(self, rank):
        options = ["index_dtype=ct.int64"] * self.chance(0.5)
        for what in ("shape", "stride"):
            if self.chance(0.4):
                axes = self.rng.sample(range(rank), self.rng.randint(min(rank, 1), rank))
                options.append(f"static_{what}_dims={group(axes)}")
        return f"ct.ArrayAnnotation({', '.join(options)})"

    def extents(self, whole):
        """Extents near `whole`: ragged, or else multiples of 16 where that costs little."""
        untidy, found = self.chance(self.untidiness), []
        for axis, n in enumerate(whole):
            if untidy:
                n = self.choose(n, n + 1, max(n - 1, 1), self.rng.randint(n // 2 + 1, n))
            elif n >= 8 or axis == len(whole) - 1:
                n += -n % 16
                n -= 16 * (n > 32 and self.chance(0.3))
            found.append(n)
        return found

    def access_hints(self, tiled=True):
        hints = f", latency={self.rng.randint(1, 10)}" * self.chance(0.1)
        return hints + ", allow_tma=False" * (tiled and self.chance(0.07))

    def memory_order(self, strongest):
        if self.chance(0.96):
            return ""
        order = self.choose("RELAXED", strongest)
        scope = self.choose("BLOCK", "CLUSTER", "DEVICE", "SYS")
        return f", memory_order=ct.MemoryOrder.{order}, memory_scope=ct.MemoryScope.{scope}"

    def readable(self, dtype, whole, bound):
        """An array for reads that stay within `whole`, and an option that may go with it."""
        extents = self.extents(whole)
        if all(map(operator.ge, extents, whole)) and self.chance(0.1):
            return self.array(dtype, self.values(dtype, extents, bound)), ", check_bounds=False"
        return self.source(dtype, extents, bound), ""

    # Scalars

    def counter(self, most=9):
        """An index that is never negative."""
        x, y = self.choose(*self.counters), self.counters[-1]
        options = [x, y, y, Counter("0", 1), Counter("1", 2)]
        options.append(Counter(f"({x.text} + {y.text})", x.count + y.count - 1))
        found = self.choose(*options)
        return found if found.count <= most else Counter(f"{found.text} % {most}", most)

    def below(self, limit):
        return self.counter(limit).text if limit > 1 else "0"

    def condition(self):
        if self.tiles and self.chance(0.35):
            x = self.tamed(self.cast(self.rng.choice(self.tiles), "int32"), 100)
            return f"{f'ct.sum({x})' if x.shape else x} % 3 != 0"
        text, count = self.choose(self.counters[-1], *self.counters)
        limit = self.scalar(self.rng.randint(0, count))
        return self.choose(
            f"{text} % 2 == {self.choose(0, 1)}",
            f"{text} < {limit}",
            f"{text} != {limit}",
            f"{text} > 0 and b != {limit}",
        )

    # Tiles

    def shape(self, rank=None):
        rank = self.choose(0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4) if rank is None else rank
        size = self.typical_size >> self.choose(0, 0, 0, 1, 2, 5)
        return self.factors(max(size, 1), rank)

    def factors(self, size, rank):
        """A shape of about `size` elements, a power of two."""
        total = size.bit_length() - 1
        cuts = [0, *sorted(self.rng.randint(0, total) for _ in range(rank - 1)), total]
        return tuple(self.near(1 << high - low) for low, high in itertools.pairwise(cuts))[:rank]

    def same_size(self, size, rank):
        if not self.uneven:
            return self.factors(size, rank)
        shape = [1] * rank
        for factor in range(2, size + 1):
            while size % factor == 0:
                shape[self.rng.randrange(rank)] *= factor
                size //= factor
        return tuple(shape)

    def near(self, power):
        """An extent that is padded to this power of two."""
        if not self.uneven or power < 4 or self.rng.random() < 0.3:
            return power
        unit = 16 if self.plain else self.choose(1, 1, 4, 8, 16, 16, power // 4)
        return self.rng.choice(range(power - unit, power // 2, -unit) or [power])

    def order(self, rank):
        """An axis order, and its source."""
        axes = list(range(rank))
        if rank < 2 or self.chance(0.75):
            return axes, ""
        self.rng.shuffle(axes)
        return axes, ', order="F"' if axes == sorted(axes)[::-1] else f", order={group(axes)}"

    def load(self, dtype, shape, bound=SMALL, padding=None):
        """Load from a new array."""
        sizes = shape or (1,) * self.choose(1, 1, 2)
        moving = self.rng.sample(range(len(sizes)), min(len(sizes), self.choose(1, 2)))
        index = [self.counter(4) if a in moving else Counter("0", 1) for a in range(len(sizes))]
        axes, order = self.order(len(shape))
        whole = [n * i.count for n, i in zip(sizes, index, strict=True)]
        whole = [whole[axes.index(a)] for a in range(len(axes))] or whole
        array, unchecked = self.readable(dtype, whole, bound)
        texts = [i.text + " - 1" * (not unchecked and self.chance(0.03)) for i in index]
        options = order + unchecked + self.access_hints() + self.memory_order("ACQUIRE")
        if padding or self.chance(0.5):
            options += f", padding_mode=ct.PaddingMode.{padding or 'ZERO'}"
        bound = math.inf if padding in ("NAN", "POS_INF", "NEG_INF") else min(bound, LIMIT[dtype])
        return self.let(f"ct.load({array}, {group(texts)}, {shape}{options})", dtype, shape, bound)

    def store(self, x, tolerance=0):
        """Store in a new array, in a place of the block's own."""
        x = self.cast(x, "float32") if x.dtype == "tfloat32" else x
        sizes = x.shape or (1,)
        index = [Counter("0", 1)] * len(sizes)
        index[self.rng.randrange(len(sizes))] = self.counters[0]
        axis, slot = self.rng.randrange(len(sizes)), self.counter(3)
        if len(self.counters) > 1 and slot.count > 1:
            text, count = index[axis]
            index[axis] = Counter(f"{text} * {slot.count} + {slot.text}", count * slot.count)
        axes, order = self.order(len(sizes))
        whole = [n * i.count for n, i in zip(sizes, index, strict=True)]
        extents = self.extents([whole[axes.index(a)] for a in range(len(axes))])
        array = self.array(x.dtype, self.values(x.dtype, extents), tolerance)
        options = order + self.access_hints() + self.memory_order("RELEASE")
        self.line(f"ct.store({array}, {group(i.text for i in index)}, {x}{options})")

    def store_unused(self, start):
        for x in self.tiles[start:]:
            if not x.used:
                self.store(x)

    def pick(self, dtypes=STORABLE, min_rank=0):
        """A tile in scope, a recent one for choice, or else a new one."""
        found = [x for x in self.tiles if x.dtype in dtypes and len(x.shape) >= min_rank]
        if found and self.chance(0.85):
            return self.choose(*found, *found[-2:] * 2, *[x for x in found if not x.used] * 3)
        dtype = self.choose(*dtypes)
        wide = dtype in INTEGERS and self.chance(0.5)
        shape = self.shape()
        shape = shape if len(shape) >= min_rank else self.shape(min_rank)
        return self.load(dtype, shape, LIMIT[dtype] if wide else SMALL)

    def tile(self, dtype, shape, bound=math.inf):
        """A finite tile of just this type, made from one in scope where that can be done."""
        found = [x for x in self.tiles if x.size == math.prod(shape)]
        if not found or self.chance(0.3):
            return self.load(dtype, shape, min(bound, SMALL))
        x = self.rng.choice(found)
        if x.shape != shape:
            x = self.let(f"ct.reshape({x}, {shape})", x.dtype, shape, x.bound)
        return self.tamed(self.cast(x, dtype), min(bound, LIMIT[dtype]))

    def partner(self, dtype, shape, bound=math.inf):
        """A tile that broadcasts to `shape`."""
        if self.chance(0.4):
            shape = tuple(self.choose(1, n) for n in shape)[self.choose(0, 0, 1, 4) :]
        return self.tile(dtype, shape, bound)

    def tamed(self, x, bound):
        """`x`, or a tile within `bound` that still depends on all of it."""
        if x.bound <= bound:
            return x
        if x.dtype not in NUMBERS:
            return self.cast(self.tamed(self.cast(x, "float32"), bound), x.dtype)
        half = int(min(bound, self.choose(SMALL, 5, 50)))
        if x.bound == math.inf:
            text = f"ct.minimum(ct.maximum({x}, {-half}), {half})"
        elif x.dtype in UNSIGNED:
            text = f"{x} % {half + 1}"
        elif x.dtype in SIGNED:
            text = f"{x} % {2 * half + 1} - {half}"
        else:
            text = f"ct.astype(ct.astype({x}, ct.int32) % {2 * half + 1} - {half}, ct.{x.dtype})"
        return self.let(text, x.dtype, x.shape, half)

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        if x.dtype not in [*NUMBERS, "bool_"] and dtype not in FLOATS:
            x = self.cast(x, "float32")
        wraps = x.dtype in INTEGERS and dtype in INTEGERS
        if not wraps and dtype != "bool_" and not (x.bound == math.inf and dtype == "float32"):
            x = self.tamed(x, min(LIMIT[dtype] - (dtype in SIGNED), 2**30))
        text = f"abs({x})" if x.dtype in FLOATS and dtype in UNSIGNED else str(x)
        bound = LIMIT[dtype] if x.dtype in SIGNED and dtype in UNSIGNED else x.bound
        return self.let(f"ct.astype({text}, ct.{dtype})", dtype, x.shape, bound)

    def positions(self, shape, axis):
        """The source of an arange that lies along one axis."""
        subscript = ", ".join(":" if a == axis else "None" for a in range(len(shape)))
        return f"ct.arange({shape[axis]}, dtype=ct.int32)" + f"[{subscript}]" * (len(shape) > 1)
