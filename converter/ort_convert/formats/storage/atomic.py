"""Write files beside their destinations, and rename them into place once all are whole."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ort_convert.errors import ConvertError, quote
from ort_convert.formats.storage.formats import check_same_kind
from ort_convert.graph.streams.payloads import Payload, all_chunks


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
        temporary = self._add(destination)
        # Unlike tempfile, `open` follows the umask.
        with _reported_as(destination, temporary), open(temporary, "xb") as file:
            yield file

    def write(self, destination: Path, kind: str, pieces: Iterable[Payload]) -> int:
        with self.create(destination, kind) as file:
            write_pieces(file, pieces)
            return file.tell()

    def keep_modes(self) -> None:
        """Give each new file the permissions of the one that it will replace."""
        for temporary, destination in self.files:
            temporary.chmod(destination.stat().st_mode & 0o7777)

    def link(self, destination: Path, target: Path) -> None:
        self._add(destination).symlink_to(target)

    def _add(self, destination: Path) -> Path:
        temporary = _temporary_in(destination.parent)
        self.files.append((temporary, destination))
        return temporary


@contextmanager
def staged() -> Iterator[Staging]:
    staging = Staging()
    try:
        yield staging
        for temporary, destination in staging.files:
            with _reported_as(destination, temporary):
                os.replace(temporary, destination)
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


@contextmanager
def _reported_as(destination: Path, temporary: Path) -> Iterator[None]:
    """Let an error name the destination, since the user has never heard of the temporary file."""
    try:
        yield
    except OSError as error:
        if error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(destination)) from None
        raise


def check_replaceable(destination: Path, kind: str) -> None:
    if destination.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(destination))
    if destination.is_file():
        check_same_kind(destination, kind)
    elif destination.exists():
        raise OSError(errno.EINVAL, "Not a regular file", str(destination))


def check_writable(destination: Path, as_link: bool = False) -> None:
    """Raise what writing would, but make no folder: another process might start to use it."""
    folder = next(parent for parent in destination.parents if os.path.lexists(parent))
    trial = _temporary_in(folder)
    try:
        if as_link:
            trial.symlink_to(destination.name)
        else:
            trial.touch(exist_ok=False)
        for name in destination.relative_to(folder).parts:
            with suppress(FileNotFoundError):
                (folder / name).lstat()  # This fails on a name that is too long.
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(destination)) from None
    finally:
        with suppress(OSError):
            trial.unlink()


def check_distinct(destination: Path, inputs: Iterable[Path]) -> None:
    if destination.exists() and any(destination.samefile(path) for path in inputs):
        raise also_an_input(destination)


def also_an_input(destination: Path) -> ConvertError:
    return ConvertError(
        f"the output {quote(str(destination))} is also an input. Name another output."
    )


def write_pieces(file: BinaryIO, pieces: Iterable[Payload]) -> None:
    file.writelines(all_chunks(pieces))
