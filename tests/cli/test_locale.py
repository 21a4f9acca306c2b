"""A locale that knows only ASCII, with a model that has other letters."""

import json
import os
from pathlib import Path

import onnx

import ort_convert
from tests.support import posix, python, with_side_file

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
EACH = """
import json, sys
from ort_convert.cli import main
sys.stdout.isatty = lambda: True  # Then tables go through rich.
print(json.dumps([main(command.split()) for command in sys.argv[1:]]), file=sys.stderr)
"""
COMMANDS = [
    "to-ort m.onnx --depfile m.d",
    "to-ort m.onnx -o größe.ort --dim größe=2 --shape 入力=2,16",
    "to-ort . -o ü --update --json",
    "to-onnx m.ort -o back/",
    "to-onnx m.ort -o back/again.onnx",
    "verify m.onnx m.ort --run",
    "verify m.onnx größe.ort --run",
    "diff m.onnx m.ort",
    "inspect m.onnx --provider nnapi",
    "inspect größe.ort --graph",
    "validate m.onnx",
    "ops-config m.onnx -o é.config",
    "ops-config m.onnx --check é.config",
    "strip m.ort -o é.ort",
]


@posix("a locale that decides how files are named")
def test_every_command_works_in_an_ascii_locale():
    source = with_side_file("m.onnx", "重み.bin")
    proto = onnx.load(source, load_external_data=False)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "入力"
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "größe"
    source.write_bytes(proto.SerializeToString())
    result = python(EACH, *COMMANDS, env=os.environ | ASCII)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stderr.splitlines()[-1]) == [0] * len(COMMANDS), result.stderr
    assert Path("m.ort").read_bytes() == ort_convert.dumps(source)
    assert Path("back/重み.bin").read_bytes() == Path("重み.bin").read_bytes()
    assert Path("m.d").read_bytes().startswith("m.ort: m.onnx 重み.bin\n".encode())
    assert ort_convert.inspect("größe.ort").graph_inputs[0].shape == (2, 16)
