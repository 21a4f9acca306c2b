"""Products with quantised weights that are written for every platform at once."""

import numpy as np
import pytest

import ort_convert
from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import INT4
from tests.passes.optimizing.support import optimized
from tests.support import floats, model, needs_opset

UNSIGNED = np.uint8(120)
RANDOM = np.random.default_rng(0)


def tied(rows="N", zero=UNSIGNED):
    text = f"""g (int64[2] i, float[1, {rows}, 128] x) => (float[] e, float[] y) {{
        q = Gather(table, i) e = DequantizeLinear(q, s, z)
        t = Transpose(table) w = DequantizeLinear(t, s, z) y = MatMul(x, w) }}"""
    table = RANDOM.integers(0, 256, (2048, 128), np.uint8).view(zero.dtype)
    return model(text, table=table, s=np.float32(0.013), z=zero)


def fed(x):
    return {"i": np.int64([7, -1]), "x": x}


@pytest.mark.parametrize("zero", [UNSIGNED, np.int8(-3)])
def test_few_rows_and_many_each_get_their_product(zero):
    feeds = [fed(floats(1, rows, 128) * size) for rows in (0, 1, 8, 9, 40) for size in (1, 0, 1e20)]
    result = optimized(tied(zero=zero), *feeds, tolerance=2e-6)
    assert result.operators["If"] == result.operators["MatMulIntegerToFloat"] == 1
    assert len(result.data) < 1.1 * 2048 * 128


def test_indices_of_any_rank_read_the_one_table_in_an_old_opset():
    proto = tied()
    proto.opset_import[0].version = 13
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    shapes = [(), (3,), (2, 3), (2, 0, 3)]
    feeds = [{"i": RANDOM.integers(-9, 9, shape), "x": floats(1, 2, 128)} for shape in shapes]
    assert len(optimized(proto, *feeds).data) < 1.1 * 2048 * 128


@pytest.mark.parametrize("reader", ["Gemm<transB=1>(many, w)", "Gather<axis=1>(w, i)", "Neg(w)"])
def test_weights_that_another_node_needs_by_rows_are_stored_once(reader):
    text = f"""g (int64[2] i, float[N, 128] x, float[20, 128] many) => (float[] y, float[] e) {{
        w = DequantizeLinear(table, s, z) y = Gemm<transB=1>(x, w) e = {reader} }}"""
    table = RANDOM.integers(0, 256, (2048, 128), np.uint8)
    proto = model(text, table=table, s=np.float32(0.013), z=UNSIGNED)
    result = optimized(proto, fed(floats(2, 128)) | {"many": floats(20, 128)})
    assert len(result.data) < 1.1 * table.size


def test_nan_reaches_its_row_alone():
    x = floats(1, 3, 128)
    x[0, 1, 77] = np.nan
    assert "MatMulIntegerToFloat" in optimized(tied(3), fed(x)).operators


@pytest.mark.parametrize("huge", [1, 5, 40, 100])
def test_small_values_count_beside_huge_ones_that_no_weight_reads(huge):
    proto, x = tied(2), floats(1, 2, 128)
    table = RANDOM.integers(0, 256, (2048, 128), np.uint8)
    table[:, :huge], x[0, 1, :huge] = UNSIGNED, 1.7e9
    proto.graph.initializer[0].raw_data = table.tobytes()
    optimized(proto, fed(x), tolerance=2e-6)


def test_many_rows_stay_in_float():
    assert "MatMulIntegerToFloat" not in optimized(tied(9), fed(floats(1, 9, 128))).operators


@pytest.mark.parametrize("platform", [None, "web", "arm"])
def test_symmetric_blocks_need_no_zero_points_on_the_web(platform):
    needs_opset(21)
    products = " ".join(
        f"w{n} = DequantizeLinear<axis=0, block_size=32>(q{n}, s{n}) y{n} = MatMul(x, w{n})"
        for n in range(2)
    )
    given = {f"q{n}": RANDOM.integers(-8, 8, (256, 512)).astype(dtype_of(INT4)) for n in range(2)}
    given |= {f"s{n}": abs(floats(8, 512, seed=n)) for n in range(2)}
    text = f"g (float[1, N, 256] x) => (float[] y0, float[] y1) {{ {products} }}"
    proto, x = model(text, 21, 10, **given), floats(1, 3, 256)
    x[..., -1] = 4
    result = optimized(proto, {"x": x}, {"x": x[:, :0]}, tolerance=2e-2, target_platform=platform)
    graph = ort_convert.loads(result.data, optimized=True).graph
    written = [node for node in graph.node if node.op_type == "MatMulNBits"]
    assert len(written) == (2 if platform else 1)
    assert any(any(node.input[3:4]) for node in written) == (platform == "arm")
