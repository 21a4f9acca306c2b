"""Find the models in a folder."""

from pathlib import Path

from ort_convert.errors import ConvertError


def find_models(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """At every depth, sorted. The official tool's `*.optimized.onnx` are only for viewing."""
    found = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and not path.name.lower().endswith(".optimized.onnx")
        and not path.is_dir()
    )
    if not found:
        raise ConvertError(
            f"the folder holds no {' or '.join(suffixes)} file. Check the path.", str(folder)
        )
    return found
