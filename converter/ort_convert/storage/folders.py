"""Find the models in a folder."""

from pathlib import Path

from ort_convert.errors import ConvertError


def has_model_name(path: Path, suffixes: tuple[str, ...]) -> bool:
    """The official tool's `*.optimized.onnx` are for viewing, and macOS keeps notes in `._*`."""
    name = path.name.lower()
    is_other = name.endswith(".optimized.onnx") or name.startswith("._")
    return path.suffix.lower() in suffixes and not is_other


def find_models(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """At every depth, sorted."""
    found = sorted(
        path for path in folder.rglob("*") if has_model_name(path, suffixes) and not path.is_dir()
    )
    if not found:
        raise ConvertError(
            f"the folder holds no {' or '.join(suffixes)} file. Check the path.", str(folder)
        )
    return found
