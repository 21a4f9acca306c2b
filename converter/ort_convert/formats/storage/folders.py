"""Find the models in a folder."""

import os
from pathlib import Path

from ort_convert.errors import ConvertError


def has_model_name(path: Path, suffixes: tuple[str, ...]) -> bool:
    """False also for the official tool's `*.optimized.onnx`, and for macOS's `._*` notes."""
    name = path.name.lower()
    is_other = name.endswith(".optimized.onnx") or name.startswith("._")
    return path.suffix.lower() in suffixes and not is_other


def find_models(folder: Path, suffixes: tuple[str, ...], may_be_empty: bool = False) -> list[Path]:
    """The models at every depth, sorted. An unreadable folder is listed too, to fail later."""
    unreadable: list[OSError] = []
    walk = os.walk(folder, onerror=unreadable.append)
    files = [Path(parent, name) for parent, _, names in walk for name in names]
    found = [path for path in files if has_model_name(path, suffixes)]
    found = sorted(found + [Path(error.filename) for error in unreadable])
    if not (found or may_be_empty):
        raise ConvertError(
            f"the folder holds no {' or '.join(suffixes)} file. Check the path.", str(folder)
        )
    return found
