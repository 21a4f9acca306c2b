"""The ONNX reader follows protobuf, also for encodings that protobuf itself would not write."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ort_convert
from ort_convert.formats.onnx import numbers
from ort_convert.formats.onnx.fields import varint
from ort_convert.formats.onnx.numbers import NumberEncoding
from ort_convert.graph.streams.payloads import FileRange, joined, read_all
from ort_convert.graph.streams.source import Source
from ort_convert.pipeline.to_onnx import decode
from tests.support import linear, model, run, wire_field


@given(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]), st.binary(max_size=400))
def test_varints_transcode_both_ways_across_chunks(code, data):
    values = np.frombuffer(data[: len(data) // 8 * 8], f"<{code}")
    encoded = b"".join(map(varint, values.tolist()))
    encoding = NumberEncoding(values.itemsize, 1 + (code[0] == "i"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numbers, "CHUNK_SIZE", 16)
        field = FileRange(Source.of_bytes(encoded), 0, len(encoded))
        assert read_all(numbers.Varints(field, len(values), encoding, False)) == values.tobytes()
        assert b"".join(numbers.encode_numbers(values.tobytes(), encoding)) == encoded


def with_initializer(tensor):
    """A second graph field, which protobuf merges into the first."""
    base = model("g (int64[3] x) => (int64[3] y) { y = Add(x, w) }")
    return base.SerializeToString() + wire_field(7, wire_field(5, tensor))


HEAD = wire_field(1, 3) + wire_field(2, 7) + wire_field(8, "w")
RAW = np.array([1, -2, 3], "<i8").tobytes()
ODD_TENSORS = {
    "unpacked": HEAD + b"".join(wire_field(7, n) for n in (1, -2, 3)),
    "split": HEAD + wire_field(7, varint(1)) + wire_field(7, varint(-2) + varint(3)),
    "padded varint": HEAD + wire_field(7, b"\x81\x00" + varint(-2) + varint(3)),
    "raw twice": HEAD + wire_field(9, bytes(24)) + wire_field(9, RAW),
    "data first, dims packed": wire_field(9, RAW) + wire_field(1, b"\x03") + HEAD[2:],
}


@pytest.mark.parametrize("tensor", ODD_TENSORS.values(), ids=list(ODD_TENSORS))
def test_other_encodings_convert_and_come_back_byte_for_byte(tensor):
    source = with_initializer(tensor)
    data = ort_convert.dumps(source, optimize=None)
    assert run(data, x=np.zeros(3, np.int64))[0].tolist() == [1, -2, 3]
    assert joined(decode(Source.of_bytes(data), False).pieces) == source


def test_names_behind_the_operator_belong_to_their_own_node():
    base = model("g (float[1] x) => (float[1] z) { a = Identity(x) }")
    nodes = [wire_field(4, "Neg") + wire_field(2, y) + wire_field(1, x) for x, y in ("ay", "yz")]
    source = base.SerializeToString() + wire_field(7, b"".join(wire_field(1, n) for n in nodes))
    assert run(ort_convert.dumps(source, optimize=None), x=np.float32([5])) == [5]


def test_typed_bools_and_stray_bits_read_as_in_the_runtime():
    source = model("g () => (bool[2] a, uint8[2] b) { a = Identity(p) b = Identity(q) }")
    source.graph.initializer.add(name="p", data_type=9, dims=[2], int32_data=[256, 0])
    source.graph.initializer.add(name="q", data_type=2, dims=[2], int32_data=[257, 2])
    a, b = run(ort_convert.dumps(source, optimize=None))
    assert (a.tolist(), b.tolist()) == ([True, False], [1, 2])


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (HEAD + wire_field(7, b"\x01\x02"), r"2 numbers, but int64\[3\] needs 3"),
        (HEAD + wire_field(9, bytes(25)), r"25 bytes, but int64\[3\] needs 24"),
        (HEAD + wire_field(7, b"\x01\x02\x03\x80"), "a number that does not end"),
        (HEAD + b"\x4a\x7f" + bytes(3), "truncated"),
        (HEAD + b"\x0f", "no protobuf field"),
        (HEAD + b"\xa3\x06" * 200, "a group that does not end"),
    ],
)
def test_malformed_tensors(tensor, message):
    with pytest.raises(ort_convert.InvalidModelError, match=message):
        ort_convert.dumps(with_initializer(tensor), optimize=None)


def test_nesting_is_bounded():
    graph = b""
    for _ in range(2000):
        graph = wire_field(1, wire_field(5, wire_field(6, graph) + wire_field(20, 5)))
    with pytest.raises(ort_convert.InvalidModelError, match="nested more than 33 deep"):
        ort_convert.dumps(wire_field(1, 8) + wire_field(7, graph), optimize=None)


def test_a_producer_that_looks_like_the_ort_identifier():
    source = linear()
    source.producer_name = "ORTModule"
    assert source.SerializeToString()[4:8] == b"ORTM"
    assert isinstance(ort_convert.loads(ort_convert.dumps(source, optimize=None)), onnx.ModelProto)
