"""The models that try our fusions in other runtimes do fuse, and each fusion can be undone."""

import numpy as np
import onnx
import pytest

import ort_convert
from scripts.check.runtimes_models import FUSIONS, LATER_FUSIONS, fusion_cases
from tests.support import NEWEST, op_types, run, tables


@pytest.mark.parametrize("case", fusion_cases(), ids=lambda case: case.name)
def test_the_fusion_fires_and_lifts_to_standard_operators(case):
    data = ort_convert.dumps(case.model, optimize="cpu", **NEWEST)
    assert (FUSIONS | LATER_FUSIONS)[case.name][2] in op_types(tables(data).graph)
    is_standard = not any(node.domain for node in case.model.graph.node)
    assert ort_convert.loads(data, portable=is_standard) == case.model
    portable = ort_convert.loads(data, optimized=True, portable=True)
    onnx.checker.check_model(portable, full_check=True)
    assert {node.domain for node in portable.graph.node} == {""}
    expected = run(case.model, **case.feeds)
    np.testing.assert_allclose(run(portable, **case.feeds), expected, rtol=1e-4, atol=1e-4)
