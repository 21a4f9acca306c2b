"""Our builder and reader against the flatbuffers library and flatc's bindings.

`describe_x` says what the schema's table X holds for one of our records, without the code under
test. `read` and `build` go between such a description and bytes, through the bindings alone.
"""

import struct
from functools import cache
from itertools import groupby
from random import Random
from typing import NamedTuple

import flatbuffers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

import ort_convert
from ort_convert.formats.ort.builder import ROWS_PER_CHUNK
from ort_convert.formats.ort.generated import ort_generated as fbs
from ort_convert.graph.elements import FLOAT, STRING
from ort_convert.graph.model import Kind, Operation, OrtGraph, OrtModel, OrtNode, Tensor
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import MapType, SequenceType
from tests import strategies
from tests.model_strategies import looping_models, sparse_models
from tests.support import rebuilt, tables

# ---- Descriptions. A text is bytes, and a table is a dict with its kind under `KIND`. ----

KIND = "table"
UNION = {1: "TensorTypeAndShape", 2: "SequenceType", 3: "MapType"}
DEFAULTS = {"ExternalDataOffset": -1}


class Numbers(NamedTuple):
    """A vector of scalars. As bytes, floats compare by their bits."""

    dtype: str
    data: bytes


class Float(NamedTuple):
    bits: bytes


class EdgeEnd(NamedTuple):
    node: int
    source: int
    destination: int


def table(kind, /, **fields):
    """Leaves out what reads as absent. An empty vector stays: the runtime needs many."""
    absent = Float(bytes(4))
    # Tables that are saved together all have a doc string, if one does.
    fields["DocString"] = fields.get("DocString") or None
    held = {k: v for k, v in fields.items() if v not in (None, absent, DEFAULTS.get(k, 0))}
    return {KIND: kind, **held}


def text(value):
    return value.encode("utf-8", "surrogateescape")


def texts(values):
    return list(map(text, values))


def numbers(dtype, values):
    return Numbers(dtype, np.array(values, dtype).tobytes())


def describe_tensor(tensor):
    is_text = tensor.element == STRING
    return table(
        "Tensor",
        Name=text(tensor.name),
        DocString=text(tensor.doc_string),
        Dims=numbers("int64", tensor.dims),
        DataType=tensor.element,
        RawData=None if is_text else Numbers("uint8", read_all(tensor.payload)),
        StringData=texts(tensor.strings) if is_text else None,
    )


def describe_sparse(sparse):
    values, indices = describe_tensor(sparse.values), describe_tensor(sparse.indices)
    return table("SparseTensor", Values=values, Indices=indices, Dims=numbers("int64", sparse.dims))


def describe_dimension(dim, denotation):
    value = None
    if isinstance(dim, int):
        value = table("DimensionValue", DimType=fbs.DimensionValueType.VALUE, DimValue=dim)
    elif dim is not None:
        value = table("DimensionValue", DimType=fbs.DimensionValueType.PARAM, DimParam=text(dim))
    return table("Dimension", Value=value, Denotation=text(denotation) or None)


def describe_type(of):
    if isinstance(of, SequenceType):
        value = table("SequenceType", ElemType=describe_type(of.item))
    elif isinstance(of, MapType):
        value = table("MapType", KeyType=of.key, ValueType=describe_type(of.value))
    else:
        shape = None
        if of.shape is not None:
            meanings = of.dim_denotations or [""] * len(of.shape)
            shape = table("Shape", Dim=list(map(describe_dimension, of.shape, meanings)))
        value = table("TensorTypeAndShape", ElemType=of.element, Shape=shape)
    (tag,) = (tag for tag, kind in UNION.items() if kind == value[KIND])
    return table("TypeInfo", Denotation=text(of.denotation) or None, ValueType=tag, Value=value)


def describe_attribute(attribute):
    field, describe = {
        Kind.FLOAT: ("F", lambda value: Float(struct.pack("<f", value))),
        Kind.INT: ("I", int),
        Kind.STRING: ("S", text),
        Kind.TENSOR: ("T", describe_tensor),
        Kind.GRAPH: ("G", describe_graph),
        Kind.FLOATS: ("Floats", lambda value: Numbers("float32", read_all(value))),
        Kind.INTS: ("Ints", lambda value: Numbers("int64", read_all(value))),
        Kind.STRINGS: ("Strings", texts),
        Kind.TENSORS: ("Tensors", lambda value: list(map(describe_tensor, value))),
    }[attribute.kind]
    return table(
        "Attribute",
        Name=text(attribute.name),
        DocString=text(attribute.doc_string),
        Type=attribute.kind,
        **{field: describe(attribute.value)},
    )


def describe_node(node):
    return table(
        "Node",
        Name=text(node.name),
        DocString=text(node.doc_string),
        Domain=text(node.operation.domain),
        SinceVersion=node.operation.since_version,
        Index=node.number,
        OpType=text(node.operation.op_type),
        Inputs=texts(node.inputs),
        Outputs=texts(node.outputs),
        Attributes=list(map(describe_attribute, node.operation.attributes)),
        InputArgCounts=numbers("int32", node.input_arg_counts),
        ImplicitInputs=texts(node.implicit_inputs),
    )


def describe_edges(graph, number):
    def ends(edges):
        flat = edges.get(number, [])
        return [EdgeEnd(*flat[at : at + 3]) for at in range(0, len(flat), 3)]

    incoming, outgoing = ends(graph.input_edges), ends(graph.output_edges)
    return table("NodeEdge", NodeIndex=number, InputEdges=incoming, OutputEdges=outgoing)


def describe_record(record):
    selection = table(
        "NodesToOptimizeIndices",
        NodeIndices=numbers("uint32", record.node_indices),
        NumInputs=record.selection.num_inputs,
        NumOutputs=record.selection.num_outputs,
        HasVariadicInput=record.selection.has_variadic_input,
        HasVariadicOutput=record.selection.has_variadic_output,
        NumVariadicInputs=record.selection.num_variadic_inputs,
        NumVariadicOutputs=record.selection.num_variadic_outputs,
    )
    return table(
        "RuntimeOptimizationRecord",
        ActionId=text(record.action),
        NodesToOptimizeIndices=selection,
        ProducedOpIds=texts(record.produced),
    )


def describe_optimizations(saved):
    entries = [
        table(
            "RuntimeOptimizationRecordContainerEntry",
            OptimizerName=text(optimizer),
            RuntimeOptimizationRecords=list(map(describe_record, records)),
        )
        for optimizer, records in groupby(saved, lambda record: record.optimizer)
    ]
    return table("RuntimeOptimizations", Records=entries) if entries else None


def describe_graph(graph):
    values = [
        table("ValueInfo", Name=text(n), Type=describe_type(t)) for n, t in graph.types.items()
    ]
    return table(
        "Graph",
        Initializers=list(map(describe_tensor, graph.initializers)),
        NodeArgs=values + [table("ValueInfo", Name=b"")] * graph.has_empty_name,
        Nodes=list(map(describe_node, graph.nodes)),
        MaxNodeIndex=graph.max_node_index,
        NodeEdges=[describe_edges(graph, node.number) for node in graph.nodes],
        Inputs=texts(graph.inputs),
        Outputs=texts(graph.outputs),
        SparseInitializers=list(map(describe_sparse, graph.sparse_initializers)) or None,
        RuntimeOptimizations=describe_optimizations(graph.saved_optimizations),
    )


def describe_resolver(resolver):
    def constraint(name, arguments):
        args = [table("ArgTypeAndIndex", ArgType=a.is_output, Index=a.position) for a in arguments]
        return table("KernelTypeStrArgsEntry", KernelTypeStr=text(name), Args=args)

    entries = [
        table(
            "OpIdKernelTypeStrArgsEntry",
            OpId=text(operator),
            KernelTypeStrArgs=[constraint(*item) for item in sorted(constraints.items())],
        )
        for operator, constraints in sorted(resolver.items())
    ]
    return table("KernelTypeStrResolver", OpKernelTypeStrArgs=entries)


def describe_session(model):
    opsets = [table("OperatorSetId", Domain=text(d), Version=v) for d, v in model.opsets.items()]
    metadata = [table("StringStringEntry", Key=text(k), Value=text(v)) for k, v in model.metadata]
    described = table(
        "Model",
        IrVersion=model.ir_version,
        OpsetImport=opsets,
        ProducerName=text(model.producer_name) or None,
        ProducerVersion=text(model.producer_version) or None,
        Domain=text(model.domain) or None,
        ModelVersion=model.model_version,
        DocString=text(model.doc_string),
        Graph=describe_graph(model.graph),
        GraphDocString=text(model.graph_doc_string) or None,
        MetadataProps=metadata or None,
    )
    return table(
        "InferenceSession",
        OrtVersion=b"%d" % model.format_version,
        Model=described,
        KernelTypeStrResolver=describe_resolver(model.resolver),
    )


# ---- Between descriptions and bytes ----


@cache
def fields_of(kind):
    """Every field that the schema has, so that one written by mistake shows too."""
    return [name.removeprefix(f"{kind}Add") for name in vars(fbs) if name.startswith(f"{kind}Add")]


def read(data):
    assert fbs.InferenceSession.InferenceSessionBufferHasIdentifier(data, 0)
    return read_value(fbs.InferenceSession.GetRootAs(data))


def read_value(value):
    if isinstance(value, float):
        return Float(struct.pack("<f", value))
    if isinstance(value, fbs.EdgeEnd):
        return EdgeEnd(value.NodeIndex(), value.SrcArgIndex(), value.DstArgIndex())
    if not hasattr(value, "_tab"):
        return value
    kind = type(value).__name__
    return table(kind, **{field: read_field(value, field) for field in fields_of(kind)})


def read_field(owner, field):
    get = getattr(owner, field)
    if isinstance(owner, fbs.TypeInfo) and field == "Value":
        member = getattr(fbs, UNION[owner.ValueType()])()
        member.Init(get().Bytes, get().Pos)
        return read_value(member)
    if not hasattr(owner, f"{field}IsNone"):
        return read_value(get())
    if getattr(owner, f"{field}IsNone")():
        return None
    if hasattr(owner, f"{field}AsNumpy"):
        array = getattr(owner, f"{field}AsNumpy")()
        if array.size:
            position = array.ctypes.data - np.frombuffer(owner._tab.Bytes, "u1").ctypes.data
            # The runtime uses a large tensor in place, if it is aligned.
            for_tensor = 64 if array.size >= 128 else 8
            assert position % (for_tensor if field == "RawData" else array.itemsize) == 0
        return Numbers(array.dtype.name, array.tobytes())
    return [read_value(get(index)) for index in range(getattr(owner, f"{field}Length")())]


def build(description, random):
    """With the freedoms of any writer: the order of fields, shared strings, written defaults."""
    builder = flatbuffers.Builder()
    builder.Finish(build_value(builder, description, random), b"ORTM")
    return bytes(builder.Output())


def build_value(builder, value, random):
    if isinstance(value, bytes):
        return random.choice([builder.CreateString, builder.CreateSharedString])(value)
    if isinstance(value, Float):
        return struct.unpack("<f", value.bits)[0]
    if isinstance(value, Numbers):
        return builder.CreateNumpyVector(np.frombuffer(value.data, value.dtype))
    if isinstance(value, dict):
        return build_table(builder, value, random)
    return value


def build_table(builder, description, random):
    kind, built = description[KIND], {}
    for field in random.sample(fields_of(kind), len(fields_of(kind))):
        value = description.get(field)
        if isinstance(value, list):
            start = getattr(fbs, f"{kind}Start{field}Vector")
            built[field] = build_vector(builder, start, value, random)
        elif value is not None:
            built[field] = build_value(builder, value, random)
        elif field in ("Index", "NodeIndex", "DimValue", "I", "F") and random.random() < 0.5:
            built[field] = 0
    builder.ForceDefaults(True)  # Else the library takes -0.0 for the default, and drops it.
    getattr(fbs, f"{kind}Start")(builder)
    for field, value in built.items():
        getattr(fbs, f"{kind}Add{field}")(builder, value)
    return getattr(fbs, f"{kind}End")(builder)


def build_vector(builder, start, items, random):
    built = [build_value(builder, item, random) for item in items]
    start(builder, len(built))
    for item in reversed(built):
        if isinstance(item, EdgeEnd):
            fbs.CreateEdgeEnd(builder, *item)
        else:
            builder.PrependUOffsetTRelative(item)
    return builder.EndVector()


# ---- Properties ----


def holding(graph):
    model = OrtModel(graph, {"": 17}, 8)
    model.format_version = 6
    return model


def with_attributes(attributes):
    return holding(OrtGraph([OrtNode(Operation("Op", attributes), [], [], number=0)]))


# A whole model seldom gets as far as each kind of attribute.
records = strategies.ort_models() | strategies.few(strategies.attributes(0), 6).map(with_attributes)


@strategies.share(2)
@given(records)
def test_the_bindings_read_every_field_that_we_write(model):
    assert read(rebuilt(model)) == describe_session(model)


@strategies.share(2)
@given(st.integers(0, 2**16).map(Random), records)
def test_we_read_every_field_that_the_bindings_write(random, model):
    description = describe_session(model)
    assert describe_session(tables(build(description, random))) == description


@strategies.share(8)
@given(looping_models | sparse_models)
def test_the_bindings_find_the_source_in_a_converted_file(source):
    data = ort_convert.dumps(source, optimize=None)
    session = read(data)
    assert session == describe_session(tables(data))
    assert_holds(session["Model"]["Graph"], source.graph)


def assert_holds(graph, source):
    stored = {tensor["Name"]: tensor for tensor in graph["Initializers"]}
    for tensor in source.initializer:
        found = stored[text(tensor.name)]
        assert (found["DataType"], found["Dims"]) == (
            tensor.data_type,
            numbers("int64", tensor.dims),
        )
        assert found["RawData"].data == numpy_helper.to_array(tensor).tobytes()
    assert graph["Inputs"] == texts(value.name for value in source.input)
    assert graph["Outputs"] == texts(value.name for value in source.output)
    nodes = {node["Outputs"][0]: node for node in graph["Nodes"]}
    for node in (node for node in source.node if node.op_type in ("Add", "Loop", "Scan")):
        found = nodes[text(node.output[0])]
        assert (found["OpType"], found["Inputs"]) == (text(node.op_type), texts(node.input))
        bodies = [attribute["G"] for attribute in found["Attributes"] if "G" in attribute]
        for body, proto in zip(
            bodies, [a.g for a in node.attribute if a.HasField("g")], strict=True
        ):
            assert_holds(body, proto)


@pytest.mark.parametrize("count", [ROWS_PER_CHUNK, ROWS_PER_CHUNK + 1])
def test_the_bindings_read_tables_that_are_written_in_several_chunks(count):
    tensors = [Tensor(f"w{n}", FLOAT, (1,), struct.pack("<f", n)) for n in range(count)]
    model = holding(OrtGraph(initializers=tensors))
    assert read(rebuilt(model)) == describe_session(model)
