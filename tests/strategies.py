"""Hypothesis strategies: first our own records, then whole ONNX models."""

import struct
from math import prod

import numpy as np
import onnx
from hypothesis import settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from ort_convert.formats.onnx.numbers import pack_floats, pack_ints
from ort_convert.graph.elements import ELEMENTS, INT64, LAST_STORABLE, STRING
from ort_convert.graph.model import (
    Argument,
    Attribute,
    Kind,
    Operation,
    OrtGraph,
    OrtModel,
    OrtNode,
    SavedOptimization,
    Selection,
    SparseTensor,
    Tensor,
)
from ort_convert.graph.streams.payloads import FileRange
from ort_convert.graph.streams.source import Source
from ort_convert.graph.value_types import MapType, SequenceType, TensorType
from tests.support import wire_field


def share(divisor):
    """A part of the profile's examples, for a test whose examples are costly."""
    return settings(max_examples=max(1, settings().max_examples // divisor))


# ---- Records, as ort_format saves and loads them ----


def few(items, most=3):
    return st.lists(items, max_size=most)


texts = st.text(max_size=12) | st.binary(max_size=6).map(
    lambda b: b.decode("utf-8", "surrogateescape")
)
names = texts.filter(bool)
int64s = st.integers(-(2**63), 2**63 - 1)
indices = st.integers(0, 2**31 - 1)
float32s = st.floats(width=32, allow_nan=False)
storable_elements = st.integers(1, LAST_STORABLE)
small_dims = few(st.sampled_from([0, 1, 2, 3, 7])).map(tuple)


@st.composite
def tensors(draw, name=texts, element=storable_elements, dims=small_dims):
    tensor = Tensor(draw(name), draw(element), draw(dims), doc_string=draw(texts))
    if tensor.element == STRING:
        return tensor._replace(strings=(*draw(few(texts)), *[""] * 343)[: tensor.element_count])
    data = np.random.default_rng(draw(indices)).bytes(tensor.expected_length)
    in_a_file = FileRange(Source.of_bytes(b"ahead" + data), 5, len(data))
    return tensor._replace(payload=draw(st.sampled_from([data, in_a_file])))


sparse_tensors = st.builds(
    SparseTensor, tensors(names), tensors(element=st.just(INT64)), small_dims
)
dimensions = st.none() | st.integers(0, 2**63 - 1) | names  # unknown | fixed | symbolic


@st.composite
def tensor_types(draw):
    shape = draw(st.none() | few(dimensions, 4).map(tuple))
    meanings = tuple(draw(texts) for _ in shape or ())
    return TensorType(
        draw(storable_elements), shape, draw(texts), meanings if any(meanings) else ()
    )


value_types = st.recursive(
    tensor_types(),
    lambda inner: (
        st.builds(SequenceType, inner, texts) | st.builds(MapType, storable_elements, inner, texts)
    ),
    max_leaves=3,
)


def attributes(depth=1):
    values = {
        Kind.FLOAT: float32s,
        Kind.INT: int64s,
        Kind.STRING: texts,
        Kind.TENSOR: tensors(),
        Kind.FLOATS: few(float32s).map(pack_floats),
        Kind.INTS: few(int64s).map(pack_ints),
        Kind.STRINGS: few(texts),
        Kind.TENSORS: few(tensors(), 2),
    }
    if depth:
        values[Kind.GRAPH] = graphs(depth - 1)
    return st.one_of(st.builds(Attribute, texts, st.just(k), v, texts) for k, v in values.items())


@st.composite
def nodes(draw, depth=1):
    operation = Operation(draw(texts), draw(few(attributes(depth), 2)), draw(texts), draw(indices))
    node = OrtNode(operation, draw(few(texts)), draw(few(texts)), draw(texts), number=draw(indices))
    node.doc_string = draw(texts)
    node.implicit_inputs = draw(few(texts))
    node.input_arg_counts = tuple(draw(few(indices)))
    return node


saved_optimizations = st.builds(
    SavedOptimization,
    texts,
    few(st.integers(0, 2**32 - 1)).map(tuple),
    texts,
    st.builds(Selection, indices, indices, st.booleans(), st.booleans(), indices, indices),
    few(texts).map(tuple),
)


@st.composite
def graphs(draw, depth=2):
    graph = OrtGraph(
        draw(st.lists(nodes(depth), max_size=2, unique_by=lambda node: node.number)),
        draw(few(texts)),
        draw(few(texts)),
        draw(st.dictionaries(names, value_types, max_size=2)),
        draw(few(tensors(), 2)),
        draw(few(sparse_tensors, 1)),
    )
    graph.has_empty_name = draw(st.booleans())
    graph.max_node_index = draw(indices)
    for edges in (graph.input_edges, graph.output_edges):
        edges.update({node.number: draw(few(indices, 2)) * 3 for node in graph.nodes})
    graph.saved_optimizations = sorted(draw(few(saved_optimizations, 2)), key=lambda s: s.optimizer)
    return graph


@st.composite
def ort_models(draw):
    model = OrtModel(
        draw(graphs(1)), draw(st.dictionaries(texts, int64s, max_size=3)), draw(int64s)
    )
    for field in ("producer_name", "producer_version", "domain", "doc_string", "graph_doc_string"):
        setattr(model, field, draw(texts))
    model.model_version = draw(indices)
    model.metadata = draw(few(st.tuples(texts, texts)))
    model.format_version = draw(st.sampled_from([5, 6]))
    arguments = few(st.builds(Argument, st.integers(0, 1), indices))
    model.resolver = draw(
        st.dictionaries(texts, st.dictionaries(texts, arguments, max_size=2), max_size=2)
    )
    return model


# ---- ONNX models that convert, with all that ONNX can say and ORT cannot ----

NOT_UTF8 = "\ue000"  # Stands in for three bytes that protobuf will not let us assign.
name_stems = st.sampled_from(
    ["v", "a name with spaces/and:more", "名前", "\x1b[31m\n\0", NOT_UTF8, "n" * 200]
)
unknown_fields = st.sampled_from(
    [b"", b"", wire_field(1000, 7), wire_field(999, b"later"), b"\xc3\x3e\x08\x01\xc4\x3e"]
)
optional_texts = st.none() | st.sampled_from(["", "a doc string of some length", "\x00é"])
SIGNALLING_NAN = b"\x01\x00\x80\x7f"


def decorate(draw, message):
    """Add texts, present-but-empty fields and unknown fields."""
    if (doc_string := draw(optional_texts)) is not None:
        message.doc_string = doc_string
    if hasattr(message, "metadata_props") and draw(st.booleans()):
        message.metadata_props.add(key="origin", value=draw(optional_texts))
    message.MergeFromString(draw(unknown_fields))
    return message


@st.composite
def tensor_protos(draw, name, elements=storable_elements):
    element, dims = draw(elements), draw(small_dims)
    tensor = TensorProto(name=name, data_type=element, dims=dims)
    random = np.random.default_rng(draw(indices))
    _, bits, field, signed = ELEMENTS[element]
    data = random.bytes(prod(dims) * bits // 8)
    if element == TensorProto.FLOAT and data:
        data = SIGNALLING_NAN + data[4:]
    encoding = draw(st.sampled_from(["raw", "typed", "stray bits"]))
    if element == STRING:
        tensor.string_data.extend(random.bytes(random.integers(20)) for _ in range(prod(dims)))
    elif encoding == "raw":
        tensor.raw_data = data
    elif field in ("float_data", "double_data"):
        tensor.MergeFromString(wire_field(tensor.DESCRIPTOR.fields_by_name[field].number, data))
    else:
        numbers = np.frombuffer(data, f"<{'i' if signed else 'u'}{bits // 8}").tolist()
        stray = 1 << 20 if encoding == "stray bits" and bits < 32 else 0
        getattr(tensor, field).extend(number ^ stray for number in numbers)
    return decorate(draw, tensor)


def vector(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N"])


@st.composite
def graph_protos(draw, visible, prefix, depth):
    """A graph over float vectors. Sibling graphs get one prefix, so they share their names."""
    graph = onnx.GraphProto(name=draw(optional_texts))
    visible = list(visible)
    kinds = ["unary", "binary", "call", "constant", "weight", "sparse", "list"] + ["if"] * 2 * depth
    for number in range(draw(st.integers(1, 4))):
        name, kind = f"{draw(name_stems)}{prefix}{number}", draw(st.sampled_from(kinds))
        x, other = draw(st.sampled_from(visible)), draw(st.sampled_from(visible))
        node = helper.make_node(
            "Add", [x, other], [name], name=draw(st.sampled_from(["", "twin", name]))
        )
        if kind == "unary":
            node = helper.make_node(
                "LeakyRelu", [x], [name], domain=draw(st.sampled_from([None, "", "ai.onnx"]))
            )
            alpha = draw(st.sampled_from([struct.pack("<f", -0.0), SIGNALLING_NAN, None]))
            if alpha:
                attribute = node.attribute.add(name="alpha", type=Kind.FLOAT)
                decorate(draw, attribute).MergeFromString(b"\x15" + alpha)
        elif kind == "call":
            node = helper.make_node(
                "scaled", [x], [name], domain="local", **draw(st.sampled_from([{}, {"by": 3.0}]))
            )
        elif kind == "constant":
            value = draw(tensor_protos(draw(optional_texts)))
            graph.node.append(helper.make_node("Constant", [], [name + "c"], value=value))
        elif kind == "list":
            field, items = draw(
                st.sampled_from([("value_ints", int64s), ("value_floats", float32s)])
            )
            values = draw(st.lists(items, min_size=1, max_size=3)) * draw(st.sampled_from([1, 30]))
            graph.node.append(helper.make_node("Constant", [], [name + "c"], **{field: values}))
        elif kind == "weight":
            graph.initializer.append(draw(tensor_protos(name + "w", st.integers(1, 20))))
        elif kind == "sparse":
            values = helper.make_tensor(name + "s", TensorProto.FLOAT, [2], [1.5, -2])
            at = helper.make_tensor(
                "", INT64, *draw(st.sampled_from([([2], [1, 4]), ([2, 2], [0, 1, 1, 2])]))
            )
            graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [2, 3]))
        elif kind == "if":
            branch = graph_protos(visible, f"{prefix}{number}.", depth - 1)
            node = helper.make_node(
                "If", ["flag"], [name], then_branch=draw(branch), else_branch=draw(branch)
            )
        graph.node.append(decorate(draw, node))
        if draw(st.booleans()):
            graph.value_info.append(decorate(draw, vector(name)))
        visible.append(name)
    graph.output.append(decorate(draw, vector(draw(st.sampled_from(visible[-2:])))))
    if draw(st.booleans()):
        graph.node.reverse()
    if draw(st.booleans()):
        graph.quantization_annotation.add(tensor_name=name).quant_parameter_tensor_names.add(
            key="k"
        )
    return decorate(draw, graph)


def scaled_function():
    factor = helper.make_node("Constant", [], ["factor"])
    factor.attribute.add(name="value_float", ref_attr_name="by", type=Kind.FLOAT)
    body = [factor, helper.make_node("Mul", ["x", "factor"], ["y"])]
    default = helper.make_attribute("by", 2.0)
    opsets = [helper.make_opsetid("", 19)]
    return helper.make_function(
        "local", "scaled", ["x"], ["y"], body, opsets, attribute_protos=[default]
    )


@st.composite
def model_protos(draw):
    graph = draw(graph_protos(["x"], "", 2))
    graph.input.extend([vector("x"), helper.make_tensor_value_info("flag", TensorProto.BOOL, [])])
    opsets = [
        helper.make_opsetid(draw(st.sampled_from(["", "ai.onnx"])), 19),
        helper.make_opsetid("local", 1),
    ]
    model = onnx.ModelProto(
        ir_version=10, graph=graph, opset_import=opsets, functions=[scaled_function()]
    )
    if draw(st.booleans()):
        model.model_version, model.producer_name = 0, ""
        model.training_info.add().initialization.initializer.append(draw(tensor_protos("state")))
        if hasattr(model, "configuration"):  # From onnx 1.18 on.
            model.configuration.add(name="pair", num_devices=2)
            model.graph.node[0].device_configurations.add(configuration_id="pair", pipeline_stage=1)
    data = decorate(draw, model).SerializeToString()
    return onnx.ModelProto.FromString(data.replace(NOT_UTF8.encode(), b"\xff\xfe\xfd"))
