"""At `cpu`, a float16 value that is float32 once stays so, where its reader allows that."""

import numpy as np
import pytest

from tests.passes.optimizing.fusion_cases import case
from tests.passes.optimizing.support import optimized
from tests.support import floats, model, needs

READERS = {
    "sequence": "s = SequenceConstruct(h, x) y = ConcatFromSequence<axis = 0>(s)",
    "sequence insert": "e = SequenceEmpty<dtype = 10>() s = SequenceInsert(e, h) "
    "y = ConcatFromSequence<axis = 0>(s)",
    "split to a sequence": "s = SplitToSequence(h) y = ConcatFromSequence<axis = 0>(s)",
    "bits": "b = BitCast<to = 5>(h) y = BitCast<to = 10>(b)",
    "cast": "f = Cast<to = 11>(h) y = Cast<to = 10>(f)",
    "quantised": "q = QuantizeLinear(h, $0.25) y = DequantizeLinear(q, $0.25)",
}


@pytest.mark.parametrize("reader", READERS)
def test_readers_of_a_widened_value(reader):
    if reader == "quantised":
        needs("a float16 kernel that rounds to the nearest step", onnxruntime="1.30")
    body, opset = f"h = Softplus(x) {READERS[reader]}", 26 if reader == "bits" else 21
    result = case(body, element="float16", opset=opset, sizes=(2,)).optimized()
    assert result.operators["Softplus"] == 1


def test_no_casts_around_data_movement():
    body = "h = Softplus(x) t = Transpose(h) u = Flatten(t) y = Softplus(u)"
    assert case(body, element="float16").optimized().operators["Cast"] == 2


@pytest.mark.parametrize("level", ["standard", "cpu"])
def test_a_norm_of_mixed_types_sees_its_input_rounded(level):
    text = """g (float16[8, 4] a, float16[8, 4] b) => (float[8, 4] y) {
        s = Add(a, b) y = LayerNormalization(s, gain) }"""
    a, b = (floats(8, 4, seed=seed).astype("f2") for seed in (1, 2))
    optimized(model(text, 12, gain=floats(4)), {"a": a, "b": b}, level=level)


def test_a_clip_without_a_bound_stops_at_the_largest_float16():
    text = "g (float16[2] x) => (float16[2] y) { r = Softplus(x) y = Clip(r, one) }"
    optimized(model(text, 13, one=np.float16(1)), {"x": np.float16([np.inf, 30])})
