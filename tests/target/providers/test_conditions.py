"""Each condition of a provider, on a model that meets it and on one that fails only that."""

import re
from functools import cache

import numpy as np
import pytest

import ort_convert
from ort_convert.target.facts import PROVIDERS
from ort_convert.target.operators.releases import RELEASES, parse_release
from ort_convert.target.providers.placement import conditions_of, place
from ort_convert.target.providers.values import GraphValues
from tests.support import model, tables

LETTERS = {"P": "coreml", "N": "coreml-neuralnetwork", "A": "nnapi"}
CONSTANTS = {
    "w": np.ones((4, 4, 1, 1), "f"),
    "half_w": np.ones((4, 2, 1, 1), "f"),
    "deep_w": np.ones((4, 1, 1, 1), "f"),
    "m": np.ones((8, 3), "f"),
    "c": np.ones(4, "f"),
    "row": np.ones(3, "f"),
    "rows": np.ones((2, 3), "f"),
    "slopes": np.ones((4, 1, 1), "f"),
    "column": np.ones((3, 1), "f"),
    "eight": np.ones(8, "f"),
    "nothing": np.ones(0, "f"),
    "one": np.float32(1),
    "k": np.ones((4, 4, 1, 1), np.int8),
    "km": np.ones((8, 3), np.int8),
    "ku": np.ones((4, 4, 1, 1), np.uint8),
    "wide": np.ones(4, np.int32),
    "narrow": np.ones(4, np.uint8),
    "u0": np.uint8(0),
    "u1": np.uint8(1),
    "s0": np.int8(0),
    "lowest": np.int8(-128),
    "short": np.int16(-32768),
    "ushort": np.uint16(0),
    "rows_at": np.zeros((2, 1), np.int64),
    "step": np.float32(1 / 256),
}
# The inputs that a case may read. Those in capitals stand where a constant would be taken.
INPUTS = {
    "x": "float[1,4,8,8]",
    "x0": "float",
    "x1": "float[8]",
    "x2": "float[2,8]",
    "x3": "float[2,4,8]",
    "x5": "float[1,4,2,8,8]",
    "x6": "float[1,1,1,1,1,2]",
    "open": "float[N,4,H,8]",
    "tall": "float[N,4,8,8]",
    "grid": "float[1,2,2,2]",
    "grid5": "float[1,2,2,2,3]",
    "boxes": "float[1,2,4]",
    "scores": "float[1,1,2]",
    "empty": "float[0,4]",
    "unranked": "float[]",
    "open1": "float[N]",
    "long": "float[1,4,1,16384]",
    "x38": "float[3,8]",
    "items": "seq(float[2])",
    "flags": "bool[8]",
    "h": "float16[8]",
    "n": "int64[8]",
    "q": "uint8[1,4,8,8]",
    "q2": "uint8[2,8]",
    "q3": "uint8[2,8,8]",
    "C": "float[4]",
    "F": "float",
    "I": "int64[1]",
    "I4": "int64[4]",
    "I8": "int64[8]",
    "Q16": "uint16[8]",
    "S16": "int16[8]",
    "J": "int32[1]",
    "M": "float[8,3]",
    "ROW": "float[3]",
    "SLOPES": "float[4,1,1]",
    "W": "float[4,4,1,1]",
    "WIDE": "int32[4]",
    "S0": "int8",
}
LINEAR, NEAREST = 'mode="linear"', 'nearest_mode="floor", mapping="asymmetric"'
SLIDE, PADS = "kernel_shape=[2,2]", "[0,0,1,1,0,0,1,1]"
# Each row has the providers, the nodes, and a part of the reason. "ok" says that all nodes are
# taken, and "!text" that no reason has this text. A release may follow the providers. `[1,2]` is a
# constant of int64, `[1.,2.]` one of float, and `@11` gives the opset. `bare` is an output that is
# declared without a rank.
DQ, DQ_K = "a = DequantizeLinear(q, one, u0)", "d = DequantizeLinear(k, one, s0)"
Q = "QuantizeLinear(b, one, u0)"
CASES = f"""
PNA | Add(x, x) @6 | opset 7 or later
PN  | Relu(x) @5 | opset 6 or later
PNA | Sigmoid(x) @5 | opset 6 or later
PNA | Reshape<shape=[8]>(x1) @4 | opset 5 or later
PNA | Slice<starts=[0], ends=[1]>(x1) @9 | opset 10 or later
PNA | Pad<pads=[0,1,0,1]>(x2) @10 | opset 11 or later
P   | Max(x, x) @7 | opset 7 or later
PN  | PRelu(x, slopes) @5 | opset 6 or later
PN  | HardSigmoid(x) @5 | opset 6 or later
A   | Gemm(x2, m, rows) @6 | opset 7 or later
PNA | Identity(items) | not a container
PN 1.22 | Slice(n, [0], [1]) | ok
N   | Gather(n, [0]) | ok
P 1.26 | Shape(J) | ok
A   | Add(q, q) | not uint8
PN  | Add(c, empty) | no input may be empty
P 1.26 | Abs(x) | lacks the operator
A   | Abs(x) @5 | opset 6 or later
PN  | Relu(x6) | rank 0 to 5, not 6
PNA | Relu(unranked) | unknown rank
PN  | Relu(empty) | no input may be empty
A   | Add(x5, x1) | input 0 must have rank 0 to 4
A   | Add(x1, x5) | input 1 must have rank 0 to 4
PNA | Pow(x1, n) | input 1 must be float, not int64
PNA | Pow(x1, x1) | ok
P   | Where(flags, n, n) | input 1 must be float or float16
P   | ArgMax<select_last_index=1>(x) | select_last_index
N   | a = ArgMax(x); Cast<to=6>(a) | ok
N   | a = ArgMax(x); Cast<to=1>(a) | must cast to int32
N   | a = ArgMax(x); z = Neg(a); Cast<to=1>(a) | !only reader
N   | a = Shape(x); Cast<to=6>(a) | must follow an ArgMax
N   | Cast<to=6>(n) | must follow an ArgMax
A   | Cast<to=7>(x) | float or int32
PNA | BatchNormalization(x, c, c, c, c) | ok
PNA | BatchNormalization(x, c, c, C, c) | parameters must be constant
PNA | y, a, b = BatchNormalization<training_mode=1>(x, c, c, c, c) | one output
PNA | BatchNormalization<spatial=0>(x, c, c, c, c) @7 | spatial
PNA | BatchNormalization(x5, c, c, c, c) | not 5
P   | InstanceNormalization(x, c, C) | scale and bias must be constant
P   | y, a = LayerNormalization(x1, [1.]) | one output
P   | LayerNormalization<stash_type=11>(x1, [1.]) | stash_type
P   | LayerNormalization(h, [1.]) @16 | input 1 must be float16
PNA | Clip(x, F, one) | bounds must be constant
PN  | Clip(x, one, one) | bounds must differ
A   | Clip<min=-1.0, max=1.0>(x) @10 | ok
PN  | Concat<axis=1>(x) | several inputs
N   | Concat<axis=1>(x3, x3) | rank 4, not 3
A   | Concat<axis=1>(x5, x5) | rank 1 to 4
PN  | Conv(x, w, C) | bias must be constant
PN  | bare = Conv(x, w) | result has an unknown rank
PN 1.22 | Conv<pads=[0,1,0,1]>(long, w) | ok
P   | Conv(x5, x5) | rank 3 to 4, not 5
A   | Conv<group=2, dilations=[2,2]>(x, half_w) | groups must not be dilated
A   | a = Conv<group=2>(x, half_w); Conv<group=4, dilations=[2,2]>(a, deep_w) | ok
A   | Conv<dilations=[2,2]>(x, w) | ok
P   | com.microsoft.FusedConv<activation="Relu">(x, w, c, x) | fourth input
P   | ConvTranspose(x, w) | ok
P   | ConvTranspose(x, W) | must be constant
P   | ConvTranspose<auto_pad="SAME_UPPER">(x, w) | auto_pad
P   | ConvTranspose<pads=[0,1,0,1]>(x, w) | pads must be equal
P   | ConvTranspose<output_shape=[8,8]>(x, w) | no output_shape
P   | ConvTranspose<strides=[2,2], output_padding=[1,1]>(x, w) | output_padding
PN  | DepthToSpace<blocksize=2>(open) | ok
P   | DepthToSpace<blocksize=2, mode="CRD">(open) | open size
NA  | DepthToSpace<blocksize=2, mode="CRD">(x) | mode must be DCR
N   | Flatten<axis=0>(x0) | rank 1 to 5
NA  | LRN<size=3>(x) | ok
PN  | Gather(x5, rows_at) | result must have rank 5 at most
PN  | Gather(open, [0]) | ok
A   | Gather(x, I) | int64 indices must be constant
A   | Gather(x, J) | ok
A   | Gather(empty, [0]) | must not be empty
P   | GatherND<batch_dims=1>(x2, rows_at) | batch_dims
PNA | Gemm(x2, m, row) | ok
PNA | Gemm<transA=1>(M, m) | transA
PNA | Gemm<beta=2.0>(x2, m, row) | beta
PNA | Gemm(x2, M) | must be constant
PNA | Gemm(x2, m, rows) | bias must be one row
PNA | Gemm(x2, m) | ok
A   | Gemm(x38, m, column) | bias must be one row
A   | Gemm(x2, m, [1.]) | bias must be one row
PN  | a = Gemm(x2, m); Gemm<transB=1>(a, m, [1.,1.,1.,1.,1.,1.,1.,1.]) | ok
A   | Gemm<transB=1>(rows, M, x1) | ok
P   | GridSample(x, grid) | ok
P   | GridSample(x5, grid5) @20 | rank 4, not 5
P   | GridSample<mode="nearest">(x, grid) | mode must be
P   | GridSample<padding_mode="reflection">(x, grid) | reflection needs align_corners
P   | GridSample<padding_mode="reflection", align_corners=1>(x, grid) | ok
P   | MatMul(x1, m) | a vector with a matrix
NA  | MatMul(x2, M) | second factor must be constant
N   | MatMul(x2, [1.,1.,1.,1.,1.,1.,1.,1.]) | input 1 must have rank 2
A   | MatMul(x, x) | ok
A   | MatMul(x1, x1) | the same rank
A   | MatMul(W, deep_w) | must not broadcast
A   | Max(x, x, x) | two inputs
PNA | MaxPool<kernel_shape=[2]>(x3) | rank 4, not 3
PNA | MaxPool<{SLIDE}, storage_order=1>(x) | storage_order
PNA | MaxPool<{SLIDE}, dilations=[2,2]>(x) | dilations
PNA | y, a = MaxPool<{SLIDE}>(x) | one output
A   | AveragePool<{SLIDE}, count_include_pad=1>(x) | count_include_pad
PNA | Pad(x, {PADS}, one) | ok
PNA | Pad(x, I8, one) | pads must be constant
PNA | Pad(x, [0,0,-1,0,0,0,0,0], one) | must not be negative
PNA | Pad(x, {PADS}, F) | value must be constant
NA  | Pad<mode="reflect">(x, {PADS}) | mode must be constant
PN  | Pad(x, [1,1], one, I) @18 | axes must be constant
PNA | Pad(x, [1,1], one, [-1]) @18 | ok
P   | Pad<mode="reflect">(open, {PADS}) | ok
N   | Pad(x, {PADS}) | must be given its value
N   | Pad(x1, [1,1], one) | rank 2 to 5
P   | Pad(x2, [0,1,0,1]) | ok
A   | Pad(empty, [0,1,0,1]) | must not be empty
PN  | a = PRelu(x, slopes); PRelu(a, [1.]) | ok
PN  | PRelu(x2, [1.]) | rank 3 to 4
PN  | PRelu(x, SLOPES) | slope must be constant
PN  | PRelu(x, [1.,1.,1.,1.,1.,1.,1.,1.]) | one number, or one per channel
PN  | a = Relu(deep_w); PRelu(a, [1.]) | several channels
PNA | ReduceMean(x, I) @18 | axes must be constant
NA  | ReduceMean<noop_with_empty_axes=1>(x) @18 | noop_with_empty_axes
N   | ReduceMean<noop_with_empty_axes=1>(x, [1]) @18 | ok
PNA | Squeeze(x, I) | axes must be constant
PN  | Reshape(x0, [1]) | rank 1 to 5, not 0
PN  | Reshape(x1, [1,1,1,1,1,8]) | result must have rank 1 to 5
PN  | Reshape(open, [-1]) | open size
A   | Transpose(x5) | rank 1 to 4
PNA | Reshape(x, I) | shape must be constant
PNA | Reshape<allowzero=1>(x1, [0,8]) | allowzero
PNA | a = Reshape(x2, [0,8]); b = Reshape<allowzero=1>(a, [16]); Relu(b) | ok
PNA | Resize<{NEAREST}>(x, , , [1,4,16,16]) | ok
PN  | Resize<{NEAREST}>(x, nothing, [1.,1.,2.,2.]) | ok
PA  | Resize<{NEAREST}>(x, , [1.,1.,.5,1.]) | shrink height and width
PNA | Resize<{NEAREST}>(x2, , [2.,2.]) | not 2
NA  | Resize<{NEAREST}>(x3, , [1.,2.,2.]) | not 3
P   | Resize<{NEAREST}>(x3, , [1.,2.,2.]) | ok
PNA | Resize<mode="cubic">(x, , [1.,1.,2.,2.]) | nearest or linear
PNA | Resize<{LINEAR}, antialias=1>(x, , [1.,1.,2.,2.]) @18 | antialias
PNA | Resize<{LINEAR}, exclude_outside=1>(x, , [1.,1.,2.,2.]) | exclude_outside
PNA | Resize<keep_aspect_ratio_policy="not_larger">(x, , , [1,4,8,8]) @18 | must be stretch
PNA | Resize<nearest_mode="floor">(x, , [1.,1.,2.,2.]) | must be asymmetric
PNA | Resize<{NEAREST}>(x, , C) | must be constant
PN  | Resize<{NEAREST}>(x, , [1.,2.,2.,2.]) | the last two axes
PN  | Resize<{NEAREST}>(x, , , [1,8,8,8]) | the last two axes
PN  | Resize<{NEAREST}, axes=[2,3]>(x, , [2.,2.]) @18 | ok
PN  | Resize<{NEAREST}, axes=[3]>(x, , [2.]) @18 | ok
PN  | Resize<{NEAREST}>(tall, , [1.,1.,2.,2.]) | ok
P   | Resize<{NEAREST}>(x, , , [1,4,9,9]) | ok
N   | Resize<{NEAREST}>(x, , , [1,4,9,9]) | grow by whole factors
N   | Resize<{NEAREST}>(x, , [1.,1.,.5,.5]) | grow by whole factors
PA  | Resize<{NEAREST}>(x, , [1.,1.,.5,.5]) | ok
PA  | Resize<{NEAREST}>(x, , [1.,1.,.75,.5]) | shrink height and width
PA  | Resize<{NEAREST}>(x, , [1.,1.,.2,.5]) | shrink height and width
PA  | Resize<{LINEAR}>(x, , [1.,1.,2.,2.]) | ok
N   | Resize<{LINEAR}>(x, , [1.,1.,2.,2.]) | must not be half_pixel
P   | Resize<{LINEAR}, mapping="asymmetric">(x, , [1.,1.,2.,2.]) | must not be asymmetric
P   | Resize<{LINEAR}, mapping="pytorch_half_pixel">(x, , , [1,4,2,2]) | ok
PA  | Resize<{LINEAR}, mapping="pytorch_half_pixel">(x, , , [1,4,1,2]) | must not be pytorch
A   | Resize<{NEAREST}, axes=[2,3]>(x, , [2.,2.]) @18 | no axes
A   | Resize<{NEAREST}>(x, , [2.,1.,2.,2.]) | keep the batch and the channels
A   | Resize<{NEAREST}>(x, , [1.,2.,2.,2.]) | keep the batch and the channels
A   | Resize<{NEAREST}>(x, , [1.,.5,.5,1.]) | ok
P   | Shape<start=2, end=2>(x) | must not be empty
N   | Shape<start=1>(x) | start must be 0
N   | Shape<end=2>(x) | no end
PNA | Slice(x1, [0], [2], [0], [1]) | ok
PNA | Slice(x1, [0], [2]) | ok
PNA | Slice(x1, [0], I) | bounds must be constant
PN  | Slice(open, [0], [1]) | open size
PN  | Slice(x1, [2], [2]) | result must not be empty
A   | Slice(empty, [0], [1]) | input must not be empty
A   | Softmax(x5) | rank 0 to 4
A   | Softmax(x5) @11 | ok
PN  | Split(x1) | several outputs
PN  | y, a = Split(x1, [0,8]) | no part may be empty
PN  | y, a = Split<split=[0,8]>(x1) @11 | no part may be empty
A   | y, a, b = Split<num_outputs=3>(x1) @18 | parts must be equal
PN 1.26 | y, a = Split(open1, [1,3]) | open size
PN 1.26 | y, a = Split<num_outputs=2>(open1) @18 | open size
A   | y, a = Split(x1) | ok
N   | Tile(x1, [0]) | must not be empty
P   | Unsqueeze(x5, [0]) | result must have rank 5 at most
P   | Unsqueeze<axes=[0]>(x5) @11 | result must have rank 5 at most
A   | a = NonMaxSuppression(boxes, scores); b = Size(a); d = Cast<to=1>(b); Relu(d) | after a Non
A   | a = NonMaxSuppression(boxes, scores); Cast<to=1>(a) | not int64
A   | Relu(c) | would read constants only
A   | a = QuantizeLinear(x, one, u0); b = Transpose(a); Concat<axis=0>(b, b) | ok
A   | a = QuantizeLinear(x, one, u0); Concat<axis=0>(a, q) | made in its partition
A   | QuantizeLinear(x, one, s0) | uint8, not int8
A   | DequantizeLinear(q, one) | ok
A   | DequantizeLinear(q, F, u0) | one constant scale and zero point
A   | DequantizeLinear(q, c) | one constant scale and zero point
A   | QLinearConv(q, one, u0, k, c, s0, one, u0, wide) | ok
A   | QLinearConv(q, one, u0, ku, one, u1, one, u0) | ok
A   | QLinearConv(q, one, u0, ku, c, u0, one, u0) | one constant scale
A   | QLinearConv(q, one, u0, k, one, s0, one, u0, WIDE) | bias must be constant
A   | QLinearConv(q, one, u0, k, F, s0, one, u0) | scales and zero points must be constant
A   | QLinearConv(q, one, u0, k, one, S0, one, u0) | scales and zero points must be constant
A   | QLinearConv(q, one, u0, k, row, s0, one, u0) | one scale per output channel
A   | {DQ}; b = Transpose(a); {Q} | ok
A   | {DQ}; d = DQ(k, one); e = DQ(wide, one); b = Conv(a, d, e); {Q} | ok
A   | {DQ}; d = DQ(q, one); e = DQ(q, F); b = Concat<axis=0>(a, d, e); {Q} | one constant scale
A   | QLinearMatMul(q2, one, u0, km, one, s0, one, u0) | ok
A   | QLinearMatMul(q2, one, u0, km, eight, s0, one, u0) | weights must have one scale
A   | QLinearMatMul(q3, one, u0, q3, one, u0, one, u0) | quantised factors must have rank 2
A   | com.microsoft.QLinearMul(q, one, u0, q, one, u0, one, u0) | ok
A   | com.microsoft.QLinearSigmoid(q, one, u0, step, u0) | ok
A   | com.microsoft.QLinearSigmoid(q, one, u0, one, u0) | 1/256
A   | com.microsoft.QLinearAveragePool<{SLIDE}>(q, one, u0, one, u0) | ok
A   | com.microsoft.QLinearAveragePool<{SLIDE}>(q, one, u0, one, u1) | keep its scale
"""


@cache
def values_of(text):
    text, _, opset = text.replace("mapping", "coordinate_transformation_mode").partition(" @")
    text = text.replace("DQ(", "DequantizeLinear(")
    words = set(re.findall(r"\w+", text))
    constants = {name: CONSTANTS[name] for name in words & CONSTANTS.keys()}

    def named(match):
        name, dtype = f"list{len(constants)}", np.float32 if "." in match[0] else np.int64
        constants[name] = np.array(re.findall(r"[-.\d]+", match[0]), dtype)
        return name

    *nodes, last = re.sub(r"(?<!=)\[.*?\]", named, text).split(";")
    nodes.append(last if " = " in last else f"y = {last}")
    inputs = ", ".join(f"{INPUTS[name]} {name}" for name in sorted(words & INPUTS.keys()))
    head = f"g ({inputs}) => ({'float[] bare' if 'bare' in words else 'y'})"
    source = model(f"{head} {{ {' '.join(nodes)} }}", int(opset or 17), **constants)
    return GraphValues(tables(ort_convert.dumps(source, allow_unsupported=True, optimize=None)))


def placement(values, letter, release=RELEASES[-1]):
    found = place(values, conditions_of(PROVIDERS[LETTERS[letter]], parse_release(release)))
    assert all(found.partitions)
    return found


def reasons(*arguments):
    return "; ".join(reason.text for reason in placement(*arguments).reasons.values())


@pytest.mark.parametrize("row", CASES.strip().splitlines())
def test_a_condition(row):
    providers, text, expected = map(str.strip, row.split("|"))
    letters, *release = providers.split()
    for letter in letters:
        found = reasons(values_of(text), letter, *release)
        assert bool(found) == (expected != "ok"), letter
        assert (expected.lstrip("!") in (found or "ok")) != expected.startswith("!"), letter


@pytest.mark.parametrize(
    ("letter", "shape", "expected"),
    [("N", (4, 8), "not 2"), ("A", (4, 8), "not 2"), ("A", (-1, 4, 8, 8), "open size")],
)
def test_shapes_that_only_another_writer_stores(letter, shape, expected):
    values = values_of.__wrapped__("LRN<size=3>(x)")
    values.graph.types["x"] = values.graph.types["x"]._replace(shape=shape)
    assert expected in reasons(values, letter)


@pytest.mark.parametrize(("ir", "expected"), [(3, ""), (4, "its weights must be constant")])
def test_weights_that_are_inputs_too_are_constant_only_in_old_files(ir, expected):
    text = "g (float[1,4,8,8] x, float[4,4,1,1] w) => (y) { y = Conv(x, w) }"
    stored = ort_convert.dumps(model(text, 9, ir, w=CONSTANTS["w"]), optimize=None)
    assert reasons(GraphValues(tables(stored)), "A") == expected


# The nodes, and how many of them make the largest unit.
GROUPS = f"""
{DQ}; b = Tanh(a); {Q} | 3
{DQ}; b = Pad(a, {PADS}); {Q} | 3
{DQ}; d = DQ(q, one); b = Where(flags, a, d); {Q} | 4
{DQ}; d = DQ(narrow, one); e = DQ(narrow, one); b = BatchNormalization(a, d, e, c, c); {Q} | 5
{DQ}; {DQ_K}; b = Conv(a, d); {Q} | 4
{DQ}; d = DQ(ku, one); b = Conv(a, d); {Q} | 4
{DQ_K}; t = Tanh(d); b = Relu(t); QuantizeLinear(b, one, lowest) | 4
a = DQ(Q16, one); t = Tanh(a); b = Relu(t); QuantizeLinear(b, one, ushort) @21 | 4
a = DQ(S16, one); t = Tanh(a); b = Relu(t); QuantizeLinear(b, one, short) @21 | 4
{DQ}; b = Erf(a); {Q} | 1
{DQ}; b = Add(a, x); {Q} | 1
{DQ}; d = DequantizeLinear(ku, one, u0); b = Add(a, d); {Q} | 4
{DQ}; {DQ_K}; b = Add(a, d); {Q} | 1
{DQ}; b = Tanh(a); QuantizeLinear(b, one, s0) | 1
{DQ}; b = Tanh(a); z = Neg(b); {Q} | 1
{DQ}; y = Tanh(a); z = QuantizeLinear(y, one, u0) | 1
{DQ}; b = Tanh(a); Neg(b) | 1
{DQ}; b, d = Split<axis=1>(a); z = Neg(d); {Q} | 1
{DQ}; b = Transpose(a); {Q} | 3
{DQ}; b = Transpose(a); QuantizeLinear(b, one, u1) | 1
a = DequantizeLinear(q, F, u0); b = Transpose(a); QuantizeLinear(b, F, u0) | 1
{DQ}; t = Transpose(a); b = Relu(t); {Q} | 1
{DQ}; t = Tanh(a); b = Relu(t); {Q} | 4
{DQ}; t = Tanh(a); b = Neg(t); {Q} | 1
{DQ}; t = Tanh(a); b = Relu(t); QuantizeLinear(b, one, u1) | 1
{DQ}; t = Tanh(a); b = Relu(t); QuantizeLinear(b, F, u0) | 1
{DQ}; t = Tanh(a); b = Clip(t, , one); {Q} | 1
{DQ}; t = Tanh(a); b = Clip(t, , F); QuantizeLinear(b, step, u0) | 1
{DQ}; t = Tanh(a); b = Clip(t, , one); QuantizeLinear(b, step, u0) | 4
{DQ}; {DQ_K}; e = DequantizeLinear(wide, one); b = Conv(a, d, e); {Q} | 5
{DQ}; {DQ_K}; e = DequantizeLinear(u0, one); b = Conv(a, d, e); {Q} | 1
{DQ_K}; a = DequantizeLinear(ku, one); b = Conv(d, a); QuantizeLinear(b, one, s0) | 1
{DQ_K}; a = DequantizeLinear(k, one); b = Conv(d, a); QuantizeLinear(b, one, s0) | 4
{DQ_K}; a = DequantizeLinear(ku, one); b = Conv(d, a); {Q} | 1
"""


def test_no_group_forms_around_a_value_that_has_another_reader():
    """Our own files give each reader its own DequantizeLinear, so the reader is added here."""
    values = values_of.__wrapped__(f"{DQ}; b = Tanh(a); {Q}")
    values.readers["a"] *= 2
    assert len(set(placement(values, "A").leaders.values())) == 3


@pytest.mark.parametrize("row", GROUPS.strip().splitlines())
def test_which_nodes_form_a_quantised_group(row):
    text, size = row.split(" | ")
    leaders = list(placement(values_of(text), "A").leaders.values())
    assert max(map(leaders.count, leaders)) == int(size)
