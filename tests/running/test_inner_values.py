"""A draft and a wired model run from memory, and are measured as `verify` measures a file."""

import numpy as np
import pytest

import ort_convert
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.streams.source import Source
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import drafted, lower
from ort_convert.running.accuracy import Accuracy
from ort_convert.running.inner_values import InnerValues
from ort_convert.running.measures import masks_in
from ort_convert.running.session import Session
from tests.support import RELEASE, floats, model, save

W = floats(128, 128)
LAYER = model("g (float[N, 128] x) => (float[N, 128] y) { h = MatMul(x, w) y = Relu(h) }", w=W)
SAMPLES = [{"x": floats(rows, 128) * rows} for rows in (1, 2, 3)]


def staged(stage, **options):
    checked = Options.of({"runtime_version": RELEASE, **options})
    source = read_onnx(Source.of_bytes(LAYER.SerializeToString())).model
    return stage(source, checked.target(), checked).model


@pytest.mark.parametrize("stage", [drafted, lower])
def test_inner_values_are_read_and_replaced(stage):
    inner = InnerValues(staged(stage, optimize=None))
    for feeds in SAMPLES:
        found = inner.run(feeds, ["h"])
        np.testing.assert_allclose(found["h"], feeds["x"] @ W, atol=1e-3)
        np.testing.assert_equal(found["y"], np.maximum(found["h"], 0))
    np.testing.assert_equal(inner.run(SAMPLES[0], [], fed={"h": -W})["y"], np.maximum(-W, 0))
    assert inner.graph.outputs == ["y"]


def test_the_error_of_a_model_in_memory_is_that_which_verify_reports():
    source = staged(drafted)
    exact, rounded = Session(source), Session(staged(lower, weights="int8"))
    accuracy = Accuracy(source.graph, ["y"])
    for feeds in SAMPLES:
        accuracy.add("", exact.run(feeds), rounded.run(feeds))
    result = ort_convert.verify(
        save(LAYER), inputs=SAMPLES, weights="int8", runtime_version=RELEASE
    )
    assert accuracy.error == result.outputs[0].relative_error > 0


@pytest.mark.parametrize(
    ("values", "masks"),
    [
        ([1, -1e4, -np.inf], [0, 1, 1]),
        ([5000, -1e4, -1e9], [0, 0, 1]),  # -10000 is no mask beside values of its own size.
        ([-1e4, -1e4], [0, 0]),  # An offset of all elements is no mask either.
    ],
)
def test_what_counts_as_a_mask(values, masks):
    assert masks_in(np.float64(values)).tolist() == masks
