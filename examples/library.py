"""Build a model, save it as .ort, read a weight from the file, and load the model back."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ort_convert

graph = helper.make_graph(
    [helper.make_node("MatMul", ["x", "weight"], ["y"])],
    "linear",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 2])],
    [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 3])],
    [numpy_helper.from_array(np.arange(6, dtype=np.float32).reshape(2, 3), "weight")],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

report = ort_convert.to_ort(model, "linear.ort")
print("runs on ONNX Runtime", report.oldest_runtime, "or later")
print(ort_convert.weights("linear.ort")["weight"])
print("restored exactly:", ort_convert.load("linear.ort") == model)
