"""Write files beside their destinations, and rename them into place once all are whole."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ort_convert.errors import ConvertError, quote
from ort_convert.payloads import FileRange, Payload, chunks_of

KERNEL_COPY_SIZE = 1 << 16  # Below this, a system call of its own costs more than it saves.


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
    def create(self, destination: Path) -> Iterator[BinaryIO]:
        if destination.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(destination))
        if destination.exists() and not destination.is_file():
            raise OSError(errno.EINVAL, "Not a regular file", str(destination))
        temporary = destination.with_name(f".ort-convert-{os.urandom(8).hex()}.tmp")
        self.files.append((temporary, destination))
        try:
            with open(temporary, "xb") as file:  # Unlike tempfile, this follows the umask.
                yield file
        except OSError as error:
            if error.filename in (None, str(temporary)):
                error.filename = str(destination)
            raise

    def write(self, destination: Path, pieces: Iterable[Payload]) -> int:
        with self.create(destination) as file:
            write_pieces(file, pieces)
            return file.tell()


@contextmanager
def staged() -> Iterator[Staging]:
    staging = Staging()
    try:
        yield staging
        for temporary, destination in staging.files:
            os.replace(temporary, destination)
    except BaseException:
        for temporary, _ in staging.files:
            with suppress(OSError):
                temporary.unlink()
        for folder in reversed(staging.folders):
            with suppress(OSError):
                folder.rmdir()
        raise


def check_distinct(destination: Path, inputs: Iterable[Path]) -> None:
    if destination.exists() and any(destination.samefile(path) for path in inputs):
        raise ConvertError(
            f"the output {quote(str(destination))} is also an input. Name another output."
        )


def write_pieces(file: BinaryIO, pieces: Iterable[Payload]) -> None:
    for piece in pieces:
        if isinstance(piece, FileRange) and piece.length >= KERNEL_COPY_SIZE:
            piece = _copy_in_kernel(piece, file)
        file.writelines(chunks_of(piece))


def _copy_in_kernel(piece: FileRange, file: BinaryIO) -> FileRange:
    """Copy as much as the system will without passing it through us, and return the rest."""
    offset, end = piece.offset, piece.offset + piece.length
    if hasattr(os, "copy_file_range") and piece.file.path:
        file.flush()
        # Many file systems decline. A real fault, such as a full disk, recurs in the plain write.
        with piece.file.opened() as source, suppress(OSError):
            descriptors = (source.file.fileno(), file.fileno())
            while offset < end and (
                copied := os.copy_file_range(*descriptors, end - offset, offset)
            ):
                offset += copied
    return FileRange(piece.file, offset, end - offset)
