"""A record of what `to-ort --update` has written into a folder, and from what."""

import json
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ort_convert.results import Report
from ort_convert.storage.atomic import staged
from ort_convert.verbs.jobs import Job

LEDGER = ".ort-convert.json"
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
Entry = dict[str, Any]


def stamp(path: Path) -> list[int] | None:
    """The change time tells a file that was replaced by one with the same size and date."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Ledger:
    """Its paths are relative to the folder. A ledger that cannot be read is an empty one."""

    def __init__(self, folder: Path, recipe: str) -> None:
        self._folder = Path(os.path.realpath(folder))
        self._recipe = recipe  # The options and versions.
        self._began = time.time_ns()
        self._entries: dict[str, Entry] = {}
        with suppress(FileNotFoundError, *MALFORMED):
            self._entries = dict(json.loads((folder / LEDGER).read_bytes()))
        self._loaded = dict(self._entries)

    def unchanged(self, job: Job) -> Report | None:
        """The earlier report, if converting again would change nothing."""
        source, destination = job
        with suppress(*MALFORMED):
            entry = self._entries[self._relative(destination)]
            inputs = {self._folder / name: seen for name, seen in entry["inputs"].items()}
            is_same = (entry["recipe"], entry["source"]) == (self._recipe, self._relative(source))
            is_same = is_same and all(stamp(path) == seen for path, seen in inputs.items())
            if is_same and stamp(destination) == entry["output"]:
                side_files = tuple(str(source.parent / name) for name in entry["side_files"])
                report = Report(**entry["report"], source=str(source), destination=str(destination))
                return replace(report, warnings=(), side_files=side_files, unchanged=True)
        return None

    def record(self, report: Report) -> None:
        paths = list(map(Path, (str(report.source), *report.side_files)))
        stamps = [stamp(path) for path in paths]
        # An input that changed during the run may have been read before the change.
        is_settled = all(seen and seen[-1] < self._began for seen in stamps)
        fields = asdict(report)
        for name in ("source", "destination", "side_files", "warnings"):
            del fields[name]
        self._entries[self._relative(Path(report.destination))] = {
            "source": self._relative(paths[0]),
            "recipe": self._recipe if is_settled else None,
            "inputs": dict(zip(map(self._relative, paths), stamps, strict=True)),
            "side_files": [str(path.relative_to(paths[0].parent)) for path in paths[1:]],
            "output": stamp(Path(report.destination)),
            "report": fields,
        }

    def remove_orphans(self, folders: Sequence[Path]) -> list[Path]:
        """Remove each output that is as we wrote it, and whose source has left these folders."""
        roots, removed = [Path(os.path.realpath(folder)) for folder in folders], []
        for name, entry in list(self._entries.items()):
            with suppress(*MALFORMED):
                source = Path(os.path.normpath(self._folder / entry["source"]))
                if not (_is_within(source, roots) and _is_gone(source)):
                    continue
                output = self._folder / name
                is_inside = _is_within(Path(os.path.realpath(output)), [self._folder])
                seen = stamp(output)
                if is_inside and output.suffix == ".ort" and seen and seen == entry["output"]:
                    output.unlink()
                    removed.append(output)
                del self._entries[name]
        return removed

    def save(self) -> None:
        if self._entries != self._loaded:
            with staged() as staging:
                staging.write(self._folder / LEDGER, [json.dumps(self._entries).encode()])

    def _relative(self, path: Path) -> str:
        absolute = os.path.join(os.path.realpath(path.parent), path.name)
        with suppress(ValueError):  # On Windows, a path on another drive has no relative form.
            return os.path.relpath(absolute, self._folder)
        return absolute


def _is_within(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _is_gone(path: Path) -> bool:
    """A folder that cannot be read does not count."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
