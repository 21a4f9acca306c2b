"""Tell that a file has changed, or is another, without reading it."""

import os
from pathlib import Path, PurePath


def stamp(path: Path) -> list[int] | None:
    """A file's size, modification time and change time. None if there is no such file."""
    found = identity(path)
    return found and found[:3]


def identity(path: Path) -> list[int] | None:
    """A file's stamp, device and inode. Files that were unpacked together may share a stamp."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_dev, status.st_ino]


def is_settled(path: Path, name: PurePath, since: int) -> bool:
    """Whether the file, and each link and folder in its `name`, was last changed before then."""
    steps = [path, *path.parents][: len(name.parts)]
    try:
        return all(status.st_ctime_ns < since for status in (path.stat(), *map(os.lstat, steps)))
    except OSError:
        return False
