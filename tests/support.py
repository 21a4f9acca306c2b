"""Small models, and the runtime as the reference."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import ort_convert
from ort_convert.ort_format.models import build_file
from ort_convert.storage.ort_file import read_ort
from ort_convert.streams.payloads import joined
from ort_convert.streams.source import Source

ROOT = Path(__file__).resolve().parents[1]


def model(text, opset=17, ir=8, **weights):
    """A model from ONNX's text form, with arrays as its initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1'
    result = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> {text}")
    for name, array in weights.items():
        result.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return result


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def linear():
    text = "g (float[N, 16] x) => (float[N, 16] y) { [mm] h = MatMul(x, w) [act] y = Relu(h) }"
    return model(text, w=floats(16, 16))


def branching():
    return model(
        """g (bool c, float[2] x) => (float[2] y) {
            [double] d = Add(x, x)
            [choose] y = If(c) <
                then_branch = yes () => (float[2] a) { [leak] a = LeakyRelu(d) },
                else_branch = no () => (float[2] b) { b = Neg(x) }
            >
        }"""
    )


def save(proto, path="model.onnx", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, str(path), **options)
    return Path(path)


def session(source, save_to=None, optimize=False, library=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath = str(save_to)
    if library:
        options.register_custom_ops_library(library)
    if isinstance(source, onnx.ModelProto):
        source = source.SerializeToString()
    return onnxruntime.InferenceSession(source, options, disabled_optimizers=["NchwcTransformer"])


def run(source, /, **feeds):
    return session(source).run(None, {name: np.asarray(value) for name, value in feeds.items()})


def written_by_runtime(proto, optimize=False):
    session(proto, "theirs.ort", optimize)
    return Path("theirs.ort").read_bytes()


def tables(data):
    return read_ort(Source.of_bytes(data)).model


def rebuilt(stored):
    """The bytes of a model read with `tables`, as it is now, wired or not."""
    file = build_file(stored)
    return joined([file.tables, *file.weights])


def op_types(graph):
    return [node.operation.op_type for node in graph.nodes]


def assert_converts(proto, /, **feeds):
    """The file is sound, computes exactly what its source does, and restores. Return its tables."""
    data = ort_convert.dumps(proto)
    assert ort_convert.validate(data).problems == ()
    np.testing.assert_equal(run(data, **feeds), run(proto, **feeds))
    assert ort_convert.loads(data).SerializeToString() == proto.SerializeToString()
    return tables(data)


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
