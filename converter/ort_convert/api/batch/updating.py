"""A record of what `to-ort --update` has written into a folder, and from what."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ort_convert.api.batch.jobs import Job
from ort_convert.formats.storage.atomic import staged
from ort_convert.formats.storage.links import real, relative, side_name, side_path
from ort_convert.formats.storage.locks import locked
from ort_convert.formats.storage.stamps import identity, is_settled, stamp
from ort_convert.results import Report, StoredWeight

LEDGER = ".ort-convert.json"
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
# The ledger leaves out these fields of a report.
PATHS = ("source", "destination", "side_files")
REMARKS = ("warnings", "notes", "explanation", "provider", "calibration")
Entry = dict[str, Any]


class Ledger:
    """The record of one output folder, with paths relative to it. A damaged one reads as empty."""

    def __init__(self, folder: Path, settings: str) -> None:
        self.path = folder / LEDGER
        self._folder = real(folder)
        self._settings = settings  # The options and versions.
        self._began = time.time_ns()
        self._loaded = self._read()
        self._sources: dict[Path, list[int] | None] = {}  # Each one's identity before the work.
        self._changes: dict[str, Entry | None] = {}

    def unchanged(self, job: Job) -> Report | None:
        """The earlier report, if converting again would change nothing. Ask before converting."""
        source, destination = job
        self._sources[source] = identity(source)
        with suppress(*MALFORMED):
            entry = self._loaded[self._key(destination)]
            side_files = [side_path(source, Path(name)) for name in entry["side_files"]]
            is_current = entry["made_from"] == self._made_from(source, side_files)
            if is_current and entry["result"] == _digest(identity(destination), entry["report"]):
                report = Report(**entry["report"], source=str(source), destination=str(destination))
                weights = tuple(StoredWeight(**fields) for fields in entry["report"]["weights"])
                side_names = tuple(map(str, side_files))
                return replace(report, side_files=side_names, weights=weights, unchanged=True)
        return None

    def record(self, report: Report) -> None:
        source, destination = Path(str(report.source)), Path(report.destination)
        side_files = list(map(Path, report.side_files))
        names = [side_name(source, path) for path in side_files]
        made_from = self._made_from(source, side_files)
        # A side file that changed during the run may have been read before the change.
        is_sure = all(map(is_settled, side_files, names, [self._began] * len(names)))
        fields = {k: value for k, value in asdict(report).items() if k not in PATHS + REMARKS}
        self._changes[self._key(destination)] = {
            "source": relative(_as_named(source), self._folder),
            "side_files": list(map(str, names)),
            "made_from": made_from if is_sure and identity(source) == self._sources[source] else "",
            "output": stamp(destination),
            "report": fields,
            "result": _digest(identity(destination), fields),
        }

    def remove_orphans(self, folders: Sequence[Path]) -> Iterator[Path]:
        """Remove each output that is as we wrote it, and whose source has left these folders."""
        named, resolved = list(map(_as_named, folders)), list(map(real, folders))
        for name, entry in self._loaded.items():
            with suppress(*MALFORMED):
                source = Path(os.path.normpath(self._folder / entry["source"]))
                if name in self._changes or not _is_gone(source):
                    continue
                if not (_is_within(source, named) or _is_within(real(source), resolved)):
                    continue
                output = self.path.parent / name
                is_ours = _is_within(real(output), [self._folder]) and output.suffix == ".ort"
                self._changes[name] = None
                if is_ours and entry["output"] and stamp(output) == entry["output"]:
                    output.unlink(missing_ok=True)
                    yield output

    def save(self) -> None:
        """Put our changes into the record as it is now: another run may have added its own."""
        if not self._changes:
            return
        with locked(self._folder), staged() as staging:
            entries = self._read()
            for name, ours in self._changes.items():
                theirs = entries.pop(name, None)
                is_contested = theirs is not None and theirs != self._loaded.get(name)
                if kept := (self._merged(name, ours, theirs) if is_contested else ours):
                    entries[name] = kept
            staging.write(self._folder / LEDGER, ".json", [json.dumps(entries).encode()])

    def _merged(self, name: str, ours: Entry | None, theirs: Entry | None) -> Entry | None:
        """Two runs have written one output, and either may have stamped the other's file."""
        if not (ours and theirs):
            return theirs
        later = ours if ours["output"] == stamp(self._folder / name) else theirs
        return later if ours["made_from"] == theirs.get("made_from") else later | {"made_from": ""}

    def _read(self) -> dict[str, Entry]:
        with suppress(FileNotFoundError, *MALFORMED):
            entries = json.loads(self.path.read_bytes()).items()
            return {name: entry for name, entry in entries if isinstance(entry, dict)}
        return {}

    def _made_from(self, source: Path, side_files: list[Path]) -> str:
        inputs = list(map(identity, [source, *side_files]))
        return _digest(self._settings, relative(_as_named(source), self._folder), inputs)

    def _key(self, destination: Path) -> str:
        return relative(real(destination.parent) / destination.name, self._folder)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _as_named(path: Path) -> Path:
    """The absolute path with its links kept, so that a link to another folder counts as such."""
    plain = Path(os.path.abspath(path))
    return plain if real(plain) == real(path) else real(path.parent) / path.name


def _is_within(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _is_gone(path: Path) -> bool:
    """A file in a folder that cannot be read is not known to be gone."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
