"""Four-bit products whose last block is cut short, for a file that suits both ARM and the web."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import ort_convert
from tests.support import floats, model, needs_opset, run, tables

DEPTH, WIDTH = 512, 512


def product(dims):
    needs_opset(21)
    proto = model(
        f"""g (float[{dims}] x) => (float[] y) {{
        w = DequantizeLinear<axis=0, block_size=32>(codes, scales) y = MatMul(x, w) }}""",
        opset=21,
        ir=10,
        scales=abs(floats(DEPTH // 32, WIDTH)) + np.float32(0.1),
    )
    packed = np.random.default_rng(0).bytes(DEPTH * WIDTH // 2)
    codes = helper.make_tensor("codes", TensorProto.INT4, (DEPTH, WIDTH), packed, raw=True)
    proto.graph.initializer.append(codes)
    return proto


def depths(data):
    nodes = tables(data).graph.nodes
    return [node.operation.get("K") for node in nodes if node.operation.op_type == "MatMulNBits"]


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (0, 3), (2, 0)])
def test_the_last_row_of_weights_still_counts(shape):
    proto = product(", ".join([*"NM"[: len(shape)], str(DEPTH)]))
    data = ort_convert.dumps(proto)
    assert depths(data) == [DEPTH - 1]
    x = floats(*shape, DEPTH)
    x[..., -1] *= 30
    (actual,), (expected,) = run(data, x=x), run(proto, x=x)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=0.02 * abs(expected).max(initial=0))


@pytest.mark.parametrize("platform", ["amd64", "arm", "web"])
def test_a_named_platform_keeps_whole_blocks(platform):
    data = ort_convert.dumps(product(f"N, {DEPTH}"), target_platform=platform)
    assert depths(data) == [DEPTH]
