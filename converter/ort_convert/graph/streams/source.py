"""Bounded reads from a file or from bytes.

Files are not mapped, since reading a mapped file that has shrunk kills the process.
"""

import io
import mmap
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from ort_convert.errors import InvalidModelError, quote

StrPath = str | os.PathLike[str]
WINDOW_SIZE = 1 << 14


class Source:
    """An open model file. Small reads come from a window, since parsers make many of them.

    A read raises if the file has changed since it was opened, so all that is read fits together.
    """

    def __init__(self, file: io.BufferedIOBase, path: Path | None = None) -> None:
        self.file = file
        self.path = path
        self.size = file.seek(0, os.SEEK_END)
        self.stamp = self._current_stamp()
        self._window: bytes | mmap.mmap = b""
        self._window_start = 0

    @classmethod
    def of_bytes(cls, data: bytes) -> "Source":
        return cls(io.BytesIO(data))

    def read(self, offset: int, length: int) -> bytes:
        at = offset - self._window_start
        if at >= 0 and at + length <= len(self._window):
            return self._window[at : at + length]
        if length >= WINDOW_SIZE:
            return self._read_file(offset, length)
        self._window = self._read_file(offset, max(length, min(WINDOW_SIZE, self.size - offset)))
        self._window_start = offset
        return self._window[:length]

    def opened(self) -> AbstractContextManager["Source"]:
        """Lets a reader treat an open file and a `SideFile` alike."""
        return nullcontext(self)

    def use_mapping(self, mapping: mmap.mmap) -> None:
        """Serve all further reads from a mapping, which outlives the open file."""
        self._window, self._window_start = mapping, 0

    def check_unchanged(self) -> None:
        """Raise if the path leads to another file by now, which may have other side files."""
        if self.path:
            with open_source(self.path) as now:
                if now.stamp != self.stamp:
                    raise self.changed()

    def changed(self) -> InvalidModelError:
        name = quote(self.path.name) if self.path else "the input"
        return InvalidModelError(
            f"{name} changed while it was being read. Try again once nothing writes to it."
        )

    def _current_stamp(self) -> tuple[int, ...] | None:
        """The change time gives away a file that was rewritten with the same size and date."""
        if self.path is None:
            return None
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino

    def _read_file(self, offset: int, length: int) -> bytes:
        self.file.seek(offset)
        data = self.file.read(length)
        if len(data) != length or self._current_stamp() != self.stamp:
            raise self.changed()
        return data


@contextmanager
def open_source(path: StrPath) -> Iterator[Source]:
    with open(path, "rb") as file:
        yield Source(file, Path(path))


class SideFile:
    """A file of external data. It is open only while read: a model can have thousands."""

    def __init__(self, location: str, path: Path) -> None:
        self.location = location
        self.path = path
        with open_source(path) as source:
            self.size, self._stamp = source.size, source.stamp

    @contextmanager
    def opened(self) -> Iterator[Source]:
        with open_source(self.path) as source:
            if source.stamp != self._stamp:
                raise source.changed()
            yield source
