"""Write what each output was made from, so that Make, Ninja and CMake all read it alike.

They share no way to escape a name. So an input whose path is not plain is listed through a link
with a plain name, which all of them follow.
"""

import errno
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ort_convert.api.batch.jobs import Job
from ort_convert.cli.destinations import names_folder
from ort_convert.errors import ConvertError, quote
from ort_convert.formats.storage import atomic
from ort_convert.formats.storage.links import real
from ort_convert.results import Report

LINKS = ".ort-convert-links"
CAN_LINK = os.name != "nt"  # On Windows, making a link takes a privilege.
# Odd characters, what Make takes for a home folder, a library or a special target, outer spaces.
NOT_PLAIN = re.compile(r"[^\w +,./@~\x80-\U0010ffff-]|^[~-]|^\.[^/]*$|^ | $")
# Make gives these a meaning that no escape takes away in every version of it.
UNESCAPABLE = re.compile(r"[\x00-\x1f\\;=|%]|^~|[)&]$")


class Depfile:
    def __init__(self, path: str, samples: str | None, *shared: str | None) -> None:
        if names_folder(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self._path = Path(path)
        self._shared = list(map(Path, filter(None, shared)))  # What all outputs depend on.
        self._samples: list[Path] = []
        if samples:
            from ort_convert.running.samples import sample_paths

            self._samples = sample_paths(samples)
        self._folder_of_links = _plain_route(self._path.parent / LINKS)
        self._links: dict[Path, Path] = {}  # Each link's target.

    def check(
        self, jobs: Sequence[Job], known: Mapping[Job, Report], others: Iterable[Path]
    ) -> None:
        """Refuse ahead of the work: Make would take an output without its depfile for current."""
        inputs = [*self._shared, *filter(Path.is_file, self._samples)]
        for job in jobs:
            inputs += (
                [job[0], *map(Path, known[job].side_files)] if job in known else _files_read(job[0])
            )
            escaped(job[1])
        own = real(self._path)
        for file in map(real, [*inputs, *(destination for _, destination in jobs), *others]):
            if file.is_relative_to(own) or own.is_relative_to(file):
                raise atomic.also_an_input(self._path)
        for file in inputs:
            self._listed(file)
        atomic.check_writable(self._path)
        atomic.check_replaceable(self._path, ".d")
        if self._links:
            atomic.check_writable(next(iter(self._links)), as_link=True)

    def write(self, reports: Sequence[Report]) -> None:
        lines = []
        for report in reports:
            destination = Path(report.destination)
            if not report.error:
                source = Path(str(report.source))
                side_files = [*map(Path, report.side_files), *self._samples]
                listed = list(map(self._listed, [source, *side_files, *self._shared]))
                optional = listed[1 : 1 + len(side_files)]
            elif os.path.exists(destination):  # A missing input keeps the stale output due.
                listed = optional = [escaped(self._folder_of_links / "failed")]
            else:
                continue
            lines.append(f"{escaped(destination)}: {' '.join(listed)}")
            # A rule of its own keeps Make going once the model no longer has that file.
            lines += [f"{name}:" for name in optional]
        with atomic.staged() as staging:
            for link, target in self._links.items():
                staging.make_folder(link.parent)
                staging.link(link, target)
            staging.make_folder(self._path.parent)
            staging.write(self._path, ".d", [os.fsencode(f"{line}\n") for line in lines])

    def _listed(self, file: Path) -> str:
        if not CAN_LINK or _is_plain(file):
            return escaped(file)
        # The link is relative if the path is, so that a copy of the tree reads its own files.
        target = Path(os.path.relpath(os.curdir, real(self._folder_of_links)), file)
        link = self._folder_of_links / hashlib.sha256(os.fsencode(target)).hexdigest()[:16]
        self._links[link] = target
        return escaped(link)


def _files_read(source: Path) -> list[Path]:
    from ort_convert.api.configs import model_files

    with suppress(ConvertError, OSError):  # Such a model fails when its turn comes.
        return [source, *model_files(source)]
    return [source]


def _is_plain(path: Path) -> bool:
    """Ninja and CMake cut `link/..` out of a path, which then leads elsewhere."""
    is_direct = os.pardir not in path.parts or real(Path(os.path.normpath(path))) == real(path)
    return is_direct and not NOT_PLAIN.search(path.as_posix())


def _plain_route(folder: Path) -> Path:
    is_kept = not CAN_LINK or _is_plain(folder / "link")
    return folder if is_kept else Path(os.path.relpath(real(folder)))


def escaped(path: Path) -> str:
    """The path as Make reads it. Ninja and CMake know only some of these escapes."""
    text = path.as_posix()
    if found := UNESCAPABLE.search(text):
        raise ConvertError(
            f"a depfile cannot hold the {quote(found[0])} in {quote(str(path))}. Rename it, or "
            "leave out --depfile."
        )
    drive, rest = os.path.splitdrive(text)
    return drive + re.sub(r"[ #:]", r"\\\g<0>", rest).replace("$", "$$")
