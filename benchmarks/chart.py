"""Draws the chart of docs/performance.md from its first table, so that the figures stand in one place."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import dropwhile, takewhile
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
CHART = PAGE.with_name("speed.svg")
WIDTH, LEFT, TOP, PITCH, BAR = 820, 330, 44, 26, 16  # pixels
LONGEST = 420
INK, GREY, BLUE = "#1f2328", "#6e7781", "#2f6fde"


@dataclass(frozen=True)
class Row:
    label: str
    ratio: float


def rows(page: str) -> Iterator[Row]:
    table = takewhile(lambda line: line.startswith("|"), dropwhile(lambda line: line[:1] != "|", page.splitlines()))
    names, _, *body = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)
    for cells in (dict(zip(names, own, strict=True)) for own in body):
        yield Row(f"{cells['Hardware']}: {cells['What']}", float(cells["Ratio"].partition("×")[0]))


def draw(page: str) -> str:
    found = list(rows(page))
    unit, height = LONGEST / max(row.ratio for row in found), TOP + PITCH * len(found) + 10
    parts = [
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{LEFT + unit:.0f}" y="{TOP - 18}" text-anchor="middle" fill="{GREY}">llama.cpp</text>',
    ]
    for index, row in enumerate(found):
        top, length = TOP + PITCH * index, row.ratio * unit
        parts += [
            f'<text x="{LEFT - 10}" y="{top + 12}" text-anchor="end">{escape(row.label)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="{BAR}" rx="2" fill="{BLUE}"/>',
            f'<text x="{LEFT + length + 6:.0f}" y="{top + 12}">{row.ratio:.2f}×</text>',
        ]
    parts.append(f'<path d="M{LEFT + unit:.0f} {TOP - 12}V{height - 10}" stroke="{INK}" stroke-dasharray="3 3"/>')
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text()))
