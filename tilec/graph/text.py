"""A graph as a list of its ops, and as a drawing in Graphviz's DOT language."""

from collections.abc import Sequence

from tilec.graph.model.nodes import Node
from tilec.graph.schedule.groups import Group


def listing(nodes: Sequence[Node], outputs: Sequence[Node]) -> str:
    lines = [f"{node!r}: {node.type} = {_describe(node)}" for node in nodes if node.kind != "full"]
    return "\n".join([*lines, f"return {', '.join(map(_refer, outputs))}"])


def drawing(inputs: Sequence[Node], kernels: Sequence[Group]) -> str:
    storer = {node: f"k{i}_" for i, kernel in enumerate(kernels) for node in kernel.stores}
    given = {*inputs, *(x for kernel in kernels for x in kernel.loads if x not in storer)}
    lines = [_vertex("n", x, "ellipse") for x in sorted(given, key=lambda x: x.number)]
    edges = []
    for i, kernel in enumerate(kernels):
        lines.append(f'subgraph cluster_{i} {{ label="kernel {i}";')
        for node in sorted(kernel.computes, key=lambda x: x.number):
            lines.append(
                "  " + _vertex(f"k{i}_", node, "box3d" if node in kernel.stores else "box")
            )
            for x in node.operands:
                if x in kernel.computes or x in kernel.loads:
                    source = f"k{i}_" if x in kernel.computes else storer.get(x, "n")
                    edges.append(f"{source}{x.number} -> k{i}_{node.number};")
        lines.append("}")
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines + edges) + "}\n"


def _refer(node: Node) -> str:
    return repr(node.attrs["value"] if node.kind == "full" else node)


def _describe(node: Node) -> str:
    if node.kind == "view":
        return f"{node.label} {_refer(node.operands[0])}{node.attrs['mapping']}"
    hidden = ("op", "combine", "array", "propagate_nan", "extents", "target", "unique")
    attrs = [f"{name}={value!r}" for name, value in node.attrs.items() if name not in hidden]
    return f"{node.label}({', '.join([*map(_refer, node.operands), *attrs])})"


def _vertex(prefix: str, node: Node, shape: str) -> str:
    name = str(node.attrs.get("name", node.label)).replace("\\", "\\\\").replace('"', '\\"')
    return f'{prefix}{node.number} [shape={shape}, label="{name}\\n{node.type}"];'
