"""External data: find a model's side files, and write them back, never outside its folder."""

import ntpath
import os
import posixpath
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from ort_convert.errors import ConvertError, InvalidModelError, UnsupportedModelError, quote
from ort_convert.formats.storage.atomic import Staging, write_pieces
from ort_convert.formats.storage.formats import LFS_POINTER
from ort_convert.formats.storage.links import real
from ort_convert.formats.supplement.restore import StoredSideFile
from ort_convert.graph.model import TEXT_ERRORS
from ort_convert.graph.streams.payloads import FileRange, head_of, same_bytes
from ort_convert.graph.streams.progress import with_progress
from ort_convert.graph.streams.source import SideFile


class SideFiles:
    """Finds the side files of the model at `path`, each once."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._found: dict[str, SideFile] = {}

    def __call__(self, location: str) -> SideFile:
        if location not in self._found:
            file = SideFile(location, self._find(location))
            if head_of(FileRange(file, 0, file.size), len(LFS_POINTER)) == LFS_POINTER:
                raise InvalidModelError(
                    f"the external data {quote(location)} is a Git LFS pointer. Fetch it with "
                    "`git lfs pull`."
                )
            self._found[location] = file
        return self._found[location]

    def _find(self, location: str) -> Path:
        if self._path is None:
            raise UnsupportedModelError(
                f"the data lies in {quote(location)}, and a model in memory has no folder to look "
                "in. Pass the model's path, or load it with its external data."
            )
        # In the Hugging Face cache, model and side file are both links into a folder of blobs.
        folders = [real(self._path.parent), real(self._path).parent]
        for folder in folders:
            if os.path.isfile(path := _inside(folders, folder, location)):
                return path
        raise InvalidModelError(
            f"the external data {quote(location)} is missing. Put it beside the model."
        )


def file_name(location: str) -> Path:
    """The path that the runtime opens for a location: its UTF-8 bytes, whatever the locale."""
    return Path(
        location.encode(errors=TEXT_ERRORS).decode(sys.getfilesystemencoding(), TEXT_ERRORS)
    )


def _inside(allowed: list[Path], folder: Path, location: str) -> Path:
    if _is_relative(location):
        path = real(folder / file_name(location))
        if any(parent in path.parents for parent in allowed):
            return path
    raise InvalidModelError(
        f"the external data location {quote(location)} is not inside the model's folder. Save "
        "the model again with its data beside it."
    )


def _is_relative(location: str) -> bool:
    # A file made on one system is read on another, so both kinds of path count.
    paths = PurePosixPath(posixpath.normpath(location)), PureWindowsPath(ntpath.normpath(location))
    # A drive without a root is let through, since TensorFlow names tensors like "x:0".
    leads_out = any(path.root or ".." in path.parts for path in paths)
    return bool(location) and "\0" not in location and not leads_out


def stage_side_files(staging: Staging, model: Path, side_files: Sequence[StoredSideFile]) -> None:
    """Write what the model at `model` needs beside it. Files that are there are never replaced."""
    folder = real(model.parent)
    by_path: dict[Path, StoredSideFile] = {}
    for side_file in side_files:
        # In the Hugging Face cache the file is there already, as a link to a blob outside.
        path = folder / file_name(side_file.location)
        if not (
            _is_relative(side_file.location) and path.is_symlink() and holds_ranges(path, side_file)
        ):
            path = _inside([folder], folder, side_file.location)
        earlier = by_path[path].ranges if path in by_path else []
        by_path[path] = side_file._replace(ranges=earlier + side_file.ranges)
    # Names are compared without case, as macOS and Windows do.
    folded: dict[str, Path] = {}
    for path, side_file in by_path.items():
        if str(path).casefold() == str(folder / model.name).casefold():
            raise ConvertError(
                f"the model's external data is called {quote(path.name)}. Name another output."
            )
        if (other := folded.setdefault(str(path).casefold(), path)) != path:
            raise UnsupportedModelError(
                f"the side files {quote(by_path[other].location)} and {quote(side_file.location)} "
                "differ only by case, and are one file on macOS and Windows. Get the model with "
                "its data inlined from `ort_convert.load`."
            )
    for path, side_file in by_path.items():
        if not os.path.lexists(path):
            staging.make_folder(path.parent)
            with staging.create(path, path.suffix) as file:
                file.truncate(side_file.size)
                for offset, data in with_progress(side_file.ranges, "restoring"):
                    file.seek(offset)
                    write_pieces(file, [data])
        elif not holds_ranges(path, side_file):
            raise ConvertError(
                f"{quote(side_file.location)} exists there with other contents, and the model "
                "needs that name for its external data. Restore into another folder."
            )


def holds_ranges(path: Path, side_file: StoredSideFile) -> bool:
    """Whether the file at `path` has this side file's weights already."""
    if not path.is_file():
        return False
    existing = SideFile(side_file.location, path)
    return all(
        offset + data.length <= existing.size
        and same_bytes(FileRange(existing, offset, data.length).chunks(), data.chunks())
        for offset, data in side_file.ranges
    )
