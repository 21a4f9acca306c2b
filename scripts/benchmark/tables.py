"""Print the benchmark's tables as Markdown, and put them and its charts into the docs."""

import re
from pathlib import Path

from scripts.benchmark.measuring import ROOT

tables: list[list[str]] = []  # The lines of each.
charts: dict[str, str] = {}  # SVG, by the name of its file.


def row(*cells: object, is_head: bool = False) -> None:
    lines = ["| " + " | ".join(map(str, cells)) + " |"]
    if is_head:
        lines.append("|---" * len(cells) + "|")
        tables.append([])
        print()
    tables[-1] += lines
    print(*lines, sep="\n", flush=True)


def publish(root: Path = ROOT) -> None:
    """A table replaces the one that has the same head."""
    renewed = {lines[0]: "\n".join(lines) + "\n" for lines in tables}
    for page in (root / "README.md", *root.glob("docs/*.md")):
        text = page.read_text("utf-8")
        text = re.sub(r"(?m)^(\|.*)\n(?:\|.*\n)+", lambda old: renewed.get(old[1], old[0]), text)
        page.write_text(text, "utf-8")
    for name, chart in charts.items():
        (root / "docs" / name).write_text(chart, "utf-8")
