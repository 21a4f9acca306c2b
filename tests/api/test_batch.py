"""`convert_all` on any executor."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ort_convert
from ort_convert.cli import main
from tests.support import branching, floats, linear, model, save


def assert_converts_all(executor):
    save(linear(), "zoo/a.onnx")
    Path("zoo/b.onnx").write_bytes(b"")
    good, bad = ort_convert.convert_all("zoo", output_dir="out", executor=executor)
    assert (good.destination, good.error, "empty" in bad.error) == (
        str(Path("out/a.ort")),
        None,
        True,
    )
    assert Path("out/a.ort").read_bytes() == ort_convert.dumps(linear())
    save(branching(), "zoo/b.onnx")
    assert [
        report.error
        for report in ort_convert.convert_all(["zoo"], output_dir="out", executor=executor)
    ] == [None, None]


def test_convert_all_on_threads():
    with ThreadPoolExecutor(2) as executor:
        assert_converts_all(executor)


def test_convert_all_on_dask():
    from distributed import Client

    with Client(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        assert_converts_all(client.get_executor())


def test_weights_that_several_models_hold_are_counted(capsys):
    text = "g (float[N, 512] x) => (float[] y) { h = MatMul(x, u) r = Relu(h) y = MatMul(r, v) }"
    shared, tuned = floats(512, 512), floats(512, 512)
    tuned[-1] += 1  # It starts as the shared one does.
    for seed, (name, u) in enumerate({"decoder": shared, "twin": shared, "other": tuned}.items()):
        save(model(text, u=u, v=floats(512, 64, seed=seed)), f"models/{name}.onnx")
    decoder, other, twin = (
        report.notes for report in ort_convert.convert_all("models", optimize=None)
    )
    assert decoder == twin and not other
    assert "1,048,576 bytes" in decoder[0] and "merged export" in decoder[0]
    assert main(["to-ort", "models", "--jobs", "1"]) == 0
    assert capsys.readouterr().err.count("1,048,576 bytes") == 1
