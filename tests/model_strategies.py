"""Hypothesis strategies for ONNX models that each press on one feature."""

from math import prod
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import Message
from hypothesis import strategies as st
from onnx import TensorProto, helper

from ort_convert.formats.onnx.read_tensors import TYPED_FIELDS
from tests.strategies import decorate, indices, name_stems, small_dims
from tests.support import model, wire_field

# ---- Tensors ----

generators = indices.map(np.random.default_rng)
number_types = st.sampled_from(["f4", "f2", "f8", "i1", "u1", "i2", "i4", "i8", "u8"])


def parts(message, kind):
    """Every message of this class, at any depth."""
    if isinstance(message, kind):
        yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from parts(child, kind)


def any_bits(random, dtype, dims):
    return np.frombuffer(random.bytes(prod(dims) * np.dtype(dtype).itemsize), dtype).reshape(dims)


def spelt(array, name, is_raw):
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, data_type=element, dims=array.shape)
    field = helper.tensor_dtype_to_field(element)
    if is_raw:
        tensor.raw_data = array.tobytes()
    elif field in ("float_data", "double_data"):  # Through Python, a signalling NaN turns quiet.
        tensor.MergeFromString(
            wire_field(tensor.DESCRIPTOR.fields_by_name[field].number, array.tobytes())
        )
    else:
        numbers = array.view("u2") if array.dtype == np.float16 else array
        getattr(tensor, field).extend(numbers.ravel().tolist())
    return tensor


@st.composite
def dense_tensors(draw, name):
    dims = draw(small_dims | st.just((40, 33)))
    return spelt(any_bits(draw(generators), draw(number_types), dims), name, draw(st.booleans()))


@st.composite
def sparse_tensors(draw, name):
    random = draw(generators)
    dims = draw(st.lists(st.sampled_from([1, 2, 3, 11]), min_size=1, max_size=3))
    count = min(prod(dims), draw(st.sampled_from([2, 0, 1, 5, 200])))
    at = np.sort(random.choice(prod(dims), count, replace=False))
    if draw(st.booleans()):  # A row of coordinates for each value, not its flat position.
        at = np.stack(np.unravel_index(at, dims), axis=1)
    values = spelt(any_bits(random, draw(number_types), [count]), name, draw(st.booleans()))
    at = spelt(at.astype("i8"), draw(st.sampled_from(["", "at"])), draw(st.booleans()))
    return helper.make_sparse_tensor(decorate(draw, values), at, dims)


# ---- Graphs over float vectors, with constants and bodies ----

DENSE, SPARSE = ("initializer", "value"), ("sparse_initializer", "sparse_value")


def value(name, dims=(2,), element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, dims)


def add_constant(draw, graph, name, kind):
    """`kind` is the field or the attribute that holds it."""
    tensor = draw((sparse_tensors if kind in SPARSE else dense_tensors)(name))
    if kind.endswith("initializer"):
        getattr(graph, kind).append(tensor)
    else:
        graph.node.append(helper.make_node("Constant", [], [name], **{kind: tensor}))


@st.composite
def graphs(draw, kinds, visible, prefix, depth):
    """Sibling bodies get one prefix, so they share their names."""
    graph, visible = onnx.GraphProto(name="graph" + prefix), list(visible)
    for number in range(draw(st.integers(1, 3))):
        name = f"{draw(name_stems)}{prefix}{number}"
        kind = draw(st.sampled_from([k for k in kinds if depth or k not in BODIES]))
        x, other = draw(st.sampled_from(visible)), draw(st.sampled_from(visible))
        if kind in BODIES:
            graph.node.append(draw(BODIES[kind](kinds, visible, name, prefix + ".", depth - 1)))
        else:
            add_constant(draw, graph, name + "w", kind)
            if draw(st.booleans()):  # Else nothing reads it.
                other = name + "sum"
                graph.node.extend(
                    [
                        helper.make_node("Cast", [name + "w"], [name + "f"], to=TensorProto.FLOAT),
                        helper.make_node("ReduceSum", [name + "f"], [other], keepdims=0),
                    ]
                )
            graph.node.append(helper.make_node("Add", [x, other], [name]))
        visible.append(name)
    graph.output.append(value(name))
    return graph


@st.composite
def loops(draw, kinds, visible, name, prefix, depth):
    turn, going, state, stays = (prefix + part for part in ("turn", "going", "state", "stays"))
    body = draw(graphs(kinds, [*visible, state], prefix, depth))
    flags = [value(flag, (), TensorProto.BOOL) for flag in (going, stays)]
    body.input.extend([value(turn, (), TensorProto.INT64), flags[0], value(state)])
    body.node.append(helper.make_node("Identity", [going], [stays]))
    body.output.insert(0, flags[1])
    limits = draw(st.sampled_from([("turns", ""), ("", "flag"), ("turns", "flag")]))
    start = draw(st.sampled_from(visible))
    return helper.make_node("Loop", [*limits, start], stacking(draw, body, name), body=body)


@st.composite
def scans(draw, kinds, visible, name, prefix, depth):
    state, row = prefix + "state", prefix + "row"
    body = draw(graphs(kinds, [*visible, state, row], prefix, depth))
    body.input.extend([value(state), value(row)])
    inputs, outputs = [draw(st.sampled_from(visible)), "rows"], stacking(draw, body, name)
    direction = draw(st.sampled_from([{}, {"scan_input_directions": [1]}]))
    return helper.make_node("Scan", inputs, outputs, body=body, num_scan_inputs=1, **direction)


def stacking(draw, body, name):
    """The node's outputs: the last state, and maybe a value from every turn."""
    if not draw(st.booleans()):
        return [name]
    body.node.append(helper.make_node("Neg", [body.output[-1].name], [body.name + "each"]))
    body.output.append(value(body.name + "each"))
    return [name, name + "all"]


BODIES = {"Loop": loops, "Scan": scans}


@st.composite
def models(draw, kinds, depth):
    graph = draw(graphs(kinds, ["x"], "", depth))
    graph.input.extend([value("x"), value("rows", ("N", 2))])
    graph.input.extend([value("turns", (), TensorProto.INT64), value("flag", (), TensorProto.BOOL)])
    opset = helper.make_opsetid("", draw(st.sampled_from([13, 16, 21])))
    return onnx.ModelProto(ir_version=10, graph=graph, opset_import=[opset])


sparse_models = models([*SPARSE, "Loop"], 1)
looping_models = models([*BODIES, *DENSE], 2)


# ---- External data ----

LOCATIONS = ["weights.bin", "data/more weights", "data/deeper/w.data"]


class Folder(NamedTuple):
    model: onnx.ModelProto
    files: dict[str, bytes]
    ranges: list[tuple[str, int, int]]  # Location, offset and length, for each external tensor.


@st.composite
def folders(draw):
    source = draw(models([*DENSE, *BODIES], 1))
    files, ranges = {}, []
    for tensor in parts(source, TensorProto):
        if ranges and draw(st.integers(0, 4)) == 4:
            continue
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        place = draw(st.sampled_from(["behind", "same range", "overlapping"]))
        if place == "same range" and ranges:
            location, offset, length = draw(st.sampled_from(ranges))
            tensor.dims[:] = [length // dtype.itemsize]
        else:
            location = draw(st.sampled_from(LOCATIONS))
            end = len(files.get(location, b""))
            gap = draw(st.sampled_from([0, 1, 64, 4096]))
            offset = end // 2 if place == "overlapping" else end + gap
        length = prod(tensor.dims) * dtype.itemsize
        data = files.get(location, b"")
        missing = max(0, offset + length - len(data)) + draw(st.sampled_from([0, 0, 5]))
        files[location] = data + draw(generators).bytes(missing)
        ranges.append((location, offset, length))

        entries = {"location": location}
        if offset or draw(st.booleans()):
            entries["offset"] = offset
        if draw(st.integers(0, 3)) < 3:  # Without it, the shape gives the length.
            entries["length"] = length
        for field in ("raw_data", *TYPED_FIELDS):
            tensor.ClearField(field)
        tensor.data_location = TensorProto.EXTERNAL
        for key in draw(st.permutations(list(entries))):
            tensor.external_data.add(key=key, value=str(entries[key]))
    return Folder(source, files, ranges)


# ---- Layers whose weights the optimiser replaces ----

ODDITIES = ["NaN", "signalling NaN", "inf", "-inf", "-0.0", "0.0", "subnormal", "largest"]


def odd_number(name, dtype):
    if name == "signalling NaN":
        return (np.array([np.inf], dtype).view(f"u{dtype.itemsize}") + 1).view(dtype)
    limits = {"subnormal": np.finfo(dtype).smallest_subnormal, "largest": np.finfo(dtype).max}
    return np.array([limits.get(name, name)], dtype)


class Layer(NamedTuple):
    """Nodes from x, with K channels, to y, with M. B counts the blocks of 16 in K.

    The weights are floats, but for `q`, which holds bytes, and `z`, their zero points.
    """

    rule: str  # The one that replaces its weights.
    nodes: str
    x: str
    y: str
    weights: dict[str, str]
    types: tuple[str, ...] = ("float", "float16")


LAYERS = {
    "batch norm": Layer(
        "fold_affine_after_layer",
        "c = Conv(x, w, b) y = BatchNormalization<epsilon = 0.0>(c, s, shift, mean, variance)",
        *("1, K, 3, 3", "1, M, 3, 3"),
        {"w": "MK11", "b": "M", "s": "M", "shift": "M", "mean": "M", "variance": "M"},
    ),
    "scale after MatMul": Layer(
        "fold_affine_after_layer",
        "p = MatMul(x, w) y = Mul(p, s)",
        *("N, K", "N, M"),
        {"w": "KM", "s": "M"},
    ),
    "scale before Gemm": Layer(
        "fold_affine_before_layer",
        "p = Mul(x, s) y = Gemm<transB = 1>(p, w, b)",
        *("N, K", "N, M"),
        {"w": "MK", "s": "K", "b": "M"},
    ),
    "transposed": Layer(
        "fold_constants", "t = Transpose(w) y = MatMul(x, t)", "N, K", "N, M", {"w": "MK"}
    ),
    "transposed bytes": Layer(
        "transpose_quantized_weights",
        """d = DequantizeLinear<axis = 0>(q, s, z) t = Transpose(d) p = MatMul(x, t)
           y = Add(p, b)""",
        *("2, K", "2, M"),
        {"q": "MK", "s": "M", "z": "M", "b": "M"},
        ("float",),
    ),
    "fake quantisation": Layer(
        "quantize_weights",
        "r = QuantizeLinear(w, s, z) d = DequantizeLinear(r, s, z) y = MatMul(x, d)",
        *("N, K", "N, M"),
        {"w": "KM", "s": "", "z": ""},
        ("float",),
    ),
    "quantised product": Layer(
        "fuse_block_matmul",
        "d = DequantizeLinear<axis = 0, block_size = 16>(q, s, z) y = MatMul(x, d)",
        *("N, K", "N, M"),
        {"q": "KM", "s": "BM", "z": "BM"},
        ("float",),
    ),
}


@st.composite
def layer_models(draw, layer):
    random, float_type = draw(generators), draw(st.sampled_from(layer.types))
    dtype = np.dtype("f2" if float_type == "float16" else "f4")
    byte_type = draw(st.sampled_from(["i1", "u1"]))
    # The larger is past the size up to which derived weights are held in memory.
    sizes = draw(st.sampled_from([{"K": 16, "M": 3, "B": 1}, {"K": 96, "M": 48, "B": 6}]))
    x, y = (",".join(str(sizes.get(d, d)) for d in s.split(", ")) for s in (layer.x, layer.y))
    text = f"g ({float_type}[{x}] x) => ({float_type}[{y}] y) {{ {layer.nodes} }}"
    source = model(text, opset=21, ir=10)

    floats = [name for name in layer.weights if name not in ("q", "z")]
    oddities = st.tuples(st.sampled_from(floats), st.sampled_from(ODDITIES))
    # Many oddities make a rule decline, so some models have none.
    odd = [draw(oddities) for _ in range(draw(st.integers(0, 2)))]
    for name, letters in layer.weights.items():
        dims = [sizes.get(letter) or int(letter) for letter in letters]
        if name not in floats:
            array = any_bits(random, byte_type, dims)
        elif name in ("s", "variance"):  # Powers of four: a fold may not round a float16.
            array = np.array(4.0 ** random.integers(-1, 2, dims), dtype)
        else:  # Small, since a rule leaves a shift that is large enough to cancel digits.
            array = np.array(random.integers(-16, 16, dims) / 64, dtype)
        for oddity in (oddity for owner, oddity in odd if owner == name):
            at = random.integers(array.size)
            array.reshape(-1)[at : at + 1] = odd_number(oddity, dtype)
        tensor = spelt(array, name, draw(st.booleans()))
        if draw(st.booleans()):
            source.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        else:
            source.graph.initializer.append(tensor)
    return source
