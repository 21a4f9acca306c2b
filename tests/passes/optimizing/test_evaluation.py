"""Every operator that is folded gives what its kernel gives."""

from itertools import product

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ort_convert
from ort_convert.passes.optimizing.evaluating import EVALUATORS
from tests.passes.optimizing.support import optimized
from tests.support import floats, has, model, needs, needs_opset, run, tables

F16, F32, F64, I8, I32, I64, U8 = (np.dtype(c) for c in ("f2", "f4", "f8", "i1", "i4", "i8", "u1"))
END = 2**63 - 1
NUMBERS, REALS = (F16, F32, F64, I32, I64), (F16, F32)
LEFT, RIGHT = [[-7, 7, 0, -1], [100, -100, 6, 1]], [2, -2, 3, -1]
TRUTHS = [np.array([[True], [False]]), np.array([True, False])]
GRID = np.arange(24).reshape(2, 3, 4)
ULPS = dict.fromkeys(("Cos", "Exp", "Log", "Pow", "Sigmoid", "Sin", "Tanh"), 4)
ULPS |= dict.fromkeys(("MatMul", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum"), 4)
if not has(onnxruntime="1.21"):
    ULPS["Sqrt"] = 1  # The older kernel does not round correctly.


def typed(dtypes, *inputs, **attributes):
    """Lists take each type in turn, and arrays keep their own."""
    return [
        (
            [x if isinstance(x, np.ndarray) else np.array(x).astype(dtype) for x in inputs],
            attributes,
        )
        for dtype in dtypes
    ]


def ints(*values):
    return np.array(values, np.int64)


def unary(dtypes, values):
    return typed(dtypes, values) + typed([F32], [])


FRACTIONS = [-2.5, -1, -0.5, -0.0, 0, 0.3, 0.5, 1.5, 4]
BINARY = typed(NUMBERS, LEFT, RIGHT) + typed([F32], FRACTIONS, 0.3) + typed([I64], [[]], [[1], [2]])
WRAPPING = typed([I32], [2**31 - 1, -(2**31)], [2, 3]) + typed([I64], [END, 2**53 + 1], [2, 3])
COMPARED = BINARY + typed([F32], [np.nan, np.inf, -0.0], [np.nan, np.inf, 0])
COMPARED += typed([I64], [2**53 + 1], [2**53])
REDUCED = [
    case
    for axes, keep in (((0,), 1), ((-1, 0), 0), ((), 1))
    for case in typed(REALS, [[1, -2, 3], [0.5, 2, 4]], ints(*axes), keepdims=keep)
]
SLICES = [(1, END, 1), (-1, -END, -1), (END, -END - 1, -2), (-9, 9, 3), (3, 1, 1), (2, 0, -1)]
CASES = {
    "Abs": unary((*NUMBERS, I8, U8), [-128, -1, 0, 5]),
    "Add": BINARY + WRAPPING,
    "And": typed([bool], *TRUTHS),
    "Ceil": unary(REALS, FRACTIONS),
    "Concat": typed((*NUMBERS, bool), LEFT, [[], []], LEFT, axis=-1)
    + typed([U8], [1], [2], axis=0),
    "ConstantOfShape": [
        *typed([I64], [2, 3]),
        *typed([I64], []),
        *typed([I64], [2, 0], value=numpy_helper.from_array(np.int8([-3]))),
        *typed([I64], [2], value=numpy_helper.from_array(np.float16([-np.inf]))),
    ],
    "Cos": unary(REALS, FRACTIONS),
    "Div": BINARY + typed([I64], [END, -END, -END - 1], [3, 2, 7]),
    "Equal": COMPARED + typed([bool], *TRUTHS),
    "Exp": unary(REALS, FRACTIONS),
    "Expand": typed((*NUMBERS, bool), [[1], [0]], ints(2, 1, 3)) + typed([F32], [1], ints(0)),
    "Floor": unary(REALS, FRACTIONS),
    "Gather": [
        *typed((*NUMBERS, U8), GRID.tolist(), ints([-1, 0], [2, -3]), axis=1),
        *typed([F32], [np.nan, 1], np.array(0, np.int32)),
        *typed([F32], LEFT, ints(), axis=-1),
    ],
    "Greater": COMPARED,
    "GreaterOrEqual": COMPARED,
    "Less": COMPARED,
    "LessOrEqual": COMPARED,
    "Log": unary(REALS, [1e-3, 0.5, 1, 60000]),
    "MatMul": typed(REALS, LEFT, RIGHT) + typed([F32], GRID.tolist(), floats(4, 2) ** 2),
    "Max": BINARY + typed([F32], LEFT, RIGHT, [[0], [-np.inf]]),
    "Min": BINARY + typed([F32], LEFT, RIGHT, [[0], [np.inf]]),
    "Mod": typed((I8, I32, I64), LEFT, RIGHT) + typed((I8, I32, I64), LEFT, RIGHT, fmod=1),
    "Mul": BINARY + WRAPPING,
    "Neg": unary((*NUMBERS, I8), [-128, -1, 0, 5]),
    "Not": typed([bool], TRUTHS[0]),
    "Or": typed([bool], *TRUTHS),
    "Pow": typed(REALS, [-2, 0, 0.5, 9], [3, 0, -1, 0.5]) + typed([F32], [-2, 3], ints(3, -2)),
    "Range": [
        case
        for bounds in ((0, 5, 1), (7, -3, -3), (4, 4, 1), (4, 0, 2), (1, 6.5, 2))
        for case in typed((F32, F64, I32, I64), *bounds)
    ],
    "Reciprocal": unary(REALS, [-3, 0.1, 7]),
    "ReduceL2": REDUCED,
    "ReduceMean": REDUCED,
    "ReduceProd": REDUCED + typed((I32, I64), LEFT, ints(1)),
    "ReduceSum": REDUCED + typed((I32, I64), LEFT, ints(1)),
    "Sigmoid": unary(REALS, [-1, 0, 0.3, 30]),
    "Sin": unary(REALS, FRACTIONS),
    "Slice": [
        *typed(NUMBERS, GRID.tolist(), ints(1, -2), ints(2, END)),
        *(
            case
            for start, end, step in SLICES
            for case in typed([F32], GRID.tolist(), ints(start), ints(end), ints(-1), ints(step))
        ),
    ],
    "Sqrt": unary((F16, F32, F64), [0, 2, 0.1, 60000]),
    "Sub": BINARY + WRAPPING,
    "Tanh": unary(REALS, [*FRACTIONS, 50]),
    "Tile": typed((*NUMBERS, bool), LEFT, ints(2, 3)) + typed([F32], LEFT, ints(0, 1)),
    "Trilu": [
        *typed((F32, I64), GRID.tolist()),
        *(
            case
            for k, upper in product((-9, -1, 1, 2**40), (0, 1))
            for case in typed([F32], GRID.tolist(), np.array(k), upper=upper)
        ),
    ],
    "Where": typed((F32, I32, I64, U8), TRUTHS[0], [1, 2], 3),
}
UNIT, POSITIVE, IMAGE = [-0.9, -0.3, 0, 0.5], [1, 1.5, 40], floats(2, 4, 4, 6)
BITS = typed((I8, I32, U8), LEFT, RIGHT)
VECTORS = [floats(4, seed=seed) ** 2 for seed in range(4)]
EXTREMES = [np.nan, np.inf, -np.inf, -0.0, 1]
PLACES = [
    case
    for axis, keep, last in product((0, -1), (0, 1), (0, 1))
    for case in typed(
        (F32, I32), [[1, 3, 3], [1, 0, 0]], axis=axis, keepdims=keep, select_last_index=last
    )
]
CLOSE = {
    **dict.fromkeys(("Acos", "Asin", "Atanh"), unary([F32], UNIT)),
    **dict.fromkeys(
        ("Asinh", "Atan", "Cosh", "Erf", "HardSwish", "Sinh", "Softplus", "Softsign", "Tan"),
        unary([F32], FRACTIONS),
    ),
    **dict.fromkeys(
        ("Celu", "Elu", "HardSigmoid", "Selu"),
        typed([F32], FRACTIONS) + typed([F32], FRACTIONS, alpha=0.3),
    ),
    **dict.fromkeys(
        ("BlackmanWindow", "HammingWindow", "HannWindow"),
        typed([I64], 400) + typed([I32], 7, periodic=0),
    ),
    **dict.fromkeys(("Mean", "Sum"), typed([F32], LEFT, RIGHT, 0.1) + typed([F32], LEFT, LEFT)),
    **dict.fromkeys(("LogSoftmax", "Softmax"), typed([F32], IMAGE) + typed([F32], IMAGE, axis=1)),
    **dict.fromkeys(("ReduceL1", "ReduceSumSquare"), REDUCED),
    "Acosh": unary([F32], POSITIVE),
    "BatchNormalization": typed([F32], IMAGE, *VECTORS, epsilon=0.1),
    "Conv": [
        *typed([F32], IMAGE, floats(6, 2, 3, 2), floats(6), group=2, pads=[1, 0, 2, 1]),
        *typed([F32], IMAGE, floats(3, 4, 2, 2), strides=[2, 1], dilations=[1, 3]),
        *typed([F32], IMAGE[0], floats(1, 4, 3)),
    ],
    "CumSum": [
        case
        for axis, skips, back in product((0, -1), (0, 1), (0, 1))
        for case in typed((F32, F64, I64), LEFT, np.array(axis), exclusive=skips, reverse=back)
    ],
    "Einsum": [
        *typed([F32], FRACTIONS, UNIT, equation="i, j -> ij"),
        *typed([F32], IMAGE, floats(6, 3), equation="...k,kn->...n"),
        *typed([F32], floats(3, 3), equation="ii"),
    ],
    "Gelu": typed([F32], FRACTIONS) + typed([F32], FRACTIONS, approximate="tanh"),
    "Gemm": [
        *typed([F32], LEFT, floats(4, 3)),
        *typed([F32], LEFT, floats(3, 2), floats(3), transA=1, transB=1, alpha=0.5, beta=-2.0),
    ],
    "GlobalAveragePool": typed([F32], IMAGE),
    "InstanceNormalization": typed([F32], IMAGE, *VECTORS[:2]),
    "LayerNormalization": [
        *typed([F32], IMAGE, floats(6)),
        *typed([F32], IMAGE, floats(4, 6), floats(4, 6, seed=1), axis=2, epsilon=0.5),
    ],
    "LpNormalization": typed([F32], IMAGE) + typed([F32], IMAGE, p=1, axis=1),
    "RMSNormalization": typed([F32], IMAGE, floats(6)),
    "ReduceLogSum": typed([F32], IMAGE**2, ints(1)),
    "Resize": [
        case
        for mode, more in (
            *(("nearest", {"nearest_mode": way}) for way in ("floor", "ceil", "round_prefer_ceil")),
            *(("nearest", {}), ("linear", {}), ("linear", {"antialias": 1}), ("cubic", {})),
            ("cubic", {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}),
            ("cubic", {"antialias": 1}),
            ("cubic", {"exclude_outside": 1}),
        )
        for way in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        for given in (
            ([1, 1, 2, 1.5],),
            ([1, 1, 0.6, 1.2],),
            ([], ints(2, 4, 7, 3)),
            ([], ints(2, 4, 1, 6)),
        )
        for case in typed(
            [F32], IMAGE, [], *given, mode=mode, coordinate_transformation_mode=way, **more
        )
    ]
    + typed([F32], IMAGE, [], [2, 0.5], axes=[3, 2], mode="linear")
    + typed([U8], GRID.tolist(), np.float32([]), np.float32([2, 1, 0.5])),
    "Upsample": [
        case
        for mode in ("nearest", "linear")
        for case in typed([F32], IMAGE, [1, 1, 2, 2.5], mode=mode)
    ],
}
OPSETS = {"Gelu": 20, "RMSNormalization": 23, "Upsample": 9}
CASES |= CLOSE | {
    **dict.fromkeys(("ArgMax", "ArgMin"), PLACES),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), BITS),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), REDUCED + typed((I32, I64), LEFT, ints(1))),
    **dict.fromkeys(
        ("LeakyRelu", "ThresholdedRelu"),
        typed([F32], FRACTIONS) + typed([F32], FRACTIONS, alpha=0.3),
    ),
    "BitShift": [
        case
        for way in ("LEFT", "RIGHT")
        for case in typed([U8], [1, 200, 255], [0, 1, 7], direction=way)
    ],
    "BitwiseNot": typed((I8, I32, U8), LEFT),
    "Clip": typed(NUMBERS, LEFT, -1, 6) + typed((F32, I64), LEFT, 0) + typed([F32], LEFT),
    "DepthToSpace": [
        case for mode in ("DCR", "CRD") for case in typed([F32], IMAGE, blocksize=2, mode=mode)
    ],
    "EyeLike": typed([F32], LEFT, k=1) + typed([I32], LEFT, k=-1, dtype=7),
    "GatherElements": typed((F32, I64), GRID.tolist(), ints([[-1, 0]], [[2, 1]]), axis=1),
    "GatherND": [
        *typed((F32, bool), GRID.tolist(), ints([0, -1], [1, 1])),
        *typed([F32], GRID.tolist(), ints([[0], [-1]], [[1], [1]]), batch_dims=1),
    ],
    "IsInf": typed([F32], EXTREMES) + typed([F32], EXTREMES, detect_negative=0),
    "IsNaN": typed([F32], EXTREMES),
    "NonZero": typed((F32, I64, bool), LEFT) + typed([F32], [0, 0]),
    "OneHot": typed([F32], ints([0, 2], [5, 1]), np.array(3), [-1, 4], axis=1),
    "PRelu": typed([F32], LEFT, [0.1, 2, 3, -1]),
    "Pad": [
        *typed((F32, I64), LEFT, ints(1, -1, 0, 2), 7),
        *typed([F32], LEFT, ints(1, 2), 0, ints(-1)),
        *(c for m in ("edge", "reflect") for c in typed([F32], LEFT, ints(1, 3, 0, 2), mode=m)),
    ],
    "Relu": unary((F16, F32, I32), [-3, 0, 2]),
    "Round": unary(REALS, FRACTIONS),
    "ScatterElements": typed((F32, I64), LEFT, ints([1, -1]), [[8, 9]], axis=1),
    "ScatterND": typed((F32, I64), LEFT, ints([1, -1], [0, 0]), [8, 9]),
    "Sign": unary(NUMBERS, LEFT),
    "SpaceToDepth": typed([F32], IMAGE, blocksize=2),
    "Xor": typed([bool], *TRUTHS),
}
CASES["Mod"] += typed([F32], [5.5, -7], [2, 0.3], fmod=1)
CASES["Pow"] += typed([I64], [3, -2], [4, 3])
LEFT_ALONE = {
    "Celu": typed([F32], [-1, 2], alpha=0.0),
    "Clip": typed([F32], [np.inf, 1], 0) + typed([F32], LEFT, 3, 1),
    "Resize": typed([F32], IMAGE, [], [1, 1, 0.6, 1.1], mode="linear", antialias=1),
    "ScatterND": typed([F32], LEFT, ints([0, 0], [0, 0]), [8, 8]),
    "Add": typed([F32], [3e38], [3e38]) + typed([F16], [60000], [60000]),
    "Div": typed([F32], [1, 0], [0, 0]) + typed([F32], [1e-30], [1e10]),
    "Log": typed([F32], [-1]) + typed([F64], [2]),
    "Max": typed([F32], [np.nan], [1]) + typed([F32], [1], [np.nan]),
    "Mod": typed([I64], [-END - 1], [7], fmod=1),
    "Mul": typed([F16], [1e-4], [1e-4]),
    "Pow": typed([I64], [3], [35]),
    "Range": typed([F32], 0, 1, 0.1) + typed([F32], 2**24, 2**24 + 8, 1),
    "ReduceL2": typed([I32], [3, 5]),
    "ReduceMean": typed([I32], [1, 2]) + typed([F32], [[], []], ints(1)),
    "ReduceSum": typed([F32], LEFT, noop_with_empty_axes=1) + typed([F64], [1, 2]),
    "Slice": typed([F32], [1, 2, 3], ints(-9), ints(-END), ints(0), ints(-1)),
}


def assert_matches(op_type, cases, is_folded=True, opset=18):
    """All cases in one model, since a conversion and a session cost more than a node."""
    graph = helper.make_graph([], "cases", [], [])
    for number, (inputs, attributes) in enumerate(cases):
        names = [f"x{number}_{index}" for index in range(len(inputs))]
        graph.initializer.extend(map(numpy_helper.from_array, inputs, names))
        graph.node.append(helper.make_node(op_type, names, [f"y{number}"], **attributes))
        graph.output.add(name=f"y{number}")
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    proto = onnx.shape_inference.infer_shapes(proto)
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    data = ort_convert.dumps(proto, optimize="standard", allow_unsupported=not is_folded)
    left = [node.operation.op_type for node in tables(data).graph.nodes]
    assert left.count(op_type) == (0 if is_folded else len(cases))
    runnable = data if is_folded else ort_convert.loads(data, optimized=True)
    for case, actual, expected in zip(cases, run(runnable), run(proto), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case
        if op_type in CLOSE:
            np.testing.assert_allclose(actual, expected, 1e-5, 3e-6, err_msg=str(case))
        elif op_type in ULPS and expected.dtype.kind == "f":
            tolerance = ULPS[op_type] * float(np.finfo(expected.dtype).eps)
            np.testing.assert_allclose(actual, expected, tolerance, err_msg=str(case))
        else:
            np.testing.assert_array_equal(actual, expected, str(case))


def test_every_evaluator_has_cases():
    assert {op_type for op_type, cases in CASES.items() if cases} == set(EVALUATORS)


@pytest.mark.parametrize("op_type", CASES)
def test_folded_value_is_the_kernels(op_type):
    needs_opset(opset := OPSETS.get(op_type, 18))
    for start in range(0, len(CASES[op_type]), 60):  # Together they would grow the file too much.
        assert_matches(op_type, CASES[op_type][start : start + 60], opset=opset)


@pytest.mark.parametrize("op_type", LEFT_ALONE)
def test_doubtful_value_is_left_to_the_kernel(op_type):
    if op_type == "ReduceSum":
        needs("noop_with_empty_axes without axes", onnxruntime="1.24")
    assert_matches(op_type, LEFT_ALONE[op_type], is_folded=False)


def test_attributes_of_old_opsets():
    sliced = typed([F32], GRID.tolist(), starts=[-2], ends=[99], axes=[1])
    assert_matches("Slice", sliced + typed([F32], LEFT, starts=[1], ends=[2]), opset=9)
    assert_matches("ReduceSum", typed([F32], LEFT, axes=[1]) + typed([F32], LEFT), opset=9)
    assert_matches("Clip", typed([F32], LEFT, min=-1.5) + typed([F32], LEFT, max=2.0), opset=9)
    assert_matches("Pad", typed([F32], LEFT, pads=[0, 1, 2, 0], value=1.5), opset=9)
    assert_matches("Softmax", typed([F32], IMAGE) + typed([F32], IMAGE, axis=2), opset=9)
    assert_matches("Upsample", typed([F32], IMAGE, scales=[1.0, 1.0, 2.0, 3.0]), opset=7)
    scales = ([1, 1, 0.6, 0.4], [1, 1, 2.5, 0.5])
    modes = product(scales, ("nearest", "linear"))
    assert_matches("Resize", [typed([F32], IMAGE, s, mode=m)[0] for s, m in modes], opset=10)


def test_integer_sum_that_float64_cannot_hold():
    assert_matches("ReduceSum", typed([I64], [2**62, 1, -(2**62)] * 30), is_folded=False)


def cast(before, values, after):
    return typed([before], values, to=helper.np_dtype_to_tensor_dtype(np.dtype(after)))


@pytest.mark.parametrize("before", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_cast_of_integers(before):
    values = [0, 1, -1, 127, -128, 255, 2**24 + 1, 2**31, -(2**31) - 1, 2**53 + 1, END]
    targets = {"?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"} - {before}
    assert_matches("Cast", [case for to in sorted(targets) for case in cast(before, values, to)])


@pytest.mark.parametrize("before", ["f2", "f4", "f8"])
def test_cast_of_floats(before):
    cases = cast(before, [np.nan, np.inf, -0.0, 1e-4], "?")
    for after in ("i1", "i2", "i4", "i8"):
        cases += cast(before, [-128, -1.9, -0.5, 0.5, 2.5, 126.9], after)
    for after in ("u1", "u2", "u4", "u8"):
        cases += cast(before, [0, 0.9, 254.5], after)
    for after in sorted({"f4", "f8", "f2" if before == "f4" else "f4"} - {before}):
        cases += cast(before, [0.1, 2049, 2051, -np.inf, 6e-8, -0.0], after)
    assert_matches("Cast", cases)


def test_cast_that_depends_on_the_cpu_is_left_alone():
    cases = cast(F32, [np.nan], I32) + cast(F32, [2**31], I32) + cast(F32, [-1], U8)
    cases += cast(F32, [1e6], F16) + cast(F64, [0.1], F16) + cast(F64, [1e300], F32)
    assert_matches("Cast", cases, is_folded=False)


def test_epsilon_that_float16_cannot_hold_survives():
    text = """g (float16[2] x) => (float16[2] y) {
        e = Cast<to=10>(epsilon) d = Add(x, e) y = Div(x, d) }"""
    proto = model(text, epsilon=np.float32(1e-12))
    optimized(proto, {"x": np.float16([0, 2])}, level="standard")


def test_range_whose_length_depends_on_rounding_is_left_alone():
    text = "g () => (float[] y) { limit = Neg(below) y = Range(start, limit, step) }"
    bounds = {"start": -1000, "below": -1e-9, "step": 1000}
    proto = model(text, **{name: np.float32(bound) for name, bound in bounds.items()})
    assert optimized(proto, {}).operators["Range"] == 1
