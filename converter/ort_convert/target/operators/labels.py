"""Tables whose rows each name several operators, such as "Conv ms.FusedConv"."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def labels_in(row: str) -> list[str]:
    """Split a row at its blanks. The prefix `ms.` is short for `com.microsoft.`."""
    return row.replace("ms.", "com.microsoft.").split()


def by_label(rows: Mapping[str, T]) -> dict[str, T]:
    """Give each operator of a row an entry of its own."""
    return {label: value for row, value in rows.items() for label in labels_in(row)}
