"""What `to-ort --depfile` writes, and what the build tools make of it."""

import errno
import os
import shutil
import time
from pathlib import Path

import onnx
import pytest

import ort_convert
from tests.cli.builds import age, build, configure, status_of
from tests.support import floats, linear, model, posix, save, with_side_file

pytestmark = posix("Make's shell, links, and names with any character")
NAMES = [
    *(f"w{character}0" for character in ":#$&'\"[]*?;=%|\\`<^\t"),
    *("onnx::MatMul_1", "w ", "w:", "w&", "w(0)", "~", "-lm", ".IGNORE", "w\nall: ; touch acted"),
    *("plain", "a b", "重み"),
]
# In place of the conversion, which would take most of the time.
COMMAND = "sh convert.sh"
SCRIPT = "touch m.ort; cp written.d m.d; echo >> runs"


def with_side_files(names):
    weights = {f"w{number}": floats(4) for number in range(len(names))}
    proto = model(
        f"g (float[4] x) => (float[4] y) {{ y = Sum(x, {','.join(weights)}) }}", **weights
    )
    for tensor, name in zip(proto.graph.initializer, names, strict=True):
        Path(name).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, name)
        tensor.ClearField("raw_data")
    Path("m.onnx").write_bytes(proto.SerializeToString())


def listed(depfile):
    """The inputs of its first output, for paths without spaces."""
    return list(map(Path, Path(depfile).read_text().splitlines()[0].split()[1:]))


@pytest.mark.parametrize("tool", ["make", "ninja", "cmake make", "cmake ninja"])
def test_each_tool_follows_a_side_file_of_any_name(cli, tool):
    with_side_files(NAMES)
    top, command = Path.cwd(), [tool]
    age(*top.iterdir())
    Path("Makefile").write_text(f"m.ort: m.onnx\n\t{COMMAND}\n-include m.d\n")
    Path("build.ninja").write_text(
        f"rule r\n  command = {COMMAND}\n  depfile = m.d\nbuild m.ort: r m.onnx\n"
    )
    if is_cmake := tool.startswith("cmake"):
        rules = f"add_custom_command(OUTPUT m.ort COMMAND {COMMAND} DEPENDS m.onnx DEPFILE m.d)\n"
        command = configure(rules + "add_custom_target(models ALL DEPENDS m.ort)", tool.split()[1])
        os.chdir("out")
    source = top / "m.onnx" if is_cmake else "m.onnx"
    assert cli("to-ort", source, "-o", "m.ort", "--depfile", "written.d")[0] == 0
    os.remove("m.ort")
    Path("convert.sh").write_text(SCRIPT)
    runs = Path("runs").absolute()
    os.chdir(top)

    def rebuilds():
        runs.write_text("")
        build(*command)
        return bool(runs.read_text())

    assert (rebuilds(), rebuilds()) == (True, False)
    # Only CMake with Make is slow enough to need a choice.
    for name in NAMES[::10] if tool == "cmake make" else NAMES:
        before = os.path.getmtime(name)
        os.utime(name, (time.time() + 10,) * 2)
        assert rebuilds(), name
        os.utime(name, (before, before))
    assert (rebuilds(), list(top.rglob("acted"))) == (False, [])


def test_a_copy_of_the_tree_follows_its_own_files(cli, monkeypatch):
    with_side_file("one/it's/m.onnx", "w.bin")
    monkeypatch.chdir("one")
    assert cli("to-ort", "it's/m.onnx", "-o", "m.ort", "--depfile", "deps/m.d")[0] == 0
    shutil.copytree(".", "../two", symlinks=True)
    monkeypatch.chdir("../two")
    followed = [path.resolve() for path in listed("deps/m.d")]
    assert followed == [Path("it's", name).resolve() for name in ("m.onnx", "w.bin")]


def test_a_path_that_climbs_out_of_a_link_survives_being_shortened(cli):
    source = save(linear(), "store/m.onnx")
    os.mkdir("store/inner")
    os.symlink("store/inner", "link")
    assert cli("to-ort", "link/../m.onnx", "-o", "m.ort", "--depfile", "m.d")[0] == 0
    assert source.samefile(os.path.normpath(listed("m.d")[0]))


def test_without_links_a_name_is_escaped_for_make_or_refused(cli, monkeypatch):
    monkeypatch.setattr("ort_convert.cli.depfile.CAN_LINK", False)
    assert cli("to-ort", with_side_file("m.onnx", "a #$"), "--depfile", "m.d")[0] == 0
    assert Path("m.d").read_text().splitlines()[0] == r"m.ort: m.onnx a\ \#$$"
    status, _, errors = cli("to-ort", with_side_file("n.onnx", "w;x"), "--depfile", "n.d")
    assert (status, "a depfile cannot hold" in errors, Path("n.ort").exists()) == (1, True, False)


@pytest.mark.parametrize("output", ["m\nall: ; touch acted", "m;x", "a=b", "m%", "m|x"])
def test_an_output_that_make_would_act_on_is_refused(cli, output):
    status, _, errors = cli("to-ort", save(linear()), "-o", output, "--depfile", "m.d")
    assert (status, "a depfile cannot hold" in errors, os.listdir()) == (1, True, ["model.onnx"])


def test_the_report_names_side_files():
    source = with_side_file("models/m.onnx", "w.bin")
    assert ort_convert.to_ort(source).side_files == (str(Path("models/w.bin")),)
    assert ort_convert.to_ort(save(linear())).side_files == ()


def test_a_model_that_is_a_link_has_its_side_file_beside_the_target(cli):
    with_side_file("store/m.onnx", "w.bin")
    os.symlink("store/m.onnx", "link.onnx")
    for _ in range(2):
        assert cli("to-ort", "link.onnx", "--depfile", "m.d")[0] == 0
        assert cli("ops-config", "link.onnx", "-o", "m.config")[0] == 0
        assert listed("m.d") == [Path("link.onnx"), Path("store/w.bin")]
    for command in ("to-ort", "ops-config"):
        assert "also an input" in cli(command, "link.onnx", "-o", "store/w.bin")[2]


@pytest.mark.parametrize("depfile", ["m.onnx", "w.bin", "m.ort"])
def test_the_depfile_replaces_no_other_file(cli, depfile):
    assert cli("to-ort", with_side_file("m.onnx", "w.bin"))[0] == 0
    before = Path(depfile).read_bytes()
    status, _, errors = cli("to-ort", "m.onnx", "--depfile", depfile)
    assert (status, "also an input" in errors, Path(depfile).read_bytes()) == (1, True, before)


@pytest.mark.parametrize(
    "depfile",
    [
        *("models", "new/", "file/m.d", "file/new/m.d", "dangling/m.d", "pipe"),
        *("out", "out/m.ort/m.d", "out/.ort-convert.json"),
        pytest.param("new/" + "m" * 300, id="too long"),
    ],
)
def test_a_depfile_that_cannot_be_written_stops_the_work(cli, depfile):
    save(linear(), "models/m.onnx")
    Path("file").touch()
    os.symlink("nowhere", "dangling")
    os.mkfifo("pipe")
    before = sorted(Path().rglob("*"))
    status, _, errors = cli("to-ort", "models", "-o", "out", "--update", "--depfile", depfile)
    assert (status, depfile in errors, sorted(Path().rglob("*"))) == (1, True, before)


@pytest.mark.parametrize("call", ["touch", "symlink_to"])
def test_a_folder_that_takes_no_file_or_no_link_stops_the_work(cli, monkeypatch, call):
    def refuse(*_, **__):  # Modes do not stop root.
        raise PermissionError(errno.EACCES, "Permission denied")

    source = with_side_file("m.onnx", "w:0")
    monkeypatch.setattr(Path, call, refuse)
    status, _, errors = cli("to-ort", source, "--depfile", "deps/m.d")
    assert (status, "deps" in errors, sorted(os.listdir())) == (1, True, ["m.onnx", "w:0"])


def test_a_depfile_covers_a_folder_also_when_nothing_is_converted(cli):
    with_side_file("models/a.onnx", "w.bin")
    save(linear(), "models/b.onnx")
    texts = []
    for _ in range(2):
        assert cli("to-ort", "models", "-o", "out", "--update", "--depfile", "deps/all.d")[0] == 0
        texts.append(Path("deps/all.d").read_text())
        os.remove("deps/all.d")
    side_file = "models/w.bin"
    lines = [f"out/a.ort: models/a.onnx {side_file}", f"{side_file}:", "out/b.ort: models/b.onnx"]
    assert texts == ["\n".join(lines) + "\n"] * 2


def test_the_old_output_of_a_model_that_fails_stays_due(cli):
    with_side_file("models/a.onnx", "w.bin")
    save(linear(), "models/b.onnx")
    command = ("to-ort", "models", "-o", "out", "--jobs", "1", "--depfile", "all.d")
    Path("Makefile").write_text("out/a.ort:\n\tfalse\ninclude all.d\n")
    assert (cli(*command)[0], status_of("make", "--question")) == (0, 0)
    os.remove("models/w.bin")
    assert (cli(*command)[0], status_of("make", "--question")) == (1, 1)
