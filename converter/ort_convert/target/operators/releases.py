"""Sets of ONNX Runtime releases, out of those that the catalogue describes."""

import json
from pathlib import Path

CATALOGUE = Path(__file__).with_name("catalogue.txt")
with CATALOGUE.open("rb") as _file:
    HEADER = json.loads(_file.readline())
RELEASES: list[str] = HEADER["releases"]  # The oldest comes first.


class Releases(int):
    """A set of releases. Bit n stands for `RELEASES[n]`, as in the catalogue."""

    def __and__(self, other: int) -> "Releases":
        return Releases(int.__and__(self, other))

    def __or__(self, other: int) -> "Releases":
        return Releases(int.__or__(self, other))

    def __sub__(self, other: int) -> "Releases":
        return self & ~other

    @property
    def oldest(self) -> str | None:
        return self.first.newest

    @property
    def newest(self) -> str | None:
        return RELEASES[self.bit_length() - 1] if self else None

    @property
    def first(self) -> "Releases":
        return self & -self

    def unbroken(self) -> "Releases":
        """Keep the releases since the last gap, of which "this one or later" is true."""
        gaps = ~self & ((1 << self.bit_length()) - 1)
        return Releases(self >> gaps.bit_length() << gaps.bit_length())

    def and_later(self) -> "Releases":
        """Add every release that is newer than the oldest of these."""
        return ALL_RELEASES & (self | -self)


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
