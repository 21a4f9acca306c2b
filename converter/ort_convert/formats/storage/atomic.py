"""Write files beside their destinations, and rename them into place once all are whole."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ort_convert.errors import ConvertError, quote
from ort_convert.formats.storage.formats import check_same_kind
from ort_convert.graph.streams.payloads import FileRange, Payload, chunks_of
from ort_convert.graph.streams.source import Source

BUFFER_SIZE = 1 << 18


class Staging:
    """Files that appear together or not at all."""

    def __init__(self) -> None:
        self.files: list[tuple[Path, Path]] = []  # Temporary name, destination.
        self.folders: list[Path] = []

    def make_folder(self, folder: Path) -> None:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            missing.mkdir(exist_ok=True)
            self.folders.append(missing)

    @contextmanager
    def create(self, destination: Path, kind: str) -> Iterator[BinaryIO]:
        """`kind` is the usual suffix of such a file, whatever this one is called."""
        check_replaceable(destination, kind)
        temporary = _temporary_in(destination.parent)
        self.files.append((temporary, destination))
        try:
            with open(temporary, "xb") as file:  # Unlike tempfile, this follows the umask.
                yield file
        except OSError as error:
            if error.filename in (None, str(temporary)):
                error.filename = str(destination)
            raise

    def write(self, destination: Path, kind: str, pieces: Iterable[Payload]) -> int:
        with self.create(destination, kind) as file:
            write_pieces(file, pieces)
            return file.tell()

    def link(self, destination: Path, target: Path) -> None:
        temporary = _temporary_in(destination.parent)
        self.files.append((temporary, destination))
        temporary.symlink_to(target)

    def keep_modes(self) -> None:
        for temporary, destination in self.files:
            temporary.chmod(destination.stat().st_mode & 0o7777)


@contextmanager
def staged() -> Iterator[Staging]:
    staging = Staging()
    try:
        yield staging
        for temporary, destination in staging.files:
            _replace(temporary, destination)
    except BaseException:
        for temporary, _ in staging.files:
            with suppress(OSError):
                temporary.unlink()
        for folder in reversed(staging.folders):
            with suppress(OSError):
                folder.rmdir()
        raise


def _temporary_in(folder: Path) -> Path:
    return folder / f".ort-convert-{os.urandom(8).hex()}.tmp"


def check_replaceable(destination: Path, kind: str) -> None:
    if destination.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(destination))
    if destination.is_file():
        check_same_kind(destination, kind)
    elif destination.exists():
        raise OSError(errno.EINVAL, "Not a regular file", str(destination))


def check_writable(destination: Path, as_link: bool = False) -> None:
    """Raise what writing would. This makes no folder, which another process might start to use."""
    folder = next(parent for parent in destination.parents if os.path.lexists(parent))
    trial = _temporary_in(folder)
    try:
        if as_link:
            trial.symlink_to(destination.name)
        else:
            trial.touch(exist_ok=False)
        for name in destination.relative_to(folder).parts:
            with suppress(FileNotFoundError):
                (folder / name).lstat()  # It fails on a name that is too long.
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(destination)) from None
    finally:
        with suppress(OSError):
            trial.unlink()


def _replace(temporary: Path, destination: Path) -> None:
    try:
        os.replace(temporary, destination)
    except PermissionError as error:
        cause = (
            f"{error.strerror}. On Windows a file that is open or mapped cannot be replaced: close "
            "its session, and drop the arrays from `weights()`"
        )
        raise PermissionError(error.errno, cause, str(destination)) from None


def check_distinct(destination: Path, inputs: Iterable[Path]) -> None:
    if destination.exists() and any(destination.samefile(path) for path in inputs):
        raise also_an_input(destination)


def also_an_input(destination: Path) -> ConvertError:
    return ConvertError(
        f"the output {quote(str(destination))} is also an input. Name another output."
    )


def write_pieces(file: BinaryIO, pieces: Iterable[Payload]) -> None:
    """Gather the pieces in one buffer, and write it whenever it is full.

    Whole, aligned writes beat copy_file_range here, since weights move by odd distances.
    """
    buffer = memoryview(bytearray(BUFFER_SIZE))
    filled = 0

    def copy(source: Source, offset: int, length: int) -> None:
        nonlocal filled
        while length:
            size = min(length, BUFFER_SIZE - filled)
            source.read_into(offset, buffer[filled : filled + size])
            offset, length, filled = offset + size, length - size, filled + size
            if filled == BUFFER_SIZE:
                file.write(buffer)
                filled = 0

    for piece in pieces:
        if isinstance(piece, FileRange):
            with piece.file.opened() as source:
                copy(source, piece.offset, piece.length)
        else:
            for chunk in chunks_of(piece):
                if filled + len(chunk) < BUFFER_SIZE:
                    buffer[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
                else:
                    copy(Source.of_bytes(chunk), 0, len(chunk))
    file.write(buffer[:filled])
