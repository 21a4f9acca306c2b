"""Sets of ONNX Runtime releases, out of those that the catalogue describes."""

import json
from pathlib import Path
from typing import NamedTuple

CATALOGUE = Path(__file__).with_name("catalogue.txt")
with CATALOGUE.open("rb") as _file:
    HEADER = json.loads(_file.readline())
RELEASES: list[str] = HEADER["releases"]  # The oldest comes first.


class Releases(NamedTuple):
    mask: int  # Bit n stands for `RELEASES[n]`, as in the catalogue.

    def __and__(self, other: "Releases") -> "Releases":
        return Releases(self.mask & other.mask)

    def __or__(self, other: "Releases") -> "Releases":
        return Releases(self.mask | other.mask)

    def __sub__(self, other: "Releases") -> "Releases":
        return Releases(self.mask & ~other.mask)

    def __bool__(self) -> bool:
        return self.mask != 0

    @property
    def oldest(self) -> str | None:
        return self.first.newest

    @property
    def newest(self) -> str | None:
        return RELEASES[self.mask.bit_length() - 1] if self else None

    @property
    def first(self) -> "Releases":
        return Releases(self.mask & -self.mask)

    def unbroken(self) -> "Releases":
        """Keep the releases since the last gap, of which "this one or later" is true."""
        gaps = ~self.mask & ((1 << self.mask.bit_length()) - 1)
        return Releases(self.mask >> gaps.bit_length() << gaps.bit_length())

    def and_later(self) -> "Releases":
        """Add every release that is newer than the oldest of these."""
        return Releases(ALL_RELEASES.mask & (self.mask | -self.mask))


NO_RELEASES, ALL_RELEASES = Releases(0), Releases((1 << len(RELEASES)) - 1)
OLDEST_RELEASE, NEWEST_RELEASE = Releases(1), Releases(1 << len(RELEASES) - 1)


def parse_release(version: str) -> Releases:
    """Read one release, written as `1.20` or `1.20.1`."""
    parts = version.split(".")
    if not 2 <= len(parts) <= 3 or ".".join(parts[:2]) not in RELEASES:
        raise ValueError(
            f"unknown ONNX Runtime release {version!r}: give one from {RELEASES[0]} to "
            f"{RELEASES[-1]}, as X.Y"
        )
    return Releases(1 << RELEASES.index(".".join(parts[:2])))


def releases_from(version: str) -> Releases:
    """That release and all later ones."""
    return parse_release(version).and_later()


def releases_before(version: str) -> Releases:
    return ALL_RELEASES - releases_from(version)


def releases_between(first: str, last: str) -> Releases:
    """Both the first and the last are included."""
    return releases_from(first) & (releases_before(last) | parse_release(last))
