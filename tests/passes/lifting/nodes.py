"""Models of one node, and their portable form."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ort_convert
from tests.support import run

MS, NHWC = "com.microsoft.", "com.ms.internal.nhwc."


def u8(*shape):
    return np.random.default_rng(shape).integers(0, 255, shape, np.uint8)


def i8(*shape):
    return (u8(*shape) // 2).astype(np.int8) - 64  # Seven bits: x86 saturates sums of wider ones.


def case(label, *inputs, outputs=1, opsets=(12, 21), **attributes):
    """`outputs` is a count, or a mask of those that are used."""
    mask = [1] * outputs if isinstance(outputs, int) else outputs
    name = f"{label.rpartition('.')[2]}-{len(inputs)}-{'-'.join(attributes)}"
    return [
        pytest.param(label, inputs, mask, attributes, opset, id=f"{name}-{opset}")
        for opset in opsets
    ]


def single_node(label, inputs, mask, attributes, opset, results=None):
    """Inputs are fed, so nothing is folded. Outputs take their types from `results`."""
    domain, _, op_type = label.rpartition(".")
    feeds = {f"x{n}": np.asarray(value) for n, value in enumerate(inputs) if value is not None}
    names = [f"x{n}" * (value is not None) for n, value in enumerate(inputs)]
    outputs = [f"y{n}" * used for n, used in enumerate(mask)]
    node = helper.make_node(op_type, names, outputs, domain=domain, **attributes)

    def typed(name, array):
        return helper.make_tensor_value_info(
            name, numpy_helper.from_array(array).data_type, array.shape
        )

    used = list(filter(None, outputs))
    ends = map(typed, used, results) if results else (onnx.ValueInfoProto(name=n) for n in used)
    graph = helper.make_graph([node], "g", list(map(typed, feeds, feeds.values())), list(ends))
    opsets = [
        helper.make_opsetid(*pair)
        for pair in {domain: opset if "nhwc" in domain else 1, "": opset}.items()
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def assert_rewritten(source, feeds, expected):
    data = ort_convert.dumps(source, supplement=False, allow_unsupported=True, optimize=None)
    lifted = ort_convert.loads(data, portable=True)
    onnx.checker.check_model(lifted, full_check=True)
    assert [opset.domain for opset in lifted.opset_import] == [""]
    assert all(
        onnx.defs.has(node.op_type, lifted.opset_import[0].version) for node in lifted.graph.node
    )
    for ours, theirs in zip(run(lifted, **feeds), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        step = 1 if ours.dtype.kind in "iu" and ours.itemsize < 4 else 2e-5
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-5, atol=step)
