"""Each portable rule, numerically, against the runtime's own kernel."""

import numpy as np
import pytest

import ort_convert
from ort_convert.passes.lifting.rules import RULES
from tests.passes.lifting import packed_cases
from tests.passes.lifting.nodes import MS, NHWC, assert_rewritten, case, i8, single_node, u8
from tests.support import floats as f
from tests.support import model, needs, run

Q = (np.float32(0.05), np.uint8(120))
Q_OUT = (np.float32(0.08), np.uint8(110))
SIGNED = (np.float32(0.05), np.int8(-3))
IDS = np.int32([[1, 4, 2], [0, 3, 3]])
ATTENTION = (f(2, 3, 8), f(8, 24) / 3, f(24))
PAST = f(2, 2, 2, 4, 4)
QKV = (f(2, 3, 8), f(2, 4, 8), f(2, 4, 8, seed=1))
KEPT = np.int32([[1, 1, 0], [1, 0, 0]])
INFINITE = {"num_heads": 2, "mask_filter_value": -np.inf, "opsets": [17]}
PRODUCT = (MS + "MatMulIntegerToFloat", u8(3, 4), i8(4, 5))
ROWS, COLUMNS = abs(f(3, 1)) / 9, abs(f(5)) / 9
OLD = (9, 12)
CASES = [
    *case(MS + "Gelu", f(3, 4), opsets=(9, 21)),
    *case(MS + "BiasGelu", f(3, 4), f(4)),
    *case(MS + "FastGelu", f(3, 4)),
    *case(MS + "FastGelu", f(3, 4), f(4)),
    *case(MS + "QuickGelu", f(3, 4), alpha=1.3),
    *case(
        MS + "FusedConv",
        f(1, 2, 5, 5),
        f(4, 1, 3, 3),
        f(4),
        activation="Relu",
        group=2,
        pads=[1] * 4,
    ),
    *case(
        MS + "FusedConv",
        f(1, 2, 5, 5),
        f(4, 2, 3, 3),
        None,
        f(1, 4, 3, 3),
        activation="Clip",
        activation_params=[-0.5, 2.0],
        opsets=(8, 21),
    ),
    *case(
        MS + "FusedConv",
        f(1, 2, 7),
        f(4, 2, 3),
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
    ),
    *case(
        MS + "FusedGemm",
        f(3, 4),
        f(5, 4),
        f(5),
        activation="LeakyRelu",
        activation_alpha=0.2,
        transB=1,
        alpha=0.5,
    ),
    *case(
        MS + "FusedGemm",
        f(3, 4),
        f(4, 5),
        activation="Selu",
        activation_alpha=1.2,
        activation_gamma=0.7,
        opsets=(9, 21),
    ),
    *case(
        MS + "FusedGemm",
        f(3, 4),
        f(4, 5),
        activation="ScaledTanh",
        activation_alpha=1.2,
        activation_beta=0.7,
    ),
    *case(MS + "FusedMatMul", f(2, 4, 3), f(2, 5, 4), transA=1, transB=1, alpha=0.3),
    *case(MS + "FusedMatMul", f(3, 2, 6, 4), f(5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1),
    *case(MS + "TransposeMatMul", f(4, 3), f(4, 5), transA=1),
    *case(
        MS + "SkipLayerNormalization",
        f(2, 3, 8),
        f(2, 3, 8, seed=1),
        f(8),
        f(8, seed=1),
        f(8, seed=2),
        outputs=[1, 0, 0, 1],
    ),
    *case(MS + "SkipLayerNormalization", f(2, 3, 8), f(3, 8), f(8), epsilon=0.1),
    *case(
        MS + "SkipSimplifiedLayerNormalization",
        f(2, 3, 8),
        f(2, 3, 8, seed=1),
        f(8),
        f(8, seed=1),
        outputs=[1, 0, 0, 1],
    ),
    *case(
        "LayerNormalization", f(2, 3, 8), f(3, 8), f(3, 8, seed=1), axis=1, outputs=3, opsets=OLD
    ),
    *case("LayerNormalization", f(2, 8), f(8), misspelt=0.5, opsets=[12]),
    *case("SimplifiedLayerNormalization", f(2, 8), f(8), misspelt=0.5, opsets=[12]),
    *case("SimplifiedLayerNormalization", f(2, 3, 8), f(8), outputs=2, epsilon=0.01),
    *case(
        MS + "EmbedLayerNormalization",
        IDS,
        IDS % 2,
        f(5, 8),
        f(4, 8),
        f(2, 8),
        f(8),
        f(8, seed=1),
        np.int32([[1, 1, 0], [1, 0, 0]]),
        outputs=3,
        opsets=(9, 21),
    ),
    *case(
        MS + "EmbedLayerNormalization",
        IDS,
        None,
        f(5, 8),
        f(4, 8),
        None,
        f(8),
        f(8, seed=1),
        None,
        IDS % 3,
        outputs=2,
    ),
    *case(MS + "Attention", *ATTENTION, num_heads=2, scale=0.3),
    *case(MS + "Attention", *ATTENTION, np.int32([2, 1]), num_heads=2, opsets=(9, 21)),
    *case(
        MS + "Attention", *ATTENTION, np.int32([3, 2, 1, 0]), num_heads=2, mask_filter_value=-3.0
    ),
    *case(MS + "Attention", *ATTENTION, IDS % 2, None, f(1, 2, 3, 3), num_heads=2),
    *case(
        MS + "Attention",
        *ATTENTION,
        (f(2, 3, 3) > -0.5).astype(np.int32),
        num_heads=2,
        unidirectional=0,
    ),
    *case(MS + "Attention", *ATTENTION, None, PAST, num_heads=2, unidirectional=1, outputs=2),
    *case(MS + "Attention", f(2, 3, 8), f(8, 14), f(14), num_heads=2, qkv_hidden_sizes=[4, 4, 6]),
    *case(MS + "Attention", *ATTENTION, KEPT, **INFINITE),
    *case(MS + "Attention", *ATTENTION, np.int32([2, 1]), **INFINITE),
    *case(MS + "Attention", *ATTENTION, KEPT, unidirectional=1, **INFINITE),
    *case(MS + "MultiHeadAttention", *QKV, num_heads=2),
    *case(MS + "MultiHeadAttention", *QKV[:2], f(2, 4, 6), f(22), num_heads=2, scale=0.3),
    *case(MS + "MultiHeadAttention", *QKV, f(24), np.int32([3, 1]), f(1, 2, 3, 4), num_heads=2),
    *case(MS + "MultiHeadAttention", *QKV, None, np.int32([[1, 0, 1, 0]] * 2), **INFINITE),
    *case(MS + "MultiHeadAttention", *QKV, num_heads=2, unidirectional=1),
    *case(MS + "MultiHeadAttention", QKV[0], *PAST, f(24), num_heads=2),
    *case(
        MS + "MultiHeadAttention",
        *f(3, 2, 3, 8),
        f(24),
        None,
        None,
        *PAST,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    *case(
        MS + "QAttention",
        u8(2, 3, 8),
        i8(8, 24),
        f(24),
        np.float32(0.01),
        np.float32(0.01),
        None,
        np.uint8(128),
        np.int8(0),
        num_heads=2,
    ),
    *case(MS + "DynamicQuantizeMatMul", f(2, 3, 4), i8(4, 5), abs(f(5)), i8(5) // 8, f(5)),
    *case(MS + "MatMulIntegerToFloat", u8(3, 4), u8(4, 5), Q[0], abs(f(5)), Q[1], u8(5), f(5)),
    *case(*PRODUCT, ROWS, Q[0], Q[1], None, f(5), opsets=[17]),
    *case(*PRODUCT, ROWS, COLUMNS, None, None, f(5), opsets=[17]),
    *case(*PRODUCT, COLUMNS, ROWS, None, None, f(5), opsets=[17]),
    *case(*PRODUCT, Q[0], ROWS, None, None, f(5), opsets=[17]),
    *case(*PRODUCT, ROWS, COLUMNS, opsets=[17]),
    *packed_cases.CASES,
    *case(
        MS + "QGemm",
        u8(4, 3),
        *Q,
        i8(5, 4),
        abs(f(5)),
        np.zeros(5, np.int8),
        np.arange(5, dtype=np.int32),
        transA=1,
        transB=1,
        alpha=0.5,
    ),
    *case(MS + "QGemm", u8(3, 4), *Q, u8(4, 5), *Q, None, np.float32(0.9), Q[1]),
    *case(MS + "QLinearAdd", u8(3, 4), *Q, u8(4), *Q_OUT, *Q_OUT, opsets=(10, 21)),
    *case(MS + "QLinearMul", i8(3, 4), *SIGNED, i8(4), *SIGNED, *SIGNED),
    *case(MS + "QLinearSigmoid", u8(3, 4), *Q, np.float32(1 / 256), np.uint8(0)),
    *case(MS + "QLinearLeakyRelu", i8(3, 4), *SIGNED, *SIGNED, alpha=0.3),
    *case(
        MS + "QLinearSoftmax", u8(2, 3, 4), *Q, np.float32(1 / 256), np.uint8(0), axis=1, opset=13
    ),
    *case(
        MS + "QLinearSoftmax", u8(2, 3, 4), *Q, np.float32(1 / 256), np.uint8(0), opset=11, axis=1
    ),
    *case(
        MS + "QLinearAveragePool", u8(1, 5, 5, 2), *Q, *Q_OUT, kernel_shape=[2, 2], channels_last=1
    ),
    *case(MS + "QLinearGlobalAveragePool", u8(1, 2, 5, 5), *Q, *Q_OUT),
    *case(MS + "QLinearGlobalAveragePool", u8(1, 5, 5, 2), *Q, *Q_OUT, channels_last=1),
    *case(MS + "QLinearConcat", *Q_OUT, u8(2, 3), *Q, u8(2, 4), *Q_OUT, axis=1),
    *case(MS + "QLinearWhere", f(2, 3) > 0, u8(2, 3), *Q, u8(3), *Q_OUT, *Q),
    *case(
        MS + "QLinearConv",
        u8(1, 5, 5, 2),
        *Q,
        u8(3, 2, 2, 2),
        *Q,
        np.float32(1),
        Q[1],
        channels_last=1,
    ),
    *case(MS + "NhwcMaxPool", u8(1, 5, 5, 2), kernel_shape=[2, 2], strides=[2, 2], opsets=(9, 21)),
    *case(MS + "QuantizeLinear", f(2, 3), abs(f(3)) / 99, np.int16([1, -2, 3]), axis=1),
    *case(MS + "QuantizeLinear", f(2, 3), *Q),
    *case(MS + "DequantizeLinear", u8(3, 2), abs(f(3)), u8(3), axis=0),
    *case(MS + "DequantizeLinear", np.int32([5, -9]), Q[0]),
    *case("Affine", f(3), alpha=2.0, beta=0.5, opsets=[9]),
    *case("Scale", f(3), scale=2.5, opsets=[9]),
    *case("ScaledTanh", f(3), alpha=2.0, beta=0.5, opsets=[9]),
    *case("ParametricSoftplus", f(3), alpha=2.0, beta=0.5, opsets=[9]),
    *case("ThresholdedRelu", f(9), alpha=0.2, opsets=[9]),
    *case("ImageScaler", f(1, 2, 3, 3), scale=2.0, bias=[1.0, -1.0], opsets=[9]),
    *case("Crop", f(1, 2, 5, 6), border=[1, 2, 0, 1], opsets=[9]),
    *case("Crop", f(1, 2, 5, 6), border=[1, 2, 0, 1], scale=[2, 3], opsets=[9]),
    *case("MeanVarianceNormalization", f(2, 3, 4, 4), opsets=[8]),
    *case(
        "MeanVarianceNormalization",
        f(2, 3, 4, 4),
        across_channels=1,
        normalize_variance=0,
        opsets=[8],
    ),
    *case("MeanVarianceNormalization", f(2, 3, 4), opsets=[8]),
    *case("MeanVarianceNormalization", f(2, 3, 4), across_channels=1, opsets=[8]),
    *case("MeanVarianceNormalization", f(2, 3, 2, 2, 3), opsets=[8]),
    *case("STFT", f(1, 32), np.int64(4), f(8), opsets=[17]),
    *case("MemcpyFromHost", f(3)),
    *case("MemcpyToHost", f(3)),
]


def needs_kernel(label, inputs, attributes):
    """Older kernels lack these forms, or ignore a part of them."""
    if label.endswith("MatMulNBits") and attributes["bits"] != 4:
        needs("other widths than four bits", onnxruntime="1.24")
    elif label.endswith("GatherBlockQuantized"):
        needs("each width of bits", onnxruntime="1.31")
    elif label.endswith("MultiHeadAttention"):
        if attributes.keys() & {"mask_filter_value", "unidirectional"} or len(inputs) == 6:
            needs("a kernel that applies the masks", onnxruntime="1.21")
    elif label.endswith("SkipSimplifiedLayerNormalization") and len(inputs) == 4:
        needs("a kernel that adds the bias", onnxruntime="1.21")


@pytest.mark.parametrize(("label", "inputs", "mask", "attributes", "opset"), CASES)
def test_rule_computes_what_the_kernel_does(label, inputs, mask, attributes, opset):
    needs_kernel(label, inputs, attributes)
    untyped, feeds = single_node(label, inputs, mask, attributes, opset)
    expected = run(untyped, **feeds) if "Memcpy" not in label else list(inputs)
    assert_rewritten(*single_node(label, inputs, mask, attributes, opset, expected), expected)


def last(array):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


IMAGE, FILTERS = f(1, 4, 6, 6), f(3, 4, 2, 2)
WINDOW = {"kernel_shape": [2, 2]}
# These have no CPU kernel, so the reference is the standard operator on transposed data.
CHANNELS_LAST = [
    (MS + "NhwcConv", "Conv", [IMAGE, FILTERS], {}),
    (MS + "NhwcFusedConv", "Conv", [IMAGE, FILTERS, f(3)], {"strides": [2, 1]}),
    (NHWC + "Conv", "Conv", [IMAGE, FILTERS], {}),
    (NHWC + "ConvTranspose", "ConvTranspose", [IMAGE, f(4, 3, 2, 2)], {}),
    (
        NHWC + "QLinearConv",
        "QLinearConv",
        [u8(1, 4, 6, 6), *Q, u8(3, 4, 2, 2), *Q, np.float32(1), Q[1]],
        {},
    ),
    (NHWC + "BatchNormalization", "BatchNormalization", [IMAGE, f(4), f(4), f(4), abs(f(4))], {}),
    (NHWC + "InstanceNormalization", "InstanceNormalization", [IMAGE, f(4), f(4)], {}),
    (NHWC + "GridSample", "GridSample", [IMAGE, f(1, 2, 3, 2)], {}),
    (NHWC + "LRN", "LRN", [IMAGE], {"size": 3}),
    *((NHWC + name, name, [IMAGE], WINDOW) for name in ("AveragePool", "MaxPool", "LpPool")),
    *(
        (NHWC + name, name, [IMAGE], {})
        for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    ),
    *((NHWC + name, name, [IMAGE], {"blocksize": 2}) for name in ("DepthToSpace", "SpaceToDepth")),
]


@pytest.mark.parametrize(
    ("label", "standard", "inputs", "attributes"), CHANNELS_LAST, ids=[c[0] for c in CHANNELS_LAST]
)
def test_channels_last_forms(label, standard, inputs, attributes):
    reference, feeds = single_node(standard, inputs, [1], attributes, 18)
    expected = [last(run(reference, **feeds)[0])]
    moved = 2 if label.endswith("NhwcConv") else 1
    inputs = [*map(last, inputs[:moved]), *inputs[moved:]]
    assert_rewritten(*single_node(label, inputs, [1], attributes, 18, expected), expected)


def test_quantized_mean_which_has_no_kernel():
    x = u8(3, 4)
    expected = [np.rint(x.mean(axis=1)).astype(np.uint8)]
    attributes = {"axes": [1], "keepdims": 0}
    assert_rewritten(
        *single_node(MS + "QLinearReduceMean", [x, *Q, *Q], [1], attributes, 13, expected), expected
    )


def test_every_rule_has_a_numeric_test():
    tested = {case.values[0] for case in CASES} | {case[0] for case in CHANNELS_LAST}
    assert tested | {MS + "QLinearReduceMean"} == RULES.keys()


def test_transposed_product_of_unknown_rank():
    source = model(
        "g (float[] a) => (float[2, 3, 3] y) { y = com.microsoft.FusedMatMul<transB = 1>(a, a) }"
    )
    lifted = ort_convert.loads(ort_convert.dumps(source, optimize=None), portable=True)
    np.testing.assert_allclose(run(lifted, a=f(2, 3, 4)), run(source, a=f(2, 3, 4)), atol=1e-5)
