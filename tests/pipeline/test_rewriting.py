"""ORT files, written again."""

from pathlib import Path

import numpy as np
import pytest

import ort_convert
from tests.support import (
    conv,
    floats,
    linear,
    model,
    op_types,
    run,
    tables,
    written_by_runtime,
)

IMAGE = floats(1, 8, 6, 6)


def test_rewriting_aligns_and_gives_one_result(cli):
    results = {ort_convert.dumps(written_by_runtime(conv())) for _ in range(4)}
    assert cli("to-ort", "theirs.ort", "-o", "ours.ort")[0] == 0
    assert results == {Path("ours.ort").read_bytes()} == {ort_convert.dumps("ours.ort")}
    assert ort_convert.inspect("ours.ort").alignment == 64
    np.testing.assert_equal(run("ours.ort", x=IMAGE), run(conv(), x=IMAGE))


def test_rewriting_our_own_file_keeps_its_supplement():
    assert ort_convert.dumps(ort_convert.dumps(linear())) == ort_convert.dumps(linear())


def test_a_file_of_ours_that_a_minimal_build_fails_on_is_not_passed_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ort_convert.target.checks.wiring.derive_edges", lambda _: ({}, {}))
        faulty = ort_convert.dumps(conv(), optimize=None)
    with pytest.raises(ort_convert.UnsupportedModelError, match=r"graph.node.*Add --optimize cpu"):
        ort_convert.dumps(faulty)
    assert ort_convert.dumps(faulty, optimize="cpu") == ort_convert.dumps(conv())


def test_the_target_platform_arm_accepts_what_only_arm_has():
    text = "g (float16[1, 8, 6, 6] x) => (float16[1, 16, 4, 4] y) { y = Conv(x, w) }"
    source = model(text, w=floats(16, 8, 3, 3).astype("f2"))
    kept = ort_convert.dumps(source, allow_unsupported=True, supplement=False, optimize=None)
    with pytest.raises(ort_convert.UnsupportedModelError, match="--target-platform arm"):
        ort_convert.dumps(kept)
    assert op_types(tables(ort_convert.dumps(kept, target_platform="arm")).graph) == ["Conv"]
