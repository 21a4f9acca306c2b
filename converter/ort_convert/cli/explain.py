"""What `to-ort --explain` prints."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ort_convert.cli.output import counted, size, with_remedy
from ort_convert.cli.tables import Section
from ort_convert.errors import quote

if TYPE_CHECKING:
    from ort_convert.results import Explanation, Report

MOST_ROWS = 8  # With so many rows in each, the sections fit one screen.
COLUMNS = 2


def sections(report: "Report", found: "Explanation") -> Iterator[Section]:
    before, after = found.operators_before, found.operators_after
    changes = {name: after.get(name, 0) - before.get(name, 0) for name in before | after}
    changed = sorted(filter(changes.get, changes), key=lambda name: (-abs(changes[name]), name))
    weights = " -> ".join(map(size, (found.weight_bytes_before, found.weight_bytes_after)))
    yield (
        f"{report.destination}: what changed",
        [("nodes", f"{report.nodes_before:,} -> {report.nodes_after:,}"), ("weights", weights)],
    )
    counts = [(name, f"{before.get(name, 0):,} -> {after.get(name, 0):,}") for name in changed]
    yield "Operators", _side_by_side(counts)
    fired = sorted(report.optimizations.items(), key=lambda item: -item[1])
    yield "Rules that fired", _side_by_side([(name, f"{count:,}") for name, count in fired])
    rows: list[Sequence[str]] = []
    for left in found.left[: MOST_ROWS // 2]:
        first = f"{counted(left.node_count, 'node')}, such as " * (left.node_count > 1)
        rows.append((left.rule, first + quote(left.first_node)))
        rows.append(("", with_remedy(left.reason, left.remedy)))
    more = len(found.left) - MOST_ROWS // 2
    yield "Left as it was" + f" (--json lists {more:,} more)" * (more > 0), rows


def _side_by_side(pairs: list[tuple[str, str]]) -> list[Sequence[str]]:
    shown = pairs if len(pairs) <= COLUMNS * MOST_ROWS else pairs[: COLUMNS * MOST_ROWS - 1]
    if more := len(pairs) - len(shown):
        shown = [*shown, (f"and {more:,} more", "")]
    cells = [cell for pair in shown for cell in pair] + [""] * 2 * (-len(shown) % COLUMNS)
    return [cells[at : at + 2 * COLUMNS] for at in range(0, len(cells), 2 * COLUMNS)]
