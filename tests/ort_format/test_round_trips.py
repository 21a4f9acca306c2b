"""Whatever a save_x writes, its load_x reads back, and so do flatc's bindings."""

import struct

import pytest
from hypothesis import given

from ort_convert.graph.model import Attribute, Kind
from ort_convert.ort_format import graphs, models, tensors, types
from ort_convert.ort_format.builder import Builder
from ort_convert.ort_format.generated import ort_generated as fbs
from ort_convert.ort_format.reader import Reader
from ort_convert.streams.payloads import Stream, joined, length_of, read_all
from ort_convert.streams.source import Source
from tests import strategies


def saved(save, value):
    builder = Builder()
    file = builder.finish(save(builder, value), b"TEST")
    data = joined([file.tables, *file.weights])
    assert len(data) == file.length
    return data


def plain(value):
    """A form that compares by content, and floats by their bits."""
    if isinstance(value, Stream):
        return read_all(value)
    if isinstance(value, float):
        return struct.pack("<f", value)
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if type(value).__module__ == "ort_convert.graph.model":
        slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
        # A node's index is its place in the file, which the file does not store.
        fields = [name for name in slots or vars(value) if name != "index"]
        return {field: plain(getattr(value, field)) for field in fields}
    return value


def assert_round_trip(save, kind, load, value):
    data = saved(save, value)
    assert plain(Reader(Source.of_bytes(data)).root(kind, load)) == plain(value)


@given(strategies.tensors())
def test_tensor(tensor):
    assert_round_trip(tensors.save_tensor, "Tensor", tensors.load_tensor, tensor)


@given(strategies.sparse_tensors)
def test_sparse_tensor(sparse):
    assert_round_trip(
        tensors.save_sparse_tensor, "SparseTensor", tensors.load_sparse_tensor, sparse
    )


@given(strategies.value_types)
def test_type(value_type):
    assert_round_trip(types.save_type, "TypeInfo", types.load_type, value_type)


@given(strategies.names, strategies.value_types)
def test_value_info(name, value_type):
    def save(builder, pair):
        return types.save_value_infos(builder, dict([pair]))[0]

    assert_round_trip(save, "ValueInfo", types.load_value_info, (name, value_type))


@given(strategies.attributes())
def test_attribute(attribute):
    assert_round_trip(graphs.save_attribute, "Attribute", graphs.load_attribute, attribute)


@given(strategies.nodes())
def test_node(node):
    assert_round_trip(lambda b, n: graphs.save_nodes(b, [n])[0], "Node", graphs.load_node, node)


@given(strategies.graphs())
def test_graph(graph):
    assert_round_trip(graphs.save_graph, "Graph", graphs.load_graph, graph)


@given(strategies.ort_models())
def test_model(model):
    assert_round_trip(models.save_session, "InferenceSession", models.load_session, model)


@pytest.mark.parametrize("number", [0.0, -0.0])
def test_zero_keeps_its_sign(number):
    data = saved(graphs.save_attribute, Attribute("alpha", Kind.FLOAT, number))
    assert struct.pack("<f", fbs.Attribute.GetRootAs(data).F()) == struct.pack("<f", number)


def items(table, field):
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]


def encoded(texts):
    return [text.encode("utf-8", "surrogateescape") for text in texts]


@given(strategies.ort_models())
def test_generated_bindings_read_what_the_fast_builder_writes(model):
    root = fbs.InferenceSession.GetRootAs(saved(models.save_session, model))
    assert int(root.OrtVersion()) == model.format_version
    assert root.Model().IrVersion() == model.ir_version
    assert [o.Version() for o in items(root.Model(), "OpsetImport")] == list(model.opsets.values())
    entries = items(root.KernelTypeStrResolver(), "OpKernelTypeStrArgs")
    assert [entry.OpId() for entry in entries] == encoded(sorted(model.resolver))
    assert_same_graph(root.Model().Graph(), model.graph)


def assert_same_graph(table, graph):
    assert items(table, "Inputs") == encoded(graph.inputs)
    assert items(table, "Outputs") == encoded(graph.outputs)
    assert table.MaxNodeIndex() == graph.max_node_index
    values = [*graph.types, *[""] * graph.names_nothing]
    assert [value.Name() for value in items(table, "NodeArgs")] == encoded(values)
    for stored, tensor in zip(items(table, "Initializers"), graph.initializers, strict=True):
        assert (stored.DataType(), tuple(items(stored, "Dims"))) == (tensor.element, tensor.dims)
        assert items(stored, "StringData") == encoded(tensor.strings)
        if length := length_of(tensor.payload):
            assert stored.RawDataAsNumpy().tobytes() == read_all(tensor.payload)
            assert stored._tab.Vector(stored._tab.Offset(12)) % (64 if length >= 128 else 8) == 0
    for stored, edges, node in zip(
        items(table, "Nodes"), items(table, "NodeEdges"), graph.nodes, strict=True
    ):
        operation = node.operation
        assert [stored.Name(), stored.OpType(), stored.Domain()] == encoded(
            [node.name, operation.op_type, operation.domain]
        )
        assert (stored.Index(), stored.SinceVersion()) == (node.number, operation.since_version)
        assert items(stored, "Inputs") == encoded(node.inputs)
        assert items(stored, "ImplicitInputs") == encoded(node.implicit_inputs)
        assert tuple(items(stored, "InputArgCounts")) == node.input_arg_counts
        ends = [
            (e.NodeIndex(), e.SrcArgIndex(), e.DstArgIndex()) for e in items(edges, "InputEdges")
        ]
        assert [number for end in ends for number in end] == graph.input_edges[node.number]
        for found, attribute in zip(items(stored, "Attributes"), operation.attributes, strict=True):
            assert found.Type() == attribute.kind
            if attribute.kind == Kind.GRAPH:
                assert_same_graph(found.G(), attribute.value)
            elif attribute.kind == Kind.INT:
                assert found.I() == attribute.value
