"""The source comes back exactly, or the user is told why not."""

import os
import struct
import zlib
from pathlib import Path

import onnx
import pytest
from hypothesis import given, settings

import ort_convert
from ort_convert import InvalidModelError, UnsupportedModelError
from ort_convert.formats.supplement.footer import FOOTER, HEADER
from tests import strategies
from tests.support import floats, linear, python, save

GOLDEN = Path(__file__).with_name("golden")


@settings(max_examples=200)
@given(strategies.model_protos())
def test_any_model_restores_is_left_alone_and_converts_repeatably(source):
    before = source.SerializeToString()
    data = ort_convert.dumps(source, optimize=None)
    assert source.SerializeToString() == before
    assert ort_convert.loads(data).SerializeToString() == before
    assert ort_convert.dumps(source, optimize=None) == data
    assert data.startswith(ort_convert.dumps(source, supplement=False, optimize=None) + HEADER)


@pytest.mark.parametrize("folder", sorted(GOLDEN.iterdir()), ids=lambda folder: folder.name)
def test_files_of_every_supplement_version_keep_opening(folder):
    assert ort_convert.to_onnx(folder / "model.ort", "model.onnx").exact
    expected = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".ort"}
    assert {name: Path(name).read_bytes() for name in os.listdir()} == expected


def test_bytes_do_not_depend_on_path_or_hash_seed():
    source = GOLDEN / "v1" / "model.onnx"
    for seed in "12":
        code = "import sys, ort_convert; ort_convert.to_ort(*sys.argv[1:])"
        python(code, source, f"{seed}.ort", env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert Path("1.ort").read_bytes() == Path("2.ort").read_bytes() == ort_convert.dumps(source)


def test_restoring_needs_neither_onnx_nor_the_runtime():
    code = (
        "import sys, ort_convert; ort_convert.to_onnx(sys.argv[1], 'm.onnx'); print(*sys.modules)"
    )
    modules = python(code, GOLDEN / "v1" / "model.ort", check=True).stdout.split()
    assert "ort_convert.api.convert" in modules
    assert not {"onnx", "onnxruntime"} & set(modules)


def test_weights_names_and_metadata_are_stored_once():
    source = linear()
    source.graph.node[0].name = "a name that is long enough to cut"
    source.metadata_props.add(key="vocabulary", value="many words " * 9)
    data = ort_convert.dumps(source, optimize=None)
    for part in (floats(16, 16).tobytes(), b"a name that is long", b"many words " * 9):
        assert data.count(part) == 1


def test_the_plain_file_has_no_doc_strings_below_the_models():
    source = linear()
    graph = source.graph
    for part in (graph.node[0], graph.initializer[0], graph.input[0], graph.output[0]):
        part.doc_string = "secret trace"
        part.metadata_props.add(key="stack", value="secret trace")
    assert b"secret" in ort_convert.dumps(source, optimize=None)
    assert b"secret" not in ort_convert.dumps(source, supplement=False, optimize=None)


def newer(data):
    bare_length, length, index_length, _, _, magic = FOOTER.unpack(data[-FOOTER.size :])
    head = data[: -FOOTER.size] + struct.pack("<QQII", bare_length, length, index_length, 3)
    return head + struct.pack("<I", zlib.crc32(head[bare_length:])) + magic


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (
            lambda data: flipped(data, data.index(HEADER) + 12),
            InvalidModelError,
            "is damaged: its checksum",
        ),
        (lambda data: data[:-50], InvalidModelError, "is damaged: its end is cut off"),
        (lambda data: data + b"\n", InvalidModelError, "is damaged: its end is cut off"),
        (newer, UnsupportedModelError, "newer version 3"),
        (lambda data: data.replace(b"act\0", b"axe\0"), InvalidModelError, "tables were edited"),
        (
            lambda data: data.replace(HEADER, bytes(8) + HEADER),
            InvalidModelError,
            "rewritten by another tool",
        ),
    ],
)
def test_each_kind_of_damage_is_named_and_strip_is_the_way_on(cli, spoil, error, message):
    Path("m.ort").write_bytes(spoil(ort_convert.dumps(linear(), optimize=None)))
    with pytest.raises(error, match=f"{message}.*strip.*to-onnx"):
        ort_convert.to_onnx("m.ort")
    assert os.listdir() == ["m.ort"]
    assert not ort_convert.validate("m.ort").ok
    assert cli("strip", "m.ort")[0] == 0
    assert not ort_convert.to_onnx("m.ort").exact
    onnx.checker.check_model("m.onnx", full_check=True)


def test_no_flipped_bit_outside_the_padding_goes_unnoticed():
    data = ort_convert.dumps(linear(), optimize=None)
    weights = data.index(floats(16, 16).tobytes())
    padding = range(weights - 64, weights - 4)
    for at in {*range(len(data))} - {*padding}:
        with pytest.raises(ort_convert.ConvertError):
            ort_convert.loads(flipped(data, at))


def test_strip_gives_the_bytes_of_no_supplement(cli):
    assert cli("to-ort", save(linear()))[0] == cli("strip", "model.ort", "-o", "a.ort")[0] == 0
    assert cli("to-ort", "model.onnx", "--no-supplement", "-o", "b.ort")[0] == 0
    assert (
        Path("a.ort").read_bytes() == Path("b.ort").read_bytes() != Path("model.ort").read_bytes()
    )
    assert "it had no supplement" in cli("strip", "a.ort")[1]
