"""Optimise a small model, and hold the file to its source in the real runtime."""

from collections import Counter
from typing import NamedTuple

import numpy as np

import ort_convert
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.streams.source import Source
from ort_convert.graph.walk import all_graphs
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import lower
from tests.support import NEWEST, op_types, run, runnable, tables


class Optimized(NamedTuple):
    fired: dict[str, int]
    operators: Counter[str]  # At any depth.
    data: bytes


def optimized(proto, /, *feeds, level="cpu", tolerance=1e-5, **options):
    """The file is sound, restores, and matches its source on each dictionary of inputs."""
    data = ort_convert.dumps(proto, optimize=level, **NEWEST | options)
    assert ort_convert.validate(data).problems == ()
    assert ort_convert.loads(data).SerializeToString() == proto.SerializeToString()
    here = runnable(proto, data, optimize=level, **options)
    if options.get("allow_unsupported"):  # From ONNX, the runtime inserts its own casts.
        here = ort_convert.loads(here, optimized=True)
    for feed in feeds:
        for actual, expected in zip(run(here, **feed), run(proto, **feed), strict=True):
            assert_close(actual, expected, tolerance)
    settings = Options.of({"optimize": level} | NEWEST | options)
    source = read_onnx(Source.of_bytes(proto.SerializeToString()))[0]
    fired = dict(lower(source, settings.target(), settings).optimizations)
    graphs = all_graphs(tables(data).graph)
    return Optimized(fired, Counter(x for g in graphs for x in op_types(g)), data)


def assert_close(actual, expected, tolerance):
    """Relative to the largest finite value. Other types than floats must be equal."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
