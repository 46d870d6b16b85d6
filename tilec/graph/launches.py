"""Writes one group of nodes as a kernel, and describes its launch."""

import hashlib
import math

from tilec.frontend.kernel import Hints
from tilec.graph.kernels.blocks import Settings
from tilec.graph.kernels.templates import TEMPLATES
from tilec.graph.kernels.writer import Writer
from tilec.graph.model.sizes import example, typical
from tilec.graph.plan import FusedKernel
from tilec.graph.schedule.fusion import behind_views
from tilec.graph.schedule.groups import Group
from tilec.graph.varying import lasting_facts, steadied, varies
from tilec.ir.core import Block, Builder, Kernel, Param
from tilec.ir.text import to_text
from tilec.ir.types import ArrayFacts
from tilec.runtime.facts import VECTOR_BYTES
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import Launch


def write_launch(
    writer: Writer, settings: Settings, hints: Hints, sm: int, known: dict[str, Kernel]
) -> FusedKernel:
    """`known` has the kernels so far by their names, so that an equal one is compiled once."""
    group = writer.group
    body, first = Block(), (group.anchors or list(group.stores))[0]
    with Builder(body, first.loc):
        blocks = TEMPLATES[group.kind](writer, settings)
    x, y = blocks if isinstance(blocks, tuple) else (blocks, 1)
    arrays = {f"array{i}": steadied(ref) for i, ref in enumerate(writer.arguments)}
    scalars = writer.scalars.arguments.values()
    sizes = {f"size{i}": size for i, (size, _) in enumerate(scalars)}
    body.args = [*writer.arguments.values(), *(value for _, value in scalars)]

    unknown = (ArrayFacts.unknown(x.type) for x in writer.arguments.values())  # type: ignore[arg-type]
    kernel = Kernel("", [*map(Param, arrays, unknown), *map(Param, sizes)], body)
    kernel.most_facts = {name: lasting_facts(ref) for name, ref in arrays.items() if varies(ref)}
    kernel.usual_blocks = typical(x * y) if varies(x) else 0
    kernel.name = f"{first.label if group.anchors else 'map'}_{_digest(kernel, arrays, hints)}"
    kernel.hints = hints
    shared = known.setdefault(kernel.name, kernel)

    computed = sorted(group.computes, key=lambda node: node.number)
    ops = tuple(node.label for node in computed if node.kind not in ("view", "full"))
    launch = Launch(shared, (x, y, 1), (*arrays.values(), *sizes.values()))
    grid, gpu = (example(x), example(y), 1), (sm, settings.target.multiprocessors)
    return FusedKernel(kernel.name, ops, grid, _bytes_moved(group), launch, *gpu)


def _digest(kernel: Kernel, arrays: dict[str, Ref], hints: Hints) -> str:
    """It stands for all that decides the code, so a name with it is unique within a module."""
    places = [repr((ref.buffer, ref.offset)) for ref in arrays.values()]
    facts = []
    for (name, ref), place in zip(arrays.items(), places, strict=True):
        known: object = kernel.most_facts.get(name)
        known = known or (ref.shape, ref.strides, ref.offset * ref.dtype.itemsize % VECTOR_BYTES)
        facts.append((known, places.index(place)))  # Arrays that start together may alias.
    text = repr((to_text(kernel), facts, hints, kernel.usual_blocks))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _bytes_moved(group: Group) -> int:
    """What the kernel reads and writes if the cache serves every repeated read."""
    scatters = [node for node in group.stores if node.kind == "scatter"]
    total = sum(example(node.size) * node.dtype.itemsize for node in group.stores)
    for node in scatters:  # It touches only the elements that it chooses.
        touched = min(example(node.operands[1].size), example(node.size))
        total = touched * node.dtype.itemsize * (2 if node.attrs["accumulate"] else 1)
    for node, places in group.loads.items():
        reach = sum(
            math.prod(example(x.high) + 1 for x in {v for index in at for v in index.variables})
            for at in places
        )
        for x in group.anchors:  # Each row needs the matrix of just one group.
            if x.attrs.get("ragged") == "rows" and behind_views(x.operands[1]) is node:
                reach = min(reach, example(x.shape[1] * math.prod(x.operands[1].shape[1:])))
        if not any(node is x.operands[0] for x in scatters):
            total += min(example(node.size), reach) * node.dtype.itemsize
    return int(total)
