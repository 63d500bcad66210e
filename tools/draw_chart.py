"""Draws docs/speed.svg from the tables of docs/benchmarks.md that have a column called Speed."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LABELS, UNIT, ROW, MOST = 370, 220, 15, 2.0  # in pixels, and the speed at which a bar is cut off
AHEAD, BEHIND = "#2a7ab9", "#d9822b"


def speeds(markdown: str) -> dict[str, list[tuple[str, float]]]:
    """By each table's first heading, its rows' names and speeds."""
    found = {}
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if "Speed" in headings:
            column = headings.index("Speed")
            found[headings[0]] = [
                (row[0].replace("`", ""), float(row[column])) for row in rows if row[column]
            ]
    return found


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def chart(markdown: str) -> str:
    shapes, y = [text(8, 18, "Our speed over the best peer's", 'font-size="14" font-weight="bold"')], 24
    for heading, rows in speeds(markdown).items():
        y += ROW + 8
        shapes.append(text(LABELS - 6, y, heading, 'text-anchor="end" font-weight="bold"'))
        for name, speed in rows:
            y += ROW
            length, colour = min(speed, MOST) * UNIT, AHEAD if speed >= 1 else BEHIND
            shapes += [
                text(LABELS - 6, y, name, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 10}" width="{length:.0f}" height="12" fill="{colour}"/>',
                text(LABELS + max(length, UNIT) + 4, y, f"{speed:.2f}"),
            ]
    shapes.append(f'<path d="M{LABELS + UNIT} 40V{y + 6}" stroke="black" stroke-dasharray="3"/>')
    shapes.append(text(LABELS + UNIT, 34, "level", 'text-anchor="middle"'))
    size = f'width="{LABELS + MOST * UNIT + 40:.0f}" height="{y + 14}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart((DOCS / "benchmarks.md").read_text()))
