"""No integer product can saturate on x86 without VNNI, and a huge bias keeps its kernel."""

import numpy as np
import pytest
from onnx import numpy_helper

import ort_convert
from tests.passes.optimizing.quantized.support import S8, Net, actions, converted, operators
from tests.support import floats, model, run, save


def codes(*shape, large):
    """Weights of which so many pairs along the second axis are too large."""
    array = np.random.default_rng(0).integers(-60, 61, shape).astype(S8)
    for n in range(large):
        array[n % shape[0], 2 * n % shape[1] :][:2] = -128 if n % 2 else 127
    return array


def stored_weights(data):
    """With the axis that is summed in second place."""
    tensors = ort_convert.loads(data, optimized=True).graph.initializer
    arrays = [numpy_helper.to_array(t) for t in tensors if len(t.dims) in (2, 3, 4)]
    return [a if a.ndim > 2 else a.T for a in arrays]


def can_saturate(array):
    rows = np.moveaxis(array, 1, -1).reshape(len(array), -1).astype(int)
    return array.dtype == S8 and (abs(rows[:, :-1:2] + rows[:, 1::2]) > 128).any()


def layer(op_type, weights, axis=None):
    net = Net()
    is_conv = op_type == "Conv"
    x = net.input(*((1, weights.shape[1], 4, 4) if is_conv else (3, weights.shape[1])))
    size = () if axis is None else len(weights)
    parameters = net.constant(np.full(size, 1e-3, "f")), net.constant(np.zeros(size, S8))
    stored = net.constant(weights if is_conv else weights.T)
    w = net.dequantize(stored, parameters, **({} if axis is None else {"axis": axis}))
    return net.output(net.pair(net.op(op_type, x, w)))


LAYERS = {
    "conv, few": ("Conv", codes(64, 64, 3, 3, large=3), S8),
    "conv, many": ("Conv", codes(64, 64, 3, 3, large=30), np.uint8),
    "conv, odd channels": ("Conv", codes(8, 3, 3, 3, large=1), np.uint8),
    "product, few": ("MatMul", codes(256, 256, large=5), S8),
    "product, many": ("MatMul", codes(256, 256, large=99), np.uint8),
    "gemm, few": ("Gemm", codes(256, 256, large=1), S8),
    "small": ("MatMul", codes(8, 16, large=1), np.uint8),
    "none": ("MatMul", codes(8, 16, large=0), S8),
}


@pytest.mark.parametrize(("op_type", "weights", "dtype"), LAYERS.values(), ids=LAYERS)
def test_a_group_gets_the_cheapest_form_that_cannot_saturate(op_type, weights, dtype):
    (stored,) = stored_weights(converted(layer(op_type, weights)))
    assert (stored.dtype, can_saturate(stored)) == (dtype, False)


@pytest.mark.parametrize("platform", ["arm", "web"])
def test_other_platforms_keep_the_weights(platform):
    source = layer("MatMul", codes(8, 16, large=1)).model()
    (stored,) = stored_weights(ort_convert.dumps(source, target_platform=platform))
    assert can_saturate(stored)


@pytest.mark.parametrize("large", [2, 99])
@pytest.mark.parametrize("is_fed", [False, True])
def test_a_dynamic_product_is_exact(large, is_fed):
    text = f"""g (float[N, 256] x {", int8[256, 256] w" * is_fed}) => (int32[] y) {{
        q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, z) }}"""
    weights, x = codes(256, 256, large=large).T, np.full((2, 256), 255, "f")
    source = model(text, w=weights)
    data = ort_convert.dumps(source)
    assert "keep_product_from_saturating" in ort_convert.to_ort(save(source)).optimizations
    assert ort_convert.loads(data) == source
    np.testing.assert_array_equal(run(data, x=x)[0], x.astype(int) @ weights)
    assert run(data, x=floats(0, 256))[0].shape == (0, 256)


def test_scales_per_channel_get_no_saved_fusion_and_a_warning():
    net = layer("Conv", codes(8, 4, 3, 3, large=1), axis=0)
    assert actions(converted(net, "standard")) == []
    (warning,) = ort_convert.to_ort(save(net.model()), optimize="standard").warnings
    assert "runs in float" in warning
    assert actions(ort_convert.dumps(net.model(), optimize="standard", target_platform="arm"))


@pytest.mark.parametrize("bias", [2**30 + 5, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("dead", [1e-8, 1e-25])
def test_the_bias_of_a_nearly_dead_channel_keeps_the_integer_kernel(bias, dead):
    net = Net()
    x, scales = net.input(1, 4, 5, 5), np.float32([0.01, dead, 0.01])
    w = net.dequantize(net.constant(codes(3, 4, 3, 3, large=0)), [net.constant(scales)], axis=0)
    steps = net.constant(scales * np.float32(net.scales[x]))
    b = net.dequantize(net.constant([5, bias, -9], np.int32), [steps], axis=0)
    assert "QLinearConv" in operators(converted(net.output(net.pair(net.op("Conv", x, w, b)))))


def test_a_layer_that_stays_in_float_gets_a_warning():
    net = Net()
    y = net.op("Conv", net.input(1, 4, 5, 5), net.weights(3, 4, 3, 3), net.floats(3))
    (warning,) = ort_convert.to_ort(save(net.output(net.pair(y)).model())).warnings
    assert warning.endswith("which is slower: the bias is not constant.")
