"""Read the user's inputs, and give each array the type and the batch axis that the model takes."""

import os
import pickle
import re
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.lib.npyio import NpzFile

from ort_convert.errors import ConvertError, listed, naming, one_line, quote
from ort_convert.formats.onnx.arrays import Array, dtype_of
from ort_convert.graph.elements import BFLOAT16, STRING
from ort_convert.graph.model import Graph
from ort_convert.graph.streams.source import StrPath
from ort_convert.graph.value_types import Dimension, SequenceType, TensorType, describe_type
from ort_convert.running.made_up import missing_inputs
from ort_convert.running.session import Values

GivenInputs = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]] | None
NOT_ARRAYS = (
    "not an .npz file of plain arrays. Save them with numpy.savez, under the inputs' names."
)
UNNAMED = "arr_0"  # numpy.savez gives this name to an array that has no keyword.


class Sample(NamedTuple):
    label: str
    place: StrPath  # What an error calls the sample.
    read: Callable[[], Values]


class Samples:
    """A mapping or an `.npz` file is one sample. A folder or an iterable of mappings has many.

    Each sample in `all` is read when it is asked for, as often as needed, and none stays in memory.
    """

    def __init__(self, given: GivenInputs, graph: Graph) -> None:
        self.notes: dict[str, None] = {}  # What was changed or left out, each said once.
        self._types = {name: graph.types.get(name) for name in graph.inputs}
        self._needed = missing_inputs(graph, {})
        self.path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        self.is_single = True
        if isinstance(given, Mapping | None):
            self.all = [Sample("given", "", partial(self._fitted, given or {}))]
        elif not isinstance(given, str | os.PathLike):
            self.all, self.is_single = list(self._copied(given)), False
        elif os.path.isdir(given):
            self.all, self.is_single = list(self._found(Path(given))), False
        else:
            self.all = [Sample("given", given, partial(self._read, Path(given)))]

    def _copied(self, samples: Iterable[Mapping[str, Any]]) -> Iterator[Sample]:
        """A generator ends after one pass, and a data loader shuffles, so a file keeps a copy."""
        file = TemporaryFile()  # noqa: SIM115

        def read(offset: int) -> Values:
            file.seek(offset)
            return dict(pickle.load(file))

        weakref.finalize(read, file.close)
        for number, sample in enumerate(samples):
            label, offset = f"sample {number}", file.tell()
            with naming(label):
                if not isinstance(sample, Mapping) or not sample:
                    raise ConvertError("give a mapping from the inputs' names to arrays.")
                pickle.dump(self._fitted(sample), file)
            yield Sample(label, label, partial(read, offset))

    def _found(self, root: Path) -> Iterator[Sample]:
        others = []
        for path in _contents(root, set()):
            label = path.name if path == root else path.relative_to(root).as_posix()
            is_sample = path.is_dir() or path.suffix.lower() == ".npz"
            if is_sample and not path.name.startswith("._"):  # macOS keeps attributes in those.
                yield Sample(label, path, partial(self._read, path))
            elif not path.name.startswith("."):
                others.append(label)
        if others:
            self.notes[f"These files are no samples, and were not read: {listed(others)}."] = None

    def _read(self, path: Path) -> Values:
        with naming(path):
            values = self._read_test_set(path) if path.is_dir() else self._read_npz(path)
            if not values and not self.is_single:
                raise ConvertError("the sample holds no arrays. Remove it, or save it again.")
            return self._fitted(values)

    def _read_npz(self, path: Path) -> Values:
        try:
            with open(path, "rb") as file, NpzFile(file) as archive:
                arrays = {name: archive[key] for name, key in self._keys(archive).items()}
        except (BadZipFile, zlib.error, ValueError, EOFError):
            raise ConvertError(NOT_ARRAYS) from None
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ConvertError(NOT_ARRAYS)
        return arrays

    def _read_test_set(self, folder: Path) -> Values:
        """A tensor is for the input of its name, or else for the input at its position."""
        values = {}
        for place, file in enumerate(sorted(folder.glob("input_*.pb"), key=_by_number)):
            by_place = self._needed[place] if place < len(self._needed) else file.stem
            name, value = _read_proto(file, isinstance(self._types.get(by_place), SequenceType))
            values[name if name in self._types else by_place] = value
        return values

    def _keys(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Each input's key. A spare key is a label or the like, or a slip if an input has none."""
        keys = {key: key for key in values if key in self._types}
        if len(self._needed) == 1 and UNNAMED in values and "arr_1" not in values:
            keys.setdefault(self._needed[0], UNNAMED)
        if spare := listed(str(key) for key in values if key not in keys.values()):
            if lacking := listed(name for name in self._needed if name not in keys):
                raise ConvertError(
                    f"the model has no input {spare}, and nothing is given for {lacking}. "
                    "Use the inputs' names."
                )
            self.notes[f"The model has no input {spare}, so that was left out."] = None
        return keys

    def _fitted(self, values: Mapping[str, Any]) -> Values:
        keys = self._keys(values)
        return {name: self._fit(name, values[keys[name]], self._types[name]) for name in keys}

    def _fit(self, name: str, value: Any, kind: object) -> Any:
        """A value as the runtime takes it for an input of that type."""
        if isinstance(kind, SequenceType) and isinstance(value, list):
            # The runtime does not hold the items of a sequence to their declared shape.
            item = kind.item._replace(shape=None) if isinstance(kind.item, TensorType) else None
            return [self._fit(name, each, item or kind.item) for each in value]
        is_array = isinstance(value, np.ndarray | np.generic | list | tuple | int | float | str)
        if not (is_array and isinstance(kind, TensorType) and kind.element in range(1, BFLOAT16)):
            return value
        name = quote(name)
        try:
            given = np.asarray(value)
            array = _with_batch(_as_element(given, kind.element), kind.shape)
        except ValueError as error:
            raise ConvertError(f"input {name} is {describe_type(kind)}, but {error}.") from None
        if given.dtype.name != array.dtype.name:
            self.notes[f"Input {name} was converted from {given.dtype} to {array.dtype}."] = None
        if given.ndim != array.ndim:
            self.notes[f"Input {name} was given its batch axis."] = None
        return array


def sample_paths(given: StrPath) -> list[Path]:
    """The files that the samples are read from, and the folders in which new ones would show."""
    folders: set[Path] = set()
    found = list(_contents(Path(given), folders)) if os.path.isdir(given) else [Path(given)]
    files = [path for path in found if path.suffix.lower() == ".npz"]
    files += [file for path in found for file in sorted(path.glob("input_*.pb"))]
    return [*files, *sorted(folders)]


def _contents(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """All files at any depth, in the order of their numbers. An ONNX test set counts as a file."""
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


def _as_element(array: Array, element: int) -> Array:
    """Floats may be rounded. Other conversions must keep each value."""
    wanted = dtype_of(element)
    if (array.dtype.kind in "OUS") != (element == STRING):
        raise ValueError(f"the array holds {'numbers' if element == STRING else 'no numbers'}")
    if element == STRING or array.dtype == wanted:
        return array
    if array.dtype.kind not in "fiub":
        raise ValueError(f"the array has the type {array.dtype}")
    if array.dtype == np.uint8 and wanted.kind == "f" and array.max(initial=0) > 1:
        raise ValueError("the array is uint8, as raw pixels are. Scale them as your app does")
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)  # This also settles the byte order.
    if array.dtype.kind == wanted.kind == "f":
        is_lost = np.isfinite(array) != np.isfinite(converted)
    else:
        is_lost = (converted != array) | (converted.astype(array.dtype) != array)
    if is_lost.any():
        raise ValueError(f"the array of {array.dtype} holds {array[is_lost].flat[0]}")
    return converted


def _with_batch(array: Array, dims: Sequence[Dimension] | None) -> Array:
    if not dims:  # The runtime takes any shape for a scalar.
        return array
    shape = list(array.shape)
    if len(shape) == len(dims) - 1:
        named = (axis for axis, dim in enumerate(dims) if "batch" in str(dim).lower())
        shape.insert(next(named, 0), 1)
    pairs = zip(dims, shape, strict=False)
    if len(shape) != len(dims) or any(isinstance(dim, int) and dim != size for dim, size in pairs):
        raise ValueError(f"the array has the shape {list(array.shape)}")
    return array.reshape(shape)
