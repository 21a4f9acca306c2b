"""Which model goes where. This imports little, so that an update with no work is quick."""

import os
from collections.abc import Iterable
from pathlib import Path

from ort_convert.errors import ConvertError, quote
from ort_convert.formats.storage.atomic import also_an_input
from ort_convert.formats.storage.folders import find_models
from ort_convert.graph.streams.source import StrPath

Job = tuple[Path, Path]  # A source and its destination.


def plan_jobs(
    sources: Iterable[StrPath],
    output_dir: StrPath | None,
    suffix: str = ".ort",
    may_be_empty: bool = False,
) -> list[Job]:
    planned: dict[str, Job] = {}
    for given in map(Path, sources):
        root = given if given.is_dir() else given.parent
        files = find_models(given, (".onnx",), may_be_empty) if given.is_dir() else [given]
        for file in files:
            folder = root if output_dir is None else Path(output_dir)
            destination = (folder / file.relative_to(root)).with_suffix(suffix)
            # Names are compared without case, as macOS and Windows do.
            key = os.path.join(os.path.realpath(destination.parent), destination.name).casefold()
            earlier, _ = planned.setdefault(key, (file, destination))
            if os.path.abspath(earlier) != os.path.abspath(file):
                raise ConvertError(
                    f"{quote(str(earlier))} and {quote(str(file))} would both be written to "
                    f"{quote(str(destination))}. Rename one, or convert them apart."
                )
    read = {os.path.realpath(file): file for file, _ in planned.values()}
    for file, destination in planned.values():
        if read.get(os.path.realpath(destination), file) != file:
            raise also_an_input(destination)
    return list(planned.values())
