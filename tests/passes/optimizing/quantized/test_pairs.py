"""Pairs cancel, bytes change sign, and channels stay last."""

import numpy as np
import pytest

from tests.passes.optimizing.quantized.groups import (
    SAME,
    WINDOW,
    between_convs,
    built,
    conv,
    doubled,
    moved,
    resize,
    returned_bytes,
    unary,
)
from tests.passes.optimizing.quantized.support import S8, U8, converted, element, operators
from tests.support import op_types, tables

PADS = [0, 0, 1, 2, 0, 0, 3, 0]
TWICE = np.array([1, 1, 2, 2], "f")
PAIRS_LEFT = {
    "same": (doubled(SAME, SAME), 1),
    "first a little wider": (doubled({"scale": 0.025, "zero": 120}, SAME), 1),
    "first clips": (doubled({"scale": 0.02, "zero": 60}, SAME), 2),
    "first coarse": (doubled({"scale": 0.1, "zero": 128}, SAME), 2),
    "transpose": (moved("Transpose", perm=[0, 2, 1, 3]), 1),
    "gather": (moved("Gather", [1, 0], axis=1), 1),
    "max pool": (moved("MaxPool", **WINDOW), 1),
    "resize": (moved("Resize", TWICE[:0], TWICE), 1),
    "pad": (moved("Pad", PADS), 1),
    "pad, reflecting": (moved("Pad", PADS, mode="reflect"), 1),
    "pad, other value": (moved("Pad", PADS, np.float32(0.5)), 2),
    "resize, linear": (moved("Resize", TWICE[:0], TWICE, mode="linear"), 2),
}


@pytest.mark.parametrize(("build", "count"), PAIRS_LEFT.values(), ids=PAIRS_LEFT)
def test_pairs_cancel(build, count):
    assert operators(converted(built(build)))["QuantizeLinear"] == count


LAST_NODES = {
    "selection": (moved("Gather", [1], is_quantized=False), "DequantizeLinear"),
    "repetition": (moved("Tile", [1, 1, 2, 2], is_quantized=False), "Tile"),
    "dilated window": (moved("MaxPool", is_quantized=False, dilations=[2, 2], **WINDOW), "MaxPool"),
}


@pytest.mark.parametrize(("build", "last"), LAST_NODES.values(), ids=LAST_NODES)
def test_bytes_move_before_they_are_dequantized(build, last):
    assert op_types(tables(converted(built(build))).graph)[-1] == last


@pytest.mark.parametrize(("zero", "dequantizations"), [(10, 1), (200, 2)])
def test_a_window_of_padding_alone_gives_the_lowest_result(zero, dequantizations):
    x, y = SAME | {"zero": 10}, SAME | {"zero": zero}
    build = unary("MaxPool", (1, 2, 2, 2), x, y, dilations=[3, 3], pads=[1] * 4, **WINDOW)
    assert operators(converted(built(build)))["DequantizeLinear"] == dequantizations


@pytest.mark.parametrize(("op_type", "first"), [("Transpose", "QuantizeLinear"), ("Neg", "Neg")])
def test_floats_are_quantized_before_they_move(op_type, first):
    data = converted(built(lambda n: n.pair(n.op(op_type, n.floats(2, 3)))))
    assert tables(data).graph.nodes[0].operation.op_type == first


@pytest.mark.parametrize(
    ("build", "platform", "sign"),
    [(conv(), None, U8), (conv(), "arm", S8), (returned_bytes, None, S8)],
)
def test_activations_become_unsigned(build, platform, sign):
    graph = tables(converted(built(build, sign=S8), target_platform=platform)).graph
    codes = [n.outputs[0] for n in graph.nodes if n.operation.op_type == "QuantizeLinear"]
    assert {graph.types[name].element for name in codes} == {element(sign)}


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize(("largest", "sign"), [(127, U8), (63, S8)])
def test_weights_that_would_saturate_become_unsigned(level, largest, sign):
    graph = tables(converted(built(conv(largest=largest)), level)).graph
    assert [t.element for t in graph.initializers if len(t.dims) == 4] == [element(sign)]


TRANSPOSES_LEFT = {
    "nothing": (lambda n, x: x, 2),
    "residual": (lambda n, x: n.pair(n.op("Add", x, n.pair(n.op("Sigmoid", x)))), 2),
    "constant": (lambda n, x: n.pair(n.op("Mul", x, n.weights(4, 1, 5))), 2),
    "concat": (lambda n, x: n.pair(n.op("Concat", x, x, axis=-1)), 2),
    "max pool": (lambda n, x: n.pair(n.op("MaxPool", x, **WINDOW)), 2),
    "average pool": (lambda n, x: n.pair(n.op("AveragePool", x, **WINDOW)), 2),
    "float activation": (lambda n, x: n.pair(n.op("Tanh", x)), 2),
    "pad": (lambda n, x: n.pair(n.op("Pad", x, n.ints(*PADS))), 2),
    "pad, fed": (lambda n, x: n.pair(n.op("Pad", x, n.feed(np.array(PADS)))), 4),
    "resize": (resize, 2),
    "resize, linear": (lambda n, x: resize(n, x, "linear"), 4),
    "operand of lower rank": (lambda n, x: n.pair(n.op("Add", x, n.input(5))), 4),
}


@pytest.mark.parametrize(("middle", "count"), TRANSPOSES_LEFT.values(), ids=TRANSPOSES_LEFT)
def test_channels_stay_last_between_convolutions(middle, count):
    data = converted(built(between_convs(middle)), skip_rules="skip_wider_quantization")
    assert operators(data)["Transpose"] == count
