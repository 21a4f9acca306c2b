"""Models with inputs to run them on, and the installed runtime as their judge."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from ort_convert import ConvertError
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.streams.source import open_source
from ort_convert.running import measures
from ort_convert.running.dataflow import RANDOM_OPERATORS
from ort_convert.running.made_up import completed
from ort_convert.running.session import Session

Outputs = list[Any]


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict[str, Any]


def operator_cases() -> list[Case]:
    """onnx's own, which code in its wheel generates: one small model each."""
    with warnings.catch_warnings(action="ignore"):  # The reference outputs overflow on purpose.
        tests = collect_testcases("")
    cases = []
    for test in tests:
        assert test.model and test.data_sets
        names = [value.name for value in test.model.graph.input]
        feeds = dict(zip(names, map(_as_feed, test.data_sets[0][0]), strict=False))
        cases.append(Case(test.name, test.model, feeds))
    return sorted(cases, key=lambda case: case.name)


def _as_feed(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def folder_cases(folders: list[Path]) -> list[Case]:
    """The models that can be read, with made-up inputs."""
    cases = []
    for path in sorted(path for folder in folders for path in folder.rglob("*.onnx")):
        with suppress(ConvertError, onnx.checker.ValidationError), open_source(path) as source:
            feeds = completed(read_onnx(source).model.graph, {})
            cases.append(Case(str(path), onnx.load(path), feeds))
    return cases


def load_error(model: bytes, save_to: Path | None = None) -> str:
    """Empty if the runtime loads the model."""
    try:
        Session(model, save_to=save_to)
    except ConvertError as error:
        return str(error)
    return ""


def outputs_of(session: Session, feeds: dict[str, Any]) -> Outputs:
    """The outputs by position. A model may list one twice."""
    found = session.run(feeds)
    return [found[output.name] for output in session.native.get_outputs()]


def run(model: bytes, feeds: dict[str, Any]) -> Outputs | None:
    with suppress(ConvertError):
        return outputs_of(Session(model), feeds)
    return None


def computes_alike(case: Case, expected: Outputs | None, actual: Outputs | None) -> bool:
    """Within the least that `verify --run` allows, or for float16, a hundredth."""
    if expected is None or actual is None:
        return False
    text = case.model.SerializeToString()
    is_random = any(name.encode() in text for name in (*RANDOM_OPERATORS, "Dropout"))
    pairs = zip(measures.flatten(expected), measures.flatten(actual), strict=True)
    return measures.same_shapes(expected, actual) and (
        is_random or all(measures.largest_difference(a, b) <= _limit(a) for a, b in pairs)
    )


def _limit(array: Any) -> float:
    return measures.rounding_limit(array, 1e-2 if array.itemsize <= 2 else measures.TOLERANCE)
