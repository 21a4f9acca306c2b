"""What -o means: a file, or a folder if one exists there or the path ends in a slash."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def names_folder(output: str) -> bool:
    return os.path.isdir(output) or output.endswith(("/", os.sep))


@contextmanager
def destination(output: str, name: str) -> Iterator[Path]:
    """The output file, called `name` in a folder. A new folder is removed if the command fails."""
    from ort_convert.formats.storage.atomic import staged

    with staged() as staging:
        if names_folder(output):
            staging.make_folder(Path(output))
        yield Path(output, name) if names_folder(output) else Path(output)
