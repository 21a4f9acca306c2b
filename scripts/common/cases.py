"""Models with inputs to run them on, and the installed runtime as their judge."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

from ort_convert import ConvertError
from ort_convert.examining.verifying.feeds import make_feeds
from ort_convert.examining.verifying.running import flatten, forms, gap, least_allowance
from ort_convert.examining.verifying.steering import RANDOM_OPERATORS
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.streams.source import open_source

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
            feeds = make_feeds(read_onnx(source).model.graph, {}, {})
            cases.append(Case(str(path), onnx.load(path), feeds))
    return cases


def session(model: bytes, save_to: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(save_to or "")
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def load_error(model: bytes, save_to: Path | None = None) -> str:
    """Empty if the runtime loads the model."""
    try:
        session(model, save_to)
    except Exception as error:  # Its errors have no base class of their own.
        return str(error)
    return ""


def run(model: bytes, feeds: dict[str, Any]) -> Outputs | None:
    with suppress(Exception):
        return list(session(model).run(None, feeds))
    return None


def computes_alike(case: Case, expected: Outputs | None, actual: Outputs | None) -> bool:
    """Within the least that `verify --run` allows, or for float16, a hundredth."""
    if expected is None or actual is None:
        return False
    text = case.model.SerializeToString()
    is_random = any(name.encode() in text for name in (*RANDOM_OPERATORS, "Dropout"))
    left, right = flatten(expected), flatten(actual)
    return forms(left) == forms(right) and (
        is_random
        or all(
            gap([a], [b]) <= least_allowance([a], half_tolerance=1e-2)
            for a, b in zip(left, right, strict=True)
        )
    )
