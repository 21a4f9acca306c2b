"""Write classifier.onnx, a small image model with random weights, and inputs for it in samples/."""

from pathlib import Path

import numpy as np
import onnx

TEXT = """
<ir_version: 8, opset_import: ["": 17]>
classifier (float[batch, 3, 32, 32] image) => (float[batch, 10] logits) {
    a = Conv<strides = [2, 2]>(image, stem)
    b = Relu(a)
    c = Conv(b, body)
    d = BatchNormalization(c, gain, shift, shift, gain)
    e = HardSwish(d)
    f = GlobalMaxPool(e)
    g = Flatten(f)
    logits = MatMul(g, head)
}
"""
NAMES = ("stem", "relu", "body", "norm", "swish", "pool", "flatten", "head")

random = np.random.default_rng(0)
weights = {
    "stem": random.normal(0, 0.2, (64, 3, 3, 3)),
    "body": random.normal(0, 0.05, (256, 64, 3, 3)),
    "gain": random.uniform(0.5, 1.5, 256),
    "shift": random.normal(0, 0.1, 256),
    "head": random.normal(0, 0.1, (256, 10)),
}
model = onnx.parser.parse_model(TEXT)
for node, name in zip(model.graph.node, NAMES, strict=True):
    node.name = name
for name, array in weights.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
onnx.save(model, "classifier.onnx")

Path("samples").mkdir(exist_ok=True)
for number in range(50):
    np.savez(f"samples/{number}.npz", image=random.standard_normal((1, 3, 32, 32), np.float32))
