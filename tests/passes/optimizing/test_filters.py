import pytest

from tests.passes.optimizing.support import optimized
from tests.support import floats, model, needs_opset

RULE = "split_long_filter_into_phases"


def filtering(sizes, weights, attributes="", opset=17, has_bias=True):
    text = f"""g (float[N, {", ".join(map(str, sizes))}] x) => (float[] y) {{
        c = Conv{f"<{attributes}>" if attributes else ""}(x, w{", b" * has_bias})
        y = Relu(c)
    }}"""
    proto = model(text, opset, w=floats(*weights), b=floats(weights[0]))
    fed = [2000 if size == "T" else size for size in sizes]
    return optimized(proto, *({"x": floats(batch, *fed)} for batch in (0, 2)))


@pytest.mark.parametrize("opset", [9, 13, 22])
@pytest.mark.parametrize(
    ("sizes", "weights", "attributes"),
    [
        ((1, 1200), (1, 1, 33), ""),
        ((2, 2301), (3, 2, 64), "strides = [2], pads = [5, 40], kernel_shape = [64]"),
        ((1, 1100), (2, 1, 32), 'auto_pad = "VALID"'),
        ((2, 40, 70), (8, 2, 3, 39), "pads = [1, 19, 0, 19], strides = [2, 1]"),
    ],
)
def test_a_long_filter_is_split(sizes, weights, attributes, opset):
    needs_opset(opset)
    assert RULE in filtering(sizes, weights, attributes, opset, has_bias=opset != 13).fired


@pytest.mark.parametrize(
    ("sizes", "weights", "attributes"),
    [
        ((1, "T"), (1, 1, 32), ""),
        ((1, 500), (1, 1, 32), ""),
        ((1, 1200), (1, 1, 31), ""),
        ((1, 1200), (9, 1, 32), ""),
        ((1, 1200), (0, 1, 32), ""),
        ((1, 2400), (1, 1, 32), "strides = [2]"),
        ((2, 1200), (2, 1, 32), "group = 2"),
        ((1, 1200), (1, 1, 32), "dilations = [2]"),
        ((1, 1200), (1, 1, 32), 'auto_pad = "SAME_UPPER"'),
    ],
)
def test_other_convolutions_stay(sizes, weights, attributes):
    assert RULE not in filtering(sizes, weights, attributes).fired
