"""Where a model's side files lie if the model is a link: beside the link, or beside its target."""

import os
from contextlib import suppress
from pathlib import Path, PurePath


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def side_path(model: Path, name: PurePath) -> Path:
    """The path of a side file. Its own links stay, so that a build notices when one changes."""
    beside = model.parent / name
    return beside if os.path.isfile(beside) else _folder_of_target(model) / name


def side_name(model: Path, path: Path) -> PurePath:
    """The reverse of `side_path`."""
    folders = (_folder_of_target(model), model.parent)
    names = (path.relative_to(folder) for folder in folders if path.is_relative_to(folder))
    return next((name for name in names if side_path(model, name) == path), path)


def _folder_of_target(model: Path) -> Path:
    folder = real(model).parent
    return folder if model.is_absolute() else Path(relative(folder, Path()))


def relative(path: Path, start: Path) -> str:
    """On Windows, a path on another drive has no relative form, and stays as it is."""
    with suppress(ValueError):
        return os.path.relpath(path, start)
    return str(path)
