"""Side files come back under their names and offsets, and never outside the model's folder."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert import ConvertError, InvalidModelError
from tests.support import floats, linear, posix, run, save

WEIGHTS = floats(16, 16).tobytes()


def external(location, offset=0, path="source/model.onnx"):
    source = linear()
    tensor = source.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location, offset, len(WEIGHTS))
    tensor.ClearField("raw_data")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(source.SerializeToString())
    return Path(path)


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


@pytest.fixture
def converted():
    put("source/data/w.bin", b"junk" + WEIGHTS + b"tail")
    os.mkdir("out")
    return ort_convert.to_ort(external("data/w.bin", 4), "m.ort").destination


def test_names_and_offsets_come_back_with_zeros_between(converted):
    ort_convert.to_onnx(converted, "out/model.onnx")
    assert Path("out/model.onnx").read_bytes() == Path("source/model.onnx").read_bytes()
    assert Path("out/data/w.bin").read_bytes() == bytes(4) + WEIGHTS + bytes(4)
    np.testing.assert_equal(run(converted, x=floats(1, 16)), run(linear(), x=floats(1, 16)))


def test_load_inlines_as_onnx_does(converted):
    assert ort_convert.load(converted) == onnx.load("source/model.onnx")


def test_a_side_file_with_the_same_ranges_is_reused_and_another_is_never_replaced(converted):
    ort_convert.to_onnx(converted, "source/again.onnx")
    assert Path("source/data/w.bin").read_bytes().startswith(b"junk")
    put("out/data/w.bin", b"mine")
    with pytest.raises(ConvertError, match=r"other contents.*another folder"):
        ort_convert.to_onnx(converted, "out/model.onnx")
    assert (os.listdir("out"), Path("out/data/w.bin").read_bytes()) == (["data"], b"mine")


def test_verify_sees_a_changed_side_file(converted):
    assert ort_convert.verify("source/model.onnx", converted).identical
    put("source/data/w.bin", b"junk" + bytes(4) + WEIGHTS[4:])
    (difference,) = ort_convert.verify("source/model.onnx", converted).differences
    assert (difference.path, difference.differing_elements) == ('graph.initializer[0] "w"', 1)


def test_data_that_the_runtime_does_not_need_comes_back_too():
    source = linear()
    state = source.training_info.add().initialization.initializer.add(
        name="s", data_type=2, dims=[3], data_location=1
    )
    state.external_data.add(key="location", value="state.bin")
    put("source/state.bin", b"abc")
    ort_convert.to_ort(save(source, "source/model.onnx"), "m.ort")
    ort_convert.to_onnx("m.ort")
    assert Path("state.bin").read_bytes() == b"abc"


@pytest.mark.parametrize(
    "location",
    [
        "../w.bin",
        "a/../../w.bin",
        "..\\w.bin",
        "C:\\w.bin",
        "ABSOLUTE",
        "link.bin",
        "up/w.bin",
        "",
        "a\0b",
    ],
)
@posix("symbolic links without a privilege")
def test_reading_never_leaves_the_folder(location):
    put("w.bin", WEIGHTS)
    path = external(location.replace("ABSOLUTE", os.path.abspath("w.bin")))
    os.symlink("../w.bin", "source/link.bin")
    os.symlink("..", "source/up")
    with pytest.raises(InvalidModelError, match=r'initializer\[0\] "w": .* not inside the model'):
        ort_convert.to_ort(path)


@posix("symbolic links without a privilege")
def test_restoring_never_follows_a_link_out_of_the_folder(converted):
    os.mkdir("elsewhere")
    os.symlink("../elsewhere", "out/data")
    with pytest.raises(InvalidModelError, match="not inside the model's folder"):
        ort_convert.to_onnx(converted, "out/model.onnx")
    assert (os.listdir("elsewhere"), os.listdir("out")) == ([], ["data"])


def test_restoring_refuses_a_stored_location_that_climbs_out(monkeypatch):
    put("w.bin", WEIGHTS)
    with monkeypatch.context() as patch:
        patch.setattr(
            "ort_convert.formats.storage.external._inside", lambda _, folder, name: folder / name
        )
        ort_convert.to_ort(external("../w.bin"), "m.ort")
    os.makedirs("out/deep")
    with pytest.raises(InvalidModelError, match="not inside the model's folder"):
        ort_convert.to_onnx("m.ort", "out/deep/m.onnx")
    assert os.listdir("out") == ["deep"]


@posix("symbolic links without a privilege")
def test_the_hugging_face_cache_is_ordinary_input():
    external("model.onnx_data", path="blobs/1111")
    put("blobs/2222", WEIGHTS)
    os.makedirs("snapshots/main")
    os.symlink("../../blobs/1111", "snapshots/main/model.onnx")
    os.symlink("../../blobs/2222", "snapshots/main/model.onnx_data")
    assert ort_convert.verify("snapshots/main/model.onnx").identical


@pytest.mark.parametrize(("data", "message"), [(None, "is missing"), (WEIGHTS[:-1], "too few")])
def test_missing_or_short_data(data, message):
    path = external("w.bin")
    if data:
        put("source/w.bin", data)
    with pytest.raises(InvalidModelError, match=message):
        ort_convert.to_ort(path)
    assert ort_convert.inspect(path).external_initializer_count == 1


def test_a_side_file_is_no_output(converted):
    with pytest.raises(ConvertError, match="is also an input"):
        ort_convert.to_ort("source/model.onnx", "source/data/w.bin")


def test_a_model_in_memory_has_no_folder(converted):
    with pytest.raises(ort_convert.UnsupportedModelError, match="Pass the model's path"):
        ort_convert.dumps(onnx.load("source/model.onnx", load_external_data=False))
