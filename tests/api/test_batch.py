"""`convert_all` on any executor."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ort_convert
from tests.support import (
    branching,
    linear,
    save,
)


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
