"""Shapes that the standard or the model states, and that the kernel does not keep to."""

import numpy as np
import pytest

from tests.passes.optimizing.support import optimized
from tests.support import floats, model, run

levels = pytest.mark.parametrize("level", ["cpu", "standard"])


@levels
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("split", [1, 2, [1, 1, 1, 1], [3, 1]], ids=str)
def test_items_of_a_split_sequence(split, keepdims, level):
    text = f"""g (float[4, 3] x) => (int64[?] y) {{
        items = SplitToSequence<keepdims = {keepdims}>(x, split)
        item = SequenceAt(items, first)
        y = Shape(item)
    }}"""
    proto = model(text, split=np.int64(split), first=np.int64(0))
    if (split, keepdims) == (2, 0):
        with pytest.raises(Exception, match=r"INVALID_ARGUMENT|FAIL|RUNTIME_EXCEPTION"):
            run(proto, x=floats(4, 3))
        optimized(proto, level=level)
    else:
        optimized(proto, {"x": floats(4, 3)}, level=level)


@levels
@pytest.mark.parametrize(("transposed", "columns", "width"), [(0, 16, 32), (1, 32, 16)])
def test_bnb4_product(transposed, columns, width, level):
    text = f"""g (float[2, {columns}] x) => (int64[2] y) {{
        p = com.microsoft.MatMulBnb4<
            K = 32, N = 16, block_size = 16, quant_type = 1, transB = {transposed}
        >(x, w, s)
        y = Shape(p)
    }}"""
    proto = model(text, w=np.zeros(256, np.uint8), s=np.ones(32, np.float32))
    result = optimized(proto, {"x": floats(2, columns)}, level=level)
    assert run(result.data, x=floats(2, columns))[0].tolist() == [2, width]


@levels
@pytest.mark.parametrize("operands", ["empty, x", "x, empty"])
def test_an_empty_operand_does_not_size_a_concat(operands, level):
    text = f"""g (float[B, S, 4] x) => (float[?, ?, ?] y) {{
        joined = Concat<axis = 1>({operands})
        y = Reshape(joined, target)
    }}"""
    proto = model(text, empty=floats(1, 0, 4), target=np.int64([1, -1, 4]))
    optimized(proto, {"x": floats(1, 2, 4)}, {"x": floats(3, 2, 4)}, level=level)


@levels
def test_a_scalar_input_may_be_fed_any_tensor(level):
    text = """g (float x) => (float[?] y, int64 count) {
        row = Unsqueeze(x, zero)
        y = Reshape(row, rest)
        count = Size(x)
    }"""
    proto = model(text, zero=np.int64([0]), rest=np.int64([-1]))
    optimized(proto, {"x": np.float32(2)}, {"x": floats(2, 3)}, level=level)


@levels
def test_a_scan_body_is_not_held_to_its_declared_sizes(level):
    text = """g (float[T, N, 4] x) => (float[4] y) {
        y = Scan(start, x) <num_scan_inputs = 1, body = b (float[4] s, float[1, 4] e)
            => (float[4] next) {
            total = ReduceSum<keepdims = 0>(e, zero)
            rows = Shape<end = 1>(e)
            count = Cast<to = 1>(rows)
            mean = Div(total, count)
            next = Add(s, mean)
        }>
    }"""
    proto = model(text, start=floats(4), zero=np.int64([0]))
    optimized(proto, {"x": floats(2, 1, 4)}, {"x": floats(2, 3, 4)}, level=level)
