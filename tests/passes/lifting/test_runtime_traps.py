"""Files whose plain copy in ONNX would be invalid, or fail in a default session."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ort_convert
from tests.support import floats, model, needs_opset, run, session, written_by_runtime

HALF = floats(4, 4).astype(np.float16)
WRITERS = [
    lambda source: ort_convert.dumps(source, supplement=False, optimize=None),
    written_by_runtime,
]
each_writer = pytest.mark.parametrize("write", WRITERS, ids=["ours", "the runtime's"])


def assert_lifts(source, write, **feeds):
    lifted = ort_convert.loads(write(source), portable=True)
    onnx.checker.check_model(lifted, full_check=True)
    found = session(lifted, optimize=True).run(None, feeds)
    for ours, theirs in zip(found, run(source, **feeds), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


@each_writer
def test_a_loop_reads_a_float16_value_from_behind_a_dropout(write):
    source = model(
        """g (float16[4, 4] x) => (float16[4, 4] y, float16[4, 4] z) {
            d = Dropout(x) z = Softsign(d)
            y = Loop(two, yes, x) <body = b (int64 n, bool c, float16[4, 4] v)
                => (bool k, float16[4, 4] u) {
                k = Identity(c) s = SequenceConstruct(d, z) u = SequenceAt(s, n) }>
        }""",
        opset=16,
        two=2,
        yes=True,
    )
    assert_lifts(source, write, x=HALF)


@each_writer
def test_a_cast_has_a_name_that_the_runtime_would_give_again(write):
    needs_opset(23)
    source = model(
        """g (float16[4, 4] x) => (float16[4, 4] y, float16[4, 4] z) {
            e = Identity(x) q = QuantizeLinear(e, s, o)
            a = DequantizeLinear(q, s, o) b = DequantizeLinear(w, s, o)
            m = MatMul(a, b) r = QuantizeLinear(m, s, o) d = DequantizeLinear(r, s, o)
            y = Add(x, e) unread = Identity(d) z = Tanh(d) }""",
        opset=23,
        ir=9,
        s=np.float16(1 / 64),
        o=np.uint8(128),
        w=np.arange(120, 136, dtype=np.uint8).reshape(4, 4),
    )
    assert_lifts(source, write, x=HALF)


@each_writer
@pytest.mark.parametrize(("dims", "count"), [([], 1), ([], 0), ([1], 1)])
def test_a_sparse_scalar(write, dims, count):
    source = model("g (float[4, 4] x) => (float[4, 4] y) { y = Add(x, c) }")
    values = numpy_helper.from_array(np.full(count, 2.5, np.float32), "c")
    indices = numpy_helper.from_array(np.zeros(count, np.int64))
    sparse = helper.make_sparse_tensor(values, indices, dims)
    source.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    assert_lifts(source, write, x=floats(4, 4))
