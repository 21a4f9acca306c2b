"""A weight of many parts is read a fixed number of times, and shows its progress."""

import errno
import sys
import tempfile
from collections import Counter

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert.cli import progress
from ort_convert.graph.streams import tiles
from ort_convert.graph.streams.progress import ONE_WEIGHT
from ort_convert.graph.streams.source import Source
from tests.support import floats, model, save


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(tiles, "CHUNK_SIZE", 1 << 12)
    monkeypatch.setattr(tiles, "PART_SIZE", 1 << 14)
    monkeypatch.setattr(tiles, "BAND_SIZE", 1 << 14)


def transposing(rows, is_typed_half=False):
    text = "g (int64[N] x) => ({}[] y) {{ t = Transpose(w) y = Gather(t, x) }}"
    if not is_typed_half:
        return save(model(text.format("float"), w=floats(rows, 256)))
    source, bits = model(text.format("float16")), floats(rows, 256).astype("f2").view(np.uint16)
    weight = source.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT16)
    weight.dims.extend(bits.shape)
    weight.int32_data.extend(bits.ravel().tolist())
    return save(source)


@pytest.mark.parametrize("is_typed_half", [False, True])
def test_the_reading_grows_as_the_weight_does(monkeypatch, is_typed_half):
    read, counts = Source._read_file, Counter()

    def counted(source, offset, length):
        counts[source.path and source.path.suffix] += length
        return read(source, offset, length)

    def bytes_read(rows):
        counts.clear()
        assert ort_convert.to_ort(source := transposing(rows, is_typed_half)).nodes_after == 1
        ort_convert.to_onnx("model.ort", "back.onnx")
        assert source.with_stem("back").read_bytes() == source.read_bytes()
        return np.array([counts[".onnx"], counts[".ort"]])

    monkeypatch.setattr(Source, "_read_file", counted)
    assert (bytes_read(1024) < 4.4 * bytes_read(256)).all()


def test_a_full_temporary_folder_is_named(cli, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    status, _, errors = cli("to-ort", transposing(256))
    assert (status, f"{tempfile.gettempdir()}: No space left" in errors) == (1, True)


@pytest.mark.parametrize(
    ("command", "stage"),
    [
        ("to-ort model.onnx", ONE_WEIGHT),
        ("to-onnx model.ort", ONE_WEIGHT),
        ("validate chain.onnx", "optimising"),
        ("validate chain.onnx --optimize none", "checking"),
        ("validate chain.ort", "reading"),
    ],
)
def test_the_bar_moves(cli, monkeypatch, command, stage):
    from rich.progress import Progress

    ort_convert.to_ort(transposing(320))
    steps = " ".join(f"x{n + 1} = Sin(x{n})" for n in range(20))
    ort_convert.to_ort(save(model(f"g (float[1] x0) => (float[] x20) {{ {steps} }}"), "chain.onnx"))
    frames = []
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "SECONDS_PER_FRAME", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(Progress, "update", lambda *_, **frame: frames.append(frame))
    assert cli(*command.split())[0] == 0
    assert len({frame["completed"] for frame in frames if frame["description"] == stage}) > 1
