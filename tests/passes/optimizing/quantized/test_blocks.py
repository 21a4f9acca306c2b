"""Weights in blocks become MatMulNBits and GatherBlockQuantized, and tied ones are stored once."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import ort_convert
from tests.passes.optimizing.quantized.support import Net, converted, element, operators
from tests.support import NEWEST, needs

INT4, UINT4, INT8, UINT8 = TensorProto.INT4, TensorProto.UINT4, TensorProto.INT8, TensorProto.UINT8
RANGES = {INT4: (-8, 8), UINT4: (0, 16), INT8: (-128, 128), UINT8: (0, 256)}
NBITS, TABLE = "MatMulNBits", "GatherBlockQuantized"


class Blocks(Net):
    def __init__(self, kind=INT4, zeros=False, block=32, rows=6, depth=64, opset=21, **choices):
        super().__init__(opset, **choices)
        self.kind, self.block, self.rows, self.depth = kind, block, rows, depth
        small = (rows, -(-depth // block)) if block else (rows,)
        self.arrays = [self.rng.integers(*RANGES[kind], (rows, depth))]
        self.arrays.append((self.rng.uniform(-1, 1, small) / RANGES[kind][1]).astype(self.real))
        self.arrays += [self.rng.integers(*RANGES[kind], small)] * zeros

    def stored(self, array):
        if array.dtype.kind == "f":
            return self.constant(array)
        self.constants.append(
            helper.make_tensor(self.name(), self.kind, array.shape, array.ravel())
        )
        return self.constants[-1].name

    def matrix(self, is_turned=False):
        names = [self.stored(array.T if is_turned else array) for array in self.arrays]
        return self.blocks(names, is_turned)

    def blocks(self, names, is_turned):
        if self.block:
            return self.op("DequantizeLinear", *names, axis=1 - is_turned, block_size=self.block)
        return self.op("DequantizeLinear", *names, axis=int(is_turned))

    def x(self, *shape):
        """Whole numbers up to 127 in each block, which the kernel's rounding to bytes keeps."""
        array = self.rng.integers(-127, 128, (*shape, self.depth))
        array[..., ::16] = 127
        return self.feed((array / 128).astype(self.real))

    def indices(self):
        return self.feed(np.array([[1, -1, 0]]))


def matmul(*shape):
    return lambda n: n.op("MatMul", n.x(*shape), n.matrix(True))


def turned_after(n):
    return n.op("MatMul", n.x(2), n.op("Transpose", n.matrix()))


def turned_before(n):
    names = [n.op("Transpose", n.stored(array)) for array in n.arrays]
    return n.op("MatMul", n.x(2), n.blocks(names, True))


def gemm(bias=(6,), **attributes):
    def build(n):
        weights, c = n.matrix(not attributes.get("transB")), n.constant(n.rng.random(bias), "f")
        return n.op("Gemm", n.x(n.depth if "transA" in attributes else 2), weights, c, **attributes)

    return build


def gather(axis=0):
    return lambda n: n.op("Gather", n.matrix(), n.indices(), axis=axis)


def table(n):
    codes, *others = map(n.stored, n.arrays)
    return n.op(TABLE, codes, n.indices(), *others, block_size=n.block, domain="com.microsoft")


def across_blocks(n):
    return n.op("MatMul", n.floats(2, n.rows), n.matrix())


def built(build, **choices):
    net = Blocks(**choices)
    return net.output(build(net))


EACH_TYPE = [{"kind": kind, "zeros": zeros} for kind in RANGES for zeros in (False, True)]
CASES = [
    *((matmul(2), choices, NBITS) for choices in EACH_TYPE),
    *((matmul(1), choices | {"depth": 75, "rows": 5}, NBITS) for choices in EACH_TYPE),
    *((gather(), choices, TABLE) for choices in EACH_TYPE),
    *((gather(), choices | {"depth": 96}, TABLE) for choices in EACH_TYPE),
    *((table, choices | {"depth": 96}, TABLE) for choices in EACH_TYPE[:4]),
    *((matmul(2), {"block": size, "depth": 600, "zeros": True}, NBITS) for size in (16, 48, 512)),
    *((matmul(*shape), {}, NBITS) for shape in [(), (0,), (2, 3)]),
    (matmul(2), {"real": np.float16}, NBITS),
    (gather(), {"real": np.float16}, TABLE),
    (matmul(2), {"block": 0, "rows": 256, "kind": INT8, "zeros": True, "opset": 13}, NBITS),
    (gather(), {"block": 0, "kind": UINT8, "zeros": True, "opset": 13}, TABLE),
    (turned_after, {"zeros": True}, NBITS),
    (turned_before, {}, NBITS),
    (turned_before, {"zeros": True}, NBITS),
    (gemm(), {}, NBITS),
    (gemm((2, 1), transB=1), {}, NBITS),
    (gemm(alpha=0.5), {}, "DequantizeLinear"),
    (gemm(beta=0.5), {}, "DequantizeLinear"),
    (gemm(transA=1), {}, "DequantizeLinear"),
    (matmul(2), {"block": 8}, "DequantizeLinear"),
    (matmul(2), {"block": 0}, "DequantizeLinear"),
    (across_blocks, {}, "DequantizeLinear"),
    (gather(1), {}, "DequantizeLinear"),
    (gather(), {"depth": 75}, "DequantizeLinear"),
    (table, {"depth": 80}, "DequantizeLinear"),
    (lambda n: n.op("Gather", n.matrix(), n.feed(np.array(1))), {"depth": 20}, "DequantizeLinear"),
    (lambda n: n.op("Gather", n.matrix(), n.feed(np.arange(0))), {"depth": 20}, "DequantizeLinear"),
    (lambda n: n.op("Gather", n.matrix(), n.feed(np.arange(0))), {}, TABLE),
]


@pytest.mark.parametrize(("build", "choices", "kernel"), CASES)
def test_blocks_reach_their_kernel_or_stay(build, choices, kernel):
    found = operators(converted(built(build, **choices)))
    assert found.keys() & {NBITS, TABLE, "DequantizeLinear"} == {kernel}


@pytest.mark.parametrize(("bias", "additions"), [((6,), 0), ((2, 6), 1)])
def test_only_a_vector_becomes_the_bias(bias, additions):
    assert operators(converted(built(gemm(bias))))["Add"] == additions


@pytest.mark.parametrize(
    ("build", "choices", "release", "kernel"),
    [
        (matmul(2), {}, "1.20", NBITS),
        (matmul(2), {"kind": INT8}, "1.22", "DequantizeLinear"),
        (matmul(2), {"kind": INT8}, "1.23", NBITS),
        (gather(), {}, "1.20", "DequantizeLinear"),
        (table, {"zeros": True}, "1.20", "DequantizeLinear"),
        (gather(), {}, "1.22", TABLE),
        (gather(), {"zeros": True}, "1.22", "DequantizeLinear"),
        (gather(), {"zeros": True, "depth": 96}, "1.23", "DequantizeLinear"),
    ],
)
def test_an_older_release_gets_what_it_has(build, choices, release, kernel):
    assert kernel in operators(converted(built(build, **choices), runtime_version=release))


@pytest.mark.parametrize("build", [matmul(2), turned_after, turned_before, gather()])
def test_standard_widens_four_bits(build):
    found = operators(converted(built(build, zeros=True), "standard"))
    assert found.keys().isdisjoint([NBITS, TABLE])


def test_four_bits_that_no_rule_repacks_are_refused():
    with pytest.raises(ort_convert.UnsupportedModelError, match="cannot hold tensors of type"):
        ort_convert.dumps(built(table).model(), optimize="standard")


def shared(n):
    weights = n.matrix()
    n.output(n.op("Gather", weights, n.indices()))
    return n.op("MatMul", n.x(2), n.op("Transpose", weights))


def copied(n):
    n.output(gather()(n))
    return matmul(2)(n)


def turned_codes(n):
    names = list(map(n.stored, n.arrays))
    n.output(n.op("Gather", n.blocks(names, False), n.indices()))
    return n.op("MatMul", n.x(2), n.blocks([n.op("Transpose", name) for name in names], True))


def in_branches(is_shared):
    def build(n):
        weights, x = n.matrix(), n.x(2)
        n.output(n.op("Gather", weights, n.indices()))

        def body():
            turned = n.op("Transpose", weights) if is_shared else n.matrix(True)
            return n.op("MatMul", x, turned)

        return n.branch(n.feed(np.array(True)), body, body)

    return build


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("build", [shared, copied, turned_codes, *map(in_branches, (True, False))])
def test_a_tied_table_is_stored_once(build, zeros):
    net = built(build, rows=512, depth=256, zeros=zeros)
    assert "DequantizeLinear" not in operators(converted(net))
    once = 512 * 256 // 2 + 512 * 8 * 4
    assert (
        len(ort_convert.dumps(net.model(), optimize="cpu", supplement=False, **NEWEST))
        < 1.15 * once
    )


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_of_bytes_with_one_scale_is_stored_once(is_tied):
    net = Blocks(INT8, rows=1024, depth=256)
    weights = net.op("DequantizeLinear", net.stored(net.arrays[0]), net.constant(0.01, "f"))
    net.output(net.op("Gather", weights, net.indices()))
    if is_tied:
        net.output(net.op("MatMul", net.x(2), net.op("Transpose", weights)))
    assert ("MatMulIntegerToFloat" in operators(converted(net))) == is_tied
    assert (
        len(ort_convert.dumps(net.model(), optimize="cpu", supplement=False, **NEWEST))
        < 1.2 * 1024 * 256
    )


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize("shape", [(), (2,), (2, 0), (2, 3)])
def test_tied_floats_are_read_transposed(level, shape):
    net = Blocks(depth=128)
    weights = net.constant(net.rng.random((256, 128)), "f")
    net.output(net.op("Gather", weights, net.indices()))
    net.output(net.op("MatMul", net.x(*shape), net.op("Transpose", weights)))
    assert "Transpose" not in operators(converted(net, level))
    assert len(ort_convert.dumps(net.model(), optimize=level, supplement=False)) < 1.1 * 256 * 512


@pytest.mark.parametrize("reader", ["Neg", "left of MatMul"])
def test_tied_floats_stay_transposed_for_other_readers(reader):
    net = Blocks()
    weights = net.constant(net.rng.random((256, 128)), "f")
    net.output(net.op("Gather", weights, net.indices()))
    turned = net.op("Transpose", weights)
    net.output(
        net.op("Neg", turned) if reader == "Neg" else net.op("MatMul", turned, net.floats(256, 2))
    )
    assert "Gemm" not in operators(converted(net, "standard"))


@pytest.mark.parametrize("is_tied", [False, True])
def test_quantized_weights_are_transposed_unless_tied(is_tied):
    data = converted(built(shared if is_tied else turned_after, rows=512), "standard")
    assert ("Transpose" in operators(data)) == is_tied


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (0,), (2, 0)])
@pytest.mark.parametrize(
    "choices", [{"opset": 13}, {"opset": 21, "depth": 80}, {"opset": 21, "real": np.float16}]
)
def test_a_tied_table_without_blocks_keeps_the_precision_of_its_input(shape, choices):
    net = Blocks(**{"kind": UINT8, "zeros": True, "block": 0, "rows": 1024, "depth": 128} | choices)
    x = net.rng.standard_normal((*shape, net.depth)).astype(net.real)
    x[..., 5] = 40  # Rounded to bytes, the others would lose most of their bits.
    x[..., 64:] *= len(shape) == 1
    weights = net.matrix()
    net.output(net.op("Gather", weights, net.indices()))
    net.output(net.op("MatMul", net.feed(x), net.op("Transpose", weights)), step=2e-2)
    assert operators(converted(net))["MatMulIntegerToFloat"] == 1
    if net.real == np.float32:
        assert len(ort_convert.dumps(net.model(), supplement=False)) < 1.3 * 1024 * net.depth


def test_scales_without_an_axis_stay_on_their_columns():
    net = Net(domain="com.microsoft")
    codes = net.constant(net.rng.integers(-9, 9, (4, 4)), np.int8)
    weights = net.dequantize(codes, [net.constant([0.1, 0.2, 0.3, 0.4], "f")])
    converted(net.output(net.op("Add", net.floats(4, 4), net.op("Transpose", weights))))


@pytest.mark.parametrize("depth", [64, 75])
def test_rows_gathered_behind_a_cast_keep_their_type(depth):
    net = Blocks(real=np.float16, depth=depth)
    rows = net.op("Gather", net.op("Cast", net.matrix(), to=TensorProto.FLOAT), net.indices())
    converted(net.output(rows, 1e-3, np.float32))


@pytest.mark.parametrize("depth", [64, 75])
@pytest.mark.parametrize(("real", "result"), [("f", "e"), ("e", "f")])
def test_gathered_rows_keep_a_type_that_their_scales_lack(real, result, depth):
    needs("a result of another type than its scales", onnxruntime="1.32")
    net = Blocks(INT8, real=real, depth=depth, opset=23)
    if real == "f":
        net.arrays[1] /= 1000  # Subnormal in float16.
    weights = net.matrix()
    net.nodes[-1].attribute.append(helper.make_attribute("output_dtype", element(result)))
    rows = net.op("Gather", weights, net.indices())
    converted(net.output(rows, 1e-3 * (result == "f"), result))


def test_equal_bytes_of_either_sign_get_their_own_width():
    net = Blocks(UINT4)
    for net.kind in (UINT8, INT8):
        net.output(gather()(net))
    converted(net)
