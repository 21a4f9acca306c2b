"""A folder of the user's inputs: `.npz` files, or ONNX's `test_data_set_*` folders."""

import re
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from ort_convert.errors import ConvertError, one_line
from ort_convert.graph.model import Graph
from ort_convert.graph.value_types import SequenceType
from ort_convert.verifying.feeds import missing_inputs
from ort_convert.verifying.given import read_given


def find_samples(folder: Path) -> list[Path]:
    """In the order of the numbers in their names."""
    if any(folder.glob("input_*.pb")):
        return [folder]
    files = (path for path in folder.glob("*.npz") if not path.name.startswith("._"))
    return sorted([*files, *filter(Path.is_dir, folder.glob("test_data_set_*"))], key=_by_number)


def _by_number(path: Path) -> list[str]:
    return [part.zfill(20) for part in re.split("([0-9]+)", path.name)]


def read_sample(path: Path, graph: Graph) -> dict[str, Any]:
    """A tensor of a test set goes by its name, or else by its place."""
    if not path.is_dir():
        values = read_given(path)
    else:
        values, names = {}, missing_inputs(graph, {})
        for place, file in enumerate(sorted(path.glob("input_*.pb"), key=_by_number)):
            by_place = names[place] if place < len(names) else file.stem
            name, value = _read_proto(file, isinstance(graph.types.get(by_place), SequenceType))
            values[name if name in graph.inputs else by_place] = value
    if not values:
        raise ConvertError("the sample holds no arrays. Remove it, or save it again.", str(path))
    return values


def _read_proto(file: Path, is_sequence: bool) -> tuple[str, Any]:
    try:
        if is_sequence:
            sequence = onnx.SequenceProto.FromString(file.read_bytes())
            return sequence.name, onnx.numpy_helper.to_list(sequence)
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(file.parent))
    except (DecodeError, KeyError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        cause = f"not an ONNX tensor: {one_line(error)}. Save it again."
        raise ConvertError(cause, str(file)) from None
