"""Small models, and the runtime as the reference."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import ort_convert
from ort_convert.formats.onnx import fields
from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.formats.ort.models import build_file
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.graph.elements import BFLOAT16, ELEMENTS
from ort_convert.graph.streams.payloads import joined
from ort_convert.graph.streams.source import Source
from ort_convert.passes.lowering.devices import GUARD
from ort_convert.running.session import installed_release
from ort_convert.target.operators.catalogue import releases_with_opset
from ort_convert.target.operators.releases import RELEASES
from tests.parsing import parse_model

ROOT = Path(__file__).resolve().parents[1]
RELEASE = installed_release()  # A file that a test runs is converted for it.
NEWEST = {"runtime_version": RELEASES[-1]}  # With this named, every rule may fire.


def _numbers(version):
    return [int(part) for part in version.split(".")[:2]]


def has(**lowest):
    """Whether at least these versions are installed: `has(onnx="1.18", onnxruntime="1.21")`."""
    installed = {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
    return all(_numbers(installed[name]) >= _numbers(lowest[name]) for name in lowest)


def needs(what, **lowest):
    """Skip the test on older versions than `lowest`, which lack `what`."""
    if not has(**lowest):
        versions = " and ".join(f"{name} {version}" for name, version in lowest.items())
        pytest.skip(f"needs {versions} for {what}")


def needs_opset(opset):
    """To convert a model, and to run it."""
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"needs a newer onnx for opset {opset}")
    needs(f"opset {opset}", onnxruntime=releases_with_opset("", opset).oldest)


def runnable(proto, data, **options):
    """`data` as it would be converted for the installed runtime, which may be an old one."""
    if release := options.get("runtime_version"):
        needs("a file of that release", onnxruntime=release)
    if release or RELEASE in (None, RELEASES[-1]):
        return data
    return ort_convert.dumps(proto, runtime_version=RELEASE, **options)


def posix(what):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"needs {what}, as POSIX has")


def model(text, opset=17, ir=8, **weights):
    """A model from ONNX's text form, with arrays as its initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1'
    result = parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> {text}")
    for name, array in weights.items():
        result.graph.initializer.append(tensor(np.asarray(array), name))
    return result


def tensor(array, name):
    """`numpy_helper.from_array`, which in onnx 1.17 does not take the types of ml_dtypes."""
    element = next((n for n in ELEMENTS if n >= BFLOAT16 and dtype_of(n) == array.dtype), None)
    if element is None or has(onnx="1.19"):
        return numpy_helper.from_array(array, name)
    octets = np.unpackbits(np.frombuffer(array.tobytes(), np.uint8), bitorder="little")
    bits = octets.reshape(-1, 8 * array.itemsize)[:, : ELEMENTS[element].bits]
    data = np.packbits(bits, bitorder="little").tobytes()
    return onnx.TensorProto(name=name, data_type=element, dims=array.shape, raw_data=data)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def linear():
    text = "g (float[N, 16] x) => (float[N, 16] y) { [mm] h = MatMul(x, w) [act] y = Relu(h) }"
    return model(text, w=floats(16, 16))


def conv():
    text = """g (float[1, 8, 6, 6] x) => (float[1, 16, 4, 4] y) {
        v = Neg(w) c = Conv(x, v) y = Relu(c) }"""
    return model(text, w=floats(16, 8, 3, 3))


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


def with_side_file(path, location):
    """Save `linear`, with its weights in that file."""
    proto = linear()
    (weights,) = proto.graph.initializer
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).with_name(location).write_bytes(weights.raw_data)
    onnx.external_data_helper.set_external_data(weights, location)
    weights.ClearField("raw_data")
    Path(path).write_bytes(proto.SerializeToString())
    return Path(path)


def session(source, save_to=None, optimize=False, library=None, **entries):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath = str(save_to)
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    if library:
        options.register_custom_ops_library(library)
    if isinstance(source, onnx.ModelProto):
        source = source.SerializeToString()
    return onnxruntime.InferenceSession(source, options, disabled_optimizers=["NchwcTransformer"])


def run(source, /, **feeds):
    return session(source).run(None, {name: np.asarray(value) for name, value in feeds.items()})


def written_by_runtime(proto, optimize=False, saves_fusions=False, is_arm=False):
    """As the official converter does it, in its style Runtime if it `saves_fusions`."""
    entries = {"session.qdqisint8allowed": str(int(is_arm))}
    if saves_fusions:
        entries["optimization.minimal_build_optimizations"] = "save"
    session(proto, "theirs.ort", optimize or saves_fusions, **entries)
    return Path("theirs.ort").read_bytes()


def tables(data):
    return read_ort(Source.of_bytes(data)).model


def rebuilt(stored):
    """The bytes of a model read with `tables`, as it is now, wired or not."""
    file = build_file(stored)
    return joined([file.tables, *file.weights])


def op_types(graph):
    """The guard against WebGPU, which computes nothing, is left out."""
    return [node.operation.op_type for node in graph.nodes if not node.name.startswith(GUARD)]


def assert_converts(proto, /, **feeds):
    """The file is sound, computes exactly what its source does, and restores. Return its tables."""
    data = ort_convert.dumps(proto, runtime_version=RELEASE, optimize=None)
    assert ort_convert.validate(data).problems == ()
    np.testing.assert_equal(run(data, **feeds), run(proto, **feeds))
    assert ort_convert.loads(data).SerializeToString() == proto.SerializeToString()
    return tables(data)


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def wire_field(number, value):
    """A protobuf field with this number, for bytes that protobuf itself would not write."""
    return fields.field(
        number << 3 | (fields.VARINT if type(value) is int else fields.DELIMITED), value
    )
