"""Titled tables: by rich on a terminal, and as plain columns elsewhere."""

import sys
from collections.abc import Iterable, Sequence

from ort_convert.cli.output import show
from ort_convert.errors import printable

MOST_ROWS, LONGEST_TEXT = 20, 160
LONGEST_FLAGS = 2000  # Flags that are cut short cannot be pasted.
Section = tuple[str, list[Sequence[str]]]


def print_sections(
    sections: Iterable[Section], most_rows: int = MOST_ROWS, longest: int = LONGEST_TEXT
) -> None:
    for number, (title, rows) in enumerate(section for section in sections if section[1]):
        cells = [[_cell(text, longest) for text in row] for row in rows[:most_rows]]
        if number:
            show("")
        if sys.stdout.isatty():
            _print_table(printable(title), cells)
        else:
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            show(title)
            for row in cells:
                show("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
        if len(rows) > most_rows:
            show(f"  and {len(rows) - most_rows:,} more; --json lists all")


def _cell(text: str, longest: int) -> str:
    return printable(text if len(text) <= longest else text[:longest] + "...")


def _print_table(title: str, cells: list[list[str]]) -> None:
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for column in range(len(cells[0])):
        table.add_column(style="" if column else "cyan", overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))  # A Text is never read as markup.
    Console().print(Text(title, "bold"), Padding(table, (0, 2), expand=False))
