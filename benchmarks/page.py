"""What is generated for docs/performance.md: parts between named comments, a chart and a CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.box import MARKDOWN
from rich.console import Console
from rich.table import Table

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, TOP, PITCH = 130, 120, 46, 17  # In pixels; UNIT is the length of a ratio of 1.
LONGEST = 1.5  # A longer bar is cut short, and only its number tells.


def table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    grid, text = Table(*titles, box=MARKDOWN), io.StringIO()
    for line in lines:
        grid.add_row(*line)
    Console(file=text, width=400, markup=False, color_system=None).print(grid)
    return text.getvalue().strip()


def panel(title: str, ratios: dict[str, float], names: list[str], left: float) -> Iterator[str]:
    """A bar for each ratio, and a line at 1."""
    yield f'<text x="{left}" y="{TOP - 8}" font-weight="bold">{title}</text>'
    for name, ratio in ratios.items():
        y, length = TOP + PITCH * names.index(name), UNIT * min(ratio, LONGEST)
        colour = "#2a7ab0" if ratio < 0.95 else "#7d8790" if ratio <= 1.05 else "#c8552d"
        yield f'<rect x="{left}" y="{y}" width="{length:.0f}" height="13" fill="{colour}"/>'
        yield f'<text x="{left + 4}" y="{y + 11}" fill="white">{ratio:.2f}</text>'
    line = f"M{left + UNIT} {TOP - 4}v{PITCH * len(names) + 4}"
    yield f'<path d="{line}" stroke="black" stroke-dasharray="4"/>'


def chart(ratios: dict[str, float]) -> str:
    """A panel for each target. The keys are like "add sm_80"."""
    targets: dict[str, dict[str, float]] = {}
    for case, ratio in ratios.items():
        name, target = case.split()
        targets.setdefault(target, {})[name] = ratio
    names, step = sorted({case.split()[0] for case in ratios}), UNIT * LONGEST + 20
    width, height = LEFT + step * len(targets), TOP + PITCH * len(names) + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}"',
        '     font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="8" y="16">Estimated time, tilec over the best peer (the dashed line)</text>',
    ]
    for i, name in enumerate(names):
        lines.append(
            f'<text x="{LEFT - 6}" y="{TOP + PITCH * i + 11}" text-anchor="end">{name}</text>'
        )
    for i, (target, found) in enumerate(targets.items()):
        lines += panel(target, found, names, LEFT + step * i)
    return "\n".join([*lines, "</svg>\n"])


def write(
    parts: dict[str, str], ratios: dict[str, float], rows: list[dict[str, str]], docs: Path = DOCS
) -> None:
    """Put each part between `<!-- its name -->` and the next `<!-- end -->`."""
    text = (docs / "performance.md").read_text("utf-8")
    for name, part in parts.items():
        before, _, after = re.split(rf"(?s)(<!-- {name} -->.*?)(?=<!-- end -->)", text)
        text = f"{before}<!-- {name} -->\n\n{part}\n\n{after}"
    (docs / "performance.md").write_text(text, "utf-8")
    (docs / "performance.svg").write_text(chart(ratios))
    with (docs / "performance.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
