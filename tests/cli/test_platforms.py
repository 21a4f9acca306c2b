"""The habits of macOS and Windows, as far as any machine can show them."""

import errno
import os
from pathlib import Path

import onnx
import pytest

import ort_convert
from ort_convert.running import session as runtime
from tests.support import floats, linear, model, python, save

MAIN = "import sys; from ort_convert.cli import main; sys.exit(main(sys.argv[1:]))"


def test_a_folder_with_the_notes_of_macos_converts(cli):
    save(linear(), "models/a.onnx")
    Path("models/._a.onnx").write_bytes(b"\0\5\26\7 Mac OS X")
    status, printed, _ = cli("to-ort", "models")
    assert (status, printed.startswith("1 model converted")) == (0, True)


@pytest.mark.parametrize("command", ["inspect", "inspect --graph", "validate --json", "to-ort"])
def test_a_cp1252_pipe_takes_any_name(command):
    proto = linear()
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "入力"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = python(
        MAIN, *command.split(), save(proto, "モデル.onnx"), env=environment, errors="replace"
    )
    assert result.returncode == 0, result.stderr


def test_workers_start_under_spawn():
    for name in "ab":
        save(linear(), f"models/{name}.onnx")
    code = f"import multiprocessing as m; m.set_start_method('spawn'); {MAIN}"
    assert python(code, "to-ort", "models", "--jobs", "2").returncode == 0
    assert Path("models/b.ort").read_bytes() == ort_convert.dumps(linear())


def test_side_files_that_differ_by_case_are_not_written():
    Path("a").touch()
    if Path("A").exists():
        pytest.skip("needs a file system that tells cases apart, to hold the source")
    proto = model("g (float[4] x) => (float[4] y) { y = Sum(x, a, A) }", a=floats(4), A=floats(4))
    save(proto, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    ort_convert.to_ort("model.onnx")
    os.mkdir("back")
    with pytest.raises(ort_convert.UnsupportedModelError, match="only by case"):
        ort_convert.to_onnx("model.ort", "back/model.onnx")
    assert os.listdir("back") == []
    assert onnx.numpy_helper.to_array(ort_convert.load("model.ort").graph.initializer[1]).size == 4


def test_a_file_in_use_is_named(monkeypatch):
    def refuse(source, destination):
        raise PermissionError(errno.EACCES, "Access is denied", str(source))

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(PermissionError, match="denied") as caught:
        ort_convert.to_ort(save(linear()))
    assert (caught.value.filename, os.listdir()) == ("model.ort", ["model.onnx"])


@pytest.mark.parametrize(("given", "kept"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_has_chosen(monkeypatch, given, kept):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if given:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given)
    runtime.require()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == kept


def test_an_opset_beyond_the_installed_onnx_asks_for_an_upgrade(monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 16)
    with pytest.raises(ort_convert.UnsupportedModelError, match=r"opset 17 .* --upgrade onnx"):
        ort_convert.dumps(linear())
