"""Generate a model for run.py: KIND PATH [COUNT]."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH, LAYERS = 4096, 28  # 1.88 GB of float32.


def vector(name: str, width: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])


def chain(kind: str, count: int, width: int = 8) -> onnx.ModelProto:
    nodes, weights = [], []
    for number in range(count):
        x, y, name = f"value_{number}", f"value_{number + 1}", f"/layer.{number}/node"
        if kind == "nodes":
            nodes.append(helper.make_node(("Relu", "Elu", "Neg")[number % 3], [x], [y], name))
        elif kind == "subgraphs":
            body = [helper.make_node("Neg", [x], [f"{y}_inner"])]
            branch = helper.make_graph(body, "branch", [], [vector(f"{y}_inner", width)])
            nodes.append(
                helper.make_node("If", ["flag"], [y], name, then_branch=branch, else_branch=branch)
            )
        else:
            matrix = np.full((width, width), number, np.float32)
            weights.append(numpy_helper.from_array(matrix, f"weight_{number}"))
            nodes.append(helper.make_node("MatMul", [x, f"weight_{number}"], [y], name))
    inputs = [vector("value_0", width), helper.make_tensor_value_info("flag", TensorProto.BOOL, [])]
    graph = helper.make_graph(nodes, kind, inputs, [vector(f"value_{count}", width)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def quantized_convolutions() -> onnx.ModelProto:
    """Eight 3x3 layers of 64 channels, in QDQ form."""
    random, nodes = np.random.default_rng(0), []
    arrays: dict[str, Any] = {"scale": np.float32(0.02), "zero": np.uint8(128)}
    for number in range(8):
        x, y, w = f"value_{number}", f"value_{number + 1}", f"weight_{number}"
        arrays[w] = random.integers(-8, 8, (64, 64, 3, 3), np.int8)
        nodes += [
            helper.make_node("QuantizeLinear", [x, "scale", "zero"], [f"{x}_q"]),
            helper.make_node("DequantizeLinear", [f"{x}_q", "scale", "zero"], [f"{x}_dq"]),
            helper.make_node("DequantizeLinear", [w, "scale", "signed_zero"], [f"{w}_dq"]),
            helper.make_node("Conv", [f"{x}_dq", f"{w}_dq"], [y], pads=[1] * 4),
        ]
    nodes.append(helper.make_node("QuantizeLinear", [y, "scale", "zero"], ["result"]))
    arrays["signed_zero"] = np.int8(0)
    graph = helper.make_graph(
        nodes,
        "qdq",
        [helper.make_tensor_value_info("value_0", TensorProto.FLOAT, [1, 64, 56, 56])],
        [helper.make_tensor_value_info("result", TensorProto.UINT8, [1, 64, 56, 56])],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def fusable_blocks(count: int, width: int) -> onnx.ModelProto:
    """Blocks of Conv, BatchNormalization, Identity and Relu. At `cpu` each becomes one node."""
    nodes = []
    weights: list[TensorProto] = []
    for number in range(count):
        x, y = f"value_{number}", f"value_{number + 1}"
        names = [f"{kind}_{number}" for kind in ("weight", "gain", "bias", "mean", "variance")]
        for name, shape in zip(names, [(width, width, 1, 1), *[(width,)] * 4], strict=True):
            array = np.full(shape, 1 + len(weights) / 2**20, np.float32)  # No two are equal.
            weights.append(numpy_helper.from_array(array, name))
        nodes += [
            helper.make_node("Conv", [x, names[0]], [f"{y}_conv"]),
            helper.make_node("BatchNormalization", [f"{y}_conv", *names[1:]], [f"{y}_norm"]),
            helper.make_node("Identity", [f"{y}_norm"], [f"{y}_same"]),
            helper.make_node("Relu", [f"{y}_same"], [y]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"value_{end}", TensorProto.FLOAT, ["batch", width, 4, 4])
        for end in (0, count)
    )
    graph = helper.make_graph(nodes, "blocks", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def spelled_activations(count: int) -> onnx.ModelProto:
    """Blocks of five nodes, without weights: a Transpose, its inverse, a Cast and SiLU."""
    nodes = []
    for number in range(count):
        x, y = f"value_{number}", f"value_{number + 1}"
        nodes += [
            helper.make_node("Transpose", [x], [f"{y}_turned"], perm=[1, 0]),
            helper.make_node("Transpose", [f"{y}_turned"], [f"{y}_back"], perm=[1, 0]),
            helper.make_node("Cast", [f"{y}_back"], [f"{y}_cast"], to=TensorProto.FLOAT),
            helper.make_node("Sigmoid", [f"{y}_cast"], [f"{y}_gate"]),
            helper.make_node("Mul", [f"{y}_cast", f"{y}_gate"], [y]),
        ]
    graph = helper.make_graph(nodes, "silu", [vector("value_0", 8)], [vector(f"value_{count}", 8)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def wide_loop(count: int) -> onnx.ModelProto:
    before, after, results = ([f"{stem}{n}" for n in range(count)] for stem in ("v", "w", "y"))
    nodes = [helper.make_node("Neg", [v], [w]) for v, w in zip(before, after, strict=True)]
    step = helper.make_tensor_value_info("step", TensorProto.INT64, [])
    going = helper.make_tensor_value_info("going", TensorProto.BOOL, [])
    carried = [[vector(name, 8) for name in names] for names in (before, after, results)]
    body = helper.make_graph(nodes, "body", [step, going, *carried[0]], [going, *carried[1]])
    loop = helper.make_node("Loop", ["trips", "", *["x"] * count], results, body=body)
    trips = helper.make_tensor_value_info("trips", TensorProto.INT64, [])
    graph = helper.make_graph([loop], "loop", [vector("x", 8), trips], carried[2])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def wide_float16_nodes(count: int) -> onnx.ModelProto:
    """One node has so many consumers, and another so many producers."""
    parts = [f"part{number}" for number in range(count)]
    nodes = [helper.make_node("Elu", ["x"], ["shared"])]
    nodes += [helper.make_node("Elu", ["shared"], [part]) for part in parts]
    nodes.append(helper.make_node("Sum", parts, ["y"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, [8]) for name in "xy")
    graph = helper.make_graph(nodes, "float16", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main(kind: str, path: str, count: str = "0") -> None:
    if kind == "zoo":
        Path(path).mkdir()
        for number in range(int(count)):
            onnx.save(chain("initializers", 5 + number % 10, 32), Path(path, f"{number}.onnx"))
    elif kind == "qdq":
        onnx.save(quantized_convolutions(), path)
    elif kind == "convolutions":
        onnx.save(fusable_blocks(int(count) // 4, 2), path)
    elif kind == "activations":
        onnx.save(spelled_activations(int(count) // 5), path)
    elif kind == "carried":
        onnx.save(wide_loop(int(count)), path)
    elif kind == "float16":
        onnx.save(wide_float16_nodes(int(count)), path)
    elif kind == "wide":
        onnx.save(fusable_blocks(25, round(100 * int(count) ** 0.5)), path)  # `count` MB.
    elif kind == "deep":
        onnx.save(fusable_blocks(int(count) // 4, 1000), path)  # 4 MB in each block.
    elif kind in ("inline", "external"):
        model = chain("initializers", LAYERS, WIDTH)
        onnx.save(model, path, save_as_external_data=kind == "external", location=f"{path}.data")
    else:
        onnx.save(chain(kind, int(count) // (2 if kind == "subgraphs" else 1)), path)


if __name__ == "__main__":
    main(*sys.argv[1:])
