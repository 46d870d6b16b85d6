"""The generated parts of docs/performance.md: tables between named comments, and a chart."""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.box import MARKDOWN
from rich.console import Console
from rich.table import Table

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, TOP, PITCH = 190, 360, 34, 17  # In pixels; UNIT is the length of a ratio of 1.


def table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    grid, text = Table(*titles, box=MARKDOWN), io.StringIO()
    for line in lines:
        grid.add_row(*line)
    Console(file=text, width=200, markup=False, color_system=None).print(grid)
    return text.getvalue().strip()


def chart(ratios: dict[str, float]) -> str:
    """A bar for each ratio, and a line at 1."""
    width, height = LEFT + UNIT * max(1, *ratios.values()) + 50, TOP + PITCH * len(ratios) + 8
    marks = []
    for i, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: item[1])):
        y, length, colour = TOP + PITCH * i, UNIT * ratio, "#2a7ab0" if ratio <= 1 else "#c8552d"
        marks += [
            f'<text x="{LEFT - 6}" y="{y + 11}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="13" fill="{colour}"/>',
            f'<text x="{LEFT + length - 4:.0f}" y="{y + 11}" text-anchor="end" fill="white">'
            f"{ratio:.2f}</text>",
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}"',
            '     font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="8" y="18">Instructions, tilec over the best peer (shorter is leaner)</text>',
            f'<text x="{LEFT + UNIT}" y="18" text-anchor="middle">best peer</text>',
            *marks,
            f'<path d="M{LEFT + UNIT} 24V{height - 4}" stroke="black" stroke-dasharray="4"/>',
            "</svg>\n",
        ]
    )


def write(parts: dict[str, str], ratios: dict[str, float], docs: Path = DOCS) -> None:
    """Put each part between `<!-- its name -->` and the next `<!-- end -->`."""
    text = (docs / "performance.md").read_text()
    for name, part in parts.items():
        before, _, after = re.split(rf"(?s)(<!-- {name} -->.*?)(?=<!-- end -->)", text)
        text = f"{before}<!-- {name} -->\n\n{part}\n\n{after}"
    (docs / "performance.md").write_text(text)
    (docs / "performance.svg").write_text(chart(ratios))
