"""Write what each output was made from, in Make's format."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ort_convert.errors import ConvertError, quote
from ort_convert.results import Report
from ort_convert.storage.atomic import also_an_input, check_distinct, staged
from ort_convert.verbs.jobs import Job

# Make gives these a meaning that no escape takes away in every version of it.
UNSPEAKABLE = re.compile(r"[\x00-\x1f\\;=|%]|^~|[)&]$")


def check_depfile(path: Path, jobs: Sequence[Job], library: str | None) -> None:
    """Refuse ahead of the work: Make would take an output without its depfile for current."""
    from ort_convert.verbs.configs import model_files

    for source, destination in jobs:
        files = [source, destination, *map(Path, filter(None, [library]))]
        with suppress(ConvertError, OSError):  # Such a model fails when its turn comes.
            files += model_files(source)
        for file in files:
            escaped(str(file))
        if os.path.realpath(path) in map(os.path.realpath, files):
            raise also_an_input(path)


def write_depfile(path: Path, reports: Sequence[Report], library: str | None) -> None:
    lines, inputs = [], []
    for report in reports:
        read = [str(report.source), *report.side_files, *filter(None, [library])]
        lines.append(f"{escaped(report.destination)}: {' '.join(map(escaped, read))}")
        # A rule of its own keeps Make going once the model no longer has that file.
        lines += [f"{escaped(side_file)}:" for side_file in report.side_files]
        inputs += [report.destination, *read]
    check_distinct(path, map(Path, inputs))
    with staged() as staging:
        staging.make_folder(path.parent)
        staging.write(path, [os.fsencode("".join(f"{line}\n" for line in lines))])


def escaped(name: str) -> str:
    text = Path(name).as_posix()
    if found := UNSPEAKABLE.search(text):
        raise ConvertError(
            f"a depfile cannot hold the {quote(found[0])} in {quote(name)}. Rename it, or leave "
            "out --depfile."
        )
    drive, rest = os.path.splitdrive(text)
    return drive + re.sub(r"[ #:]", r"\\\g<0>", rest).replace("$", "$$")
