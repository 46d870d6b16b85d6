"""Random float64 kernels whose values stay small, and smooth almost everywhere.

Three 4x4 tiles, `p`, `q` and `r`, go through random statements. Block `b` reads `x` and `w`
anywhere, and writes only its own rows of `out` and `state`. With `rereads`, it also reads `state`
back, which has a gradient only sometimes.
"""

import random
from dataclasses import dataclass

import numpy as np

GRID = (2,)
TILES = "p", "q", "r"
FORMS = [
    "{0} + {1}",
    "{0} - 0.5 * {1}",
    "{0} * {1}",
    "{0} / (2 + {1} * {1})",
    "ct.exp(-{0} * {0})",
    "ct.log(1.5 + ct.cos({0}))",
    "ct.sqrt(1 + {0} * {0})",
    "ct.pow(2 + ct.sin({0}), ct.cos({1}))",
    "ct.atan2({0}, 2 + {1} * {1})",
    "ct.erf({0}) + ct.sigmoid({1})",
    "ct.maximum({0}, {1} + 0.1)",
    "ct.abs({0} - 0.3)",
    "ct.where({0} > 0.2, {1}, -{0})",
    "ct.transpose({0})",
    "ct.mma({0}, {1}, {2})",
    "{0} + ct.sum({1}, 0, keepdims=True)",
    "{0} * ct.max({1}, 1, keepdims=True)",
    "{0} + ct.prod({1}, 1, keepdims=True)",
    "{0} * ct.min({1})",
    "ct.cumsum({0}, 1, reverse=True)",
    "ct.cumprod({0}, 0)",
    "ct.scan(({0}, {1}), 1, lambda a, b, c, d: (a * c, b * c + d), (1, 0))[1]",
    "{0} + ct.reduce({1}, 0, lambda a, b: ct.log(ct.exp(a) + ct.exp(b)), 0)",
    "ct.sort({0}, 1)",
    "ct.fma({0}, ct.flip({1}, 0), {2})",
    "ct.take_along_axis({0}, ct.argsort({1}, 0) - rows, 1)",
    "{0} * ct.topk({1}, 1, 0)[0] + ct.bincount(rows + columns - {i}, {2}, 4)",
    "ct.cat(({0}[:, 2:], {1}[:, :2]), 1)",
    "ct.insert({0}, (b, 1), ct.extract({1}, (1, n % 2), (2, 2)))",
    "{0} + ct.load(x, ({i}, {j}), (4, 4))",
    "{0} * ct.load(w, {i}, 4)",
    "{0} + ct.load(x.slice(0, 1, 7), ({i}, 0), (4, 4), order='F')",
    "{0} + ct.gather(x, (rows * 2 - {i}, columns // 2), mask=rows != columns, padding_value={1})",
    "{0} * ct.load(x if {i} == 1 else y, (b, 0), (4, 4))",
]
WRITES = [
    "ct.store(out, (b, {i}), {0})",
    "ct.scatter(out, (4 * b + rows, columns + {i}), {0}, mask=rows <= columns)",
    "ct.atomic_add(total, (rows + columns) % 3 + {i}, {0})",
]
REREADS = [
    "ct.store(state, (b, {i}), {0})",
    "ct.store(state, (b, {i}), {0})",
    "{0} = ct.load(state, (b, {i}), (4, 4))",
    "{0} = ct.load(state, (b, {i}), (4, 4))",
    "ct.store(state, (b, {i}), ct.sin(ct.load(state, (b, {j}), (4, 4)) + {0}))",
    "ct.scatter(state, (4 * b + rows, columns + 4 * ({i})), {0}, mask=rows != columns)",
    "{0} = ct.gather(state, (4 * b + rows, columns + 4 * ({i})))",
]
HEAD = """\
@ct.kernel
def kernel(x, y, w, out, total, state, n):
    b = ct.bid(0)
    rows, columns = ct.arange(4, dtype=ct.int32)[:, None], ct.arange(4, dtype=ct.int32)[None, :]
    p, q = ct.load(x, (b, 0), (4, 4)), ct.load(y, (b, 0), (4, 4))
    r = ct.load(state, (b, 0), (4, 4))
"""


@dataclass
class Program:
    source: str
    arguments: tuple


class Writer:
    def __init__(self, seed, rereads):
        self.rng, self.lines = random.Random(seed), []
        # Windows and gathers of one array are never forwarded to each other, so few kernels mix.
        styles = [REREADS[:5], REREADS[:5], REREADS[5:], REREADS]
        self.rereads = self.rng.choice(styles) if rereads else []

    def fill(self, form, counters):
        def index():
            moving = [f"{i}{shift}" for i in counters for shift in ("", "", "", " - 1", " + 1")]
            return self.rng.choice(["0", "1", "b", "n - 2", *moving])

        return form.format(*self.rng.sample(TILES, 3), i=index(), j=index())

    def condition(self, counters):
        options = ["b == 1", "n > 2", "ct.sum({0}) > 0.1", "({i}) % 2 == 0"]
        return self.fill(self.rng.choice(options), counters)

    def statements(self, depth, counters):
        for _ in range(self.rng.randint(1, 3) + (depth == 1)):
            roll = self.rng.random()
            if roll < 0.25 and depth < 4:
                self.rng.choice([self.loop, self.loop, self.branch])(depth, counters)
            elif roll < 0.32 and counters:
                self.line(depth, f"if {self.condition(counters)}:")
                self.line(depth + 1, self.rng.choice(["break", "break", "continue", "return"]))
            elif roll < 0.75 and self.rereads:
                self.line(depth, self.fill(self.rng.choice(self.rereads), counters))
            elif roll < 0.45:
                self.line(depth, self.fill(self.rng.choice(WRITES), counters))
            else:
                value = self.fill(self.rng.choice(FORMS), counters)
                self.line(depth, f"{self.rng.choice(TILES)} = ct.sin({value})")

    def line(self, depth, text):
        self.lines.append("    " * depth + text + "\n")

    def loop(self, depth, counters):
        i = f"i{len(self.lines)}"
        if self.rng.random() < 0.25:
            self.line(depth, f"{i} = ct.int32(-1)")
            self.line(depth, f"while {i} < n - 1 and ct.sum(p) < 6:")
            self.line(depth + 1, f"{i} += 1")
        else:
            bounds = ["n", "n", "3", "b, n + 1, 2", "n, 0, -1", "0, 4, b + 1", "n - 3"]
            self.line(depth, f"for {i} in range({self.rng.choice(bounds)}):")
        self.statements(depth + 1, [*counters, i])

    def branch(self, depth, counters):
        for header in [f"if {self.condition(counters)}:", "else:"][: self.rng.randint(1, 2)]:
            self.line(depth, header)
            self.statements(depth + 1, counters)


def generate(seed, rereads=False):
    writer = Writer(seed, rereads)
    writer.statements(1, [])
    writer.line(1, "ct.store(out, (b, 2), p + q * r)")
    shapes = (7, 6), (8, 4), (9,), (7, 11), (5,), (7, 14)
    arrays = map(np.random.default_rng(seed).standard_normal, shapes)
    return Program(HEAD + "".join(writer.lines), (*arrays, 3))
