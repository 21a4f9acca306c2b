"""Build graphs in QDQ form, and hold their files to one step of the source."""

from collections import Counter
from math import prod

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import ort_convert
from ort_convert.graph.walk import all_graphs
from tests.support import NEWEST, op_types, run, runnable, tables

U8, S8 = np.uint8, np.int8


def element(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Net:
    """Real values stay near 1, and no two scales are alike, so that few results are ties."""

    def __init__(self, opset=17, sign=U8, seed=0, domain="", scale_shape=(), real=np.float32):
        self.opset, self.sign, self.domain, self.real = opset, sign, domain, real
        self.scale_shape = scale_shape
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []
        self.feeds, self.scales, self.steps, self.count = {}, {}, [], 0

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, value, dtype=None):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), self.name()))
        return self.constants[-1].name

    def ints(self, *values):
        return self.constant(values, np.int64)

    def feed(self, array, declared=None):
        name = self.name()
        self.feeds[name] = array
        shape = declared or array.shape
        self.inputs.append(helper.make_tensor_value_info(name, element(array.dtype), shape))
        return name

    def floats(self, *shape, declared=None):
        return self.feed(np.asarray(self.rng.standard_normal(shape), self.real), declared)

    def op(self, op_type, *inputs, count=1, **attributes):
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs[0] if count == 1 else outputs

    def parameters(self, scale=None, zero=None, sign=None):
        """The zero point counts from the type's lowest number, and "" leaves it out."""
        sign = sign or self.sign
        scale = self.real(scale or self.rng.uniform(0.015, 0.04))
        names = [self.constant(np.full(self.scale_shape, scale))]
        self.scales[names[0]] = float(scale)
        if zero == "":
            return names
        zero = int(self.rng.integers(90, 160)) if zero is None else zero
        lowest = np.iinfo(sign).min if np.dtype(sign).kind in "iu" else 0
        return [*names, self.constant(np.full(self.scale_shape, zero + lowest), sign)]

    def quantize(self, x, parameters):
        return self.op("QuantizeLinear", x, *parameters, domain=self.domain)

    def dequantize(self, x, parameters, **attributes):
        y = self.op("DequantizeLinear", x, *parameters, domain=self.domain, **attributes)
        self.scales[y] = self.scales.get(parameters[0])
        return y

    def pair(self, x, parameters=None, **choices):
        parameters = parameters or self.parameters(**choices)
        return self.dequantize(self.quantize(x, parameters), parameters)

    def input(self, *shape, declared=None, **choices):
        return self.pair(self.floats(*shape, declared=declared), **choices)

    def weights(self, *shape, axis=None, sign=S8, zeros=0, largest=63):
        """Seven bits by default: x86 without VNNI saturates on larger signed ones."""
        size = self.scale_shape if axis is None else (shape[axis],)
        depth = max(1, prod(shape) // max(1, shape[axis or 0])) if shape else 1
        scales = np.asarray(self.rng.uniform(0.7, 1.3, size) / 40 / depth**0.5, self.real)
        middle = 128 if sign == U8 and zeros is not None else 0
        low = 0 if sign == U8 and zeros is None else middle - largest
        codes = self.constant(self.rng.integers(low, middle + largest + 1, shape), sign)
        parameters = [self.constant(scales)]
        if zeros is not None:
            parameters.append(self.constant(np.broadcast_to(zeros, size) + middle, sign))
        self.scales[parameters[0]] = scales
        return self.dequantize(codes, parameters, **({} if axis is None else {"axis": axis}))

    def bias(self, x, w, size, factor=1):
        scales = np.asarray(self.scales[x] * self.scales[w] * factor, self.real)
        codes = self.constant(self.rng.integers(-999, 999, size), np.int32)
        attributes = {"axis": 0} if scales.size > 1 else {}
        return self.dequantize(codes, [self.constant(scales)], **attributes)

    def conv(self, x, *shape, **choices):
        w = self.weights(*shape, **choices)
        return self.op("Conv", x, w, self.bias(x, w, shape[0]))

    def branch(self, condition, *bodies):
        """An If. Each body adds its nodes and returns its result."""
        outer, graphs = self.nodes, []
        for body in bodies:
            self.nodes = []
            result = helper.make_tensor_value_info(body(), element(self.real), None)
            graphs.append(helper.make_graph(self.nodes, self.name(), [], [result]))
        self.nodes = outer
        return self.op("If", condition, then_branch=graphs[0], else_branch=graphs[1])

    def output(self, name, step=None, dtype=None):
        self.outputs.append(helper.make_tensor_value_info(name, element(dtype or self.real), None))
        self.steps.append(step or self.scales.get(name) or 0)
        return self

    def model(self):
        graph = helper.make_graph(self.nodes, "g", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def replayed(data, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.enable_saved_runtime_optimizations", "1")
    return onnxruntime.InferenceSession(data, options).run(None, feeds)


def assert_within_steps(found, wanted, steps):
    for actual, expected, step in zip(found, wanted, steps, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        rounding = 2e-3 if expected.dtype == np.float16 else 1e-5
        allowed = step + rounding * float(np.abs(expected.astype(float)).max(initial=0))
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=allowed)


def converted(net, level="cpu", **options):
    """A sound file that restores, and matches its source with replay on and off."""
    proto = net.model()
    data = ort_convert.dumps(proto, optimize=level, **NEWEST | options)
    assert ort_convert.validate(data).problems == ()
    assert ort_convert.loads(data).SerializeToString() == proto.SerializeToString()
    wanted = run(proto, **net.feeds)
    here = runnable(proto, data, optimize=level, **options)
    assert_within_steps(run(here, **net.feeds), wanted, net.steps)
    assert_within_steps(replayed(here, net.feeds), wanted, net.steps)
    return data


def operators(data):
    return Counter(x for g in all_graphs(tables(data).graph) for x in op_types(g))


def actions(data):
    graphs = all_graphs(tables(data).graph)
    return sorted(record.action for graph in graphs for record in graph.saved_optimizations)
