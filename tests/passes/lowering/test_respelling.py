"""Equivalents for nodes that a kernel rejects, or that an older release computes wrongly."""

from itertools import product

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import ort_convert
from tests.support import RELEASE, floats, model, needs, needs_opset, op_types, run, tables


def shape_text(array):
    name = {"float32": "float", "bool": "bool"}.get(array.dtype.name, array.dtype.name)
    return f"{name}{list(array.shape)}"


def of(body, feeds, opset=17, outputs="y", **weights):
    needs_opset(opset)
    inputs = ", ".join(f"{shape_text(array)} {name}" for name, array in feeds.items())
    declared = ", ".join(f"float {name}" for name in outputs.split())
    source = model(f"g ({inputs}) => ({declared}) {{ {body} }}", opset, **weights)
    for output in source.graph.output:
        output.ClearField("type")
    return source


def assert_computes(source, feeds, expected, levels=(None, "cpu"), **options):
    for level in levels:
        data = ort_convert.dumps(source, optimize=level, **{"runtime_version": RELEASE} | options)
        assert ort_convert.validate(data).problems == ()
        assert ort_convert.loads(data).SerializeToString() == source.SerializeToString()
        for actual, wanted in zip(run(data, **feeds), expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)
    return tables(data).graph


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ('y = Conv<auto_pad = "SAME_UPPER", dilations = [2, 3]>(x, w)', (1, 2, 6, 7)),
        (
            'y = Conv<auto_pad = "SAME_LOWER", dilations = [1, 3], strides = [2, 2]>(x, w)',
            (1, 2, 7, 7),
        ),
        ("y = MaxPool<kernel_shape = [3], dilations = [3], pads = [3, 3]>(x)", (1, 2, 7)),
        ("y = AveragePool<kernel_shape = [2], pads = [2, 3], count_include_pad = 1>(x)", (1, 2, 7)),
        ("y = GlobalAveragePool(x)", (1, 2, 2, 3, 2, 2)),
        ("y = Cast<to = 10, saturate = 0>(x)", (3,)),
    ],
)
def test_a_rejected_node_computes_what_the_standard_says(body, shape):
    if "strides" in body:
        needs("a reference that pads SAME by the right sizes", onnx="1.24")
    feeds = {"x": floats(*shape)}
    source = of(body, feeds, 19, w=floats(3, 2, 3, 2))
    assert_computes(source, feeds, ReferenceEvaluator(source).run(None, feeds))


def test_a_pool_never_pads_by_less_than_nothing():
    x = floats(1, 2, 4, 6)
    pool = 'y = MaxPool<kernel_shape = [1, 1], strides = [2, 2], auto_pad = "SAME_UPPER">(x)'
    assert_computes(of(pool, {"x": x}), {"x": x}, [x[..., ::2, ::2]])


@pytest.mark.parametrize(("size", "shape"), [(4, (2, 5, 3, 2)), (3, (2, 5, 3)), (2, (2, 5))])
def test_lrn_of_even_size_or_another_rank(size, shape):
    x = floats(*shape)
    spans = [slice(max(0, c - (size - 1) // 2), c + size // 2 + 1) for c in range(5)]
    sums = np.stack([np.square(x[:, span]).sum(1) for span in spans], 1)
    source = of(f"y = LRN<size = {size}, alpha = 0.5, bias = 2.0>(x)", {"x": x})
    assert_computes(source, {"x": x}, [x / (2 + 0.5 / size * sums) ** 0.75])


@pytest.mark.parametrize(("label", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_batchwise_layer_is_the_usual_one_transposed(label, gates):
    feeds = {"x": floats(3, 4, 2), "h": floats(3, 2, 5)}
    weights = {"w": floats(2, gates * 5, 2), "r": floats(2, gates * 5, 5)}
    node = f'y, last = {label}<direction = "bidirectional", {{}}>(x, w, r, , , h)'
    turned = {name: array.swapaxes(0, 1) for name, array in feeds.items()}
    y, last = run(of(node.format("hidden_size = 5"), turned, 17, "y last", **weights), **turned)
    source = of(node.format("layout = 1"), feeds, 17, "y last", **weights)
    assert_computes(source, feeds, [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


def test_a_mask_of_one_row_serves_every_query():
    feeds = {"x": floats(2, 2, 3, 4), "m": floats(2, 1, 1, 3)}
    rows = feeds | {"m": feeds["m"].repeat(3, 2)}
    node = "y = Attention(x, x, x, m)"
    assert_computes(of(node, feeds, 23), feeds, run(of(node, rows, 23), **rows))


def test_a_short_mask_hides_the_last_keys():
    feeds = {"x": floats(1, 2, 3, 4), "m": floats(3, 2)}
    whole = feeds | {"m": np.pad(feeds["m"], [(0, 0), (0, 1)], constant_values=-np.inf)}
    node = "y = Attention(x, x, x, m)"
    assert_computes(of(node, feeds, 24), feeds, run(of(node, whole, 24), **whole))


def test_an_integer_convolution_with_a_zero_point_for_each_filter():
    feeds, w = {"x": np.uint8([[[5, 200, 7]]])}, np.uint8([[[1, 255]], [[9, 0]]])
    source = of("y = ConvInteger(x, w, z, zs)", feeds, w=w, z=np.uint8(6), zs=np.uint8([1, 4]))
    assert_computes(source, feeds, [np.int32([[[194 * 254, 254], [-5 - 194 * 4, 194 * 5 - 4]]])])


def test_unpooling_over_four_axes():
    feeds = {"x": np.float32([[[[[[7, 8]]]]]]), "i": np.int64([[[[[[1, 2]]]]]])}
    node = "y = MaxUnpool<kernel_shape = [1, 1, 1, 2], strides = [1, 1, 1, 2]>(x, i)"
    assert_computes(of(node, feeds), feeds, [np.float32([[[[[[0, 7, 8, 0]]]]]])])


def test_a_scatter_that_adds_float16():
    feeds = {"x": np.float16([1, 2, 3]), "u": np.float16([4, 8])}
    source = of('y = ScatterND<reduction = "add">(x, i, u)', feeds, i=np.int64([[2], [2]]))
    assert_computes(source, feeds, [np.float16([1, 2, 15])])


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1,"])
def test_ceil_mode_becomes_padding_for_every_size(pool):
    needs("ceil_mode as the standard has it", onnxruntime="1.29")
    for width, stride, pad in ((2, 2, 1), (3, 3, 2), (1, 2, 0), (2, 3, 0)):
        node = f"{pool} kernel_shape = [{width}], strides = [{stride}], pads = [{pad}, {pad}]"
        source = model(
            f"g (float[1, 1, N] x) => (float[1, 1, M] y) {{ y = {node}, ceil_mode = 1>(x) }}"
        )
        data = ort_convert.dumps(source)
        assert not any(node.operation.get("ceil_mode") for node in tables(data).graph.nodes)
        for x in (floats(1, 1, size) for size in range(3, 8)):
            np.testing.assert_allclose(run(data, x=x)[0], run(source, x=x)[0], atol=1e-6)


def test_ceil_mode_in_a_branch_has_the_size_that_the_runtime_plans():
    pool = "MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)"
    branch = f"b () => (float[?, ?, ?] o) {{ o = {pool} }}"
    feeds = {"x": np.float32([[[1, 2, 3, 4, 5]]]), "c": np.array([True])}
    source = of(f"y = If(c) <then_branch = {branch}, else_branch = {branch}>", feeds)
    assert_computes(source, feeds, [np.float32([[[1, 3, 5]]])])


def test_a_gain_and_a_bias_get_the_normalised_shape():
    x = floats(2, 4, 3)
    normal = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 1e-5)
    for gain, bias in product((floats(3), floats(12)), (floats(4, 1), np.float32(2))):
        source = of("y = LayerNormalization<axis = 1>(x, g, b)", {"x": x}, g=gain, b=bias)
        expected = normal * gain.reshape(-1, 3) + bias
        graph = assert_computes(source, {"x": x}, [expected], runtime_version="1.15")
        assert [graph.types[name].shape for name in graph.nodes[0].inputs[1:]] == [(4, 3)] * 2


def test_a_float16_norm_whose_gain_broadcasts_is_not_inlined():
    feeds = {"x": floats(3, 3, 3).astype(np.float16)}
    source = of("y = LayerNormalization<axis = 1>(x, g)", feeds, g=np.float16([1, 2, 3]))
    data = ort_convert.dumps(source, runtime_version="1.15", optimize=None)
    assert "LayerNormalization" in op_types(tables(data).graph)


def test_negative_axes_of_resize_count_from_the_front():
    x = floats(1, 2, 2, 3)
    source = of("y = Resize<axes = [-1]>(x, , s)", {"x": x}, 18, s=np.float32([2]))
    assert_computes(source, {"x": x}, [x.repeat(2, -1)], runtime_version="1.15")


def test_a_float16_clip_gets_both_bounds():
    feeds = {"x": np.float16([-2, 3, 65504, np.inf])}
    source = of("y = Clip(x, low)", feeds, low=np.float16(1))
    expected = np.float16([1, 3, 65504, 65504])
    graph = assert_computes(source, feeds, [expected], runtime_version="1.19")
    assert len(graph.nodes[0].inputs) == 3
    assert ort_convert.to_ort(source, "m.ort", optimize=None).oldest_runtime == "1.20"


def test_float16_is_quantised_to_the_nearest_step():
    feeds = {"x": np.float16([1.4, -1.4, 10.6, -30.7])}
    source = of("y = QuantizeLinear(x, s, z)", feeds, 19, s=np.float16(0.5), z=np.int8(3))
    graph = assert_computes(source, feeds, [np.int8([6, 0, 24, -58])], runtime_version="1.20")
    assert op_types(graph)[0] == "Cast"
    assert ort_convert.to_ort(source, "m.ort", optimize=None).oldest_runtime == "1.30"
