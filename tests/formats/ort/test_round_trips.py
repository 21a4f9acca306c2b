"""Whatever a save_x writes, its load_x reads back."""

import struct

import pytest
from hypothesis import given

from ort_convert.formats.ort import graphs, models, tensors, types
from ort_convert.formats.ort.builder import Builder
from ort_convert.formats.ort.generated import ort_generated as fbs
from ort_convert.formats.ort.reader import Reader
from ort_convert.graph.model import Attribute, Kind
from ort_convert.graph.streams.payloads import Stream, joined, read_all
from ort_convert.graph.streams.source import Source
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
