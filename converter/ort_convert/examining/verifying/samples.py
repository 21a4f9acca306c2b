"""Read the user's inputs: a mapping, an `.npz` file, or a folder of samples at any depth."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.lib.npyio import NpzFile

from ort_convert.errors import ConvertError, naming, one_line, quote
from ort_convert.examining.verifying.feeds import Feeds, missing_inputs
from ort_convert.examining.verifying.fitting import fitted
from ort_convert.examining.verifying.verdicts import listed
from ort_convert.graph.model import Graph
from ort_convert.graph.streams.source import StrPath
from ort_convert.graph.value_types import SequenceType

Given = Mapping[str, Any] | StrPath | None
NOT_ARRAYS = (
    "not an .npz file of plain arrays. Save them with numpy.savez, under the inputs' names."
)
UNNAMED = "arr_0"  # What numpy.savez calls an array that has no keyword.


class Samples:
    """Each is read when it is asked for, in the form that the model declares."""

    def __init__(self, inputs: Given, graph: Graph) -> None:
        self.inputs = inputs
        self.notes: dict[str, None] = {}  # What was changed or left out, each once.
        self._types = {name: graph.types.get(name) for name in graph.inputs}
        self._needed = missing_inputs(graph, {})
        self.is_stored = not isinstance(inputs, Mapping | None)
        self.is_folder = not isinstance(inputs, Mapping | None) and os.path.isdir(inputs)
        self.paths: dict[str, Path] = {}  # Of a folder's samples, by label.
        if self.is_folder:
            self._find(Path(str(inputs)))

    def first(self) -> Feeds:
        if isinstance(self.inputs, Mapping | None):
            return self._fitted(self.inputs or {})
        paths = self.paths.values() if self.is_folder else [Path(self.inputs)]
        return next(map(self.read, paths), {})

    def read(self, path: Path) -> Feeds:
        with naming(path):
            values = self._read_test_set(path) if path.is_dir() else self._read_npz(path)
            if self.is_folder and not values:
                raise ConvertError("the sample holds no arrays. Remove it, or save it again.")
            return values

    def _find(self, root: Path) -> None:
        samples, others = [], []
        for path in _contents(root, set()):
            is_sample = path.is_dir() or path.suffix.lower() == ".npz"
            if is_sample and not path.name.startswith("._"):  # macOS keeps attributes in those.
                samples.append(path)
            elif not path.name.startswith("."):
                others.append(quote(path.relative_to(root).as_posix()))
        self.paths = {
            path.name if path == root else path.relative_to(root).as_posix(): path
            for path in samples
        }
        if others:
            self.notes[f"These files are no samples, and were not read: {listed(others)}."] = None

    def _read_npz(self, path: Path) -> Feeds:
        try:
            with open(path, "rb") as file, NpzFile(file) as archive:
                arrays = {name: archive[key] for name, key in self._keys(archive).items()}
        except (BadZipFile, zlib.error, ValueError, EOFError):
            raise ConvertError(NOT_ARRAYS) from None
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ConvertError(NOT_ARRAYS)
        return self._fitted(arrays)

    def _read_test_set(self, folder: Path) -> Feeds:
        """A tensor goes by its name, or else by its place."""
        values = {}
        for place, file in enumerate(sorted(folder.glob("input_*.pb"), key=_by_number)):
            by_place = self._needed[place] if place < len(self._needed) else file.stem
            name, value = _read_proto(file, isinstance(self._types.get(by_place), SequenceType))
            values[name if name in self._types else by_place] = value
        return self._fitted(values)

    def _fitted(self, values: Mapping[str, Any]) -> Feeds:
        feeds = {}
        for name, key in self._keys(values).items():
            feeds[name], changes = fitted(name, values[key], self._types[name])
            self.notes |= dict.fromkeys(changes)
        return feeds

    def _keys(self, values: Mapping[str, Any]) -> dict[str, str]:
        """By input. Beside all inputs, another key is a label or the like, and else a slip."""
        keys = {key: key for key in values if key in self._types}
        if len(self._needed) == 1 and UNNAMED in values and "arr_1" not in values:
            keys.setdefault(self._needed[0], UNNAMED)
        if others := [quote(str(key)) for key in values if key not in keys.values()]:
            if lacking := [quote(name) for name in self._needed if name not in keys]:
                raise ConvertError(
                    f"the model has no input {listed(others)}, and nothing is given for "
                    f"{listed(lacking)}. Use the inputs' names."
                )
            self.notes[f"The model has no input {listed(others)}, so that was left out."] = None
        return keys


def _contents(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """All files, in the order of the numbers in their names. One of ONNX's test sets is one."""
    seen.add(folder.resolve())
    is_test_set = any(folder.glob("input_*.pb")) or folder.name.startswith("test_data_set_")
    if is_test_set:
        yield folder
    for path in sorted(folder.iterdir(), key=_by_number):
        if not path.is_dir():
            yield from [] if is_test_set and path.suffix == ".pb" else [path]
        elif path.resolve() not in seen:  # A link may lead back up.
            yield from _contents(path, seen)


def _by_number(path: Path) -> str:
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), path.name)


def _read_proto(file: Path, is_sequence: bool) -> tuple[str, Any]:
    try:
        if is_sequence:
            sequence = onnx.SequenceProto.FromString(file.read_bytes())
            return sequence.name, onnx.numpy_helper.to_list(sequence)
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(file.parent))
    except (DecodeError, KeyError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        cause = f"not an ONNX tensor: {one_line(error)}. Save it again."
        raise ConvertError(cause, file.name) from None
