"""When the machine fails, the old output survives and no partial file bears its name."""

import errno
import itertools
import os
import stat
import tracemalloc
from pathlib import Path

import pytest

import ort_convert
from ort_convert.formats.storage import atomic
from ort_convert.formats.storage.external import SideFiles
from ort_convert.graph.streams.source import Source
from tests.support import floats, model, posix, python, save, with_side_file


def heavy(rows=300):
    return model("g (float[N] x) => (float[300] y) { y = MatMul(x, w) }", w=floats(rows, 300))


@pytest.fixture(params=["to-ort", "to-onnx", "strip"])
def command(request):
    source = save(heavy())
    if request.param != "to-ort":
        source = ort_convert.to_ort(source).destination
    Path("out").write_bytes(b"old")
    return [request.param, str(source), "-o", "out"]


def assert_unharmed():
    assert Path("out").read_bytes() == b"old"
    assert not [name for name in os.listdir() if name.endswith(".tmp")]


def after_first_piece(monkeypatch, action):
    write_pieces = atomic.write_pieces

    def interrupted(file, pieces):
        file.write(b"started")
        action()
        write_pieces(file, pieces)

    monkeypatch.setattr(atomic, "write_pieces", interrupted)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@posix("resource limits")
def test_full_disk(command):
    code = (
        "import resource as r, sys; from ort_convert.cli import main; "
        "sys.dont_write_bytecode = True; r.setrlimit(r.RLIMIT_FSIZE, (99999, 99999)); "
        "sys.exit(main())"
    )
    result = python(code, *command)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "out: File too large" in result.stderr
    assert_unharmed()


def test_read_only_folder(cli, command, monkeypatch):
    # Simulated, because modes do not bind root.
    monkeypatch.setattr(
        atomic, "open", failing(PermissionError(errno.EACCES, "Permission denied")), raising=False
    )
    status, _, errors = cli(*command)
    assert status == 1
    assert "out: Permission denied" in errors
    assert_unharmed()


def test_ctrl_c(cli, command, monkeypatch):
    after_first_piece(monkeypatch, failing(KeyboardInterrupt()))
    assert cli(*command) == (130, "", "interrupted\n")
    assert_unharmed()


def test_kill_in_mid_write(command):
    code = (
        "import os; from ort_convert import cli; from ort_convert.formats.storage import atomic; "
        "atomic.write_pieces = lambda file, _: (file.write(b'part'), file.flush(), os._exit(9)); "
        "cli.main()"
    )
    assert python(code, *command).returncode == 9
    assert Path("out").read_bytes() == b"old"


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 2000), lambda path: os.utime(path, (0, 0))]
)
def test_source_that_changes_while_being_read(cli, command, monkeypatch, change):
    after_first_piece(monkeypatch, lambda: change(command[1]))
    status, _, errors = cli(*command)
    assert status == 1
    assert "changed while it was being read" in errors
    assert_unharmed()


def replace(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


def rewrite_keeping_the_date(path, data):
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@posix("a change time, and to replace an open file")
@pytest.mark.parametrize("change", [replace, rewrite_keeping_the_date])
@pytest.mark.parametrize("is_external", [False, True])
def test_weights_that_change_at_any_moment_are_never_mixed(monkeypatch, change, is_external):
    text = "g (float[N, 96] x) => (float[] y) { t = Transpose(v) h = MatMul(x, t) y = Add(h, w) }"
    path, versions = Path("data" if is_external else "model.onnx"), []
    for seed in (1, 0):
        source = model(text, v=floats(96, 96, seed=seed), w=floats(96, 96, seed=seed + 2))
        Path("data").unlink(missing_ok=True)
        save(source, save_as_external_data=is_external, location="data")
        versions.append(path.read_bytes())
    expected, refusals = ort_convert.dumps("model.onnx"), []

    def counting(read):
        def counted(*arguments):
            nonlocal reads_left
            if (reads_left := reads_left - 1) == 0:
                change(path, versions[0])
            return read(*arguments)

        return counted

    monkeypatch.setattr(Source, "_read_file", counting(Source._read_file))
    for moment in itertools.count(1):
        reads_left = moment
        path.write_bytes(versions[1])
        try:
            data = ort_convert.dumps("model.onnx")
        except ort_convert.InvalidModelError as error:
            refusals.append(error.cause)
            continue
        if reads_left > 0:
            break
        assert data in (expected, ort_convert.dumps("model.onnx"))
    assert refusals and all("changed while it was being read" in cause for cause in refusals)


@posix("symbolic links")
def test_a_folder_that_is_swapped_gives_no_old_graph_with_new_weights(monkeypatch):
    for name in ("old", "new"):
        with_side_file(f"{name}/m.onnx", "data")
    os.symlink("old", "current")
    find = SideFiles._find

    def swapping(*arguments):
        os.remove("current")
        os.symlink("new", "current")
        return find(*arguments)

    monkeypatch.setattr(SideFiles, "_find", swapping)
    with pytest.raises(ort_convert.InvalidModelError, match="changed while"):
        ort_convert.dumps("current/m.onnx")


@pytest.mark.parametrize("verb", ["to-ort", "to-onnx"])
def test_output_equal_to_input(cli, verb):
    source = (
        save(heavy())
        if verb == "to-ort"
        else Path(ort_convert.to_ort(heavy(), "m.ort").destination)
    )
    before = source.read_bytes()
    os.link(source, "alias")
    for output in (source, "alias"):
        status, _, errors = cli(verb, source, "-o", output)
        assert (status, "is also an input" in errors, source.read_bytes()) == (1, True, before)


@posix("modes and named pipes")
def test_new_files_follow_the_umask_and_special_files_stay(cli, command):
    previous = os.umask(0o027)
    try:
        assert cli(*command)[0] == 0
    finally:
        os.umask(previous)
    assert stat.S_IMODE(os.stat("out").st_mode) == 0o640
    os.mkfifo("pipe")
    assert cli(*command[:-1], "pipe")[0] == 1
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_weights_are_never_held_whole():
    save(heavy(20_000))  # 24 MB
    ort_convert.verify(save(heavy(), "warm.onnx"))
    tracemalloc.start()
    try:
        ort_convert.to_ort("model.onnx")
        ort_convert.to_onnx("model.ort")
        assert ort_convert.verify("model.onnx", "model.ort").identical
        assert ort_convert.diff("model.onnx", "model.ort") == ()
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_the_library_raises_the_usual_os_errors():
    with pytest.raises(FileNotFoundError):
        ort_convert.to_ort("absent.onnx")
    with pytest.raises(FileNotFoundError, match=r"no/m.ort"):
        ort_convert.to_ort(heavy(), "no/m.ort")
