"""Loaders name what is missing and where, and the verifier bounds what a file can cost."""

import struct

import pytest

import ort_convert
from ort_convert import InvalidModelError, UnsupportedModelError
from ort_convert.formats.ort.builder import Builder
from ort_convert.formats.ort.graphs import load_attribute, load_graph, save_attribute
from ort_convert.formats.ort.reader import Reader
from ort_convert.graph.model import (
    Attribute,
    Kind,
    Operation,
    OrtGraph,
    OrtModel,
    OrtNode,
)
from ort_convert.graph.streams.source import Source
from tests.support import linear, rebuilt, tables


def load(builder, root, kind, loader):
    data = builder.finish(root, b"TEST").tables
    return Reader(Source.of_bytes(data)).root(kind, loader)


def tensor(b, without="", **changes):
    fields = {
        "name": b.string("w"),
        "dims": b.array(b"", 8),
        "data_type": 1,
        "raw_data": b.payload(bytes(4)),
    }
    return b.table("Tensor", **fields | changes | ({without: None} if without else {}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"without": "dims"}, "missing dims of the tensor"),
        ({"without": "raw_data"}, "missing raw data of the tensor"),
        ({"data_type": 8}, "missing string data of the tensor"),
        ({"data_type": 11}, r"4 bytes of data do not fit the shape \[\]"),
        ({"data_type": 99}, "unknown element type 99"),
        ({"without": "raw_data", "external_data_offset": 0}, "the data lies in another file"),
    ],
)
def test_tensor_faults(changes, message):
    b = Builder()
    graph = b.table("Graph", initializers=b.vector([tensor(b), tensor(b, **changes)]))
    with pytest.raises(ort_convert.ConvertError, match=rf'^graph.initializer\[1\] "w": {message}'):
        load(b, graph, "Graph", load_graph)


@pytest.mark.parametrize("missing", ["values", "name", "indices", "dims"])
def test_sparse_tensor_faults(missing):
    b = Builder()
    fields = {
        "values": tensor(b, "name" * (missing == "name")),
        "indices": tensor(b),
        "dims": b.array(b"", 8),
    }
    fields.pop(missing, None)
    graph = b.table("Graph", sparse_initializers=b.vector([b.table("SparseTensor", **fields)]))
    with pytest.raises(
        InvalidModelError, match=rf"^graph.sparse_initializer\[0\]: missing {missing} of the sparse"
    ):
        load(b, graph, "Graph", load_graph)


@pytest.mark.parametrize(
    ("kind", "field"), list(enumerate(["s", "t", "g", "floats", "ints", "strings", "tensors"], 3))
)
def test_attribute_without_its_payload(kind, field):
    b = Builder()
    attribute = b.table("Attribute", name=b.string("pads"), type=kind)
    node = b.table(
        "Node", name=b.string("conv"), op_type=b.string("Conv"), attributes=b.vector([attribute])
    )
    with pytest.raises(InvalidModelError) as raised:
        load(b, b.table("Graph", nodes=b.vector([node])), "Graph", load_graph)
    assert str(raised.value).startswith(
        f'graph.node[0] "conv" › attribute[0] "pads": missing payload `{field}`'
    )


@pytest.mark.parametrize(
    ("kind", "name"), [(0, "UNDEFINED"), (10, "GRAPHS"), (11, "SPARSE_TENSOR"), (13, "TYPE_PROTO")]
)
def test_attribute_kinds_that_the_format_lacks(kind, name):
    b = Builder()
    with pytest.raises(UnsupportedModelError, match=f"no attributes of kind {name}"):
        save_attribute(b, Attribute("a", kind, None))
    with pytest.raises(UnsupportedModelError, match=f"no attributes of kind {name}"):
        load(b, b.table("Attribute", name=b.string("a"), type=kind), "Attribute", load_attribute)


def nested(depth, copies):
    graph = OrtGraph()
    for _ in range(depth):
        operation = Operation("If", [Attribute("g", Kind.GRAPH, graph)] * copies)
        graph = OrtGraph([OrtNode(operation, [], [], number=0)])
    return file_of(graph)


def file_of(graph):
    model = OrtModel(graph, {"": 17}, 8)
    model.format_version = 6
    return rebuilt(model)


def test_shared_tables_cannot_blow_a_small_file_up():
    data = nested(depth=25, copies=4)
    assert len(data) < 10_000
    with pytest.raises(
        InvalidModelError, match=r"more than 1,500,000 tables|shared offsets expand"
    ):
        ort_convert.loads(data)


def test_shared_strings_cannot_blow_a_small_file_up():
    with pytest.raises(InvalidModelError, match="shared offsets expand to more than"):
        ort_convert.loads(file_of(OrtGraph(inputs=["n" * 100_000] * 10_000)))


def test_depth_is_bounded_above_what_the_runtime_loads():
    assert tables(nested(depth=25, copies=1)).graph.nodes
    with pytest.raises(InvalidModelError, match="nested more than 100 deep"):
        tables(nested(depth=40, copies=1))


def test_every_truncation_is_refused():
    data = ort_convert.dumps(linear(), supplement=False, optimize=None)
    for length in range(0, len(data), 7):
        with pytest.raises(InvalidModelError):
            ort_convert.loads(data[:length])


@pytest.mark.parametrize(
    ("root", "message"), [(0, "points to itself"), (9, "not aligned"), (2**31, "outside the file")]
)
def test_bad_root_offset(root, message):
    with pytest.raises(InvalidModelError, match=message):
        ort_convert.loads(
            struct.pack("<I", root)
            + ort_convert.dumps(linear(), supplement=False, optimize=None)[4:]
        )


def test_newer_format_version():
    model = tables(ort_convert.dumps(linear(), optimize=None))
    model.format_version = 7
    with pytest.raises(UnsupportedModelError, match=r'format version is "7".*Upgrade'):
        ort_convert.loads(rebuilt(model))
